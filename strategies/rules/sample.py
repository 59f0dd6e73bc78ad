"""Plain sampling. Alone, either rule is left to the backend: one request a sample, with no window."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import Rule
from forkpoint.core.contracts.run import Run
from forkpoint.core.sampling.distribution import Distribution, Sampling
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import ids_of
from forkpoint.core.sampling.window import ranks_of, ranks_of_ids
from forkpoint.core.settings import Mass, Natural, NonNegative, Penalty, Positive, Probability


@dataclass(frozen=True, kw_only=True)
class Greedy(Rule[None]):
    """Always the likeliest token."""

    name = "greedy"

    @property
    def needs(self) -> Needs:
        return Needs(ranks=1)

    @property
    def native(self) -> Sampling:
        return Sampling(temperature=0)

    def reshape(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        return distribution.top_k(1)


@dataclass(frozen=True, kw_only=True)
class Sample(Rule[None]):
    """The usual samplers, each neutral unless set."""

    name = "sample"

    temperature: NonNegative = 1.0
    top_k: Natural = 0
    top_p: Mass = 1.0
    min_p: Probability = 0.0
    repetition_penalty: Positive = 1.0
    presence_penalty: Penalty = 0.0
    """Taken from the logit of each token that the reply already has."""
    frequency_penalty: Penalty = 0.0
    """Subtracted from a token's logit once for each time that the reply has the token."""

    @property
    def needs(self) -> Needs:
        top_k = 1 if self.temperature == 0 else self.top_k
        return Needs(ranks=top_k if top_k and not self.native.has_penalty else ALL)

    @property
    def native(self) -> Sampling:
        penalties = (self.presence_penalty, self.frequency_penalty)
        return Sampling(
            self.repetition_penalty, self.temperature, self.min_p, self.top_k, self.top_p, *penalties
        )

    def reshape(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        if self.repetition_penalty != 1:
            distribution = self._penalise(distribution, step, run)
        if self.presence_penalty or self.frequency_penalty:
            distribution = self._penalise_counts(distribution, step, run)
        return self.native.apply(distribution)

    def _penalise_counts(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        """A shift of logits is the same shift of logprobs, so this needs only the window."""
        counts = Counter(kept.token for kept in run.tokens)
        shifts = np.zeros(len(distribution.weights))
        for rank in ranks_of(step.tokens, counts):
            shifts[rank] = -self.presence_penalty - self.frequency_penalty * counts[step.tokens[rank]]
        highest = shifts[distribution.weights > 0].max()  # so that a long reply cannot overflow the weights
        return Distribution(
            distribution.tokens, distribution.weights * np.exp(np.minimum(shifts - highest, 0))
        )

    def _penalise(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        """For each token in the context, divide a positive logit, or multiply a negative one."""
        if step.logit_offset is None:
            run.note(
                "ignored_setting", "repetition_penalty needs logits, so steps drawn here went without it."
            )
            return distribution
        seen = {*(run.prompt_ids or ()), *ids_of(kept.token for kept in run.tokens)}
        ranks = ranks_of_ids(step.tokens, seen)
        logits = step.logprobs[ranks] + step.logit_offset
        penalised = np.where(logits > 0, logits / self.repetition_penalty, logits * self.repetition_penalty)
        weights = distribution.weights.copy()
        weights[ranks] *= np.exp(penalised - logits)
        return Distribution(distribution.tokens, weights)
