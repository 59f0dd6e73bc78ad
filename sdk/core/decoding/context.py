"""What the sequences of one call share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from forkpoint.core.contracts.backend import Capabilities
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.request.tools import ReplyFormat
from forkpoint.core.results.sample import Chunk
from forkpoint.core.results.trace import RANKS, Trace
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling


@dataclass
class GenerationContext:
    capabilities: Capabilities
    ledger: Ledger
    max_tokens: int
    reply: ReplyFormat = field(default_factory=ReplyFormat)
    top_logprobs: int = 0
    """How many alternatives of each token the caller asked for."""
    search_ranks: int = 0
    """How many the search reads."""
    search_reads_logprobs: bool = False
    has_one_branch: bool = False
    """Whether no fork will ever want a window that one sequence has passed."""
    unsteered: Sampling = NEUTRAL
    """The settings for tool calls and typed output, and for the choice to make a call."""
    trace: Trace | None = None
    emit: Callable[[Chunk], None] | None = None
    details: dict[str, Any] = field(default_factory=dict)
    """For the search to fill, and the result to show."""

    @functools.cached_property
    def kept_ranks(self) -> int:
        """How many alternatives to keep with each token."""
        return max(self.top_logprobs, self.search_ranks)

    @functools.cached_property
    def reads_records(self) -> bool:
        """Whether the caller or the search reads the logprobs that are kept with a token."""
        return self.kept_ranks > 0 or self.search_reads_logprobs

    @functools.cached_property
    def recorded_ranks(self) -> int:
        """The window to ask for, whatever the rules need."""
        if not self.capabilities.ranks:
            return 0
        for_logprob = 1 if self.search_reads_logprobs else 0
        for_trace = RANKS if self.trace else 0
        return max(self.kept_ranks, for_logprob, for_trace)
