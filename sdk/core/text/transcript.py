"""The tokens of one sequence, and which part of their text can be shown.

A *position* counts tokens, and an *offset* counts bytes.
"""

from __future__ import annotations

import bisect
import copy
import itertools
from collections.abc import Sequence

from forkpoint.core.formats.calls import TAG
from forkpoint.core.formats.model_format import ModelFormat
from forkpoint.core.formats.thinking import State
from forkpoint.core.sampling.calls import ToolCall, join_calls
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.tokens import Channel, ends_inside_character
from forkpoint.core.text.channels import Channels, Span
from forkpoint.core.text.stops import find_stop, held_back, open_stop_start


class Transcript:
    def __init__(
        self,
        stops: Sequence[str],
        prompt_ids: Sequence[int] | None,
        format: ModelFormat,
        state: State,
        drops_space: bool = False,
        prompt_text: str | None = None,
        prefill: str = "",
    ) -> None:
        """`state` is the one that the prompt leaves. `drops_space` hides a space that opens the text."""
        self.format = format
        self.kept: list[Kept] = []
        self.text = b""
        """The bytes of the answer channel, with any inline thinking, markers and stop text."""
        self.offsets = [0]
        """For each position, its offset in `text`."""
        self.final = 0
        """The position up to which the text is final. No rewind crosses it."""
        self.stopped_at: int | None = None
        """The offset in `text` at which a stop string begins, if one has been found."""
        self.prompt_ids = prompt_ids
        self.prompt_text = prompt_text
        self.prefill = prefill
        self.stops = sorted(stop.encode() for stop in stops)
        self.special_stops = [stop for stop in self.stops if TAG.search(stop.decode())]
        """The stop strings that may name a special token, which has no bytes in `text`."""
        self._open_stops = [0]
        """For each position, the offset at which a stop string may have begun, if the call has any."""
        self._first_state = state
        self._channels = Channels(format.thinking, state, drops_space)

    def append(self, kept: Kept) -> None:
        new_from = len(self.text)
        self.kept.append(kept)
        if kept.channel == "answer":
            self.text += kept.token.bytes
            self._channels.scan(self.text, new_from)
        elif not self.text:
            self._channels.restart("start")  # the server sends thinking apart, so the text has none
        self.offsets.append(len(self.text))
        if self.stops:
            open_from = self._open_stops[-1]
            self._open_stops.append(open_stop_start(self.text, self.stops, open_from, len(self.text)))
            if self.state == "answer":
                has_just_begun = self._channels.sections[-1].found_at > new_from
                self.stopped_at = (
                    self._find_stop(0) if has_just_begun else self._find_stop(new_from, open_from)
                )
            is_in_answer = self.state == "answer" or (self.state == "start" and kept.token.name)
            if self.special_stops and self.stopped_at is None and is_in_answer:
                spelled, offsets = self._spelled_end(len(self.kept))
                index = find_stop(spelled, self.special_stops, 0)
                self.stopped_at = None if index is None else offsets[index]

    def commit(self, position: int) -> None:
        """Make what lies before `position` final."""
        # No rule has had the chance to object to bytes that are not known yet.
        while position > self.final and self._follows_partial_character(position):
            position -= 1
        self.final = max(self.final, position)

    def truncate(self, position: int) -> None:
        del self.kept[position:]
        self.text = self.text[: self.offsets[position]]
        del self.offsets[position + 1 :]
        del self._open_stops[position + 1 :]
        self.stopped_at = None
        self._channels.truncate(len(self.text))
        if not self.text:
            # Reasoning that came apart may have been taken back too, and may come inline this time.
            self._channels.restart("start" if self._reasons_apart else self._first_state)

    def fork(self) -> Transcript:
        twin = copy.copy(self)
        twin.kept = self.kept.copy()
        twin.offsets = self.offsets.copy()
        twin._open_stops = self._open_stops.copy()
        twin._channels = self._channels.fork()
        return twin

    def position_of(self, offset: int) -> int:
        """The position of the token that holds this byte of `text`."""
        return bisect.bisect_right(self.offsets, offset) - 1

    def character_start(self, position: int) -> int:
        """`position`, or the one before it at which its character begins."""
        while position > self.final and self.is_inside_character(position):
            position -= 1
        return position

    def is_inside_character(self, position: int) -> bool:
        offset = self.offsets[position]
        last_bytes = self.text[max(0, offset - 3) : offset]
        return self._follows_partial_character(position) or ends_inside_character(last_bytes)

    def start_of(self, markers: Sequence[bytes], position: int) -> int:
        """The earliest position from which the text up to `position` could still grow into a marker."""
        end = self.offsets[position]
        held = held_back(self.text, markers, range(end))
        return self.position_of(end - held) if held else position

    def start_of_stop(self, position: int) -> int:
        """The earliest position from which the text up to `position` could grow into a stop string."""
        if not self.stops or self._open_stops[position] == self.offsets[position]:
            return position
        return self.position_of(self._open_stops[position])

    @property
    def state(self) -> State:
        """The state in which `text` ends."""
        return self._channels.state

    @property
    def sections(self) -> list[range]:
        """The offsets in `text` of the inline thinking, without its markers, and then of the answer."""
        if (
            self.state == "start"
            and self.format.thinks
            and TAG.match(self.text.lstrip().decode(errors="ignore"))
        ):
            return [range(0), range(len(self.text), len(self.text))]  # a control token has begun the marker
        return [span.offsets for span in self._channels.spans(self.text, len(self.text), finished=True)]

    @property
    def headers(self) -> list[bytes]:
        """The headers of the messages that have begun in `text`."""
        pairs = itertools.pairwise(self._channels.sections)
        return [
            self.text[header.marker_start : after.start]
            for header, after in pairs
            if header.state == "header"
        ]

    @property
    def answer_start(self) -> int:
        """The offset at which the answer begins. During thinking or a header, that is the end of `text`."""
        section = self._channels.sections[-1]
        if section.state in ("reasoning", "header"):
            return len(self.text)
        return self._channels.content_start(section, self.text, len(self.text))

    @property
    def thinking_end(self) -> int:
        """The offset after the marker that last closed thinking, or 0."""
        pairs = itertools.pairwise(self._channels.sections)
        return max((after.start for before, after in pairs if before.state == "reasoning"), default=0)

    @property
    def follows_marker(self) -> bool:
        """Whether the latest stretch of thinking or answer was opened by a marker in `text`."""
        return self._channels.sections[-1].start > 0

    @property
    def is_thinking(self) -> bool:
        """Whether `text` ends inside inline thinking, or in reasoning that can be gone on with."""
        return (self._first_state if self._reasons_apart else self.state) == "reasoning"

    def calls(self) -> tuple[ToolCall, ...]:
        """The tool calls so far, each joined from the parts that its tokens carry."""
        return join_calls(part for kept in self.kept for part in kept.tool_calls)

    def answer_with(self, more: bytes) -> tuple[str, bool]:
        """What the answer would show with `more` added, and whether a stop string would end it."""
        spans = self._channels.spans(self.text, len(self.text), finished=True)
        answer = self.text_of(spans, "answer") + more
        held = len(self.text) - self._open_stops[-1] if self.stops else 0
        open_from = max(0, len(answer) - len(more) - held)
        has_been_searched = self.stopped_at is None and self.state == "answer"
        stop = find_stop(answer, self.stops, open_from if has_been_searched else 0)
        if stop is not None:
            return answer[:stop].decode(errors="ignore"), True
        end = open_stop_start(answer, self.stops, open_from, len(answer))
        return answer[:end].decode(errors="ignore"), False

    def visible(self, finished: bool) -> list[Span]:
        """The stretches of `text` that are sure to be in the result. They only ever grow."""
        if finished:
            stop = self._final_stop()
            return self._channels.spans(self.text, len(self.text) if stop is None else stop, finished=True)
        spans = self._channels.spans(self.text, self.offsets[self.final], finished=False)
        if self.stops:
            answer = spans[-1].offsets
            open_from = max(answer.start, self._open_stops[self.position_of(answer.stop)])
            end = open_stop_start(self.text, self.stops, open_from, answer.stop)
            if self.special_stops:
                spelled, offsets = self._spelled_end(self.final)
                end = min(end, offsets[open_stop_start(spelled, self.special_stops, 0, len(spelled))])
            spans[-1] = Span("answer", range(answer.start, max(answer.start, end)))
        return spans

    def stop_string(self) -> str | None:
        """The stop string that ends the text. Of several that begin at one place, it is the shortest."""
        start = self._final_stop()
        if start is None:
            return None
        written = (stop for stop in self.stops if self.text.startswith(stop, start))
        spelled, _ = self._spelled_end(len(self.kept)) if self.special_stops else (b"", ())
        named = (stop for stop in self.special_stops if stop in spelled)
        return next(map(bytes.decode, itertools.chain(written, named)), None)

    def _final_stop(self) -> int | None:
        # No stop string counts in thinking, so none was looked for while that might have been opening.
        is_unsearched = self.state == "start" and self.stopped_at is None
        return self._find_stop(0) if is_unsearched else self.stopped_at

    def text_of(self, spans: Sequence[Span], channel: Channel) -> bytes:
        stretches = [span.offsets for span in spans if span.channel == channel]
        return b"".join(self.text[offsets.start : offsets.stop] for offsets in stretches)

    @property
    def _reasons_apart(self) -> bool:
        """Whether the newest token is reasoning that the server has sent apart from the text."""
        return len(self.kept) > 0 and self.kept[-1].channel == "reasoning"

    def _find_stop(self, new_from: int, open_from: int = 0) -> int | None:
        return find_stop(self.text, self.stops, max(self.answer_start, open_from), new_from)

    def _spelled_end(self, position: int) -> tuple[bytes, list[int]]:
        """The last tokens of the answer before `position`, with each special token that a stop string names.

        The list gives the offset in `text` of each byte, and of the end.
        """
        spelled = b""
        offsets: list[int] = []
        first = max(0, position - max(map(len, self.special_stops)))
        for index in range(first, position):
            start, end = max(self.offsets[index], self.answer_start), self.offsets[index + 1]
            name = self.kept[index].token.name.encode()
            if name and start == end and any(name in stop for stop in self.special_stops):
                spelled += name
                offsets += [start] * len(name)
            else:
                spelled += self.text[start:end]
                offsets += range(start, end)
        return spelled, [*offsets, self.offsets[position]]

    def _follows_partial_character(self, position: int) -> bool:
        """Whether the token before it is part of a character whose bytes are not known yet."""
        if position == 0:
            return False
        before = self.kept[position - 1].token
        return not (before.bytes or before.resumable)
