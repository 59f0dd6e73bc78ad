"""Searches: async functions over branches, which fork, extend, score and pick."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from forkpoint.core.contracts.backend import Capabilities, Needs
from forkpoint.core.contracts.rule import AnyRule
from forkpoint.core.plan.rules import UnsupportedStrategyError, plan_rules
from forkpoint.core.search.branch import Branch
from forkpoint.core.settings import Settings

T = TypeVar("T")


class Search(Settings, ABC):
    """Decides which branches to grow and which to return. Subclass it as a frozen dataclass, like a rule.

    Example:
        >>> import forkpoint as fp
        >>> from forkpoint.testing import ToyBackend, ToyModel
        >>> class Shortest(fp.Search):
        ...     async def run(self, root, n):
        ...         branches = await fp.together(root.fork().extend() for _ in range(8 * n))
        ...         return sorted(branches, key=lambda branch: len(branch.text))[:n]
        >>> with fp.connect_blocking(ToyBackend(ToyModel.random())) as llm:
        ...     first, second = llm.generate("x", strategy=Shortest(), n=2, max_tokens=8).samples
        >>> len(first.text) <= len(second.text)
        True
    """

    name: ClassVar[str] = ""
    default_n: ClassVar[int] = 1

    @property
    def needs(self) -> Needs:
        return Needs()

    def runs_on(self, offered: Capabilities) -> bool:
        return not offered.lacks(self.needs)

    @property
    def watches(self) -> int:
        """How many ranks it reads in each kept token's `top_logprobs`."""
        return 0

    @property
    def reads_logprobs(self) -> bool:
        """Whether the search reads each kept token's `logprob`. A search that needs ranks is assumed to."""
        return self.needs.ranks > 0

    def breadth(self, n: int) -> int:
        """How many branches it may run to return `n`. Budgets and limits go by this."""
        return n

    async def fall_back(self, root: Branch, n: int) -> Sequence[Branch]:
        """Called instead of `run` on a backend that it does not run on."""
        offered = root.capabilities
        lacking = " and ".join(offered.lacks(self.needs))
        raise UnsupportedStrategyError(f"{self.title()} needs {lacking}, which this backend lacks.", offered)

    def rules_for(self, rules: Sequence[AnyRule]) -> Sequence[AnyRule]:
        """The rules that its branches follow, given those listed beside it."""
        return rules

    @staticmethod
    def unless_reshaped(rules: Sequence[AnyRule], default: AnyRule) -> Sequence[AnyRule]:
        """Add a search's own way of sampling to the rules, unless one of the rules already reshapes."""
        return rules if any(rule.uses("reshape") for rule in rules) else [*rules, default]

    @abstractmethod
    async def run(self, root: Branch, n: int) -> Sequence[Branch]:
        """Return `n` finished branches, the best first."""


@dataclass(frozen=True)
class Independent(Search):
    """n samples that know nothing of each other: the search when none is named."""

    async def run(self, root: Branch, n: int) -> Sequence[Branch]:
        return await finish_all([root.fork() for _ in range(n)])


@dataclass(frozen=True, slots=True)
class Strategy:
    search: Search
    rules: Sequence[AnyRule]

    @property
    def needs(self) -> Needs:
        return plan_rules(self.search.rules_for(self.rules)).needs | self.search.needs

    def runs_on(self, capabilities: Capabilities) -> bool:
        """Whether the strategy can run on such a backend, exactly or by a fallback."""
        search_runs = self.search.runs_on(capabilities)
        has_own_fallback = type(self.search).fall_back is not Search.fall_back
        try:
            plan_rules(self.search.rules_for(self.rules) if search_runs else self.rules, capabilities)
        except UnsupportedStrategyError:
            return False
        return search_runs or has_own_fallback


async def finish_all(branches: Sequence[Branch]) -> list[Branch]:
    """Publish the branches as the samples, and run them to their ends, all at once."""
    for index, branch in enumerate(branches):
        branch.publish(index)
    return await together(branch.extend() for branch in branches)


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run concurrently. The first failure cancels the rest, waits for them, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in work]
    except BaseExceptionGroup as failures:
        failure = failures.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise failure
