"""Finding stop strings in text that is still being written."""

import bisect
from collections.abc import Sequence


def find_stop(text: bytes, stops: Sequence[bytes], start: int, new_from: int = 0) -> int | None:
    """The offset of the first stop string from `start` on. Text before `new_from` has been searched."""
    offsets = [text.find(stop, max(start, new_from - len(stop) + 1)) for stop in stops]
    return min((offset for offset in offsets if offset >= 0), default=None)


def held_back(text: bytes, markers: Sequence[bytes], span: range) -> int:
    """How many bytes at the end of `span` could still grow into one of the markers."""
    return max((partial_match_length(text, marker, span) for marker in markers), default=0)


def partial_match_length(text: bytes, marker: bytes, span: range) -> int:
    """The length of the longest end of `span` that could grow into `marker`."""
    for length in range(min(len(marker) - 1, len(span)), 0, -1):
        if text.endswith(marker[:length], span.start, span.stop):
            return length
    return 0


def open_stop_start(text: bytes, sorted_stops: Sequence[bytes], start: int, end: int) -> int:
    """The first offset from `start` on at which `text[:end]` could still grow into a stop. Else `end`.

    It never moves back as a text grows, so a caller that starts from its last answer pays once a byte.
    """
    for offset in range(start, end):
        written = text[offset:end]
        index = bisect.bisect_right(sorted_stops, written)
        if index < len(sorted_stops) and sorted_stops[index].startswith(written):
            return offset
    return end
