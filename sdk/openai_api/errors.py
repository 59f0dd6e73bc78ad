"""Errors in the shapes of OpenAI's and Anthropic's APIs."""

from __future__ import annotations

import math
from typing import Any

from forkpoint.core.errors import BackendError, CapabilityError, ConfigError, ContextLengthError

_LONGEST_OBEYED_WAIT = 60  # seconds; told to wait longer, the official clients retry at once
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class Refusal(Exception):
    """A request that is answered with an error status. `wait` is the time until a retry may succeed."""

    def __init__(self, status: int, message: str, code: str | None = None, wait: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.wait = wait

    @classmethod
    def of(cls, error: Exception) -> Refusal:
        match error:
            case Refusal():
                return error
            case ContextLengthError():
                return cls(400, str(error), error.code)
            case ConfigError():
                return cls(400, str(error))
            case CapabilityError():
                return cls(400, str(error), "unsupported")
            case BackendError():
                # The backend's 401 or 404 is no fault of this caller's, and must not look like one.
                passed_on = {400: 400, 413: 413, 422: 400, 429: 429}
                return cls(passed_on.get(error.status or 0, 502), str(error), error.code, error.wait or None)
        return cls(500, f"Forkpoint failed with {type(error).__name__}. Its log has the traceback.")

    @property
    def headers(self) -> dict[str, str]:
        """The retry headers. Without a wait, no retry is advised, since the backend was retried already."""
        if self.wait is None:
            return {"x-should-retry": "false"}
        is_obeyed = self.wait <= _LONGEST_OBEYED_WAIT
        return {"retry-after": str(math.ceil(self.wait)), "x-should-retry": "true" if is_obeyed else "false"}

    def body_for(self, path: str) -> dict[str, Any]:
        """The error as the API of that path words it."""
        return self.anthropic_body if path.removeprefix("/v1").startswith("/messages") else self.body

    @property
    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(
            self.status, "api_error" if self.status >= 500 else "invalid_request_error"
        )
        # Anthropic's errors have no code, so an agent knows by these words that it must shorten its context.
        lead = "prompt is too long: " if self.code == ContextLengthError.code else ""
        return {"type": "error", "error": {"type": kind, "message": lead + str(self)}}
