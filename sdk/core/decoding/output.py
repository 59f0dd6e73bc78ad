"""What follows once a token is chosen: review, rewinds, the ending and the stream. It never waits."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from forkpoint.core.contracts.backend import Cursor
from forkpoint.core.contracts.rule import AnyRule
from forkpoint.core.contracts.run import Rewind
from forkpoint.core.decoding.chooser import Chooser
from forkpoint.core.decoding.context import Call
from forkpoint.core.decoding.ensemble import Ensemble
from forkpoint.core.decoding.plan import Plan
from forkpoint.core.decoding.turn import Turn
from forkpoint.core.errors import ConfigError
from forkpoint.core.results.trace import Trace
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Kept
from forkpoint.core.text.detokenizer import Detokenizer
from forkpoint.core.text.transcript import Transcript


class Output:
    """One line of generation. It keeps its cursor, its transcript and its rules at the same position."""

    def __init__(
        self,
        call: Call,
        cursor: Cursor,
        transcript: Transcript,
        rules: Sequence[AnyRule],
        rng: Rng,
        turn: Turn | None,
        inherited: Ensemble | None = None,
    ) -> None:
        self.call, self.cursor, self.transcript, self.rules, self.rng = call, cursor, transcript, rules, rng
        self.turn = turn
        """None where the reply can only be prose."""
        self.plan = Plan.fit(rules, call.capabilities, call.ledger)
        self.ensemble = Ensemble(rules, rng, transcript, call.ledger, inherited)
        self.chooser = Chooser(self.ensemble, self.plan, call.ledger, rng, call.watched_ranks)
        self.trace: Trace | None = call.trace
        self.finish_reason: FinishReason | None = None
        self.rewinds = 0
        self.next_text = ""
        """What the last rewind brought along, until it is inserted."""
        self._reader: Detokenizer | None = None

    @property
    def is_steered(self) -> bool:
        return self.turn is None or self.turn.is_steered

    def fork(self, rules: Sequence[AnyRule], at: int | None) -> Output:
        cursor, transcript, turn = self.cursor.fork(), self.transcript.fork(), copy.copy(self.turn)
        fork = Output(self.call, cursor, transcript, rules, self.rng.split(), turn, self.ensemble)
        fork.rewinds = self.rewinds
        if at is None:
            fork.finish_reason, fork.next_text = self.finish_reason, self.next_text
        else:
            cursor.rewind(at)
            transcript.restart_at(at)
            fork.ensemble.rewound(at, by=None)
            if turn:
                turn.return_to_prose()
        fork.trace = self.trace and self.trace.fork(cursor.position)
        return fork

    def publish(self, index: int) -> None:
        """Stream its final text from now on, as sample `index`."""
        if self.trace:
            self.trace.sample = index
        self._reader = self._reader or Detokenizer(index, with_tokens=bool(self.call.top_logprobs))
        self._stream()

    def keep(self, kept: Kept, step: Step) -> None:
        """Add a token, and let the rules review it."""
        if step.draft is None or kept.token != step.draft.token:
            self.call.ledger.produced_tokens += 1  # a draft was booked by its backend
        if self.trace:
            before, target = bytes(self.transcript.text[-3:]), self.chooser.shown_target(kept, step)
            self.trace.add(kept, before, self.cursor.position, step, target)
        self.cursor.advance(kept.token, kept.channel)
        self.transcript.append(kept)
        if self.turn and self._changes_form(self.turn):
            return

        rule, verdict = (self.is_steered and self.ensemble.review(kept)) or (None, None)
        if isinstance(verdict, Rewind):
            self._rewind(verdict, by=rule)
        elif verdict or kept.token.is_end or self.transcript.stopped_at is not None:
            self.end("stop")
        elif self.cursor.position >= self.call.max_tokens:
            self.end("length")
        else:
            self._settle()

    def back_out(self) -> None:
        """Take back the token that led to a dead end, and forbid it there."""
        position, culprit = self.cursor.position - 1, self.cursor.tokens[-1]
        self.ensemble.forbid(position, lambda: [culprit])
        self._rewind(Rewind(position), by=None)

    def end(self, reason: FinishReason) -> None:
        """Unless a rule objects."""
        if not (self.is_steered and self._objects_to_ending()):
            self._finish(reason)

    def halt(self, reason: FinishReason) -> None:
        """Nothing more can be drawn, so what a rule objects to is only cut off."""
        while self.finish_reason is None:
            self.end(reason)

    def _settle(self) -> None:
        reach = self.ensemble.reach() if self.is_steered else self.cursor.position
        self.transcript.commit(self.turn.reach(self.transcript, reach) if self.turn else reach)
        if self.turn:
            self.turn.after_review(self.transcript)
        self._stream()

    def _changes_form(self, turn: Turn) -> bool:
        """True if the token was taken back, since it began a call or showed that none is coming."""
        was_steered = turn.is_steered
        start = turn.after_token(self.transcript, is_draft=was_steered and not self.plan.binding)
        if start is not None:
            self._rewind(Rewind(start), by=None)
        if was_steered and turn.calling and self._objects_to_ending():
            turn.return_to_prose()
            return True
        return start is not None

    def _objects_to_ending(self) -> bool:
        """True if a rule has rewound, now that it knows that no more prose follows."""
        rule, rewind = self.ensemble.ending() or (None, None)
        if rewind:
            self._rewind(rewind, by=rule)
        return rewind is not None

    def _rewind(self, rewind: Rewind, by: AnyRule | None) -> None:
        position = rewind.position
        if by is not None and not self.transcript.final <= position < self.cursor.position:
            raise ConfigError(
                f"{by.title()} rewound to position {position}, but only {self.transcript.final} to "
                f"{self.cursor.position - 1} are open. Its `reach` must say how far back it may go."
            )
        self.cursor.rewind(position)
        self.transcript.truncate(position)
        self.rewinds += 1
        self.call.ledger.rewinds += 1
        self.ensemble.rewound(position, by)
        self.next_text = rewind.then
        if self.trace:
            self.trace.rewind(position)

    def _finish(self, reason: FinishReason) -> None:
        called = reason == "stop" and any(kept.tool_calls for kept in self.transcript.kept)
        self.finish_reason = "tool_calls" if called else reason
        self._stream()

    def _stream(self) -> None:
        if self._reader and self.call.emit:
            for chunk in self._reader.read(self.transcript, self.finish_reason is not None):
                self.call.emit(chunk)
