"""The probability that a reply opens with each option: a sum, over every path of tokens that spells it."""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from forkpoint.core.choice.spellings import Spellings
from forkpoint.core.contracts.backend import Ask, Backend, Capabilities, Cursor
from forkpoint.core.contracts.ledger import Halt, Ledger
from forkpoint.core.errors import CapabilityError
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Token, ids_of
from forkpoint.core.sampling.window import WideWindow, ranks_of_ids
from forkpoint.core.search.search import together

# As shares of the options' mass.
NEGLIGIBLE = 1e-6
_WORTH_A_REQUEST = 0.01  # once every option has been seen


@dataclass(frozen=True, slots=True)
class _Path:
    """Tokens that spell the start of an option."""

    tokens: tuple[Token, ...] = ()
    probability: float = 1.0

    @property
    def text(self) -> bytes:
        return b"".join(token.bytes for token in self.tokens)


class _Vocabulary:
    """Tokens in the order of their bytes."""

    def __init__(self, tokens: Iterable[Token]) -> None:
        self._ids: dict[bytes, list[int]] = {}
        for token in tokens:
            self._ids.setdefault(token.bytes, []).extend(ids_of([token]))
        self._texts = sorted(self._ids)

    def ids_along(self, texts: Iterable[bytes]) -> set[int]:
        """The ids of the tokens that are a prefix of one of the texts, or that have one as a prefix."""
        found = []
        for text in texts:
            found += [text[:length] for length in range(len(text))]
            index = bisect.bisect_left(self._texts, text)
            while index < len(self._texts) and self._texts[index].startswith(text):
                found.append(self._texts[index])
                index += 1
        return {id for text in found for id in self._ids.get(text, ())}


