"""All that a call did on the way to its result, for `trace=True`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from forkpoint.core.results.sample import Rejection
from forkpoint.core.sampling.kept import Kept, Origin
from forkpoint.core.sampling.rng import Floats
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Channel, Token, ends_inside_character

RANKS = 20
"""The window that a trace asks for, which is enough to estimate entropy."""

_SHOWN = 5


class Alternative(NamedTuple):
    token: Token
    model: float | None
    target: float | None
    """The token's probability under the strategy, if that is known."""
    taken: bool


@dataclass(slots=True)
class TracedToken:
    text: str
    position: int
    origin: Origin
    channel: Channel
    entropy: float | None
    """The entropy of the model's distribution at this step, in bits."""
    alternatives: Sequence[Alternative]
    labels: Mapping[str, str]
    rewound: bool = False
    rejection: Rejection | None = None
    """Why it was rewound, if a rule objected."""


@dataclass(slots=True, eq=False)
class Trace:
    """One branch: the tokens that it wrote itself, rewound ones included, and the branches forked from it."""

    fork_position: int = 0
    tokens: list[TracedToken] = field(default_factory=list)
    forks: list[Trace] = field(default_factory=list)
    sample: int | None = None
    """The branch's index among the result's samples, if it is one of them."""
    answer: str | None = None
    score: float | None = None

    def fork(self, position: int) -> Trace:
        self.forks.append(Trace(position))
        return self.forks[-1]

    def add(self, kept: Kept, before: bytes, position: int, step: Step, target: Floats | None) -> None:
        """`before` is the end of the text so far, which may hold the start of this token's character."""
        begun = before if ends_inside_character(before) else b""
        text = (begun + kept.token.bytes).decode(errors="ignore").removeprefix(begun.decode(errors="ignore"))
        # From a copy, since only the estimates that the strategy reads belong in `fidelity`.
        entropy = step.without_draft().entropy if step.tokens else None
        listed = _alternatives(kept, step, target)
        self.tokens.append(
            TracedToken(text, position, kept.origin, kept.channel, entropy, listed, kept.labels or {})
        )

    def explain(self, rejection: Rejection) -> None:
        """Mark the tokens that are about to be rewound for this reason."""
        for token in self.tokens:
            if token.position >= rejection.position and not token.rewound:
                token.rejection = rejection

    def rewind(self, position: int) -> None:
        for token in reversed(self.tokens):
            if token.position < position:
                break
            token.rewound = True


def _alternatives(kept: Kept, step: Step, target: Floats | None) -> list[Alternative]:
    """The model's favourites, the strategy's, and the token that was taken."""
    ranks = set(range(min(_SHOWN, len(step.tokens))))
    if target is not None:
        ranks.update(rank for rank in (-target).argsort()[:_SHOWN].tolist() if target[rank] > 0.001)
    is_listed = kept.token in step.tokens
    if is_listed:
        ranks.add(step.tokens.index(kept.token))
    listed = [
        Alternative(
            step.tokens[rank],
            float(step.probabilities[rank]),
            None if target is None else float(target[rank]),
            step.tokens[rank] == kept.token,
        )
        for rank in sorted(ranks)
    ]
    if not is_listed:
        model = _exp(kept.recorded_logprob)
        listed.append(Alternative(kept.token, model, _exp(kept.behavior_logprob), taken=True))
    return listed


def _exp(logprob: float | None) -> float | None:
    return None if logprob is None else math.exp(logprob)
