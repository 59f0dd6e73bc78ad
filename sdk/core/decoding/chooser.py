"""How one token is chosen: taken as the backend drafted it, or drawn here from the rules' target."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import msgspec

from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.decoding.ensemble import Ensemble
from forkpoint.core.decoding.plan import Plan
from forkpoint.core.errors import ConfigError
from forkpoint.core.sampling import verify
from forkpoint.core.sampling.distribution import NEUTRAL, total
from forkpoint.core.sampling.rng import Floats, Rng
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Kept, Origin, Token

_ESTIMATED_RANKS = 256  # how far the tail is spelled out for a rule that reads the whole vocabulary
_REDRAFTS = 2

Choice = Kept | Literal["dead end", "draft again"]


@dataclass(slots=True)
class Chooser:
    ensemble: Ensemble
    plan: Plan
    ledger: Ledger
    rng: Rng
    top_logprobs: int
    target: Floats | None = None
    """Of the last token that was drawn here."""
    _redrafts: int = 0

    def as_drafted(self, step: Step, binding: bool = False) -> Kept:
        draft = step.draft
        assert draft is not None, "a backend drafts when it is bound to, and whenever it has no window"
        self.target = None
        behavior = verify.draft_logprob(step) if binding or self.plan.binding else None
        return self.record(draft.token, "sampled", draft.logprob, behavior, step)

    def steer(self, step: Step, excluded: Collection[Token]) -> Choice:
        """Draw from the rules' distribution, keeping the draft where that is right."""
        draft = step.draft
        if not step.tokens:
            self.ledger.note(step.withheld)
            return "dead end" if draft and draft.token in excluded else self.as_drafted(step)
        target = self.target = self._target(step, excluded)
        if target is None:
            return "dead end"
        rank = verify.draw(target, step, self.rng)
        if step.tokens[rank].resumable or (draft and rank == draft.rank):
            return self._drawn(rank, math.log(target[rank]), step)
        return self._around_split_character(target, step, excluded)

    def despite_rules(self, step: Step) -> Choice:
        """At a dead end that cannot be rewound: the model's own draw."""
        self.ledger.note("dead_end")
        if step.draft:
            return self.as_drafted(step)
        resumable = step.probabilities * [token.resumable for token in step.tokens]
        return self._drawn(self.rng.pick(resumable), None, step) if resumable.any() else "draft again"

    def record(
        self, token: Token, origin: Origin, logprob: float | None, behavior: float | None, step: Step
    ) -> Kept:
        self._redrafts, shown = 0, self.top_logprobs
        top = tuple(zip(step.tokens[:shown], step.logprobs[:shown].tolist(), strict=True)) if shown else ()
        if origin == "sampled" and self.ensemble.marks.used_rng:
            behavior = None
        labels = self.ensemble.marks.labels.copy() or None
        return Kept(token, origin, logprob, behavior, step.channel, labels, top, step.tool_calls)

    def shown_target(self, kept: Kept, step: Step) -> Floats | None:
        """π over the window, for a trace. Under the backend's own sampling it rests on the tail."""
        if kept.origin != "sampled" or not step.tokens:
            return None
        if self.target is not None or not step.draft:
            return self.target
        sampling = step.draft.sampling or (self.plan.sampling if self.plan.binding else None)
        if sampling is None or sampling.repetition_penalty != 1:
            return None
        whole = sampling.apply(step.distribution(_ESTIMATED_RANKS))
        return step.probabilities if sampling == NEUTRAL else whole.probabilities[: len(step.tokens)]

    def _target(self, step: Step, excluded: Collection[Token]) -> Floats | None:
        """π over the window, or None if the rules leave nothing to draw."""
        ranks = self.plan.steering_ranks
        distribution = step.distribution(_ESTIMATED_RANKS if ranks == ALL else ranks)
        if excluded:
            distribution = distribution.without(*excluded)
        weights = self.ensemble.reshape(distribution, step).weights

        listed, estimated = weights[: len(step.tokens)], weights[len(step.tokens) :]
        inside, outside = total(listed), total(estimated)
        if not math.isfinite(inside + outside) or weights.min() < 0:
            raise ConfigError("A rule gave weights that are NaN, infinite or negative. Check its arithmetic.")
        self.ledger.steered_steps += 1
        if outside > 0:
            self.ledger.lost_mass += outside / (inside + outside)
            self.ledger.note("lost_mass")
        elif ranks == ALL and step.unlisted_mass:
            self.ledger.note("partial_window")
        return listed / inside if inside > 0 else None

    def _around_split_character(self, target: Floats, step: Step, excluded: Collection[Token]) -> Choice:
        """The draw fell on part of a character, which only the server can go on from.

        Any draft that the rules allow is the next best thing. Whole tokens come last, since in a
        script of split characters they are the ones that do not belong.
        """
        self.ledger.note("split_character")
        if step.draft and step.draft.rank is not None and target[step.draft.rank] > 0:
            return self._drawn(step.draft.rank, None, step)
        if self._redrafts < _REDRAFTS:
            self._redrafts += 1
            return "draft again"
        partial = (token for token in step.tokens if not token.resumable)
        choice = self.steer(step.without_draft(), {*excluded, *partial})
        return msgspec.structs.replace(choice, behavior_logprob=None) if isinstance(choice, Kept) else choice

    def _drawn(self, rank: int, behavior: float | None, step: Step) -> Kept:
        token = step.draft.token if step.draft and step.draft.rank == rank else step.tokens[rank]
        return self.record(token, "sampled", float(step.logprobs[rank]), behavior, step)
