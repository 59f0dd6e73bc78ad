"""One cursor's wish for its next step, as it passes from the event loop to the engine and back."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from forkpoint.core.sampling.distribution import Sampling
from forkpoint.core.sampling.masks import PendingMask
from forkpoint.core.sampling.samplers import Sampler
from forkpoint.core.sampling.step import Step

Slots: TypeAlias = "array[int]"
"""A path in the cache. Unlike a list, numpy copies it without a loop."""

Ids: TypeAlias = "array[int]"
"""A sequence's token ids, which its cursor shares with the engine in place of a copy for each token.

The cursor only ever appends to them, and never while a job has them. After a rewind it has new ones.
"""


def no_slots() -> Slots:
    return array("q")


@dataclass(slots=True, weakref_slot=True, eq=False)
class Seat:
    """Where a cursor's tokens last lay in the cache. It is only a hint, and only the engine touches it."""

    root: int
    """Sequences share cached tokens only under the same root, which is negative."""
    arena: Any = None
    """The cache's `Arena`, once it has one."""
    ids: Sequence[int] = ()
    slots: Slots = field(default_factory=no_slots)
    ticket: int = field(default_factory=itertools.count().__next__)
    """Older seats are served first, so a running generation is not pushed out by new ones."""


@dataclass(slots=True, eq=False)
class Job:
    seat: Seat
    ids: Sequence[int]
    ranks: int
    attention: bool = False
    sampling: Sampling | None = None
    """How to draft a token, if one is wanted."""
    samplers: Sequence[Sampler] = ()
    """A chain to draft under in place of `sampling`."""
    seed: int = 0
    prompt_length: int = 0
    """How many of `ids` are the prompt's, for the penalties that count only the output."""
    allowed: PendingMask | None = None
    """The ids that the draft may be."""
    lists_allowed: bool = False
    """Whether the window is to hold the likeliest allowed tokens too."""
    wants_mask: bool = False
    """Whether to say which ids the draft was drawn from."""
    targets: Sequence[int] = ()
    """The tokens to score. Each of `ids` has the token that follows it."""
    target_ranks: int = 0
    """How many of the likeliest ids to list in each target's place."""

    computed: int = 0
    """How many of `ids` went through the model for this job."""
    scores: dict[int, float] = field(default_factory=dict)
    """The logprob of each target, by its index."""
    windows: dict[int, list[tuple[int, float]]] = field(default_factory=dict)
    outcome: Step | Exception | None = None
