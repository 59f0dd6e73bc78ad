"""One sequence being generated. Nothing here waits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from forkpoint.core.contracts.backend import Cursor, Node
from forkpoint.core.contracts.rule import AnyRule
from forkpoint.core.contracts.run import Rewind
from forkpoint.core.decoding import audit
from forkpoint.core.decoding.context import SharedState
from forkpoint.core.decoding.decision import Decision
from forkpoint.core.decoding.rule_set import RuleSet
from forkpoint.core.fidelity import Note
from forkpoint.core.plan.declarations import Declaration
from forkpoint.core.plan.rules import RulePlan
from forkpoint.core.results.preferences import TakenBack
from forkpoint.core.results.sample import Rejection
from forkpoint.core.results.trace import Trace
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.kept import Kept, KeptWithoutLogprob
from forkpoint.core.sampling.rng import Floats, Rng
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.text.transcript import Transcript

_ALTERNATIVES = 20
_LEAST_SHARE = 0.01  # of the likeliest allowed token's probability
_UNTRACED = ("constrained", "reserved", "chosen", "inserted", "dead_end")
_NOT_GREEDY = Note(
    "ignored_setting", "Greedy text would only come again, so a redraw was made at temperature 1."
)


@dataclass(frozen=True, slots=True)
class Rejections:
    """The texts that rules have taken back from one position."""

    texts: tuple[Node, ...] = ()
    """The rejected texts, each as the cursor's node at its end. Equal texts end at the same node."""
    diverted_at: tuple[int, ...] = ()
    """The positions at which a token was excluded, so that other text would come."""


