"""Carries a reply over a server's faults, and never over a change of its model."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar

from forkpoint.backends.remote.discovery.server import Server
from forkpoint.backends.remote.discovery.watch import model_changed
from forkpoint.backends.remote.http.errors import RetryableError, UnreadableOutputError
from forkpoint.backends.remote.http.retry import Retries
from forkpoint.core.contracts.ledger import Ledger

T = TypeVar("T")

_HEALTHY_STREAM = 256  # tokens; a proxy that cuts every long stream is no outage, and starts no count


class Resumer:
    """The faults of one cursor. They count alike before a stream's first token and after it."""

    def __init__(self, server: Server, ledger: Ledger, parent: Resumer | None = None) -> None:
        settings = server.endpoint.settings
        self._server = server
        self._ledger = ledger
        self._retries = Retries(settings.max_retries, settings.retry_wait, self.begin_outage)
        self._broken_by: RetryableError | None = None
        self._model: str | None = parent._model if parent else None
        """The model that wrote the output, as its replies name it."""
        self._models_in_call: set[str] = parent._models_in_call if parent else set()

    def fork(self) -> Resumer:
        return Resumer(self._server, self._ledger, self)

    async def open(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Retry `attempt`, which sends a request and reads its first steps."""

        async def noted_attempt() -> T:
            if isinstance(self._ledger.outages.get(self), UnreadableOutputError):
                self._ledger.note(
                    "redrawn", "The server failed on what the model wrote, so it was drawn again."
                )
            return await attempt()

        broken_by = self._broken_by
        self._broken_by = None
        if broken_by is None:
            self._retries.failures = 0  # the draft before this one ended well
        opened = await self._retries.run(noted_attempt, after=broken_by)
        self.end_outage()
        return opened

    def resume_after(self, fault: RetryableError, progress: int) -> None:
        """A stream broke off after `progress` tokens. The next `open` counts that, and backs off first."""
        self._broken_by = fault
        if progress >= _HEALTHY_STREAM:
            self._retries.failures = 0

    def begin_outage(self, fault: RetryableError) -> None:
        """Should the call end before the outage does, it raises this fault."""
        self._ledger.outages[self] = fault
        self._ledger.last_fault = fault
        self._server.endpoint.record_fault(fault)

    def end_outage(self) -> None:
        self._ledger.outages.pop(self, None)

    def require_same_model(self, name: str | None) -> None:
        """Check that a reply keeps to one model. The model may differ between replies, as behind a router."""
        if name is None or name == self._model:
            return
        if self._server.watch.is_new_name(name):
            self._ledger.model = name
        if self._model is not None:
            raise model_changed(self._model)
        self._model = name
        self._models_in_call.add(name)
        if len(self._models_in_call) > 1:
            self._ledger.note("mixed_models")
