"""Parts a reply's text into a thinking block and the answer."""

from __future__ import annotations

from dataclasses import dataclass

from forkpoint.core.request.prompt import THINK_CLOSE, THINK_OPEN
from forkpoint.core.sampling.tokens import Channel, Kept
from forkpoint.core.text.stops import partial_match_length

Spans = dict[Channel, range]
"""Where in the text each channel lies, less its tags."""

_OPEN = THINK_OPEN.encode()
_CLOSE = THINK_CLOSE.encode()

HEAD = 16 + len(_OPEN)
"""An opening tag must end within this many bytes, after nothing but whitespace."""


@dataclass(slots=True)
class Channels:
    prompt_thinks: bool
    """Whether the template or the prefill has opened a thinking block."""
    starts_thinking: bool
    """Whether the text begins inside that block. It does not where the server sends reasoning apart."""
    is_plain: bool = False
    """Whether final text has ruled out a thinking block."""

    def before_token(self, text: bytearray, kept: Kept) -> None:
        """The first token of the text settles where that begins."""
        if text:
            return
        if kept.channel != "answer":
            self.starts_thinking = False
        elif self.prompt_thinks and kept.origin == "inserted" and kept.token.bytes.startswith(_CLOSE):
            self.starts_thinking = True  # the tag ends reasoning that the server kept apart

    def is_thinking(self, text: bytearray) -> bool:
        """Whether `text` ends inside a thinking block."""
        has_block = self.starts_thinking or text[:HEAD].lstrip().startswith(_OPEN)
        return has_block and _CLOSE not in text

    def may_yet_think(self, text: bytearray) -> bool:
        """Whether `text` could be the start of an opening tag."""
        return not self.starts_thinking and len(text) <= HEAD and _OPEN.startswith(text.lstrip())

    def split(self, text: bytearray, end: int, final_end: int, finished: bool) -> Spans:
        """The channels of `text[:end]`. Unless it is `finished`, what may be part of a tag is in neither."""
        if self.is_plain:
            return {"reasoning": range(0), "answer": range(end)}
        if self.starts_thinking:
            return _split_block(text, 0, end, finished)

        head = bytes(text[: min(end, HEAD)])
        if head.lstrip().startswith(_OPEN):
            return _split_block(text, head.index(_OPEN) + len(_OPEN), end, finished)
        is_undecided = len(head) == end and _OPEN.startswith(head.lstrip())
        self.is_plain = not is_undecided and end <= final_end
        answer_start = end if is_undecided and not finished else 0
        return {"reasoning": range(0), "answer": range(answer_start, end)}


def _split_block(text: bytearray, start: int, end: int, finished: bool) -> Spans:
    """For a thinking block whose content begins at `start`."""
    close = text.find(_CLOSE, start, end)
    if close < 0:
        held = 0 if finished else partial_match_length(text, _CLOSE, range(start, end))
        return {"reasoning": range(start, end - held), "answer": range(end, end)}
    answer_start = close + len(_CLOSE)
    while answer_start < end and text[answer_start] == ord("\n"):
        answer_start += 1
    return {"reasoning": range(start, close), "answer": range(answer_start, end)}
