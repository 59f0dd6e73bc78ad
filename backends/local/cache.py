"""The key-value cache, built for forks and rewinds.

An arena is a fixed block of slots, filled from the left. Its slots form a tree: each holds one token
and hangs from the slot of the token before. A sequence is a path in that tree, so a fork shares its
prefix, a rewind shortens a list, and a revisit finds its old slots. Attention reads an arena in place,
with a mask for each path, or on a GPU gathers each path out of it.

Nothing is freed slot by slot. When an arena is full, each sequence in it copies its own path to
another, as in a copying garbage collector, and an arena that nobody has used of late is dropped whole.
That also keeps the slots that a sequence must mask out in proportion to its length.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from forkpoint.backends.local.job import Seat, Slots, no_slots

_RECENT_TICKS = 4  # an arena used within this many passes is taken to be in use
_IDLE_ARENAS = 16  # kept for prompts that come again


@dataclass(frozen=True, slots=True)
class Layout:
    shapes: tuple[tuple[int, int], ...]
    """The key heads and the head size of each layer that has keys of its own."""
    owners: tuple[int, ...]
    """For each layer, the index of its keys in `shapes`. A later layer may read an earlier one's."""
    dtype: torch.dtype
    device: torch.device

    @property
    def bytes_per_token(self) -> int:
        return 2 * sum(heads * size for heads, size in self.shapes) * self.dtype.itemsize


class Arena:
    def __init__(self, layout: Layout, capacity: int) -> None:
        self.device = layout.device
        self.planes = [
            torch.empty((1, heads, capacity, size), dtype=layout.dtype, device=layout.device)
            for heads, size in layout.shapes
            for _ in ("keys", "values")
        ]
        self.capacity = capacity
        self.positions = np.empty(capacity, dtype=np.int64)
        self.used = 0
        self.written = 0
        """Slots from here to `used` are promised to the pass being planned, and hold nothing yet."""
        self.tick = 0
        self._children: dict[tuple[int, int], int] = {}

    def follow(self, root: int, ids: Sequence[int], slots: Slots) -> Slots:
        """Extend the path `slots` as far as the tree already has `ids`."""
        slot: int | None = slots[-1] if slots else root
        for index in range(len(slots), len(ids)):
            assert slot is not None
            if (slot := self._children.get((slot, ids[index]))) is None:
                break
            slots.append(slot)
        return slots

    def grow(self, root: int, ids: Sequence[int], slots: Slots, length: int) -> None:
        """Extend the path `slots` to `length` with new slots."""
        for position in range(len(slots), length):
            self._children[slots[-1] if slots else root, ids[position]] = self.used
            self.positions[self.used] = position
            slots.append(self.used)
            self.used += 1

    def drop(self) -> None:
        """Free the memory now, though seats may point here for a while yet."""
        self.planes = []
        self.capacity = 0
        self._children.clear()


class Cache:
    def __init__(self, layout: Layout, limit: int, spare: int, is_gathered: bool = False) -> None:
        """`spare` is the room that a new arena leaves for growth and company."""
        self.is_gathered = is_gathered
        self.arenas: list[Arena] = []
        self.limit = limit
        self._layout, self._spare = layout, max(1, min(spare, limit // 4))
        self._tick = 0

    @property
    def held(self) -> int:
        return sum(arena.capacity for arena in self.arenas)

    def begin_pass(self) -> None:
        self._tick += 1
        for arena in self._idle()[:-_IDLE_ARENAS]:
            self._drop(arena)

    def end_pass(self) -> None:
        for arena in self.arenas:
            arena.written = arena.used

    def abandon_pass(self) -> None:
        """Forget the arenas that a failed pass left half written."""
        for arena in [arena for arena in self.arenas if arena.tick == self._tick]:
            self._drop(arena)

    def clear(self) -> None:
        for arena in self.arenas.copy():
            self._drop(arena)

    def shed(self) -> None:
        """Memory ran out: give back what is idle."""
        for arena in self._idle():
            self._drop(arena)

    def seat(self, seat: Seat, ids: Sequence[int], may_move: bool) -> bool:
        """Point `seat` at the longest cached start of `ids`, in an arena with room for the rest.

        False if the memory for that is in use, so that the sequence has to wait.
        """
        arena = seat.arena
        if arena is not None and arena.capacity:
            if seat.ids is not ids:  # see `Ids`
                del seat.slots[_shared_length(seat.ids, ids) :]
            arena.follow(seat.root, ids, seat.slots)
        seat.ids = ids
        full = arena is None or not arena.capacity or arena.used + len(ids) - len(seat.slots) > arena.capacity
        if full and not (may_move and self._move(seat, ids)):
            return False
        assert seat.arena is not None
        seat.arena.tick = self._tick
        return True

    def _move(self, seat: Seat, ids: Sequence[int]) -> bool:
        paths = {arena: arena.follow(seat.root, ids, no_slots()) for arena in self.arenas}
        hosts = [arena for arena, path in paths.items() if self._welcomes(arena, len(path), len(ids))]
        ready = {arena: [slot for slot in path if slot < arena.written] for arena, path in paths.items()}
        source = max(ready, key=lambda arena: len(ready[arena]), default=None)

        target = max(hosts, key=lambda arena: len(paths[arena]), default=None) or self._allocate(
            len(ids), source
        )
        if target is None:
            return False
        slots = paths.get(target, no_slots())
        # Slots that are only promised cannot be copied from, but can be hung from.
        if source is not None and source.capacity and len(ready[source]) > len(slots):
            copied = torch.tensor(ready[source][len(slots) :], device=self._layout.device)
            start = target.used
            target.tick = self._tick
            target.grow(seat.root, ids, slots, len(ready[source]))
            for plane, source_plane in zip(target.planes, source.planes, strict=True):
                plane[:, :, start : target.used] = source_plane[:, :, copied]
        seat.arena, seat.slots = target, slots
        return True

    def _welcomes(self, arena: Arena, matched: int, length: int) -> bool:
        """Sharing an arena saves attention calls and memory, and costs masked-out work unless gathered."""
        has_room = arena.used + length - matched + self._spare // 4 <= arena.capacity
        tolerated = max(self._spare, length) if self._in_use(arena) else max(32, length // 8)
        return has_room and (self.is_gathered or arena.used - matched <= tolerated)

    def _allocate(self, length: int, source: Arena | None) -> Arena | None:
        capacity = min(length + max(self._spare, length // 2), self.limit)
        idle = sorted(self._idle(), key=lambda arena: arena is source)
        if self.held - sum(arena.capacity for arena in idle) + capacity > self.limit:
            return None
        while self.held + capacity > self.limit:
            self._drop(idle.pop(0))
        self.arenas.append(Arena(self._layout, capacity))
        return self.arenas[-1]

    def _in_use(self, arena: Arena) -> bool:
        return arena.tick > self._tick - _RECENT_TICKS

    def _idle(self) -> list[Arena]:
        return sorted(
            (arena for arena in self.arenas if not self._in_use(arena)), key=lambda arena: arena.tick
        )

    def _drop(self, arena: Arena) -> None:
        self.arenas.remove(arena)
        arena.drop()


def _shared_length(old: Sequence[int], new: Sequence[int]) -> int:
    length = min(len(old), len(new))
    if old[:length] == new[:length]:
        return length
    return next((index for index in range(length) if old[index] != new[index]), length)
