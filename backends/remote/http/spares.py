"""Connections that are opened before they are needed.

The only way to stop a rejected draft is to hang up, so the next would wait for a TCP and a TLS handshake.
HTTP/2 would not help: httpcore closes a stream without resetting it, and the server would write on.
"""

from __future__ import annotations

import asyncio
import functools
import ssl
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from typing import Any, cast

import httpcore
import httpx

_AHEAD = 3  # a handshake takes about as long as the next draft or two last
_MOST = 32
_LIFETIME = 4.0  # seconds; llama.cpp and uvicorn drop a silent connection after 5

_Spare = asyncio.Future[httpcore.AsyncNetworkStream | None]


class _Secured(httpcore.AsyncNetworkStream):
    """A connection whose TLS handshake has already been made."""

    def __init__(self, stream: httpcore.AsyncNetworkStream) -> None:
        self._stream = stream

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> httpcore.AsyncNetworkStream:
        return self._stream


class Spares(httpcore.AnyIOBackend):
    """Spare connections to one origin, on one event loop."""

    def __init__(self, url: httpx.URL, ssl_context: ssl.SSLContext, timeout: float) -> None:
        is_secure = url.scheme == "https"
        self._origin = (url.raw_host.decode(), url.port or (443 if is_secure else 80))
        self._ssl_context = ssl_context if is_secure else None
        self._timeout = timeout
        self._waiting: deque[_Spare] = deque()
        self._keepers: set[asyncio.Task[None]] = set()

    def top_up(self, open_requests: int) -> None:
        for _ in range(min(_AHEAD + open_requests, _MOST) - len(self._waiting)):
            spare = asyncio.get_running_loop().create_future()
            self._waiting.append(spare)
            keeper = asyncio.create_task(self._keep(spare))
            self._keepers.add(keeper)
            keeper.add_done_callback(functools.partial(self._forget, spare))

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> httpcore.AsyncNetworkStream:
        if self._waiting and (host, port) == self._origin:
            stream = await self._waiting.popleft()  # even one that is still being opened has a head start
            if stream is not None:
                return _Secured(stream) if self._ssl_context else stream
        return await super().connect_tcp(host, port, timeout, local_address, socket_options)

    def drop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()

    async def aclose(self) -> None:
        self.drop()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def _keep(self, spare: _Spare) -> None:
        """Open a connection, and close it again unless a request takes it in time."""
        stream = None
        try:
            stream = await super().connect_tcp(*self._origin, self._timeout)
            if self._ssl_context:
                stream = await stream.start_tls(self._ssl_context, self._origin[0], self._timeout)
            if not spare.cancelled():
                spare.set_result(stream)
                await asyncio.sleep(_LIFETIME)
        except (httpcore.NetworkError, httpcore.TimeoutException):
            pass  # the request makes its own attempt, and reports that
        finally:
            was_taken = spare not in self._waiting and spare.done() and not spare.cancelled()
            self._withdraw(spare)
            if stream is not None and not was_taken:
                await stream.aclose()

    def _withdraw(self, spare: _Spare) -> None:
        if spare in self._waiting:
            self._waiting.remove(spare)
        if not spare.done():
            spare.set_result(None)

    def _forget(self, spare: _Spare, keeper: asyncio.Task[None]) -> None:
        self._keepers.discard(keeper)
        self._withdraw(spare)  # a keeper that is cancelled before it starts runs no clean-up of its own


class SpareTransport(httpx.AsyncBaseTransport):
    """An httpx transport that takes its connections from `Spares`. httpx's own has no argument for that."""

    def __init__(self, spares: Spares, ssl_context: ssl.SSLContext) -> None:
        self._pool = httpcore.AsyncConnectionPool(ssl_context, keepalive_expiry=5, network_backend=spares)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        response = await self._pool.handle_async_request(
            httpcore.Request(
                request.method,
                httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path),
                headers=request.headers.raw,
                content=request.content,
                extensions=request.extensions,
            )
        )
        return httpx.Response(response.status, headers=response.headers, stream=_Body(response))

    async def aclose(self) -> None:
        await self._pool.aclose()


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: httpcore.Response) -> None:
        self._response = response

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(cast(AsyncIterable[bytes], self._response.stream))

    async def aclose(self) -> None:
        await self._response.aclose()
