"""Self-consistency (Wang et al. 2022): the answer that most samples give.

It draws only as many as could settle the vote, so it stops once the leader cannot be caught. It needs
neither logprobs nor prefill.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from forkpoint.core.search.branch import Branch
from forkpoint.core.search.search import together
from forkpoint.core.settings import Count
from forkpoint.strategies.answers import Poll, by_vote, read_answers, tally


@dataclass(frozen=True, kw_only=True)
class Vote(Poll):
    """The most common answer among `width` samples."""

    name = "vote"

    width: Count = 9

    async def run(self, root: Branch, n: int) -> Sequence[Branch]:
        branches = list[Branch]()
        votes = dict[str, float]()
        lead = 0
        left = self.breadth(n)
        while left and lead <= left and not any(branch.was_cut_off for branch in branches[n:]):
            # The fewest that would settle it, if all of them went to the leader.
            wave = min(left, max((left - lead) // 2 + 1, n - len(branches)))
            branches += await together(root.fork().extend() for _ in range(wave))
            read_answers(branches, self.answer)
            votes = tally((branch.answer, 1) for branch in branches)
            counts = [*votes.values(), 0, 0]  # there may be fewer than two answers
            lead = int(counts[0] - counts[1])
            left -= wave
        root.details["votes"] = votes
        return by_vote(branches, votes, n)