class Walk:
    def __init__(
        self, spellings: Spellings, root: Cursor, capabilities: Capabilities, ledger: Ledger
    ) -> None:
        self._spellings = spellings
        self._root = root
        self._capabilities = capabilities
        self._ledger = ledger
        self._vocabulary: _Vocabulary | None = None
        self.mass = dict.fromkeys(spellings.options, 0.0)
        self.doubt = dict.fromkeys(spellings.options, 0.0)
        """How far each option's mass may be off, for what was not listed or not followed."""
        self.has_logprobs = True
        self.is_out_of_budget = False

    @property
    def coverage(self) -> float:
        return sum(self.mass.values())

    @property
    def unseen(self) -> list[str]:
        """The options that no listed tokens spell, and that unlisted ones may."""
        return [option for option, mass in self.mass.items() if not mass and self.doubt[option]]

    async def run(self) -> None:
        """A wave of requests for each token of the longest path that is worth following."""
        paths = [_Path()]
        while paths:
            waves = await together(map(self._follow, paths))
            paths = self._worth_following([path for wave in waves for path in wave])

    async def _follow(self, path: _Path) -> list[_Path]:
        """Extend a path. Its window is read at once, since many whole vocabularies would fill the memory."""
        step = await self._window_after(path)
        if step:
            return self._read(path, step)
        if path.tokens:
            self._leave(path)
        else:
            self.has_logprobs = False
        return []

    async def score_unseen(self, backend: Backend) -> None:
        """Score the options that no listed token spells, if the backend can, within the budget."""
        prompt_ids = self._root.prompt_ids
        if prompt_ids is None:
            return

        async def score(option: str, text: str) -> None:
            ids = [*prompt_ids, *ids_of(await self._root.tokenize(text))]
            try:
                booked = len(ids) + await self._ledger.open_request(len(ids), 1)
            except Halt:
                self.is_out_of_budget = True
                return
            billed = 0
            try:
                logprobs = await backend.score(ids)
                billed = len(ids)
            finally:
                self._ledger.close_request(booked, billed, cached_tokens=0, drafted=0)
            self.mass[option] += math.exp(sum(logprobs[len(prompt_ids) - len(ids) :]))
            scored.append(option)

        scored: list[str] = []
        unseen = self.unseen
        requests = self._ledger.requests
        try:
            await together(score(option, space + option.strip()) for option in unseen for space in ("", " "))
        except CapabilityError:
            self._ledger.requests = requests  # the backend cannot score, and has sent none of them
        for option, spellings in Counter(scored).items():
            if spellings < 2:
                self.mass[option] = 0.0  # the budget ran out between its two spellings

    async def _window_after(self, path: _Path) -> Step | None:
        cursor = self._root.fork()
        for token in path.tokens:
            cursor.advance(token)
        try:
            step = await cursor.peek(Ask(self._capabilities.ranks, cursor.position + 1, Rng(0)))
        except Halt as halt:
            self.is_out_of_budget = self.is_out_of_budget or halt.reason == "budget"
            return None
        finally:
            await cursor.release()
        return step if step.tokens and step.channel == "answer" else None

    def _read(self, path: _Path, step: Step) -> list[_Path]:
        """Add up the tokens that complete an option. Those that only go on towards one are returned."""
        spellings = self._spellings
        start = path.text
        longer = []
        for rank in self._useful_ranks(start, step):
            token = step.tokens[rank]
            probability = step.probabilities.item(rank)
            text = start + token.bytes
            if token.bytes and spellings.ahead_of(text):
                longer.append(_Path((*path.tokens, token), path.probability * probability))
            elif token.kind == "text" and not token.bytes:  # part of a character, whose bytes are not known
                self._add_doubt(self._reachable(start), path.probability * probability)
            elif (option := spellings.opening(text)) is not None:
                self.mass[option] += path.probability * probability

        if step.unlisted_mass:
            unlisted = path.probability * step.unlisted_mass
            whole = spellings.opening(start)
            if whole is not None:  # nearly any token would leave that option standing
                self.mass[whole] += unlisted
                self.doubt[whole] += unlisted
            # Each unlisted token is at most as likely as the last listed one.
            self._add_doubt(
                spellings.ahead_of(start), min(unlisted, path.probability * step.probabilities[-1])
            )
        return longer

    def _useful_ranks(self, start: bytes, step: Step) -> Iterable[int]:
        """Nearly all of a whole vocabulary leads to no option, and is not gone through."""
        is_whole = isinstance(step.tokens, WideWindow) and len(step.tokens) == step.vocabulary
        if not is_whole or self._spellings.begins_with_option(start):
            return range(len(step.tokens))
        self._vocabulary = self._vocabulary or _Vocabulary(step.tokens)
        return ranks_of_ids(step.tokens, self._vocabulary.ids_along(self._spellings.rests_after(start)))

    def _worth_following(self, paths: list[_Path]) -> list[_Path]:
        is_thrifty = self._capabilities.ranks < ALL and not self._ledger.strict and all(self.mass.values())
        least = self.coverage * (_WORTH_A_REQUEST if is_thrifty else NEGLIGIBLE / 100)
        followed = []
        for path in paths:
            leads_to_unseen = not all(self.mass[option] for option in self._reachable(path.text))
            can_follow = self._capabilities.resumes and path.tokens[-1].resumable
            if can_follow and path.probability > (least * 1e-3 if leads_to_unseen else least):
                followed.append(path)
            else:
                self._leave(path, is_likely=not can_follow)
        return followed

    def _leave(self, path: _Path, is_likely: bool = True) -> None:
        """A path that is not followed counts for the option that it spells, or the only one that it can."""
        reachable = self._reachable(path.text)
        self._add_doubt(reachable, path.probability)
        option = self._spellings.opening(path.text)
        if option is None and is_likely and len(reachable) == 1:
            (option,) = reachable
        if option is not None:
            self.mass[option] += path.probability

    def _reachable(self, text: bytes) -> set[str]:
        whole = self._spellings.opening(text)
        return self._spellings.ahead_of(text) | (set() if whole is None else {whole})

    def _add_doubt(self, options: Iterable[str], probability: float) -> None:
        for option in options:
            self.doubt[option] += probability
