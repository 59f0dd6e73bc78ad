"""A faster `Distribution` for a short window whose weights fall.

On a few values, a numpy call costs more than the arithmetic, and the usual cuts keep only a few. So they
are made here on a list. Whatever this class does not override goes through the array, and gives the same.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from forkpoint.core.sampling.distribution import ROUNDING, Distribution, Listed, in_rank_order, read_only
from forkpoint.core.sampling.rng import Floats
from forkpoint.core.sampling.tokens import Token

LONGEST = 128
"""Beyond this many tokens, numpy is the faster."""


class RankedDistribution(Distribution):
    __slots__ = ("_estimate_rest", "_head", "_size")

    def __init__(
        self,
        tokens: Sequence[Token],
        head: list[float],
        size: int,
        estimate_rest: Callable[[int], Floats] | None = None,
    ) -> None:
        """`head` has the first weights of `size`. The others are 0, unless `estimate_rest` gives them."""
        self.tokens = tokens
        self._head = head
        self._size = size
        self._estimate_rest = estimate_rest
        self._order = in_rank_order(size)

    @property
    def weights(self) -> Floats:
        if not hasattr(self, "_weights"):
            weights = np.zeros(self._size)
            weights[: len(self._head)] = self._head
            if self._estimate_rest:
                weights[len(self._head) :] = self._estimate_rest(self._size)
            self._weights = read_only(weights)
        return self._weights

    @property
    def is_empty(self) -> bool:
        return not (self._head and self._head[0])

    def best_of(self, draws: int) -> Distribution:
        if self._estimate_rest:
            return super().best_of(draws)
        total = sum(self._head)
        weights = []
        worse_mass = 0.0
        all_worse = 0.0  # the chance that every draw is worse than this token
        for weight in reversed(self._head):
            worse_mass += weight
            none_better = (worse_mass / total) ** draws
            weights.append(none_better - all_worse)
            all_worse = none_better
        return RankedDistribution(self.tokens, weights[::-1], self._size)

    def _sampled(
        self, temperature: float = 1, min_p: float = 0, top_k: int = 0, top_p: float = 1
    ) -> Distribution:
        head = self._head
        if self.is_empty or not temperature >= 0:
            return super()._sampled(temperature, min_p, top_k, top_p)
        if temperature == 0:
            return RankedDistribution(self.tokens, [1.0], self._size)

        likeliest = head[0]
        exponent = 1 / temperature
        floor = min_p * ROUNDING
        kept = []
        for weight in head[: top_k or None]:
            tempered = (weight / likeliest) ** exponent
            if tempered < floor:
                break
            kept.append(tempered)
        if self._estimate_rest and len(kept) == len(head) != top_k:  # no cut has come before the estimates
            return super()._sampled(temperature, min_p, top_k, top_p)
        return RankedDistribution(self.tokens, _nucleus(kept, top_p), self._size)

    def _probability(self, rank: int) -> float:
        if self._estimate_rest:
            return super()._probability(rank)
        return self._head[rank] / sum(self._head) if rank < len(self._head) else 0.0

    def _listed(self) -> Listed:
        total = sum(self._head)
        if self._estimate_rest or not 0 < total < math.inf:
            return super()._listed()
        zeros = [0.0] * (len(self.tokens) - len(self._head))
        return Listed([weight / total for weight in self._head] + zeros, 0.0)


def _nucleus(weights: list[float], mass: float) -> list[float]:
    if mass >= 1:
        return weights
    needed = mass * ROUNDING * sum(weights)
    reached = 0.0
    for count, weight in enumerate(weights, 1):
        reached += weight
        if reached >= needed:
            return weights[:count]
    return weights
