"""The tokens of one sequence, and which part of their text can be shown.

A *position* counts tokens, and an *offset* counts bytes.
"""

from __future__ import annotations

import bisect
import copy
from collections.abc import Sequence

from forkpoint.core.sampling.tokens import Kept, ends_inside_character
from forkpoint.core.text.channels import HEAD, Channels, Spans
from forkpoint.core.text.stops import find_stop, held_back


class Transcript:
    def __init__(self, stops: Sequence[str], thinking: bool, prompt_ids: Sequence[int] | None) -> None:
        self.kept: list[Kept] = []
        self.text = bytearray()
        """The bytes of the answer channel, with any inline thinking block and stop text."""
        self.offsets = [0]
        """Where in `text` each position lies."""
        self.final = 0
        """No rewind crosses this position."""
        self.stopped_at: int | None = None
        """Where in `text` a stop string begins."""
        self.prompt_ids = prompt_ids
        self.stops = [stop.encode() for stop in stops]
        self._channels = Channels(prompt_thinks=thinking, starts_thinking=thinking)

    def append(self, kept: Kept) -> None:
        new_from = len(self.text)
        self._channels.before_token(self.text, kept)
        self.kept.append(kept)
        if kept.channel == "answer":
            self.text += kept.token.bytes
        self.offsets.append(len(self.text))
        # No stop string counts inside a thinking block, so none is looked for while one may be opening.
        if self.stops and not self._channels.may_yet_think(self.text):
            self.stopped_at = self._find_stop(new_from if new_from > HEAD else 0)

    def commit(self, position: int) -> None:
        """Make what lies before `position` final."""
        # No rule has had the chance to object to bytes that are not known yet.
        while position > self.final and self._follows_partial_character(position):
            position -= 1
        self.final = max(self.final, position)

    def truncate(self, position: int) -> None:
        del self.kept[position:]
        del self.text[self.offsets[position] :]
        del self.offsets[position + 1 :]
        self.stopped_at = None
        if not self.text:
            # Reasoning that came apart may have been taken back too, and may come inline this time.
            self._channels.starts_thinking = self._channels.prompt_thinks and not self._reasons_apart

    def fork(self) -> Transcript:
        twin = copy.copy(self)
        twin.kept = self.kept.copy()
        twin.text = self.text.copy()
        twin.offsets = self.offsets.copy()
        twin._channels = copy.copy(self._channels)
        return twin

    def restart_at(self, position: int) -> None:
        """Cut back even into final text, and make all that is left final. For a fork that nobody has read."""
        self.truncate(position)
        self.final = position
        self._channels.is_plain = False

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

    def start_of(self, markers: Sequence[bytes], position: int) -> int:
        """The earliest position from which the text up to `position` could still grow into a marker."""
        end = self.offsets[position]
        held = held_back(self.text, markers, range(end))
        return self.position_of(end - held) if held else position

    @property
    def sections(self) -> list[range]:
        """Where in `text` an inline thinking block lies, less its tags, and then the answer."""
        return list(self._split(len(self.text), finished=True).values())

    @property
    def answer_start(self) -> int:
        """Where in `text` the answer begins, which is its end while a thinking block is open."""
        return self._split(len(self.text), finished=True)["answer"].start

    @property
    def is_thinking(self) -> bool:
        """Whether `text` ends inside an inline thinking block, or in reasoning that can be gone on with."""
        if self._reasons_apart:
            return self._channels.prompt_thinks
        return self._channels.is_thinking(self.text)

    def answer_with(self, more: bytes) -> tuple[str, bool]:
        """What the answer would show with `more` added, and whether a stop string would end it."""
        answer = self.text[self.answer_start :] + more
        stop = find_stop(answer, self.stops, start=0)
        if stop is not None:
            return answer[:stop].decode(errors="ignore"), True
        end = len(answer) - held_back(answer, self.stops, range(len(answer)))
        return answer[:end].decode(errors="ignore"), False

    def visible(self, finished: bool) -> Spans:
        """The stretches of `text` that are sure to be in the result. They only ever grow."""
        if finished:
            stop = self._find_stop(0) if self._channels.may_yet_think(self.text) else self.stopped_at
            return self._split(len(self.text) if stop is None else stop, finished=True)
        spans = self._split(self.offsets[self.final], finished=False)
        if self.stops:
            answer = spans["answer"]
            spans["answer"] = range(answer.start, answer.stop - held_back(self.text, self.stops, answer))
        return spans

    @property
    def _reasons_apart(self) -> bool:
        """Whether the newest token is reasoning that the server has sent apart from the text."""
        return len(self.kept) > 0 and self.kept[-1].channel == "reasoning"

    def _split(self, end: int, finished: bool) -> Spans:
        return self._channels.split(self.text, end, self.offsets[self.final], finished)

    def _find_stop(self, new_from: int) -> int | None:
        return find_stop(self.text, self.stops, self.answer_start, new_from)

    def _follows_partial_character(self, position: int) -> bool:
        """Whether the token before it is part of a character whose bytes are not known yet."""
        if position == 0:
            return False
        before = self.kept[position - 1].token
        return not (before.bytes or before.resumable)
