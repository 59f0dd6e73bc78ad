"""A power law for the tokens that a window leaves out.

Renormalising the top 20 caps entropy at 4.32 bits. Instead, rank r beyond the last listed rank k
gets p(r) = p(k)·(r/k)^−a, with a chosen so that these sum to the unlisted mass.

Sums over ranks are taken as integrals over u = ln(r/k), where the mass has density ∝ e^((1−a)·u).
That is a truncated exponential, so nothing here costs in proportion to the vocabulary.
"""

from __future__ import annotations

import functools
import math

import msgspec
import numpy as np

from forkpoint.core.sampling.rng import Floats

_GRID = 0.05  # a few hundred points cover all real windows, to about a thousandth
_LOWEST_EXPONENT = -0.5  # the grid goes on past a flat tail, so that it has no corner there


class Tail(msgspec.Struct, frozen=True, gc=False):
    listed: int
    last_logprob: float
    exponent: float
    surprisal_mean: float
    """The mean surprisal of an unlisted token, in nats."""
    surprisal_variance: float

    @classmethod
    def fit(cls, listed: int, last_logprob: float, mass: float, vocabulary: int) -> Tail:
        # The shape depends only on how heavy the tail is beside the last listed token. It is solved on a
        # grid that all steps share, and interpolated.
        grid_position = (math.log(mass / listed) - last_logprob) / _GRID
        below = math.floor(grid_position)
        share = grid_position - below
        low = _shape(listed, vocabulary, below)
        high = _shape(listed, vocabulary, below + 1)
        exponent = low.exponent + share * (high.exponent - low.exponent)
        if exponent <= 0:  # no tail is flatter than flat
            return cls(listed, last_logprob, 0.0, -last_logprob, 0.0)
        return cls(
            listed,
            last_logprob,
            exponent,
            low.mean + share * (high.mean - low.mean) - last_logprob,
            low.variance + share * (high.variance - low.variance),
        )

    def probabilities(self, last_rank: int) -> Floats:
        """Estimates for the ranks after the listed ones, up to `last_rank`."""
        return math.exp(self.last_logprob) * _rank_ratios(self.listed, last_rank) ** -self.exponent


class _Shape(msgspec.Struct, frozen=True, gc=False):
    exponent: float
    mean: float
    """The mean of an unlisted token's surprisal, beyond the surprisal of the last listed token."""
    variance: float


@functools.lru_cache(maxsize=4096)
def _shape(listed: int, vocabulary: int, grid_point: int) -> _Shape:
    """The power law for which ln(unlisted mass / (k·p(k))) lies at that point of the grid."""
    target = grid_point * _GRID
    start = math.log1p(0.5 / listed)
    width = math.log((max(vocabulary, listed + 1) + 0.5) / listed) - start

    # Newton's method: the log of the tail's mass is convex in a, with slope −E[u].
    exponent = 1.0 + math.exp(-target) if target > -3 else -target / start
    for _ in range(50):
        log_area, mean, variance = _truncated_exponential(exponent - 1, width)
        mean += start
        error = (1 - exponent) * start + log_area - target
        if abs(error) < 1e-6 or (exponent == _LOWEST_EXPONENT and error < 0):
            break
        exponent = max(_LOWEST_EXPONENT, exponent + error / mean)
    return _Shape(exponent, exponent * mean, exponent**2 * variance)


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
