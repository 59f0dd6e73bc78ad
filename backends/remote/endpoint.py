"""HTTP to one endpoint. Library errors become Forkpoint's here and nowhere else."""

from __future__ import annotations

import asyncio
import functools
import math
import ssl
import sys
import time
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Protocol, TypeVar, cast

import httpx
import msgspec

from forkpoint.backends.limits import RateLimiter, Rates
from forkpoint.backends.remote.address import Address
from forkpoint.backends.remote.events import MAX_EVENT_BYTES, EventParser
from forkpoint.backends.remote.faults import Backoff, NotReceivedError, RetryableError, error_from_response
from forkpoint.backends.remote.settings import RemoteSettings
from forkpoint.backends.remote.spares import Spares
from forkpoint.core.errors import BackendError, ConfigError


class _MayFail(Protocol):
    @property
    def error(self) -> object: ...


class Progress(Protocol):
    """What has been read from a stream so far."""

    @property
    def drafted(self) -> int: ...

    @property
    def finish(self) -> str | None: ...


T = TypeVar("T")
Chunk = TypeVar("Chunk", bound=_MayFail)

_MAX_BODY_BYTES = 64 << 20  # a whole vocabulary with logprobs fits
_MAX_ERROR_BYTES = 64 << 10
_CONNECT_SECONDS = 10.0
_QUICKEST_RESTART = 0.2  # seconds
_FAR = 0.02  # seconds; if no answer comes sooner, a handshake is worth making ahead


@dataclass(slots=True)
class _Pool:
    """Connections, which belong to one event loop.

    Each has a client to itself: httpx scans its whole pool at every request, which makes a
    thousand streams cost a million comparisons.
    """

    loop: asyncio.AbstractEventLoop
    slots: asyncio.Semaphore
    spares: Spares
    idle: list[httpx.AsyncClient] = field(default_factory=list)


