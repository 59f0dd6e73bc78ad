"""The decode loop. It alone waits for the backend, and it takes every token through the same step."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

from forkpoint.core.contracts.backend import Ask, Form
from forkpoint.core.contracts.ledger import Halt
from forkpoint.core.decoding.audit import audit
from forkpoint.core.decoding.decide import decide, decide_markup, review
from forkpoint.core.decoding.decision import (
    NOT_FETCHED,
    Backtrack,
    BeginCall,
    Decision,
    Emit,
    Insert,
    Refetch,
)
from forkpoint.core.decoding.ending import end_prose, try_finish
from forkpoint.core.decoding.evidence import Event
from forkpoint.core.decoding.plan import applicable
from forkpoint.core.decoding.sequence import Pending, SequenceState
from forkpoint.core.decoding.tool_gate import Phase
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.distribution import NEUTRAL
from forkpoint.core.sampling.step import ALL, Draft, Step
from forkpoint.core.sampling.tokens import Token

_STEPS_PER_TOKEN = 50  # ends a generation whose rules undo each other for ever
_CHARACTER_ROOM = 8  # a server shows a character only once it is whole, so drafts run past a pause

Decider = Callable[[Step, SequenceState], Decision | None]


class DecodeLoop:
    def __init__(self, sequence: SequenceState) -> None:
        self._sequence = sequence
        self._context = sequence.context
        self._cursor = sequence.cursor
        self._steps_left = _STEPS_PER_TOKEN * (sequence.context.max_tokens + 20)
        self._unsteered_asks: dict[Form, Ask] = {}
        self._latest_ask: Ask | None = None

    async def run(self, until: int) -> None:
        """Decode until the sequence ends, or reaches that position."""
        sequence = self._sequence
        plan = sequence.plan
        if until != ALL:
            sequence.require_steering()
        is_corrected = bool(plan.samplers) and any(rule.uses("correction") for rule in plan.rules)
        intervenes = is_corrected or any(rule.intervenes for rule in plan.rules)
        ask = Ask(
            ranks=sequence.ranks,
            limit=min(until + _CHARACTER_ROOM, self._context.max_tokens),
            rng=sequence.rng,
            sampling=plan.sampling,
            binding=plan.binding,
            attention=self._wants_attention,
            watched=len(sequence.transcript.stops) > 0 or intervenes,
            avoid=plan.avoid,
            samplers=plan.samplers,
            # A reply that a rule drops would go on being billed until the others of its request end.
            may_share=plan.binding and not (intervenes or self._context.has_one_branch),
        )
        warm_ask = replace(ask, sampling=NEUTRAL)
        is_warm = False
        async with self._within_budget():
            while sequence.finish_reason is None and (sequence.position < until or not self._can_pause):
                is_warm = sequence.position < sequence.warm_until or (is_warm and self._is_server_parsing)
                await self._step(warm_ask if is_warm else ask, decide)

    async def next_window(self, ranks: int) -> Step | None:
        """Go on to the next step that the rules leave to a draw. None if the sequence ends first."""
        sequence = self._sequence
        sequence.require_steering()
        ranks = max(ranks, sequence.plan.ranks)
        async with self._within_budget():
            while sequence.finish_reason is None:
                ask = Ask(ranks, sequence.position + 1, sequence.rng, attention=self._wants_attention)
                undecided = await self._step(ask, decide_markup)
                if undecided is not None:
                    return undecided
        return None

    def choose(self, token: Token, step: Step) -> None:
        """Take a search's token, or draw one if it is excluded. What needs a request waits for `run`."""
        self._sequence.pending = Pending((token,), "chosen")
        decision = decide(step, self._sequence)
        if not isinstance(decision, Refetch):
            self._apply(decision)

    def halt(self, reason: FinishReason) -> None:
        """Nothing more can be drawn, so what a rule objects to is only cut off."""
        self._sequence.is_halted = True
        while self._sequence.finish_reason is None:
            self._apply(try_finish(reason, self._sequence.gate, self._sequence))

    async def _step(self, ask: Ask, decider: Decider) -> Step | None:
        """Settle one position, and return None. If the decider leaves it open, return its step instead."""
        sequence = self._sequence
        self._steps_left -= 1
        if self._steps_left < 0:
            sequence.rules.evidence.events.add(Event.OUT_OF_STEPS)
            raise Halt("budget")
        if self._steps_left % 64 == 0:
            await asyncio.sleep(0)  # remembered windows never wait, and must not starve the event loop
        if sequence.pending_text:
            await self._tokenize_pending()
        if sequence.gate and sequence.is_in(Phase.PROSE_ENDING) and not sequence.pending:
            self._apply(end_prose(sequence.gate, sequence))
            return None

        try:
            step = await self._peek(ask)
        except Halt as halt:
            if halt.reason != "length" or not sequence.is_in(Phase.FIRST_TRY):
                raise
            self._apply(try_finish("length", sequence.gate, sequence))  # the second try has that room too
            return None

        decision = decider(step, sequence)
        while isinstance(decision, (Insert, Refetch)):
            if isinstance(decision, Insert):
                self._apply(decision)
                await self._tokenize_pending()
            else:
                step = await self._refetch(decision, step, ask)
            decision = decider(step, sequence)
        if decision is None:
            return step
        self._apply(decision)
        return None

    def _apply(self, decision: Decision) -> None:
        """Audit a decision and apply it. A new token is then reviewed, which is a decision too."""
        sequence = self._sequence
        sequence.apply(decision, audit(decision, sequence))
        if isinstance(decision, (Emit, BeginCall)):
            self._apply(review(sequence))
        elif isinstance(decision, Backtrack) and decision.gives_up and decision.by:
            self.halt(decision.by.gives_up_as)

    async def _peek(self, ask: Ask) -> Step:
        sequence = self._sequence
        if sequence.pending:
            # It needs no draft, and so no request. A window that has been seen here will do.
            remembered = None if sequence.is_edited else self._cursor.node.step
            return remembered.without_draft() if remembered else NOT_FETCHED
        if sequence.put_back:
            return Step(draft=Draft(sequence.put_back))
        if sequence.gate is None or sequence.is_steered:
            self._latest_ask = ask
            return await self._cursor.peek(ask)
        # A call that the server has begun to parse goes on in the draft that it began in.
        if self._latest_ask is None or not (sequence.is_in(Phase.CALL) and self._is_in_parsed_call):
            self._latest_ask = self._unsteered_ask(sequence.gate.form)
        return await self._cursor.fetch(self._latest_ask)

    async def _refetch(self, refetch: Refetch, step: Step, ask: Ask) -> Step:
        gate = self._sequence.gate
        if gate and not gate.is_steered and not self._sequence.pending:
            return await self._cursor.fetch(self._unsteered_ask(gate.form))
        self._cursor.forget()
        if refetch.ranks is None:
            return await self._cursor.peek(ask)
        wider = await self._cursor.peek(
            replace(ask, ranks=refetch.ranks, sampling=None, binding=False, samplers=())
        )
        # The draft is kept: to draw anew only after some drafts would favour the others.
        return wider.with_draft(step.draft) if wider.tokens else step

    async def _tokenize_pending(self) -> None:
        """Text waits while a character is unfinished."""
        sequence = self._sequence
        if sequence.transcript.is_inside_character(sequence.position):
            return
        tokens = await self._cursor.tokenize(sequence.pending_text)
        sequence.pending_text = ""
        sequence.pending = Pending(tuple(tokens), "inserted") if tokens else None

    def _unsteered_ask(self, form: Form) -> Ask:
        """A draft goes on only under the very ask that began it, so each form's is kept."""
        if form not in self._unsteered_asks:
            context = self._context
            self._unsteered_asks[form] = Ask(
                ranks=context.recorded_ranks,
                limit=context.max_tokens,
                rng=self._sequence.rng,
                sampling=applicable(context.unsteered, context.capabilities),
                binding=True,
                form=form,
                may_share=not (context.has_one_branch or self._sequence.is_in(Phase.FIRST_TRY)),
            )
        return self._unsteered_asks[form]

    @property
    def _can_pause(self) -> bool:
        """Whether `run` may stop short of the end. Otherwise it goes on past `until`.

        A server cannot resume what it parses itself, and inserted text is not broken off.
        """
        sequence = self._sequence
        return sequence.pending is None and (sequence.gate is None or sequence.is_in(Phase.PROSE))

    @property
    def _is_server_parsing(self) -> bool:
        """Whether the draft is in reasoning or a call that the server sends apart, and cannot resume."""
        return not self._cursor.is_raw and self._cursor.channels[-1:] not in ([], ["answer"])

    @property
    def _is_in_parsed_call(self) -> bool:
        return self._is_server_parsing and self._cursor.channels[-1] == "tool"

    @property
    def _wants_attention(self) -> bool:
        return self._sequence.plan.needs.attention and self._context.capabilities.attention

    @asynccontextmanager
    async def _within_budget(self) -> AsyncIterator[None]:
        """Turn a spent budget into a finish reason, and hold no stream once the work is done."""
        deadline = asyncio.timeout_at(self._context.ledger.deadline)
        try:
            async with deadline:
                yield
        except Halt as halt:
            self.halt(halt.reason)
        except TimeoutError:
            if not deadline.expired():
                raise
            self.halt("deadline")
        finally:
            await self._cursor.release()
