"""Temperatures that follow the entropy of each step."""

import math
from dataclasses import dataclass

import numpy as np

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import Rule
from forkpoint.core.contracts.run import Run
from forkpoint.core.errors import ConfigError
from forkpoint.core.sampling.distribution import Distribution, Sampling, dot
from forkpoint.core.sampling.samplers import Sampler, adaptive_sharpness, samplers_of
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.settings import Natural, NonNegative, Positive


@dataclass(frozen=True, kw_only=True)
class DynamicTemperature(Rule[None]):
    """Cool where one token leads, and hot where many are alike."""

    name = "dynamic_temperature"

    min_temperature: NonNegative = 0.5
    max_temperature: NonNegative = 1.5
    exponent: Positive = 1.0
    top_k: Natural = 20
    """The number of tokens enters the formula, so cutting to a fixed one makes all backends agree."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_temperature < self.min_temperature:
            raise ConfigError("dynamic_temperature: max_temperature is below min_temperature. Swap them.")

    @property
    def needs(self) -> Needs:
        return Needs(ranks=self.top_k or ALL, prefill=True)

    @property
    def server_samplers(self) -> list[Sampler]:
        span = {"low": self.min_temperature, "high": self.max_temperature, "exponent": self.exponent}
        return [*samplers_of(Sampling(top_k=self.top_k)), Sampler("dynamic_temperature", span)]

    @property
    def draft_hint(self) -> Sampling:
        return Sampling(temperature=(self.min_temperature + self.max_temperature) / 2, top_k=self.top_k)

    def reshape(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        allowed = distribution.top_k(self.top_k)
        p = allowed.probabilities[allowed.weights > 0]
        if len(p) == 1:
            return allowed
        spread = (max(0.0, -dot(p, np.log(p))) / math.log(len(p))) ** self.exponent
        return allowed.temperature(
            self.min_temperature + (self.max_temperature - self.min_temperature) * spread
        )


@dataclass(frozen=True, kw_only=True)
class AdaptiveTemperature(Rule[None]):
    """Sharpen at middling entropies, by the curve of Veličković et al. 2024."""

    name = "adaptive_temperature"

    @property
    def server_samplers(self) -> list[Sampler]:
        return [Sampler("adaptive_temperature", {})]

    @property
    def draft_hint(self) -> Sampling:
        return Sampling(temperature=0.6)

    def reshape(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        entropy = step.entropy * math.log(2)
        sharpness = adaptive_sharpness(entropy)
        return distribution.temperature(1 / sharpness) if entropy > 0.5 and sharpness > 1 else distribution
