"""Finding phrases and patterns in text that is still being written."""

import bisect
import functools
import re
import time
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from forkpoint.core.errors import ConfigError
from forkpoint.strategies.folding import EMPHASIS, QUOTES, Folded, for_patterns, for_phrases
from forkpoint.strategies.gaps import GappedPhrases

_KNOWN_TOKENS = 1 << 14
_PATTERN_CONTEXT = 256  # bytes of final text that a regular expression can look back on
_PATTERN_SECONDS = 0.25  # for one search; it runs on the event loop, where no deadline can interrupt it
_CODE_POINT = re.compile(r"\\[uUxN]")
_STEM = re.compile(r"(?<=\w)\*(?=\s|$)")
_MARK_BESIDE_GAP = re.compile(r"(^|\s)[*_]|[*_](\s|$)")
_LOOKAHEAD = re.compile(r"\(\?[=!]")

NEEDS_EXACT_MATCH = re.compile(r"\*|^\s|\s$")
"""Finds what makes a literal phrase differ from an ordinary one."""


class Pattern:
    def __init__(self, source: str, ignore_case: bool) -> None:
        import regex

        flags = regex.IGNORECASE if ignore_case else 0
        source = unicodedata.normalize("NFC", source)
        is_changed_by_folding = for_patterns(source).text != source.translate(QUOTES)
        self.is_literal = is_changed_by_folding or _CODE_POINT.search(source) is not None
        """Whether the pattern names characters that folding removes, and so runs on the unfolded text."""
        if not self.is_literal:
            source = source.translate(QUOTES)
        try:
            self._regex = regex.compile(source, flags)
            # This never matches, so it tries every path, and is partial if any of them runs out of text.
            self._paths = regex.compile(f"(?:{source})(?!)", flags) if _LOOKAHEAD.search(source) else None
        except regex.error as error:
            raise ConfigError(f"The pattern {source!r:.200} is not a regular expression: {error}.") from None

    def matches(self, text: str, start: int, ended: bool) -> list[tuple[int, int]]:
        spans = []
        with self._time_limit() as seconds_left:
            for match in list(self._regex.finditer(text, start, overlapped=True, timeout=seconds_left())):
                # A match that reaches the end of the text may lean on that end, through \b or $.
                is_decided = ended or (
                    match.end() < len(text) and not self._looks_past(text, match.start(), seconds_left)
                )
                if match.start() < match.end() and is_decided:
                    spans.append(match.span())
        return spans

    def first_open(self, text: str, indices: range) -> int | None:
        """The first of the indices at which a match may have begun that is not decided yet."""
        with self._time_limit() as seconds_left:
            for index in indices:
                may_grow = self._regex.fullmatch(text, index, partial=True, timeout=seconds_left())
                if may_grow or self._looks_past(text, index, seconds_left):
                    return index
        return None

    def _looks_past(self, text: str, index: int, seconds_left: Callable[[], float]) -> bool:
        """Whether a lookahead from there has seen the end of the text, which more text will move."""
        ends = (len(text), len(text) - 1)  # \b sees the end without asking for a character
        paths = self._paths
        return paths is not None and any(
            paths.match(text, index, end, partial=True, timeout=seconds_left()) for end in ends
        )

    @contextmanager
    def _time_limit(self) -> Iterator[Callable[[], float]]:
        give_up = time.thread_time() + _PATTERN_SECONDS
        try:
            yield lambda: max(0.0, give_up - time.thread_time())
        except TimeoutError:
            raise ConfigError(
                f"The pattern {self._regex.pattern!r:.200} took over {_PATTERN_SECONDS} s on the reply. "
                "Rewrite it so that no text can match in many ways, as it can under (a|aa)+ or (a+)+."
            ) from None


