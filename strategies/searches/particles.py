"""Sequential Monte Carlo, for a search that says how much each branch should weigh.

Particles grow a block at a time, and are resampled when their weights have grown uneven. The result
approaches the target as `width` grows. It costs one request for each particle and block.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from forkpoint.core.sampling.rng import Floats
from forkpoint.core.search.branch import Branch
from forkpoint.core.search.search import Search, together
from forkpoint.core.settings import Count, Probability


@dataclass(frozen=True, kw_only=True)
class Particles(Search):
    width: Count = 16
    block: Count = 16
    """Tokens between two looks at the weights."""
    resample_below: Probability = 0.5
    """The effective sample size, as a share of `width`."""

    @abstractmethod
    async def log_weight(self, particle: Branch) -> float:
        """ln(target / proposal) of all that it has written."""

    def breadth(self, n: int) -> int:
        return max(self.width, n)

    async def run(self, root: Branch, n: int) -> Sequence[Branch]:
        particles = [root.fork() for _ in range(self.width)]
        totals = np.zeros(self.width)
        spent = np.zeros(self.width)  # the part of each weight that resampling has turned into copies
        while True:
            growing = [index for index, particle in enumerate(particles) if not particle.finish_reason]
            await together(particles[index].extend(self.block) for index in growing)
            totals[growing] = await together(self.log_weight(particles[index]) for index in growing)
            log_weights = totals - spent
            weights, log_mean = _normalised(log_weights)
            if log_mean == -math.inf or all(particle.finish_reason for particle in particles):
                break
            if 1 / (weights @ weights) < self.resample_below * self.width:
                picks = [root.rng.pick(weights) for _ in particles]
                particles = [particles[pick].fork() for pick in picks]
                totals = totals[picks]
                spent = totals - log_mean

        root.details["log_normalizer"] = log_mean if log_mean > -math.inf else None
        if log_mean == -math.inf:
            root.note("dead_end", f"No particle of {self.title()} met its conditions. Raise width.")
        # One that a budget cut short has paid for fewer tokens, and would win for that alone.
        whole = weights * [not particle.was_cut_off for particle in particles]
        picks = [root.rng.pick(whole if whole.any() else weights) for _ in range(n)]
        samples = await together(particles[pick].fork().extend() for pick in picks)
        for sample, pick in zip(samples, picks, strict=True):
            sample.selected = True
            sample.score = float(weights[pick])
        return samples


def _normalised(log_weights: Floats) -> tuple[Floats, float]:
    """Weights that sum to 1, and the log of their mean before that."""
    top = float(log_weights.max())
    weights = np.exp(log_weights - top) if top > -math.inf else np.ones(len(log_weights))
    return weights / weights.sum(), top + math.log(weights.mean())
