"""What must be settled before a reply, or the prose before a tool call, may end."""

from __future__ import annotations

from forkpoint.core.contracts.run import Rewind
from forkpoint.core.decoding.decision import Backtrack, Commit, Edit, Finish
from forkpoint.core.decoding.evidence import Event
from forkpoint.core.decoding.rewinds import carry_out
from forkpoint.core.decoding.sequence import SequenceState
from forkpoint.core.decoding.tool_gate import ToolGate
from forkpoint.core.errors import CapabilityError
from forkpoint.core.formats.call_parser import ToolCallParser
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.calls import argument_texts, join_calls


def try_finish(
    reason: FinishReason, gate: ToolGate | None, sequence: SequenceState
) -> Backtrack | Edit | Finish:
    """Finish the sequence, unless a rule's `ending` hook rewinds it or the rules have had no say yet.

    `gate` is the sequence's own, or the one that its newest token has led to.
    """
    if gate and gate.must_try_again(sequence.transcript):
        return Backtrack(gate.opening, gate.second_try().gate)
    if gate is None or gate.ends_as_prose(sequence.transcript):
        objection = _objection_to_ending(sequence)
        if objection:
            return objection
    if gate and reason == "stop" and sequence.call_parser:
        if gate.form != "call" and not sequence.call_parser.names:
            return Backtrack(gate.call_start, gate.with_grammar())
        _check_calls(sequence.call_parser, gate, sequence)
    if gate and _objects_to_calls(sequence):
        sequence.rules.evidence.events.add(Event.OBJECTED_TO_CALL)
    return Finish(reason)


def end_prose(gate: ToolGate, sequence: SequenceState) -> Backtrack | Edit | Commit:
    """Go on to a tool call or typed output, unless a rule's `ending` hook rewinds the prose before it."""
    objection = _objection_to_ending(sequence)
    if objection:
        return objection
    return Commit(sequence.transcript.final, gate.after_prose(sequence.position))


def _objection_to_ending(sequence: SequenceState) -> Backtrack | Edit | None:
    verdict = sequence.rules.ending()
    if verdict is None or not isinstance(verdict.action, Rewind):
        return None
    return carry_out(verdict.action, verdict.rule, sequence)


def _check_calls(parser: ToolCallParser, gate: ToolGate, sequence: SequenceState) -> None:
    """For calls that were parsed here. Some servers take a grammar, and then ignore it."""
    allowed = sequence.context.reply.parameters
    if gate.form == "call" and not any(name in allowed for name in parser.names):
        raise CapabilityError(
            "The server ignored the grammar of the tool call, and made none of the kind that was required. "
            "Set dialect={'route': 'chat'}, so that its own chat route makes the call."
        )
    if parser.unread:
        sequence.rules.evidence.events.add(Event.UNREAD_CALL)


def _objects_to_calls(sequence: SequenceState) -> bool:
    """Whether a rule would have changed the text of a tool call's arguments, had that been prose."""
    calls = join_calls(part for kept in sequence.transcript.kept for part in kept.tool_calls)
    texts = [text for call in calls for text in argument_texts(call)]
    return any(rule.objects_to(text) for rule in sequence.plan.rules for text in texts)
