"""Distributions over a step's candidates, and the usual ways to reshape them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import msgspec
import numpy as np
from numpy.typing import NDArray

from forkpoint.core.errors import ConfigError
from forkpoint.core.sampling.rng import Floats
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.sampling.window import ranks_of

Ranks = NDArray[np.intp]
Target = Floats | list[float]
"""A probability for each listed token."""

# Keeps 0.1 + 0.2 + 0.35 from falling short of 0.65.
ROUNDING = 1 - 1e-12
_USUAL_CUT = 20  # ranks, within which min-p and top-p mostly cut


class Listed(msgspec.Struct, frozen=True, gc=False):
    """A distribution, given that the token is one that the backend listed."""

    probabilities: Target | None
    """The probabilities of the listed tokens. None if those tokens have no weight."""
    lost_mass: float
    """The share of the weight that lay on the others."""


class Distribution:
    """Weights over the candidates of one step. Methods return a new distribution.

    Index i is the model's i-th likeliest token, whatever reshaping has done since. `weights` can be
    longer than `tokens`: the rest are estimates for ranks that the backend did not list. They make
    top-p and the like come out right, and are never drawn.
    """

    __slots__ = ("_order", "_weights", "tokens")

    def __init__(self, tokens: Sequence[Token], weights: Floats, _order: Ranks | None = None) -> None:
        self.tokens = tokens
        self._weights = read_only(weights)
        self._order = _order

    @property
    def weights(self) -> Floats:
        """Probabilities that need not sum to 1. To change them, make a distribution of a copy."""
        return self._weights

    @property
    def probabilities(self) -> Floats:
        return self.weights / (total(self.weights) or 1.0)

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
        return not np.count_nonzero(self.weights[: len(self.tokens)])

    def nucleus_size(self, mass: float, order: Ranks | None = None) -> int:
        """How many tokens it takes to reach `mass`, from the likeliest or in the given `order`."""
        return _nucleus_size(self.weights[self.order if order is None else order], mass)

    def temperature(self, temperature: float) -> Distribution:
        return self._sampled(temperature=temperature)

    def min_p(self, ratio: float) -> Distribution:
        """Keep the tokens that are at least `ratio` times as likely as the likeliest."""
        return self._sampled(min_p=ratio)

    def top_k(self, k: int) -> Distribution:
        """Keep the `k` likeliest tokens; 0 keeps all."""
        return self._sampled(top_k=k)

    def top_p(self, mass: float) -> Distribution:
        """Keep the fewest likeliest tokens that reach `mass`."""
        return self._sampled(top_p=mass)

    def _sampled(
        self, temperature: float = 1, min_p: float = 0, top_k: int = 0, top_p: float = 1
    ) -> Distribution:
        """The four above, in that order. Each cut keeps a prefix of the ranking, so one pass does all."""
        order = self.order[: 1 if temperature == 0 else top_k or None]
        ranked = self.weights[order]
        ranked /= ranked[0] or 1.0
        if temperature not in (0, 1):
            ranked **= 1 / temperature
        kept = np.count_nonzero(ranked >= min_p * ROUNDING) if min_p else len(ranked)
        if top_p < 1 and kept > 1:
            kept = _nucleus_size(ranked[:kept], top_p)
        weights = np.zeros(len(self.weights))
        weights[order[:kept]] = ranked[:kept]
        return Distribution(self.tokens, weights, self._order)

    def best_of(self, draws: int) -> Distribution:
        """The distribution of the best of `draws` draws: F(i)^n − F(i−1)^n, with F summed from the worst.

        The best is the one that the model ranks highest, whatever the weights are now.
        """
        if np.count_nonzero(self.weights) < 2:
            return self
        at_most = self.weights[::-1].cumsum()[::-1]
        at_most = (at_most / at_most[0]) ** float(draws)
        weights = at_most.copy()
        weights[:-1] -= at_most[1:]
        return Distribution(self.tokens, weights)

    def scale(self, where: Callable[[Token], bool], factor: float) -> Distribution:
        """Multiply the weight of each token for which `where` holds."""
        weights = self.weights.copy()
        ranks = np.flatnonzero(weights[: len(self.tokens)]).tolist()
        weights[[rank for rank in ranks if where(self.tokens[rank])]] *= factor
        return Distribution(self.tokens, weights)

    def without_ranks(self, ranks: Ranks | Sequence[int]) -> Distribution:
        weights = self.weights.copy()
        weights[np.asarray(ranks, dtype=np.intp)] = 0
        return Distribution(self.tokens, weights)

    def without(self, *tokens: Token) -> Distribution:
        return self.without_ranks(ranks_of(self.tokens, tokens))

    def _probability(self, rank: int) -> float:
        return float(self.probabilities[rank])

    def _listed(self) -> Listed:
        weights = self.weights
        inside = total(weights[: len(self.tokens)])
        outside = total(weights[len(self.tokens) :])
        if not math.isfinite(inside + outside) or weights.min() < 0:
            raise ConfigError("A rule gave weights that are NaN, infinite or negative. Check its arithmetic.")
        lost_mass = outside / (inside + outside) if outside > 0 else 0.0
        return Listed(weights[: len(self.tokens)] / inside if inside > 0 else None, lost_mass)


def read_only(values: Floats) -> Floats:
    """A step's values also give q and outlast a rewind, so a change in place would skew later draws."""
    view = values.view()
    view.setflags(write=False)
    return view


