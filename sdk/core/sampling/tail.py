"""A power law for the tokens that a window leaves out.

Renormalising the top 20 caps entropy at 4.32 bits. Instead, rank r beyond the last listed rank k
gets p(r) = p(k)·(r/k)^−a, with a chosen so that these sum to the unlisted mass.

Sums over ranks are taken as integrals over u = ln(r/k), where the mass has density ∝ e^((1−a)·u).
That is a truncated exponential, so nothing here costs in proportion to the vocabulary.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from forkpoint.core.sampling.rng import Floats


class Tail(NamedTuple):
    listed: int
    last_logprob: float
    exponent: float
    surprisal_mean: float
    """Of an unlisted token, in nats."""
    surprisal_variance: float

    @classmethod
    def fit(cls, listed: int, last_logprob: float, mass: float, vocabulary: int) -> Tail:
        start = math.log1p(0.5 / listed)
        width = math.log((max(vocabulary, listed + 1) + 0.5) / listed) - start
        target = math.log(mass / listed) - last_logprob

        # Newton's method: the log of the tail's mass is convex in a, with slope −E[u].
        exponent = 1.0 + math.exp(-target) if target > -3 else -target / start
        for _ in range(50):
            log_area, mean, variance = _truncated_exponential(exponent - 1, width)
            mean += start
            error = (1 - exponent) * start + log_area - target
            if abs(error) < 1e-3 or (exponent == 0 and error < 0):  # no tail is flatter than flat
                break
            exponent = max(0.0, exponent + error / mean)
        return cls(listed, last_logprob, exponent, exponent * mean - last_logprob, exponent**2 * variance)

    def probabilities(self, last_rank: int) -> Floats:
        """Estimates for the ranks after the listed ones, up to `last_rank`."""
        return math.exp(self.last_logprob) * _rank_ratios(self.listed, last_rank) ** -self.exponent


@functools.lru_cache(maxsize=64)
def _rank_ratios(listed: int, last_rank: int) -> Floats:
    return np.arange(listed + 1, last_rank + 1) / listed


def _truncated_exponential(rate: float, width: float) -> tuple[float, float, float]:
    """Log of the integral, mean and variance of e^(−rate·u) on [0, width]."""
    if abs(rate * width) < 1e-4:
        return math.log(width) - rate * width / 2, width / 2, width**2 / 12
    inside = -math.expm1(-rate * width)
    cut = width * (1 - inside) / inside
    return math.log(inside / rate), 1 / rate - cut, 1 / rate**2 - cut * width / inside
