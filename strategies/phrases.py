"""Finding phrases and patterns in text that is still being written."""

import bisect
import functools
import re
import unicodedata
from collections.abc import Iterator, Sequence

from forkpoint.core.errors import ConfigError

_PATTERN_CONTEXT = 256  # bytes of earlier text that a regular expression can look back on
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_SPACE = re.compile(r"\s")


class Matcher:
    """Its cost for each character does not grow with the number of phrases."""

    def __init__(
        self, phrases: Sequence[str], patterns: Sequence[str], ignore_case: bool, whole_words: bool
    ) -> None:
        import ahocorasick
        import regex

        self._ignore_case = ignore_case
        self._whole_words = whole_words
        self._phrases = ahocorasick.Automaton(ahocorasick.STORE_LENGTH)
        for phrase in phrases:
            self._phrases.add_word(self._fold(phrase.translate(_QUOTES))[0])
        self._phrases.make_automaton()
        try:
            self._patterns = [
                regex.compile(pattern.translate(_QUOTES), regex.IGNORECASE if ignore_case else 0)
                for pattern in patterns
            ]
        except regex.error as error:
            raise ConfigError(
                f"A pattern is not a regular expression: {error}. Check {patterns!r:.200}."
            ) from None
        longest = max((len(phrase.encode()) for phrase in phrases), default=0)
        self.context = max(2 * longest + 8, _PATTERN_CONTEXT * bool(patterns))
        """How many bytes before new text can bear on a match."""

    def matches(self, text: str, start: int, ended: bool) -> Iterator[range]:
        """Those from `start` on that no later text could undo."""
        text = text.translate(_QUOTES)
        folded, origins = self._fold(text)
        for at, length in self._phrases.iter(folded, start) if len(self._phrases) else ():
            begin = origins[at + 1 - length]
            last = origins[at]
            end = origins[at] + 1
            may_grow = end == len(text) and not ended and self._whole_words and _is_in_word(text[last])
            if self._is_boundary(text, begin) and self._is_boundary(text, end) and not may_grow:
                yield range(begin, end)
        for pattern in self._patterns:
            for match in pattern.finditer(text, start, overlapped=True):
                # One that reaches the end of the text may lean on that, through \b or $.
                if match.start() < match.end() < len(text) + ended:
                    yield range(*match.span())

    def earliest_open(self, text: str, start: int) -> int:
        """Where, from `start` on, a match may have begun that is not decided yet. Else the text's length."""
        text = text.translate(_QUOTES)
        folded, origins = self._fold(text)
        starts = range(bisect.bisect_left(origins, start), len(folded)) if len(self._phrases) else ()
        begun = (origins[at] for at in starts if self._phrases.match(folded[at:]))
        earliest = next((at for at in begun if self._is_boundary(text, at)), len(text))
        for pattern in self._patterns:
            open_at = (at for at in range(start, earliest) if pattern.fullmatch(text, at, partial=True))
            earliest = next(open_at, earliest)
        return earliest

    def _is_boundary(self, text: str, at: int) -> bool:
        if not (self._whole_words and 0 < at < len(text)):
            return True
        before = text[at - 1]
        after = text[at]
        # Denied " Paris", a model writes "Paris" without the space, as in "ofParis".
        return not (_is_in_word(before) and _is_in_word(after)) or (before.islower() and after.isupper())

    def _fold(self, text: str) -> tuple[str, Sequence[int]]:
        """With one space for each run of whitespace, and for each character its index in `text`."""
        text = _SPACE.sub(" ", text)
        if self._ignore_case:
            folded = text.casefold()
            text = (
                folded if len(folded) == len(text) else "".join(character.casefold()[0] for character in text)
            )
        if "  " not in text:
            return text, range(len(text))
        origins = [at for at in range(len(text)) if text[max(0, at - 1) : at + 1] != "  "]
        return "".join(text[at] for at in origins), origins


matcher = functools.lru_cache(maxsize=16)(Matcher)


def _is_in_word(character: str) -> bool:
    """Chinese, Japanese, Thai and their like put no spaces between words, so any place is a boundary."""
    if character.isascii():
        return character.isalnum()  # not the underscore, which Markdown puts round a word
    is_unspaced = unicodedata.east_asian_width(character) == "W" or "\u0e00" <= character <= "\u109f"
    return unicodedata.category(character)[0] in "LMN" and not is_unspaced
