"""Rules at work in tool calls and typed output.

The backend first writes such a part under its own grammar, and the rules only look on. That costs nothing.
After an objection, the part goes on as prose does, in a sequence of its own whose text is the part as it is
written. The rules then reach its strings through `StringRule`, and the client verifies the grammar.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from forkpoint.core.contracts.backend import Form, Needs
from forkpoint.core.contracts.rule import STEP_HOOKS, AnyRule
from forkpoint.core.contracts.run import Rewind
from forkpoint.core.contracts.where import reaches_into
from forkpoint.core.decoding.decision import Decision
from forkpoint.core.decoding.draw import Drawer
from forkpoint.core.decoding.loop import TokenLoop
from forkpoint.core.decoding.rewinds import carry_out
from forkpoint.core.decoding.rule_set import Objection
from forkpoint.core.decoding.sequence import SequenceState
from forkpoint.core.formats.call_parser import ToolCallParser
from forkpoint.core.formats.calls import CallFormat
from forkpoint.core.formats.model_format import ModelFormat
from forkpoint.core.grammars.calls import JSON_CALL, call_grammars
from forkpoint.core.grammars.matcher import constraint_grammars
from forkpoint.core.json_schema import with_closed_objects
from forkpoint.core.plan.declarations import Declaration
from forkpoint.core.plan.rules import UnsupportedStrategyError, plan_rules
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.text.transcript import Transcript
from forkpoint.core.threads import in_thread
from forkpoint.core.turn.in_strings import SteeringStringRule, StringRule
from forkpoint.core.turn.part_rules import CallRule, KeepToGrammars, PlainSampling
from forkpoint.core.turn.parts import Handover, ReplyShape, end_reason
from forkpoint.core.turn.reminders import Retry

_RANKS = 64  # so that a top-k seldom needs a second request once the grammar has masked some tokens
_CANNOT_STEER = "This backend cannot steer the tokens of a call or of typed output, as a rule's `where` asks."
_BLANK = Kept(Token(b""), "inserted", None, None)
"""Stands for a token that is no part of the call or the typed output, so that positions stay the same."""


class SteeredPart:
    def __init__(self, outer: SequenceState, shape: ReplyShape, start: int, form: Form) -> None:
        self.start = start
        self.is_call = form != "typed"
        self.objection: Objection | None = None
        """The objection that the backend's own draft has met, until it is acted on."""
        self._outer = outer
        self._shape = shape
        self._form = form
        self._declarations = _declarations(outer, shape)
        self._format = outer.transcript.format.calls if shape.is_raw else JSON_CALL
        self._grammar = KeepToGrammars()
        self._inner: SequenceState | None = None
        self._latest_call = -1
        self._is_interleaved = False
        self._copied: Sequence[Kept] = ()
        """The inner sequence's tokens as they were when it took over."""

    @classmethod
    def of(cls, outer: SequenceState, shape: ReplyShape, handover: Handover) -> SteeredPart | None:
        """Return the part for this handover. None if no rule applies to calls or typed output."""
        if not any(each.fields or each.native_constraint for each in _declarations(outer, shape)):
            return None
        parsed = (position for position, kept in enumerate(outer.transcript.kept) if kept.channel == "tool")
        return cls(outer, shape, min(handover.start, next(parsed, ALL)), handover.form)

    @property
    def needs_steering(self) -> bool:
        """Whether a rule decides the part's tokens, so that the backend cannot write it alone."""
        root = "calls" if self.is_call else "answer"
        return any(each.hooks & STEP_HOOKS and reaches_into(each.fields, root) for each in self._declarations)

    # While the backend writes.

    async def accepts_newest(self) -> bool:
        """Show the rules the tokens that the backend has added. False if one of the rules objects."""
        outer = self._outer
        newest = outer.transcript.kept[-1]
        if self._inner is None and (
            newest.channel == "reasoning" or not (newest.token.bytes or newest.tool_calls)
        ):
            return True
        inner = self._inner or self._begin(newest)
        while inner.position < outer.position and self.objection is None:
            kept = self._as_written(inner.position)
            inner.follow(kept)
            self.objection = inner.rules.review(kept) or await inner.rules.settle()
        return self.objection is None

    def note_parsed_by_backend(self) -> None:
        """The backend has asked for the call as one JSON object, and not in the model's own markup."""
        self._format = JSON_CALL

    def reach(self) -> int:
        """A call is held until it is whole, and so is whatever could only be asked for again whole."""
        if self._inner is None:
            return self.start if self.is_call or self._shape.is_raw else self._outer.position
        if self.is_call or not (self._shape.is_raw and self._shape.resumes):
            return self.start
        return self._inner.rules.reach(self._inner.position)

    async def accepts_end(self) -> bool:
        if self._inner and self.objection is None:
            self._read_irregular_calls(self._inner)
            self.objection = self.objection or self._inner.rules.ending() or await self._inner.rules.settle()
        return self.objection is None

    def as_retry(self) -> Retry:
        """The objection, as one to the whole part."""
        assert self.objection is not None
        assert self._inner is not None
        by, action = self.objection
        reason = action.reason if isinstance(action, Rewind) else ""
        text = self._inner.transcript.text.decode(errors="ignore")
        return Retry(by, reason, by.needs.tries, self.start, text, "call" if self.is_call else "typed")

    def drop_if_objected_to(self) -> None:
        """The part was cut off. What a rule objects to, or has not judged yet, must not be delivered."""
        inner = self._inner
        outer = self._outer
        if inner is None:
            return
        if inner.given_up_by is None:
            self._read_irregular_calls(inner)
            self.objection = self.objection or inner.rules.ending() or inner.rules.unsettled()
            if self.objection is None:
                return
            outer.shared.ledger.note("cut_short")
        if self.is_call or inner.given_up_by is None:
            outer.take_back(max(self.start, outer.transcript.final))

    # After an objection, or from the start for a rule that decides tokens.

    async def takes_over(self) -> bool:
        """Get ready to go on from any token of the part. False if the backend cannot."""
        outer = self._outer
        capabilities = outer.shared.capabilities
        if self._shape.is_raw or not self.is_call:
            capabilities = await outer.shared.verify(Needs(ranks=1, prefill=True))
        self._grammar.ranks = min(_RANKS, capabilities.ranks) or 1
        inner = self._inner or self._begin(None, steers=True)
        plan = None
        if (self._shape.is_raw or not self.is_call) and capabilities.resumes:
            with suppress(UnsupportedStrategyError):
                plan = plan_rules(inner.plan.rules, capabilities)
        if plan is None or not await in_thread(self._follows_grammar, inner):
            if self.objection is None:
                outer.shared.ledger.note("unsteered_output", _CANNOT_STEER)
                self._inner = None
            return False

        inner.plan = plan
        inner.shared = replace(outer.shared, capabilities=capabilities)
        outer.shared.ledger.record(plan.notes)
        has_cut = not plan.is_greedy and bool(plan.sampling.changed() - {"temperature"})
        self._grammar.masks_every_step = has_cut or not plan.trusts_drafts
        return True

    async def write(self) -> FinishReason:
        """Write the rest of the part under the rules.

        However that ends, the outer sequence gets the tokens.
        """
        inner = self._inner
        assert inner is not None
        loop = TokenLoop(inner, Drawer(inner))
        self._copied = inner.transcript.kept.copy()
        inner.transcript.final = max(self.start, self._outer.transcript.final)
        objection = self.objection
        self.objection = None
        try:
            if objection and isinstance(objection.action, Rewind):
                carry_out(objection.action, objection.by, inner)
            ask = loop.ask_for_drafts(ALL)
            while True:
                if reason := end_reason(inner):
                    if await loop.settled(loop.review_ending()) == "kept":
                        return reason
                    continue
                outcome = await loop.before_draw(ask)
                decision = await loop.draw(outcome, ask) if isinstance(outcome, Step) else outcome
                if isinstance(decision, Decision):
                    # A draft that fits is taken unmasked, so its probability under the grammar is not known.
                    inner.add(decision.with_unknown_odds())
                    await loop.settled(loop.review())
        finally:
            self._copy_back(inner)

    def _follows_grammar(self, inner: SequenceState) -> bool:
        """Move our grammar to the rewind. False if the backend's grammar allowed text that ours does not."""
        reply = self._shape.reply
        action = self.objection.action if self.objection else None
        position = action.position if isinstance(action, Rewind) else inner.position
        text = inner.transcript.text[: inner.transcript.offsets[position]]
        self._grammar.matchers = []
        for constraint in self._constraints():
            self._grammar.follow(constraint_grammars(constraint), text)
        grammars: Iterable[str]
        if self.is_call:
            assert self._format is not None
            grammars = call_grammars(self._format, reply)
        else:
            grammars = constraint_grammars(reply.regex or reply.schema or {})
            if reply.schema and self._outer.shared.capabilities.enforces in ("schema", "regex"):
                grammars = [*constraint_grammars(with_closed_objects(reply.schema)), *grammars]
        is_streamed = self._outer.transcript.final > self.start
        return self._grammar.follow(grammars, text) or self._form == "any" or is_streamed

    def _copy_back(self, inner: SequenceState) -> None:
        outer = self._outer
        pairs = enumerate(zip(self._copied, inner.transcript.kept, strict=False))
        shared = min(len(self._copied), inner.position)
        shared = next((position for position, (old, new) in pairs if old is not new), shared)
        outer.relabel(shared, inner.transcript.kept[shared:])
        outer.rewinds += inner.rewinds
        if self.is_call and self._format:
            outer.relabel(
                self.start, as_calls(outer.transcript.kept[self.start :], self._format, self._shape)
            )

    # The inner sequence.

    def _begin(self, first: Kept | None, steers: bool = False) -> SequenceState:
        """Start the inner sequence. Only the first token shows whether typed output is really a call."""
        outer = self._outer
        if first and not self._shape.is_raw:
            self.is_call = first.channel == "tool"
            self.start = max(self.start, outer.transcript.final)
        stops = () if self.is_call else [stop.decode() for stop in outer.transcript.stops]
        transcript = Transcript(stops, outer.transcript.prompt_ids, ModelFormat(), "answer")
        for _ in range(self.start):
            transcript.append(_BLANK)
        transcript.final = self.start
        plan = plan_rules(self._rules(steers))
        inner = self._inner = SequenceState(outer.shared, outer.cursor, transcript, plan, outer.rng)
        inner.trace = outer.trace
        inner.taken_back = outer.taken_back
        self._grammar.matchers = []
        for constraint in self._constraints():
            self._grammar.follow(constraint_grammars(constraint)[-1:], b"")
        while steers and inner.position < outer.position:  # the marker with which the model chose to call
            inner.follow(self._as_written(inner.position))
        return inner

    def _rules(self, steers: bool) -> list[AnyRule]:
        shape = self._shape
        reply = shape.reply
        format = self._format if self.is_call else None
        schemas = reply.parameters if self.is_call else {"answer": reply.schema or {}}
        rules: list[AnyRule] = [self._grammar]
        for each in self._declarations:
            if each.native and each.rule.where is None:
                rules.append(each.rule)
            elif not reaches_into(each.fields, "calls" if self.is_call else "answer"):
                continue
            elif each.rule.judges == "calls" and format:
                transcript = self._outer.transcript
                parsed = None if shape.is_raw else transcript.calls
                rules.append(CallRule(each, format, schemas, transcript.answer_with(b"")[0], parsed))
            elif each.rule.judges == "replies" or (reply.regex and not self.is_call):
                rules.append(each.rule)
            elif each.hooks.isdisjoint(STEP_HOOKS):
                rules.append(StringRule(each, format, schemas, shape.quotes))
            elif steers:
                rules.append(SteeringStringRule(each, format, schemas, shape.quotes))
        if not any(rule.uses("reshape") for rule in rules):
            rules.append(PlainSampling(self._outer.shared.unsteered))
        return rules

    def _constraints(self) -> list[str | Mapping[str, Any]]:
        """What the caller's rules ask of typed output, beside its own schema."""
        given = [each.native_constraint for each in self._declarations]
        return [] if self.is_call else [constraint for constraint in given if constraint is not None]

    def _as_written(self, position: int) -> Kept:
        """The outer sequence's token as text. Calls that a server has parsed are spelled as JSON."""
        transcript = self._outer.transcript
        kept = transcript.kept[position]
        if self.is_call and not self._shape.is_raw:
            text = ""
            for part in kept.tool_calls:
                self._is_interleaved |= part.index < self._latest_call
                self._latest_call = max(self._latest_call, part.index)
                text += "" if self._is_interleaved else _as_json(part.name, part.arguments)
            return msgspec.structs.replace(_BLANK, token=Token(text.encode(errors="replace")))
        is_inline_thinking = not self.is_call and transcript.offsets[position + 1] <= transcript.answer_start
        if kept.channel == "reasoning" or (is_inline_thinking and kept.token.bytes):
            return _BLANK
        return msgspec.structs.replace(kept, channel="answer", tool_calls=())

    def _read_irregular_calls(self, inner: SequenceState) -> None:
        """A server may stream several calls at once, or malformed ones. Those are read again at the end."""
        calls = self._outer.transcript.calls() if self.is_call and not self._shape.is_raw else ()
        arguments = [_as_object(call.arguments) for call in calls]
        if not self._is_interleaved and arguments == [call.arguments for call in calls]:
            return
        self._is_interleaved = False
        text = "".join(map(_as_json, (call.name for call in calls), arguments))
        inner.relabel(
            self.start, [msgspec.structs.replace(_BLANK, token=Token(text.encode(errors="replace")))]
        )
        self.objection = self.objection or inner.rules.review(inner.transcript.kept[-1])


def _declarations(sequence: SequenceState, shape: ReplyShape) -> list[Declaration]:
    """The call's rules, and any that a search has added to this branch."""
    known = [each.rule for each in shape.declarations]
    added = [each for each in sequence.plan.declarations if not any(each.rule is rule for rule in known)]
    return [*shape.declarations, *(each for each in added if each.fields)]


def as_calls(tokens: Sequence[Kept], format: CallFormat, shape: ReplyShape) -> list[Kept]:
    parser = ToolCallParser(format, shape.reply.parameters)
    return [
        msgspec.structs.replace(kept, channel="tool", tool_calls=tuple(parser.feed(kept.token.bytes)))
        for kept in tokens
    ]


def _as_json(name: str, arguments: str) -> str:
    """A part that has a name begins a call."""
    head = JSON_CALL.before + re.sub(r"[^\w.:-]", "_", name) + JSON_CALL.between
    return head + arguments if name else arguments


def _as_object(arguments: str) -> str:
    """The arguments as the text of a JSON object. Any other value stands in one under an empty key."""
    try:
        value = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return json.dumps({"": arguments})
    if isinstance(value, str):  # some models encode their arguments twice
        return _as_object(value)
    return arguments if isinstance(value, dict) else json.dumps({"": value})
