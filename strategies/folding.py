"""Text as a reader sees it: spellings that look or read alike become one."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal, NamedTuple

Form = Literal["NFKD", "NFKC"]

QUOTES = str.maketrans(
    dict.fromkeys("\u2018\u2019\u201a\u201b\u02bc\u2032\u2039\u203a\u00b4", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u201f\u2033\u00ab\u00bb", '"')
)
"""Maps curly quotes to straight ones. Each character maps to one, so that indices stay as they are."""

_HYPHENS = str.maketrans(dict.fromkeys("\u2010\u2011\u2012\u2212", "-"))  # a dash is another mark
EMPHASIS = "*_"
_GAP = re.compile(r"(?<![*_])[*_]*+\s[\s*_]*")


class Folded(NamedTuple):
    text: str
    origins: Sequence[int]
    """For each index in `text`, and for its end, where in the original that letter begins."""

    def original(self, start: int, stop: int) -> range | None:
        """The span in the original text. None if the span has only part of a letter, as "e" is of "é"."""
        origins = self.origins
        if any(index > 0 and origins[index - 1] == origins[index] for index in (start, stop)):
            return None
        return range(origins[start], origins[stop])


def for_phrases(text: str, ignore_case: bool) -> Folded:
    """Decomposed, so that a letter's start is a start of its folding.

    Each gap between words is one space. Marks of emphasis that touch the gap belong to it.
    """
    folded = _fold(text, "NFKD", ignore_case)
    spaced = _GAP.sub(" ", folded.text)
    if len(spaced) == len(folded.text):
        return Folded(spaced, folded.origins)
    dropped = {index for gap in _GAP.finditer(folded.text) for index in range(gap.start() + 1, gap.end())}
    return Folded(spaced, [origin for index, origin in enumerate(folded.origins) if index not in dropped])


def for_patterns(text: str) -> Folded:
    """Composed, as patterns are typed. Case and line ends are the pattern's own business."""
    return _fold(text, "NFKC", ignore_case=False)


def _fold(text: str, form: Form, ignore_case: bool) -> Folded:
    if text.isascii():
        return Folded(text.lower() if ignore_case else text, range(len(text) + 1))
    starts = [index for index, character in enumerate(text) if index == 0 or not _is_attached(character)]
    pieces = []
    origins = []
    for start, stop in zip(starts, [*starts[1:], len(text)], strict=True):
        piece = _fold_letter(text[start:stop], form, ignore_case)
        pieces.append(piece)
        origins += [start] * len(piece)
    return Folded("".join(pieces), [*origins, len(text)])


@functools.lru_cache(maxsize=1 << 14)
def _is_attached(character: str) -> bool:
    """Whether the character is an accent, or a later part of a Korean syllable."""
    return unicodedata.combining(character) > 0 or "\u1160" <= character <= "\u11ff"


@functools.lru_cache(maxsize=1 << 14)
def _fold_letter(letter: str, form: Form, ignore_case: bool) -> str:
    visible = "".join(character for character in letter if not _is_invisible(character))
    plain = unicodedata.normalize("NFKD", visible.translate(QUOTES))
    return unicodedata.normalize(form, plain.casefold() if ignore_case else plain).translate(_HYPHENS)


def _is_invisible(character: str) -> bool:
    """Zero-width spaces and joiners, soft hyphens, marks of direction, and variation selectors."""
    return (
        unicodedata.category(character) == "Cf" or "\ufe00" <= character <= "\ufe0f" or character == "\u034f"
    )
