"""A model small enough to enumerate, and a backend that serves it as a drafting server would."""

from __future__ import annotations

import asyncio
import math
import random
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from forkpoint.backends.formats.families import HERMES
from forkpoint.core.contracts.backend import Ask, Backend, Capabilities, Cursor, Needs
from forkpoint.core.contracts.drafts import DraftCursor
from forkpoint.core.contracts.ledger import Halt, Ledger
from forkpoint.core.errors import BackendError, CapabilityError
from forkpoint.core.formats.model_format import ModelFormat
from forkpoint.core.grammars.calls import call_grammar
from forkpoint.core.grammars.matcher import Matcher, server_schema_lark
from forkpoint.core.grammars.notations import Lark
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.distribution import NEUTRAL, SETTINGS, Distribution, Sampling
from forkpoint.core.sampling.masks import mask_of_target
from forkpoint.core.sampling.step import ALL, Attention, Draft, Step
from forkpoint.core.sampling.tokens import Token

END = ""
"""The piece that ends a text."""

Piece = str | bytes


class ToyModel:
    """`table` maps the text so far to the probability of each next piece.

    The text is the prefill and the output; the rest of the prompt is ignored. Ids are handed out
    as pieces turn up.
    """

    def __init__(self, table: Callable[[bytes], Mapping[Piece, float]]) -> None:
        self._table = table
        self._tokens: dict[bytes, Token] = {}

    @classmethod
    def random(
        cls, pieces: Sequence[Piece] = ("a", "b", "c", END), seed: int = 0, spread: float = 1.0
    ) -> ToyModel:
        """A different distribution after every text. A larger `spread` makes them more peaked."""

        def table(text: bytes) -> dict[Piece, float]:
            rng = random.Random(f"{seed}:{text.hex()}")
            return {piece: rng.lognormvariate(0, spread) for piece in pieces}

        return cls(table)

    @classmethod
    def script(cls, *pieces: Piece) -> ToyModel:
        """Writes these pieces, and ends."""
        data = [_bytes(piece) for piece in pieces]
        following = {b"".join(data[:index]): piece for index, piece in enumerate(data)}
        return cls(lambda text: {following.get(text, END): 1.0})

    def token(self, piece: Piece) -> Token:
        data = _bytes(piece)
        return self._tokens.setdefault(data, Token(data, len(self._tokens), "text" if data else "end"))

    def step(self, text: Piece = b"") -> Step:
        """The whole distribution after `text`."""
        weights = {piece: weight for piece, weight in self._table(_bytes(text)).items() if weight > 0}
        pieces = sorted(weights, key=weights.__getitem__, reverse=True)
        probabilities = np.array([weights[piece] for piece in pieces]) / sum(weights.values())
        return Step([self.token(piece) for piece in pieces], np.log(probabilities), vocabulary=len(pieces))


@dataclass
class ToyBackend(Backend):
    """A backend for a toy model, which writes `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

    toy: ToyModel
    window: int = ALL
    """The most tokens that it lists. Like an endpoint, it lists no more than it is asked for."""
    draft: Sampling | None = None
    """Draft with these settings whatever the rules hint."""
    draft_length: int | None = None
    reveals_sampling: bool = True
    """Whether a draft shows its settings. If not, the draft's distribution is not known."""
    attention: Attention | None = None
    token_seconds: float = 0.0
    model: str = "toy"
    prefill: bool = True
    """Whether the backend can continue from given output. False imitates most hosted APIs."""

    async def capabilities(self, needs: Needs) -> Capabilities:
        settings = SETTINGS - {"repetition_penalty"}  # it has no logits
        prefill: Literal["ids", "none"] = "ids" if self.prefill else "none"
        return Capabilities(self.window, prefill, self.attention is not None, settings, tools=True)

    async def open(self, prompt: Prompt, ledger: Ledger) -> Cursor:
        return (_ToyCursor if prompt.format.is_prose else _AgentCursor)(self, prompt, ledger)


