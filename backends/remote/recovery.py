"""Carries a reply over a server's faults, and never over a change of its model."""

from __future__ import annotations

from forkpoint.backends.remote.faults import RetryableError, UnreadableOutputError
from forkpoint.backends.remote.server import Server
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import BackendError

_HEALTHY_STREAM = 256  # tokens; a proxy that cuts every long stream is no outage, and starts no count


class Recovery:
    """One cursor's faults. They count alike before a stream's first token and after it."""

    def __init__(self, server: Server, ledger: Ledger, parent: Recovery | None = None) -> None:
        self._server = server
        self._ledger = ledger
        self._backoff = server.endpoint.backoff()
        self._is_resuming = False
        """Whether a fault ended the last draft."""
        self._model: str | None = parent._model if parent else None
        """As the replies that wrote the output name it."""
        self._models_in_call: set[str] = parent._models_in_call if parent else set()

    def fork(self) -> Recovery:
        return Recovery(self._server, self._ledger, self)

    def begin_draft(self) -> None:
        if not self._is_resuming:
            self._backoff.failures = 0  # the draft before this one ended well
        self._is_resuming = False

    def begin_outage(self, fault: RetryableError) -> None:
        """Should the call end before the outage does, it raises this fault."""
        self._ledger.outages[self] = fault
        self._ledger.last_fault = fault
        self._server.endpoint.record_fault(fault)

    def end_outage(self) -> None:
        self._ledger.outages.pop(self, None)

    async def back_off(self, fault: RetryableError, is_midway: bool, progress: int) -> None:
        """Wait before the next request. The draft that broke off gave `progress` tokens."""
        if progress >= _HEALTHY_STREAM:
            self._backoff.failures = 0
        await self._backoff.wait(fault)
        self._is_resuming = is_midway
        if isinstance(fault, UnreadableOutputError):
            self._ledger.note("redrawn", "The server failed on what the model wrote, so it was drawn again.")

    async def require_same_server(self, was_not_found: bool = False) -> None:
        """A server that has been down may be back with another model, and other tokens for these ids."""
        server = self._server
        if server.may_have_restarted or was_not_found:
            await server.check_model()
        if server.is_swapped:
            raise _model_changed(server.route.model)

    def require_same_model(self, name: str | None) -> None:
        """One reply has one model. Between replies it may differ, as it does behind a router."""
        if name is None or name == self._model:
            return
        server = self._server
        server.reported_model = server.reported_model or name
        if name != server.reported_model:
            self._ledger.model = name
            server.is_outdated |= server.endpoint.settings.model is None
        if self._model is not None:
            raise _model_changed(self._model)
        self._model = name
        self._models_in_call.add(name)
        if len(self._models_in_call) > 1:
            self._ledger.note("mixed_models")


def _model_changed(old_name: str) -> BackendError:
    return BackendError(
        f"The server's model is no longer {old_name:.200}, which this call began with. "
        "The error's `partial` has what it wrote. Call again for a whole reply of one model."
    )
