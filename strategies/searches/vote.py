"""Self-consistency (Wang et al. 2022): the answer that most samples give.

It draws in waves of the fewest samples that could settle the vote, and counts a wave only when all of it is
in, so that a fast reply has no advantage. It needs neither logprobs nor prefill.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from forkpoint.core.search.branch import Branch
from forkpoint.core.search.search import together
from forkpoint.core.settings import Count
from forkpoint.strategies.answers.votes import Poll, by_vote, read_answers, tally


@dataclass(frozen=True, kw_only=True)
class Vote(Poll):
    """The most common answer among up to `width` samples."""

    name = "vote"

    width: Count = 9
    confidence: Annotated[float, Meta(gt=0.5, lt=1)] | None = None
    """Stop once the leader is this likely to be ahead of the runner-up (Aggarwal et al. 2023)."""

    async def run(self, root: Branch, n: int) -> Sequence[Branch]:
        branches: list[Branch] = []
        votes: dict[str, float] = {}
        leader = 0
        runner_up = 0
        while not any(branch.was_cut_off for branch in branches[n:]):
            left = self.breadth(n) - len(branches)
            wave = max(self._fewest_to_settle(leader, runner_up, left), n - len(branches))
            if not wave:
                break
            branches += await together(root.fork().extend() for _ in range(wave))
            await read_answers(branches, self.answer)
            votes = tally((branch.answer, 1) for branch in branches)
            leader, runner_up, *_ = map(int, [*votes.values(), 0, 0])  # there may be fewer than two answers

        root.details["votes"] = votes
        if self.confidence is not None:
            root.details["confidence"] = _confidence(leader, runner_up) if votes else 0.0
            root.details["samples"] = len(branches)
        return by_vote(branches, votes, n)

    def _fewest_to_settle(self, leader: int, runner_up: int, left: int) -> int:
        """How many more samples would end the vote, if all of them went to the leader."""
        for more in range(left):
            is_out_of_reach = leader + more - runner_up > left - more
            if is_out_of_reach or (
                self.confidence and _confidence(leader + more, runner_up) >= self.confidence
            ):
                return more
        return left


def _confidence(leader: int, runner_up: int) -> float:
    """P(share > 1/2) under Beta(leader + 1, runner_up + 1), for the leader's share of the two."""
    trials = leader + runner_up + 1
    return 1 - sum(math.comb(trials, count) for count in range(runner_up + 1)) / (1 << trials)
