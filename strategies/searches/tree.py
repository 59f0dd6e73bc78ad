"""Rollouts that branch where the model was unsure: EPTree, from TreeRL (Hou et al. 2025).

A shared prefix is generated once. Under plain sampling it costs one request for each leaf.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.search.branch import Branch
from forkpoint.core.search.search import Search, together
from forkpoint.core.settings import Count

ForkPoint = tuple[Branch, int]


@dataclass(frozen=True, kw_only=True)
class Tree(Search):
    """Sample some roots, then fork each at its most surprising tokens."""

    name = "tree"
    default_n = 30

    roots: Count | None = None
    """By default as many as reach n leaves in one round."""
    forks: Count = 2
    """Positions in each tree, in each round."""
    children: Count = 2
    """Fresh completions from each position."""

    @property
    def needs(self) -> Needs:
        return Needs(ranks=1, prefill=True)

    async def run(self, root: Branch, n: int) -> Sequence[Branch]:
        roots = min(n, self.roots or math.ceil(n / (1 + self.forks * self.children)))
        trees, leaves, used = [[root.fork()] for _ in range(roots)], list[Branch](), set[ForkPoint]()
        sprouts = [tree[0] for tree in trees]
        while sprouts:
            for index, sprout in enumerate(sprouts, len(leaves)):
                sprout.publish(index)
            leaves += await together(sprout.extend() for sprout in sprouts)

            # Every tree's best position comes first, should there be room for only some.
            points = [(rank, tree, it) for tree in trees for rank, it in enumerate(self._points(tree, used))]
            wanted = (it for it in sorted(points, key=lambda it: it[0]) for _ in range(self.children))
            sprouts = []
            for _, tree, (branch, position) in itertools.islice(wanted, n - len(leaves)):
                used.add((branch, position))
                sprouts.append(branch.fork(at=position))
                tree.append(sprouts[-1])
            if not points:  # the outputs are too short to branch any further
                sprouts = [root.fork() for _ in range(n - len(leaves))]
        return leaves

    def _points(self, tree: list[Branch], used: set[ForkPoint]) -> list[ForkPoint]:
        scored = [
            (it, (branch, at))
            for branch in tree
            for at, it in _surprisals(branch)
            if (branch, at) not in used
        ]
        return [point for _, point in heapq.nlargest(self.forks, scored, key=lambda it: it[0])]


def _surprisals(branch: Branch) -> Iterator[tuple[int, float]]:
    """A branch's first token is left out, since a fork there would only be another sibling."""
    for position in range(branch.fork_position + 1, len(branch.tokens)):
        kept = branch.tokens[position]
        if kept.origin == "sampled" and kept.logprob is not None and branch.can_fork_at(position):
            yield position, -kept.logprob
