"""A bare HTTP/1.1 server on loopback. Unlike a real one, it can be made to misbehave in any way."""

import asyncio
import json
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: Any


@dataclass
class Reply:
    body: Any
    """JSON data, bytes, or an async generator of bytes to stream."""
    status: int = 200
    headers: dict = field(default_factory=dict)


class HangUp(Exception):
    """Raised by a handler or a stream to cut the connection."""


def event(data):
    return b"data: " + (data if isinstance(data, bytes) else json.dumps(data).encode()) + b"\n\n"


def streamed(*events, done=True):
    async def body():
        for data in events:
            yield event(data)
        if done:
            yield event(b"[DONE]")

    return Reply(body())


class HttpServer:
    """`handler` takes a Request and returns a Reply."""

    def __init__(self, handler, record=True, ssl=None):
        self._ssl = ssl
        self.handler, self.record = handler, record
        self.requests = []
        self.open_streams = self.most_streams = self.accepted = 0
        self.connections = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=4096, ssl=self._ssl)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"{'https' if self._ssl else 'http'}://127.0.0.1:{self.port}/v1"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self.connections:
            task.cancel()
        await asyncio.gather(*self.connections, return_exceptions=True)

    @property
    def bodies(self):
        return [request.body for request in self.requests if request.method == "POST"]

    async def _serve(self, reader, writer):
        task = asyncio.current_task()
        self.connections.add(task)
        self.accepted += 1
        try:
            with suppress(HangUp, ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
                while True:
                    request = await _read_request(reader)
                    if self.record:
                        self.requests.append(request)
                    reply = self.handler(request)
                    await self._send(await reply if asyncio.iscoroutine(reply) else reply, reader, writer)
        finally:
            writer.close()
            self.connections.discard(task)

    async def _send(self, reply, reader, writer):
        body, streams = reply.body, hasattr(reply.body, "__anext__")
        if streams:
            headers = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
        else:
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            headers = {"content-type": "application/json", "content-length": len(body)}
        lines = [
            f"HTTP/1.1 {reply.status} X",
            *(f"{k}: {v}" for k, v in {**headers, **reply.headers}.items()),
        ]
        writer.write("\r\n".join([*lines, "", ""]).encode() + (b"" if streams else body))
        if not streams:
            return

        self.open_streams += 1
        self.most_streams = max(self.most_streams, self.open_streams)
        sending, leaving = asyncio.ensure_future(_pour(body, writer)), asyncio.ensure_future(reader.read(1))
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.open_streams -= 1
            sending.cancel(), leaving.cancel()
            outcome, _ = await asyncio.gather(sending, leaving, return_exceptions=True)
        if outcome is not None:
            raise outcome
        writer.write(b"0\r\n\r\n")


async def _pour(body, writer):
    async with aclosing(body):
        async for chunk in body:
            writer.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            await writer.drain()
            await asyncio.sleep(0)


async def _read_request(reader):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
    body = await reader.readexactly(int(headers.get("content-length", 0)))
    method, path, _ = first.split()
    return Request(method, path, headers, json.loads(body) if body else None)


async def eventually(condition):
    """Wait for the other end of a socket to notice something."""
    async with asyncio.timeout(5):
        while not condition():
            await asyncio.sleep(0.005)
