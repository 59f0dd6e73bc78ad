"""The client for scripts and notebooks. It has a loop on its own thread, so it works inside a running one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

from forkpoint.client import specs, targets
from forkpoint.client.client import Client, connect
from forkpoint.client.episode import BlockingEpisode
from forkpoint.client.fanout import DEFAULT_CONCURRENCY, Outcome
from forkpoint.client.keywords import ChoiceKeywords, Keywords, PromptArgument
from forkpoint.client.loop_thread import LoopThread
from forkpoint.client.stream import Stream
from forkpoint.client.tables import prompts_of
from forkpoint.core.choice.choose import Choice
from forkpoint.core.contracts.backend import Backend
from forkpoint.core.request.prompt import Message
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Chunk
from forkpoint.core.settings import Count, checked

if TYPE_CHECKING:
    import httpx2
    import numpy as np
    from numpy.typing import NDArray
    from openai import AsyncOpenAI, OpenAI


def connect_blocking(
    target: targets.Target = None,
    *,
    model: str | None = None,
    api_key: str | None = None,
    dialect: str | Mapping[str, Any] | None = None,
    strategy: specs.StrategySpec | None = None,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> BlockingClient:
    """Return a client for code that does not await. The arguments are those of `connect`.

    Example:
        >>> import forkpoint as fp
        >>> from forkpoint.testing import ToyBackend, ToyModel
        >>> with fp.connect_blocking(ToyBackend(ToyModel.script("Hello", "!"))) as llm:
        ...     llm.generate("Greet me.").text
        'Hello!'
    """
    settings |= {"model": model, "api_key": api_key, "dialect": dialect, "config": config}
    return BlockingClient(connect(target, strategy=strategy, **settings))


class BlockingClient:
    """The calls of `Client`, without `await`."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._thread = LoopThread()

    @property
    def backend(self) -> Backend:
        return self._client.backend

    def generate(self, prompt: PromptArgument = None, **keywords: Unpack[Keywords]) -> Result:
        return self._thread.wait(self._client.generate(prompt, **keywords))

    def stream(self, prompt: PromptArgument = None, **keywords: Unpack[Keywords]) -> BlockingStream:
        return BlockingStream(self._thread, self._client.stream(prompt, **keywords))

    def batch(
        self,
        prompts: Iterable[PromptArgument | Sequence[int] | Mapping[str, Any]],
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        column: str | None = None,
        **keywords: Unpack[Keywords],
    ) -> Iterator[Outcome]:
        """`prompts` is read on the caller's thread, so it may use a database, or this very client."""
        attempts = self._client._attempts(prompts_of(prompts, column), keywords)
        return self._thread.as_completed(attempts, checked("concurrency", concurrency, Count))

    def choose(
        self, prompt: PromptArgument, options: Iterable[str], **keywords: Unpack[ChoiceKeywords]
    ) -> Choice:
        return self._thread.wait(self._client.choose(prompt, options, **keywords))

    def episode(self, messages: str | Iterable[Message], **keywords: Unpack[Keywords]) -> BlockingEpisode:
        return BlockingEpisode(self._thread, self._client.episode(messages, **keywords))

    def score(self, token_ids: Sequence[int] | NDArray[np.integer[Any]]) -> NDArray[np.float32]:
        return self._thread.wait(self._client.score(token_ids))

    def name_weights(self, name: str) -> None:
        self._client.name_weights(name)

    def openai(self) -> OpenAI:
        """A real blocking OpenAI client that this one answers, in this process."""
        from forkpoint.openai_api import transport

        return transport.openai_client(self.http_client())

    def http_client(self) -> httpx2.Client:
        """The HTTP client beneath `openai()`, for frameworks that build their own."""
        from forkpoint.openai_api import transport

        return transport.http_client(self._client, self._thread)

    def async_openai(self) -> AsyncOpenAI:
        """An `AsyncOpenAI` that this client answers. It can be used from any event loop."""
        from forkpoint.openai_api import transport

        return transport.async_openai_client(self.async_http_client())

    def async_http_client(self) -> httpx2.AsyncClient:
        from forkpoint.openai_api import transport

        return transport.async_http_client(self._client, self._thread)

    def close(self) -> None:
        if not self._thread.closed:
            self._thread.wait(self._client.aclose())
            self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class BlockingStream:
    """Iterate over it once. Leaving the loop early stops the generation."""

    def __init__(self, thread: LoopThread, stream: Stream) -> None:
        self._thread = thread
        self._stream = stream

    @property
    def result(self) -> Result:
        return self._stream.result

    def __iter__(self) -> Iterator[Chunk]:
        async def read() -> Chunk | None:
            return await anext(self._stream, None)

        while chunk := self._thread.wait(read()):
            try:
                yield chunk
            except GeneratorExit:
                if not self._thread.closed:
                    self._thread.start(self._stream.aclose())
                raise
