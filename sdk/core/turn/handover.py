"""Reading the text after each token, to find where one part of a reply gives way to the next."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from forkpoint.core.text.transcript import Transcript
from forkpoint.core.turn.parts import Handover, Place, ReplyShape

_WHITESPACE_AFTER_THINKING = 16  # bytes that may share a token with the closing marker


def call_offset(shape: ReplyShape, place: Place, transcript: Transcript) -> int | None:
    """The offset at which a call begins, if the newest token has shown that one does."""
    newest = transcript.kept[-1]
    if newest.channel == "tool":
        return len(transcript.text)
    offset = shape.openers.completed(transcript)
    if offset is None and newest.token.is_end and transcript.is_thinking:
        return place.opener_in_thinking
    return offset


def watch_thinking(shape: ReplyShape, place: Place, transcript: Transcript) -> Place:
    """Remember a call's marker within thinking. Some models go into a call and never close the block."""
    if place.opener_in_thinking is not None or not shape.is_raw:
        return place
    offset = shape.openers.completed_in_thinking(transcript)
    return place if offset is None else replace(place, opener_in_thinking=offset)


def to_call(shape: ReplyShape, place: Place, transcript: Transcript, offset: int, was_hint: bool) -> Handover:
    """The handover for a call that begins at `offset`. A call that needs a grammar is asked for anew.

    `was_hint` says that the newest token was drafted under settings that were only a hint.
    """
    newest = transcript.kept[-1]
    follows_prose = place.part == "prose" or any(place.openings)
    if newest.channel == "tool" and not was_hint:
        return Handover("any", len(transcript.kept), ends_prose=follows_prose)  # the server has parsed it
    start = _token_at(transcript, offset)
    prose = _text_before(transcript, start, offset)
    was_steered = place.part == "prose" and newest.token.is_end  # a whole call, written as thinking
    if not (shape.binds_calls or prose or was_steered):
        return Handover("any", start, ends_prose=follows_prose)
    marker_length = max(1, len(transcript.text) - offset)
    return Handover("call", start, prose, follows_prose or bool(prose), marker_length)


def after_thinking(shape: ReplyShape, transcript: Transcript) -> Handover | None:
    """The handover to a required call or typed output, once the model is done with thinking first."""
    if not shape.thinks_first:
        return None
    is_undecided = transcript.state != "answer" or _answer_may_open_call(shape, transcript)
    if is_undecided and not transcript.kept[-1].token.is_end:
        return None

    thinking = transcript.format.thinking
    is_typed = shape.answer_form == "typed"
    into_answer = thinking.answer_header if is_typed else ""
    is_past_header = transcript.state == "answer" and transcript.follows_marker
    if transcript.is_thinking:
        offset = len(transcript.text)
        markers = thinking.end_reasoning + into_answer
    elif thinking.has_headers and not (is_typed and is_past_header):
        offset = transcript.thinking_end
        markers = (thinking.next_message if offset else "") + into_answer
    else:
        offset = len(transcript.text) - len(transcript.text[transcript.answer_start :].lstrip())
        markers = ""
    start = _token_at(transcript, offset)
    then = _text_before(transcript, start, offset) + markers
    return Handover(shape.answer_form, start, then, ends_prose=True, retried_bytes=0 if markers else 1)


def judge_opening(
    shape: ReplyShape, place: Place, transcript: Transcript
) -> Literal["undecided", "keep", "take_back"]:
    """What to do with an opening that is no call so far.

    An opening is kept if it holds no prose: the header of a message, or the marker that opens thinking.
    """
    if shape.thinks_first:
        return "keep" if transcript.is_thinking else "undecided"
    if shape.openers.in_headers and transcript.state in ("start", "header"):
        return "undecided"
    if shape.openers.in_headers and transcript.follows_marker:
        return "keep"
    if shape.answer_form == "typed":
        # Thinking would be thrown away either way, so the opening may finish it.
        may_call = _answer_may_open_call(shape, transcript)
    else:
        may_call = shape.openers.may_begin(transcript.text[transcript.offsets[place.openings[-1]] :])
    return "undecided" if may_call else "take_back"


def opening_may_end_reply(shape: ReplyShape, transcript: Transcript) -> bool:
    """Whether a reply may end within its opening, in which the rules have had no say.

    An opening that was cut off while it reasoned may stand. It has no answer, and another would be cut too.
    """
    if shape.thinks_first or transcript.state == "header":
        return True
    if not transcript.kept or transcript.kept[-1].token.is_end:
        return False
    return transcript.kept[-1].channel == "reasoning" or transcript.is_thinking


def opens_anew(shape: ReplyShape, place: Place, transcript: Transcript) -> bool:
    """Whether the model is free to open a call again, as it is after thinking and in each new header."""
    if not shape.resumes:
        return False
    if shape.openers.in_headers:
        return transcript.state == "header"
    closer = transcript.format.thinking.closer.encode()
    has_closed = transcript.text[-len(closer) - _WHITESPACE_AFTER_THINKING :].rstrip().endswith(closer)
    if not has_closed or transcript.text[transcript.answer_start :].strip():
        return False
    return not shape.second_try_is_blank(place, transcript, len(transcript.text))


def reach(shape: ReplyShape, place: Place, transcript: Transcript, position: int) -> int:
    """How far back from `position` a handover may still take back the text."""
    awaits_grammar = shape.thinks_first and not transcript.is_thinking
    if awaits_grammar or shape.second_try_may_call(place, transcript):
        return transcript.final
    if place.opener_in_thinking is not None:
        may_reopen_thinking = transcript.offsets[position] < transcript.thinking_end
        if transcript.is_thinking or may_reopen_thinking:
            position = min(position, transcript.position_of(place.opener_in_thinking))
    return shape.openers.start_before(transcript, position)


def _answer_may_open_call(shape: ReplyShape, transcript: Transcript) -> bool:
    return shape.openers.may_begin(transcript.text[transcript.answer_start :])


def _token_at(transcript: Transcript, offset: int) -> int:
    """The position to go back to, to take back the text from `offset` on and the newest token."""
    return min(max(transcript.position_of(offset), transcript.final), len(transcript.kept) - 1)


def _text_before(transcript: Transcript, position: int, offset: int) -> str:
    """What the token at `position` holds before `offset`, unless that is only whitespace."""
    text = transcript.text[transcript.offsets[position] : offset].decode(errors="ignore")
    return text if text.strip() else ""
