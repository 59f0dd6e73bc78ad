"""Asking for a call or a turn again, with a reminder of what a rule objected to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from forkpoint.core.contracts.backend import Form
from forkpoint.core.contracts.ledger import Halt
from forkpoint.core.contracts.run import Rewind
from forkpoint.core.decoding.sequence import SequenceState
from forkpoint.core.plan.declarations import Declaration
from forkpoint.core.request.prompt import PARTS, Prompt
from forkpoint.core.sampling.calls import arguments_value
from forkpoint.core.turn.parts import ReplyShape


class Retry(NamedTuple):
    """An objection to a whole part of a reply."""

    by: Declaration
    reason: str
    tries: int
    start: int
    """The position at which the part begins."""
    text: str
    form: Form
    redoes_turn: bool = False
    """Whether the prose before the part is asked for again too."""


def repeated_call(sequence: SequenceState, shape: ReplyShape) -> Retry | None:
    """The objection to the reply's first call, if a rule has refused that call beforehand."""
    kept = sequence.transcript.kept
    calls = sequence.transcript.calls() if shape.refused_calls else ()
    for by, refused in shape.refused_calls if calls else ():
        if (calls[0].name, arguments_value(calls[0].arguments)) == (refused.name, refused.arguments):
            start = next(position for position, each in enumerate(kept) if each.channel == "tool")
            text = f"{calls[0].name}({calls[0].arguments})"
            return Retry(by, refused.reason, refused.tries, start, text, "call", redoes_turn=True)
    return None


def drop(retry: Retry, sequence: SequenceState) -> None:
    """End the reply before the part, because it cannot be asked for again."""
    _take_back(retry, retry.start, sequence)
    sequence.shared.ledger.note("cut_short")


async def ask_again(retry: Retry, sequence: SequenceState) -> None:
    """Take the part back, and put the sequence on a prompt that says why.

    Raises:
        Halt: If the rule's tries have run out.
    """
    transcript = sequence.transcript
    sequence.reminders += (retry.reason,)
    if len(sequence.reminders) >= retry.tries:
        drop(retry, sequence)
        raise Halt(retry.by.rule.stands_for.gives_up_as)

    is_unseen = sequence.on_final_text is None or not transcript.final
    has_prose = bool(transcript.text[transcript.answer_start : transcript.offsets[retry.start]].strip())
    # Without prefill the model may write its prose again, and the rules would not see that.
    keeps_prose = not is_unseen or (has_prose and sequence.shared.capabilities.resumes)
    _take_back(retry, retry.start if keeps_prose and not retry.redoes_turn else 0, sequence)
    sequence.shared.ledger.note("reminded")
    await sequence.cursor.release()
    sequence.cursor = await sequence.shared.reopen(sequence.reminders)
    for kept in transcript.kept:
        sequence.cursor.advance(kept.token, kept.channel)
    sequence.reminded_at = min(sequence.reminded_at, sequence.position)


def _take_back(retry: Retry, position: int, sequence: SequenceState) -> None:
    rewind = Rewind(retry.start, reason=retry.reason, until=sequence.position, piece_length=len)
    sequence.record_rejection(retry.by, rewind, retry.text)
    sequence.transcript.final = min(sequence.transcript.final, position)  # none of this has been streamed
    sequence.take_back(position)


def with_reminder(prompt: Prompt, reasons: Sequence[str]) -> Prompt:
    """The prompt for another try, after one failed try for each of the reasons.

    The reminder goes into the last message, since some templates refuse a user's message after a tool's.
    """
    if not prompt.messages:
        return prompt
    told = " ".join(dict.fromkeys(filter(None, reasons)))
    # The count makes each prompt differ from the one before, which matters under greedy sampling.
    reminder = f"[Try {len(reasons)} of your reply was rejected. {told} Reply again, and avoid that.]"
    *earlier, last = prompt.messages
    if last["role"] in ("user", "tool") and PARTS not in last:
        return replace(prompt, messages=[*earlier, {**last, "content": f"{last['content']}\n\n{reminder}"}])
    return replace(prompt, messages=[*prompt.messages, {"role": "user", "content": reminder}])
