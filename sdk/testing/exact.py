"""Exact distributions, by walking every outcome of every random choice. No sampling error is involved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar

import numpy as np

from forkpoint.client import specs
from forkpoint.core.contracts.backend import Backend
from forkpoint.core.request.options import Options
from forkpoint.core.results.result import Result
from forkpoint.core.sampling.rng import Floats, Rng
from forkpoint.core.search.generate import generate, open_ledger

Key = TypeVar("Key")


class _Walk(Rng):
    """Replays the choices in `script`, then takes each first option and reports the others."""

    def __init__(self, script: list[int], unexplored: list[list[int]]) -> None:
        super().__init__(0)
        self.probability = 1.0
        self._script, self._unexplored, self._taken = script, unexplored, list[int]()

    def pick(self, weights: Floats) -> int:
        if len(self._taken) < len(self._script):
            choice = self._script[len(self._taken)]
        else:
            choice, *others = np.flatnonzero(weights).tolist()
            self._unexplored += [[*self._taken, other] for other in others]
        self._taken.append(choice)
        self.probability *= float(weights[choice] / weights.sum())
        return choice

    def chance(self, probability: float) -> bool:
        probability = min(1.0, max(0.0, probability))
        return bool(self.pick(np.array([1 - probability, probability])))

    def split(self) -> Rng:
        return self


async def outcomes(
    backend: Backend, strategy: specs.StrategySpec, prompt: str = "toy", **options: Any
) -> AsyncIterator[tuple[float, Result]]:
    """Every result that the call can have, with its probability. The count grows exponentially."""
    checked = Options.parse({"seed": 0, **options})
    parsed, unexplored = specs.parse(strategy, checked.base_values), [list[int]()]
    while unexplored:
        walk = _Walk(unexplored.pop(), unexplored)
        ledger = open_ledger(parsed, checked)
        result = await generate(backend, checked.prompt(prompt), parsed, checked, ledger, walk)
        yield walk.probability, result


async def text_distribution(
    backend: Backend, strategy: specs.StrategySpec, **options: Any
) -> dict[tuple[str, ...], float]:
    """The probability of each tuple of sample texts.

    Example:
        >>> import asyncio
        >>> from forkpoint.testing import ToyBackend, ToyModel
        >>> coin = ToyBackend(ToyModel(lambda text: {"H": 0.5, "T": 0.5}))
        >>> asyncio.run(text_distribution(coin, "sample", max_tokens=1))
        {('H',): 0.5, ('T',): 0.5}
    """
    totals: dict[tuple[str, ...], float] = defaultdict(float)
    async for probability, result in outcomes(backend, strategy, **options):
        totals[tuple(sample.text for sample in result.samples)] += probability
    return dict(totals)


def distance(first: Mapping[Key, float], second: Mapping[Key, float]) -> float:
    """Total variation distance."""
    return sum(abs(first.get(key, 0.0) - second.get(key, 0.0)) for key in {*first, *second}) / 2
