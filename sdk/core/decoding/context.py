"""What the branches of one call share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from forkpoint.core.contracts.backend import Capabilities
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.results.sample import Chunk
from forkpoint.core.results.trace import RANKS, Trace
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling


@dataclass(slots=True)
class Call:
    capabilities: Capabilities
    ledger: Ledger
    max_tokens: int
    top_logprobs: int = 0
    """As the caller asked."""
    watched_ranks: int = 0
    """Kept with each token, for the caller or the search."""
    unsteered: Sampling = NEUTRAL
    """The settings for what is not prose."""
    trace: Trace | None = None
    emit: Callable[[Chunk], None] | None = None

    details: dict[str, Any] = field(default_factory=dict)
    """For the search to fill, and the result to show."""

    @property
    def recorded_ranks(self) -> int:
        """The window to ask for, whatever the rules need."""
        return max(self.watched_ranks, RANKS if self.trace and self.capabilities.ranks else 0)
