"""The way in from a socket: an ASGI app that decides who may ask, and notices when they leave."""

from __future__ import annotations

import asyncio
import hmac
import importlib.util
import ipaddress
import re
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.errors import ForkpointError, missing_extra
from forkpoint.openai_api.api import Api, Head, error_reply, json_reply, log
from forkpoint.openai_api.errors import Refusal
from forkpoint.openai_api.guard import Limits
from forkpoint.openai_api.metrics import Metrics
from forkpoint.openai_api.routes.base import DONE, event, named_event
from forkpoint.openai_api.served import ServedClient
from forkpoint.openai_api.store import Store

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_LAST_WORDS_SECONDS = 2.0  # for the requests that a shutdown cuts off to send their 503


def make_app(
    llm: ServedClient,
    *,
    key: str | None = None,
    limits: Limits | None = None,
    log_prompts: bool = False,
    only_known_models: bool = False,
    store_file: str = ":memory:",
) -> App:
    """An ASGI app that answers OpenAI's and Anthropic's APIs with `llm`, and closes it at shutdown.

    Without a `key` it answers only to loopback names, and by default takes patterns in schemas. Several
    processes can share the stored responses in one SQLite `store_file`.

    Example:
        >>> import forkpoint as fp
        >>> from forkpoint.openai_api import Limits, make_app
        >>> app = make_app(fp.connect("http://localhost:8080/v1"), key="a secret", limits=Limits(queue=64))
        >>> app.limits.queue
        64
    """
    limits = limits or Limits(schema_patterns=not key)
    metrics = Metrics() if importlib.util.find_spec("prometheus_client") else None
    api = Api(llm, limits, log_prompts, only_known_models, metrics, Store(limits, store_file))
    api.check_profiles()
    return App(llm, api, limits, key.encode() if key else None)


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True, repr=False)
class App:
    llm: ServedClient
    api: Api
    limits: Limits
    key: bytes | None
    _requests: set[asyncio.Future[None]] = field(default_factory=set, init=False)
    """A future for each request that is being answered."""

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
        elif scope["type"] == "http":
            answered = asyncio.get_running_loop().create_future()
            self._requests.add(answered)
            try:
                await self._serve(scope, receive, send)
            finally:
                self._requests.remove(answered)
                answered.set_result(None)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            if (
                not self.llm.backend.url
            ):  # a server may come up later, but a model that fails to load will not
                await self.llm.backend.capabilities(Needs())
        except ForkpointError as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        await send({"type": "lifespan.startup.complete"})
        await receive()
        if self._requests:  # the server has cancelled them, and its process may end as soon as this returns
            await asyncio.wait(self._requests, timeout=_LAST_WORDS_SECONDS)
        await self.llm.aclose()
        await send({"type": "lifespan.shutdown.complete"})

    async def _serve(self, scope: Message, receive: Receive, send: Send) -> None:
        headers, path = dict(scope["headers"]), scope["path"].removeprefix(scope.get("root_path", ""))
        if path == "/health":
            return await _send_whole(send, *json_reply({"status": "ok"}))
        if path == "/ready":
            is_ready = await self.api.is_ready()
            reply = json_reply({"status": "ok"}) if is_ready else json_reply({"status": "backend down"}, 503)
            return await _send_whole(send, *reply)
        if refusal := self._turn_away(headers):
            log.info("%d %s", refusal.status, refusal.code)
            return await _send_whole(send, *error_reply(refusal, path))
        if path == "/metrics":
            return await _send_whole(send, *self._metrics())

        has_body, began = asyncio.Event(), asyncio.Event()

        async def read_body() -> bytes:
            body = await self._read(headers, receive)
            has_body.set()
            return body

        async def answer() -> None:
            async with aclosing(self.api.reply(scope["method"], path, read_body)) as parts:
                async for part in parts:
                    await send(_message(part))
                    began.set()
            await send({"type": "http.response.body"})
            watching.cancel()

        async def watch() -> None:
            await has_body.wait()
            await receive()  # after the body, the only message is that the client has left
            answering.cancel()

        try:
            async with asyncio.TaskGroup() as group:
                answering, watching = group.create_task(answer()), group.create_task(watch())
        except asyncio.CancelledError:  # the server's time to drain is up, and this task ends here anyway
            last = Refusal(503, "The server is shutting down. Try again.", "shutting_down", wait=1)
            if began.is_set():
                error = last.body_for(path)
                ending = named_event(error) if "type" in error else event(error) + DONE
                await send({"type": "http.response.body", "body": ending})
            else:
                await _send_whole(send, *error_reply(last, path))
        return None

    def _metrics(self) -> tuple[Head, bytes]:
        if self.api.metrics is None:
            error = missing_extra("serve", "/metrics", ImportError("prometheus-client is not installed"))
            return error_reply(Refusal(501, str(error)), "/metrics")
        content_type, body = self.api.metrics.exposition()
        return Head(200, {"content-type": content_type}), body

    def _turn_away(self, headers: Mapping[bytes, bytes]) -> Refusal | None:
        if self.key:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            given = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
            if any(hmac.compare_digest(each.strip(), self.key) for each in given):
                return None
            message = "The key is missing or wrong. Send it as 'Authorization: Bearer KEY', or as x-api-key."
            return Refusal(401, message, "invalid_api_key")
        # Any web page can send requests to loopback, under its own name if it rebinds that.
        names = [headers[name].decode("latin-1") for name in (b"host", b"origin") if name in headers]
        if all(is_loopback(re.sub(r"^https?://|:\d+$", "", name)) for name in names):
            return None
        message = "Without a key this server answers only localhost. Set FORKPOINT_SERVE_KEY to serve others."
        return Refusal(403, message, "not_local")

    async def _read(self, headers: Mapping[bytes, bytes], receive: Receive) -> bytes:
        limits, body, more = self.limits, bytearray(), True
        announced = int(headers.get(b"content-length", 0))
        try:
            async with asyncio.timeout(limits.body_seconds):
                while more and max(announced, len(body)) <= limits.body_bytes:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise Refusal(400, "The client left before it had sent the body.")
                    body += message.get("body", b"")
                    more = message.get("more_body", False)
        except TimeoutError:
            message_text = (
                f"The body took over this server's limit of {limits.body_seconds:g} s (body_seconds)."
            )
            raise Refusal(408, message_text) from None
        if max(announced, len(body)) > limits.body_bytes:
            raise Refusal(
                413, f"The body is over this server's limit of {limits.body_bytes:,} bytes (body_bytes)."
            )
        return bytes(body)


def _message(part: Head | bytes) -> Message:
    if isinstance(part, bytes):
        return {"type": "http.response.body", "body": part, "more_body": True}
    headers = [(name.encode(), value.encode()) for name, value in part.headers.items()]
    return {"type": "http.response.start", "status": part.status, "headers": headers}


async def _send_whole(send: Send, head: Head, body: bytes) -> None:
    await send(_message(head))
    await send({"type": "http.response.body", "body": body})
