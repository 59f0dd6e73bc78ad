"""What a failure means: whether another attempt may succeed, and what the user can do about it."""

import email.utils
import json
import re
import time
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from forkpoint.core.errors import BackendError, ContextLengthError

T = TypeVar("T")

_LONGEST_WAIT = 120.0  # a server that asks for more is reported, not waited for
_OVERFLOW = re.compile(
    r"context[ _](length|size|window|limit)|maximum (model|prompt) length|max_model_len|too many tokens"
    r"|(prompt|input) (is )?too long|prompt exceeds max length"
    r"|`inputs` (tokens \+ `max_new_tokens` must be|must have less than)"  # TGI, Together
    r"|input token count.{0,24} exceeds"  # Gemini
    r"|reduce the length of the (messages|prompt)|current length is \d+ while limit"  # Groq, Cerebras
    r"|range of input length|exceeded model token limit",  # DashScope, Moonshot
    re.IGNORECASE,
)
# How llama.cpp and Ollama word it when a chat template raises.
_TEMPLATE_FAILURE = re.compile(
    r"While executing \w+ at line|Jinja Exception|template: \S*:\d+:\d+: executing"
)
# How they word it when they cannot read what the model wrote: a malformed call, or bytes of no character.
_UNREADABLE_OUTPUT = re.compile(
    r"Failed to parse (input at pos|tool call)|output that does not match the expected|invalid UTF-8 byte"
    r"|error parsing tool call"
)
_QUOTA = re.compile(r"insufficient[_ ](quota|balance|credit)|exceeded.{1,16}quota", re.IGNORECASE)
_DAILY_QUOTA = re.compile(r"per[ _]?day", re.IGNORECASE)
_MINUTE_LIMIT = re.compile(r"(per[ _-]?|/)(minute|min\b)|\b[RT]PM\b|allocated quota|throttl", re.IGNORECASE)
_NO_PROVIDER = "No endpoints found that"  # OpenRouter's 404 for a field that no provider of the model takes
_FULL = re.compile(
    r"context size has been exceeded|KV cache|no slot"  # llama.cpp, whose slots may share one cache
    r"|queue is full|server busy|maximum pending"  # SGLang, vLLM, Ollama
    r"|in[ _-]flight|concurren",  # hosted APIs
    re.IGNORECASE,
)
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?) ?(ms|h|m|s)")  # as in 800ms, 1m30.5s or 20 seconds
_UNIT_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_STATED_WAIT = re.compile(rf'(?:"retrydelay":\s*"|(?:retry|try again) in )((?:{_DURATION_PART.pattern})+)')
_RETRYABLE_TEXT = re.compile(r"server_error|overloaded|rate_limit|unavailable", re.IGNORECASE)


class RetryableError(BackendError):
    """A failure that another attempt may not meet."""


class QuotaError(BackendError):
    """The account is spent, so that no retry will help."""

    code = "insufficient_quota"


class ServerFullError(RetryableError):
    """The server has no room for so many requests at once."""


class MinuteLimitError(RetryableError):
    """A limit on requests or tokens that lifts within a minute."""


class NotReceivedError(RetryableError):
    """The request did not get to the server, and so cost nothing."""


class UnreadableOutputError(RetryableError):
    """The server failed on what the model wrote, so another attempt favours other text."""


class PayloadError(BackendError):
    """A payload that reports an error, or that is not in its API's format. `Endpoint.explain` says which."""

    def __init__(self, payload: bytes, complaint: str | None = None) -> None:
        super().__init__("The server sent a reply that is not in its API's format. Check the dialect.")
        self.payload = payload
        self.complaint = complaint
        """What the decoder could not read. None if the payload reports an error."""

    @classmethod
    def reporting(cls, message: str, status: int) -> "PayloadError":
        """Return the error for a failure that a server reports in a field of its own."""
        return cls(msgspec.json.encode({"error": {"message": message, "code": status}}))


def decode(decoder: msgspec.json.Decoder[T], payload: bytes | msgspec.Raw) -> T:
    """Decode one JSON payload. If the result has an `error` field that is set, raise it."""
    try:
        try:
            decoded = decoder.decode(payload)
        except UnicodeDecodeError:  # some servers write part of a character straight into the JSON
            decoded = decoder.decode(bytes(payload).decode(errors="replace"))
    except (msgspec.DecodeError, RecursionError) as error:
        raise PayloadError(bytes(payload), None if b'"error"' in bytes(payload) else str(error)) from None
    if getattr(decoded, "error", None):
        raise PayloadError(bytes(payload))
    return decoded


