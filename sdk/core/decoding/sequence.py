"""One sequence being generated. Only `apply` adds a token to it or takes one back, and it never waits."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from forkpoint.core.contracts.backend import Cursor
from forkpoint.core.contracts.rule import AnyRule
from forkpoint.core.decoding.context import GenerationContext
from forkpoint.core.decoding.decision import (
    Audit,
    Backtrack,
    BeginCall,
    Commit,
    Decision,
    Edit,
    Emit,
    Finish,
    Insert,
    Redraws,
    Source,
)
from forkpoint.core.decoding.openers import MARKER_RANKS
from forkpoint.core.decoding.plan import Plan
from forkpoint.core.decoding.rule_set import RuleSet
from forkpoint.core.decoding.target import traced_target
from forkpoint.core.decoding.tool_gate import Phase, ToolGate
from forkpoint.core.formats.call_parser import ToolCallParser
from forkpoint.core.results.trace import Trace
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Kept, Origin, Token
from forkpoint.core.text.detokenizer import Detokenizer
from forkpoint.core.text.transcript import Transcript

REDRAW_MARGIN = 8
"""How many tokens before a rule's rewind may be drawn again too, and so are held back from the stream."""

_ORIGINS: dict[Source, Origin] = {"chosen": "chosen", "inserted": "inserted"}


@dataclass(frozen=True, slots=True)
class Pending:
    """Tokens that a rule or a search wants next. Each must still pass the exclusions."""

    tokens: tuple[Token, ...]
    source: Literal["chosen", "inserted"]