class Matcher:
    """Finds phrases and patterns. Its cost for each character does not grow with the number of phrases."""

    def __init__(
        self,
        phrases: Sequence[str],
        patterns: Sequence[str],
        ignore_case: bool,
        whole_words: bool,
        skip_stop_words: bool,
        literal: bool,
    ) -> None:
        import ahocorasick

        self._ignore_case = ignore_case
        self._whole_words = whole_words
        self._patterns = [Pattern(source, ignore_case) for source in patterns]
        self._phrases = ahocorasick.Automaton(ahocorasick.STORE_LENGTH)
        self._stems: set[str] = set()
        """The phrases whose last word may go on in any way."""
        folded = []
        for phrase in phrases:
            has_stem = _STEM.search(phrase) is not None and not phrase.startswith("*")
            words = phrase.removesuffix("*") if has_stem else phrase
            plain = for_phrases(words, ignore_case).text.strip()
            is_typography = plain != phrase and not any(character.isalnum() for character in plain)
            if is_typography:  # a curly quote or an invisible character is itself what is banned
                self._patterns.append(Pattern(_by_code_points(phrase), ignore_case))
            elif literal and NEEDS_EXACT_MATCH.search(phrase):
                source = _bounded(_by_code_points(phrase), phrase, whole_words)
                self._patterns.append(Pattern(source, ignore_case))
            elif _MARK_BESIDE_GAP.search(words):
                self._patterns.append(Pattern(_as_pattern(phrase, has_stem, whole_words), ignore_case))
            else:
                folded.append(plain)
                self._phrases.add_word(plain)
                if words != phrase:
                    self._stems.add(plain)
        self._phrases.make_automaton()
        self._gapped = GappedPhrases(folded) if skip_stop_words else None
        longest = max((len(phrase.encode()) for phrase in phrases), default=0)
        self.context = max(3 * longest + 8, _PATTERN_CONTEXT if self._patterns or skip_stop_words else 0)
        """How many bytes before new text can bear on a match."""
        self.is_inert = functools.lru_cache(maxsize=_KNOWN_TOKENS)(self._is_inert)

    def _is_inert(self, token: bytes) -> bool:
        """Whether no match can begin within this token, whatever comes before it and after it."""
        text = token.decode(errors="replace")
        return token.isascii() and self.is_clear_after(text) and not any(self.matches(text, 0, ended=True))

    def is_clear_after(self, text: str) -> bool:
        """Whether no match that begins in this text can possibly go on past its end."""
        return not (self._patterns or self._gapped) and self._earliest_open_phrase(text, 0) == len(text)

    def matches(self, text: str, start: int, ended: bool) -> Iterator[range]:
        """Yield the matches from `start` on that no later text could undo."""
        found = [*self._phrase_matches(text, ended)] if len(self._phrases) else []
        for pattern, view in self._views(text):
            first = bisect.bisect_left(view.origins, start)
            found += [view.original(*span) for span in pattern.matches(view.text, first, ended)]
        return (match for match in found if match and match.start >= start)

    def earliest_open(self, text: str, start: int) -> int:
        """The earliest index from `start` on of a match that is undecided, or else the text's length."""
        earliest = self._earliest_open_phrase(text, start) if len(self._phrases) else len(text)
        for pattern, view in self._views(text):
            indices = range(
                bisect.bisect_left(view.origins, start), bisect.bisect_left(view.origins, earliest)
            )
            index = pattern.first_open(view.text, indices)
            earliest = earliest if index is None else view.origins[index]
        return earliest

    def _phrase_matches(self, text: str, ended: bool) -> Iterator[range | None]:
        folded = for_phrases(text, self._ignore_case)
        for last, length in self._phrases.iter(folded.text):
            start = last + 1 - length
            is_at_end = last + 1 == len(folded.text)
            may_grow = (
                is_at_end and not ended and self._whole_words and _is_in_word(text[folded.origins[last]])
            )
            ends_word = self._is_boundary(text, folded, last + 1) and not may_grow
            is_stem = folded.text[start : last + 1] in self._stems
            if self._is_boundary(text, folded, start) and (ends_word or is_stem):
                yield folded.original(start, last + 1)
        if self._gapped:
            yield from (folded.original(*span) for span in self._gapped.matches(folded.text, ended))

    def _earliest_open_phrase(self, text: str, start: int) -> int:
        folded = for_phrases(text, self._ignore_case)
        first = bisect.bisect_left(folded.origins, start)
        end = self._gapped.earliest_open(folded.text, first) if self._gapped else len(folded.text)
        words = folded.text.rstrip(EMPHASIS)  # a gap may follow those marks
        begun = (index for index in range(first, min(end, len(words))) if self._phrases.match(words[index:]))
        return folded.origins[next((index for index in begun if self._is_boundary(text, folded, index)), end)]

    def _views(self, text: str) -> list[tuple[Pattern, Folded]]:
        """Each pattern, with the form of the text that it runs on."""
        if not self._patterns:
            return []
        as_written = Folded(text, range(len(text) + 1))
        folded = for_patterns(text)
        return [(pattern, as_written if pattern.is_literal else folded) for pattern in self._patterns]

    def _is_boundary(self, text: str, folded: Folded, index: int) -> bool:
        if not (self._whole_words and 0 < index < len(folded.text)):
            return True
        before = text[folded.origins[index - 1]]
        after = text[folded.origins[index]]
        # Denied " Paris", a model writes "Paris" without the space, as in "ofParis".
        return not (_is_in_word(before) and _is_in_word(after)) or (before.islower() and after.isupper())


matcher = functools.lru_cache(maxsize=16)(Matcher)


def _as_pattern(phrase: str, has_stems: bool, whole_words: bool) -> str:
    """The pattern for a phrase that has a stem before its last word, or marks that look like emphasis."""
    words = []
    for word in phrase.split():
        is_stem = has_stems and _STEM.search(word)
        words.append(re.escape(word[:-1]) + r"\w*" if is_stem else re.escape(word))
    gap = r"[*_]*\s[\s*_]*" if has_stems else r"\s+"
    return _bounded(gap.join(words), phrase, whole_words)


def _by_code_points(phrase: str) -> str:
    """A pattern for exactly these characters, which runs on the unfolded text."""
    return "".join(f"\\U{ord(character):08x}" for character in phrase)


def _bounded(pattern: str, phrase: str, whole_words: bool) -> str:
    start = r"\b" if whole_words and _is_in_word(phrase[0]) else ""
    end = r"\b" if whole_words and _is_in_word(phrase[-1]) else ""
    return start + pattern + end


def _is_in_word(character: str) -> bool:
    """Chinese, Japanese, Thai and their like put no spaces between words, so any place is a boundary."""
    if character.isascii():
        return character.isalnum()  # not the underscore, which Markdown puts round a word
    if character == "\u02bc":  # a letter to Unicode, and an apostrophe to a reader
        return False
    is_unspaced = unicodedata.east_asian_width(character) == "W" or "\u0e00" <= character <= "\u109f"
    return unicodedata.category(character)[0] in "LMN" and not is_unspaced
