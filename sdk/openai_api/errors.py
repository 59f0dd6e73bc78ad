"""Errors in OpenAI's shape."""

from typing import Any

from forkpoint.core.errors import BackendError, CapabilityError, ConfigError, ContextLengthError


class Refusal(Exception):
    """A request that is answered with an error status."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        match error:
            case Refusal():
                return error
            case ContextLengthError():
                return cls(400, str(error), "context_length_exceeded")
            case ConfigError():
                return cls(400, str(error))
            case CapabilityError():
                return cls(400, str(error), "unsupported")
            case BackendError():
                # The backend's 401 or 404 is no fault of this caller's, and must not look like one.
                passed_on = {400: 400, 413: 413, 422: 400, 429: 429}
                return cls(passed_on.get(error.status or 0, 502), str(error), "backend_error")
        return cls(500, f"Forkpoint failed with {type(error).__name__}. Its log has the traceback.")

    @property
    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}
