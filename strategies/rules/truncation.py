"""Cuts that follow the shape of the distribution. The first two can take off the likeliest tokens."""

import math
from dataclasses import dataclass

import numpy as np

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import Rule
from forkpoint.core.contracts.run import Run
from forkpoint.core.sampling.distribution import ROUNDING, Distribution
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.settings import Mass, Positive, Probability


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
        probabilities = distribution.probabilities
        surprisal = -np.log(probabilities.clip(1e-300))
        entropy = float(probabilities @ surprisal)
        if step.unlisted_mass and np.array_equal(
            distribution.weights, step.distribution(len(surprisal)).weights
        ):
            # Nothing has cut the tail, of which the weights spell out only the start.
            surprisal = -np.log(distribution.weights.clip(1e-300))
            entropy = step.entropy * math.log(2)
        distance = np.abs(surprisal - entropy)
        order = distance.argsort(kind="stable")
        furthest = distance[order[distribution.nucleus_size(self.mass, order) - 1]]
        return distribution.without_ranks(np.flatnonzero(distance > furthest))


@dataclass(frozen=True, kw_only=True)
class PLess(Rule[None]):
    """Keep the tokens that are at least as likely as two draws are to agree. It has no setting."""

    name = "p_less"

    def reshape(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        probabilities = distribution.probabilities
        collision = probabilities @ probabilities
        return distribution.without_ranks(np.flatnonzero(probabilities < collision * ROUNDING))


@dataclass(frozen=True, kw_only=True)
class TopNSigma(Rule[None]):
    """Keep the tokens whose logit is within `n` standard deviations of the highest."""

    name = "top_n_sigma"

    n: Positive = 1.0

    @property
    def needs(self) -> Needs:
        return Needs(ranks=ALL, prefill=True, all_logits=True)  # a window's deviation says nothing of it

    def reshape(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        ranks = np.flatnonzero(distribution.weights)
        logits = np.log(distribution.weights[ranks])
        return distribution.without_ranks(ranks[logits < logits.max() - self.n * logits.std() - 1e-12])
