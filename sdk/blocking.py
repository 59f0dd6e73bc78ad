"""The client for scripts and notebooks. It has a loop on its own thread, so it works inside a running one."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from typing import Any, Self, TypeVar, Unpack

from forkpoint.client import Client, Keywords, PromptArgument, connect
from forkpoint.core.errors import ForkpointError
from forkpoint.core.result import Chunk, Result
from forkpoint.stream import Stream

T = TypeVar("T")


def connect_blocking(target: Any = None, **settings: Any) -> BlockingClient:
    """As `connect`, for code that does not await."""
    return BlockingClient(connect(target, **settings))


class BlockingClient:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="forkpoint-loop", daemon=True)
        self._thread.start()

    def generate(self, prompt: PromptArgument = None, **keywords: Unpack[Keywords]) -> Result:
        return self._wait(self.client.generate(prompt, **keywords))

    def stream(self, prompt: PromptArgument = None, **keywords: Unpack[Keywords]) -> BlockingStream:
        return BlockingStream(self, self.client.stream(prompt, **keywords))

    def close(self) -> None:
        if self._loop.is_closed():
            return
        self._wait(self.client.aclose())
        self._wait(self._loop.shutdown_asyncgens())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        if self._loop.is_closed():
            work.close()
            raise ForkpointError("This client is closed. Make a new one with connect_blocking().")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C


class BlockingStream:
    """Iterate over it once. Leaving the loop early stops the generation."""

    def __init__(self, client: BlockingClient, stream: Stream) -> None:
        self._client, self._stream = client, stream

    @property
    def result(self) -> Result:
        return self._stream.result

    def __iter__(self) -> Iterator[Chunk]:
        async def read() -> Chunk | None:
            return await anext(self._stream, None)

        while chunk := self._client._wait(read()):
            try:
                yield chunk
            except GeneratorExit:
                if not self._client._loop.is_closed():
                    asyncio.run_coroutine_threadsafe(self._stream.aclose(), self._client._loop)
                raise
