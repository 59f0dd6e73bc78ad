"""What happened on the way to a decision. `audit` derives the fidelity notes from it."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from enum import IntEnum, auto
from typing import Any

import numpy as np

from forkpoint.core.contracts.run import Marks
from forkpoint.core.sampling.distribution import Target
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token


class Event(IntEnum):
    WIDENED = auto()
    """A wider window was asked for, which happens once a step."""
    READ_PARTIAL_WINDOW = auto()
    """An `exclude` looked at a window that leaves tokens out, and might have excluded some of those."""

    # The step fell short.
    READ_ESTIMATE = auto()
    OVERRULED = auto()
    SPLIT_CHARACTER = auto()
    SKEWED_CALL = auto()
    OBJECTED_TO_CALL = auto()
    OUT_OF_STEPS = auto()


@dataclass(slots=True)
class Evidence(Marks):
    """A sequence has one, which is cleared whenever a decision moves it."""

    hooks_run: set[str] = field(default_factory=set)
    short_windows: dict[str, Step] = field(default_factory=dict)
    """For a hook that read fewer ranks than it needs, the step that it read them in."""
    excluded: frozenset[Token] = frozenset()
    """By the rules."""
    excluded_in: Step | None = None
    """The step that they were asked about."""
    unlisted_candidate: Token | None = None
    """The token that they were shown beside its window."""
    events: set[Event] = field(default_factory=set)
    redrafts: int = 0
    target: Target | None = None
    """π over the window, if the token was drawn here."""
    lost_mass: float | None = None
    """The share of π that lay outside the window, if π was worked out."""

    def clear(self) -> None:
        self.labels.clear()
        self.used_rng = False
        self.hooks_run.clear()
        self.short_windows.clear()
        self.excluded = frozenset()
        self.excluded_in = None
        self.unlisted_candidate = None
        self.events.clear()
        self.redrafts = 0
        self.target = None
        self.lost_mass = None

    def copy(self) -> Evidence:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        containers = {name: value.copy() for name, value in values.items() if isinstance(value, set | dict)}
        return Evidence(**{**values, **containers})


class WindowMissing(Exception):
    """A hook that was promised a window has read one where there is none."""


class WatchedStep:
    """Stands in for a step whose window is partial, to learn whether a hook reads that window.

    Most hooks do not, and are exact whatever the backend lists.
    """

    __slots__ = ("_candidate", "_is_required", "_listed", "_step", "was_read")

    _BESIDE_THE_WINDOW = frozenset({"draft", "channel", "attention", "vocabulary", "withheld", "tool_calls"})

    def __init__(self, step: Step, candidate: Token | None = None, is_required: bool = False) -> None:
        """`candidate` is an unlisted token to show at the window's end, so that it can be excluded."""
        self._step = step
        self._candidate = candidate
        self._is_required = is_required
        self._listed: Step | None = None
        self.was_read = False

    def __getattr__(self, name: str) -> Any:
        step = self._step
        # An entropy says for itself whether it was estimated.
        is_entropy = name in ("entropy", "varentropy") and (len(step.tokens) > 0 or step.moments is not None)
        if is_entropy or name in self._BESIDE_THE_WINDOW:
            return getattr(step, name)
        self.was_read = True
        if self._is_required and not step.tokens:
            raise WindowMissing
        if self._listed is None:
            self._listed = step if self._candidate is None else _with_candidate(step, self._candidate)
        return getattr(self._listed, name)


def _with_candidate(step: Step, candidate: Token) -> Step:
    if step.draft and step.draft.token == candidate and step.draft.logprob is not None:
        logprob = step.draft.logprob
    else:
        logprob = step.logprobs[-1] if step.tokens else 0.0  # the most that it can be
    return replace(step, tokens=[*step.tokens, candidate], logprobs=np.append(step.logprobs, logprob))