class Endpoint:
    def __init__(self, address: Address, settings: RemoteSettings) -> None:
        self.address = address
        self.settings = settings
        self.rates = Rates(RateLimiter(settings.requests_per_minute), RateLimiter(settings.tokens_per_minute))
        self._pool: _Pool | None = None
        stall = settings.timeout
        self._timeouts = {"connect": min(stall, _CONNECT_SECONDS), "read": stall, "write": stall}
        self.reached = False
        self.quota_is_rate = False
        """As in the dialect, once that is known."""
        self.fault: RetryableError | None = None
        """The last failure that was retried, unless a request has been answered since."""
        self.faults = 0
        """How many there have been."""
        self.pauses = 0
        """How often it has had no request open for so long that the server could have restarted unseen."""
        self._quickest_answer: float | None = None
        self._open_requests = 0
        self._idle_since = time.monotonic()

    @property
    def slots(self) -> asyncio.Semaphore:
        """One for each draft. Helper requests take none, since a cursor makes them while it holds one."""
        return self._current_pool().slots

    def expect_hang_up(self) -> None:
        """A stream is about to open that may be dropped, and followed by another at once."""
        is_far = (self._quickest_answer or 0) > _FAR
        is_direct = not (self.address.http_client or _has_proxy(self.address.base))
        if is_far and is_direct:
            self._current_pool().spares.top_up(self._open_requests)

    def backoff(self) -> Backoff:
        return Backoff(self.settings.max_retries, self.settings.retry_wait)

    def record_fault(self, fault: RetryableError) -> None:
        self.fault = fault
        self.faults += 1

    def count_pause(self) -> None:
        """Bring `pauses` up to date."""
        now = time.monotonic()
        if not self._open_requests and now - self._idle_since > _QUICKEST_RESTART:
            self.pauses += 1
            self._idle_since = now

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        backoff = self.backoff()
        while True:
            try:
                return await attempt()
            except RetryableError as error:
                self.record_fault(error)
                await backoff.wait(error)

    async def call(self, url: str, reply: type[T], body: Mapping[str, Any] | None = None) -> T:
        """POST `body`, or GET without one, and decode the JSON reply. Faults are retried."""
        return await self.retrying(lambda: self.call_once(url, reply, body))

    async def call_once(self, url: str, reply: type[T], body: Mapping[str, Any] | None = None) -> T:
        async with self._request(url, body, {}) as response:
            payload = await self._read(response, _MAX_BODY_BYTES)
        if payload.lstrip().startswith(b'{"error"'):
            raise self.error(url, payload)
        return self.decode(url, msgspec.json.Decoder(reply), payload)

    async def events(
        self,
        url: str,
        body: Mapping[str, Any],
        headers: Mapping[str, str],
        progress: Progress,
        longest: int = MAX_EVENT_BYTES,
    ) -> AsyncGenerator[bytes, None]:
        """The JSON payloads of a streamed reply. `progress` must grow, or the stream counts as stalled."""
        try:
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
                    for event in parser.feed(chunk):
                        yield event
                    if progress.drafted > drafted:
                        drafted = progress.drafted
                        idle_bytes = 0
                        idle_since = None
                    else:  # keep-alives are not progress
                        idle_bytes += len(chunk)
                        idle_since = idle_since or time.monotonic()
                        self._check_idle(url, idle_bytes, idle_since, longest)
                for event in parser.close():
                    yield event
        except RetryableError:
            if progress.finish is None:  # after that, only the usage is lost
                raise

    def _check_idle(self, url: str, idle_bytes: int, since: float, longest: int) -> None:
        if idle_bytes > longest:
            raise BackendError(f"{url} sent over {longest >> 20} MB without a token.")
        if time.monotonic() - since > self.settings.timeout:
            raise self._stalled(url)

    def decode(self, url: str, decoder: msgspec.json.Decoder[T], payload: bytes) -> T:
        try:
            try:
                return decoder.decode(payload)
            except UnicodeDecodeError:  # some servers write part of a character straight into the JSON
                return decoder.decode(payload.decode(errors="replace"))
        except (msgspec.DecodeError, RecursionError) as error:
            if b'"error"' in payload:
                raise self.error(url, payload) from None
            start = self._redact(payload[:_MAX_ERROR_BYTES].decode(errors="replace"))[:80]
            message = (
                f"{url} sent a reply that is not in its API's format ({self._redact(str(error))}): {start!r}."
            )
            raise BackendError(f"{message} Check the URL and the dialect.") from None

    def chunk(self, url: str, decoder: msgspec.json.Decoder[Chunk], event: bytes) -> Chunk:
        """One event of a stream, which may turn out to be an error."""
        chunk = self.decode(url, decoder, event)
        if chunk.error:
            raise self.error(url, event)
        return chunk

    def error(self, url: str, payload: bytes) -> BackendError:
        """For an error that came with status 200."""
        return self._error_from(url, None, payload, {})

    def _error_from(
        self, url: str, status: int | None, payload: bytes, headers: Mapping[str, str]
    ) -> BackendError:
        body = self._redact(payload.decode(errors="replace"))
        return error_from_response(url, status, body, headers, self.quota_is_rate)

    async def aclose(self) -> None:
        pool = self._pool
        self._pool = None
        if pool and pool.loop is asyncio.get_running_loop():
            await pool.spares.aclose()
            for client in pool.idle:
                await client.aclose()

    @asynccontextmanager
    async def _request(
        self, url: str, body: Mapping[str, Any] | None, extra_headers: Mapping[str, str]
    ) -> AsyncIterator[httpx.Response]:
        address = self.address
        pool = self._current_pool()
        fresh = await address.fresh_headers() if address.fresh_headers else {}
        address.secrets.add_fields(fresh)
        headers = {
            "user-agent": "forkpoint",
            **fresh,
            **address.headers,
            "content-type": "application/json",
            **extra_headers,
        }
        content = None if body is None else _encode(body)

        client = address.http_client or (pool.idle.pop() if pool.idle else _new_client(pool.spares))
        library = sys.modules[type(client.base_url).__module__.partition(".")[0]]
        # Built directly: a client would parse the URL, and merge cookies and headers, at every request.
        request = library.Request(
            "GET" if body is None else "POST",
            _parsed_url(library, address.to_send(url), tuple(address.query.items())),
            headers=headers,
            content=content,
            extensions={"timeout": self._timeouts},
        )
        has_answered = False
        self.count_pause()
        self._open_requests += 1
        sent_at = time.monotonic()
        try:
            async with aclosing(await client.send(request, stream=True, follow_redirects=False)) as response:
                self.reached = has_answered = True
                self._quickest_answer = min(time.monotonic() - sent_at, self._quickest_answer or math.inf)
                if response.status_code != 200:
                    payload = await self._read(response, _MAX_ERROR_BYTES, cut=True)
                    raise self._error_from(url, response.status_code, payload, response.headers)
                self.fault = None
                yield response
        except _library_errors("RequestError") as error:
            pool.spares.drop()  # whatever broke this connection may have broken those
            raise self._translate(url, error, has_answered) from None
        finally:
            self._open_requests -= 1
            self._idle_since = time.monotonic()
            if client is not address.http_client:
                if pool is self._pool:
                    pool.idle.append(client)
                else:
                    await client.aclose()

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

    def _translate(self, url: str, error: Exception, has_answered: bool) -> BackendError:
        cause = self._redact(str(error)) or type(error).__name__
        if isinstance(error, _library_errors("ConnectError", "ConnectTimeout", "ProxyError")):
            message = f"Cannot reach {self.address.base} ({cause}). Check the URL, and that the server is up."
            # An address that never answered is more likely wrong than busy.
            return NotReceivedError(message) if self.reached else BackendError(message)
        if isinstance(error, _library_errors("TimeoutException")):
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

    def _current_pool(self) -> _Pool:
        loop = asyncio.get_running_loop()
        if self._pool is None or self._pool.loop is not loop:
            spares = Spares(httpx.URL(self.address.base), _ssl_context(), self._timeouts["connect"])
            self._pool = _Pool(loop, asyncio.Semaphore(self.settings.max_concurrency), spares)
        return self._pool


def _chunks(response: httpx.Response) -> AsyncIterable[bytes]:
    """No encoding is asked for. Without one, httpx's two decoding layers only cost time."""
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


@functools.lru_cache(maxsize=256)
def _parsed_url(library: ModuleType, url: str, query: tuple[tuple[str, str], ...]) -> Any:
    return library.URL(url, params=query) if query else library.URL(url)


def _new_client(spares: Spares) -> httpx.AsyncClient:
    client = httpx.AsyncClient(verify=_ssl_context())
    spares.attach(client)
    return client


@functools.lru_cache(maxsize=256)
def _has_proxy(base: str) -> bool:
    url = httpx.URL(base)
    is_set = bool({url.scheme, "all"} & urllib.request.getproxies().keys())
    return is_set and not urllib.request.proxy_bypass(url.host)


@functools.cache
def _ssl_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _library_errors(*names: str) -> tuple[type[Exception], ...]:
    """A client from the openai package is built on httpx2, whose errors are different classes."""
    libraries = (httpx, sys.modules.get("httpx2", httpx))
    return tuple(getattr(library, name) for library in libraries for name in names)
