"""Fidelity notes and behaviour logprobs. Nothing else in `decoding/` or `search/` names a fidelity code.

An audit starts from what a token is owed, and notes whatever the evidence does not show. Backends, rules
and searches add what only they can know through their `note` methods.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from forkpoint.core.contracts.backend import Capabilities
from forkpoint.core.contracts.rule import AnyRule
from forkpoint.core.decoding.decision import Audit, Backtrack, Commit, Decision, Edit, Emit, Finish
from forkpoint.core.decoding.evidence import Event, Evidence
from forkpoint.core.decoding.plan import Plan, means_for, unsupported_settings
from forkpoint.core.decoding.sequence import SequenceState
from forkpoint.core.decoding.tool_gate import Phase
from forkpoint.core.fidelity import EXPLANATIONS, Note
from forkpoint.core.formats.model_format import unread_marker_message
from forkpoint.core.sampling.distribution import Sampling
from forkpoint.core.sampling.step import ALL, Step

_EXACT = Audit()
_NOTES = {code: Note(code, message) for code, message in EXPLANATIONS.items()}
_EVENT_NOTES = {
    Event.READ_ESTIMATE: _NOTES["estimated_entropy"],
    Event.OVERRULED: _NOTES["overruled"],
    Event.SPLIT_CHARACTER: _NOTES["split_character"],
    Event.SKEWED_CALL: _NOTES["skewed_call"],
    Event.OBJECTED_TO_CALL: Note(
        "unsteered_output", "A rule objects to text in a tool call, which none steers."
    ),
    Event.UNREAD_CALL: Note(
        "unknown_format", "Part of what the model wrote with a tool call could not be read, and was left out."
    ),
    Event.OUT_OF_STEPS: _NOTES["step_limit"],
    Event.REDRAWN: _NOTES["redrawn"],
}
_WARMED = Note("ignored_setting", "Greedy text would only come again, so a redraw was made at temperature 1.")
_REASONED_FIRST = Note(
    "unsteered_reasoning",
    "The server reasoned before it chose whether to call a tool, and that is not steered.",
)
_UNSEEN_REASONING = Note(
    "unsteered_reasoning", "The server sends reasoning apart, where no rule can read it."
)

_BEFORE_A_PICK = frozenset({"exclude"})
_BEFORE_A_PLAIN_DRAW = frozenset({"exclude", "force"})
_BEFORE_A_DRAW = frozenset({"exclude", "force", "reshape"})


def audit(decision: Decision, sequence: SequenceState) -> Audit:
    """How a decision that is about to be applied falls short of the one that full logits would give."""
    evidence = sequence.rules.evidence
    fell_short = evidence.events or evidence.short_windows or evidence.lost_mass
    notes = _audit_evidence(evidence, sequence.plan) if fell_short else []
    if isinstance(decision, Emit):
        notes += _audit_token(decision, sequence)
        return Audit(tuple(notes), _behavior_logprob(decision, sequence))
    if isinstance(decision, Commit) and _was_not_reviewed(decision, sequence):
        notes.append(_NOTES["unsteered_output"])
    if isinstance(decision, Edit):
        notes.append(_NOTES["edited_text"])
    if isinstance(decision, Backtrack) and _cuts_reply(decision, sequence):
        notes.append(_NOTES["cut_short"])
    if isinstance(decision, Finish):
        notes += _audit_markers(sequence)
    return Audit(tuple(notes)) if notes else _EXACT


def _audit_evidence(evidence: Evidence, plan: Plan) -> list[Note]:
    """What the hooks that did run were not given."""
    notes = []
    for event in evidence.events:
        if event in _EVENT_NOTES:
            notes.append(_EVENT_NOTES[event])
    if evidence.lost_mass:
        notes.append(_NOTES["lost_mass"])
    # Where a rule names its ranks, either of these notes has already said that they were not all listed.
    is_explained = bool(evidence.lost_mass) or (
        Event.READ_ESTIMATE in evidence.events and plan.target_ranks != ALL
    )
    for step in evidence.short_windows.values():
        if not (step.tokens and is_explained):
            notes.append(_short_window(step))
    return notes


def _audit_token(emit: Emit, sequence: SequenceState) -> list[Note]:
    """What the token is owed, and did not get."""
    step = emit.step
    if sequence.is_in(Phase.FIRST_TRY) and step.channel != "tool":
        # It is taken back unless it leads to a call. Reasoning has swayed that choice either way.
        return [_REASONED_FIRST] if step.channel == "reasoning" and _is_steered_later(sequence) else []
    notes = _audit_record(emit, sequence) if sequence.context.reads_records else []
    if step.channel == "tool" or (sequence.gate and sequence.is_call_markup(step)):
        return notes  # rules steer prose
    if sequence.is_steered:
        return notes + _audit_steered(emit, sequence)
    if (
        emit.source != "inserted"
        and emit.token.bytes.strip()
        and not sequence.plan.only_samples(sequence.context.unsteered)
    ):
        notes.append(_NOTES["unsteered_output"])
    return notes


def _audit_steered(emit: Emit, sequence: SequenceState) -> list[Note]:
    step = emit.step
    plan = sequence.plan
    notes: list[Note] = []
    if emit.source == "drawn":
        notes += sequence.cursor.drawn_notes
    if sequence.position < sequence.warm_until:
        notes.append(_WARMED)
    if emit.source == "fallback":
        notes.append(_NOTES["dead_end"])
    elif not _hooks_owed(emit, plan) <= sequence.rules.evidence.hooks_run:
        notes.append(_NOTES["unsteered_output"])
    if step.channel == "reasoning" and _reads_text(plan.rules):
        notes.append(_UNSEEN_REASONING if step.tokens else _NOTES["unsteered_reasoning"])
    if plan.reads_logprobs and _lacks_logprob(emit):
        notes.append(_short_window(step))
    return notes


def _hooks_owed(emit: Emit, plan: Plan) -> frozenset[str]:
    if emit.source in ("chosen", "inserted"):
        return plan.hooks & _BEFORE_A_PICK
    if emit.source == "marker" or (emit.source == "backend" and (plan.binding or not emit.step.tokens)):
        return plan.hooks & _BEFORE_A_PLAIN_DRAW  # for a draft without a window, the evidence has the note
    return plan.hooks & _BEFORE_A_DRAW


def _audit_record(emit: Emit, sequence: SequenceState) -> list[Note]:
    """What the search and the caller will read of the token."""
    context = sequence.context
    step = emit.step
    is_in_call = step.channel == "tool" or sequence.is_in(Phase.CALL)
    is_drawn_text = emit.source != "inserted" and not is_in_call
    # A search that watches alternatives scores every token. Any other looks for drawn text to fork at.
    search_reads_logprob = context.search_ranks > 0 or (context.search_reads_logprobs and is_drawn_text)
    if step.lacks(context.search_ranks) or (search_reads_logprob and _lacks_logprob(emit)):
        return [_short_window(step)]
    if context.top_logprobs and is_drawn_text and not step.tokens and step.withheld == "no_logprobs":
        return [_NOTES["no_logprobs"]]
    return []


def _audit_markers(sequence: SequenceState) -> list[Note]:
    """Control tokens in a finished reply that its format does not account for."""
    text = sequence.transcript.text
    unread = [token for token in sequence.cursor.format.unread_tokens if token.encode() in text]
    notes = [Note("unknown_format", unread_marker_message(token)) for token in unread[:1]]
    recipient = sequence.cursor.format.thinking.recipient.encode()
    if recipient and any(recipient in header for header in sequence.transcript.headers):
        notes.append(
            Note("unknown_format", "The model wrote to a tool that was not offered. That is in the text.")
        )
    return notes


def _cuts_reply(backtrack: Backtrack, sequence: SequenceState) -> bool:
    """Under whole_reply, a rule that gives up ends only one attempt."""
    if not backtrack.gives_up or backtrack.by is None:
        return False
    return means_for(backtrack.by, sequence.context.capabilities) != "whole_reply"


def _lacks_logprob(emit: Emit) -> bool:
    """Whether full logits would have given one."""
    return emit.logprob is None and emit.step.unlisted_mass > 0


def _was_not_reviewed(commit: Commit, sequence: SequenceState) -> bool:
    """Whether steered text is about to become final that the rules' `review` has not seen."""
    if "review" not in sequence.plan.hooks or "review" in sequence.rules.evidence.hooks_run:
        return False
    return sequence.is_steered and commit.final > sequence.transcript.final


