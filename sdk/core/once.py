"""Set-up that runs on first use."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Once(Generic[T]):
    """Runs `make` once, however many callers wait. They share a failure, and a later caller tries again.

    A caller that is cancelled leaves the work running for the others; the last one stops it.
    """

    def __init__(self, make: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._make = make
        self._task: asyncio.Task[T] | None = None
        self._waiting = 0

    @property
    def value(self) -> T | None:
        """The result, if there is one yet."""
        task = self._task
        return task.result() if task and task.done() and not _failed(task) else None

    async def __call__(self) -> T:
        task = self._task
        if task is None or task.cancelling() or (task.done() and _failed(task)):
            task = self._task = asyncio.create_task(self._make())
        if task.done():
            return task.result()
        self._waiting += 1
        try:
            return await asyncio.shield(task)
        finally:
            self._waiting -= 1
            if not self._waiting and task.cancel():
                await asyncio.wait([task])


def _failed(task: asyncio.Task[Any]) -> bool:
    return task.cancelled() or task.exception() is not None