def total(weights: Floats) -> float:
    """Sum the weights. For a window's few values, Python's sum is faster than numpy's."""
    return float(sum(weights.tolist()) if len(weights) <= 128 else weights.sum())


def dot(left: Floats, right: Floats) -> float:
    """The dot product. `@` would wake BLAS threads, which then keep spinning on a local model's cores."""
    return float(np.einsum("i,i", left, right))


@functools.lru_cache(maxsize=64)
def in_rank_order(size: int) -> Ranks:
    """The order of weights that already fall."""
    order = np.arange(size)
    order.flags.writeable = False
    return order


def _nucleus_size(ranked: Floats, mass: float) -> int:
    running = ranked.cumsum()
    return int(running.searchsorted(mass * ROUNDING * running[-1])) + 1


@dataclass(frozen=True, slots=True)
class Sampling:
    """Settings that a backend can apply by itself: the penalties, and then the others in order.

    The defaults change nothing.
    """

    repetition_penalty: float = 1.0
    temperature: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    @property
    def has_penalty(self) -> bool:
        """Whether a draw depends on the tokens before it, and so does not follow from its window alone."""
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def has_cut(self) -> bool:
        return self.min_p > 0 or self.top_k > 0 or self.top_p < 1

    @property
    def ranks_for_logprob(self) -> int:
        """The window from which the logprob of a draw under these settings may follow. 0 if none helps."""
        if self.has_penalty or self.temperature == 0:
            return 0
        if self.min_p or (self.top_p < 1 and self.temperature == 1):
            return max(self.top_k + 1, _USUAL_CUT)
        return self.top_k + 1 if self.top_k else 0  # vLLM may list its draft in place of the last rank

    def changed(self) -> set[str]:
        """The names of the settings that have an effect."""
        names = {name for name in SETTINGS | COUNT_PENALTIES if getattr(self, name) != getattr(NEUTRAL, name)}
        return names - {"min_p", "top_k", "top_p"} if self.temperature == 0 else names

    def apply(self, distribution: Distribution) -> Distribution:
        """Apply all the settings except the penalties, which need the context."""
        return distribution._sampled(self.temperature, self.min_p, self.top_k, self.top_p)


NEUTRAL = Sampling()
COUNT_PENALTIES = frozenset({"presence_penalty", "frequency_penalty"})
SETTINGS = frozenset(field.name for field in fields(Sampling)) - COUNT_PENALTIES
"""The settings that a backend is assumed to apply, unless it says otherwise."""
