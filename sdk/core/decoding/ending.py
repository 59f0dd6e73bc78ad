"""What must be settled before a reply, or the prose before a tool call, may end."""

from __future__ import annotations

from forkpoint.core.contracts.rule import AnyRule
from forkpoint.core.contracts.run import Rewind
from forkpoint.core.decoding.decision import Backtrack, Commit, Finish
from forkpoint.core.decoding.evidence import Event
from forkpoint.core.decoding.sequence import SequenceState
from forkpoint.core.decoding.tool_gate import ToolGate
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.calls import argument_texts, join_calls


def try_finish(reason: FinishReason, gate: ToolGate | None, sequence: SequenceState) -> Backtrack | Finish:
    """Finish the sequence, unless a rule's `ending` hook rewinds it or the rules have had no say yet.

    `gate` is the sequence's own, or the one that its newest token has led to.
    """
    if gate and gate.must_try_again(sequence.transcript):
        return Backtrack(gate.opening, gate.second_try().gate)
    if gate is None or gate.is_steered:
        objection = _objection_to_ending(sequence)
        if objection:
            return objection
    if gate and _objects_to_calls(sequence):
        sequence.rules.evidence.events.add(Event.OBJECTED_TO_CALL)
    return Finish(reason)


def end_prose(gate: ToolGate, sequence: SequenceState) -> Backtrack | Commit:
    """Go on to a tool call, unless a rule's `ending` hook rewinds the prose before it."""
    objection = _objection_to_ending(sequence)
    if objection:
        return objection
    return Commit(sequence.transcript.final, gate.begin_call(sequence.position))


def backtrack_for(rewind: Rewind, rule: AnyRule, sequence: SequenceState) -> Backtrack:
    """The decision that carries out a rule's rewind."""
    return Backtrack(rewind.position, sequence.gate_at(rewind.position), by=rule, then=rewind.then)


def _objection_to_ending(sequence: SequenceState) -> Backtrack | None:
    verdict = sequence.rules.ending()
    if verdict is None or not isinstance(verdict.action, Rewind):
        return None
    return backtrack_for(verdict.action, verdict.rule, sequence)


def _objects_to_calls(sequence: SequenceState) -> bool:
    """Whether a rule would have changed the text of a tool call's arguments, had that been prose."""
    calls = join_calls(part for kept in sequence.transcript.kept for part in kept.tool_calls)
    texts = [text for call in calls for text in argument_texts(call)]
    return any(rule.objects_to(text) for rule in sequence.plan.rules for text in texts)
