"""Rollouts that branch where the model was unsure: EPTree, from TreeRL (Hou et al. 2025).

A shared prefix is generated once. Under plain sampling it costs one request for each leaf.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.search.branch import Branch
from forkpoint.core.search.search import Search, together
from forkpoint.core.settings import Count


class ForkPoint(NamedTuple):
    branch: Branch
    position: int


class _Candidate(NamedTuple):
    rank: int
    """The candidate's place among the most surprising points of its tree."""
    tree: list[Branch]
    point: ForkPoint


@dataclass(frozen=True, kw_only=True)
class Tree(Search):
    """Sample some roots, then fork each at its most surprising tokens."""

    name = "tree"
    default_n = 30

    roots: Count | None = None
    """The number of trees. The default is as many as reach n leaves in one round."""
    forks: Count = 2
    """Positions in each tree, in each round."""
    children: Count = 2
    """Fresh completions from each position."""

    @property
    def needs(self) -> Needs:
        return Needs(ranks=1, prefill=True)

    async def run(self, root: Branch, n: int) -> Sequence[Branch]:
        roots = min(n, self.roots or math.ceil(n / (1 + self.forks * self.children)))
        trees = [[root.fork()] for _ in range(roots)]
        leaves = list[Branch]()
        used = set[ForkPoint]()
        frontier = [tree[0] for tree in trees]
        while frontier:
            for index, branch in enumerate(frontier, len(leaves)):
                branch.publish(index)
            leaves += await together(branch.extend() for branch in frontier)

            candidates = self._candidates(trees, used)
            wanted = (candidate for candidate in candidates for _ in range(self.children))
            frontier = []
            for _, tree, point in itertools.islice(wanted, n - len(leaves)):
                used.add(point)
                fork = point.branch.fork(at=point.position)
                tree.append(fork)
                frontier.append(fork)
            if not candidates:  # the outputs are too short to branch any further
                frontier = [root.fork() for _ in range(n - len(leaves))]
        return leaves

    def _candidates(self, trees: list[list[Branch]], used: set[ForkPoint]) -> list[_Candidate]:
        """Every tree's best point comes first, should there be room for only some."""
        candidates = []
        for tree in trees:
            for rank, point in enumerate(self._most_surprising(tree, used)):
                candidates.append(_Candidate(rank, tree, point))
        return sorted(candidates, key=lambda candidate: candidate.rank)

    def _most_surprising(self, tree: list[Branch], used: set[ForkPoint]) -> list[ForkPoint]:
        surprisals = {}
        for branch in tree:
            for position, surprisal in _surprisals(branch):
                surprisals[ForkPoint(branch, position)] = surprisal
        unused = [point for point in surprisals if point not in used]
        return heapq.nlargest(self.forks, unused, key=surprisals.__getitem__)


def _surprisals(branch: Branch) -> Iterator[tuple[int, float]]:
    """A branch's first token is left out, since a fork there would only be another sibling."""
    for position in range(branch.fork_position + 1, len(branch.tokens)):
        kept = branch.tokens[position]
        if kept.channel == "reasoning":
            branch.note("unsteered_reasoning", "The server sends reasoning apart, so tree cannot fork in it.")
        if kept.origin == "sampled" and branch.can_fork_at(position) and kept.logprob is not None:
            yield position, -kept.logprob
