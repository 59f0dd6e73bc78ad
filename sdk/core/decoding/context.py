"""What the sequences of one call share."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from forkpoint.core.contracts.backend import Capabilities, Cursor, Needs
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.results.trace import RANKS, Trace
from forkpoint.core.sampling.distribution import Sampling


@dataclass
class SharedState:
    capabilities: Capabilities
    ledger: Ledger
    max_tokens: int
    unsteered: Sampling
    """The settings for the tokens that no rule steers."""
    top_logprobs: int
    """How many alternatives of each token the caller asked for."""
    search_ranks: int
    """How many alternatives of each token the search reads."""
    search_reads_logprobs: bool
    has_one_branch: bool
    """True if no fork will ever want a window that the sequence has passed."""
    trace: Trace | None
    verify: Callable[[Needs], Awaitable[Capabilities]]
    """Has the backend verify needs that only an objection has brought up."""
    reopen: Callable[[Sequence[str]], Awaitable[Cursor]]
    """Opens the prompt again, with a reminder of why each try so far was rejected."""
    details: dict[str, Any] = field(default_factory=dict)
    """What the search reports in the result's `details`."""

    @functools.cached_property
    def kept_ranks(self) -> int:
        """How many alternatives to keep with each token."""
        return max(self.top_logprobs, self.search_ranks)

    @functools.cached_property
    def records_windows(self) -> bool:
        """Whether the caller, the search or the trace reads the window of every token."""
        return self.kept_ranks > 0 or self.trace is not None

    @functools.cached_property
    def recorded_ranks(self) -> int:
        """The window that the caller, the search and the trace read, whatever the rules need."""
        if not self.capabilities.ranks:
            return 0
        for_logprob = 1 if self.search_reads_logprobs else 0
        for_trace = RANKS if self.trace else 0
        return max(self.kept_ranks, for_logprob, for_trace)
