"""The client: a backend, a default strategy, and the two ways to call them."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from forkpoint import specs, targets
from forkpoint.core.backend import Backend
from forkpoint.core.errors import ForkpointError
from forkpoint.core.generate import generate
from forkpoint.core.options import Options
from forkpoint.core.plan import Unrunnable
from forkpoint.core.prompt import Message
from forkpoint.core.result import Result
from forkpoint.core.rng import Rng
from forkpoint.stream import Emit, Stream

if TYPE_CHECKING:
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
    backend, from_profile = targets.resolve(
        target, api_key, config, {"model": model, "dialect": dialect, **settings}
    )
    return Client(backend, from_profile if strategy is None else strategy, owns_backend=backend is not target)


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

    async def aclose(self) -> None:
        """Stop running calls and free the backend, unless it was passed in as an object."""
        self._closed = True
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
