"""What a request must wait for and pay: a slot, the rate limits, and its call's budget."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field

from forkpoint.backends import telemetry
from forkpoint.core.contracts.ledger import Ledger

_BURST_SECONDS = 1.0  # some APIs enforce a minute's limit over windows this short
_RECHECK_SECONDS = 0.1


@dataclass(slots=True, eq=False)
class _Waiter:
    due: float


class RateLimiter:
    """Spaces out work to an average rate, first come first served."""

    def __init__(self, per_minute: float | None = None) -> None:
        self._seconds_each = 60 / per_minute if per_minute else 0.0
        self._paid_until = 0.0
        self._waiters: list[_Waiter] = []

    async def acquire(self, amount: int) -> None:
        if not self._seconds_each:
            return
        waiter = _Waiter(due=max(self._paid_until, time.monotonic() - _BURST_SECONDS))
        self._paid_until = waiter.due + amount * self._seconds_each
        self._waiters.append(waiter)
        try:
            await self._wait(waiter)
        except asyncio.CancelledError:
            behind = self._waiters[self._waiters.index(waiter) :]
            self._move_up(behind, amount)
            raise
        finally:
            self._waiters.remove(waiter)

    def refund(self, amount: int) -> None:
        """Give back what was acquired and not used: most replies are far shorter than their limit."""
        self._move_up(self._waiters, amount)

    def _move_up(self, waiters: list[_Waiter], amount: int) -> None:
        seconds = amount * self._seconds_each
        self._paid_until -= seconds
        for waiter in waiters:
            waiter.due -= seconds

    async def _wait(self, waiter: _Waiter) -> None:
        while (seconds_left := waiter.due - time.monotonic()) > 0:
            await asyncio.sleep(min(seconds_left, _RECHECK_SECONDS))


@dataclass(slots=True)
class Booking:
    """A request's place in the budget. Whoever makes the request fills in what it cost."""

    length: int
    """How many tokens it may ask for."""
    prompt_tokens: int
    cached_tokens: int = 0
    drafted: int = 0
    unseen: int = 0


@dataclass(frozen=True, slots=True)
class Rates:
    """Shared by all calls on one backend."""

    requests: RateLimiter = field(default_factory=RateLimiter)
    tokens: RateLimiter = field(default_factory=RateLimiter)

    @asynccontextmanager
    async def book(self, ledger: Ledger, prompt_tokens: int, length: int) -> AsyncIterator[Booking]:
        """Wait until a request may be sent, and refund on every way out what it did not use.

        Raises:
            Halt: If the call's budget has no room for it.
        """
        booking = await self._admit(ledger, prompt_tokens, length)
        booked = prompt_tokens + booking.length
        with telemetry.span("forkpoint request") as span:
            try:
                yield booking
            finally:
                unused_prompt = 0 if booking.prompt_tokens else prompt_tokens  # the request was refused
                self.tokens.refund(unused_prompt + max(0, length - booking.drafted))
                ledger.close_request(
                    booked, booking.prompt_tokens, booking.cached_tokens, booking.drafted, booking.unseen
                )
                if span:
                    span.set_attribute("gen_ai.request.max_tokens", booking.length)
                    output_tokens = booking.drafted + booking.unseen
                    telemetry.describe_request(
                        span, booking.prompt_tokens, booking.cached_tokens, output_tokens
                    )

    async def _admit(self, ledger: Ledger, prompt_tokens: int, length: int) -> Booking:
        with ExitStack() as if_never_sent:
            await self.requests.acquire(1)
            if_never_sent.callback(self.requests.refund, 1)
            await self.tokens.acquire(prompt_tokens + length)
            if_never_sent.callback(self.tokens.refund, prompt_tokens + length)
            allowed = await ledger.open_request(prompt_tokens, length)
            if_never_sent.pop_all()
        return Booking(allowed, prompt_tokens)
