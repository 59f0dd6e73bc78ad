"""Final text, as it is written."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from typing import Self

from forkpoint.core.errors import Closed, ForkpointError
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Chunk

Emit = Callable[[Chunk], None]


class Stream:
    """An async iterator of chunks. For each `index`, they join to that sample's text.

    Generation starts at the first read. It stops when the stream is closed, cancelled or dropped.
    """

    def __init__(self, start: Callable[[Emit], asyncio.Task[Result]]) -> None:
        self._outcome: list[Result] = []
        # The generator must not refer to the stream, so that dropping the stream finalises it at once.
        self._chunks = _chunks(start, self._outcome)

    @property
    def result(self) -> Result:
        if not self._outcome:
            raise ForkpointError("The stream has no result yet. Read it to its end first.")
        return self._outcome[0]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        return await anext(self._chunks)

    async def aclose(self) -> None:
        await self._chunks.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


async def _chunks(
    start: Callable[[Emit], asyncio.Task[Result]], outcome: list[Result]
) -> AsyncGenerator[Chunk, None]:
    # Unbounded, since max_tokens bounds it, and a slow reader must not hold up a batch or a server's slot.
    queue: asyncio.Queue[Chunk | None] = asyncio.Queue()
    task = start(queue.put_nowait)
    task.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while chunk := await queue.get():
            yield chunk
        if task.cancelled():
            raise Closed
        outcome.append(task.result())
    finally:
        if task.cancel():
            await asyncio.wait([task])
        if not task.cancelled():
            task.exception()  # a reader that left early has no use for it
