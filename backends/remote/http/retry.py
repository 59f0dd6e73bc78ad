"""The one retry policy. Every request that is worth repeating goes through `Retries.run`."""

from collections.abc import Awaitable, Callable
from typing import NoReturn, TypeVar, cast

import tenacity

from forkpoint.backends.remote.http.errors import MinuteLimitError, RetryableError
from forkpoint.core.errors import BackendError

T = TypeVar("T")

_MOST_GROWTH = 32  # of the backoff, as a multiple of the first
_MINUTE_PATIENCE = 4  # times the usual backoff, so that the default retries outlast a minute


class Retries:
    """Retries one piece of work. Its failures in a row are counted across streams, and so stay bounded."""

    def __init__(
        self, max_retries: int, first_wait: float, on_fault: Callable[[RetryableError], None]
    ) -> None:
        self.failures = 0
        self._max_retries = max_retries
        self._backoff = tenacity.wait_random_exponential(first_wait, max=_MOST_GROWTH * first_wait)
        self._on_fault = on_fault

    async def run(self, attempt: Callable[[], Awaitable[T]], after: RetryableError | None = None) -> T:
        """Await `attempt` until it succeeds, or fails in a way that would not pass.

        Args:
            after: The fault that broke the stream of an earlier attempt. It counts as the first failure.

        Raises:
            BackendError: If the work has failed more often than `max_retries` allows.
        """
        unhandled = [after] if after else []

        async def next_attempt() -> T:
            if unhandled:
                raise unhandled.pop()
            return await attempt()

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(RetryableError),
            after=self._count,
            stop=tenacity.stop_after_attempt(self._max_retries + 1),
            wait=self._wait,
            retry_error_callback=_give_up,
        )
        return await retrying(next_attempt)

    def _count(self, state: tenacity.RetryCallState) -> None:
        self.failures += 1
        state.attempt_number = self.failures  # `stop` and `wait` then go by the count that outlives a stream
        self._on_fault(_fault_of(state))

    def _wait(self, state: tenacity.RetryCallState) -> float:
        fault = _fault_of(state)
        is_last = self.failures > self._max_retries
        if is_last or (fault.wait == 0 and self.failures == 1):
            return 0
        if isinstance(fault, MinuteLimitError) and fault.wait is None:
            return _MINUTE_PATIENCE * self._backoff(state)
        return max(self._backoff(state), fault.wait or 0)


def _fault_of(state: tenacity.RetryCallState) -> RetryableError:
    assert state.outcome is not None
    return cast(RetryableError, state.outcome.exception())


def _give_up(state: tenacity.RetryCallState) -> NoReturn:
    fault = _fault_of(state)
    advice = f"Gave up after {state.attempt_number} attempts; try later, or raise max_retries."
    raise BackendError(f"{fault} {advice}", fault.status, fault.wait) from None
