"""CoT-decoding (Wang & Zhou 2024): a model is surer of an answer that it has reasoned its way to.

It costs one request for the first window, and then one for each path, all at once.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import AnyRule
from forkpoint.core.results.sample import SampleToken
from forkpoint.core.search.branch import Branch
from forkpoint.core.search.search import together
from forkpoint.core.settings import Count
from forkpoint.strategies.answers import find_answer
from forkpoint.strategies.answers.votes import Poll, by_vote, read_answers, tally
from forkpoint.strategies.rules.sample import Greedy
from forkpoint.strategies.searches.diverse import Diverse


@dataclass(frozen=True, kw_only=True)
class Cot(Poll):
    """Decode greedily from each of the likeliest first tokens, and trust the surest answer."""

    name = "cot"

    width: Count = 10
    aggregate: bool = True
    """Sum the scores of the paths that share an answer. Otherwise the best path alone decides."""

    @property
    def needs(self) -> Needs:
        return Needs(ranks=max(self.width, 2), prefill=True)

    @property
    def watches(self) -> int:
        return 2

    def rules_for(self, rules: Sequence[AnyRule]) -> Sequence[AnyRule]:
        return self.unless_reshaped(rules, Greedy())

    async def run(self, root: Branch, n: int) -> Sequence[Branch]:
        width = self.breadth(n)
        step = await root.peek(width)
        paths = Diverse(candidates=width, temperature=0).openings(root, step, width) if step else []
        paths = await together(path.extend() for path in paths or [root.fork()])
        await read_answers(paths, self.answer)
        for path in paths:
            path.score = self._margin(path)

        votes = tally((path.answer, path.score or 0) for path in paths)
        if not self.aggregate:
            best = {
                answer: max(path.score or 0 for path in paths if path.answer == answer) for answer in votes
            }
            votes = tally(best.items())
        root.details["votes"] = votes
        ranked = by_vote(paths, votes, n)
        if len(ranked) < n:
            root.note("fallback", f"There were only {len(ranked)} paths, so some samples repeat.")
        repeats = itertools.islice(itertools.cycle(ranked), n - len(ranked))
        return ranked + [path.fork() for path in repeats]

    def _margin(self, path: Branch) -> float | None:
        """Δ: the mean of p1 − p2 over the tokens that spell the answer."""
        sample = path.sample()
        found = find_answer(sample.text, self.answer)
        if found is None:
            return None
        margins = []
        start = 0
        for token in sample.tokens:
            if token.channel != "answer":
                continue
            end = start + len(token.text)
            if start < found.span.stop and end > found.span.start and token.top_logprobs:
                margins.append(_lead(token))
            start = end
        return statistics.fmean(margins) if margins else None


def _lead(token: SampleToken) -> float:
    likeliest, *runners_up = [math.exp(logprob) for _, logprob in token.top_logprobs[:2]]
    return likeliest - max(runners_up, default=0.0)
