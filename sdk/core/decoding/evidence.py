"""What happened on the way to a decision. `audit` derives the fidelity notes from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum, auto
from typing import Any, SupportsIndex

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
    UNREAD_CALL = auto()
    OUT_OF_STEPS = auto()
    REDRAWN = auto()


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
    declined_to_force: frozenset[int] = frozenset()
    """The ids of rules that were asked before a fork with other rules, in the midst of this step."""
    events: set[Event] = field(default_factory=set)
    redrafts: int = 0
    """How many fresh drafts have been asked for, for whatever reason."""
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
        self.declined_to_force = frozenset()
        self.events.clear()
        self.redrafts = 0
        self.target = None
        self.lost_mass = None

    def copy(self) -> Evidence:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        containers = {name: value.copy() for name, value in values.items() if isinstance(value, set | dict)}
        return Evidence(**{**values, **containers})


class WindowMissing(Exception):
    """A hook has read a window where there is none."""


class WatchedStep:
    """Stands in for a step whose window is partial, to learn whether a hook reads that window.

    Most hooks do not, and are exact whatever the backend lists.
    """

    __slots__ = ("_candidate", "_is_required", "_listed", "_on_read", "_step")
    __dataclass_fields__ = Step.__dataclass_fields__  # for dataclasses.replace

    _BESIDE_THE_WINDOW = frozenset({"draft", "channel", "attention", "vocabulary", "withheld", "tool_calls"})

    def __init__(
        self,
        step: Step,
        on_read: Callable[[], None],
        candidate: Token | None = None,
        is_required: bool = False,
    ) -> None:
        """
        Args:
            on_read: Called at each reading, even one after the hook has returned.
            candidate: An unlisted token to show at the window's end, so that it can be excluded.
            is_required: Whether to raise `WindowMissing`, and not show a window that is empty.
        """
        self._step = step
        self._on_read = on_read
        self._candidate = candidate
        self._is_required = is_required
        self._listed: Step | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Step  # for isinstance

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A copy, such as a fork makes of a rule's state, is a plain step."""
        self._on_read()
        return self._step.__reduce_ex__(protocol)

    def __getattr__(self, name: str) -> Any:
        step = self._step
        if name in self._BESIDE_THE_WINDOW:
            return getattr(step, name)
        if name not in ("entropy", "varentropy"):
            return getattr(self._read(), name)
        if step.tokens or step.moments:
            return getattr(step, name)  # an entropy says for itself whether it was estimated
        self._on_read()
        raise WindowMissing

    def _read(self) -> Step:
        step = self._step
        self._on_read()
        if self._is_required and not step.tokens:
            raise WindowMissing
        if self._listed is None:
            self._listed = step if self._candidate is None else _with_candidate(step, self._candidate)
        return self._listed


def _with_candidate(step: Step, candidate: Token) -> Step:
    if step.draft and step.draft.token == candidate and step.draft.logprob is not None:
        logprob = step.draft.logprob
    else:
        logprob = step.logprobs[-1] if step.tokens else 0.0  # the most that it can be
    return replace(step, tokens=[*step.tokens, candidate], logprobs=np.append(step.logprobs, logprob))
