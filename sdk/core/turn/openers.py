"""Finding, in a reply's text, the markers that open a tool call or thinking."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.text.stops import find_stop, partial_match_length
from forkpoint.core.text.transcript import Transcript

MARKER_RANKS = 64
"""Among this many likeliest tokens, one that could begin a marker keeps the model's own probability."""

Markers = dict[Token, bool]
"""Tokens that lead towards a call, each with whether it completes the marker."""


_LONGEST_JSON_OPENING = 256  # bytes, with whatever whitespace a model puts in


@dataclass(frozen=True, slots=True)
class Openers:
    """The markers with which a model may open a tool call."""

    tags: tuple[bytes, ...] = ()
    bare_json: tuple[bytes, ...] = ()
    """Markers that open a call only at the start of the answer. They are compared without whitespace."""
    in_headers: bool = False
    """Whether a call is named in the header of a message, and so never opens within prose."""

    @classmethod
    def of(cls, texts: Sequence[bytes], in_headers: bool) -> Openers:
        tags = tuple(text for text in texts if not text.startswith(b"{"))
        return cls(tags, tuple(_squeezed(text) for text in texts if text not in tags), in_headers)

    @property
    def in_prose(self) -> bool:
        return len(self.tags + self.bare_json) > 0 and not self.in_headers

    def may_begin(self, text: bytes) -> bool:
        """Whether `text` could still grow into a marker."""
        written = text.lstrip()
        if not written or any(tag.startswith(written) for tag in self.tags):
            return True
        return self._may_begin_json(text)

    def completed(self, transcript: Transcript) -> int | None:
        """The offset of a marker that the newest token has completed, outside thinking."""
        text = transcript.text
        new_from = transcript.offsets[-2]
        if self.in_headers:
            return find_stop(text, self.tags, 0, new_from) if transcript.state == "header" else None
        start = transcript.answer_start
        if self.bare_json and new_from - start < _LONGEST_JSON_OPENING:
            answer = text[start:]
            if _squeezed(answer).startswith(self.bare_json):
                return len(text) - len(answer.lstrip())
        return find_stop(text, self.tags, start, new_from)

    def completed_in_thinking(self, transcript: Transcript) -> int | None:
        if not (self.in_prose and transcript.is_thinking):
            return None
        return find_stop(transcript.text, self.tags, 0, transcript.offsets[-2])

    def start_before(self, transcript: Transcript, position: int) -> int:
        """The earliest position from which the text up to `position` could still grow into a marker."""
        start = transcript.answer_start
        end = transcript.offsets[position]
        if self.bare_json and 0 < end - start < _LONGEST_JSON_OPENING:
            answer = transcript.text[start:end]
            if answer.strip() and self._may_begin_json(answer):
                return transcript.position_of(end - len(answer.lstrip()))
        return transcript.start_of(self.tags, position)

    def towards_call(self, transcript: Transcript, step: Step, with_draft: bool = False) -> Markers:
        """The likely tokens that begin a marker or go on with one."""
        if not self.in_prose or transcript.is_thinking:
            return {}
        text = transcript.text
        answer = range(transcript.answer_start, len(text))
        candidates = [token for token in step.tokens[:MARKER_RANKS] if token.resumable]
        if with_draft and step.draft and step.draft.token.resumable:
            candidates.append(step.draft.token)

        markers: Markers = {}
        for tag in self.tags:
            written = partial_match_length(text, tag, answer)
            for token in candidates:
                _add_if_on_the_way(
                    markers, token, token.bytes if written else token.bytes.lstrip(), tag[written:]
                )
        if len(answer) < _LONGEST_JSON_OPENING:
            so_far = _squeezed(text[answer.start :])
            for rest in {opener[len(so_far) :] for opener in self.bare_json if opener.startswith(so_far)}:
                for token in candidates:
                    _add_if_on_the_way(markers, token, _squeezed(token.bytes), rest)
        return markers

    def _may_begin_json(self, text: bytes) -> bool:
        written = _squeezed(text) if len(text) < _LONGEST_JSON_OPENING else None
        return written is not None and any(opener.startswith(written) for opener in self.bare_json)


def towards_thinking(transcript: Transcript, step: Step) -> Markers:
    """The likely tokens that begin the marker which opens thinking, or go on with it."""
    if not transcript.format.thinks or transcript.state != "start":
        return {}
    opener = transcript.format.thinking.opener.encode()
    written = transcript.text.lstrip()
    markers: Markers = {}
    if opener.startswith(written):
        for token in step.tokens[:MARKER_RANKS]:
            data = token.bytes if written else token.bytes.lstrip()
            _add_if_on_the_way(markers, token, data, opener[len(written) :])
    return {token: False for token in markers if token.resumable}  # none of them completes a call's marker


def may_open_thinking(transcript: Transcript, step: Step) -> bool:
    """Whether the likeliest token is part of the marker that opens thinking, or the newline after it."""
    if not step.tokens:
        return False
    likeliest = step.tokens[0]
    has_just_opened = transcript.is_thinking and transcript.follows_marker and not transcript.sections[0]
    is_newline = likeliest.bytes.startswith(b"\n") and likeliest.bytes.isspace()
    return (has_just_opened and is_newline) or likeliest in towards_thinking(transcript, step)


def _add_if_on_the_way(markers: Markers, token: Token, data: bytes, rest: bytes) -> None:
    """`data` is what the token would add to a marker that still lacks `rest`."""
    if data and data[: len(rest)] == rest[: len(data)]:
        markers[token] = markers.get(token, False) or len(data) >= len(rest)


def _squeezed(text: bytes) -> bytes:
    return b"".join(text.split())
