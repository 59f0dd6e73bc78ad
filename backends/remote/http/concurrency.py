"""How many drafts may be open at once. The number comes down when the server says that it is full."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from forkpoint.backends.remote.http.errors import ServerFullError

_CALM_REQUESTS = 16  # that must end well before the limit grows again


class ConcurrencyLimit:
    """A semaphore whose size is halved when the server is full, and grows back while it is not."""

    def __init__(self, most: int) -> None:
        self.limit = most
        self._most = most
        self._permits = asyncio.Semaphore(most)
        self._withheld = 0
        """How many permits are kept back from the semaphore. It is short of its aim while they are in use."""
        self._open = 0
        self._calm_requests = 0
        self._cuts = 0

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        await self._permits.acquire()
        while self._withheld < self._most - self.limit:
            self._withheld += 1
            await self._permits.acquire()
        self._open += 1
        cuts_before = self._cuts
        is_calm = True
        try:
            yield
        except ServerFullError:
            is_calm = False
            if self._cuts == cuts_before:  # requests that were open together count as one failure
                self._cut()
            raise
        finally:
            self._open -= 1
            self._permits.release()
            if is_calm and self.limit < self._most:
                self._grow()

    def _cut(self) -> None:
        self.limit = max(1, min(self.limit, self._open) // 2)
        self._calm_requests = 0
        self._cuts += 1

    def _grow(self) -> None:
        self._calm_requests += 1
        if self._calm_requests < _CALM_REQUESTS:
            return
        self._calm_requests = 0
        self.limit = min(self._most, self.limit + max(1, self.limit // 2))
        while self._withheld > self._most - self.limit:
            self._withheld -= 1
            self._permits.release()
