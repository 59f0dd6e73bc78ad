"""The best of several whole samples. With a scorer it needs neither logprobs nor prefill."""

import math
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.search.branch import Branch
from forkpoint.core.search.search import Search, together
from forkpoint.core.settings import Count
from forkpoint.strategies import scoring


@dataclass(frozen=True, kw_only=True)
class BestOf(Search):
    """The best of `width` samples, by logprob or by your own score."""

    name = "best_of"

    width: Count = 8
    score: scoring.Scorer | None = None
    per_token: bool = True
    """Without a scorer, whether to rank by the mean logprob. The sum favours short samples."""

    def __post_init__(self) -> None:
        super().__post_init__()
        scoring.check_function("best_of: score", self.score)

    @property
    def needs(self) -> Needs:
        return Needs(ranks=self.watches)

    @property
    def watches(self) -> int:
        return 0 if self.score else 1

    def breadth(self, n: int) -> int:
        return max(self.width, n)

    async def run(self, root: Branch, n: int) -> Sequence[Branch]:
        branches = await together(self._scored(root.fork().extend()) for _ in range(self.breadth(n)))
        branches.sort(key=_rank)
        return branches[:n]

    async def _scored(self, extending: Awaitable[Branch]) -> Branch:
        branch = await extending
        branch.selected = True
        if not branch.tokens:
            return branch
        if self.score:
            branch.score = await scoring.apply(self.score, scoring.text_with_calls(branch.sample()))
        elif logprobs := [kept.logprob for kept in branch.tokens if kept.logprob is not None]:
            branch.score = sum(logprobs) / (len(logprobs) if self.per_token else 1)
        else:
            branch.note("no_logprobs", "A sample came without logprobs, so it could not be ranked.")
        return branch


def _rank(branch: Branch) -> tuple[bool, float]:
    """Whole replies come first, and then the better score."""
    is_cut = branch.was_cut_off or branch.finish_reason in ("rejected", "repetition")
    return is_cut, math.inf if branch.score is None else -branch.score
