"""Sending a whole call to `forkpoint serve`, which stands beside the model and steers it there."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import msgspec

from forkpoint.backends.remote.http.endpoint import Endpoint
from forkpoint.backends.remote.http.errors import PayloadError, RetryableError, decode
from forkpoint.core.errors import BackendError
from forkpoint.core.fidelity import Fidelity, Note
from forkpoint.core.results.delegated import ROUTE, Event
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Chunk, Sample
from forkpoint.core.results.usage import Usage
from forkpoint.core.sampling.calls import join_calls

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
    shown: list[Chunk] = field(default_factory=list)


class Gateway:
    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._endpoint = endpoint
        self._model = model
        self._url = endpoint.address.base + ROUTE
        self._refused: set[int] = set()
        """Hashes of the settings that it has refused, so that asking costs a round trip only once."""

    async def run(self, call: Mapping[str, Any], emit: Callable[[Chunk], None] | None) -> Result | None:
        """Have the gateway run the call. Return None if the gateway refuses to."""
        settings = hash(repr([item for item in call.items() if item[0] not in _PER_CALL]))
        if settings in self._refused:
            return None
        body = {**call, "model": self._model, "stream": emit is not None}
        progress = _Progress()
        try:
            async with asyncio.timeout(call["deadline"] + _GRACE if "deadline" in call else None):
                last = await self._endpoint.retrying(lambda: self._request(body, emit, progress))
        except TimeoutError:
            late = BackendError(f"The deadline passed before {self._url} sent a result.")
            late.partial = self._partial(progress.shown)
            raise late from None
        except BackendError as error:
            if error.status not in _REFUSALS or progress.drafted:
                error.partial = self._partial(progress.shown)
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
                            progress.shown.append(event.chunk)
                            emit(event.chunk)
                        elif event.result or event.failure:
                            last = event
            if last is None:
                raise RetryableError(f"The stream from {self._url} ended before its result.")
        except RetryableError as fault:
            if last is not None:  # the connection broke only after the result
                return last
            if progress.shown:
                raise BackendError(f"{fault} A gateway cannot resume a call.", fault.status) from None
            raise
        return last

    def _partial(self, chunks: Sequence[Chunk]) -> Result | None:
        """What has been streamed. Its tokens, usage and notes were lost with the gateway's result."""
        if not chunks:
            return None
        samples = []
        for index in range(max(chunk.index for chunk in chunks) + 1):
            own = [chunk for chunk in chunks if chunk.index == index]
            text = "".join(chunk.text for chunk in own)
            reasoning = "".join(chunk.reasoning for chunk in own)
            calls = join_calls(part for chunk in own for part in chunk.tool_calls)
            samples.append(Sample(text, "error", (), reasoning, tool_calls=calls))
        lost = Note("cut_short", "The gateway's result was lost, so this is only the text that it streamed.")
        return Result(tuple(samples), Usage(), Fidelity(False, (lost,)), self._model)

    def _read(self, payload: bytes) -> Event:
        try:
            return decode(_EVENT, payload)
        except PayloadError as error:
            raise self._endpoint.explain(self._url, error) from None
