"""DRY, "don't repeat yourself": a penalty that grows with the repeat that a token would extend."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from forkpoint.core.contracts.rule import Rule
from forkpoint.core.contracts.run import Run
from forkpoint.core.sampling.distribution import Distribution
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.settings import Count, NonNegative, Text

_LONGEST = 50


@dataclass(frozen=True, kw_only=True)
class Dry(Rule[None]):
    """Penalise a token that would extend a repeat.

    After a repeat of n tokens, its logit loses multiplier · base^(n − allowed_length).
    """

    name = "dry"
    plain_text = ("breakers",)

    multiplier: NonNegative = 0.8
    base: Annotated[float, Meta(ge=1, le=100)] = 1.75
    allowed_length: Count = 2
    breakers: tuple[Text, ...] = ("\n", ":", '"', "*")
    """No repeat runs across a token that holds one of these, and such a token is never penalised."""
    include_prompt: bool = True

    def reshape(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        if self.include_prompt and run.prompt_ids is None:
            run.note("ignored_setting", "The backend gives no token ids, so dry did not look at the prompt.")
        output = [kept.token for kept in run.tokens]
        context = [*((self.include_prompt and run.prompt_ids) or ()), *map(_identity, output)]
        newest_first = output[: -_LONGEST - 1 : -1]
        unbroken = next((count for count, token in enumerate(newest_first) if self._breaks(token)), _LONGEST)
        lengths = _repeats(context, min(unbroken, len(output)))
        if max(lengths.values(), default=0) < self.allowed_length:
            return distribution

        weights = distribution.weights.copy()
        for rank, token in enumerate(step.tokens):
            length = lengths.get(_identity(token), 0)
            if length >= self.allowed_length and not self._breaks(token):
                weights[rank] *= math.exp(-self.multiplier * self.base ** (length - self.allowed_length))
        return Distribution(distribution.tokens, weights)

    def _breaks(self, token: Token) -> bool:
        return any(breaker in token.text for breaker in self.breakers)


def _repeats(context: Sequence[Hashable], longest: int) -> dict[Hashable, int]:
    """For each token, the longest end of the context that it has followed before."""
    lengths: dict[Hashable, int] = {}
    for at in range(1, len(context)) if longest else ():
        n = 0
        while n < longest and n < at and context[at - 1 - n] == context[-1 - n]:
            n += 1
        if n > lengths.get(context[at], 0):
            lengths[context[at]] = n
    return lengths


def _identity(token: Token) -> Hashable:
    return token.bytes if token.id is None else token.id