def _behavior_logprob(emit: Emit, sequence: SequenceState) -> float | None:
    """ln of the token's probability given those before it. None unless every draw on the way is known."""
    evidence = sequence.rules.evidence
    if evidence.used_rng:
        return None
    if emit.source == "backend" and Event.READ_PARTIAL_WINDOW in evidence.events:
        return None  # another draft might have been excluded, which leaves more for this one
    if sequence.gate and sequence.gate.hides_odds(sequence.transcript):
        return None
    return emit.draw_logprob


def _short_window(step: Step) -> Note:
    return _NOTES["partial_window" if step.tokens else step.withheld]


def _reads_text(rules: Iterable[AnyRule]) -> bool:
    return any(rule.reads_text and (rule.uses("review") or rule.uses("ending")) for rule in rules)


def _is_steered_later(sequence: SequenceState) -> bool:
    """A first try beside a schema is no more unsteered than the typed reply that may follow it."""
    return sequence.gate is not None and sequence.gate.form_if_no_call == "prose"


# Beside the steps.


def audit_plan(plan: Plan, capabilities: Capabilities) -> list[Note]:
    """What the backend cannot give the rules, as far as that is known before any request."""
    notes = [_NOTES["no_attention"]] if plan.needs.attention and not capabilities.attention else []
    if "whole_reply" in plan.means:
        notes.append(_NOTES["whole_reply"])
    # An edit or a cut is noted when it happens. A redraw changes which replies come at all.
    if "text" in plan.means and any(rule.needs.fallback == "whole_reply" for rule in plan.rules):
        notes.append(_NOTES["redrawn"])
    return notes + _ignored(plan.ignored_settings)


