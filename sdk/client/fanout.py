"""Many prompts, a bounded number at a time, each with a seed of its own."""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from forkpoint.client.keywords import DefaultSeed, Keywords
from forkpoint.core.errors import Closed, ForkpointError
from forkpoint.core.plan.rules import UnsupportedStrategyError
from forkpoint.core.results.result import Result

T = TypeVar("T")

DEFAULT_CONCURRENCY = 32

_SPACING = 0.8
_LONGEST_GAP = 0.01  # seconds, which is more than a request's CPU time


@dataclass(frozen=True, slots=True)
class Outcome:
    """What became of one prompt: a result, or an error."""

    row: int
    """The prompt's index, from 0."""
    result: Result | None = None
    error: ForkpointError | None = None


def row_seed(seed: int, row: int) -> int:
    """The seed of one row. It fits in a double, so that any JSON reader keeps it exact."""
    return int.from_bytes(hashlib.blake2b(f"{seed}:{row}".encode(), digest_size=6).digest())


async def attempt(
    generate: Callable[..., Awaitable[Result]], row: int, prompt: Any, keywords: Keywords
) -> Outcome:
    """A row's prompt is text, messages, or token ids, or the error that reading it gave."""
    if isinstance(prompt, ForkpointError):
        return Outcome(row, error=prompt)
    is_ids = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], int)
    seed = keywords.get("seed")
    if seed is not None:
        seed = DefaultSeed(row_seed(seed, row)) if isinstance(seed, DefaultSeed) else row_seed(seed, row)
    own = {"token_ids" if is_ids else "prompt": prompt, "seed": seed}
    try:
        return Outcome(row, await generate(**{**keywords, **own}))
    except (UnsupportedStrategyError, Closed):  # no row would fare better
        raise
    except ForkpointError as error:
        return Outcome(row, error=error)


async def run_concurrently(
    work: Iterable[Coroutine[Any, Any, T]], concurrency: int
) -> AsyncGenerator[T, None]:
    """Results as they come. `work` is read only as room opens up, and so only as fast as they are taken.

    Requests that start together come back together, and each then waits for the CPU time of all the
    others, wave after wave. So starts are spaced at a little under the pace of the quickest recent work.
    """
    waiting = iter(work)
    running = dict[asyncio.Task[T], float]()
    finished = asyncio.Queue[asyncio.Task[T]]()
    durations = deque[float](maxlen=64)
    due = 0.0

    def on_done(task: asyncio.Task[T]) -> None:
        durations.append(time.monotonic() - running[task])
        finished.put_nowait(task)

    try:
        while True:
            while len(running) < concurrency:
                gap = min(_SPACING * min(durations, default=0) / concurrency, _LONGEST_GAP)
                if (early := due - time.monotonic()) > 0:
                    await asyncio.sleep(early)
                if (coroutine := next(waiting, None)) is None:
                    break
                running[task := asyncio.create_task(coroutine)] = time.monotonic()
                task.add_done_callback(on_done)
                due = max(due, time.monotonic() - gap) + gap
            if not running:
                return
            del running[task := await finished.get()]
            yield task.result()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
