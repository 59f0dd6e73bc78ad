"""Cached decoding through a model's own transformers cache, for architectures that cannot be packed.

Such a cache may hold recurrent state, which can only move forward. So a sequence keeps its own, and copies
are put aside as checkpoints: after the prompt, and every so many tokens. A fork or a rewind copies the
longest one that fits, and replays the tokens from there. Sequences that need one more token share a pass.
"""

from __future__ import annotations

import copy
import itertools
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from forkpoint.backends.local.job import Job, Seat
from forkpoint.backends.local.stepper import Output, Stepper, joined, row_of

_CHECKPOINT_TOKENS = 32  # between two; a rewind replays at most this many more than it must
_CHECKPOINTS = 3  # that a sequence keeps, besides its prompt's
_PROMPTS = 16  # kept for samples that start late, and for prompts that come again
_FREE_PADDING = 256  # tokens; past that, sequences share a pass only with those of a like length


@dataclass(slots=True, eq=False)
class _State:
    """A cache that holds the first `length` of `ids`, and what the model gave after them."""

    root: int
    ids: Sequence[int]
    length: int = 0
    past: Any = None
    row: int = 0
    rows: int = 1
    """How many sequences `past` holds, of which this one is in `row`."""
    logits: Tensor | None = None
    attention: Tensor | None = None
    size: int = 0
    """The size of the state in bytes, when it was last copied."""
    checkpoints: list[_State] = field(default_factory=list)
    origin: Literal["start", "rewind"] | None = None
    """Why this state was made, if that was in the present pass."""

    def own_past(self) -> Any:
        """A cache that holds no other sequence."""
        return self.past if self.rows == 1 else row_of(self.past, self.row, self.length)

    def copy(self) -> _State:
        copies: dict[int, Any] = {}
        past, logits = copy.deepcopy((self.own_past(), self.logits), copies)
        self.size = sum(tensor.nbytes for tensor in copies.values() if isinstance(tensor, Tensor))
        return _State(self.root, self.ids, self.length, past, 0, 1, logits, self.attention, self.size)

    def leads_to(self, job: Job) -> bool:
        lacks_attention = job.attention and self.attention is None  # which takes the last token again
        longest = len(job.ids) - 1 if lacks_attention else len(job.ids)
        if self.root != job.seat.root or self.length > longest:
            return False
        return self.ids is job.ids or job.ids[: self.length] == self.ids[: self.length]

    def take(self, output: Output, row: int, length: int) -> None:
        self.past = output.past
        self.row = row
        self.rows = len(output.logits)
        self.length = length
        self.logits = output.logits[row] if self.rows == 1 else output.logits[row].clone()
        self.attention = None if output.attention is None else output.attention[row]


