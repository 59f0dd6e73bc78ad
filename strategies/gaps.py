"""Phrases that match across stop words, for lists of n-grams that were counted without those."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_STOP_WORDS = frozenset(
    """
    a an the this that these those some any each all both few more most other such same own no nor not only
    i me my myself we us our ours ourselves you your yours yourself yourselves he him his himself she her hers
    herself it its itself they them their theirs themselves what which who whom
    am is are was were be been being have has had having do does did doing can will should
    about above after against at before below between by down during for from in into of off on out over
    through to under until up with
    and as because but if or so than then while again further here how just now once there too very when
    where why s t d ll m re ve
    """.split()  # noqa: SIM905
)
# "couldn't" counts as "could" and a stop word. A full stop is a word that nothing skips.
_WORD = re.compile(r"[^\W_]+?(?=n't)|n't|[^\W_]+|[.!?]")

_Tree = dict[str, "_Tree"]
_COMPLETE = ""


class _Attempt(NamedTuple):
    start: int
    ahead: _Tree


class GappedPhrases:
    """A phrase's own words must all come, in order. Stop words and commas may stand between them."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._tree: _Tree = {}
        for phrase in phrases:
            words = _WORD.findall(phrase)
            if len(words) > 1:
                node = self._tree
                for word in [*words, _COMPLETE]:
                    node = node.setdefault(word, {})

    def matches(self, text: str, ended: bool) -> Iterator[tuple[int, int]]:
        for word, attempts in self._walk(text, ended):
            yield from ((start, word.end()) for start, ahead in attempts if _COMPLETE in ahead)

    def earliest_open(self, text: str, start: int) -> int:
        """The earliest index from `start` on at which a match that is still undecided may have begun."""
        starts = []
        decided = 0
        for word, attempts in self._walk(text, ended=False):
            starts = [attempt.start for attempt in attempts if attempt.start >= start]
            decided = word.end()
        unfinished = _WORD.search(text, max(start, decided))
        return min(starts, default=unfinished.start() if unfinished else len(text))

    def _walk(self, text: str, ended: bool) -> Iterator[tuple[re.Match[str], list[_Attempt]]]:
        """Yield each finished word, with the attempts at a match that are still alive after it."""
        attempts: list[_Attempt] = []
        for word in _WORD.finditer(text):
            if not ended and text[word.end() :] in ("", "'"):
                return  # it may grow into another word
            spelling = word[0]
            moved = [
                _Attempt(start, ahead[spelling])
                for start, ahead in [*attempts, _Attempt(word.start(), self._tree)]
                if spelling in ahead
            ]
            is_skipped = spelling.lower() in _STOP_WORDS or spelling == "n't"
            waiting = [attempt for attempt in attempts if attempt.ahead.keys() != {_COMPLETE}]
            attempts = moved + waiting if is_skipped else moved
            yield word, attempts
