"""Writing the tokens that the backend draws by itself: an opening, a plain reply, calls and typed output."""

from __future__ import annotations

from dataclasses import replace

import msgspec

from forkpoint.core.contracts.backend import Ask, Form
from forkpoint.core.decoding.decision import Decision, Source
from forkpoint.core.decoding.loop import TokenLoop
from forkpoint.core.decoding.sequence import SequenceState
from forkpoint.core.errors import BackendError, CapabilityError
from forkpoint.core.formats.call_parser import ToolCallParser
from forkpoint.core.grammars.matcher import Matcher, regex_lark
from forkpoint.core.json_schema import violation
from forkpoint.core.plan.rules import unsupported_settings, without_settings
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling import verify
from forkpoint.core.sampling.kept import Origin
from forkpoint.core.sampling.step import ALL
from forkpoint.core.turn.parts import Handover, ReplyShape, end_reason
from forkpoint.core.turn.steered_part import SteeredPart, as_calls

_REASONED_FIRST = "The server reasoned before it chose whether to call a tool, and that is not steered."
_UNREAD_CALL = "Part of what the model wrote with a tool call could not be read, and was left out."


class UnsteeredWriter:
    def __init__(self, sequence: SequenceState, loop: TokenLoop, shape: ReplyShape) -> None:
        self._sequence = sequence
        self._loop = loop
        self._shape = shape
        self._is_parsed_by_backend = False
        self._asks: dict[Form, Ask] = {}
        """A backend goes on with a draft only under the very ask that began it, so each form's is kept."""

    async def add_opening_token(self) -> None:
        sequence = self._sequence
        decision = await self._draft(self._ask_for("any", is_opening=True), "trial")
        # Reasoning sways the choice to call, even in an opening that is taken back.
        if decision.step.channel == "reasoning" and self._shape.answer_form == "prose":
            sequence.shared.ledger.note("unsteered_reasoning", _REASONED_FIRST)
        sequence.add(decision)

    async def add_plain_token(self) -> None:
        self._sequence.add(await self._draft(self._ask_for("any"), "unsteered"))

    async def write_typed_output(self, handover: Handover, part: SteeredPart | None) -> FinishReason | None:
        """Returns None as soon as a rule of `part` objects."""
        sequence = self._sequence
        while (reason := end_reason(sequence)) is None:
            sequence.commit(part.reach() if part else sequence.position)
            decision = await self._draft(self._ask_for("typed"), "exempt")
            if self._is_retry(handover):
                decision = msgspec.structs.replace(decision, draw_logprob=None)
            sequence.add(decision)
            if part and not await part.accepts_newest():
                return None
        return reason

    async def write_calls(
        self, handover: Handover, open_ask: Ask | None, part: SteeredPart | None
    ) -> FinishReason | None:
        """Write calls until they end or a rule objects. `open_ask` is the ask under which they began."""
        sequence = self._sequence
        ask = self._ask_for(handover.form)
        if handover.form == "any" and not self._shape.is_raw:
            ask = open_ask or ask  # a server cannot resume a call that it parses itself
        parser = self._parser_after(handover.start)
        if part and sequence.position > part.start and not await part.accepts_newest():
            return None
        while (reason := end_reason(sequence)) is None:
            if parser is None or parser.names:  # until then, it may turn out to be no call that can be read
                sequence.commit(part.reach() if part else sequence.position)
            decision = await self._draft(ask, "unsteered")
            if decision.step.channel == "tool" and parser:
                parser = None  # the backend parses this call itself
                self._is_parsed_by_backend = True
                if part:
                    part.note_parsed_by_backend()
            sequence.add(self._as_call(decision, handover, parser))
            if part and not await part.accepts_newest():
                return None
        return reason

    async def check(self, handover: Handover) -> Handover | None:
        """Check a part that has come to its end. Returns a handover if the part must be written again."""
        sequence = self._sequence
        if handover.form == "typed":
            await self._check_typed_output(handover.start)
            return None
        if handover.form == "call" and self._shape.is_raw:
            await self._check_arguments()
        parser = None if self._is_parsed_by_backend else self._parser_after(handover.start)
        if parser is None:
            return None

        if handover.form == "any" and not parser.names:
            sequence.take_back(handover.start)
            return Handover("call", handover.start, retried_bytes=ALL)
        # Some servers take a grammar, and then ignore it.
        if handover.form == "call" and self._shape.reply.parameters.keys().isdisjoint(parser.names):
            raise CapabilityError(
                "The server ignored the grammar of the tool call, and did not make the required call. "
                "Set dialect={'route': 'chat'}, so that its own chat route makes the call."
            )
        if parser.unread:
            sequence.shared.ledger.note("unknown_format", _UNREAD_CALL)
        return None

    def move_into_call(self, start: int) -> None:
        """The tokens from `start` on came as prose, and have turned out to be the start of a call."""
        transcript = self._sequence.transcript
        if self._shape.is_raw and transcript.format.calls and transcript.kept[start:]:
            self._sequence.relabel(
                start, as_calls(transcript.kept[start:], transcript.format.calls, self._shape)
            )

    async def _check_typed_output(self, start: int) -> None:
        """Check the reply, because no grammar expresses every keyword, and some servers ignore a schema."""
        transcript = self._sequence.transcript
        reply = self._shape.reply
        if not transcript.kept[-1].token.is_end or any(kept.tool_calls for kept in transcript.kept):
            return
        written = transcript.kept[start:]
        answer = b"".join(kept.token.bytes for kept in written if kept.channel == "answer").decode(
            errors="replace"
        )
        if not self._shape.is_raw:  # a chat route may leave the thinking in the text
            answer = answer.rpartition(transcript.format.thinking.closer)[2]
        if reply.regex is None:
            if fault := await violation(answer, reply.schema or {}):
                raise CapabilityError.invalid_reply(fault)
        elif (
            not Matcher(regex_lark(reply.regex)).accepts(answer.encode())
            and self._sequence.shared.capabilities.enforces != "all"
        ):
            raise CapabilityError(
                "The server ignored the grammar: its reply does not match the regex. Upgrade it."
            )

    async def _check_arguments(self) -> None:
        """A required call must keep to its schema. A chosen call is delivered, for the agent to correct."""
        transcript = self._sequence.transcript
        reply = self._shape.reply
        if not transcript.kept[-1].token.is_end:
            return
        for call in transcript.calls():
            fault = await violation(call.arguments, reply.parameters.get(call.name, {}))
            if fault and reply.choice == "required":
                raise CapabilityError.invalid_reply(f"in the call to {call.name}, {fault}")
            if fault:
                message = f"The grammar could not hold a call to {call.name} to its schema: {fault}."
                self._sequence.shared.ledger.note("ignored_setting", message)

    def _ask_for(self, form: Form, is_opening: bool = False) -> Ask:
        """An opening may be dropped, so it shares no request. A call that it begins goes on under its ask."""
        if form not in self._asks:
            shared = self._sequence.shared
            unsupported = unsupported_settings(shared.unsteered, shared.capabilities)
            self._asks[form] = Ask(
                ranks=shared.recorded_ranks,
                limit=shared.max_tokens,
                rng=self._sequence.rng,
                sampling=without_settings(shared.unsteered, unsupported),
                binding=True,
                form=form,
                may_share=not (is_opening or shared.has_one_branch),
                reads_windows=shared.records_windows or form != "any",
            )
        return self._asks[form]

    async def _draft(self, ask: Ask, source: Source) -> Decision:
        step = await self._loop.fetch_unsteered(ask)
        draft = step.draft
        if draft is None:
            raise BackendError(
                "The backend takes tools or a response_format, but drafted no token for them. Its cursor's "
                "`fetch` must set `Step.draft` when `ask.form` is not 'prose'."
            )
        sampling = None
        if ask.form in ("call", "typed"):
            draw_logprob = draft.behavior_logprob  # the window shows nothing of the grammar
        else:
            draw_logprob = verify.draft_logprob(step, draft)
            sampling = draft.sampling
        if step.channel == "tool":
            source = "exempt"
        origin: Origin = "forced" if draft.is_forced else "sampled"
        return Decision(draft.token, source, step, draft.logprob, draw_logprob, origin, sampling)

    def _as_call(self, decision: Decision, handover: Handover, parser: ToolCallParser | None) -> Decision:
        if parser:
            parts = tuple(parser.feed(decision.token.bytes))
            step = replace(decision.step, channel="tool", tool_calls=parts)
            decision = msgspec.structs.replace(decision, source="exempt", step=step)
        elif not decision.token.bytes.strip():
            decision = msgspec.structs.replace(decision, source="exempt")  # such as the end of the turn
        if not self._is_retry(handover):
            return decision
        # The grammar only repeats the marker with which the model itself chose to call.
        is_own_choice = self._shape.reply.choice == "auto" and (
            handover.retried_bytes < ALL or self._sequence.position == handover.start
        )
        origin = "sampled" if is_own_choice else decision.origin
        return msgspec.structs.replace(decision.with_unknown_odds(), origin=origin)

    def _is_retry(self, handover: Handover) -> bool:
        """Whether the next token repeats text that was taken back, so that its probability is not known."""
        if handover.retried_bytes == ALL:
            return True
        written = self._sequence.transcript.kept[handover.start : handover.start + handover.retried_bytes]
        return sum(len(kept.token.bytes) for kept in written) < handover.retried_bytes

    def _new_parser(self) -> ToolCallParser | None:
        """Return a parser for the model's calls. None if the server parses calls itself."""
        calls = self._sequence.transcript.format.calls
        return ToolCallParser(calls, self._shape.reply.parameters) if calls and self._shape.is_raw else None

    def _parser_after(self, start: int) -> ToolCallParser | None:
        parser = self._new_parser()
        if parser:
            parser.feed(b"".join(kept.token.bytes for kept in self._sequence.transcript.kept[start:]))
        return parser
