"""Phrases that never appear: antislop backtracking (Paech et al. 2025), with a hard ban.

On a match it goes back to the token where the match began, and draws again without that token. That
also loses the token's innocent continuations, so the result is not the model conditioned on the ban.
It costs one request, and one more for each rewind. Without logprobs or prefill, the plan has other means.
"""

import functools
import os
import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import Rule
from forkpoint.core.contracts.run import Rewind, Run
from forkpoint.core.contracts.where import EVERYWHERE
from forkpoint.core.errors import ConfigError
from forkpoint.core.request.prompt import require_unicode
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.settings import Count, Natural, Text
from forkpoint.strategies.phrase_files import BanList, read_ban_list
from forkpoint.strategies.phrases import Matcher, matcher

_LONG_OPEN = 256  # bytes
_SEARCHES_PER_LENGTH = 8


@dataclass(slots=True)
class BanState:
    reach: int | None = None
    """The last answer of `reach`, since the newest token."""
    searched_to: int = 0
    """How long the text was when it was last searched."""
    clear_to: int | None = 0
    """The latest offset that no match can cross, whatever text follows. None if none is known."""


@dataclass(frozen=True, kw_only=True)
class Ban(Rule[BanState]):
    """Rewind a banned phrase or pattern, and draw again."""

    name = "ban"
    reads_logprobs = False
    plain_text = ("phrases",)
    example = MappingProxyType({"phrases": "the"})

    phrases: Text | Sequence[Text] = field(default=(), repr=False)
    file: str | os.PathLike[str] | None = None
    patterns: Text | Sequence[Text] = ()
    ignore_case: bool = True
    whole_words: bool = True
    """Whether a phrase matches only whole words. A pattern says that for itself, with \\b."""
    depth: Natural = 2
    """Tokens that stay open before a possible match, to back out into at a dead end."""
    ranks: Count = 20
    """How many alternatives to have an endpoint list."""
    tries: Count = 16
    """How many draws at one place, or whole replies, to try on a backend without logprobs or prefill."""
    skip_stop_words: bool = False
    """Whether English stop words may stand between a phrase's words, as a list of n-grams needs."""
    literal: bool = False
    """Whether a `*` in a phrase, and whitespace at its ends, must be matched as they are written."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.file, str | os.PathLike | None) or self.file == "":
            raise ConfigError(f"ban: file must be one path, not {self.file!r:.80}.")
        if isinstance(self.phrases, str) and re.fullmatch(r"\S+\.(txt|csv|json)", self.phrases):
            raise ConfigError(
                f"ban: {self.phrases!r} looks like a file. Give it as file, or put it in a list."
            )
        for name in ("phrases", "patterns"):
            object.__setattr__(self, name, _many(getattr(self, name)))
        if not (self._phrases or self._patterns):
            raise ConfigError("ban has nothing to ban. Give it phrases, a file of them, or patterns.")
        _ = self._matcher  # so that a bad pattern fails here

    def changed(self) -> dict[str, Any]:
        """What the file says counts, and not where it lies."""
        settings = {name: value for name, value in super().changed().items() if name != "file"}
        entries = {"phrases": self._phrases, "patterns": self._patterns}
        return settings | {name: value for name, value in entries.items() if value}

    @property
    def needs(self) -> Needs:
        return Needs(ranks=self.ranks, prefill=True, fallback="whole_reply", tries=self.tries)

    @property
    def default_where(self) -> tuple[str, ...]:
        return EVERYWHERE

    @functools.cached_property
    def avoids(self) -> Sequence[str]:
        texts = []
        for phrase in self._phrases:
            for spelling in (phrase, phrase.lower(), phrase.capitalize()) if self.ignore_case else (phrase,):
                texts.append(f" {spelling}")
                if not (self.whole_words and spelling[0].islower()):  # else it may be the end of another word
                    texts.append(spelling)
        return tuple(dict.fromkeys(texts))

    def start(self) -> BanState:
        return BanState()

    def review(self, kept: Kept, run: Run[BanState]) -> Rewind | None:
        if kept.token.name and kept.token.name in self._phrases:  # a special token, which has no text
            return Rewind(run.position - 1, exclude=True, reason=_reason(kept.token.name))
        state = run.state
        length = len(run.text)
        token_start = length - len(kept.token.bytes)
        follows_clear_text = state.clear_to == token_start and not self._lead(token_start, run)
        if follows_clear_text and self._matcher.is_inert(kept.token.bytes):  # as most tokens are
            state.clear_to = state.searched_to = length
            state.reach = None
            return None
        # An open pattern can hold any amount of text back. All of it is searched again only once it has
        # grown by a share of its length, so that the cost a token stays the same.
        held = length - run.offset_of(run.final)
        if held > _LONG_OPEN and 0 <= length - state.searched_to < held // _SEARCHES_PER_LENGTH:
            state.reach = run.final
            return None
        state.reach = None
        state.searched_to = length
        return self._rewind_to_match(run, length, ended=False)

    def ending(self, run: Run[BanState]) -> Rewind | None:
        return self._rewind_to_match(run, run.end, ended=True)

    def rewound(self, position: int, own: bool, run: Run[BanState]) -> None:
        run.state.clear_to = None

    def objects_to(self, text: str) -> bool:
        return any(self._matcher.matches(text, 0, ended=True))

    def reach(self, position: int, run: Run[BanState]) -> int:
        # With a long list nearly every word begins some phrase, so going back from its own answer would
        # never end. Nor need it: a match that starts in final text can be broken at a later token.
        state = run.state
        if state.reach is None:
            state.reach = self._clean_end(self._open_from(position, run) - self.depth, run)
        elif position < state.reach:
            state.reach = self._clean_end(self._open_from(position, run), run)
        return min(position, state.reach)

    def _clean_end(self, position: int, run: Run[BanState]) -> int:
        """A reply may be cut back to its final text, which must then not end in "cat" for want of "alog"."""
        while position > run.final:
            end = run.offset_of(position)
            if not self._patterns and run.text[end : end + 1] == b" ":
                break  # the text ends its word there anyway
            starts = [first for first, _, _ in self._matches(run, end, ended=True) if first < position]
            if not starts:
                break
            position = min(starts)
        return position

    def _rewind_to_match(self, run: Run[BanState], end: int, ended: bool) -> Rewind | None:
        for first, last, text in self._matches(run, end, ended):
            # Where the first token is final, a later one breaks the match too.
            position = max(first, run.final)
            if position <= last and position < run.position:
                return Rewind(position, exclude=True, reason=_reason(text))
            run.note("dead_end", "A banned phrase stands, since a fork had made all of it final.")
        return None

    def _matches(self, run: Run[BanState], end: int, ended: bool) -> Iterator[tuple[int, int, str]]:
        """Yield each match, as the positions of its first character and of the next one, and its text."""
        open_from = run.offset_of(run.final)
        for section in run.sections:
            if not section or section.stop < open_from:
                continue
            start, text = run.text_between(
                max(section.start, open_from - self._matcher.context), min(section.stop, end)
            )
            lead = self._lead(start, run)
            is_cut = start > section.start or len(lead) == self._matcher.context
            found = self._matcher.matches(lead + text, int(is_cut), ended or section.stop < end)
            for match in sorted(found, key=lambda match: match.start):
                if match.stop > len(lead):  # else it is wholly the caller's own text
                    first = start + len(text[: max(0, match.start - len(lead))].encode())
                    last = start + len(text[: match.stop - len(lead)].encode())
                    yield (
                        run.position_of(first),
                        run.position_of(last),
                        (lead + text)[match.start : match.stop],
                    )

    def _lead(self, start: int, run: Run[BanState]) -> str:
        """The end of the prefill, in which a match may begin, if the text from `start` on follows it."""
        return run.prefill[-self._matcher.context :] if start == 0 else ""

    def _open_from(self, position: int, run: Run[BanState]) -> int:
        """The earliest position at which a match might begin that goes on past `position`."""
        end = run.offset_of(position)
        if end == run.state.clear_to:
            return position
        open_from = run.offset_of(run.final)
        section = max((span.start for span in run.sections if span and span.start <= end), default=0)
        start, text = run.text_between(max(section, open_from - self._matcher.context), end)
        settled = len(run.text_between(start, open_from)[1])
        lead = self._lead(start, run)
        index = self._matcher.earliest_open(lead + text, len(lead) + settled if open_from else 0)
        index = max(0, index - len(lead))
        offset = start + len(text[:index].encode())
        if offset == len(run.text) and self._matcher.is_clear_after(lead + text):
            run.state.clear_to = offset
        return min(position, run.position_of(offset))

    @functools.cached_property
    def _listed(self) -> BanList:
        return read_ban_list(os.fspath(self.file)) if self.file else BanList([], [])

    @functools.cached_property
    def _patterns(self) -> tuple[str, ...]:
        return (*self.patterns, *self._listed.patterns)

    @functools.cached_property
    def _phrases(self) -> tuple[str, ...]:
        given = [*self.phrases, *self._listed.phrases]
        if not self.literal:
            given = [phrase.strip() or phrase.strip(string.whitespace) for phrase in given]
        # Models write an accented letter as one character, and some editors save it as two.
        composed = (unicodedata.normalize("NFC", phrase) for phrase in given)
        return tuple(require_unicode(phrase, "A phrase") for phrase in composed if phrase)

    @functools.cached_property
    def _matcher(self) -> Matcher:
        switches = (self.ignore_case, self.whole_words, self.skip_stop_words, self.literal)
        return matcher(self._phrases, self._patterns, *switches)


def _reason(match: str) -> str:
    return f'It has "{match:.200}", which is banned.'


def _many(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
