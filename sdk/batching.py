"""Many prompts, a bounded number at a time, each with a seed of its own."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from forkpoint.core.errors import ForkpointError
from forkpoint.core.result import Result

T = TypeVar("T")

DEFAULT_CONCURRENCY = 32

# Requests that start together come back together, and each then waits on the CPU time of all the others,
# wave after wave. Starting them a request's worth of CPU apart keeps them apart.
_STAGGER_SECONDS = 0.004


@dataclass(frozen=True, slots=True)
class Outcome:
    """What became of one prompt: a result, or an error."""

    row: int
    """The prompt's index, from 0."""
    result: Result | None = None
    error: ForkpointError | None = None


def row_seed(seed: int, row: int) -> int:
    """It fits a double, so that any reader of JSON keeps it whole."""
    return int.from_bytes(hashlib.blake2b(f"{seed}:{row}".encode(), digest_size=6).digest())


def prompt_keywords(prompt: Any) -> dict[str, Any]:
    """A row's prompt is text, messages, or token ids."""
    is_ids = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], int)
    return {"token_ids": prompt} if is_ids else {"prompt": prompt}


async def bounded(work: Iterable[Coroutine[Any, Any, T]], concurrency: int) -> AsyncGenerator[T, None]:
    """Results as they come. `work` is read only as room opens up, and so only as fast as they are taken."""
    waiting, running, finished = iter(work), set[asyncio.Task[T]](), asyncio.Queue[asyncio.Task[T]]()
    try:
        while True:
            while len(running) < concurrency and (coroutine := next(waiting, None)):
                running.add(task := asyncio.create_task(coroutine))
                task.add_done_callback(finished.put_nowait)
                if len(running) < concurrency:
                    await asyncio.sleep(_STAGGER_SECONDS)
            if not running:
                return
            running.remove(task := await finished.get())
            yield task.result()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
