"""Noticing that a server has another model. One reply must never be written by two."""

from forkpoint.backends.remote.discovery.detect import ListedModel, still_serves
from forkpoint.backends.remote.wire.route import Route
from forkpoint.core.errors import BackendError


class ModelWatch:
    def __init__(self, route: Route, listed: ListedModel | None) -> None:
        """`listed` is the server's entry for the model, if a change would show nowhere else."""
        self.is_outdated = False
        """Whether the server may have another model, so that the next call must discover it anew."""
        self._route = route
        self._listed = listed
        self._is_swapped = False
        """Whether the server no longer lists the model, so that no call under way may go on."""
        self._first_name: str | None = None
        self._checked_after = self._count_interruptions()

    async def check(self) -> None:
        """Ask whether the server still lists the same model."""
        interruptions = self._count_interruptions()
        if self._listed and not await still_serves(self._route.endpoint, self._listed):
            self._is_swapped = True
            self.is_outdated = True
        self._checked_after = interruptions

    async def check_after_interruption(self) -> None:
        """Check if there has been a fault since the last check, or a pause that could hide a restart."""
        if self._listed and self._checked_after != self._count_interruptions():
            await self.check()

    def require_same_model(self) -> None:
        if self._is_swapped:
            raise model_changed(self._route.model)

    def is_new_name(self, name: str) -> bool:
        """Whether a reply names another model than the first reply did."""
        self._first_name = self._first_name or name
        if name != self._first_name and self._route.endpoint.settings.model is None:
            self.is_outdated = True
        return name != self._first_name

    def _count_interruptions(self) -> int:
        """A pause matters only for prompts of ids, which another model would read without complaint."""
        endpoint = self._route.endpoint
        return endpoint.faults + (endpoint.count_pauses() if self._route.prefill == "ids" else 0)


def model_changed(old_name: str) -> BackendError:
    return BackendError(
        f"The server's model is no longer {old_name:.200}, which this call began with. "
        "The error's `partial` has what it wrote. Call again for a whole reply of one model."
    )
