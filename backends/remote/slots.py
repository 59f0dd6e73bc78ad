"""Keeping each steered sequence on one of a server's slots, since that is where its cache is.

Left to itself the server gives each draft any idle slot. A rejected draft holds its own for a moment
longer, so the next starts cold in another. And with more sequences than slots, each draft waits in the
server's queue and then evicts someone else. So here a sequence waits once, and then keeps its slot.
"""

from __future__ import annotations

import asyncio
import itertools
import operator
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

SlotsWithSeed = Callable[[int], Awaitable[Sequence[int]]]


@dataclass(eq=False, slots=True)
class Lease:
    """The right to one slot."""

    slot: int | None = None
    """None while the choice is left to the server."""
    search: asyncio.Task[None] | None = None
    """For the slot that the server chose."""


class Slots:
    def __init__(self, count: int, with_seed: SlotsWithSeed) -> None:
        """`with_seed` asks the server which slots last served a request with that seed."""
        self._count = count
        self._with_seed = with_seed
        self._leases: set[Lease] = set()
        self._cached: dict[int, Sequence[int]] = {}
        """The ids that each slot was left with, the latest last."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self._room = asyncio.Semaphore(count)

    async def lease(self) -> Lease:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:  # whatever ran on an earlier loop has ended with it
            self._loop = loop
            self._room = asyncio.Semaphore(self._count)
            self._leases.clear()
        await self._room.acquire()
        lease = Lease()
        self._leases.add(lease)
        return lease

    async def slot_for(self, lease: Lease, ids: Sequence[int]) -> int | None:
        """The slot to ask for. With none of ours in the way, the server chooses: it knows its clients."""
        if lease.search:
            await lease.search
            lease.search = None
        if lease.slot is None and self._held:
            lease.slot = self._best_free(ids)
        return lease.slot

    def look_up(self, lease: Lease, seed: int) -> None:
        """Find out, while a draft streams, where the server has put it. Only its last chunk would say."""

        async def search() -> None:
            found = set(await self._with_seed(seed)) - self._held
            if len(found) == 1:
                (lease.slot,) = found

        if lease.slot is None:
            lease.search = asyncio.create_task(search())

    def release(self, lease: Lease, ids: Sequence[int]) -> None:
        if lease not in self._leases:
            return
        self._leases.remove(lease)
        self._room.release()
        if lease.search:
            lease.search.cancel()
        if lease.slot is not None:
            self._cached.pop(lease.slot, None)
            self._cached[lease.slot] = ids

    @property
    def _held(self) -> set[int]:
        return {lease.slot for lease in self._leases if lease.slot is not None}

    def _best_free(self, ids: Sequence[int]) -> int:
        """The one with most of `ids` in its cache, and of equals the one that was ours last."""

        def cached_length(slot: int) -> int:
            is_same = map(operator.eq, self._cached.get(slot, ()), ids)
            return sum(itertools.takewhile(bool, is_same))

        held = self._held
        free = [slot for slot in (*reversed(self._cached), *range(self._count)) if slot not in held]
        return max(free, key=cached_length)
