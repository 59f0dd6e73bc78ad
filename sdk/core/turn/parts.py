"""What a reply may hold, and the place in it from which a turn or a fork goes on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from forkpoint.core.contracts.backend import Cursor, Form
from forkpoint.core.contracts.rule import RefusedCall
from forkpoint.core.decoding.sequence import SequenceState
from forkpoint.core.plan.call import CallPlan
from forkpoint.core.plan.declarations import Declaration
from forkpoint.core.request.tools import ReplyFormat
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.text.transcript import Transcript
from forkpoint.core.turn.openers import Openers
from forkpoint.core.turn.quotes import Quotes

REDRAWS = 8
"""How often a second try that opens with a call is drawn again. After that, such openings are excluded."""

_LONGEST_OPENING = 1024  # bytes; looking no further keeps the cost of a token constant


@dataclass(frozen=True, slots=True)
class Handover:
    """The backend writes the rest of the reply, as tool calls or as typed output."""

    form: Form
    """What to ask for. Under "any", the call that the model has begun goes on without a grammar."""
    start: int
    """The position of the first token that belongs to the calls or the typed output."""
    then: str = ""
    """Text to insert first, such as prose that shared a token with the marker of a call."""
    ends_prose: bool = False
    """True until the rules have agreed that the prose before `start` may end."""
    retried_bytes: int = 0
    """How many bytes were taken back and now come again, so that their probability cannot be computed."""


@dataclass(frozen=True, slots=True)
class Place:
    """Everything that a fork needs to know about the reply so far."""

    part: Literal["opening", "prose", "plain"] | Handover
    """A "plain" reply has nothing to steer, so its prose and its calls are taken as they come."""
    openings: tuple[int, ...] = ()
    """The positions at which the model was free to open with a call: the start, and the end of thinking."""
    redraws_left: int = 0
    opener_in_thinking: int | None = None
    """The offset of a call's marker within thinking. It is a call only if the turn ends while thinking."""

    def opened_at(self, position: int) -> Place:
        return replace(self, part="opening", openings=(*self.openings, position), redraws_left=REDRAWS)

    def rewound(self, transcript: Transcript) -> Place:
        """The place in the prose that the transcript has just been cut back to."""
        openings = tuple(opening for opening in self.openings if opening <= len(transcript.kept))
        opener = self.opener_in_thinking
        if opener is not None and opener >= len(transcript.text):
            opener = None
        return Place("prose", openings, self.redraws_left, opener)


@dataclass(frozen=True, slots=True)
class ReplyShape:
    """The parts that the reply of one call may have, and how its backend writes them."""

    reply: ReplyFormat
    openers: Openers
    has_parts: bool
    """False if the whole reply is prose."""
    answer_form: Form
    """The form of the answer, unless the model opens a call by itself."""
    thinks_first: bool
    """Whether the model is free to think before a grammar holds it to `answer_form`."""
    is_raw: bool
    """Whether calls come as the model's own tokens, which the client parses."""
    binds_calls: bool
    """Whether a call that the model has begun is asked for again, under a grammar."""
    resumes: bool
    start: Place
    declarations: Sequence[Declaration]
    """The declarations of all the call's rules. Some apply to tool calls or typed output."""
    quotes: Quotes
    refused_calls: Sequence[tuple[Declaration, RefusedCall]]
    """The calls that must not open the reply.

    If there are any, the reply is streamed only once it is whole.
    """

    @classmethod
    def of(cls, plan: CallPlan, cursor: Cursor, transcript: Transcript) -> ReplyShape:
        reply = plan.call.prompt.format
        has_headers = cursor.is_raw and cursor.format.thinking.has_headers
        has_parts = not reply.is_prose or (has_headers and plan.is_steered)
        answer_form: Form = "prose"
        if reply.choice == "required":
            answer_form = "call"
        elif reply.is_typed:
            answer_form = "typed"

        opening = Place("prose").opened_at(0)
        goes_on_thinking = transcript.is_thinking and cursor.is_raw
        if reply.is_constrained and not plan.call.thinks_first:
            # On most servers a schema rules out a call, so the model gets an opening in which to make one.
            may_call_instead = answer_form == "typed" and reply.choice == "auto"
            needs_opening = may_call_instead and not cursor.calls_beside_schema
            start = opening if needs_opening else Place(Handover(answer_form, 0))
        elif not has_parts or transcript.prefill:
            start = Place("prose")
        elif not plan.is_steered:
            start = Place("plain")
        elif plan.only_judges_reply or goes_on_thinking:
            start = Place("prose")
        else:
            start = opening

        messages = plan.call.prompt.messages or ()
        declarations = plan.declarations if has_parts else []
        refusals = [
            (each, each.rule.refuses_call(messages)) for each in declarations if reply.choice != "none"
        ]
        return cls(
            reply=reply,
            openers=Openers.of(() if reply.choice == "none" else cursor.call_openers, has_headers),
            has_parts=has_parts,
            answer_form=answer_form,
            thinks_first=bool(plan.call.thinks_first),
            is_raw=cursor.is_raw,
            binds_calls=cursor.binds_calls or answer_form == "call",
            resumes=plan.capabilities.resumes,
            start=start,
            declarations=declarations,
            quotes=Quotes(messages),
            refused_calls=[(by, refused) for by, refused in refusals if refused],
        )

    def second_try_start(self, place: Place) -> int | None:
        """The position at which the prose began again, after an opening that held no call."""
        if place.part != "prose" or not place.openings or self.thinks_first:
            return None
        return place.openings[-1]

    def second_try_may_call(self, place: Place, transcript: Transcript) -> bool:
        """Whether the text of a second try could still turn out to be the marker of a call."""
        start = self.second_try_start(place)
        if start is None:
            return False
        offset = transcript.offsets[start]
        return self.openers.may_begin(transcript.text[offset : offset + _LONGEST_OPENING])

    def second_try_is_blank(self, place: Place, transcript: Transcript, end: int) -> bool:
        """Whether a second try has only whitespace before the offset `end`."""
        start = self.second_try_start(place)
        return start is not None and not transcript.text[transcript.offsets[start] : end].strip()

    def place_of_fork(self, place: Place, transcript: Transcript) -> Place:
        """The place of a fork from an earlier position, at which `transcript` now ends.

        Unlike a rewind, a fork is a new draw. So where the answer has not begun, a call may come again.
        """
        position = len(transcript.kept)
        part = place.part
        if position == 0 or not self.has_parts:
            return self.start
        if isinstance(part, Handover) and part.form == "typed" and part.start <= position:
            return place
        place = place.rewound(transcript)
        if transcript.state == "header":
            return place.opened_at(position) if self.resumes else place
        if place.openings and not transcript.text[transcript.offsets[place.openings[-1]] :].strip():
            return replace(place, openings=place.openings[:-1]).opened_at(position)
        return place


def may_think_first(cursor: Cursor) -> bool:
    """Whether the reply may open with thinking that a grammar can take over from."""
    is_off = cursor.format.thinking.is_closed_by(cursor.prompt_text or "")
    return cursor.is_raw and cursor.format.thinks and not is_off


def end_reason(sequence: SequenceState) -> FinishReason | None:
    """Why the reply ends after its newest token, if it does."""
    transcript = sequence.transcript
    if transcript.stopped_at is not None or (sequence.position and transcript.kept[-1].token.is_end):
        return "stop"
    return "length" if sequence.position >= sequence.shared.max_tokens else None
