"""Cuts that follow the shape of the distribution. The first two can take off the likeliest tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import Rule
from forkpoint.core.contracts.run import Run
from forkpoint.core.sampling.distribution import ROUNDING, Distribution, dot
from forkpoint.core.sampling.rng import Floats
from forkpoint.core.sampling.samplers import Correction, Sampler
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.settings import Mass, Positive, Probability


@dataclass(frozen=True, kw_only=True)
class Xtc(Rule[None]):
    """Exclude top choices: now and then, of the tokens over a threshold keep only the least likely."""

    name = "xtc"

    threshold: Mass = 0.1
    probability: Probability = 0.5

    @property
    def server_samplers(self) -> list[Sampler]:
        return [Sampler("xtc", {"threshold": self.threshold, "probability": self.probability})]

    def reshape(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        top = self._top_choices(distribution.probabilities, step)
        if not top or _is_spared(top, step):
            return distribution
        is_cut = self.probability == 1 or run.rng.chance(self.probability)
        return distribution.without_ranks(top) if is_cut else distribution

    def correction(self, incoming: Callable[[], Distribution], step: Step, run: Run[None]) -> Correction:
        """A server spares nothing. Where this rule does, the top choices get back what they lost."""
        if step.draft and step.draft.is_exact:
            return None
        probabilities = incoming().probabilities[: len(step.tokens)]
        if step.unlisted_mass and min(probabilities[-1], 1 - probabilities.sum()) >= self.threshold:
            run.note("partial_window")  # an unlisted token may be over the threshold too
        top = self._top_choices(probabilities, step)
        if not _is_spared(top, step):
            return None
        # The server's probability for a top choice, and for any other token, as a multiple of the right one.
        shrunk = 1 - self.probability
        grown = shrunk + self.probability / (1 - probabilities[top].sum())
        owed = np.zeros(len(probabilities))
        owed[top] = probabilities[top] * (1 - shrunk / grown)
        return owed

    def _top_choices(self, probabilities: Floats, step: Step) -> list[int]:
        """The ranks of the tokens over the threshold, less the least likely of them."""
        over = np.flatnonzero(probabilities >= self.threshold * ROUNDING)
        falling = over[(-probabilities[over]).argsort(kind="stable")].tolist()
        return [rank for rank in falling[:-1] if rank < len(step.tokens)]


def _is_spared(top: list[int], step: Step) -> bool:
    """Whether one of these tokens ends a line or the text. Without such tokens, a model rambles on."""
    return any(step.tokens[rank].is_end or b"\n" in step.tokens[rank].bytes for rank in top)


@dataclass(frozen=True, kw_only=True)
class Typical(Rule[None]):
    """Keep the tokens whose surprisal is nearest to the entropy (Meister et al. 2022)."""

    name = "typical"

    mass: Mass = 0.9

    @property
    def server_samplers(self) -> list[Sampler]:
        return [Sampler("typical", {"mass": self.mass})]

    def reshape(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        probabilities = distribution.probabilities
        surprisal = -np.log(probabilities.clip(1e-300))
        entropy = dot(probabilities, surprisal)
        if step.unlisted_mass and np.array_equal(
            distribution.weights, step.distribution(len(surprisal)).weights
        ):
            # Nothing has cut the tail, of which the weights spell out only the start.
            surprisal = -np.log(distribution.weights.clip(1e-300))
            entropy = step.entropy * math.log(2)
        distance = np.abs(surprisal - entropy)
        is_kept = distance <= self._furthest(distance, probabilities)
        return Distribution(distribution.tokens, distribution.weights * is_kept)

    def _furthest(self, distance: Floats, probabilities: Floats) -> float:
        """The least distance within which `mass` lies."""
        # By Chebyshev's inequality these hold that much, so the rest of a vocabulary need not be sorted.
        squared = np.square(distance)
        near = np.flatnonzero(squared * (1 - self.mass) <= dot(probabilities, squared))
        near = near[distance[near].argsort(kind="stable")]
        reaching = near[probabilities[near].cumsum() >= self.mass * ROUNDING]
        return float(distance[reaching[0]]) if len(reaching) else math.inf


@dataclass(frozen=True, kw_only=True)
class PLess(Rule[None]):
    """Keep the tokens that are at least as likely as two draws are to agree. It has no setting."""

    name = "p_less"

    @property
    def server_samplers(self) -> list[Sampler]:
        return [Sampler("p_less", {})]

    def reshape(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        probabilities = distribution.probabilities
        collision = dot(probabilities, probabilities)
        return distribution.without_ranks(np.flatnonzero(probabilities < collision * ROUNDING))


@dataclass(frozen=True, kw_only=True)
class TopNSigma(Rule[None]):
    """Keep the tokens whose logit is within `n` standard deviations of the highest."""

    name = "top_n_sigma"

    n: Positive = 1.0

    @property
    def needs(self) -> Needs:
        return Needs(ranks=ALL, prefill=True, all_logits=True)  # a window's deviation says nothing of it

    @property
    def server_samplers(self) -> list[Sampler]:
        return [Sampler("top_n_sigma", {"n": self.n})]

    def reshape(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        if step.unlisted_mass:  # a step that the server's sampler could not draw, such as after a ban
            return distribution
        ranks = np.flatnonzero(distribution.weights)
        logits = np.log(distribution.weights[ranks])
        return distribution.without_ranks(ranks[logits < logits.max() - self.n * logits.std() - 1e-12])