class OwnCache:
    def __init__(
        self, stepper: Stepper, chunk_tokens: int, limit_bytes: int, limit_tokens: int | None
    ) -> None:
        self._stepper = stepper
        self._chunk_tokens = chunk_tokens
        self._limit_bytes = limit_bytes
        self._limit_tokens = limit_tokens
        self._sequences: WeakKeyDictionary[Seat, _State] = WeakKeyDictionary()
        """The least recently used is first. Each goes when its cursor does."""
        self._prompts: deque[_State] = deque(maxlen=_PROMPTS)

    def admit(self, jobs: Sequence[Job], most: int) -> list[Job]:
        """The oldest jobs that fit in the cache together, and at least one."""
        if not self._stepper.takes_batches:
            return [jobs[0]]
        oldest = sorted(jobs, key=lambda job: job.seat.ticket)[:most]
        if self._limit_tokens is None:
            typical = max((state.size for state in self._sequences.values()), default=0)
            return oldest[: max(1, self._limit_bytes // max(typical, 1))]
        totals = itertools.accumulate(len(job.ids) for job in oldest)
        return oldest[: max(1, sum(total <= self._limit_tokens for total in totals))]

    def step(self, jobs: Sequence[Job]) -> tuple[Tensor, Tensor]:
        """The logits and the attention statistics after each job's ids."""
        states: dict[Job, _State] = {}
        decoding: dict[int, list[Job]] = {}
        for job in jobs:
            state = states[job] = self._take_state(job, taken=states.values())
            job.computed = len(job.ids) - state.length
            if job.computed == 1 and state.length:
                decoding.setdefault((state.length // _FREE_PADDING).bit_length(), []).append(job)
            else:
                self._advance_alone(job, state)
                self._put_back(job, state)
        for group in decoding.values():
            self._advance_together(group, [states[job] for job in group])
            for job in group:
                self._put_back(job, states[job])
        self._release_old_company()
        self._evict()

        logits = torch.stack([state.logits for state in states.values() if state.logits is not None])
        unwatched = logits.new_zeros(4, dtype=torch.float32)
        attention = [unwatched if state.attention is None else state.attention for state in states.values()]
        return logits, torch.stack(attention)

    def clear(self) -> None:
        self._sequences.clear()
        self._prompts.clear()

    def _states(self) -> list[_State]:
        sequences = list(self._sequences.values())
        return [
            *self._prompts,
            *sequences,
            *(state for sequence in sequences for state in sequence.checkpoints),
        ]

    def _take_state(self, job: Job, taken: Iterable[_State]) -> _State:
        """The sequence's own state, or else a copy of the longest one that the job's ids go on from.

        It is out of the cache while it changes, so that a pass that fails leaves nothing half done.
        `taken` are the states that are out already, one of which may be that of a fork's parent.
        """
        state = own = self._sequences.get(job.seat)
        if state is None or not state.leads_to(job):
            fitting = [state for state in (*self._states(), *taken) if state.leads_to(job)]
            longest = max(fitting, key=lambda state: state.length, default=None)
            state = longest.copy() if longest else _State(job.seat.root, ())
            state.checkpoints = [it for it in own.checkpoints if it.leads_to(job)] if own else []
            state.origin = "rewind" if own else "start"
        self._sequences.pop(job.seat, None)
        state.ids = job.ids
        return state

    def _put_back(self, job: Job, state: _State) -> None:
        start = state.length - job.computed
        if state.origin == "start" and (start == 0 or job.computed > _CHECKPOINT_TOKENS):
            self._prompts.append(state.copy())
        elif state.origin or state.length // _CHECKPOINT_TOKENS > start // _CHECKPOINT_TOKENS:
            # After a rewind too, since a rule that has come back here may well do so again.
            state.checkpoints = _spread([*state.checkpoints, state.copy()])
        state.origin = None
        self._sequences[job.seat] = state

    def _advance_alone(self, job: Job, state: _State) -> None:
        while state.length < len(job.ids):
            start = state.length
            # Attention is watched in a pass of the last token alone.
            is_watched = job.attention and start == len(job.ids) - 1
            stop = len(job.ids) - 1 if job.attention and not is_watched else len(job.ids)
            if self._stepper.takes_chunks:
                stop = min(stop, start + self._chunk_tokens)
            elif start:
                stop = start + 1
            output = self._stepper.forward([job.ids[start:stop]], state.own_past(), [start], is_watched)
            state.take(output, 0, stop)

    def _advance_together(self, jobs: Sequence[Job], states: Sequence[_State]) -> None:
        """Add one token to each. Their caches are joined anew only if the company has changed."""
        lengths = [state.length for state in states]
        past = states[0].past
        places = [(id(state.past), state.row, state.rows) for state in states]
        if places != [(id(past), row, len(states)) for row in range(len(states))]:
            pasts = [state.own_past() for state in states]
            past = joined(pasts, lengths) if len(states) > 1 else pasts[0]
        is_watched = any(job.attention for job in jobs)
        output = self._stepper.forward([job.ids[-1:] for job in jobs], past, lengths, is_watched)
        for row, state in enumerate(states):
            state.take(output, row, state.length + 1)

    def _release_old_company(self) -> None:
        """A sequence that has stopped must not keep alive the rows of those that went on without it."""
        sharing = [state for state in self._sequences.values() if state.rows > 1]
        sharers = Counter(id(state.past) for state in sharing)
        for state in sharing:
            if sharers[id(state.past)] < state.rows:
                state.past = state.own_past()
                state.row = 0
                state.rows = 1

    def _evict(self) -> None:
        """Copies go first, and then whole sequences. The newest stays, whatever the limits."""
        while self._prompts and self._is_full():
            self._prompts.popleft()
        for state in list(self._sequences.values()):
            if not self._is_full():
                return
            state.checkpoints = []
        for seat in list(self._sequences)[:-1]:
            if self._is_full():
                del self._sequences[seat]

    def _is_full(self) -> bool:
        states = self._states()
        if self._limit_tokens is not None:
            return sum(state.length for state in states) > self._limit_tokens
        return sum(state.size for state in states) > self._limit_bytes


def _spread(checkpoints: list[_State]) -> list[_State]:
    """The newest few. Of those in one stretch of tokens, the first is kept, so that they reach far back."""
    *earlier, newest = checkpoints
    first_of_stretch: dict[int, _State] = {}
    for checkpoint in earlier:
        first_of_stretch.setdefault(checkpoint.length // _CHECKPOINT_TOKENS, checkpoint)
    return [*first_of_stretch.values(), newest][-_CHECKPOINTS:]
