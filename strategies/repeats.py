"""Finding loops in text that is still being written. Each look reads a bounded stretch of its end.

There are two kinds: a cycle of whole sentences, whatever spaces and list numbers lie between them, and an
exact repeat of a few bytes, such as one word. Offsets are in UTF-8.
"""

from __future__ import annotations

import bisect
import math
import re
from typing import Literal, NamedTuple, Self

Line = Literal["prose", "item", "table", "code"]

_LONGEST_CYCLE = 16  # sentences
_LONGEST_SENTENCE = 600  # bytes, after which the rest counts as another
_PARAGRAPH = 200  # bytes; a cycle this long is a loop one copy sooner

_STOPS = "|".join("\u3002\uff01\uff1f\u061f\u0964").encode()  # of Chinese, Japanese, Arabic and Hindi
_CLOSERS = rb"(?:[\"')\]*_]|%s)*" % "|".join("\u201d\u2019\u300d").encode()
SENTENCE_BREAK = re.compile(rb"\n|[.!?]%s(?=\s)|(?:%s)%s(?=[\x00-\xff]{3})" % (_CLOSERS, _STOPS, _CLOSERS))
_ENDS_SENTENCE = re.compile(rb"(?:[.!?]|%s)%s$" % (_STOPS, _CLOSERS))
_MARKER = re.compile(rb"\s*(?:(?:\d+[.)]|[-*+]|\xe2\x80\xa2)(?:\s+|$)|\d+$)")
_LETTER = re.compile(rb"[A-Za-z\xc3-\xe1\xe3-\xed]")  # lead bytes of scripts, and not of symbols
_CODE_SYMBOL = re.compile(rb'[={}\[\]<>|&\\\t]|\w\(|",')
_WORD = re.compile(rb"[a-z\x80-\xff]{2,}")
_FENCE = re.compile(rb"(`{3,}|~{3,})[\w+#-]*$")

_PROBE = 24  # bytes whose last occurrence gives the period of an exact repeat
_LONGEST_PERIOD = 200
_WORD_COPIES = 12
_WORD_BYTES = 160
_LINE_COPIES = 100  # of a short line, which may be an answer in a list or a row of data
_FILE_COPIES = 20  # in a tool call, since files have equal lines
_DATA_BYTES = 4096  # for code, tables and digits, which have good reasons to repeat


class Loop(NamedTuple):
    """The second copy, with which text that was fine begins to repeat."""

    start: int
    end: int


class _Sentence(NamedTuple):
    """Or a line that is not one."""

    start: int
    end: int
    key: bytes
    line: Line
    ends_line: bool
    fence: bytes
    """The fence of the code block that is open after this sentence, if there is one."""
    runs: tuple[int, ...]
    """For each period from 1, how many sentences in a row up to this one equal the one that far back."""


_NO_RUNS = (0,) * _LONGEST_CYCLE
_BEFORE_TEXT = _Sentence(0, 0, b"", "prose", True, b"", _NO_RUNS)


