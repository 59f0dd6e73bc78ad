"""The tokens of one generation, and which part of their text can be shown."""

from __future__ import annotations

import bisect
import copy
from collections.abc import Sequence

from forkpoint.core.request.prompt import THINK_CLOSE, THINK_OPEN
from forkpoint.core.sampling.tokens import Channel, Kept, ends_inside_character

_OPEN, _CLOSE = THINK_OPEN.encode(), THINK_CLOSE.encode()
_HEAD = 16 + len(_OPEN)  # <think> must end within this many bytes, after nothing but whitespace


class Transcript:
    """`text` holds the bytes of the answer channel, with any inline thinking block and stop text."""

    def __init__(self, stops: Sequence[str], thinking: bool, prompt_ids: Sequence[int] | None) -> None:
        self.kept: list[Kept] = []
        self.text = bytearray()
        self.offsets = [0]
        """Where in `text` each position lies."""
        self.final = 0
        """No rewind crosses this position."""
        self.stopped_at: int | None = None
        """Where in `text` a stop string begins."""
        self.prompt_ids = prompt_ids
        self.stops = [stop.encode() for stop in stops]
        self._starts_thinking = self._prompt_thinks = thinking
        self._is_plain = False
        """Whether final text has ruled out an inline thinking block."""

    def append(self, kept: Kept) -> None:
        before = len(self.text)
        self.kept.append(kept)
        if kept.channel == "answer":
            if not self.text and self._prompt_thinks and kept.origin == "inserted":
                # An inserted tag ends reasoning that the server kept apart.
                self._starts_thinking |= kept.token.bytes.startswith(_CLOSE)
            self.text += kept.token.bytes
        elif not self.text:
            self._starts_thinking = False  # the server keeps the reasoning apart itself
        self.offsets.append(len(self.text))
        if self.stops and not self._may_yet_think():
            self.stopped_at = self._find_stop(before)

    def commit(self, position: int) -> None:
        """Make what lies before `position` final."""
        # No rule has had the chance to object to bytes that are not known yet.
        while position > self.final and self._follows_partial_character(position):
            position -= 1
        self.final = max(self.final, position)

    def truncate(self, position: int) -> None:
        del self.kept[position:], self.text[self.offsets[position] :], self.offsets[position + 1 :]
        self.stopped_at = None
        if not self.text and self.kept[-1:] and self.kept[-1].channel == "reasoning":
            self._starts_thinking = False

    def fork(self) -> Transcript:
        twin = copy.copy(self)
        twin.kept, twin.text, twin.offsets = self.kept.copy(), self.text.copy(), self.offsets.copy()
        return twin

    def restart_at(self, position: int) -> None:
        """Cut back even into final text, and make all that is left final. For a fork that nobody has read."""
        self.truncate(position)
        self.final, self._is_plain = position, False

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
        last_bytes = bytes(self.text[max(0, offset - 3) : offset])
        return self._follows_partial_character(position) or ends_inside_character(last_bytes)

    @property
    def stop_reach(self) -> int:
        """Where the output would end, if the stop string that may have begun were completed."""
        held = max((self.partial_match_length(stop, range(len(self.text))) for stop in self.stops), default=0)
        return self.position_of(len(self.text) - held) if held else len(self.kept)

    @property
    def sections(self) -> list[range]:
        """Where in `text` an inline thinking block lies, less its tags, and then the answer."""
        return list(self._split(len(self.text), True).values())

    def answer_with(self, more: bytes) -> tuple[str, bool]:
        """What the answer would show with `more` added, and whether a stop string would end it."""
        data = bytes(self.text[self.answer_start :]) + more
        if found := [at for stop in self.stops if (at := data.find(stop)) >= 0]:
            return data[: min(found)].decode(errors="ignore"), True
        held = max(
            (n for stop in self.stops for n in range(1, len(stop)) if data.endswith(stop[:n])), default=0
        )
        return data[: len(data) - held].decode(errors="ignore"), False

    @property
    def answer_start(self) -> int:
        """Where in `text` the answer begins, which is its end while a thinking block is open."""
        return self._split(len(self.text), True)["answer"].start

    @property
    def is_thinking(self) -> bool:
        """Whether `text` ends inside an inline thinking block, or in reasoning that can be gone on with."""
        if self.kept[-1:] and self.kept[-1].channel == "reasoning":
            return self._prompt_thinks
        if self._starts_thinking or self.text[:_HEAD].lstrip().startswith(_OPEN):
            return _CLOSE not in self.text
        return False

    def visible(self, finished: bool) -> dict[Channel, range]:
        """The stretches of `text` that are sure to be in the result. They only ever grow."""
        if finished:
            stop = self._find_stop(0) if self._may_yet_think() else self.stopped_at
            return self._split(len(self.text) if stop is None else stop, True)
        spans = self._split(self.offsets[self.final], False)
        if self.stops:
            answer = spans["answer"]
            held = max(self.partial_match_length(stop, answer) for stop in self.stops)
            spans["answer"] = range(answer.start, answer.stop - held)
        return spans

    def _split(self, end: int, finished: bool) -> dict[Channel, range]:
        """Part `text[:end]` into an inline thinking block, less its tags, and the answer."""
        if self._is_plain:
            return {"reasoning": range(0), "answer": range(end)}
        start, nothing = 0, range(end, end)
        if not self._starts_thinking:
            head = bytes(self.text[: min(end, _HEAD)])
            opening = head.lstrip()
            if not opening.startswith(_OPEN):
                undecided = len(head) == end and _OPEN.startswith(opening)
                self._is_plain = not undecided and end <= self.offsets[self.final]
                held_back = undecided and not finished
                return {"reasoning": range(0), "answer": nothing if held_back else range(end)}
            start = head.index(_OPEN) + len(_OPEN)

        close = self.text.find(_CLOSE, start, end)
        if close < 0:
            held = 0 if finished else self.partial_match_length(_CLOSE, range(start, end))
            return {"reasoning": range(start, end - held), "answer": nothing}
        answer = close + len(_CLOSE)
        while answer < end and self.text[answer] == ord("\n"):
            answer += 1
        return {"reasoning": range(start, close), "answer": range(answer, end)}

    def _follows_partial_character(self, position: int) -> bool:
        """Whether the token before it is part of a character whose bytes are not known yet."""
        before = self.kept[position - 1].token if position else None
        return before is not None and not (before.bytes or before.resumable)

    def _may_yet_think(self) -> bool:
        """Whether the text so far could be the start of a thinking block, in which no stop string counts."""
        return not self._starts_thinking and len(self.text) <= _HEAD and _OPEN.startswith(self.text.lstrip())

    def _find_stop(self, new_from: int) -> int | None:
        new_from = 0 if new_from <= _HEAD else new_from  # the head may have gone unchecked
        answer_from = self.answer_start
        found = (self.text.find(stop, max(answer_from, new_from - len(stop) + 1)) for stop in self.stops)
        return min((at for at in found if at >= 0), default=None)

    def partial_match_length(self, marker: bytes, span: range) -> int:
        """The length of the longest end of `span` that could grow into `marker`."""
        for length in range(min(len(marker) - 1, len(span)), 0, -1):
            if self.text.endswith(marker[:length], span.start, span.stop):
                return length
        return 0
