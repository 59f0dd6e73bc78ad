"""Finding, in a reply's text, the markers that open a tool call."""

from __future__ import annotations

from dataclasses import dataclass

from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.text.stops import find_stop, partial_match_length
from forkpoint.core.text.transcript import Transcript

MARKER_RANKS = 64
"""Among this many likeliest tokens, one that could begin a marker keeps the model's own probability."""

Markers = dict[Token, bool]
"""Tokens that lead towards a call, each with whether it completes the marker."""


@dataclass(frozen=True, slots=True)
class Openers:
    texts: tuple[bytes, ...] = ()
    in_headers: bool = False
    """Whether a call is named in the header of a message, and so never opens within prose."""

    @property
    def in_prose(self) -> bool:
        return len(self.texts) > 0 and not self.in_headers

    def may_begin(self, text: bytearray) -> bool:
        """Whether `text` could still grow into one."""
        written = text.lstrip()
        return not written or any(opener.startswith(written) for opener in self.texts)

    def completed(self, transcript: Transcript) -> int | None:
        """The offset of one that the newest token has completed, outside thinking."""
        text = transcript.text
        new_from = transcript.offsets[-2]
        if self.in_headers:
            return find_stop(text, self.texts, 0, new_from) if transcript.state == "header" else None
        for opener in self.texts:
            offset = text.find(opener, max(0, new_from - len(opener) + 1))
            if offset < 0 or offset < transcript.answer_start:
                continue
            if not (_is_bare_json(opener) and text[transcript.answer_start : offset].strip()):
                return offset
        return None

    def completed_in_thinking(self, transcript: Transcript) -> int | None:
        if not (self.in_prose and transcript.is_thinking):
            return None
        tags = [opener for opener in self.texts if not _is_bare_json(opener)]
        return find_stop(transcript.text, tags, 0, transcript.offsets[-2])

    def towards_call(self, transcript: Transcript, step: Step, with_draft: bool = False) -> Markers:
        """The likely tokens that begin a marker or go on with one."""
        if not self.in_prose or transcript.is_thinking:
            return {}
        text = transcript.text
        answer_start = transcript.answer_start
        candidates = list(step.tokens[:MARKER_RANKS])
        if with_draft and step.draft:
            candidates.append(step.draft.token)
        markers: Markers = {}
        for opener in self.texts:
            written = partial_match_length(text, opener, range(answer_start, len(text)))
            if _is_bare_json(opener) and text[answer_start : len(text) - written].strip():
                continue
            rest = opener[written:]
            for token in candidates:
                data = token.bytes if written else token.bytes.lstrip()
                if data and token.resumable and data[: len(rest)] == rest[: len(data)]:
                    markers[token] = markers.get(token, False) or len(data) >= len(rest)
        return markers


def _is_bare_json(opener: bytes) -> bool:
    """Such an opener makes a call only where it is the start of the answer."""
    return opener.startswith(b"{")
