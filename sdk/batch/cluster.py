"""The rows on Ray workers. This process still reads the input and writes the output."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from forkpoint.batch.job import Doer, Done, Task
from forkpoint.batch.rows import Row
from forkpoint.client.client import Client
from forkpoint.client.targets import Recipe
from forkpoint.core.contracts.backend import Needs
from forkpoint.core.errors import ConfigError, ForkpointError, missing_extra

LOCAL = "local"

_LOOPBACK = "127.0.0.1"
_RESTART_SECONDS = 600  # with no worker up
_SHARED_LOSSES = 2  # of workers under one row, after which it gets one to itself
_OWN_LOSSES = 3  # of those, after which the row is taken to be what kills them
_POLL_SECONDS = 0.2


class Worker:
    """Errors are returned, since Ray would wrap a raised one in its own class and text."""

    def __init__(self, recipe: Recipe, task: Task) -> None:
        self._recipe, self._task = recipe, task
        self._llm: Client | None = None

    async def do(self, row: Row | None) -> Done | ForkpointError | None:
        """Run one row. Given no row, only build the client and load its model."""
        try:
            llm = self._llm = self._llm or Client(self._recipe.build())
            if row:
                return await self._task.do(llm, row)
            await llm.backend.capabilities(Needs())
        except ForkpointError as error:
            error.partial = None
            return error
        return None


@dataclass(frozen=True, slots=True)
class OnRay:
    address: str = LOCAL
    workers: int | None = None
    """The number of workers. The default is one for each GPU if the model is local, and otherwise two."""

    @asynccontextmanager
    async def __call__(self, llm: Client, task: Task, concurrency: int) -> AsyncIterator[Doer]:
        if llm._recipe is None:
            raise ConfigError("A worker cannot rebuild a backend object. Name the backend by URL or profile.")
        with _connected(self.address) as ray:
            count, resources = self._share_out(ray.cluster_resources(), llm._recipe.is_local)
            count = min(
                count, concurrency, getattr(getattr(llm.backend, "settings", None), "max_concurrency", count)
            )
            actor = ray.remote(Worker).options(max_restarts=-1, max_concurrency=concurrency + 1, **resources)
            recipe = llm._recipe if llm._recipe.is_local else llm._recipe.for_one_of(count)
            pool = _Pool(ray, task, [actor.remote(recipe, task) for _ in range(count)])
            try:
                yield pool.do
            finally:
                await pool.close()

    def _share_out(self, available: dict[str, float], is_local: bool) -> tuple[int, dict[str, Any]]:
        gpus = int(available.get("GPU", 0)) if is_local else 0
        count = self.workers or gpus or 2
        if gpus:
            return count, {"num_gpus": 1 / -(-count // gpus)}
        if is_local and self.address == LOCAL:  # Ray gives torch as many threads as the worker has CPUs
            return count, {"num_cpus": available["CPU"] // count}
        return count, {"num_cpus": 0, "scheduling_strategy": "SPREAD"}


class _Pool:
    """Gives each row to the least busy worker that is up. Ray restarts one that is lost."""

    def __init__(self, ray: Any, task: Task, workers: list[Any]) -> None:
        self._ray, self._task = ray, task
        self._load = dict.fromkeys(workers, 0)
        self._ready = {worker: asyncio.create_task(self._start(worker)) for worker in workers}
        self._reserved: set[Any] = set()
        self._has_lost_one = False
        # Ray's memory monitor kills a worker with an error of its own.
        self._lost = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError)

    async def do(self, row: Row) -> Done:
        for losses in range(_SHARED_LOSSES + _OWN_LOSSES):
            done = await (self._beside_others(row) if losses < _SHARED_LOSSES else self._alone(row))
            if done:
                return done
        message = f"{_OWN_LOSSES} workers were lost with only this row on them. Check their memory."
        return self._task.failed(row, "BackendError", message)

    async def _beside_others(self, row: Row) -> Done | None:
        return await self._on(await self._least_busy(), row)

    async def _alone(self, row: Row) -> Done | None:
        """Rows that only shared a worker with a deadly one must not fail with it."""
        worker = await self._least_busy()
        self._reserved.add(worker)
        try:
            while self._load[worker]:
                await asyncio.sleep(_POLL_SECONDS)
            await asyncio.wait([self._ready[worker]])  # one of the others may have killed it meanwhile
            return await self._on(worker, row)
        finally:
            self._reserved.remove(worker)

    async def _on(self, worker: Any, row: Row) -> Done | None:
        """Run a row on this worker. Return None if the worker was lost."""
        ready = self._ready[worker]
        self._load[worker] += 1
        try:
            done: Done = _unwrapped(await worker.do.remote(row))
            return done
        except self._lost:
            self._has_lost_one = True
            if self._ready[worker] is ready:
                logging.getLogger("forkpoint").warning("A worker was lost. Its rows are being done again.")
                self._ready[worker] = asyncio.create_task(self._start(worker))
            return None
        finally:
            self._load[worker] -= 1

    async def close(self) -> None:
        for worker, ready in self._ready.items():
            ready.cancel()
            self._ray.kill(worker)
        await asyncio.gather(*self._ready.values(), return_exceptions=True)

    async def _start(self, worker: Any) -> None:
        """While a worker restarts, Ray fails its tasks in place of holding them."""
        errors = self._ray.exceptions
        while True:
            try:
                _unwrapped(await worker.do.options(max_task_retries=_OWN_LOSSES).remote(None))
                return
            except (errors.ActorUnavailableError, errors.OutOfMemoryError):
                await asyncio.sleep(1)
            except errors.RayError as error:
                raise ForkpointError(
                    f"A Ray worker cannot start. Is Forkpoint installed on each node? {error}"
                ) from None

    async def _least_busy(self) -> Any:
        """A worker that is slow to start, or cannot, matters only once no other is up."""
        give_up = time.monotonic() + _RESTART_SECONDS
        while True:
            started = {worker: ready.exception() for worker, ready in self._ready.items() if ready.done()}
            up = [worker for worker, failure in started.items() if failure is None]
            free = [worker for worker in up if worker not in self._reserved]
            if free:
                return min(free, key=self._load.__getitem__)
            failure = next(filter(None, started.values()), None)
            if failure and not up and len(started) == len(self._ready):
                raise failure
            # A first start may take as long as a model does to download.
            if up or not self._has_lost_one:
                give_up = time.monotonic() + _RESTART_SECONDS
            elif time.monotonic() > give_up:
                raise ForkpointError(
                    "No Ray worker has come back. Check the cluster, and run the same command."
                )
            await asyncio.sleep(_POLL_SECONDS)


def _unwrapped(reply: Any) -> Any:
    if isinstance(reply, ForkpointError):
        raise reply
    return reply


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == LOCAL:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on every system, this keeps it on loopback
    try:
        import ray
    except ImportError as error:
        raise missing_extra("ray", "--ray", error) from None
    try:
        # Even with the dashboard and statistics off, Ray starts a process that asks the clouds' metadata
        # services where it runs. No setting prevents that, but Ray skips the process if its port is taken.
        with socket.create_server((_LOOPBACK, 0)) as taken:
            ray.init(
                address,
                include_dashboard=False,
                dashboard_host=_LOOPBACK,
                dashboard_port=taken.getsockname()[1],
                logging_level=logging.CRITICAL,
                log_to_driver=False,
            )
    except (ConnectionError, ValueError) as error:
        raise ConfigError(
            f"Cannot join Ray at {address!r}: {error} Check the address, or leave it out."
        ) from None
    try:
        yield ray
    finally:
        ray.shutdown()
