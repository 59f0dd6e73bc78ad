"""Distributions over a step's candidates, and the usual ways to reshape them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from forkpoint.core.rng import Floats
from forkpoint.core.tokens import Token

Ranks = NDArray[np.intp]

# Keeps 0.1 + 0.2 + 0.35 from falling short of 0.65.
_ROUNDING = 1 - 1e-12


class Distribution:
    """Weights over the candidates of one step. Methods return a new distribution.

    Index i is the model's i-th likeliest token, whatever reshaping has done since. `weights` can be
    longer than `tokens`: the rest are estimates for ranks that the backend did not list. They make
    top-p and the like come out right, and are never drawn.
    """

    __slots__ = ("_order", "tokens", "weights")

    def __init__(self, tokens: Sequence[Token], weights: Floats, order: Ranks | None = None) -> None:
        self.tokens = tokens
        self.weights = weights
        self._order = order

    @property
    def probabilities(self) -> Floats:
        total: float = self.weights.sum()
        return self.weights / total if total > 0 else self.weights

    @property
    def order(self) -> Ranks:
        """Indices from the heaviest to the lightest."""
        if self._order is None:
            self._order = (-self.weights).argsort(kind="stable")
        return self._order

    @property
    def likeliest(self) -> Token:
        return self.tokens[int(self.weights[: len(self.tokens)].argmax())]

    @property
    def is_empty(self) -> bool:
        return not self.weights[: len(self.tokens)].any()

    def nucleus_size(self, mass: float) -> int:
        """How many of the likeliest tokens it takes to reach `mass`."""
        running = self.weights[self.order].cumsum()
        return int(running.searchsorted(mass * _ROUNDING * running[-1])) + 1

    def temperature(self, temperature: float) -> Distribution:
        if temperature == 0:
            return self.top_k(1)
        if temperature == 1:
            return self
        return self._in_order((self.weights / (self._heaviest() or 1.0)) ** (1 / temperature))

    def min_p(self, ratio: float) -> Distribution:
        """Keep the tokens that are at least `ratio` times as likely as the likeliest."""
        if ratio == 0:
            return self
        return self._in_order(self.weights * (self.weights >= ratio * _ROUNDING * self._heaviest()))

    def top_k(self, k: int) -> Distribution:
        """Keep the `k` likeliest tokens; 0 keeps all."""
        if k == 0 or k >= len(self.weights):
            return self
        weights = self.weights.copy()
        weights[self.order[k:]] = 0
        return self._in_order(weights)

    def top_p(self, mass: float) -> Distribution:
        """Keep the fewest likeliest tokens that reach `mass`."""
        return self if mass >= 1 else self.top_k(self.nucleus_size(mass))

    def best_of(self, draws: int, by: Ranks | None = None) -> Distribution:
        """The distribution of the best of `draws` draws: F(i)^n − F(i−1)^n, with F summed from the worst.

        `by` lists the indices from best to worst. By default the heaviest is the best.
        """
        rising = (self.order if by is None else by)[::-1]
        running = self.weights[rising].cumsum()
        at_most = (running / (running[-1] or 1.0)) ** draws
        weights = np.empty_like(at_most)
        weights[rising] = at_most
        weights[rising[1:]] -= at_most[:-1]
        return Distribution(self.tokens, weights)

    def scale(self, where: Callable[[Token], bool], factor: float) -> Distribution:
        """Multiply the weight of each token for which `where` holds."""
        weights = self.weights.copy()
        weights[[index for index, token in enumerate(self.tokens) if where(token)]] *= factor
        return Distribution(self.tokens, weights)

    def without(self, *tokens: Token) -> Distribution:
        return self.scale(frozenset(tokens).__contains__, 0.0)

    def _heaviest(self) -> float:
        return float(self.weights[self.order[0]])

    def _in_order(self, weights: Floats) -> Distribution:
        """New weights that rank the tokens as the present ones do, which saves a sort."""
        return Distribution(self.tokens, weights, self._order)


@dataclass(frozen=True, slots=True)
class Sampling:
    """Settings that a backend can apply by itself, in this order. The defaults change nothing."""

    repetition_penalty: float = 1.0
    temperature: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    def changed(self) -> set[str]:
        """The names of the settings that have an effect."""
        names = {field.name for field in fields(self) if getattr(self, field.name) != field.default}
        return names - {"min_p", "top_k", "top_p"} if self.temperature == 0 else names

    def apply(self, distribution: Distribution) -> Distribution:
        """All but the penalty, which needs logits and the context."""
        tempered = distribution.temperature(self.temperature)
        return tempered.min_p(self.min_p).top_k(self.top_k).top_p(self.top_p)


NEUTRAL = Sampling()
