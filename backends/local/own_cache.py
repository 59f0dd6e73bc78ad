"""Cached decoding through a model's own transformers cache, for architectures that cannot be packed.

Such a cache may hold recurrent state, which can only move forward. So a sequence keeps its own, and copies
are put aside as checkpoints: after the prompt, and every so many tokens. A fork or a rewind copies the
longest one that fits, and replays the tokens from there.
"""

from __future__ import annotations

import copy
import inspect
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from forkpoint.backends.local.job import Job, Seat

_CHECKPOINT_TOKENS = 32  # between two; a rewind replays at most this many more than it must
_CHECKPOINTS = 3  # that a sequence keeps, besides its prompt's
_PROMPTS = 16  # kept for samples that start late, and for prompts that come again
_KEYWORDS = ("past_key_values", "cache", "cache_params")  # under which models take a cache and return it
_TRIAL_LENGTH = 12


@dataclass(frozen=True, slots=True)
class Stepper:
    """Calls one model with its cache."""

    network: Any
    keyword: str
    takes_chunks: bool
    """Whether a cache can take several tokens at once. Some recurrent layers would then start afresh."""
    options: dict[str, Any]

    def forward(self, ids: Sequence[int], past: Any) -> tuple[Tensor, Any]:
        """The logits after the last of `ids`, and the cache. `past` is changed, and may be None."""
        inputs = torch.tensor([ids], device=next(self.network.parameters()).device)
        output = self.network(input_ids=inputs, use_cache=True, **{self.keyword: past}, **self.options)
        caches = (getattr(output, keyword, None) for keyword in _KEYWORDS)
        return output.logits[0, -1:].clone(), next(cache for cache in caches if cache is not None)


@torch.no_grad()
def find_stepper(network: Any, vocabulary: int) -> Stepper | None:
    """The way to use the model's cache that gives the logits of an uncached pass, if any does."""
    ids = torch.randint(vocabulary, (_TRIAL_LENGTH,), generator=torch.Generator().manual_seed(0)).tolist()
    parameter = next(network.parameters())
    expected = network(input_ids=torch.tensor([ids], device=parameter.device), use_cache=False).logits[0, -1]
    tolerance = float(expected.float().std()) * (1e-3 if parameter.dtype == torch.float32 else 0.25)
    accepted = inspect.signature(network.forward).parameters
    options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}

    def error(stepper: Stepper, chunk: int) -> float:
        try:
            logits, past = stepper.forward(ids[:4], None)
            for start in range(4, len(ids), chunk):
                logits, past = stepper.forward(ids[start : start + chunk], copy.deepcopy(past))
        except Exception:  # a model refuses a cache that it does not know with any error it likes
            return torch.inf
        return float((logits[0] - expected).abs().max())

    for keyword in sorted(_KEYWORDS, key=lambda keyword: keyword not in accepted):
        stepper = Stepper(network, keyword, True, options)
        one_by_one = error(stepper, 1)
        if one_by_one <= tolerance:
            # In 16 bits the tolerance is wide, so chunks are held to the rounding that was just seen.
            takes_chunks = error(stepper, 4) <= max(3 * one_by_one, tolerance / 250, 1e-5)
            return Stepper(network, keyword, takes_chunks, options)
    return None


@dataclass(slots=True, eq=False)
class _State:
    """A cache that holds exactly `ids`, and the logits after them."""

    root: int
    ids: list[int]
    past: Any = None
    logits: Tensor | None = None
    size: int = 0
    """In bytes, when it was last copied."""
    checkpoints: list[_State] = field(default_factory=list)

    def copy(self) -> _State:
        copies: dict[int, Any] = {}
        past = copy.deepcopy(self.past, copies)
        self.size = sum(
            tensor.nbytes for tensor in [*copies.values(), self.logits] if isinstance(tensor, Tensor)
        )
        return _State(self.root, self.ids, past, self.logits, self.size)

    def leads_to(self, job: Job) -> bool:
        return self.root == job.seat.root and job.ids[: len(self.ids)] == self.ids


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

    def logits(self, job: Job) -> Tensor:
        """[1, vocabulary], after the job's ids."""
        own = self._sequences.get(job.seat)
        state = own if own and own.leads_to(job) else self._resume(job)
        # It is out of the cache while it changes, so that a pass that fails leaves nothing half done.
        self._sequences.pop(job.seat, None)
        start = len(state.ids)
        job.computed = len(job.ids) - start
        self._advance(state, job.ids)
        self._sequences[job.seat] = state

        if own is None and (start == 0 or job.computed > _CHECKPOINT_TOKENS):
            self._prompts.append(state.copy())
            self._evict()
        elif own is not state or len(state.ids) // _CHECKPOINT_TOKENS > start // _CHECKPOINT_TOKENS:
            # After a rewind too, since a rule that has come back here may well do so again.
            earlier = (
                [checkpoint for checkpoint in own.checkpoints if checkpoint.leads_to(job)] if own else []
            )
            state.checkpoints = _spread([*earlier, state.copy()])
            self._evict()
        assert state.logits is not None
        return state.logits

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

    def _resume(self, job: Job) -> _State:
        """A copy of the longest state that the job's ids go on from."""
        fitting = [state for state in self._states() if state.leads_to(job)]
        return max(fitting, key=lambda state: len(state.ids)).copy() if fitting else _State(job.seat.root, [])

    def _advance(self, state: _State, ids: list[int]) -> None:
        position = len(state.ids)
        while position < len(ids):
            length = self._chunk_tokens
            if not self._stepper.takes_chunks:
                length = len(ids) if position == 0 else 1
            state.logits, state.past = self._stepper.forward(ids[position : position + length], state.past)
            position += length
        state.ids = ids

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
            return sum(len(state.ids) for state in states) > self._limit_tokens
        return sum(state.size for state in states) > self._limit_bytes


def _spread(checkpoints: list[_State]) -> list[_State]:
    """The newest few. Of those in one stretch of tokens, the first is kept, so that they reach far back."""
    *earlier, newest = checkpoints
    first_of_stretch: dict[int, _State] = {}
    for checkpoint in earlier:
        first_of_stretch.setdefault(len(checkpoint.ids) // _CHECKPOINT_TOKENS, checkpoint)
    return [*first_of_stretch.values(), newest][-_CHECKPOINTS:]
