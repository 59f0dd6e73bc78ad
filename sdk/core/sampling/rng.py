"""The one source of randomness in a generation."""

from __future__ import annotations

import random

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_HEAD = 1024


class Rng:
    """A seeded generator.

    Every random choice is a `pick` or a `chance`. That lets `forkpoint.testing` walk all the
    outcomes of a generation and compute its distribution exactly.
    """

    def __init__(self, seed: int | None = None) -> None:
        # As text, because `Random` gives the integers 1 and -1 the same stream.
        self._random = random.Random(None if seed is None else str(seed))

    def pick(self, weights: Floats) -> int:
        """An index, with probability proportional to its weight."""
        share = 1.0 - self._random.random()
        if len(weights) > _HEAD:
            # A running sum of a whole vocabulary is slow, and in rank order most draws land early.
            index = int(weights[:_HEAD].cumsum().searchsorted(share * weights.sum()))
            if index < _HEAD:
                return index
        running = weights.cumsum()
        return int(running.searchsorted(share * running[-1]))

    def chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def seed(self) -> int:
        """A seed for someone else's generator. It has 31 bits, which every server takes."""
        return self._random.getrandbits(31)

    def split(self) -> Rng:
        """An independent generator, for a fork."""
        return Rng(self._random.getrandbits(64))
