"""The client: a backend, a default strategy, and the two ways to call them."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from forkpoint import specs, targets
from forkpoint.config import Profile, load
from forkpoint.core.backend import Backend
from forkpoint.core.errors import ForkpointError, unknown
from forkpoint.core.generate import generate
from forkpoint.core.options import Options
from forkpoint.core.plan import Unrunnable
from forkpoint.core.prompt import Message
from forkpoint.core.result import Result
from forkpoint.core.rng import Rng
from forkpoint.stream import Emit, Stream

if TYPE_CHECKING:
    import httpx2
    from openai import AsyncOpenAI

PromptArgument = str | Iterable[Message] | None


class Keywords(TypedDict, total=False):
    """The keywords of `generate` and `stream`. None stands for the default."""

    strategy: specs.Spec | None
    n: int | None
    max_tokens: int | None
    stop: str | Sequence[str] | None
    seed: int | None
    strict: bool
    top_logprobs: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    system: str | None
    prefill: str | None
    raw: str | None
    token_ids: Sequence[int] | None
    chat_template_kwargs: Mapping[str, Any] | None
    extra_body: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    response_format: Mapping[str, Any] | type | None
    max_requests: int | None
    max_billed_tokens: int | None
    deadline: float | None


def connect(
    target: str | AsyncOpenAI | Backend | None = None,
    *,
    model: str | None = None,
    api_key: str | None = None,
    dialect: str | Mapping[str, Any] | None = None,
    strategy: specs.Spec | None = None,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Client:
    """A client for a base URL, `local:MODEL`, a profile, an `AsyncOpenAI` or a backend object.

    With no target it takes FORKPOINT_BACKEND, then the config's default, then a small local model.
    Nothing is sent or loaded until the first call. `settings` go to the backend.
    """
    found = targets.resolve(target, api_key, config, {"model": model, "dialect": dialect, **settings})
    client = Client(
        found.backend, found.strategy if strategy is None else strategy, found.backend is not target
    )
    client._config, client._source = config, found.source
    return client


class Client:
    """Safe to share: any number of calls can run on it at once, each with its own settings."""

    def __init__(
        self, backend: Backend, strategy: specs.Spec | None = None, owns_backend: bool = False
    ) -> None:
        specs.parse(strategy)
        self.backend, self.strategy = backend, strategy
        self._owns_backend = owns_backend
        self._running: set[asyncio.Task[Result]] = set()
        self._closed = False
        self._config: str | os.PathLike[str] | None = None
        self._source: Profile | None = None
        self._siblings: dict[str, Client] = {}

    def __repr__(self) -> str:
        return f"Client({self.backend!r})"

    async def generate(self, prompt: PromptArgument = None, **keywords: Unpack[Keywords]) -> Result:
        """Draw `n` samples for a user's text or a list of OpenAI-style messages."""
        task = self._prepare(prompt, keywords)(None)
        try:
            return await task
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if caller and not caller.cancelling():
                raise ForkpointError("The client was closed while this call was running.") from None
            raise

    def stream(self, prompt: PromptArgument = None, **keywords: Unpack[Keywords]) -> Stream:
        """As `generate`, but yields text as soon as no rewind can take it back."""
        return Stream(self._prepare(prompt, keywords))

    def openai(self) -> AsyncOpenAI:
        """A real `AsyncOpenAI` that this client answers, in this process."""
        from forkpoint.openai_api import transport  # it is built on this module, and loads openai

        return transport.async_openai_client(self.http_client())

    def http_client(self) -> httpx2.AsyncClient:
        """The HTTP client beneath `openai()`, for frameworks that build their own."""
        from forkpoint.openai_api import transport

        return transport.async_http_client(self)

    @functools.cached_property
    def profiles(self) -> Mapping[str, Profile]:
        """Those of the config file, as it was when first asked."""
        return load(self._config).profiles

    def profile(self, name: str) -> Client:
        """A client for that profile, which closes with this one. Alike backends are shared."""
        if name not in self.profiles:
            raise unknown("profile", name, self.profiles)
        if name not in self._siblings:
            profile = self.profiles[name]
            twin = next(
                (it for it in (self, *self._siblings.values()) if profile.has_backend_of(it._source)), None
            )
            sibling = Client(twin.backend if twin else targets.build(profile), profile.strategy, twin is None)
            sibling._source, sibling._closed = profile, self._closed
            self._siblings[name] = sibling
        return self._siblings[name]

    async def aclose(self) -> None:
        """Stop running calls and free the backend, unless it was passed in as an object."""
        self._closed = True
        for sibling in reversed(list(self._siblings.values())):  # those that share a backend before its owner
            await sibling.aclose()
        if running := [task for task in self._running if task.cancel()]:
            await asyncio.wait(running)
        if self._owns_backend:
            await self.backend.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _prepare(
        self, given: PromptArgument, keywords: Keywords
    ) -> Callable[[Emit | None], asyncio.Task[Result]]:
        """Check everything now, and return a function that starts the call."""
        values: dict[str, Any] = {name: value for name, value in keywords.items() if value is not None}
        spec = values.pop("strategy", self.strategy)
        options = Options.parse(values)
        prompt, strategy = options.prompt(given), specs.parse(spec, options.base_values)

        async def run(emit: Emit | None) -> Result:
            try:
                return await generate(self.backend, prompt, strategy, options, Rng(options.seed), emit)
            except Unrunnable as error:
                runnable = [name for name, it in specs.with_defaults() if it.runs_on(error.offered)]
                error.args = (f"{error} These strategies do run here: {', '.join(runnable)}.",)
                raise

        def start(emit: Emit | None) -> asyncio.Task[Result]:
            if self._closed:
                raise ForkpointError("This client is closed. Make a new one with connect().")
            task = asyncio.create_task(run(emit))
            self._running.add(task)
            task.add_done_callback(self._running.discard)
            return task

        return start
