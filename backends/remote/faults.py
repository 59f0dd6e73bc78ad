"""What a failure means, and the one retry policy."""

import email.utils
import json
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import tenacity

from forkpoint.core.errors import BackendError, ContextLengthError

T = TypeVar("T")

_LONGEST_WAIT = 120.0  # a server that asks for more is reported, not waited for
_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|maximum model length|prompt is too long|too many tokens|max_model_len"
    r"|`inputs` (tokens \+ `max_new_tokens` must be|must have less than)",  # TGI
    re.IGNORECASE,
)
_QUOTA = re.compile(r"insufficient[_ ](quota|balance|credit)|exceeded.{1,16}quota", re.IGNORECASE)
_RETRYABLE_TEXT = re.compile(r"server_error|overloaded|rate_limit|unavailable", re.IGNORECASE)


class RetryableError(BackendError):
    """A failure that another attempt may not meet."""

    def __init__(self, message: str, status: int | None = None, wait: float | None = None) -> None:
        super().__init__(message, status)
        self.wait = wait


def error_from_response(
    where: str, status: int | None, body: str, headers: Mapping[str, str]
) -> BackendError:
    """The error for a reply. `status` is None for an error inside a 200, whose own code then counts."""
    detail, code = _read_error(body)
    said = f"{where} answered {status}: {detail}" if status else f"{where} failed midway: {detail}"
    said, status = said.rstrip(". ") + ".", status or code

    if status in (401, 403):
        return BackendError(f"{said} Check the key (api_key=, or FORKPOINT_API_KEY) and its rights.", status)
    if status != 429 and _OVERFLOW.search(body):
        return ContextLengthError(f"{said} Shorten the prompt, or lower max_tokens.", status)
    if status == 402 or _QUOTA.search(body):
        return BackendError(f"{said} The account is out of quota; check its billing.", status)
    if status == 404:
        return BackendError(f"{said} Check the URL and the model's name.", status)
    if status and 300 <= status < 400:
        return BackendError(f"{said} Redirects are not followed, to keep the key; use the final URL.", status)

    passing = status in (408, 409, 429) or status >= 500 if status else _RETRYABLE_TEXT.search(body)
    wait = _retry_after(headers)
    if not passing or headers.get("x-should-retry") == "false":
        return BackendError(said, status)
    if wait is not None and wait > _LONGEST_WAIT:
        return BackendError(f"{said} It asks to wait {wait:.0f} s; try again then.", status)
    return RetryableError(said, status, wait)


async def retrying(attempt: Callable[[], Awaitable[T]], max_retries: int, first_wait: float) -> T:
    backoff = tenacity.wait_random_exponential(multiplier=first_wait, max=32 * first_wait)

    def wait(state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        asked = error.wait if isinstance(error, RetryableError) else None
        if asked == 0 and state.attempt_number == 1:
            return 0.0
        return max(backoff(state), asked or 0.0)

    policy = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(RetryableError),
        stop=tenacity.stop_after_attempt(max_retries + 1),
        wait=wait,
        reraise=True,
    )
    try:
        return await policy(attempt)
    except RetryableError as error:
        message = f"{error} Gave up after {max_retries + 1} attempts; try later, or raise max_retries."
        raise BackendError(message, error.status) from None


def _read_error(body: str) -> tuple[str, int | None]:
    """The message and the HTTP-like code, from any of the shapes that servers use."""
    try:
        error: Any = json.loads(body)
    except (ValueError, RecursionError):
        error = body
    if isinstance(error, list) and error:  # Gemini
        error = error[0]
    if isinstance(error, dict):
        error = error.get("error") or error
    code = None
    if isinstance(error, dict):
        code = str(error.get("code"))
        error = error.get("message") or error.get("detail") or error
    text = " ".join(str(error).split())[:400] or "no message"
    return text, int(code) if code and re.fullmatch(r"[45]\d\d", code) else None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "").strip()):
            return float(value) * unit
    date = email.utils.parsedate_tz(headers.get("retry-after", ""))
    return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else None
