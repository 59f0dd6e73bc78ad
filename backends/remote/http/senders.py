"""The two ways to send a request: on connections of our own, or through the user's `AsyncOpenAI`."""

from __future__ import annotations

import functools
import ssl
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any, cast

import httpx

from forkpoint.backends.remote.http.address import Address
from forkpoint.backends.remote.http.spares import Spares, SpareTransport

_CONNECT_SECONDS = 10.0


class HttpxSender:
    """Sends on connections of our own, which belong to one event loop.

    Each connection has a client to itself: httpx scans its whole pool at every request, which makes a
    thousand streams cost a million comparisons.
    """

    def __init__(self, address: Address, timeout: float) -> None:
        self._address = address
        self._timeouts = {"connect": min(timeout, _CONNECT_SECONDS), "read": timeout, "write": timeout}
        self._idle: list[httpx.AsyncClient] = []
        self._is_closed = False
        self.spares: Spares | None = None
        if not _has_proxy(address.base):
            self.spares = Spares(httpx.URL(address.base), ssl_context(), self._timeouts["connect"])

    @asynccontextmanager
    async def send(
        self, url: str, headers: Mapping[str, str], content: bytes | None
    ) -> AsyncIterator[httpx.Response]:
        client = self._idle.pop() if self._idle else self._new_client()
        # A client would parse the URL, and merge cookies and headers, at every request that it builds.
        request = httpx.Request(
            "GET" if content is None else "POST",
            _parsed_url(url, tuple(self._address.query.items())),
            headers={"user-agent": "forkpoint", **headers},
            content=content,
            extensions={"timeout": self._timeouts},
        )
        try:
            async with aclosing(await client.send(request, stream=True)) as response:
                yield response
        finally:
            if self._is_closed:
                await client.aclose()
            else:
                self._idle.append(client)

    async def aclose(self) -> None:
        self._is_closed = True
        if self.spares:
            await self.spares.aclose()
        for client in self._idle:
            await client.aclose()

    def _new_client(self) -> httpx.AsyncClient:
        if self.spares:
            return httpx.AsyncClient(transport=SpareTransport(self.spares, ssl_context()))
        return httpx.AsyncClient(verify=ssl_context())


class OpenAISender:
    """Sends by the openai package's methods for custom requests, so that its credentials stay fresh."""

    spares = None

    def __init__(self, address: Address, timeout: float) -> None:
        self._address = address
        self._timeout = timeout

    @asynccontextmanager
    async def send(
        self, url: str, headers: Mapping[str, str], content: bytes | None
    ) -> AsyncIterator[httpx.Response]:
        import httpx2
        import openai

        client = self._address.client
        assert client is not None
        options: Any = {
            "headers": headers,
            "max_retries": 0,
            "follow_redirects": False,
            "timeout": httpx2.Timeout(self._timeout, connect=min(self._timeout, _CONNECT_SECONDS)),
        }
        response: Any
        try:
            if content is None:
                response = await client.get(
                    url, cast_to=httpx2.Response, options=options, stream=True, stream_cls=openai.AsyncStream
                )
            else:
                response = await client.post(
                    url,
                    cast_to=httpx2.Response,
                    content=content,
                    options=options,
                    stream=True,
                    stream_cls=openai.AsyncStream,
                )
        except openai.APIStatusError as error:
            response = error.response
        except openai.APIConnectionError as error:
            self._address.secrets.add_fields(error.request.headers)
            raise (error.__cause__ or error) from None
        self._address.secrets.add_fields(response.request.headers)
        async with aclosing(response):
            yield cast(httpx.Response, response)  # httpx2 is a fork of httpx, with the same interface

    async def aclose(self) -> None:
        """The client is the user's to close."""


@functools.cache
def ssl_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()


@functools.lru_cache(maxsize=256)
def _parsed_url(url: str, query: tuple[tuple[str, str], ...]) -> httpx.URL:
    return httpx.URL(url, params=query) if query else httpx.URL(url)


def _has_proxy(base: str) -> bool:
    url = httpx.URL(base)
    is_set = bool({url.scheme, "all"} & urllib.request.getproxies().keys())
    return is_set and not urllib.request.proxy_bypass(url.host)
