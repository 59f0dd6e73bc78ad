"""Continuous batching: every cursor that waits when a pass begins is offered to it."""

from __future__ import annotations

import asyncio
from concurrent.futures import Executor
from typing import TYPE_CHECKING

from forkpoint.backends.local.job import Job
from forkpoint.core.errors import BackendError
from forkpoint.core.sampling.step import Step

if TYPE_CHECKING:
    from forkpoint.backends.local.engine import Engine

_TURNS = 3  # of the event loop, for the cursors just served to decide or fork, and be back for the next pass

_Waiting = dict[Job, asyncio.Future[Step]]


class Scheduler:
    def __init__(self, engine: Engine, thread: Executor) -> None:
        self.engine, self._thread = engine, thread
        self._queues: dict[asyncio.AbstractEventLoop, tuple[_Waiting, asyncio.Task[None]]] = {}

    @property
    def is_idle(self) -> bool:
        return not self._queues

    async def submit(self, job: Job) -> Step:
        loop = asyncio.get_running_loop()
        if loop not in self._queues:
            waiting: _Waiting = {}
            self._queues[loop] = waiting, loop.create_task(self._serve(waiting))
        future: asyncio.Future[Step] = loop.create_future()
        self._queues[loop][0][job] = future
        return await future

    async def aclose(self) -> None:
        if queue := self._queues.get(asyncio.get_running_loop()):
            queue[1].cancel()
            await asyncio.wait([queue[1]])

    async def _serve(self, waiting: _Waiting) -> None:
        loop = asyncio.get_running_loop()
        try:
            while jobs := [job for job, future in waiting.items() if not future.cancelled()]:
                await loop.run_in_executor(self._thread, self.engine.step, jobs)
                for job in [job for job, future in waiting.items() if job.outcome or future.cancelled()]:
                    _settle(waiting.pop(job), job.outcome)
                for _ in range(_TURNS):
                    await asyncio.sleep(0)
        finally:
            del self._queues[loop]
            for future in waiting.values():
                _settle(future, BackendError("The local model was closed while generating."))


def _settle(future: asyncio.Future[Step], outcome: Step | Exception | None) -> None:
    if future.done() or outcome is None:
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
