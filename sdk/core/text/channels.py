"""Parts a reply's text into thinking and answer, by the markers of the model's format."""

from __future__ import annotations

import copy
import functools
from typing import NamedTuple

from forkpoint.core.formats.thinking import State, ThinkingFormat
from forkpoint.core.sampling.tokens import Channel
from forkpoint.core.text.stops import held_back

_LEADING_WHITESPACE = 16  # bytes; after more, no thinking opens


class Span(NamedTuple):
    """A stretch of the text that belongs to one channel, without its markers."""

    channel: Channel
    offsets: range


_NO_REASONING = Span("reasoning", range(0))


class Section(NamedTuple):
    """The text from one marker to the next."""

    state: State
    marker_start: int = 0
    start: int = 0
    found_at: int = 0
    """How long the text was when this section became known."""


class Channels:
    """Follows a text that grows and shrinks at its end. A token costs the same however long the text is."""

    def __init__(self, thinking: ThinkingFormat, state: State, drops_space: bool = False) -> None:
        self._markers = _markers_by_state(thinking)
        self._drops_space = drops_space
        self._has_plain_answers = not (drops_space or self._markers["answer"])
        self.sections = [Section(state)]

    @property
    def state(self) -> State:
        return self.sections[-1].state

    def restart(self, state: State) -> None:
        self.sections = [Section(state)]

    def fork(self) -> Channels:
        twin = copy.copy(self)
        twin.sections = self.sections.copy()
        return twin

    def scan(self, text: bytes, new_from: int) -> None:
        """Take in what has been added to `text`."""
        while self._markers[self.sections[-1].state]:
            section = self._opening(text) if self.state == "start" else self._next_section(text, new_from)
            if section is None:
                return
            self.sections.append(section)

    def truncate(self, length: int) -> None:
        while self.sections[-1].found_at > length:
            self.sections.pop()

    def spans(self, text: bytes, end: int, finished: bool) -> list[Span]:
        """The channels of `text[:end]`: first reasoning and last answer, though either may be empty.

        Unless the text is `finished`, what may yet become a marker is in neither.
        """
        latest = self.sections[-1]
        if (
            latest.start == 0 and 0 < latest.found_at <= end and self._has_plain_answers
        ):  # as most replies are
            return [_NO_REASONING, Span("answer", range(end))]

        spans = []
        stop = end
        is_last = True
        for section in reversed(self.sections):
            if section.found_at > end and not finished:
                continue
            start = self.content_start(section, text, stop)
            if section.state == "start":
                if is_last and finished:
                    spans.append(Span("answer", range(start, stop)))
            elif section.state != "header":
                markers = self._markers[section.state]
                if markers and is_last and not finished:
                    stop -= held_back(text, list(markers), range(start, stop))
                spans.append(Span(section.state, range(start, stop)))
            stop = min(end, section.marker_start)
            is_last = False

        if not spans or spans[0].channel != "answer":
            spans.insert(0, Span("answer", range(end, end)))
        if spans[-1].channel != "reasoning":
            spans.append(_NO_REASONING)
        spans.reverse()
        return spans

    def content_start(self, section: Section, text: bytes, stop: int) -> int:
        """Past the newlines that belong to a marker, or the space that a tokenizer puts before a text."""
        start = min(section.start, stop)
        if section.start == 0:
            return 1 if self._drops_space and stop > 0 and text.startswith(b" ") else 0
        while start < stop and text[start] == ord("\n"):
            start += 1
        return start

    def _opening(self, text: bytes) -> Section | None:
        """The section that a reply begins with, once that is certain."""
        written = text.lstrip()
        blank = len(text) - len(written)
        markers = self._markers["start"] if blank <= _LEADING_WHITESPACE else {}
        for marker, enters in markers.items():
            if written.startswith(marker):
                return Section(enters, blank, blank + len(marker), len(text))
        if any(marker.startswith(written) for marker in markers):
            return None
        return Section("answer", found_at=len(text))

    def _next_section(self, text: bytes, new_from: int) -> Section | None:
        """The one after the first marker that the new text completes."""
        current = self.sections[-1]
        found = []
        for marker, enters in self._markers[current.state].items():
            offset = text.find(marker, max(current.start, new_from - len(marker) + 1))
            if offset >= 0:
                found.append(Section(enters, offset, offset + len(marker), len(text)))
        return min(found, key=lambda section: section.marker_start, default=None)


def state_after(thinking: ThinkingFormat, prompt_text: str | None, prefill: str) -> State:
    """The state in which a reply begins. `prompt_text` ends with the prefill, where it is known."""
    template = (prompt_text or "").removesuffix(prefill)
    channels = Channels(thinking, "reasoning" if thinking.is_opened_by(template) else "start")
    channels.scan(prefill.encode(), 0)
    return channels.state


@functools.cache
def _markers_by_state(thinking: ThinkingFormat) -> dict[State, dict[bytes, State]]:
    by_state: dict[State, dict[bytes, State]] = {"start": {}, "reasoning": {}, "answer": {}, "header": {}}
    for marker in thinking.markers:
        by_state[marker.after][marker.text.encode()] = marker.enters
    return by_state
