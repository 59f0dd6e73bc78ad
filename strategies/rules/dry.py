"""DRY, "don't repeat yourself": a penalty that grows with the repeat that a token would extend."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from forkpoint.core.contracts.rule import Rule
from forkpoint.core.contracts.run import Run
from forkpoint.core.sampling.distribution import Distribution
from forkpoint.core.sampling.samplers import LONGEST_REPEAT, Correction, Sampler
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.sampling.window import WideWindow, ranks_of_ids
from forkpoint.core.settings import Count, NonNegative, Text


class Context:
    """The tokens so far, and the repeat that ends at each. A new token costs three vector operations."""

    def __init__(self) -> None:
        self.length = 0
        self.prompt_length: int | None = None
        self.breaks: list[int] = []
        """The positions in the output that follow a breaker."""
        self._ids = np.empty(256, dtype=np.int32)
        self._repeats = np.zeros(257, dtype=np.int8)
        """For each index, how many tokens before it equal the last ones. At most `LONGEST_REPEAT` + 1."""
        self._made_up_ids: dict[bytes, int] = {}

    def id_of(self, token: Token) -> int:
        """A token without an id is known by its bytes."""
        if token.id is not None:
            return token.id
        return self._made_up_ids.setdefault(token.bytes, -1 - len(self._made_up_ids))

    def append(self, id: int) -> None:
        length = self.length
        if length == len(self._ids):
            self.restart(self._ids)
        self._ids[length] = id
        self.length += 1
        grown = np.minimum(self._repeats[:length], LONGEST_REPEAT) + 1
        np.multiply(grown, self._ids[:length] == id, out=self._repeats[1 : length + 1])

    def restart(self, ids: np.ndarray) -> None:
        """Hold just these. Only the last few bear on a repeat, so only those are gone through."""
        self._ids = np.concatenate((ids, np.empty(len(ids) + 256, dtype=np.int32)), dtype=np.int32)
        self._repeats = np.zeros(len(self._ids) + 1, dtype=np.int8)
        self.length = max(0, len(ids) - LONGEST_REPEAT - 1)
        for id in ids[self.length :].tolist():
            self.append(id)

    def rewind(self, position: int) -> None:
        if self.prompt_length is not None and self.prompt_length + position < self.length:
            self.restart(self._ids[: self.prompt_length + position])
            self.breaks = [after for after in self.breaks if after <= position]

    def followers(self, shortest: int) -> dict[int, int]:
        """For each token that has followed a suffix of the context, the length of the longest such suffix."""
        indices = np.flatnonzero(self._repeats[: self.length] >= shortest)
        indices = indices[self._repeats[indices].argsort(kind="stable")]  # so that the longest comes last
        return dict(zip(self._ids[indices].tolist(), self._repeats[indices].tolist(), strict=True))


@dataclass(frozen=True, kw_only=True)
class Dry(Rule[Context]):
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

    @property
    def server_samplers(self) -> list[Sampler]:
        names = ["multiplier", "base", "allowed_length", "breakers"]
        if not self.include_prompt:
            names.append("include_prompt")
        return [Sampler("dry", {name: getattr(self, name) for name in names})]

    def start(self) -> Context:
        return Context()

    def rewound(self, position: int, own: bool, run: Run[Context]) -> None:
        run.state.rewind(position)

    def reshape(self, distribution: Distribution, step: Step, run: Run[Context]) -> Distribution:
        if self.include_prompt and run.prompt_ids is None:
            run.note("ignored_setting", "The backend gives no token ids, so dry did not look at the prompt.")
        context = self._context(run)
        cap = min(run.position - (context.breaks[-1] if context.breaks else 0), LONGEST_REPEAT)
        lengths = context.followers(self.allowed_length) if cap >= self.allowed_length else {}
        if not lengths:
            return distribution

        window = step.tokens
        ranks = ranks_of_ids(window, lengths) if isinstance(window, WideWindow) else range(len(window))
        weights = distribution.weights.copy()
        for rank in ranks:
            length = lengths.get(context.id_of(window[rank]))
            if length and not self._breaks(window[rank].text):
                weights[rank] *= math.exp(-self._penalty(min(length, cap)))
        return Distribution(distribution.tokens, weights)

    def correction(self, incoming: Callable[[], Distribution], step: Step, run: Run[Context]) -> Correction:
        """A server lets a repeat run back into the prompt, and to any length. Only a breaker stops it."""
        if step.draft and step.draft.is_exact:
            return None
        context = self._context(run)
        unbroken = run.position - (context.breaks[-1] if context.breaks else 0)
        follows_breaker = bool(context.breaks) or self._breaks((run.prompt_text or "")[-1:])
        if follows_breaker and unbroken <= LONGEST_REPEAT:
            return None
        too_long = max(min(unbroken, LONGEST_REPEAT) + 1, min(self.allowed_length, LONGEST_REPEAT + 1))
        return "redraw" if context.followers(too_long) else None

    def _context(self, run: Run[Context]) -> Context:
        """The state, brought up to date."""
        context = run.state
        if context.prompt_length is None:
            prompt = (run.prompt_ids or ()) if self.include_prompt else ()
            context.restart(np.array(prompt, dtype=np.int32))
            context.prompt_length = len(prompt)
        for position in range(context.length - context.prompt_length, run.position):
            token = run.tokens[position].token
            context.append(context.id_of(token))
            if self._breaks(token.text):
                context.breaks.append(position + 1)
        return context

    def _penalty(self, length: int) -> float:
        return self.multiplier * self.base ** (length - self.allowed_length)

    def _breaks(self, text: str) -> bool:
        return any(breaker in text for breaker in self.breakers)