class SequenceState:
    """Keeps a cursor, a transcript and the rules' states at the same position."""

    def __init__(
        self,
        context: GenerationContext,
        cursor: Cursor,
        transcript: Transcript,
        plan: Plan,
        rng: Rng,
        gate: ToolGate | None,
        parent_rules: RuleSet | None = None,
    ) -> None:
        self.context = context
        self.cursor = cursor
        self.transcript = transcript
        self.plan = plan
        self.rng = rng
        self.gate = gate
        """None where the reply can only be prose."""
        self._first_gate = gate
        self.rules = RuleSet(plan.rules, rng, transcript, context.ledger, parent_rules)
        self.pending_text = ""
        """What a rule has inserted, until it is tokenized."""
        self.pending: Pending | None = None
        self.fallback_position: int | None = None
        """Where the latest token stands that was drawn without the rules, at a dead end."""
        self.call_parser: ToolCallParser | None = None
        """Set once a call has begun in the model's own markup."""
        self.redraws: Redraws | None = None
        self.warm_until = 0
        """Greedy text would only come again, so a redraw is sampled up to this position."""
        self.is_edited = False
        """Whether the transcript has text that the cursor has not, which then only reads on."""
        self.put_back: Token | None = None
        """The model's text that an edit took back with what it replaced, and that comes next."""
        self.is_halted = False
        """Whether nothing more is drawn, so that a rewind only cuts."""
        self.given_up_by: AnyRule | None = None
        self.finish_reason: FinishReason | None = None
        self.rewinds = 0
        self.trace: Trace | None = context.trace
        self._detokenizer: Detokenizer | None = None

    @property
    def position(self) -> int:
        return len(self.transcript.kept)

    @property
    def is_steered(self) -> bool:
        """Whether the rules have a say in the next token."""
        return self.gate is None or self.gate.is_steered

    @property
    def keeps_call_odds(self) -> bool:
        """Whether the rules reshape in a way that must be kept from the chance of a tool call."""
        return self.gate is not None and self.gate.openers.in_prose and self.plan.native is None

    @property
    def ranks(self) -> int:
        """The window to ask for at a steered step: the widest that the rules, the gate or the record read."""
        for_rules = self.plan.ranks if self.context.capabilities.ranks else 0
        for_markers = MARKER_RANKS if self.keeps_call_odds else 0
        return max(for_rules, for_markers, self.context.recorded_ranks)

    def is_in(self, phase: Phase) -> bool:
        return self.gate is not None and self.gate.phase is phase

    def is_call_markup(self, step: Step) -> bool:
        """Whether the backend's draft at this step is part of a call that is parsed here."""
        return self.cursor.is_raw and step.channel != "tool" and self.is_in(Phase.CALL) and not self.pending

    def gate_at(self, position: int) -> ToolGate | None:
        """The tool gate as it would be after a rewind to `position`."""
        return self.gate.rewound(self.transcript, position) if self.gate else None

    def reach(self) -> int:
        """The earliest position that a rule's rewind might take it back to."""
        position = self.rules.reach(self.position)
        if "text" not in self.plan.means:
            return position
        return self.rules.reach(max(self.transcript.final, position - REDRAW_MARGIN))

    def require_steering(self) -> None:
        """A reply beside tools was to be taken as it comes, but a search now pauses it or gives it rules."""
        if self.gate and self.gate.phase is Phase.PLAIN and self.position == 0:
            self.gate = replace(self.gate, phase=Phase.FIRST_TRY)

    def apply(self, decision: Decision, audit: Audit) -> None:
        """Carry out a decision. Its notes come first, so that `strict` raises before a token is kept."""
        ledger = self.context.ledger
        evidence = self.rules.evidence
        if audit.notes:
            ledger.record(audit.notes)
        if evidence.lost_mass is not None:
            ledger.steered_steps += 1
            ledger.lost_mass += evidence.lost_mass

        if isinstance(decision, Emit):
            self._emit(decision, audit)
        elif isinstance(decision, Commit):
            self._commit(decision)
        elif isinstance(decision, Backtrack):
            self._backtrack(decision)
        elif isinstance(decision, Edit):
            self._edit(decision)
        elif isinstance(decision, BeginCall):
            self._begin_call(decision)
        elif isinstance(decision, Finish):
            self._finish(decision.reason)
        elif isinstance(decision, Insert):
            self.pending_text = decision.text
            return  # the step goes on, and so does its evidence
        evidence.clear()

    def fork(self, plan: Plan, at: int | None) -> SequenceState:
        """An independent sequence with the same tokens, or with the first `at` of them."""
        cursor = self.cursor.fork()
        transcript = self.transcript.fork()
        fork = SequenceState(self.context, cursor, transcript, plan, self.rng.split(), self.gate, self.rules)
        fork._first_gate = self._first_gate
        fork.rewinds = self.rewinds
        if at is None:
            fork.finish_reason = self.finish_reason
            fork.pending_text = self.pending_text
            fork.pending = self.pending
            fork.call_parser = copy.copy(self.call_parser)
            fork.redraws = self.redraws
            fork.warm_until = self.warm_until
        else:
            cursor.rewind(at)
            transcript.restart_at(at)
            if self.gate:
                fork.gate = self.gate.forked(transcript) if at else self._first_gate
            fork.rules.rewound(at, by=None)
            fork.rules.evidence.clear()
        if plan is not self.plan:
            fork.require_steering()
        fork.trace = self.trace.fork(fork.position) if self.trace else None
        return fork

    def publish(self, index: int) -> None:
        """Stream its final text from now on, as sample `index`."""
        if self.trace:
            self.trace.sample = index
        if self._detokenizer is None:
            self._detokenizer = Detokenizer(index, with_tokens=self.context.top_logprobs > 0)
        self._stream()

    def hand_over(self, successor: SequenceState) -> None:
        """Have a fork of this sequence go on with its stream, and stand for its sample."""
        successor._detokenizer = self._detokenizer
        if self.trace and successor.trace:
            successor.trace.sample = self.trace.sample
            self.trace.sample = None
        successor._stream()

    def _emit(self, emit: Emit, audit: Audit) -> None:
        step = emit.step
        evidence = self.rules.evidence
        ranks = self.context.kept_ranks
        top = tuple(zip(step.tokens[:ranks], step.logprobs[:ranks].tolist(), strict=True)) if ranks else ()
        kept = Kept(
            token=emit.token,
            origin=self._origin_of(emit),
            logprob=emit.logprob,
            behavior_logprob=audit.behavior_logprob,
            channel=step.channel,
            labels=evidence.labels.copy() or None,
            top_logprobs=top,
            tool_calls=step.tool_calls,
        )
        if self.gate and self.is_call_markup(step):
            kept = self._as_call(kept)
        if step.draft is None or emit.token != step.draft.token:
            self.context.ledger.produced_tokens += 1  # a draft was booked by its backend
        if self.trace:
            target = traced_target(emit, evidence, self.plan)
            self.trace.add(kept, bytes(self.transcript.text[-3:]), self.position, step, target)
        if emit.source == "fallback":
            self.fallback_position = self.position
        if emit.token is self.put_back:
            self.put_back = None
        elif not (self.is_edited and emit.source == "inserted"):
            self.cursor.advance(kept.token, kept.channel)
        self.transcript.append(kept)

        if self.pending:
            was_overruled = emit.token != self.pending.tokens[0]
            rest = () if was_overruled else self.pending.tokens[1:]
            self.pending = replace(self.pending, tokens=rest) if rest else None

    def _origin_of(self, emit: Emit) -> Origin:
        draft = emit.step.draft
        if not (emit.source == "backend" and draft and draft.is_forced):
            return _ORIGINS.get(emit.source, "sampled")
        # The grammar only repeats the marker with which the model itself chose to call.
        was_free = (
            self.context.reply.choice == "auto" and self.gate and self.gate.repeats_marker(self.transcript)
        )
        return "sampled" if was_free else "forced"

    def _as_call(self, kept: Kept) -> Kept:
        if self.call_parser is None:
            assert self.cursor.format.calls is not None
            self.call_parser = ToolCallParser(self.cursor.format.calls, self.context.reply.parameters)
        parts = self.call_parser.feed(kept.token.bytes)
        return msgspec.structs.replace(kept, channel="tool", tool_calls=tuple(parts))

    def _begin_call(self, call: BeginCall) -> None:
        """The cursor stays where it is, so that an open draft goes on."""
        marker = self.transcript.kept[call.position :]
        self.gate = call.gate
        self.pending = None
        self.transcript.truncate(call.position)
        self.rules.rewound(call.position, by=None)
        for kept in marker:
            self.transcript.append(self._as_call(kept))
        self.cursor.channels[call.position :] = ["tool"] * len(marker)

    def _commit(self, commit: Commit) -> None:
        was_final = self.transcript.final
        self.gate = commit.gate
        self.transcript.commit(commit.final)
        if self.context.has_one_branch:
            self.cursor.forget_between(was_final, self.transcript.final)
        self._stream()

    def _backtrack(self, backtrack: Backtrack) -> None:
        position = backtrack.position
        self.gate = backtrack.gate
        self.pending_text = backtrack.then
        self.pending = None
        self.call_parser = None
        if position == self.position:  # a first try that was cut off before its first token
            return
        self.put_back = None
        self.cursor.rewind(position)
        self._take_back(position, backtrack.by)
        if backtrack.forbid:
            culprit = backtrack.forbid
            self.rules.forbid(position, lambda: [culprit])
        if backtrack.redraws:
            self.redraws = backtrack.redraws
            self.warm_until = backtrack.redraws.position + REDRAW_MARGIN if self.plan.is_greedy else 0
        if backtrack.gives_up:
            self.given_up_by = backtrack.by

    def _edit(self, edit: Edit) -> None:
        """The cursor stays where it is, so that the open reply goes on."""
        rest = edit.rest + (self.put_back.bytes if self.put_back else b"")
        self.put_back = Token(rest) if rest else None
        self.is_edited = True
        self.gate = edit.gate
        self.pending_text = edit.then
        self.pending = None
        self._take_back(edit.position, edit.by)

    def _take_back(self, position: int, by: AnyRule | None) -> None:
        if self.fallback_position is not None and self.fallback_position >= position:
            self.fallback_position = None
        self.transcript.truncate(position)
        self.rewinds += 1
        self.context.ledger.rewinds += 1
        self.rules.rewound(position, by)
        if self.trace:
            self.trace.rewind(position)

    def _finish(self, reason: FinishReason) -> None:
        has_called = any(kept.tool_calls for kept in self.transcript.kept)
        self.finish_reason = "tool_calls" if reason == "stop" and has_called else reason
        self._stream()

    def _stream(self) -> None:
        if self._detokenizer and self.context.emit:
            for chunk in self._detokenizer.read(self.transcript, self.finish_reason is not None):
                self.context.emit(chunk)
