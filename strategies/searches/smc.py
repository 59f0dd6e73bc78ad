"""SMC steering (Lew et al. 2023): samples of p(x) · [constraint holds] · exp(score(x)).

Masking tokens step by step favours prefixes that run into dead ends. Weighing each particle by the mass
that its masks left undoes that. Rules beside this search shape p.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import AnyRule, Rule
from forkpoint.core.contracts.run import Run, Stop
from forkpoint.core.errors import ConfigError
from forkpoint.core.sampling.distribution import Distribution
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.search.branch import Branch
from forkpoint.core.settings import Count
from forkpoint.strategies import scoring
from forkpoint.strategies.searches.particles import Particles

Constraint = Callable[[str, bool], bool]
"""Takes a text and whether it is complete, and says whether it is, or can still become, acceptable."""

_UNTESTED = 0.01  # of the mass that was found to be allowed
_LOG_MASS = "log allowed mass"


@dataclass(frozen=True, kw_only=True)
class Smc(Particles):
    """Particles steered by your own constraint or score."""

    name = "smc"
    example = MappingProxyType({"score": len, "width": 4})

    constraint: Constraint | None = None
    score: scoring.Scorer | None = None
    """The log of a text's weight. It is asked about prefixes too."""
    candidates: Count = 1024
    """The most tokens to test against the constraint at one step."""

    def __post_init__(self) -> None:
        super().__post_init__()
        scoring.check_function("smc: constraint", self.constraint)
        scoring.check_function("smc: score", self.score)
        if inspect.iscoroutinefunction(self.constraint):
            raise ConfigError(
                "smc: constraint is asked at every step, and cannot be async. Use score for that."
            )
        if not (self.constraint or self.score):
            raise ConfigError("smc needs a constraint or a score, as a function in Python.")

    @property
    def needs(self) -> Needs:
        return Needs(prefill=True)

    def rules_for(self, rules: Sequence[AnyRule]) -> Sequence[AnyRule]:
        return [*rules, _Mask(self.constraint, self.candidates)] if self.constraint else rules

    async def log_weight(self, particle: Branch) -> float:
        text = particle.text
        if self.constraint and not self.constraint(text, particle.finish_reason in ("stop", "length")):
            return -math.inf
        masks = sum(float(kept.labels.get(_LOG_MASS, 0)) for kept in particle.tokens if kept.labels)
        return masks + (await scoring.apply(self.score, text) if self.score else 0)


@dataclass(frozen=True)
class _Mask(Rule[None]):
    """Tests the likeliest tokens only. One of the rest may be drawn and fail, which leaves no bias."""

    name = "smc's constraint"

    constraint: Constraint
    candidates: int

    @property
    def needs(self) -> Needs:
        return Needs(ranks=ALL, prefill=True)

    def reshape(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        if run.is_thinking:
            return distribution
        p = distribution.probabilities[: len(step.tokens)]
        refused = []
        allowed = 0.0
        untested = float(p.sum())
        for rank in (rank for rank in distribution.order[: self.candidates].tolist() if rank < len(p)):
            if untested <= _UNTESTED * allowed or not p[rank]:
                break
            untested -= p[rank]
            text, stops = run.answer_with(step.tokens[rank].bytes)
            if self.constraint(text, stops or step.tokens[rank].is_end):
                allowed += p[rank]
            else:
                refused.append(rank)
        masked = distribution.without_ranks(refused)
        if masked.is_empty:  # the draw fails whatever it is, and ends this particle
            return distribution
        drawable = masked.weights[: len(step.tokens)].sum()  # what an endpoint does not list is lost too
        run.label(_LOG_MASS, repr(math.log(drawable / distribution.weights.sum())))
        return masked

    def review(self, kept: Kept, run: Run[None]) -> Stop | None:
        return None if run.is_thinking or self.constraint(*run.answer_with()) else Stop()
