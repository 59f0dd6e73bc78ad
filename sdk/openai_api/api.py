"""The API itself, apart from how a request reaches it."""

from __future__ import annotations

import asyncio
import logging
import time
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import msgspec

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.errors import BackendError, ConfigError, ForkpointError
from forkpoint.core.results import delegated
from forkpoint.core.results.result import Result
from forkpoint.core.search.generate import timed_out
from forkpoint.core.search.search import together
from forkpoint.core.threads import in_thread
from forkpoint.openai_api.calls import Calls, plan_calls
from forkpoint.openai_api.delegated import DelegatedRoute
from forkpoint.openai_api.errors import Refusal
from forkpoint.openai_api.guard import Limits
from forkpoint.openai_api.metrics import Metrics
from forkpoint.openai_api.request import ChatRequest, read_document
from forkpoint.openai_api.routes import ROUTES, ApiRoute
from forkpoint.openai_api.routes.base import DONE, event
from forkpoint.openai_api.served import ServedClient
from forkpoint.openai_api.store import Store

DEFAULT_MODEL = "forkpoint"

_COUNT_TOKENS = "/messages/count_tokens"
_POSTED = (*ROUTES, delegated.ROUTE, _COUNT_TOKENS)
_CLIENT_LEFT = 499  # as nginx logs it
_READY_SECONDS = 5.0
_LEAST_DEADLINE = 0.001  # seconds; a deadline must be positive

log = logging.getLogger("forkpoint.api")


@dataclass(frozen=True, slots=True)
class Head:
    status: int
    headers: Mapping[str, str]


Reply = AsyncGenerator[Head | bytes, None]
"""A head, and then the body in pieces. Closing it stops the work behind it."""

