"""Requests to one endpoint. Every failure of the transport becomes one of Forkpoint's errors here."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

import httpx
import msgspec

from forkpoint.backends.limits import RateLimiter, Rates
from forkpoint.backends.remote.http.address import Address
from forkpoint.backends.remote.http.concurrency import ConcurrencyLimit
from forkpoint.backends.remote.http.errors import (
    NotReceivedError,
    PayloadError,
    RetryableError,
    decode,
    error_from_response,
)
from forkpoint.backends.remote.http.framing import MAX_EVENT_BYTES, EventParser
from forkpoint.backends.remote.http.retry import Retries
from forkpoint.backends.remote.http.senders import HttpxSender, OpenAISender
from forkpoint.backends.remote.settings import RemoteSettings
from forkpoint.core.errors import BackendError, ConfigError, ForkpointError

T = TypeVar("T")

_MAX_BODY_BYTES = 64 << 20  # a whole vocabulary with logprobs fits
_MAX_ERROR_BYTES = 64 << 10
_QUICKEST_RESTART = 0.2  # seconds
_FAR = 0.02  # seconds; if no answer comes sooner, a handshake is worth making ahead
# httpx, httpcore and the openai package's forks of them have errors of the same names.
_NOT_CONNECTED = ("ConnectError", "ConnectTimeout", "ProxyError")


class Progress(Protocol):
    @property
    def drafted(self) -> int:
        """How many tokens a stream has brought. If this does not grow, the stream counts as stalled."""


@dataclass(frozen=True, slots=True)
class _OnLoop:
    """What belongs to one event loop."""

    loop: asyncio.AbstractEventLoop
    sender: HttpxSender | OpenAISender
    concurrency: ConcurrencyLimit


class Endpoint:
    def __init__(self, address: Address, settings: RemoteSettings) -> None:
        self.address = address
        self.settings = settings
        self.rates = Rates(RateLimiter(settings.requests_per_minute), RateLimiter(settings.tokens_per_minute))
        self.reached = False
        self.quota_is_rate = False
        """The dialect's `quota_is_rate`, once the dialect is known."""
        self.fault: RetryableError | None = None
        """The last failure that was retried, unless a request has been answered since."""
        self.faults = 0
        self._pauses = 0
        self._on_loop: _OnLoop | None = None
        self._quickest_answer = math.inf
        self._open_requests = 0
        self._idle_since = time.monotonic()

    def slot(self) -> AbstractAsyncContextManager[None]:
        """The right to have one draft open. Helper requests take none, since a draft may wait for them."""
        return self._local().concurrency.slot()

    def expect_hang_up(self) -> None:
        """A stream is about to open that may be dropped, and followed by another at once."""
        spares = self._local().sender.spares
        if spares and _FAR < self._quickest_answer < math.inf:
            spares.top_up(self._open_requests)

    def count_pauses(self) -> int:
        """How often no request has been open for so long that the server could have restarted unseen."""
        now = time.monotonic()
        if not self._open_requests and now - self._idle_since > _QUICKEST_RESTART:
            self._pauses += 1
            self._idle_since = now
        return self._pauses

    def record_fault(self, fault: RetryableError) -> None:
        self.fault = fault
        self.faults += 1

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        settings = self.settings
        return await Retries(settings.max_retries, settings.retry_wait, self.record_fault).run(attempt)

    async def call(self, url: str, reply: type[T], body: Mapping[str, Any] | None = None) -> T:
        """POST `body`, or GET without one, and decode the JSON reply. Faults are retried."""
        return await self.retrying(lambda: self.call_once(url, reply, body))

    async def call_once(self, url: str, reply: type[T], body: Mapping[str, Any] | None = None) -> T:
        async with self._request(url, body, {}) as response:
            payload = await self._read(response, _MAX_BODY_BYTES)
        try:
            if payload.lstrip().startswith(b'{"error"'):
                raise PayloadError(payload)
            return decode(msgspec.json.Decoder(reply), payload)
        except PayloadError as error:
            raise self.explain(url, error) from None

    async def stream(
        self,
        url: str,
        body: Mapping[str, Any],
        headers: Mapping[str, str],
        progress: Progress,
        longest: int = MAX_EVENT_BYTES,
    ) -> AsyncGenerator[bytes, None]:
        """The JSON payloads of a streamed reply."""
        async with self._request(url, body, headers) as response:
            if response.headers.get("content-type", "").startswith("application/json"):
                whole_reply = await self._read(response, MAX_EVENT_BYTES)  # it did not stream
                if whole_reply:
                    yield whole_reply
                return
            parser = EventParser(longest)
            drafted = progress.drafted
            idle_bytes = 0
            idle_since = None
            async for chunk in _chunks(response):
                for payload in parser.feed(chunk):
                    yield payload
                if progress.drafted > drafted:
                    drafted = progress.drafted
                    idle_bytes = 0
                    idle_since = None
                else:  # keep-alives are not progress
                    idle_bytes += len(chunk)
                    idle_since = idle_since or time.monotonic()
                    self._check_idle(url, idle_bytes, idle_since, longest)
            for payload in parser.close():
                yield payload

    def explain(self, url: str, error: PayloadError) -> BackendError:
        """The error for the user, with the server's own message and without any key."""
        if error.complaint is None:
            return self._error_from(url, None, error.payload, {})
        start = self._redact(error.payload[:_MAX_ERROR_BYTES].decode(errors="replace"))[:80]
        message = f"{url} sent a reply that is not in its API's format ({self._redact(error.complaint)})"
        return BackendError(f"{message}: {start!r}. Check the URL and the dialect.")

    async def aclose(self) -> None:
        local = self._on_loop
        self._on_loop = None
        if local and local.loop is asyncio.get_running_loop():
            await local.sender.aclose()

    @asynccontextmanager
    async def _request(
        self, url: str, body: Mapping[str, Any] | None, extra_headers: Mapping[str, str]
    ) -> AsyncIterator[httpx.Response]:
        """A response with status 200. The block may only read it: any error in there is the transport's."""
        sender = self._local().sender
        headers = {**self.address.headers, "content-type": "application/json", **extra_headers}
        content = None if body is None else _encode(body)
        has_answered = False
        self.count_pauses()
        self._open_requests += 1
        sent_at = time.monotonic()
        try:
            async with sender.send(self.address.to_send(url), headers, content) as response:
                self.reached = has_answered = True
                self._quickest_answer = min(time.monotonic() - sent_at, self._quickest_answer)
                if response.status_code != 200:
                    payload = await self._read(response, _MAX_ERROR_BYTES, cut=True)
                    raise self._error_from(url, response.status_code, payload, response.headers)
                self.fault = None
                yield response
        except ForkpointError:
            raise
        except Exception as error:  # httpcore lets some errors of ssl and anyio through as they are
            if sender.spares:
                sender.spares.drop()  # whatever broke this connection may have broken those
            raise self._translate(url, error, has_answered) from None
        finally:
            self._open_requests -= 1
            self._idle_since = time.monotonic()

    async def _read(self, response: httpx.Response, limit: int, cut: bool = False) -> bytes:
        body = bytearray()
        started = time.monotonic()
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > limit:
                if cut:
                    break
                raise BackendError(
                    f"{self.address.base} sent a reply of over {limit >> 20} MB. Check the URL."
                )
            if time.monotonic() - started > self.settings.timeout:
                raise self._stalled(self.address.base)
        return bytes(body)

    def _check_idle(self, url: str, idle_bytes: int, since: float, longest: int) -> None:
        if idle_bytes > longest:
            raise BackendError(f"{url} sent over {longest >> 20} MB without a token.")
        if time.monotonic() - since > self.settings.timeout:
            raise self._stalled(url)

    def _error_from(
        self, url: str, status: int | None, payload: bytes, headers: Mapping[str, str]
    ) -> BackendError:
        body = self._redact(payload.decode(errors="replace"))
        return error_from_response(url, status, body, headers, self.quota_is_rate)

    def _translate(self, url: str, error: Exception, has_answered: bool) -> BackendError:
        kind = type(error).__name__
        cause = self._redact(str(error)) or kind
        if kind in _NOT_CONNECTED:
            message = f"Cannot reach {self.address.base} ({cause}). Check the URL, and that the server is up."
            # An address that never answered is more likely wrong than busy.
            return NotReceivedError(message) if self.reached else BackendError(message)
        if kind.endswith("Timeout"):
            return self._stalled(url)
        message = f"The connection to {url} broke ({cause})."
        # Before any answer, it is usually a kept-alive connection that the server had closed.
        return RetryableError(message) if has_answered else NotReceivedError(message, wait=0)

    def _stalled(self, url: str) -> RetryableError:
        return RetryableError(
            f"{url} timed out: no progress in {self.settings.timeout:g} s (the timeout setting)."
        )

    def _redact(self, text: str) -> str:
        return self.address.secrets.redact(text)

    def _local(self) -> _OnLoop:
        loop = asyncio.get_running_loop()
        if self._on_loop is None or self._on_loop.loop is not loop:
            kind = OpenAISender if self.address.client else HttpxSender
            sender = kind(self.address, self.settings.timeout)
            self._on_loop = _OnLoop(loop, sender, ConcurrencyLimit(self.settings.max_concurrency))
        return self._on_loop


def _chunks(response: httpx.Response) -> AsyncIterable[bytes]:
    """The response's bytes. If they are not encoded, httpx's two decoding layers are skipped for speed."""
    if "content-encoding" in response.headers or response.is_stream_consumed:
        return response.aiter_bytes()
    return cast(httpx.AsyncByteStream, response.stream)


def _encode(body: Mapping[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(body)
    except (TypeError, UnicodeEncodeError) as error:
        raise ConfigError(
            f"The messages and extra_body must be plain JSON data in valid Unicode: {error}."
        ) from None
