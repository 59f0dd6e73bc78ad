"""Cuts that can take off the likeliest tokens, where top-k and top-p only ever trim the tail."""

import math
from dataclasses import dataclass

import numpy as np

from forkpoint.core.contracts.rule import Rule
from forkpoint.core.contracts.run import Run
from forkpoint.core.sampling.distribution import Distribution
from forkpoint.core.sampling.step import Step
from forkpoint.core.settings import Mass, Probability


@dataclass(frozen=True, kw_only=True)
class Xtc(Rule[None]):
    """Exclude top choices: now and then, of the tokens over a threshold keep only the least likely."""

    name = "xtc"

    threshold: Mass = 0.1
    probability: Probability = 0.5

    def reshape(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        over = np.count_nonzero(distribution.probabilities >= self.threshold * (1 - 1e-12))
        top = [rank for rank in distribution.order[: max(0, over - 1)] if rank < len(step.tokens)]
        # Without its line ends and its end-of-text, a model rambles on.
        spared = any(step.tokens[rank].is_end or b"\n" in step.tokens[rank].bytes for rank in top)
        if not top or spared or not (self.probability == 1 or run.rng.chance(self.probability)):
            return distribution
        return distribution.without_ranks(top)


@dataclass(frozen=True, kw_only=True)
class Typical(Rule[None]):
    """Keep the tokens whose surprisal is nearest to the entropy (Meister et al. 2022)."""

    name = "typical"

    mass: Mass = 0.9

    def reshape(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        surprisal = -np.log(step.distribution(len(distribution.weights)).weights.clip(1e-300))
        order = np.abs(surprisal - step.entropy * math.log(2)).argsort(kind="stable")
        return distribution.without_ranks(order[distribution.nucleus_size(self.mass, order) :])
