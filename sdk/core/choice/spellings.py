"""The ways to write each option, and which of them a text opens with."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from forkpoint.core.errors import ConfigError

_SPACED = r"[^\W\u0e00-\u0eff\u2e80-\ud7ff]"  # a letter or digit of a script that parts its words by spaces


class Spellings:
    """The spellings that count for each option: with or without a space, and in any case that is unique."""

    def __init__(self, options: Sequence[str]) -> None:
        bare = [option.strip() for option in options]
        if len(bare) < 2 or not all(bare) or len(set(bare)) < len(bare):
            raise ConfigError("choose needs two or more options, each with a text of its own.")
        cases = [
            {text.lower(), text.upper(), text.capitalize(), text[0].upper() + text[1:], text} for text in bare
        ]
        owners = Counter(spelling for spellings in cases for spelling in spellings)
        self.options = list(options)
        self._option_of = {
            (space + spelling).encode(): option
            for option, text, spellings in zip(options, bare, cases, strict=True)
            for spelling in spellings
            if spelling == text or owners[spelling] == 1
            for space in ("", " ")
        }
        self._lengths = sorted({len(spelling) for spelling in self._option_of}, reverse=True)
        self._ahead: dict[bytes, set[str]] = {}
        for spelling, option in self._option_of.items():
            for length in range(len(spelling)):
                self._ahead.setdefault(spelling[:length], set()).add(option)

    def rests_after(self, text: bytes) -> list[bytes]:
        """What `text` lacks of each spelling that it begins."""
        return [spelling[len(text) :] for spelling in self._option_of if spelling.startswith(text)]

    def ahead_of(self, text: bytes) -> set[str]:
        """The options that `text` is only the start of."""
        return self._ahead.get(text, set())

    def begins_with_option(self, text: bytes) -> bool:
        """Even one that turns out to be part of a longer word."""
        return any(text[:length] in self._option_of for length in self._lengths)

    def opening(self, text: bytes) -> str | None:
        """The longest option that `text` opens with, as whole words."""
        for length in self._lengths:
            option = self._option_of.get(text[:length]) if length <= len(text) else None
            if option is not None and not _joins(text[:length], text[length:]):
                return option
        return None

    def mentioned(self, text: str) -> str | None:
        """The option that a whole reply opens with, or else the only one that it has."""
        data = text.strip().encode()
        starts = [0, *(found.end() for found in re.finditer(rb"[\s\"'*(\[:]", data))]
        found = [self.opening(data[start:]) for start in starts]
        distinct = set(found) - {None}
        return found[0] or (distinct.pop() if len(distinct) == 1 else None)


def _joins(first: bytes, rest: bytes) -> bool:
    """Whether `rest` goes on with the word that `first` ends in."""
    seam = first.decode(errors="ignore")[-1:] + rest[:4].decode(errors="ignore")[:1]
    return re.fullmatch(_SPACED * 2, seam) is not None
