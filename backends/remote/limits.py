"""Rate limits, and the token counts that they need."""

import asyncio
import concurrent.futures
import logging
import threading
import time
from collections.abc import Callable

_BURST_SECONDS = 1.0  # some APIs enforce a minute's limit over windows this short
_RECHECK_SECONDS = 0.1
_TIKTOKEN_SECONDS = 10.0


class RateLimiter:
    """Spaces out work to an average rate, first come first served."""

    def __init__(self, per_minute: float | None) -> None:
        self._seconds_each = 60 / per_minute if per_minute else 0.0
        self._paid_until = self._refunded = 0.0

    async def acquire(self, amount: int) -> None:
        if not self._seconds_each:
            return
        now = time.monotonic()
        start = max(self._paid_until, now - _BURST_SECONDS)
        self._paid_until = start + amount * self._seconds_each
        try:
            await self._wait(start - now)
        except asyncio.CancelledError:
            self.refund(amount)
            raise

    def refund(self, amount: int) -> None:
        self._paid_until -= amount * self._seconds_each
        self._refunded += amount * self._seconds_each

    async def _wait(self, seconds: float) -> None:
        """Less whatever those ahead give back meanwhile: most replies are far shorter than their limit."""
        due = time.monotonic() + seconds + self._refunded
        while (left := due - self._refunded - time.monotonic()) > 0:
            await asyncio.sleep(min(left, _RECHECK_SECONDS))


def estimate_tokens(text: str) -> int:
    return -(-len(text.encode()) // 4)


async def load_tiktoken(model: str) -> Callable[[str], int]:
    """A token counter for an OpenAI model, or the estimate if its vocabulary cannot be had."""
    loaded: concurrent.futures.Future[Callable[[str], int]] = concurrent.futures.Future()
    loaded.set_running_or_notify_cancel()

    def load() -> None:
        try:
            import tiktoken

            try:
                encoding = tiktoken.encoding_for_model(model)
            except KeyError:  # a deployment's name, or a model newer than tiktoken
                encoding = tiktoken.get_encoding("o200k_base")
            loaded.set_result(lambda text: len(encoding.encode_ordinary(text)))
        except Exception as error:
            loaded.set_exception(error)

    # Its download has no time limit, and an executor's thread would hold up the interpreter's exit.
    threading.Thread(target=load, name="forkpoint-tiktoken", daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(loaded), _TIKTOKEN_SECONDS)
    except Exception as error:
        logging.getLogger("forkpoint").warning("tiktoken did not load (%r); counting 4 bytes a token.", error)
        return estimate_tokens