def error_from_response(
    where: str, status: int | None, body: str, headers: Mapping[str, str], quota_is_rate: bool = False
) -> BackendError:
    """The error for a reply. `status` is None for an error inside a 200, whose own code then counts."""
    detail, code = _read_error(body)
    said = f"{where} answered {status}: {detail}" if status else f"{where} failed midway: {detail}"
    said = said.rstrip(". ") + "."
    status = status or code
    wait = _retry_after(headers, body)
    # First, since the body quotes the model's text, which may be worded like any other fault.
    if status in (None, 500) and _UNREADABLE_OUTPUT.search(body):
        return UnreadableOutputError(f"{said} The server cannot read what the model wrote.", status, wait=0)
    if status == 500 and _TEMPLATE_FAILURE.search(body):
        status = 400  # the messages are at fault, and would be again
    if status == 404 and _NO_PROVIDER in body:
        status = 400

    # Some APIs word a minute's limit like a spent account, or send it as a 403.
    is_daily = _DAILY_QUOTA.search(body) is not None
    names_minute = _MINUTE_LIMIT.search(body) or (quota_is_rate and _QUOTA.search(body))
    if status in (None, 403, 429) and names_minute and not is_daily and (wait or 0) <= _LONGEST_WAIT:
        return MinuteLimitError(said, status, wait)
    if status in (401, 403):
        return BackendError(f"{said} Check the key (api_key=, or FORKPOINT_API_KEY) and its rights.", status)
    # A full cache or a queue of "too many tokens" is worded like a long prompt, and passes.
    if _OVERFLOW.search(body) and not _is_retryable(status, body):
        return ContextLengthError(f"{said} Shorten the prompt, or lower max_tokens.", status)
    comes_back = wait is not None and not is_daily
    # OpenRouter holds credit for each open request, and answers 402 until some of them have ended.
    is_credit_held = status == 402 and (comes_back or _FULL.search(body) is not None)
    if (status == 402 and not is_credit_held) or (_QUOTA.search(body) and not (comes_back or is_credit_held)):
        return QuotaError(f"{said} The account is out of quota; check its billing.", status)
    if status == 404:
        return BackendError(f"{said} Check the URL and the model's name.", status)
    if status and 300 <= status < 400:
        return BackendError(f"{said} Redirects are not followed, to keep the key; use the final URL.", status)

    if not (is_credit_held or _is_retryable(status, body)) or headers.get("x-should-retry") == "false":
        return BackendError(said, status)
    if wait is not None and wait > _LONGEST_WAIT:
        return BackendError(f"{said} It asks to wait {wait:.0f} s; try again then.", status, wait)
    if is_credit_held or _FULL.search(body):
        return ServerFullError(said, status, wait)
    return RetryableError(said, status, wait)


def _is_retryable(status: int | None, body: str) -> bool:
    if status is None:  # an error inside a stream, with no code of its own
        return _RETRYABLE_TEXT.search(body) is not None
    return status in (408, 409, 429) or status >= 500


def _read_error(body: str) -> tuple[str, int | None]:
    """The message and the HTTP-like code, from any of the shapes that servers use."""
    try:
        error: Any = json.loads(body)
    except (ValueError, RecursionError):
        error = body
    if isinstance(error, list) and error:  # Gemini
        error = error[0]
    code = None
    if isinstance(error, dict):
        code = str(error.get("status_code") or "")  # Cerebras
        error = error.get("error") or error
    if isinstance(error, dict):
        code = code or str(error.get("code"))
        error = error.get("message") or error.get("detail") or error
    text = " ".join(str(error).split())[:400] or "no message"
    return text, int(code) if code and re.fullmatch(r"[45]\d\d", code) else None


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
    """How many seconds the server asks to wait, if it says."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        value = headers.get(name, "").strip()
        if re.fullmatch(r"\d+(\.\d+)?", value):
            return float(value) * unit
    date = email.utils.parsedate_tz(headers.get("retry-after", ""))
    if date:
        return max(0.0, email.utils.mktime_tz(date) - time.time())
    # Gemini says it only in the body, and an error in a stream has no headers.
    stated = _STATED_WAIT.search(body.lower())
    if stated is None:
        return None
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _DURATION_PART.findall(stated[1]))
