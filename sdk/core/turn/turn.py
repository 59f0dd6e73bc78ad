"""One reply from its first token to its last. The methods stand in the order in which the parts come."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import Literal

from forkpoint.core.contracts.backend import Ask
from forkpoint.core.contracts.ledger import Halt
from forkpoint.core.contracts.run import Stop
from forkpoint.core.decoding.decision import Decision
from forkpoint.core.decoding.draw import Drawer
from forkpoint.core.decoding.loop import TokenLoop
from forkpoint.core.decoding.sequence import SequenceState
from forkpoint.core.formats.model_format import unread_marker_message
from forkpoint.core.plan.rules import RulePlan
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.calls import argument_texts
from forkpoint.core.sampling.distribution import NEUTRAL
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.turn import handover as handovers
from forkpoint.core.turn.marker_odds import MarkerDrawer
from forkpoint.core.turn.openers import may_open_thinking
from forkpoint.core.turn.parts import Handover, Place, ReplyShape, end_reason
from forkpoint.core.turn.reminders import Retry, ask_again, drop, repeated_call
from forkpoint.core.turn.steered_part import SteeredPart
from forkpoint.core.turn.unsteered import UnsteeredWriter


class Turn:
    """Writes one reply into a sequence. It can pause, and be forked, wherever the reply is prose."""

    def __init__(self, sequence: SequenceState, shape: ReplyShape, place: Place) -> None:
        self.sequence = sequence
        self.shape = shape
        self._place = place
        self._transcript = sequence.transcript
        if shape.has_parts or sequence.transcript.format.thinks:
            drawer: Drawer = MarkerDrawer(sequence, shape, lambda: self._place)
        else:
            drawer = Drawer(sequence)
        self._loop = TokenLoop(sequence, drawer)
        self._unsteered = UnsteeredWriter(sequence, self._loop, shape)
        self._prose_ask: Ask | None = None
        """The ask of the latest draft of prose, unless an opening has come since."""
        self._part: SteeredPart | None = None
        """The rules at work in the calls or the typed output that is being written."""
        self._waiting: FinishReason | Literal["token"] | None = None
        """What a rule's verdict is awaited on: the newest token, or an end for this reason."""

    async def write(self, until: int = ALL, peek_ranks: int | None = None) -> Step | None:
        """Write until the reply ends, or until its prose has reached the position `until`.

        With `peek_ranks`, stop before the first draw that a search may make, and return its step.
        """
        sequence = self.sequence
        if until != ALL or peek_ranks is not None:
            self._require_steering()
        deadline = asyncio.timeout_at(sequence.shared.ledger.deadline)
        try:
            async with deadline:
                try:
                    if step := await self._write_parts(until, peek_ranks):
                        return step
                except Halt as halt:
                    sequence.is_halted = True
                    while sequence.finish_reason is None:
                        self._try_to_finish(halt.reason, can_wait=halt.reason != "deadline")
                        await self._loop.settled()
        except TimeoutError:
            if not deadline.expired():
                raise
            self.halt("deadline")
        finally:
            await sequence.cursor.release()
        await asyncio.sleep(0)  # a search that only meets remembered windows must not starve the event loop
        return None

    async def _write_parts(self, until: int, peek_ranks: int | None) -> Step | None:
        sequence = self.sequence
        while sequence.finish_reason is None:
            part = self._place.part
            if self._waiting:
                await self._await_verdicts(self._waiting)
            elif part == "opening":
                await self._write_opening()
            elif part == "plain":
                await self._write_plain_reply()
            elif part == "prose":
                if sequence.position >= until and not sequence.pending:
                    break
                if step := await self._write_prose(until, peek_ranks):
                    return step
            elif part.ends_prose:
                await self._end_prose(part)
            else:
                await self._write_calls_or_typed_output(part)
        return None

    def choose(self, token: Token, step: Step) -> None:
        """Take a search's token at a step that `write` has returned."""
        try:
            if decision := self._loop.choose(token, step):
                self._keep(decision)
        except Halt as halt:
            self.halt(halt.reason)

    def halt(self, reason: FinishReason) -> None:
        """End the reply where it is. Nothing more can be drawn, so what a rule objects to is only cut off."""
        self.sequence.is_halted = True
        while self.sequence.finish_reason is None:
            self._try_to_finish(reason, can_wait=False)

    def fork(self, plan: RulePlan, at: int | None) -> Turn:
        sequence = self.sequence.fork(plan, at)
        place = self._place if at is None else self.shape.place_of_fork(self._place, sequence.transcript)
        fork = Turn(sequence, self.shape, place)
        fork._waiting = self._waiting if at is None else None
        if plan is not self.sequence.plan:
            fork._require_steering()
        return fork

    def _require_steering(self) -> None:
        """A reply was to be taken as it comes, but a search now pauses it or gives it rules."""
        if self._place.part == "plain" and self.sequence.position == 0:
            self._place = self._place.opened_at(0)

    # The opening, in which the model chooses whether to call.

    async def _write_opening(self) -> None:
        self._prose_ask = None
        while self._place.part == "opening" and not (self.sequence.finish_reason or self._waiting):
            try:
                await self._unsteered.add_opening_token()
            except Halt as halt:
                if halt.reason != "length":
                    raise
                self._try_to_finish("length")  # takes the opening back, which frees its room for the prose
                return
            if self._try_to_hand_over():
                return
            verdict = handovers.judge_opening(self.shape, self._place, self._transcript)
            if verdict == "take_back":
                self._take_back_opening()
            elif verdict == "keep":
                self._place = replace(self._place, part="prose")
                self._finish_or_commit()
            elif reason := end_reason(self.sequence):
                self._try_to_finish(reason)

    def _take_back_opening(self) -> None:
        start = self._place.openings[-1]
        self.sequence.take_back(start)
        if self.shape.answer_form == "prose":
            self._place = replace(self._place, part="prose")
        else:
            self._place = replace(self._place, part=Handover(self.shape.answer_form, start, retried_bytes=1))

    async def _write_plain_reply(self) -> None:
        while self.sequence.finish_reason is None:
            await self._unsteered.add_plain_token()
            if self._try_to_hand_over():
                return
            self._finish_or_commit()

    # Thinking and prose, which the rules steer.

    async def _write_prose(self, until: int, peek_ranks: int | None) -> Step | None:
        sequence = self.sequence
        loop = self._loop
        own_ask = loop.ask_for_drafts(until)
        sampled_ask = replace(own_ask, sampling=NEUTRAL)
        ask = own_ask
        while self._place.part == "prose" and sequence.finish_reason is None:
            if self._waiting:  # the open draft goes on only under the same ask, so the loop is not left
                await self._await_verdicts(self._waiting)
                continue
            if sequence.position >= until and not sequence.pending:
                break
            if peek_ranks is not None:
                ask = loop.ask_for_window(peek_ranks)
            elif sequence.position < sequence.sample_until:
                ask = sampled_ask
            elif ask is sampled_ask and sequence.cursor.channels[-1:] != ["reasoning"]:
                ask = own_ask  # a server cannot resume reasoning that it sends apart, so that draft goes on
            self._prose_ask = ask

            outcome: Decision | Stop | Step | None = await loop.before_draw(ask)
            if isinstance(outcome, Step):
                if peek_ranks is not None and self._is_for_search(outcome):
                    return outcome
                outcome = await loop.draw(outcome, ask)
            self._keep(outcome)
        return None

    def _is_for_search(self, step: Step) -> bool:
        """A search may choose any token but those of a call, and those that open thinking."""
        return step.channel != "tool" and not may_open_thinking(self._transcript, step)

    def _keep(self, outcome: Decision | Stop | None) -> None:
        """Add a steered token, and act on what the text and the rules then show."""
        if outcome is None:
            self._place = self._place.rewound(self._transcript)
            return
        if isinstance(outcome, Stop):
            self._try_to_finish("stop")
            return

        is_prose = self._place.part == "prose"
        has_parts = self.shape.has_parts
        if has_parts and (not is_prose or self.shape.second_try_may_call(self._place, self._transcript)):
            # The token is a retry, so its probability also rests on tokens that were taken back.
            outcome = outcome.with_unknown_odds()
        self.sequence.add(outcome)
        if has_parts and is_prose and self._try_to_hand_over():
            return

        verdict = self._loop.review()
        if verdict == "rewound":
            self._place = self._place.rewound(self._transcript)
        elif verdict == "stopped":
            self._try_to_finish("stop")
        elif verdict == "waiting":
            self._waiting = "token"
        else:
            self._finish_or_commit()

    async def _await_verdicts(self, waiting: FinishReason | Literal["token"]) -> None:
        self._waiting = None
        if await self._loop.settled() == "rewound":
            self._place = self._place.rewound(self._transcript)
        elif waiting == "token":
            self._finish_or_commit()
        else:
            self._try_to_finish(waiting)

    def _finish_or_commit(self) -> None:
        sequence = self.sequence
        place = self._place
        if reason := end_reason(sequence):
            self._try_to_finish(reason)
        elif not self.shape.has_parts:
            sequence.commit(self._loop.reach())
        elif not isinstance(place.part, Handover):
            sequence.commit(handovers.reach(self.shape, place, self._transcript, self._loop.reach()))
            is_free = place.part == "prose" and not (sequence.pending or sequence.pending_text)
            if is_free and handovers.opens_anew(self.shape, place, self._transcript):
                self._place = place.opened_at(sequence.position)

    # From prose to tool calls or typed output.

    def _try_to_hand_over(self) -> bool:
        """Act on a newest token that begins a call or typed output. False if it begins neither."""
        shape = self.shape
        transcript = self._transcript
        offset = handovers.call_offset(shape, self._place, transcript)
        if offset is None:
            self._place = handovers.watch_thinking(shape, self._place, transcript)
            handover = handovers.after_thinking(shape, transcript)
        elif self._try_to_redraw_second_try(offset):
            return True
        else:
            was_hint = self._prose_ask is not None and not self._prose_ask.binding
            handover = handovers.to_call(shape, self._place, transcript, offset, was_hint)
        if handover is None:
            return False

        if handover.form == "any":
            self._unsteered.move_into_call(handover.start)
        else:
            self.sequence.take_back(handover.start, then=handover.then)
        self._place = replace(self._place, part=handover)
        return True

    def _try_to_redraw_second_try(self, call_offset: int) -> bool:
        """The opening has shown that no call comes here, so a second try that opens with one is redrawn."""
        place = self._place
        transcript = self._transcript
        is_drawn = transcript.kept[-1].origin == "sampled" and not transcript.is_thinking
        if not (is_drawn and self.shape.second_try_is_blank(place, transcript, call_offset)):
            return False
        if not place.redraws_left:
            self.sequence.shared.ledger.note("skewed_call")
            return False
        self.sequence.take_back(max(place.openings[-1], transcript.final))
        self._place = replace(place, redraws_left=place.redraws_left - 1)
        return True

    async def _end_prose(self, handover: Handover) -> None:
        """Insert what the handover still lacks. Then the rules may object to the prose ending there."""
        sequence = self.sequence
        if sequence.pending_text or sequence.pending:
            ask = self._loop.ask_for_drafts(ALL)
            outcome = await self._loop.before_draw(ask)
            self._keep(await self._loop.draw(outcome, ask) if isinstance(outcome, Step) else outcome)
        elif await self._loop.settled(self._loop.review_ending()) == "rewound":
            self._place = self._place.rewound(self._transcript)
        else:
            start = handover.start if handover.form == "any" else sequence.position
            self._place = replace(self._place, part=replace(handover, start=start, ends_prose=False))

    # Tool calls and typed output.

    async def _write_calls_or_typed_output(self, handover: Handover) -> None:
        if self.shape.answer_form != "prose" and self.sequence.plan.is_lost_in_part(
            self.sequence.shared.unsteered
        ):
            self.sequence.shared.ledger.note("unsteered_output")
        part = self._part = SteeredPart.of(self.sequence, self.shape, handover)
        reason: FinishReason | None
        if part and part.needs_steering and await part.takes_over():
            reason = await part.write()
        elif handover.form == "typed":
            reason = await self._unsteered.write_typed_output(handover, part)
        else:
            reason = await self._unsteered.write_calls(handover, self._prose_ask, part)

        if part and not await part.accepts_end():
            if not await part.takes_over():
                await self._ask_again(part.as_retry())
                return
            reason = await part.write()
        assert reason is not None
        self._part = None
        if retry := repeated_call(self.sequence, self.shape):
            await self._ask_again(retry)
        elif reason == "stop" and (again := await self._unsteered.check(handover)):
            self._place = replace(self._place, part=again)
        else:
            self._finish(reason)

    async def _ask_again(self, retry: Retry) -> None:
        self._part = None
        self._prose_ask = None
        await ask_again(retry, self.sequence)
        if self.sequence.position:
            self._place = replace(
                self._place, part=Handover(retry.form, self.sequence.position, retried_bytes=ALL)
            )
        else:
            self._place = self.shape.start

    # The end.

    def _try_to_finish(self, reason: FinishReason, can_wait: bool = True) -> None:
        """Finish the reply, unless a rule objects to that, or the rules have had no say yet."""
        part = self._place.part
        if part == "opening" and not handovers.opening_may_end_reply(self.shape, self._transcript):
            self._take_back_opening()
            return
        if isinstance(part, Handover):
            ends_as_prose = part.ends_prose
        else:
            ends_as_prose = part == "prose" or (part == "opening" and self._transcript.state == "header")
        verdict = self._loop.review_ending(can_wait) if ends_as_prose else "kept"
        if verdict == "rewound":
            self._place = self._place.rewound(self._transcript)
        elif verdict == "waiting":
            self._waiting = reason
        else:
            self._finish(reason)

    def _finish(self, reason: FinishReason) -> None:
        sequence = self.sequence
        if part := self._part:  # it was cut off
            self._part = None
            part.drop_if_objected_to()
        if retry := repeated_call(sequence, self.shape):
            drop(retry, sequence)
        transcript = self._transcript
        ledger = sequence.shared.ledger
        calls = transcript.calls()
        arguments = [text for call in calls for text in argument_texts(call)]
        unaware = [each.rule for each in sequence.plan.declarations if each.ignores_fields]
        if any(rule.objects_to(text) for rule in unaware for text in arguments):
            ledger.note(
                "unsteered_output", "A rule objects to text in a call, but has no `where` that names it."
            )

        unread = [token for token in transcript.format.unread_tokens if token.encode() in transcript.text]
        if unread:
            ledger.note("unknown_format", unread_marker_message(unread[0]))
        shows_only_text = any(
            kept.token.id is None and kept.recorded_logprob is None for kept in transcript.kept[:-1]
        )
        if shows_only_text and any(b"<|" in stop for stop in transcript.special_stops):
            ledger.note(
                "unknown_format", "The server may have hidden a special token that a stop string names."
            )
        recipient = transcript.format.thinking.recipient.encode()
        if recipient and any(recipient in header for header in transcript.headers):
            ledger.note(
                "unknown_format", "The model wrote to a tool that was not offered. That is in the text."
            )
        sequence.finish("tool_calls" if calls and reason == "stop" else reason)