_STREAM = Head(
    200, {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
)


def json_reply(data: Any, status: int = 200, **headers: str) -> tuple[Head, bytes]:
    body = msgspec.json.encode(data)
    return Head(
        status, {"content-type": "application/json", "content-length": str(len(body)), **headers}
    ), body


def error_reply(refusal: Refusal, path: str) -> tuple[Head, bytes]:
    return json_reply(refusal.body_for(path), refusal.status, **refusal.headers)


@dataclass(slots=True)
class _Progress:
    """How far one request has come."""

    path: str
    started: float = field(default_factory=time.monotonic)
    route: ApiRoute | DelegatedRoute | None = None
    status: int = 200
    """The status to record, which is a failure's if an error went out inside a stream of status 200."""

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started


class Api:
    def __init__(
        self,
        llm: ServedClient,
        limits: Limits,
        log_prompts: bool = False,
        only_known_models: bool = False,
        metrics: Metrics | None = None,
        store: Store | None = None,
    ) -> None:
        self._llm = llm
        self._limits = limits
        self._log_prompts = log_prompts
        self._only_known_models = only_known_models
        self.metrics = metrics
        self._profiles = llm._profiles
        self._store = store or Store(limits)
        self._admitted = 0
        self._has_answered = False
        """Whether the default backend has given a result since it last failed."""
        self._checking = asyncio.Lock()

    async def reply(self, method: str, path: str, read_body: Callable[[], Awaitable[bytes]]) -> Reply:
        progress = _Progress(path.rstrip("/").removeprefix("/v1"))
        has_begun = False
        status = _CLIENT_LEFT
        try:
            async with aclosing(self._route(method, progress, read_body)) as parts:
                async for part in parts:
                    has_begun = True
                    yield part
            status = progress.status
        except Exception as error:
            refusal = self._refusal(error)
            status = refusal.status
            if has_begun and progress.route:
                yield progress.route.failure(refusal)
            else:
                for part in error_reply(refusal, path):
                    yield part
        finally:
            if self.metrics:
                self.metrics.count_request(
                    progress.path if progress.path in _POSTED else "other", status, progress.seconds
                )

    async def is_ready(self) -> bool:
        """Whether the default backend is up. Until it is seen to answer, that costs a token."""
        try:
            async with asyncio.timeout(_READY_SECONDS), self._checking:
                await self._llm.backend.ping()
                if not self._has_answered or self._llm.backend.fault:
                    await self._llm.generate(
                        "Hi", strategy="sample", max_tokens=1, strict=False, logprobs=False
                    )
        except (ForkpointError, TimeoutError) as error:
            log.info("Not ready: %s", type(error).__name__)
            self._has_answered = False
        else:
            self._has_answered = True
        return self._has_answered

    def _route(self, method: str, progress: _Progress, read_body: Callable[[], Awaitable[bytes]]) -> Reply:
        route = progress.path
        is_models = (route + "/").startswith("/models/")
        if not (route in _POSTED or is_models):
            served = ", ".join(f"/v1{name}" for name in (*ROUTES, "/models"))
            advice = "Point the embedding client at the model's own server." if route == "/embeddings" else ""
            raise Refusal(404, f"Forkpoint serves only {served}. {advice or 'Check the base URL.'}")
        expected = "GET" if is_models else "POST"
        if method != expected:
            raise Refusal(405, f"This route takes {expected}.")
        return (
            self._models(route.removeprefix("/models").lstrip("/"))
            if is_models
            else self._admit(progress, read_body)
        )

    async def _models(self, name: str) -> Reply:
        def model(id: str) -> dict[str, Any]:
            usual = {"id": id, "object": "model", "created": 0, "owned_by": "forkpoint"}
            return {**usual, "forkpoint_protocol": delegated.PROTOCOL}

        await self._check_model(name)
        listing = [model(id) for id in self._model_names]
        for part in json_reply(model(name) if name else {"object": "list", "data": listing}):
            yield part

    @property
    def _model_names(self) -> list[str]:
        return list(dict.fromkeys([DEFAULT_MODEL, *self._profiles]))

    async def _check_model(self, name: str) -> None:
        if not (self._only_known_models and name) or name in self._model_names:
            return
        await self._llm.backend.capabilities(Needs())  # after which it knows its model's name
        if name != self._llm.backend.model:
            message = f"There is no model {name!r:.80} here. Choose from: {', '.join(self._model_names)}."
            raise Refusal(404, message, "model_not_found")

    def check_profiles(self) -> None:
        """Log each profile that cannot be built, so that no caller is the first to find out."""
        for name in self._profiles:
            try:
                self._llm.profile(name)
            except ConfigError as error:
                log.error("The profile %r cannot be used, and will answer 503. %s", name, error)

    async def _client_for(self, fields: ChatRequest) -> ServedClient:
        """A mistake in the server's own setup is not the caller's, and its message can hold a path."""
        model = fields.model
        started = time.monotonic()
        try:
            async with asyncio.timeout(fields.deadline):
                await self._check_model(model)
                llm = self._llm.profile(model) if model in self._profiles else self._llm
                await llm.backend.capabilities(Needs())
        except TimeoutError:
            raise timed_out(self._llm.backend, "was ready") from None
        except ConfigError as error:
            log.error("The model %r cannot be used. %s", model[:80], error)
            message = "This model is not set up rightly on the server. The server's log has the cause."
            raise Refusal(503, message, "model_unavailable") from None
        if fields.deadline:
            fields.deadline = max(fields.deadline - (time.monotonic() - started), _LEAST_DEADLINE)
        return llm

    async def _admit(self, progress: _Progress, read_body: Callable[[], Awaitable[bytes]]) -> Reply:
        if self._admitted >= self._limits.queue:
            message = f"This server has its limit of {self._limits.queue:,} requests (queue). Try again soon."
            raise Refusal(429, message, "rate_limit_exceeded", wait=1)
        self._count_admitted(1)
        try:
            route = progress.route = await in_thread(self._read, progress.path, await read_body())
            llm = await self._client_for(route.fields)
            calls = await plan_calls(route, llm, self._limits)
            if isinstance(route, DelegatedRoute):
                answer = self._delegated(route, llm, calls, progress)
            elif progress.path == _COUNT_TOKENS:
                answer = _token_count(llm, calls)
            elif route.fields.stream and route.streams_chunks:
                answer = self._stream(route, llm, calls, progress)
            else:
                answer = self._whole(route, llm, calls, progress)
            async with aclosing(answer) as parts:
                async for part in parts:
                    yield part
        finally:
            self._count_admitted(-1)

    def _count_admitted(self, change: int) -> None:
        self._admitted += change
        if self.metrics:
            self.metrics.running.set(self._admitted)

    def _read(self, path: str, body: bytes) -> ApiRoute | DelegatedRoute:
        """Parse a request, check it against the limits and build its rules. This blocks."""
        document = read_document(body, self._limits)
        route: ApiRoute | DelegatedRoute
        if path == delegated.ROUTE:
            route = DelegatedRoute(document, self._limits)
        else:
            route = ROUTES[path.removesuffix("/count_tokens")](document, self._limits, self._store)
        if self._log_prompts:
            log.info("messages: %r", route.fields.messages or document.get("prompt"))
        return route

    async def _whole(self, route: ApiRoute, llm: ServedClient, calls: Calls, progress: _Progress) -> Reply:
        results = await together(llm.generate(**keywords) for keywords in calls.keywords)
        results = [self._recorded(calls.noted(result), llm, progress) for result in results]
        await route.fetch_more(results, llm.backend)
        body = await in_thread(route.whole, results)
        for part in (_STREAM, event(body) + DONE) if route.fields.stream else json_reply(body):
            yield part

    async def _stream(self, route: ApiRoute, llm: ServedClient, calls: Calls, progress: _Progress) -> Reply:
        results = []
        for call, keywords in enumerate(calls.keywords):
            async with llm.stream(**keywords) as stream:
                if call == 0:
                    # The head waits for the first text, so that most failures still get their own status.
                    first = await anext(stream, None)
                    opening = route.opening(llm.backend.model, (first or stream.result).prompt_ids)
                    if self.metrics:
                        self.metrics.count_first_chunk(progress.path, progress.seconds)
                    yield _STREAM
                    yield opening + (route.of(first, call) if first else b"")
                async for chunk in stream:
                    yield route.of(chunk, call)
                results.append(self._recorded(calls.noted(stream.result), llm, progress))
        yield await in_thread(route.closing, results)

    async def _delegated(
        self, call: DelegatedRoute, llm: ServedClient, calls: Calls, progress: _Progress
    ) -> Reply:
        """The head goes out at once, so that an error status always means that nothing was run."""

        def finish(result: Result) -> Result:
            return self._recorded(calls.noted(result), llm, progress)

        def fail(error: Exception) -> Refusal:
            refusal = self._refusal(error)
            progress.status = refusal.status
            return refusal

        yield _STREAM
        async with aclosing(call.events(llm, calls.keywords[0], finish, fail)) as events:
            async for part in events:
                yield part

    def _recorded(self, result: Result, llm: ServedClient, progress: _Progress) -> Result:
        log.info("200 in %.2f s: %s; %s", progress.seconds, result.usage, result.fidelity)
        self._has_answered |= llm.backend is self._llm.backend
        if self.metrics:
            self.metrics.count_result(result)
        return result

    def _refusal(self, error: Exception) -> Refusal:
        """An error's own message can quote the prompt, so it is logged only along with prompts."""
        refusal = Refusal.of(error)
        if isinstance(error, BackendError) and refusal.status == 502:
            self._has_answered = False
        said = f"{type(error).__name__}: {str(error)!r}" if self._log_prompts else type(error).__name__
        if refusal.status == 500:
            log.error("500 %s\n%s", said, "".join(traceback.format_tb(error.__traceback__)))
        else:
            log.info("%d %s", refusal.status, said)
        return refusal


async def _token_count(llm: ServedClient, calls: Calls) -> Reply:
    for part in json_reply({"input_tokens": await llm._count_tokens(**calls.keywords[0])}):
        yield part
