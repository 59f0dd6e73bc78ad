"""Keeping each steered sequence on one of a server's slots, since that is where its cache is.

Left to itself the server gives each draft any idle slot. A rejected draft holds its own for a moment
longer, so the next starts cold in another. And with more sequences than slots, each draft waits in the
server's queue and then evicts someone else. So here a sequence waits once, and then keeps its slot.
"""

from __future__ import annotations

import asyncio
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from forkpoint.backends.remote.http.endpoint import Endpoint
from forkpoint.backends.remote.servers.llamacpp.samplers import seed_for
from forkpoint.backends.remote.wire.request import DraftRequest
from forkpoint.backends.remote.wire.route import Placement
from forkpoint.core.contracts.backend import Ask
from forkpoint.core.errors import BackendError


class _Params(msgspec.Struct):
    seed: int | None = None


class _Listed(msgspec.Struct):
    id: int
    params: _Params = msgspec.field(default_factory=_Params)


@dataclass(eq=False, slots=True)
class Lease:
    """The right to one slot."""

    slot: int | None = None
    """The slot's number. It is None while the choice is left to the server."""
    search: asyncio.Task[None] | None = None
    """The task that finds out which slot the server chose."""


class Slots:
    """The slots of one server, which all cursors share."""

    @classmethod
    async def find(cls, endpoint: Endpoint) -> Slots | None:
        """The server's slots. None if it does not list each slot's seed, by which a draft's slot is found."""
        listed = await _list_slots(endpoint)
        return cls(endpoint, len(listed)) if any(slot.params.seed is not None for slot in listed) else None

    def __init__(self, endpoint: Endpoint, count: int) -> None:
        self._endpoint = endpoint
        self._count = count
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
            found = {
                slot.id for slot in await _list_slots(self._endpoint) if slot.params.seed == seed
            } - self._held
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


class SlotKeeper(Placement):
    """Sends each draft that may be rejected to the slot that has the draft before it in its cache."""

    def __init__(self, slots: Slots | None) -> None:
        self._slots = slots
        self._lease: Lease | None = None
        self._named_slot: int | None = None
        self._has_drafted = False

    async def place(self, request: DraftRequest, ask: Ask) -> DraftRequest:
        if not request.dialect.keeps_slot:
            return request
        is_verified = ask.sampling is not None and not ask.binding
        if self._slots and (is_verified or ask.watched or self._lease):
            self._lease = self._lease or await self._slots.lease()
            return replace(request, slot=await self._slots.slot_for(self._lease, request.ids()))
        if not is_verified:
            return request
        # Without a list of slots, only a finished reply names its own.
        return replace(request, slot=self._named_slot) if self._has_drafted else replace(request, length=1)

    def on_first_token(self, request: DraftRequest) -> None:
        self._has_drafted = True
        if self._slots and self._lease:
            self._slots.look_up(self._lease, seed_for(request))

    def on_finish(self, slot: int | None) -> None:
        self._has_drafted = True
        self._named_slot = slot

    def release(self, ids: Sequence[int]) -> None:
        if self._slots and self._lease:
            self._slots.release(self._lease, ids)
        self._lease = None


async def _list_slots(endpoint: Endpoint) -> list[_Listed]:
    """The list is empty if the server was started with --no-slots, or is behind a proxy that hides them."""
    try:
        return await endpoint.call_once(f"{endpoint.address.root}/slots", list[_Listed])
    except BackendError:
        return []
