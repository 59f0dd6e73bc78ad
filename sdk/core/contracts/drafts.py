"""A cursor for backends that draft many tokens at a time."""

from __future__ import annotations

import math
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Self

from forkpoint.core.contracts.backend import Ask, Cursor, Node
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import BackendError
from forkpoint.core.sampling.step import ALL, Step

_EMPTY_DRAFTS = 5  # in a row, each twice as long as the last, before giving up


@dataclass(slots=True)
class DraftLengthEstimator:
    """Chooses the length of a draft from the ones before it. It starts from typical values."""

    accepted: float = 8.0
    rejected: float = 1.0
    first_token_seconds: float = 0.1
    token_seconds: float = 0.02

    def length(self, use_clock: bool) -> int:
        """Long enough that a draft seldom runs out before it is rejected.

        A draft of c mean runs is used up with probability e^−c. That costs a round trip, while a long
        draft wastes tokens. So e^−c falls as a round trip gets dearer, counted in tokens.
        """
        round_trip = self.first_token_seconds / max(self.token_seconds, 1e-4) if use_clock else 5.0
        mean_run = 1 + self.accepted / self.rejected
        return math.ceil(mean_run * math.log(10 + 5 * round_trip))

    def time(self, seconds: float, first: bool) -> None:
        if first:
            self.first_token_seconds += 0.2 * (seconds - self.first_token_seconds)
        else:
            self.token_seconds += 0.05 * (seconds - self.token_seconds)


class DraftCursor(Cursor):
    """Reads on while the drafted token is the one taken. Any other token starts a new draft."""

    def __init__(
        self,
        prompt_text: str | None,
        prompt_ids: tuple[int, ...] | None,
        ledger: Ledger,
        draft_length: int | None = None,
    ) -> None:
        super().__init__(prompt_text, prompt_ids)
        self.ledger = ledger
        self._fixed_length = draft_length
        self._estimator = DraftLengthEstimator()
        self._steps: AsyncGenerator[Step, None] | None = None
        self._reads_at: tuple[Node, Ask] | None = None

    @abstractmethod
    def draft(self, ask: Ask, length: int) -> AsyncGenerator[Step, None]:
        """Up to `length` steps from this position, each following the draft of the one before."""

    def is_live(self, ask: Ask) -> bool:
        """Whether the open draft goes on from this very position."""
        return self._reads_at == (self.node, ask)

    def can_reuse(self, step: Step, ask: Ask) -> bool:
        # Skipping a step of a live draft would waste the rest of it.
        return not self.is_live(ask) and super().can_reuse(step, ask)

    async def fetch(self, ask: Ask) -> Step:
        step = None
        if self.is_live(ask):
            self._estimator.accepted += 1
            step = await self._read(first=False)
        elif self._reads_at is not None:
            self._estimator.rejected += 1
        if step is None:
            step = await self._start(ask)
        self._reads_at = (self.node.child(step.draft.token), ask) if step.draft else None
        return step

    def fork(self) -> Self:
        twin = super().fork()
        twin._steps = None
        twin._reads_at = None
        twin._estimator = DraftLengthEstimator()
        return twin

    async def release(self) -> None:
        await self._close_draft()

    async def _close_draft(self) -> None:
        steps = self._steps
        self._steps = None
        self._reads_at = None
        if steps is not None:
            await steps.aclose()

    async def _start(self, ask: Ask) -> Step:
        longest = max(1, ask.limit - self.position)
        if ask.sampling is None:
            length = 1
            longest = ALL  # its tokens are thrown away, so they do not count towards the limit
        elif ask.binding:
            length = longest
        else:
            # Where a draft ends changes which random numbers are used, so a seeded run ignores the clock.
            length = self._fixed_length or self._estimator.length(use_clock=not self.ledger.seeded)
        for attempt in range(_EMPTY_DRAFTS):  # a short draft can end inside its first character
            await self._close_draft()
            self._steps = self.draft(ask, min(length * 2**attempt, longest))
            step = await self._read(first=True)
            if step:
                return step
        raise BackendError(f"The server sent no usable token in {_EMPTY_DRAFTS} replies. Check its log.")

    async def _read(self, first: bool) -> Step | None:
        assert self._steps is not None
        started = time.monotonic()
        step = await anext(self._steps, None)
        self._estimator.time(time.monotonic() - started, first)
        return step
