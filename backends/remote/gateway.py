"""Sending a whole call to `forkpoint serve`, which stands beside the model and steers it there."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import msgspec

from forkpoint.backends.remote.http.endpoint import Endpoint
from forkpoint.backends.remote.http.errors import PayloadError, RetryableError, decode
from forkpoint.core.errors import BackendError
from forkpoint.core.results.delegated import ROUTE, Event
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Chunk

_EVENT = msgspec.json.Decoder(Event)
_REFUSALS = (400, 404, 405, 413)  # by its guard, or by a proxy that passes on only OpenAI's routes
_PER_CALL = ("messages", "raw", "token_ids", "prefill", "seed", "deadline")
_MOST_REMEMBERED = 1024
_LONGEST_RESULT = 1 << 30  # bytes; it has every token of every sample
_GRACE = 1.0  # seconds after a deadline, for the gateway to send what it has


@dataclass(slots=True)
class _Progress:
    drafted: int = 0
    """Events, each of which shows that the gateway is alive."""
    has_shown_text: bool = False


class Gateway:
    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._endpoint = endpoint
        self._model = model
        self._url = endpoint.address.base + ROUTE
        self._refused: set[int] = set()
        """Hashes of the settings that it has refused, so that asking costs a round trip only once."""

    async def run(self, call: Mapping[str, Any], emit: Callable[[Chunk], None] | None) -> Result | None:
        """None if the gateway will not run it."""
        settings = hash(repr([item for item in call.items() if item[0] not in _PER_CALL]))
        if settings in self._refused:
            return None
        body = {**call, "model": self._model, "stream": emit is not None}
        progress = _Progress()
        try:
            async with asyncio.timeout(call["deadline"] + _GRACE if "deadline" in call else None):
                last = await self._endpoint.retrying(lambda: self._request(body, emit, progress))
        except TimeoutError:
            raise BackendError(f"The deadline passed before {self._url} sent a result.") from None
        except BackendError as error:
            if error.status not in _REFUSALS or progress.drafted:
                raise
            logging.getLogger("forkpoint").info("The gateway refused a call, which is steered here instead.")
            has_media = any(isinstance(message["content"], list) for message in call["messages"])
            may_be_the_prompt = has_media or error.status == 413
            if len(self._refused) < _MOST_REMEMBERED and not may_be_the_prompt:
                self._refused.add(settings)
            return None
        if last.failure:
            raise last.failure.received()
        assert last.result is not None
        await self._endpoint.rates.tokens.acquire(last.result.usage.billed_tokens)
        return last.result.received()

    async def _request(
        self, body: Mapping[str, Any], emit: Callable[[Chunk], None] | None, progress: _Progress
    ) -> Event:
        """The last event. A call that breaks off starts again, unless some of its text has been shown."""
        endpoint = self._endpoint
        last = None
        try:
            async with endpoint.slot():
                await endpoint.rates.requests.acquire(1)
                events = endpoint.stream(self._url, body, {}, progress, longest=_LONGEST_RESULT)
                async with aclosing(events):
                    async for payload in events:
                        event = self._read(payload)
                        progress.drafted += 1
                        if event.chunk and emit:
                            progress.has_shown_text = True
                            emit(event.chunk)
                        elif event.result or event.failure:
                            last = event
            if last is None:
                raise RetryableError(f"The stream from {self._url} ended before its result.")
        except RetryableError as fault:
            if last is not None:  # the connection broke only after the result
                return last
            if progress.has_shown_text:
                raise BackendError(f"{fault} A gateway cannot resume a call.", fault.status) from None
            raise
        return last

    def _read(self, payload: bytes) -> Event:
        try:
            return decode(_EVENT, payload)
        except PayloadError as error:
            raise self._endpoint.explain(self._url, error) from None
