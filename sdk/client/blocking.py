"""The client for scripts and notebooks. It has a loop on its own thread, so it works inside a running one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

from forkpoint.client.client import Client, Keywords, PromptArgument, connect
from forkpoint.client.loop_thread import LoopThread
from forkpoint.client.stream import Stream
from forkpoint.core.results.result import Chunk, Result

if TYPE_CHECKING:
    import httpx2
    import numpy as np
    from numpy.typing import NDArray
    from openai import AsyncOpenAI, OpenAI


def connect_blocking(target: Any = None, **settings: Any) -> BlockingClient:
    """As `connect`, for code that does not await."""
    return BlockingClient(connect(target, **settings))


class BlockingClient:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._thread = LoopThread()

    def generate(self, prompt: PromptArgument = None, **keywords: Unpack[Keywords]) -> Result:
        return self._thread.wait(self.client.generate(prompt, **keywords))

    def stream(self, prompt: PromptArgument = None, **keywords: Unpack[Keywords]) -> BlockingStream:
        return BlockingStream(self._thread, self.client.stream(prompt, **keywords))

    def score(self, token_ids: Sequence[int] | NDArray[np.integer[Any]]) -> NDArray[np.float32]:
        return self._thread.wait(self.client.score(token_ids))

    def openai(self) -> OpenAI:
        """A real blocking OpenAI client that this one answers, in this process."""
        from forkpoint.openai_api import transport

        return transport.openai_client(self.http_client())

    def http_client(self) -> httpx2.Client:
        """The HTTP client beneath `openai()`, for frameworks that build their own."""
        from forkpoint.openai_api import transport

        return transport.http_client(self.client, self._thread)

    def async_openai(self) -> AsyncOpenAI:
        """For frameworks that want both kinds. It can be used from any event loop."""
        from forkpoint.openai_api import transport

        return transport.async_openai_client(self.async_http_client())

    def async_http_client(self) -> httpx2.AsyncClient:
        from forkpoint.openai_api import transport

        return transport.async_http_client(self.client, self._thread)

    def close(self) -> None:
        if not self._thread.closed:
            self._thread.wait(self.client.aclose())
            self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class BlockingStream:
    """Iterate over it once. Leaving the loop early stops the generation."""

    def __init__(self, thread: LoopThread, stream: Stream) -> None:
        self._thread, self._stream = thread, stream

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