class _ToyCursor(DraftCursor):
    def __init__(self, backend: ToyBackend, prompt: Prompt, ledger: Ledger) -> None:
        text = prompt.raw or " ".join(message["content"] for message in prompt.messages or ())
        ids = (
            prompt.token_ids
            or prompt.rendered_ids
            or [backend.toy.token(word).id or 0 for word in text.split()]
        )
        super().__init__(text + prompt.prefill, tuple(ids), ledger, backend.draft_length)
        self._backend, self._prefill = backend, prompt.prefill.encode()

    async def tokenize(self, text: str) -> list[Token]:
        return [self._backend.toy.token(text)] if text else []

    async def draft(self, ask: Ask, length: int) -> AsyncGenerator[Step, None]:
        if self.position >= ask.limit and ask.sampling:
            raise Halt("length")  # an edit has left the reply with fewer tokens than were drafted
        text = self._prefill + b"".join(token.bytes for token in self.tokens)
        prompt_tokens, drafted = len(self.prompt_ids or ()) + self.position, 0
        length = await self.ledger.open_request(prompt_tokens, length)
        try:
            if self.tokens and ask.form == "prose" and not self._backend.prefill:
                raise CapabilityError("The strategy needs prefill, which this toy backend was made without.")
            while drafted < length:
                await asyncio.sleep(self._backend.token_seconds)
                step = self._step(text, ask)
                drafted += 1 if step.draft else 0
                yield step
                if step.draft is None or step.draft.token.is_end:
                    return
                text += step.draft.token.bytes
        finally:
            self.ledger.close_request(prompt_tokens + length, prompt_tokens, 0, drafted)

    def min_window(self, ask: Ask) -> int:
        return min(ask.ranks, self._backend.window)

    def _step(self, text: bytes, ask: Ask) -> Step:
        backend = self._backend
        whole = backend.toy.step(text)
        for_record = 1 if self.ledger.logprobs else 0
        if for_record and ask.binding and ask.sampling:
            for_record = max(1, ask.sampling.ranks_for_logprob)
        ranks = min(max(ask.ranks, for_record), backend.window)
        return Step(
            whole.tokens[:ranks],
            whole.logprobs[:ranks],
            self._draft_token(whole, ranks, ask) if ask.sampling or not ranks else None,
            vocabulary=whole.vocabulary,
            attention=backend.attention,
        )

    def _allowed(self, whole: Step) -> Distribution:
        return Distribution(whole.tokens, whole.probabilities)

    def _draft_token(self, whole: Step, ranks: int, ask: Ask) -> Draft:
        backend = self._backend
        sampling = ask.sampling or NEUTRAL
        if backend.draft and not ask.binding:
            sampling = backend.draft
        q = sampling.apply(self._allowed(whole)).probabilities
        rank = ask.rng.pick(q)
        # A backend that has all the logits, as a local model does, knows what it drew from.
        knows_q = backend.window == ALL and backend.reveals_sampling and ranks > 0
        return Draft(
            token=whole.tokens[rank],
            logprob=float(whole.logprobs[rank]) if ranks else None,
            rank=rank if rank < ranks else None,
            sampling=sampling if backend.reveals_sampling else None,
            behavior_logprob=math.log(q[rank]) if knows_q else None,
            sampling_mask=mask_of_target(q, whole) if knows_q and self.ledger.sampling_masks else None,
        )


class _AgentCursor(_ToyCursor):
    """Holds a required call or typed output to its grammar, as a server does."""

    is_raw = True
    binds_calls = False
    format = ModelFormat(calls=HERMES)

    def __init__(self, backend: ToyBackend, prompt: Prompt, ledger: Ledger) -> None:
        super().__init__(backend, prompt, ledger)
        self.call_openers = self.format.call_openers(prompt.format.parameters)
        self._reply = prompt.format
        self._matcher: Matcher | None = None
        self._grammar_start = 0

    def draft(self, ask: Ask, length: int) -> AsyncGenerator[Step, None]:
        self._matcher = None
        if ask.form == "call":
            self._matcher = Matcher(call_grammar(Lark(), HERMES, self._reply))
        elif ask.form == "typed":
            self._matcher = Matcher(server_schema_lark(self._reply.schema or {}))
        self._grammar_start = len(self._prefill) + sum(len(token.bytes) for token in self.tokens)
        return super().draft(ask, length)

    def _step(self, text: bytes, ask: Ask) -> Step:
        if self._matcher:
            self._matcher.move_to(text[self._grammar_start :])
        return super()._step(text, ask)

    def _allowed(self, whole: Step) -> Distribution:
        distribution = super()._allowed(whole)
        if matcher := self._matcher:
            distribution = distribution.without(*(token for token in whole.tokens if not matcher.fits(token)))
        if distribution.is_empty:
            raise BackendError("No next piece of the toy model keeps to the schema. Add one that does.")
        return distribution


def _bytes(piece: Piece) -> bytes:
    return piece.encode() if isinstance(piece, str) else piece