def audit_unsteered(sampling: Sampling, capabilities: Capabilities) -> list[Note]:
    """The settings for tool calls and typed output that the backend cannot apply."""
    return _ignored(unsupported_settings(sampling, capabilities))


def audit_set_aside(rules: Sequence[AnyRule], search_title: str | None) -> list[Note]:
    """The rules and the search that do not run, since the reply cannot be prose."""
    notes = []
    if search_title:
        notes.append(Note("fallback", f"{search_title} works on prose, so plain samples were drawn instead."))
    plan = Plan.ideal(rules)
    if plan.native is None or not plan.only_samples(plan.native):
        names = " + ".join(rule.title() for rule in rules if rule.steers_answer)
        message = f"Rules steer prose, so {names} was not applied to a required call or typed output."
        notes.append(Note("unsteered_output", message))
    return notes


def audit_unsteered_thinking(rules: Sequence[AnyRule]) -> list[Note]:
    """The rules for thinking, where the backend gives them no say before a call or a schema binds it."""
    names = " + ".join(rule.title() for rule in rules if not rule.steers_answer)
    message = (
        f"No thinking can be steered before this required call or typed output, so {names} was not applied."
    )
    return [Note("unsteered_output", message)] if names else []


def audit_peek(step: Step, ranks: int) -> list[Note]:
    """A window that is handed to a search, which asked for `ranks` ranks."""
    return [_short_window(step)] if step.lacks(ranks) else []


def audit_estimates(peeked: Iterable[Step]) -> list[Note]:
    """The entropies that a search has since read from such windows."""
    return [_NOTES["estimated_entropy"]] if any(step.estimated for step in peeked) else []


def audit_interrupted(search_title: str) -> list[Note]:
    message = f"The deadline passed while {search_title} was waiting, so the samples are not its choice."
    return [Note("fallback", message)]


def audit_narrowed(search_title: str, limit: str) -> list[Note]:
    """A search that has seen some of its branches cut off, and has not returned those."""
    message = f"The {limit} cut off some branches, so {search_title} had fewer to choose from."
    return [Note("fallback", message)]


def _ignored(settings: Iterable[str]) -> list[Note]:
    return [
        Note("ignored_setting", f"The backend cannot apply {name}, so it was left out.") for name in settings
    ]
