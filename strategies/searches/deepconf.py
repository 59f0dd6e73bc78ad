"""Online DeepConf (Fu et al. 2025): a vote weighted by confidence, which drops weak traces early.

It needs logprobs but no prefill, and costs one request for each trace.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import AnyRule, Rule
from forkpoint.core.contracts.run import Run, Stop
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.search.branch import Branch
from forkpoint.core.search.search import together
from forkpoint.core.settings import Count, Mass, NonNegative
from forkpoint.strategies.answers.votes import Poll, by_vote, read_answers, tally
from forkpoint.strategies.rules.sample import Sample


@dataclass(frozen=True, kw_only=True)
class DeepConf(Poll):
    """Vote by confidence, and drop a trace as soon as its confidence sags."""

    name = "deepconf"

    width: Count = 32
    warmup: Count = 16
    """Traces that run to their ends and set the threshold. Later ones run this many at a time."""
    keep: Mass = 0.9
    """The share of the warm-up that is above the threshold."""
    window: Count = 2048
    """Tokens over which confidence is averaged. A shorter trace is never dropped midway."""
    ranks: Count = 20
    consensus: Mass = 0.95
    min_voters: Count = 4

    # Unless a rule beside the search reshapes.
    temperature: NonNegative = 0.6
    top_p: Mass = 0.95

    @property
    def needs(self) -> Needs:
        return Needs(ranks=self.ranks)

    @property
    def watches(self) -> int:
        return self.ranks

    def rules_for(self, rules: Sequence[AnyRule]) -> Sequence[AnyRule]:
        return self.unless_reshaped(rules, Sample(temperature=self.temperature, top_p=self.top_p))

    async def run(self, root: Branch, n: int) -> Sequence[Branch]:
        width = self.breadth(n)
        whole = await self._traces(root, root.rules, min(width, max(self.warmup, n)))
        await read_answers(whole, self.answer)
        scores = [trace.score for trace in whole if trace.score is not None and not trace.was_cut_off]
        watch = _Watch(float(np.quantile(scores or [0], 1 - self.keep)), self.window, self.ranks)
        voters = [trace for trace in whole if (trace.score or 0) >= watch.threshold]
        drawn = len(whole)

        while drawn < width and not self._agree(voters) and not whole[-1].was_cut_off:
            wave = await self._traces(root, [*root.rules, watch], min(self.warmup, width - drawn))
            survivors = [trace for trace in wave if not watch.drops(trace)]
            whole = whole + survivors
            voters = voters + survivors
            drawn = drawn + len(wave)
            await read_answers(whole, self.answer)

        votes = _weighed(voters)
        majority = tally((trace.answer, 1) for trace in whole)
        root.details.update(
            votes=votes, majority=majority, threshold=watch.threshold, dropped=drawn - len(whole)
        )
        return by_vote(whole, votes or majority, n)

    async def _traces(self, root: Branch, rules: Sequence[AnyRule], count: int) -> list[Branch]:
        traces = await together(root.fork(rules).extend() for _ in range(count))
        for trace in traces:
            trace.score = self._lowest_group(trace)
        return traces

    def _lowest_group(self, trace: Branch) -> float | None:
        running = np.cumsum(
            [0.0, *(_confidence(kept, self.ranks) for kept in trace.tokens if kept.top_logprobs)]
        )
        if size := min(self.window, len(running) - 1):
            return float((running[size:] - running[:-size]).min() / size)
        if trace.tokens:
            trace.note("no_logprobs", "A trace came without logprobs, so it had no confidence.")
        return None

    def _agree(self, voters: Sequence[Branch]) -> bool:
        weights = list(_weighed(voters).values())
        is_enough = sum(trace.answer is not None for trace in voters) >= self.min_voters
        return is_enough and max(weights, default=-1) >= self.consensus * sum(weights)


@dataclass(frozen=True)
class _Watch(Rule[list[float]]):
    """Stops a sample that loses confidence. The rule's state is the running sum of tokens' confidence."""

    reads_text = False

    threshold: float
    window: int
    ranks: int

    @property
    def needs(self) -> Needs:
        return Needs()  # the search has the alternatives kept with each token, and this rule only stops

    def start(self) -> list[float]:
        return [0.0]

    def review(self, kept: Kept, run: Run[list[float]]) -> Stop | None:
        sums = run.state
        if kept.top_logprobs:
            sums.append(sums[-1] + _confidence(kept, self.ranks))
        is_weak = (
            len(sums) > self.window and (sums[-1] - sums[-1 - self.window]) / self.window < self.threshold
        )
        return Stop() if is_weak else None

    def rewound(self, position: int, own: bool, run: Run[list[float]]) -> None:
        del run.state[1 + sum(bool(kept.top_logprobs) for kept in run.tokens) :]

    def drops(self, trace: Branch) -> bool:
        is_long = sum(bool(kept.top_logprobs) for kept in trace.tokens) >= self.window
        return is_long and (trace.score or 0) < self.threshold


def _confidence(kept: Kept, ranks: int) -> float:
    """C = −mean ln p over the top ranks. It is high where the runners-up are tiny."""
    return -statistics.fmean(logprob for _, logprob in kept.top_logprobs[:ranks])


def _weighed(voters: Sequence[Branch]) -> dict[str, float]:
    return tally((trace.answer, trace.score) for trace in voters if trace.score is not None)
