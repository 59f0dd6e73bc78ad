"""Swap text as it is written, so that the model goes on from the new words.

It needs prefill but no logprobs, and costs one request for each swap.
"""

from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from forkpoint.core.contracts.rule import Rule
from forkpoint.core.contracts.run import Rewind, Run
from forkpoint.core.sampling.tokens import Kept
from forkpoint.core.settings import Count, Text


class Swap(NamedTuple):
    position: int
    end: int
    """The offset past the new text, which is not searched again."""


@dataclass(frozen=True, kw_only=True)
class Replace(Rule[list[Swap]]):
    """Find text, rewind, and force other text."""

    name = "replace"
    plain_text = ("find", "text")
    example = MappingProxyType({"find": " the", "text": " a"})

    find: Text
    text: Text
    count: Count | None = None
    """How many times at most."""

    def start(self) -> list[Swap]:
        return []

    def review(self, kept: Kept, run: Run[list[Swap]]) -> Rewind | None:
        swaps = run.state
        at = run.text.find(self.find.encode(), max(run.offset_of(run.final), swaps[-1].end if swaps else 0))
        # Two such rules could otherwise replace each other's text for ever.
        if at < 0 or len(swaps) == self.count or run.tokens[run.position_of(at)].origin == "inserted":
            return None
        rewind = run.cut(at, then=self.text)
        swaps.append(Swap(rewind.position, at + len(self.text.encode())))
        return rewind

    def objects_to(self, text: str) -> bool:
        return self.find in text

    def rewound(self, position: int, own: bool, run: Run[list[Swap]]) -> None:
        if not own:
            kept = [swap for swap in run.state if swap.position < position]
            run.state = [swap._replace(end=min(swap.end, len(run.text))) for swap in kept]

    def reach(self, position: int, run: Run[list[Swap]]) -> int:
        is_spent = sum(swap.position < position for swap in run.state) == self.count
        return position if is_spent else run.start_of(self.find, position)
