"""Power sampling (Karan & Du 2025), by particles (Azizi et al. 2026): samples of p(x)^α over whole sequences.

A temperature of 1/α is not the same: it normalises at each step, by Z = Σ p(v)^α. So particles are drawn
at that temperature, and weighed by the product of their Zs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import AnyRule
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.search.branch import Branch
from forkpoint.core.settings import Count, Positive
from forkpoint.strategies.rules.sample import Sample
from forkpoint.strategies.searches.particles import Particles

_RANKS = 20
_NEGLIGIBLE = 0.01  # of Z, that may lie outside the window


@dataclass(frozen=True, kw_only=True)
class Power(Particles):
    """Sharpen the distribution over whole sequences, not over single tokens."""

    name = "power"

    alpha: Positive = 4.0
    block: Count = 64

    @property
    def needs(self) -> Needs:
        return Needs(ranks=_RANKS, prefill=True)

    @property
    def watches(self) -> int:
        return _RANKS

    def rules_for(self, rules: Sequence[AnyRule]) -> Sequence[AnyRule]:
        """A rule that reshapes changes only the proposal. The weights still aim at p^α, on its support."""
        return self.unless_reshaped(rules, self._tempered)

    async def log_weight(self, particle: Branch) -> float:
        return sum(self._log_ratio(kept, particle) for kept in particle.tokens if kept.origin == "sampled")

    @property
    def _tempered(self) -> Sample:
        return Sample(temperature=1 / self.alpha)

    def _log_ratio(self, kept: Kept, particle: Branch) -> float:
        if kept.logprob is not None and kept.behavior_logprob is not None:
            return self.alpha * kept.logprob - kept.behavior_logprob
        if not (kept.top_logprobs and self._tempered in particle.rules):
            particle.note("no_logprobs", "power left out tokens whose chance a rule or the server hid.")
            return 0.0
        top = kept.top_logprobs[0][1]
        p = [math.exp(logprob) for _, logprob in kept.top_logprobs]
        z = sum((p_i / p[0]) ** self.alpha for p_i in p)  # over p1^α, which can underflow
        if (1 - sum(p)) / p[0] * (p[-1] / p[0]) ** (self.alpha - 1) > _NEGLIGIBLE * z:
            particle.note("partial_window", "power's weights leave out the unlisted tokens.")
        return self.alpha * top + math.log(z)
