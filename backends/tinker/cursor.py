"""Drafts from Tinker, a chunk at a time."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from forkpoint.backends.codec import AsyncTokenizer, EncodedPrompt
from forkpoint.backends.limits import Rates
from forkpoint.backends.tinker.constrained import within_grammar
from forkpoint.backends.tinker.sampler import Sampler, Scored
from forkpoint.backends.windows import Window, falling_order
from forkpoint.core.contracts.backend import Ask
from forkpoint.core.contracts.drafts import DraftCursor
from forkpoint.core.contracts.ledger import Halt, Ledger
from forkpoint.core.errors import ContextLengthError
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling
from forkpoint.core.sampling.step import ALL, Draft, Step
from forkpoint.core.sampling.tokens import Token

if TYPE_CHECKING:
    from forkpoint.backends.formats.masks import Constraint

_FIRST_CHUNK = 64  # where a rule or a stop string may cut a draft short; each later one doubles the output


@dataclass(frozen=True, slots=True)
class Service:
    """What the cursors of one backend share."""

    codec: AsyncTokenizer
    end_ids: Sequence[int]
    slots: asyncio.Semaphore
    max_logprobs: int
    draft_length: int | None
    context: int | None
    rates: Rates = field(default_factory=Rates)
    """The rates have no limits, since Tinker's SDK paces its own requests."""


class TinkerCursor(DraftCursor):
    """A cursor that keeps its sampler, so that a reply and its forks end on the weights they began with."""

    is_raw = True

    def __init__(self, service: Service, sampler: Sampler, prompt: EncodedPrompt, ledger: Ledger) -> None:
        super().__init__(prompt.text, prompt.ids, ledger, service.draft_length)
        self.context = service.context
        self.format = prompt.format
        self.call_openers = prompt.format.call_openers(prompt.reply.parameters)
        self.binds_calls = False  # a grammar costs a request wherever the model strays from it
        self._service = service
        self._sampler = sampler
        self._prompt = prompt
        self._constraint: Constraint | None = None

    async def fetch(self, ask: Ask) -> Step:
        """The service has no grammars, so its drafts are checked against one here."""
        step = await super().fetch(ask)
        if ask.form not in ("call", "typed"):
            return step
        codec = self._service.codec
        self._constraint = self._constraint or await codec.constrain(self._prompt, ask.form, self.ledger)
        allowed = await codec.run(functools.partial(self._constraint.allowed_after, self.ids))
        draft = within_grammar(step, allowed, codec.tokens, ask, self.ledger)
        return replace(step, draft=draft)

    def rewind(self, position: int) -> None:
        super().rewind(position)
        self._constraint = None

    def fork(self) -> Self:
        twin = super().fork()
        twin._constraint = None
        return twin

    async def tokenize(self, text: str) -> list[Token]:
        return await self._service.codec.tokenize(text)

    def min_window(self, ask: Ask) -> int:
        return min(ask.ranks, self._service.max_logprobs)

    async def draft(self, ask: Ask, length: int) -> AsyncGenerator[Step, None]:
        # Only with neutral settings are its logprobs the model's own, so a mere hint is not followed.
        sampling = ask.sampling if ask.binding and ask.sampling else NEUTRAL
        if _may_reorder(sampling):
            self.ledger.note("sampler_order")
        is_constrained = ask.form in ("call", "typed")
        if ask.binding and (ask.watched or is_constrained):
            length = min(length, max(_FIRST_CHUNK, self.position))
        prompt = self.ids
        wanted = ALL if is_constrained else max(ask.ranks, sampling.ranks_for_logprob)
        ranks = min(wanted, self._service.max_logprobs)

        drawn = await self._sample(
            prompt, length, sampling, ask.rng.seed(), ranks if sampling == NEUTRAL else 0
        )
        raw = drawn if sampling == NEUTRAL else None
        if raw is None and drawn.ids and (ask.ranks or is_constrained or self.ledger.logprobs):
            raw = await self._score(prompt, drawn.ids, ranks)

        is_as_drawn = sampling.changed() <= {"temperature"} and sampling.temperature > 0
        for index, id in enumerate(drawn.ids):
            behavior = drawn.logprobs[index] if is_as_drawn else None
            if raw and index < len(raw.ids):
                step = self._step(id, raw.logprobs[index], raw.windows[index] or (), sampling, behavior)
            else:
                step = self._step(id, None, (), sampling, behavior)
            yield step if ask.sampling else step.without_draft()

    async def _sample(
        self, prompt: Sequence[int], length: int, sampling: Sampling, seed: int, ranks: int
    ) -> Scored:
        """The service refuses a length that would pass the context. Where its size is not stated, halve."""
        if self.context is not None:
            length = min(length, self.context - len(prompt))
            if length < 1:
                raise Halt("length")

        def request(allowed: int) -> Awaitable[Scored]:
            return self._sampler.sample(prompt, allowed, sampling, seed, ranks, self._service.end_ids)

        while True:
            try:
                return await self._request(len(prompt), length, request)
            except ContextLengthError:
                if length == 1 and not self.position:
                    raise
                if length == 1:
                    raise Halt("length") from None
                length //= 2

    async def _score(self, prompt: Sequence[int], ids: Sequence[int], ranks: int) -> Scored | None:
        """Tokens that were paid for are kept, even where there is no room to score them."""
        try:
            return await self._request(
                len(prompt) + len(ids), 1, lambda _: self._sampler.score(prompt, ids, ranks), drafts=False
            )
        except (Halt, ContextLengthError) as error:
            self.ledger.note("no_logprobs", "The budget or the context left no room to score some tokens.")
            if isinstance(error, Halt) or len(ids) == 1:
                return None
            return await self._score(prompt, ids[:-1], ranks)

    async def _request(
        self,
        prompt_tokens: int,
        length: int,
        send: Callable[[int], Awaitable[Scored]],
        drafts: bool = True,
    ) -> Scored:
        service = self._service
        async with service.slots, service.rates.book(self.ledger, prompt_tokens, length) as booking:
            try:
                reply = await send(booking.length)
            except ContextLengthError:
                booking.prompt_tokens = 0
                raise
            booking.cached_tokens = reply.cached_tokens
            booking.drafted = len(reply.ids) if drafts else 0
        return reply

    def _step(
        self, id: int, logprob: float | None, window: Window, sampling: Sampling, behavior: float | None
    ) -> Step:
        order = falling_order([listed_logprob for _, listed_logprob in window])
        ids = [window[index][0] for index in order]
        logprobs = np.array([window[index][1] for index in order])
        draft = Draft(
            self._service.codec.token(id),
            logprob,
            ids.index(id) if id in ids else None,
            None if _may_reorder(sampling) else sampling,
            behavior,
        )
        tokens = [self._service.codec.token(listed_id) for listed_id in ids]
        return Step(tokens, logprobs, draft, vocabulary=len(self._service.codec.tokens))


def _may_reorder(sampling: Sampling) -> bool:
    """The service does not say where top-p stands among its samplers."""
    changed = sampling.changed()
    return "top_p" in changed and len(changed) > 1
