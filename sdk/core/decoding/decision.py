"""A token that has been decided, and the evidence of how the rules took part."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

import msgspec

from forkpoint.core.contracts.run import Marks
from forkpoint.core.sampling.distribution import Sampling, Target
from forkpoint.core.sampling.kept import Origin
from forkpoint.core.sampling.masks import PendingMask
from forkpoint.core.sampling.rng import Floats
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token

Source = Literal[
    "draft",  # the backend's draft, which already follows the rules or came without a window
    "constrained",  # the backend's draft under the grammar of the only rule that excludes or forces
    "drawn",  # drawn from the rules' distribution
    "reserved",  # drawn with the model's own probability, which the rules may not reshape
    "chosen",  # picked by a search or a rule
    "inserted",  # part of a rule's text
    "dead_end",  # drawn from the model alone, because the rules left nothing
    # No rule is asked about a token of these three kinds.
    "unsteered",  # text that the rules should have steered
    "exempt",  # output that rules never steer
    "trial",  # drawn to see how the model would begin, and usually taken back
]

STEERED_CHANNELS = ("answer", "reasoning")


class Decision(msgspec.Struct, frozen=True):
    token: Token
    source: Source
    step: Step
    logprob: float | None
    """The model's raw logprob of the token."""
    draw_logprob: float | None = None
    """The logprob of the draws that led to the token at this step, if all of them are known."""
    origin: Origin = "sampled"
    sampling: Sampling | None = None
    """The plain settings under which the backend drew the token, unless a grammar shaped it too."""

    def with_unknown_odds(self) -> Decision:
        """Return this decision without its draw's logprob, because earlier draws also led to the token."""
        return msgspec.structs.replace(self, draw_logprob=None, sampling=None)


@dataclass(slots=True)
class Evidence(Marks):
    """What the rules did at the current position. It is cleared whenever the sequence moves."""

    hooks_run: set[str] = field(default_factory=set)
    short_windows: dict[str, Step] = field(default_factory=dict)
    """For each hook that got fewer ranks than its rule declared, the step that it got."""
    excluded: frozenset[Token] = frozenset()
    excluded_in: Step | None = None
    """The step that the `exclude` hooks were last asked about."""
    unlisted_candidate: Token | None = None
    """The token that the `exclude` hooks were shown beside that step's window."""
    allowed: PendingMask | None = None
    """The ids that the rules' masks allow. None until the backend has asked."""
    masked_out: tuple[Step, frozenset[Token]] | None = None
    """The latest step that was held to the masks, and its listed tokens that they refuse."""
    declined_to_force: frozenset[int] = frozenset()
    """The ids of the rules that were asked to force before a fork with other rules, at this position."""
    read_estimate: bool = False
    """Whether a rule read an entropy that was estimated from a partial window."""
    target: Target | None = None
    """The rules' distribution over the window, if the token was drawn from it."""
    markers: Floats | None = None
    """The odds of the markers that were drawn from before `target`, if there were any."""
    lost_mass: float | None = None
    """The share of the rules' distribution that lay outside the window, if that was worked out."""

    def clear(self) -> None:
        self.labels.clear()
        self.used_rng = False
        self.hooks_run.clear()
        self.short_windows.clear()
        self.excluded = frozenset()
        self.excluded_in = None
        self.unlisted_candidate = None
        self.allowed = None
        self.masked_out = None
        self.declined_to_force = frozenset()
        self.read_estimate = False
        self.target = None
        self.markers = None
        self.lost_mass = None

    def copy(self) -> Evidence:
        return replace(
            self,
            labels=self.labels.copy(),
            hooks_run=self.hooks_run.copy(),
            short_windows=self.short_windows.copy(),
        )
