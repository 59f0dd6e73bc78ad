"""The API itself, apart from how a request reaches it."""

from __future__ import annotations

import logging
import time
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import msgspec

from forkpoint.client import specs
from forkpoint.core.contracts.backend import Needs
from forkpoint.core.errors import CapabilityError
from forkpoint.core.results.result import Result, chat_completion
from forkpoint.openai_api.errors import Refusal
from forkpoint.openai_api.events import DONE, Events, event
from forkpoint.openai_api.guard import Limits
from forkpoint.openai_api.request import ChatRequest
from forkpoint.openai_api.served import ServedClient

DEFAULT_MODEL = "forkpoint"

_OTHER_ROUTES = {
    "/responses": "Switch the client to Chat Completions: OpenAIChatCompletionsModel in the Agents SDK, "
    "OpenAIChatModel in pydantic-ai, use_responses_api=False in LangChain, model_type='chat' in DSPy.",
    "/completions": "Switch the client to chat: is_chat_model=True in LlamaIndex, ChatOpenAI in LangChain.",
    "/embeddings": "Point the embedding client's base_url at the model's own server.",
}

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


def json_reply(data: Any, status: int = 200) -> tuple[Head, bytes]:
    body = msgspec.json.encode(data)
    headers = {"content-type": "application/json", "content-length": str(len(body))}
    if status == 429:
        headers["retry-after"] = "1"
    elif status not in (200, 503):
        headers["x-should-retry"] = "false"  # the backend has been retried, and a retry reruns the strategy
    return Head(status, headers), body


class Api:
    def __init__(self, llm: ServedClient, limits: Limits, log_prompts: bool = False) -> None:
        self._llm, self._limits, self._log_prompts = llm, limits, log_prompts
        self._profiles = llm._profiles
        self._admitted = 0

    async def reply(self, method: str, path: str, read_body: Callable[[], Awaitable[bytes]]) -> Reply:
        began = False
        try:
            async with aclosing(
                self._route(method, path.rstrip("/").removeprefix("/v1"), read_body)
            ) as parts:
                async for part in parts:
                    began = True
                    yield part
        except Exception as error:
            refusal = self._refusal(error)
            for part in (event(refusal.body), DONE) if began else json_reply(refusal.body, refusal.status):
                yield part

    def _route(self, method: str, path: str, read_body: Callable[[], Awaitable[bytes]]) -> Reply:
        is_chat, is_models = path == "/chat/completions", (path + "/").startswith("/models/")
        if not (is_chat or is_models):
            advice = _OTHER_ROUTES.get("/" + path.lstrip("/").partition("/")[0], "Check the base URL.")
            raise Refusal(404, f"Forkpoint serves only /v1/chat/completions and /v1/models. {advice}")
        if method != (expected := "POST" if is_chat else "GET"):
            raise Refusal(405, f"This route takes {expected}.")
        return self._chat(read_body) if is_chat else self._models(path.removeprefix("/models").lstrip("/"))

    async def _models(self, name: str) -> Reply:
        def model(id: str) -> dict[str, Any]:
            return {"id": id, "object": "model", "created": 0, "owned_by": "forkpoint"}

        listing = [model(id) for id in dict.fromkeys([DEFAULT_MODEL, *self._profiles])]
        for part in json_reply(model(name) if name else {"object": "list", "data": listing}):
            yield part

    async def _chat(self, read_body: Callable[[], Awaitable[bytes]]) -> Reply:
        if self._admitted >= self._limits.queue:
            message = f"This server has its limit of {self._limits.queue:,} requests (queue). Try again soon."
            raise Refusal(429, message, "rate_limit_exceeded")
        self._admitted += 1
        try:
            request = ChatRequest.parse(await read_body(), self._limits)
            if self._log_prompts:
                log.info("messages: %r", request.messages)
            async with aclosing(self._complete(request, await self._client_for(request))) as parts:
                async for part in parts:
                    yield part
        finally:
            self._admitted -= 1

    async def _client_for(self, request: ChatRequest) -> ServedClient:
        llm = self._llm.profile(request.model) if request.model in self._profiles else self._llm
        search = specs.parse(llm._parts if request.strategy is None else request.strategy).search
        self._limits.require("n", search.breadth(request.n), "The number of samples")
        self._limits.require("ranks", max(search.watches, request.top_logprobs), "The number of logprobs")
        if request.forwarded and not (await llm.backend.capabilities(Needs())).extra_body:
            raise CapabilityError(
                f"This backend cannot apply {', '.join(request.forwarded)}. Leave that out."
            )
        return llm

    async def _complete(self, request: ChatRequest, llm: ServedClient) -> Reply:
        started, keywords = time.monotonic(), request.keywords(self._limits, llm._defaults)
        if not request.stream:
            result = await llm.generate(request.prompt, **keywords)
            _log_result(result, started)
            top_logprobs = request.top_logprobs if request.logprobs else None
            for part in json_reply(chat_completion(result, top_logprobs)):
                yield part
            return

        async with llm.stream(request.prompt, **keywords) as stream:
            # The head waits for the first text, so that most failures still get a status of their own.
            chunk = await anext(stream, None)
            events = Events(request, llm.backend.model)
            yield _STREAM
            yield events.opening() + (events.of(chunk) if chunk else b"")
            async for chunk in stream:
                yield events.of(chunk)
            _log_result(stream.result, started)
            yield b"".join(events.closing(stream.result))

    def _refusal(self, error: Exception) -> Refusal:
        """An error's own message can quote the prompt, so it is logged only along with prompts."""
        refusal = Refusal.of(error)
        said = f"{type(error).__name__}: {str(error)!r}" if self._log_prompts else type(error).__name__
        if refusal.status == 500:
            log.error("500 %s\n%s", said, "".join(traceback.format_tb(error.__traceback__)))
        else:
            log.info("%d %s", refusal.status, said)
        return refusal


def _log_result(result: Result, started: float) -> None:
    log.info("200 in %.2f s: %s; %s", time.monotonic() - started, result.usage, result.fidelity)
