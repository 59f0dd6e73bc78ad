"""`diverse` where no first token can be chosen: draw, and keep the samples whose opening is new.

A draw is dropped at its first token if another sample has that one. Where the API takes a logit bias, the
later draws go one by one, each biased against the openings so far, and so succeed at once.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import AnyRule, Rule
from forkpoint.core.contracts.run import Run, Stop
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.search.branch import Branch
from forkpoint.core.search.search import together


class _Claim(NamedTuple):
    sample: int
    token: str


class DistinctOpenings:
    def __init__(self, root: Branch, rules: Sequence[AnyRule], redraws: int) -> None:
        self._root = root
        self._rules = rules
        self._redraws_left = redraws
        """How many redraws remain, for all the samples together."""
        self._claims: dict[str, _Claim] = {}
        """The claim on each opening, by its first word, since a server's chunk may hold several words."""
        self._turn = asyncio.Lock()
        self._can_stream = not any(rule.intervenes for rule in rules)  # else an opening may be taken back

    async def draw(self, n: int) -> list[Branch]:
        return await together(self._draw_sample(sample, self._begin_try(sample)) for sample in range(n))

    async def _draw_sample(self, sample: int, first_try: Awaitable[Branch | None]) -> Branch:
        branch = await first_try
        while branch is None:
            branch = await self._redraw(sample)
        branch.publish(sample)
        return branch

    async def _redraw(self, sample: int) -> Branch | None:
        """Draw another opening. Under a bias, redraws take turns, so that each avoids earlier openings."""
        with ExitStack() as turn:
            if self._root.capabilities.biases_tokens:
                await self._turn.acquire()
                turn.callback(self._turn.release)
            taken = tuple(claim.token for claim in self._claims.values() if claim.sample != sample)
            return await self._begin_try(sample, taken, on_opened=turn.close)

    def _begin_try(
        self, sample: int, taken: tuple[str, ...] = (), on_opened: Callable[[], None] = lambda: None
    ) -> Awaitable[Branch | None]:
        """The branch is extended at once, so that the first tries can share a request."""

        def may_open(token: str) -> bool:
            is_allowed = self._claim(token, sample)
            on_opened()
            if is_allowed and self._can_stream:
                branch.publish(sample)
            return is_allowed

        guard = _OpeningGuard(may_open, taken)
        branch = self._root.fork([*self._rules, guard])
        return self._unless_dropped(branch.extend(), guard)

    async def _unless_dropped(self, extending: Awaitable[Branch], guard: _OpeningGuard) -> Branch | None:
        branch = await extending
        if any(kept is last for kept in guard.dropped_at for last in branch.tokens[-1:]):
            branch.discard()
            return None
        return branch

    def _claim(self, token: str, sample: int) -> bool:
        """Whether the sample may go on from this opening."""
        claim = self._claims.setdefault(token.split()[0], _Claim(sample, token))
        if claim.sample == sample:
            return True
        if self._redraws_left:
            self._redraws_left -= 1
            return False
        self._root.note("fallback", "diverse ran out of tries, so some samples open alike.")
        return True


@dataclass(frozen=True, eq=False)
class _OpeningGuard(Rule[bool]):
    """Stops a branch whose answer opens as it may not. Its state is whether the opening has been judged."""

    name = "diverse"
    reads_text = False
    reads_logprobs = False

    may_open: Callable[[str], bool]
    taken: tuple[str, ...]
    dropped_at: list[Kept] = field(default_factory=list)

    @property
    def needs(self) -> Needs:
        return Needs()

    @property
    def avoids(self) -> Sequence[str]:
        return self.taken

    @property
    def intervenes(self) -> bool:
        return False  # so that the first draws, most of which stand, can share one request

    def start(self) -> bool:
        return False

    def review(self, kept: Kept, run: Run[bool]) -> Stop | None:
        token = None if run.state else _first_token(run)
        if token is None:
            return None
        run.state = True
        if self.may_open(token):
            return None
        self.dropped_at.append(kept)
        return Stop()

    def rewound(self, position: int, own: bool, run: Run[bool]) -> None:
        run.state = False


def _first_token(run: Run[bool]) -> str | None:
    """The answer up to the first token that completes a character other than whitespace."""
    may_be_marker = run.start_of(run.format.thinking.opener, run.position) == 0
    if run.is_thinking or may_be_marker:
        return None
    answer = run.sections[-1]
    for position in range(run.position_of(answer.start), run.position):
        _, text = run.text_between(answer.start, min(answer.stop, run.offset_of(position + 1)))
        if text.strip():
            return text
    return None
