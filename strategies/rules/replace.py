"""Swap text as it is written, so that the model goes on from the new words.

It costs one request for each swap. Without prefill the text is edited as it streams, at no cost.
"""

from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import Rule
from forkpoint.core.contracts.run import Rewind, Run
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.settings import Count, Text


class Swap(NamedTuple):
    position: int
    end: int
    """The offset past the new text, which is not searched again."""
    is_made: bool = False
    """Whether the swap is certain. Until then, another rule's rewind may still win over it."""


@dataclass(frozen=True, kw_only=True)
class Replace(Rule[list[Swap]]):
    """Find text, rewind, and force other text."""

    name = "replace"
    reads_logprobs = False
    plain_text = ("find", "text")
    example = MappingProxyType({"find": " the", "text": " a"})

    find: Text
    text: Text
    count: Count | None = None
    """How many times at most."""

    @property
    def needs(self) -> Needs:
        return Needs(prefill=True, fallback="edit")

    @property
    def default_where(self) -> tuple[str, ...]:
        return ()  # it would damage names and ids

    def start(self) -> list[Swap]:
        return []

    def review(self, kept: Kept, run: Run[list[Swap]]) -> Rewind | None:
        swaps = run.state
        if len(swaps) == self.count:
            return None
        if kept.token.name == self.find:  # a special token, which has no text
            offset = len(run.text)
            rewind = Rewind(run.position - 1, then=self.text)
        elif (match := self._next_match(run)) is not None:
            offset = match
            rewind = run.splice(offset, offset + len(self.find.encode()), self.text)
        else:
            return None
        swaps.append(Swap(rewind.position, offset + len(self.text.encode())))
        return replace(rewind, reason=f'It has "{self.find}" where "{self.text}" is wanted.')

    def _next_match(self, run: Run[list[Swap]]) -> int | None:
        wanted = self.find.encode()
        open_from = run.offset_of(run.final)
        start = max(open_from - len(wanted) + 1, run.state[-1].end if run.state else 0)
        while (offset := run.text.find(wanted, start)) >= 0:
            start = offset + 1
            if run.tokens[run.position_of(offset)].origin == "inserted":
                continue  # two such rules could otherwise replace each other's text for ever
            if self._is_in_marker(offset, run):
                continue
            if offset >= open_from:
                return offset
            run.note("dead_end", "Text that replace looks for stands, since a fork had made its start final.")
        return None

    def _is_in_marker(self, offset: int, run: Run[list[Swap]]) -> bool:
        """Whether the match lies in a thinking marker, as "think" may. Only a whole marker is replaced."""
        thinking = run.format.thinking
        if thinking.opener in self.find or thinking.closer in self.find:
            return False
        match = range(offset, offset + len(self.find.encode()))
        is_in_text = any(match.start in section and match.stop <= section.stop for section in run.sections)
        may_become_marker = offset > run.offset_of(self._marker_start(run.position, run))
        return may_become_marker or not is_in_text

    def _marker_start(self, position: int, run: Run[list[Swap]]) -> int:
        thinking = run.format.thinking
        if run.is_thinking:
            return run.start_of(thinking.closer, position)
        return 0 if run.start_of(thinking.opener, position) == 0 else position

    def rewound(self, position: int, own: bool, run: Run[list[Swap]]) -> None:
        if own:
            run.state[-1] = run.state[-1]._replace(is_made=True)
        else:
            kept = [swap for swap in run.state if swap.is_made and swap.position < position]
            run.state = [swap._replace(end=min(swap.end, len(run.text))) for swap in kept]

    def reach(self, position: int, run: Run[list[Swap]]) -> int:
        is_spent = sum(swap.position < position for swap in run.state) == self.count
        return (
            position
            if is_spent
            else min(run.start_of(self.find, position), self._marker_start(position, run))
        )