class Repeats:
    """Follows one growing text. `copies` of a sentence in a row are a loop."""

    def __init__(self, copies: int) -> None:
        self.is_file = False
        """Whether the text is an argument of a tool call, where a loop takes more copies."""
        self._copies = copies
        self._sentences = [_BEFORE_TEXT] * _LONGEST_CYCLE
        self._unfinished: _Sentence | None = None
        """The sentence at the end of the text, as `find` last read it."""

    def __deepcopy__(self, memo: object) -> Self:
        twin = type(self)(self._copies)
        twin.is_file = self.is_file
        twin._sentences = self._sentences.copy()
        return twin

    def find(self, text: bytes, has_ended: bool = False) -> Loop | None:
        """Read on to the end of `text`, or to a loop."""
        while True:
            count = len(self._sentences)
            sentence, is_whole = self._next(count, text, len(text))
            self._unfinished = None if is_whole else sentence
            may_grow = not (is_whole or has_ended or _ENDS_SENTENCE.search(sentence.key[-16:]))
            loop = None if may_grow else self._loop_at(sentence)
            if loop or not is_whole:
                line = (sentence if sentence.key else self._sentences[-1]).line
                return loop or _exact_repeat(text, line, _FILE_COPIES if self.is_file else _WORD_COPIES)
            if sentence.key:
                self._sentences.append(sentence)
            else:  # blank lines lie between sentences, and do not count
                self._sentences[-1] = self._sentences[-1]._replace(end=sentence.end, ends_line=True)

    def truncate(self, length: int) -> None:
        """The text has been cut back. What ended a sentence may have gone with it."""
        self._unfinished = None
        while len(self._sentences) > _LONGEST_CYCLE and self._sentences[-1].end + 3 > length:
            self._sentences.pop()
        if len(self._sentences) == _LONGEST_CYCLE:
            self._sentences[-1] = _BEFORE_TEXT

    def open_from(self, text: bytes, end: int) -> int:
        """The offset of the second copy of any loop that the text up to `end` may yet become."""
        count = len(self._sentences)
        begun = self._unfinished
        if begun is None or begun.end != end:
            count = max(bisect.bisect_right(self._sentences, end, key=lambda each: each.end), _LONGEST_CYCLE)
            begun, _ = self._next(count, text, end)
        last = self._sentences[count - 1]
        if begun.line in ("code", "table"):
            return end
        earliest = end
        for period, run in enumerate(last.runs, 1):
            expected = self._sentences[count - period].key
            if expected and expected.startswith(begun.key):
                earliest = min(earliest, self._sentences[count - run].start if run else begun.start)
        period = _period(text, end)
        cycle = text[end - period : end]
        if period and _is_words(cycle) and b"\n" not in cycle:
            length = _loop_length(period, _FILE_COPIES if self.is_file else _WORD_COPIES)
            earliest = min(earliest, max(0, end - length))
        return earliest

    def _next(self, count: int, text: bytes, end: int) -> tuple[_Sentence, bool]:
        """What follows the first `count` sentences, and whether it has ended before `end`."""
        last = self._sentences[count - 1]
        rest = bytes(text[last.end : min(end, last.end + _LONGEST_SENTENCE)])
        marker = _MARKER.match(rest.partition(b"\n")[0]) if last.ends_line else None
        found = SENTENCE_BREAK.search(rest, marker.end() if marker else 0)
        written = rest[: found.end()] if found else rest
        key = b" ".join(written[marker.end() if marker else 0 :].lower().split())

        line = _kind_of_line(written, marker is not None) if last.ends_line else last.line
        is_in_brackets = key.count(b"[") + key.count(b"{") > key.count(b"]") + key.count(b"}")
        if last.fence or is_in_brackets:
            line = "code"
        elif b"| " in key:
            line = "table"
        earlier = [other.key for other in self._sentences[count - _LONGEST_CYCLE : count]]
        runs = _NO_RUNS
        if key and key in earlier:
            pairs = zip(last.runs, reversed(earlier), strict=True)
            runs = tuple(run + 1 if key == other else 0 for run, other in pairs)
        start = last.end + len(written) - len(written.lstrip())
        ends_line = written.endswith(b"\n")
        sentence = _Sentence(
            start, last.end + len(written), key, line, ends_line, _fence_after(key, last.fence), runs
        )
        return sentence, found is not None or len(rest) == _LONGEST_SENTENCE

    def _loop_at(self, newest: _Sentence) -> Loop | None:
        for period, run in enumerate(newest.runs, 1):
            if run < period:
                continue
            cycle = [*self._sentences[len(self._sentences) - period + 1 :], newest]
            is_long = period > 1 and newest.end - cycle[0].start >= _PARAGRAPH
            repeats = period * (max(2, self._copies - 1) - 1 if is_long else self._copies - 1)
            if self.is_file:
                cycle_bytes = newest.end - cycle[0].start + 1
                copies = min(_FILE_COPIES, math.ceil(_DATA_BYTES / cycle_bytes))
                repeats = max(repeats, period * (copies - 1))
            is_prose = all(sentence.line in ("prose", "item") for sentence in cycle)
            if run >= repeats and is_prose and any(_is_sentence(each.key, each.line) for each in cycle):
                repeated = [*self._sentences[len(self._sentences) - repeats + 1 :], newest]
                return Loop(repeated[0].start, repeated[period - 1].end)
        return None


def _fence_after(key: bytes, open_fence: bytes) -> bytes:
    if open_fence:
        return b"" if key.endswith(open_fence) else open_fence
    found = _FENCE.search(key[-64:]) if b"```" in key or b"~~~" in key else None
    return found[1] if found and key.count(found[1]) == 1 else b""  # not one that its own line closes


def _kind_of_line(start: bytes, has_marker: bool) -> Line:
    if has_marker:
        return "item"
    if start.lstrip().startswith(b"|"):
        return "table"
    return "code" if start.startswith((b"    ", b"\t")) else "prose"


def _is_sentence(key: bytes, line: Line) -> bool:
    """A short item, such as "Yes." in a list of answers, is not. Three words without a full stop are."""
    if not _LETTER.search(key):
        return False
    if _ENDS_SENTENCE.search(key[-16:]):
        return line != "item" or key.count(b" ") >= 2 or (len(key) >= 18 and not key.isascii())
    has_words = key.count(b" ") >= (3 if line == "item" else 2) and len(_WORD.findall(key[:64])) >= 3
    return has_words and not _CODE_SYMBOL.search(key)


def _exact_repeat(text: bytes, line: Line, copies: int) -> Loop | None:
    end = len(text)
    period = _period(text, end)
    if not period:
        return None
    cycle = text[end - period :]
    if line in ("code", "table") or not _is_words(cycle):
        start = end - _DATA_BYTES
    elif b"\n" in cycle:
        start = end - min(_LINE_COPIES * period, _DATA_BYTES)
    else:
        start = end - _loop_length(period, copies)
    if start < 0 or text[start : end - period] != text[start + period : end]:
        return None
    return Loop(start + period, start + 2 * period)


def _period(text: bytes, end: int) -> int:
    """How far back the last bytes before `end` came before, or 0."""
    if end <= _PROBE:
        return 0
    found = text.rfind(text[end - _PROBE : end], max(0, end - _PROBE - _LONGEST_PERIOD), end - 1)
    return 0 if found < 0 else end - _PROBE - found


def _is_words(cycle: bytes) -> bool:
    return _LETTER.search(cycle) is not None and not _CODE_SYMBOL.search(cycle)


def _loop_length(period: int, copies: int) -> int:
    return max(copies * period, _WORD_BYTES)
