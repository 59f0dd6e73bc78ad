"""The way in from this process. httpx2's own ASGI transport would hold back the reply until its end."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any, TypeVar

import httpx2
import openai

from forkpoint.client.loop_thread import LoopThread
from forkpoint.core.sampling.step import ALL
from forkpoint.openai_api.api import Api, Head
from forkpoint.openai_api.guard import Limits
from forkpoint.openai_api.served import ServedClient

T = TypeVar("T")

# Should a framework make a client of its own from these, it reaches nothing, and not OpenAI.
BASE_URL = "http://forkpoint.invalid/v1"
_CREDENTIALS: dict[str, Any] = {"base_url": BASE_URL, "api_key": "unused", "max_retries": 0}
_LIMITS = Limits(
    queue=ALL, total_tokens=ALL, schema_patterns=True, media_urls=True
)  # the caller is the owner


def _api_of(llm: ServedClient) -> Api:
    """The client's API. There is one for each client, so that its transports share stored responses."""
    if llm._api is None:
        llm._api = Api(llm, _LIMITS)
    api: Api = llm._api
    return api


def async_http_client(llm: ServedClient, thread: LoopThread | None = None) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        transport=_AsyncTransport(_api_of(llm), thread), base_url=BASE_URL, timeout=None
    )


def http_client(llm: ServedClient, thread: LoopThread) -> httpx2.Client:
    return httpx2.Client(transport=_Transport(_api_of(llm), thread), base_url=BASE_URL, timeout=None)


def async_openai_client(http: httpx2.AsyncClient) -> openai.AsyncOpenAI:
    return openai.AsyncOpenAI(http_client=http, **_CREDENTIALS)


def openai_client(http: httpx2.Client) -> openai.OpenAI:
    return openai.OpenAI(http_client=http, **_CREDENTIALS)


class _Exchange:
    """One request and its reply. It enforces the read time-out, which httpx2 leaves to the transport."""

    def __init__(self, api: Api, request: httpx2.Request) -> None:
        async def body() -> bytes:
            return request.content

        self._request, self._parts = request, api.reply(request.method, request.url.path, body)
        self._reading: asyncio.Timeout | None = None
        self._closed = False

    async def head(self) -> Head:
        head = await self._next()
        assert isinstance(head, Head)
        return head

    async def read(self) -> bytes | None:
        part = await self._next()
        assert not isinstance(part, Head)
        return part

    async def close(self) -> None:
        self._closed = True
        if self._reading is None:
            await self._parts.aclose()
        elif not self._reading.expired():  # another task waits in it, and ending that wait closes it
            self._reading.reschedule(0)

    async def _next(self) -> Head | bytes | None:
        seconds = self._request.extensions.get("timeout", {}).get("read")
        try:
            async with asyncio.timeout(seconds) as self._reading:
                part = await anext(self._parts, None)
        except TimeoutError:
            if self._closed:
                return None
            raise httpx2.ReadTimeout(f"No output in {seconds:g} s.", request=self._request) from None
        finally:
            self._reading = None
        if self._closed:
            await self._parts.aclose()
        return part


class _AsyncTransport(httpx2.AsyncBaseTransport):
    def __init__(self, api: Api, thread: LoopThread | None) -> None:
        self._api, self._thread = api, thread

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        body = _AsyncBody(_Exchange(self._api, request), self._thread)
        head = await body.run(body.exchange.head())
        return httpx2.Response(head.status, headers=dict(head.headers), stream=body)


class _AsyncBody(httpx2.AsyncByteStream):
    def __init__(self, exchange: _Exchange, thread: LoopThread | None) -> None:
        self.exchange, self._thread = exchange, thread

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        return await (asyncio.wrap_future(self._thread.start(work)) if self._thread else work)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (part := await self.run(self.exchange.read())) is not None:
            yield part

    async def aclose(self) -> None:
        if not (self._thread and self._thread.closed):
            await self.run(self.exchange.close())


class _Transport(httpx2.BaseTransport):
    def __init__(self, api: Api, thread: LoopThread) -> None:
        self._api, self._thread = api, thread

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        exchange = _Exchange(self._api, request)
        head = self._thread.wait(exchange.head())
        return httpx2.Response(head.status, headers=dict(head.headers), stream=_Body(exchange, self._thread))


class _Body(httpx2.SyncByteStream):
    def __init__(self, exchange: _Exchange, thread: LoopThread) -> None:
        self._exchange, self._thread = exchange, thread

    def __iter__(self) -> Iterator[bytes]:
        while (part := self._thread.wait(self._exchange.read())) is not None:
            yield part

    def close(self) -> None:
        if not self._thread.closed:
            self._thread.start(self._exchange.close())  # no waiting: a finaliser may call this on any thread
