"""A whole call that another Forkpoint has sent, with its strategy. It is guarded as any request is."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any

import msgspec

from forkpoint.core.errors import ForkpointError
from forkpoint.core.request.options import Options
from forkpoint.core.results.delegated import Event, Failure, SentResult
from forkpoint.core.results.result import Result
from forkpoint.openai_api.errors import Refusal
from forkpoint.openai_api.guard import Limits
from forkpoint.openai_api.request import ApiRequest, take
from forkpoint.openai_api.routes.base import event
from forkpoint.openai_api.served import ServedClient

_HEARTBEAT = 2.0  # seconds; a search may show nothing until it ends, which must not look like a stall


class _OwnFields(msgspec.Struct):
    """Keywords of `generate` that Chat Completions lacks, or gives another meaning."""

    prefill: str | None = None
    raw: str | None = None
    token_ids: list[int] | None = None
    max_prompt_tokens: int | None = None
    truncate_prompt: bool | None = None
    logprobs: bool = True
    sampling_mask: bool = False
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


class DelegatedRoute:
    defaults: Mapping[str, Any] = MappingProxyType({"max_tokens": Options.max_tokens})

    def __init__(self, document: Mapping[str, Any], limits: Limits) -> None:
        self._own, shared = take(document, _OwnFields)
        self.request = ApiRequest.of({**shared, "logprobs": bool(shared.get("top_logprobs"))}, limits)
        self.fields = self.request.fields

    async def prompts(self, backend: object) -> list[dict[str, Any]]:
        return [{"prompt": self.fields.prompt or None, **msgspec.structs.asdict(self._own)}]

    def failure(self, refusal: Refusal) -> bytes:
        return event(refusal.body)

    async def events(
        self,
        llm: ServedClient,
        keywords: dict[str, Any],
        finish: Callable[[Result], Result],
        fail: Callable[[Exception], Refusal],
    ) -> AsyncGenerator[bytes, None]:
        """`finish` and `fail` put the outcome on the server's books."""
        queue: asyncio.Queue[Event] = asyncio.Queue()

        async def run() -> Event:
            try:
                if not self.fields.stream:
                    return Event(result=SentResult.of(finish(await llm.generate(**keywords))))
                async with llm.stream(**keywords) as stream:
                    async for chunk in stream:
                        queue.put_nowait(Event(chunk=chunk))
                return Event(result=SentResult.of(finish(stream.result)))
            except ForkpointError as error:
                return Event(failure=Failure.of(error, fail(error).status))

        call = asyncio.create_task(run())
        call.add_done_callback(lambda _: queue.put_nowait(Event()))
        try:
            while not (call.done() and queue.empty()):
                sent = Event()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_HEARTBEAT):
                        sent = await queue.get()
                yield event(sent)
            yield event(call.result())
        finally:
            if call.cancel():
                await asyncio.wait([call])
