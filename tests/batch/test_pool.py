"""What lost workers cost. Ray's own errors come from a stand-in for its actors, since memory cannot
be run out of at will. `test_crashes` kills a real worker.
"""

import asyncio
from types import SimpleNamespace

import pytest
import ray

import forkpoint as fp
from forkpoint.batch import cluster
from forkpoint.batch.job import Done, Task
from forkpoint.batch.rows import Row


class Actor:
    """A deadly row takes all the rows that are running with it."""

    def __init__(self, deadly=(), start=None):
        self.do = SimpleNamespace(remote=self._do, options=lambda **_: self.do)
        self._deadly = deadly
        self._start = start
        self._deaths = 0

    async def _do(self, row):
        if row is None:
            return await self._start() if self._start else None
        deaths = self._deaths
        await asyncio.sleep(0.001 if row.number in self._deadly else 0.01)
        self._deaths += row.number in self._deadly
        if self._deaths > deaths:
            raise ray.exceptions.OutOfMemoryError("The node ran low on memory.")
        return Done(row.number, b"")


async def failed_rows(*actors):
    pool = cluster._Pool(
        SimpleNamespace(exceptions=ray.exceptions, kill=lambda _: None), Task({}, {}), actors
    )
    try:
        async with asyncio.timeout(30):
            done = await asyncio.gather(*(pool.do(Row(number, number)) for number in range(8)))
    finally:
        await pool.close()
    return [each.row for each in done if each.error]


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(cluster, "_POLL_SECONDS", 0.001)


async def test_only_the_row_that_uses_up_the_memory_fails():
    assert await failed_rows(Actor(deadly=[3])) == [3]


async def never():
    await asyncio.Event().wait()


async def broken():
    raise ray.exceptions.RayError("No module named forkpoint")


@pytest.mark.parametrize("start", [never, broken])
async def test_a_worker_that_does_not_come_up_leaves_the_rows_to_the_others(start):
    assert await failed_rows(Actor(start=start), Actor()) == []


async def test_with_no_worker_at_all_the_run_stops():
    with pytest.raises(fp.ForkpointError, match="cannot start"):
        await failed_rows(Actor(start=broken), Actor(start=broken))