class SequenceState:
    """Keeps a cursor, a transcript and the rules' states at the same position."""

    def __init__(
        self,
        shared: SharedState,
        cursor: Cursor,
        transcript: Transcript,
        plan: RulePlan,
        rng: Rng,
        parent_rules: RuleSet | None = None,
    ) -> None:
        self.shared = shared
        self.cursor = cursor
        self.transcript = transcript
        self.plan = plan
        self.rng = rng
        self.rules = RuleSet(plan.declarations, rng, transcript, shared.ledger, parent_rules)
        self.trace: Trace | None = shared.trace
        self.position = len(transcript.kept)
        self.rewinds = 0
        self.taken_back: list[TakenBack] = []
        self.reminders: tuple[str, ...] = ()
        """The reason for each try that was rejected whole, and then asked for again with a reminder."""
        self.reminded_at = ALL
        """The position from which the tokens were drawn after a reminder, and so after another prompt."""
        self.finish_reason: FinishReason | None = None
        self.on_final_text: Callable[[], None] | None = None
        """Called whenever more of the text may have become final."""

        self.pending_text = ""
        """Text that is to be inserted, until it is tokenized."""
        self.pending: tuple[Token, ...] = ()
        """Tokens that are to be inserted. Each must still pass the exclusions."""

        # What `rewinds` remembers, so that a rule does not meet the same text for ever.
        self.rejections: dict[int, Rejections] = {}
        self.diversions: dict[Node, dict[Token, float]] = {}
        """For each node, the tokens that are excluded after its text, with their probabilities."""
        self.best_progress = (0, 0)
        """The furthest final position, and with it the furthest position, at which a rule has rewound."""
        self.stalled_rewinds = 0
        self.sample_until = 0
        """Up to this position, a greedy sequence is sampled at temperature 1."""
        self.dead_end_position: int | None = None
        """The position of the latest token that was drawn without the rules, because they left nothing."""

        self.is_halted = False
        """True once nothing more can be drawn, so that a rewind only cuts the text."""
        self.given_up_by: Declaration | None = None
        """The rule whose objection ended the sequence."""
        self.is_attempt = False
        """True if the whole reply may be asked for again, so that giving up is no loss yet."""
        self._unreviewed: int | None = None
        """The position of the first steered token that the rules have not reviewed."""

    def excluded(self, step: Step, candidate: Token | None = None) -> frozenset[Token]:
        """The tokens that must not come next. See `RuleSet.exclude`."""
        excluded = self.rules.exclude(step, candidate)
        if self.diversions:
            return excluded.union(self.diversions.get(self.cursor.node, ()))
        return excluded

    def add(self, decision: Decision) -> None:
        """Keep a token. Its notes come first, so that `strict` raises before an inexact token is kept."""
        step = decision.step
        evidence = self.rules.evidence
        notes = audit.audit_token(decision, evidence, self.plan, self.shared)
        is_steered = decision.source in audit.REQUIRED_HOOKS
        if decision.source == "drawn":
            notes += self.cursor.drawn_notes
        if is_steered and self.position < self.sample_until:
            notes.append(_NOT_GREEDY)
        if notes or evidence.short_windows or evidence.lost_mass is not None:
            self._record(notes)

        kept = self._to_kept(decision)
        if step.draft is None or decision.token != step.draft.token:
            self.shared.ledger.produced_tokens += 1  # the backend has already counted its drafts
        if self.trace:
            self.trace.add(
                kept, self.transcript.text[-3:], self.position, step, self._traced_target(decision)
            )
        if decision.source == "dead_end":
            self.dead_end_position = self.position
        if is_steered and self._unreviewed is None and "review" in self.plan.hooks:
            self._unreviewed = self.position
        self.cursor.advance(kept.token, kept.channel)
        self.transcript.append(kept)
        self.position += 1
        self.pending = self.pending[1:]
        evidence.clear()

    def follow(self, kept: Kept) -> None:
        """Keep a token that another sequence has already added to the cursor."""
        self.transcript.append(kept)
        self.position += 1

    def record_rejection(self, by: Declaration, rewind: Rewind, text: str) -> None:
        """Call this before the text is taken back."""
        rule = by.rule.stands_for
        rejection = Rejection(rule.title(), rewind.reason, rewind.position, text)
        is_preference = rewind.reason and not rewind.then and rule.judges != "format"
        path = self.cursor.tokens[: rewind.until] if is_preference else ()
        self.taken_back.append(TakenBack(rejection, path, rewind.piece_length, rewind.exclude))
        if self.trace:
            self.trace.explain(rejection)

    def mark_reviewed(self) -> None:
        if self._unreviewed == self.position - 1:
            self._unreviewed = None

    def commit(self, position: int) -> None:
        """Make the tokens before `position` final."""
        transcript = self.transcript
        if self._unreviewed is not None and self._unreviewed < position:
            self.shared.ledger.note("unsteered_output")
        was_final = transcript.final
        transcript.commit(position)
        if self.shared.has_one_branch:
            self.cursor.forget_between(was_final, transcript.final)
        if self.on_final_text:
            self.on_final_text()

    def take_back(self, position: int, by: AnyRule | None = None, then: str = "") -> None:
        """Keep the first `position` tokens, and insert the text `then` next."""
        self._record([])
        self.pending = ()
        self.pending_text = then
        if position == self.position:
            return
        self.cursor.rewind(position)
        self._truncate(position, by)
        self.rewinds += 1
        self.shared.ledger.rewinds += 1
        if self.trace:
            self.trace.rewind(position)

    def drop_run_ahead(self, position: int) -> None:
        """Drop the tokens that were drafted while a rule's verdict on those before them was under way."""
        self.cursor.rewind(position)
        self._truncate(position, by=None)

    def take_back_and_forbid(self, position: int, by: AnyRule | None = None, then: str = "") -> None:
        """Take text back as `take_back` does, and forbid the token at `position` from coming there again."""
        token = self.transcript.kept[position].token
        if not token.resumable:  # a later window may list the token, and yet not show which it is
            self.shared.ledger.note("split_character")
        self.take_back(position, by, then)
        self.rules.forbid_taken_back(position, token)

    def relabel(self, position: int, tokens: Sequence[Kept]) -> None:
        """Move the tokens from `position` on to another channel. The backend's open draft goes on."""
        self.pending = ()
        self._truncate(position, by=None)
        for kept in tokens:
            self.transcript.append(kept)
        self.position += len(tokens)
        self.cursor.channels[position:] = [kept.channel for kept in tokens]

    def finish(self, reason: FinishReason) -> None:
        self._record([])
        self.rules.evidence.clear()
        self.finish_reason = reason
        if self.on_final_text:
            self.on_final_text()

    def fork(self, plan: RulePlan, at: int | None) -> SequenceState:
        """An independent sequence with the same tokens, or with the first `at` of them."""
        cursor = self.cursor.fork()
        fork = SequenceState(self.shared, cursor, self.transcript.fork(), plan, self.rng.split(), self.rules)
        fork.rewinds = self.rewinds
        fork.taken_back = [
            each for each in self.taken_back if at is None or self.is_attempt or each.rejection.position < at
        ]
        fork.reminders = self.reminders
        fork.reminded_at = self.reminded_at
        if at is None:
            fork.finish_reason = self.finish_reason
            fork.pending_text = self.pending_text
            fork.pending = self.pending
            fork.rejections = self.rejections.copy()
            fork.diversions = self.diversions.copy()
            fork.sample_until = self.sample_until
        else:
            cursor.rewind(at)
            fork.transcript.final = at  # nobody has read the fork, so even final text can go
            fork._truncate(at, by=None)
        fork.trace = self.trace.fork(fork.position) if self.trace else None
        return fork

    def _truncate(self, position: int, by: AnyRule | None) -> None:
        if self.dead_end_position is not None and self.dead_end_position >= position:
            self.dead_end_position = None
        if self._unreviewed is not None and self._unreviewed >= position:
            self._unreviewed = None
        self.transcript.truncate(position)
        self.position = position
        self.rules.rewound(position, by)
        self.rules.evidence.clear()

    def _record(self, notes: list[Note]) -> None:
        """Record these notes, and what the evidence shows the rules to have lacked at this position."""
        ledger = self.shared.ledger
        evidence = self.rules.evidence
        if notes or evidence.short_windows or evidence.lost_mass:
            ledger.record(audit.audit_windows(evidence, self.plan) + notes)
        if evidence.lost_mass is not None:
            ledger.steered_steps += 1
            ledger.lost_mass += evidence.lost_mass

    def _to_kept(self, decision: Decision) -> Kept:
        step = decision.step
        evidence = self.rules.evidence
        ranks = self.shared.kept_ranks
        top = tuple(zip(step.tokens[:ranks], step.logprobs[:ranks].tolist(), strict=True)) if ranks else ()
        fields = (
            decision.token,
            decision.origin,
            decision.logprob,
            audit.behavior_logprob(decision, evidence),
            step.channel,
            evidence.labels.copy() or None,
            top,
            step.tool_calls,
            audit.plain_sampling(decision, evidence),
            audit.sampling_mask(decision, evidence) if self.shared.ledger.sampling_masks else None,
            self._alternatives(step) if evidence.target is not None and self.taken_back else (),
        )
        if decision.logprob is not None or not step.unlisted_mass:
            return Kept(*fields)
        ledger = self.shared.ledger
        note = audit.short_window_note(step)
        return KeptWithoutLogprob(*fields, on_read=lambda: ledger.record([note]))

    def _alternatives(self, step: Step) -> tuple[Token, ...]:
        """The likely tokens that the rules allow where the latest rejection was. See `preferences`."""
        latest = self.taken_back[-1]
        if not (latest.path and latest.blames_first_token) or latest.rejection.position != self.position:
            return ()
        target = np.asarray(self.rules.evidence.target)[:_ALTERNATIVES]
        likely = [step.tokens[rank] for rank in np.flatnonzero(target > _LEAST_SHARE * target.max()).tolist()]
        rules = [rule.stands_for for rule in self.plan.rules]
        return tuple(token for token in likely if not any(rule.objects_to(token.text) for rule in rules))

    def _traced_target(self, decision: Decision) -> Floats | None:
        """The distribution over the window that the token was drawn from, if that is known."""
        step = decision.step
        plan = self.plan
        target = self.rules.evidence.target
        if decision.source == "drawn":
            return None if target is None else np.asarray(target)
        if decision.source in _UNTRACED or not (step.tokens and step.draft):
            return None
        sampling = step.draft.sampling or (
            plan.sampling if plan.trusts_drafts and not plan.samplers else None
        )
        if sampling is None or sampling.has_penalty:
            return None
        return audit.plain_target(step, sampling)
