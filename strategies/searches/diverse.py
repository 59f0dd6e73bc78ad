"""Samples that open differently, after Atropos (Nous Research).

It costs one request for the first window, and then one for each sample, all at once. Without logprobs or
prefill it falls back on `openings`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from forkpoint.core.contracts.backend import Capabilities, Needs
from forkpoint.core.contracts.rule import AnyRule
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.search.branch import Branch
from forkpoint.core.search.search import Search, finish_all, together
from forkpoint.core.settings import Count, Mass, Natural, NonNegative, Positive, Probability
from forkpoint.strategies.rules.sample import Sample
from forkpoint.strategies.searches.openings import DistinctOpenings


@dataclass(frozen=True, kw_only=True)
class Diverse(Search):
    """A different first token for each sample."""

    name = "diverse"
    default_n = 8

    candidates: Count = 20
    temperature: NonNegative = 1.0

    # For the rest of each sample, unless a rule beside the search reshapes.
    top_p: Mass = 0.3
    min_p: Probability = 0.5
    top_k: Natural = 0
    repetition_penalty: Positive = 1.05

    tries: Count = 8
    """The most draws for each sample, on average, on a backend without logprobs or prefill."""

    @property
    def needs(self) -> Needs:
        return Needs(ranks=self.candidates, prefill=True)

    @property
    def reads_logprobs(self) -> bool:
        return False  # it reads only the windows that it peeks at

    def rules_for(self, rules: Sequence[AnyRule]) -> Sequence[AnyRule]:
        shared = Sample.fields().keys() & self.fields().keys()
        return self.unless_reshaped(rules, Sample(**{name: getattr(self, name) for name in shared}))

    def runs_on(self, offered: Capabilities) -> bool:
        return bool(offered.ranks) and offered.prefill != "none"  # an emulated opening will do

    async def run(self, root: Branch, n: int) -> Sequence[Branch]:
        return await finish_all(await self._spread(root, n))

    async def fall_back(self, root: Branch, n: int) -> Sequence[Branch]:
        root.note("redrawn", "No first token can be chosen here, so diverse drew more and kept new openings.")
        rules = self._plain_rules(root)
        samplers = [rule.native for rule in rules if rule.native]
        is_greedy = any(sampling.temperature == 0 or sampling.top_k == 1 for sampling in samplers)
        redraws = n * (self.tries - 1)
        if is_greedy:  # only a bias changes such a draw, and then at the first try
            redraws = n - 1 if root.capabilities.biases_tokens else 0
        return await DistinctOpenings(root, rules, redraws).draw(n)

    async def _spread(self, branch: Branch, n: int) -> list[Branch]:
        """n branches that differ as early as they can."""
        step = await branch.peek(self.candidates)
        if step is None:  # a stop string, max_tokens or the budget has ended it
            if n > 1 and branch.finish_reason in ("stop", "length", "tool_calls"):
                branch.note("fallback", "The output ended before all the samples could differ.")
            return [branch.fork() for _ in range(n)]
        forks = self.openings(branch, step, n)
        if not forks:
            branch.note(
                "fallback", "The backend listed no token to open with, so the samples are independent."
            )
            rules = self._plain_rules(branch)
            return [branch.fork(rules) for _ in range(n)]
        if len(forks) == n:
            return forks

        # Too few candidates: share the samples out, and fork again at the next position.
        shares = [len(range(index, n, len(forks))) for index in range(len(forks))]
        crowded = [(fork, share) for fork, share in zip(forks, shares, strict=True) if share > 1]
        deeper = await together(self._spread(fork, share) for fork, share in crowded)
        return [fork for family in deeper for fork in family] + forks[len(crowded) :]

    def openings(self, branch: Branch, step: Step, n: int) -> list[Branch]:
        """Up to n forks, each with a different next token."""
        position = len(branch.tokens)
        forks = list[Branch]()
        for token in self._candidates(branch, step):
            fork = branch.fork()
            fork.choose(token, step)
            if len(fork.tokens) > position:  # else a rule has taken it back
                forks.append(fork)
            if len(forks) == n:
                break

        def openings() -> list[Token]:
            return [fork.tokens[position].token for fork in forks if len(fork.tokens) > position]

        for fork in forks:  # should a rule rewind this far later on, it must not borrow a sibling's opening
            fork.forbid(position, openings)
        return forks

    def _candidates(self, branch: Branch, step: Step) -> Iterator[Token]:
        """Drawn without replacement, with weights exp(logprob / temperature)."""
        excluded = branch.excluded(step)
        left: dict[Token, float] = {}
        for token, logprob in zip(step.tokens[: self.candidates], step.logprobs, strict=False):
            if token.kind == "text" and token.resumable and token not in excluded:
                left.setdefault(token, logprob)

        while left:
            gaps = np.array(list(left.values())) - max(left.values())
            token = list(left)[branch.rng.pick(np.exp(gaps / self.temperature)) if self.temperature else 0]
            del left[token]
            yield token

    def _plain_rules(self, branch: Branch) -> list[AnyRule]:
        """The narrow default for the rest would make samples that open by chance all alike."""
        rules = [rule for rule in branch.rules if rule not in self.rules_for(())]
        if not any(rule.uses("reshape") for rule in rules):
            given = {name: value for name, value in self.changed().items() if name in Sample.fields()}
            rules.append(Sample(**given))
        return rules
