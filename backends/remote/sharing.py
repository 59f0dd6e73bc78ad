"""Several samples from one request, by the server's `n`, so that the prompt is paid for once.

Branches that ask for the same draft at the same moment each get one choice of a shared request. No search
knows of this. A branch whose choice does not come, since the server ignores or refuses `n`, asks again.
"""

from __future__ import annotations

import asyncio
import functools
import re
from collections.abc import AsyncGenerator, AsyncIterator, Hashable, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from forkpoint.backends.remote.booking import booked
from forkpoint.backends.remote.faults import RetryableError
from forkpoint.backends.remote.recovery import Recovery
from forkpoint.backends.remote.routes.chunks import Choice, Chunk
from forkpoint.backends.remote.routes.route import Exchange
from forkpoint.backends.remote.routes.wire import read_chunks
from forkpoint.backends.remote.server import Server
from forkpoint.core.contracts.ledger import Halt
from forkpoint.core.errors import BackendError
from forkpoint.core.request.prompt import ATTACHMENTS

_ABOUT_N = re.compile(r"\b(n|choices?|candidates?|candidateCount)\b", re.IGNORECASE)
_COLDEST = 0.3  # below this temperature, some APIs refuse an `n` that they otherwise take
_SPARE_CHUNKS = 64  # for each choice, beside two for each token


class NotShared(Exception):
    """The request gave no choice for this draft."""


class Sharing:
    """Gathers the drafts of one call into requests."""

    def __init__(self, server: Server, recovery: Recovery) -> None:
        self.server = server
        self.recovery = recovery
        self.is_off = False
        """Set for the rest of the call, once a shared request has been refused."""
        self._gathering: dict[Hashable, SharedRequest] = {}

    async def join(self, exchange: Exchange) -> SharedRequest | None:
        """The request that the draft will share. None if no other wants the same."""
        limit = self._limit
        if limit == 1:
            return None
        key = (exchange.sampling, exchange.ranks, exchange.length, exchange.form, exchange.barred_ids)
        if key not in self._gathering or len(self._gathering[key].seats) == limit:
            self._gathering[key] = SharedRequest(self)
        request = self._gathering[key]
        seat = _Seat(exchange)
        request.seats.append(seat)
        try:
            await asyncio.sleep(0)  # the branches that were started with this one join meanwhile
        except asyncio.CancelledError:
            await request.leave(seat)
            raise
        finally:
            self._gathering.pop(key, None)
        return request if len(request.seats) > 1 else None

    @property
    def _limit(self) -> int:
        if self.is_off or not self.server.route.takes_n:
            return 1
        return self.server.dialect.max_n or 1


@dataclass(slots=True, eq=False)
class _Seat:
    """One draft's place in a shared request."""

    exchange: Exchange
    chunks: asyncio.Queue[Chunk | Exception | None] = field(default_factory=asyncio.Queue)
    """None follows the last."""
    has_begun: bool = False
    has_finished: bool = False
    has_left: bool = False


class SharedRequest:
    """A task of its own reads the stream, so that no draft depends on another's being read."""

    def __init__(self, sharing: Sharing) -> None:
        self.seats: list[_Seat] = []
        self._sharing = sharing
        self._server = sharing.server
        self._recovery = sharing.recovery.fork()
        self._task: asyncio.Task[None] | None = None
        self._has_ended = False
        self._is_deserted = asyncio.Event()

    @asynccontextmanager
    async def seat_of(self, exchange: Exchange) -> AsyncIterator[None]:
        """While inside, the route reads this draft's chunks from the shared stream."""
        seat = next(seat for seat in self.seats if seat.exchange is exchange)
        exchange.shared = functools.partial(self._chunks_for, seat)
        try:
            yield
        finally:
            await self.leave(seat)

    async def leave(self, seat: _Seat) -> None:
        """The last to leave closes the stream, or waits for its usage if only that is still to come."""
        seat.has_left = True
        task = self._task
        if task is None or task.done():
            return
        reader = asyncio.current_task()
        is_cancelled = reader is not None and reader.cancelling() > 0
        if all(other.has_left for other in self.seats):
            self._is_deserted.set()
            if is_cancelled or not all(other.has_finished for other in self.seats):
                task.cancel()
        elif seat.has_begun or is_cancelled or not self._has_ended:
            return
        # Those that got no choice wait too, so that they ask again together.
        try:
            await asyncio.wait([task])
        finally:
            if self._is_deserted.is_set():
                task.cancel()

    async def _chunks_for(
        self, seat: _Seat, url: str, body: Mapping[str, Any]
    ) -> AsyncGenerator[Chunk, None]:
        if self._task is None:  # the bodies differ only in their seeds, so the first serves
            self._task = asyncio.create_task(self._run(url, body))
        while True:
            chunk = await seat.chunks.get()
            if chunk is None:
                return
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

    async def _run(self, url: str, body: Mapping[str, Any]) -> None:
        try:
            await self._send_until_answered(url, body)
        except Exception as error:  # each draft meets it as it would in a request of its own
            if not isinstance(error, Halt):
                self._recovery.end_outage()
            for seat in self.seats:
                seat.chunks.put_nowait(error)

    async def _send_until_answered(self, url: str, body: Mapping[str, Any]) -> None:
        """Retrying here keeps the drafts together. After their own backoffs they would come apart."""
        while True:
            try:
                return await self._send(url, body)
            except BackendError as error:
                if any(seat.has_begun for seat in self.seats):
                    raise
                if error.status in (400, 422, 500, 501) and _ABOUT_N.search(str(error)):
                    self._remember_refusal()
                    raise NotShared from None
                if error.status in (413, 429) and "too large" in str(error):  # for a minute's tokens
                    self._sharing.is_off = True
                    raise NotShared from None
                if not isinstance(error, RetryableError):
                    raise
                self._recovery.begin_outage(error)
                await self._recovery.back_off(error, is_midway=False, progress=0)

    async def _send(self, url: str, body: Mapping[str, Any]) -> None:
        whole = replace(self.seats[0].exchange, shared=None)
        dialect = whole.dialect
        async with booked(self._server.endpoint, self._recovery, whole, n=len(self.seats)):
            for seat in self.seats:
                seat.exchange.length = whole.length
            length = max(whole.length, dialect.least_max_tokens)
            body = {**body, "n": len(self.seats), dialect.max_tokens_field: length}
            try:
                await self._hand_out(read_chunks(self._server.route, url, body, whole), whole, length)
                await self._is_deserted.wait()  # the drafts count their own tokens
            finally:
                whole.drafted = sum(seat.exchange.drafted + _unread(seat) for seat in self.seats)

    async def _hand_out(self, stream: AsyncGenerator[Chunk, None], whole: Exchange, length: int) -> None:
        """Give each choice to its seat. `whole` shows the endpoint that the stream is not stalled."""
        async with aclosing(stream) as chunks:
            async for chunk in chunks:
                for place, choice in enumerate(chunk.choices or ()):
                    index = place if choice.index is None else choice.index
                    if 0 <= index < len(self.seats) and not self.seats[index].has_finished:
                        self._deliver(choice, chunk.model, self.seats[index])
                    elif self._is_stray(choice):
                        self._distrust(whole)
                    whole.drafted += _has_output(choice)
                if all(seat.has_finished for seat in self.seats):
                    whole.finish = "stop"
                # A server that ignores `n` may go on with a choice that nobody reads, even past max_tokens.
                begun = [seat for seat in self.seats if seat.has_begun]
                is_unread = bool(begun) and all(seat.has_left and not seat.has_finished for seat in begun)
                is_endless = whole.drafted > len(self.seats) * (2 * length + _SPARE_CHUNKS)
                if is_unread or is_endless:
                    self._sharing.is_off = True
                    break

        self._has_ended = True
        begun = [seat for seat in self.seats if seat.has_begun]
        has_fewer = 0 < len(begun) < len(self.seats) and all(seat.has_finished for seat in begun)
        if has_fewer:
            self._server.dialect = replace(self._server.dialect, max_n=len(begun))
        for seat in self.seats:
            must_ask_again = not seat.has_begun and (has_fewer or self._sharing.is_off)
            seat.chunks.put_nowait(NotShared() if must_ask_again else None)

    def _deliver(self, choice: Choice, model: str | None, seat: _Seat) -> None:
        if choice.finish_reason or _has_output(choice):
            seat.has_begun = True
            self._recovery.end_outage()
        seat.chunks.put_nowait(Chunk(choices=[choice], model=model))
        if choice.finish_reason:
            seat.has_finished = True
            seat.chunks.put_nowait(None)

    def _is_stray(self, choice: Choice) -> bool:
        """Whether a choice that has no open seat holds something of a reply, or ends one that never began."""
        is_attached = any(getattr(choice.delta, name, None) for name in ATTACHMENTS)
        ends_another = bool(choice.finish_reason) and not all(seat.has_begun for seat in self.seats)
        return _has_output(choice) or is_attached or ends_another

    def _distrust(self, whole: Exchange) -> None:
        self._server.dialect = replace(self._server.dialect, max_n=1)
        message = (
            "The server sent text for no open choice, so samples that shared its reply may be mixed or cut."
        )
        whole.ledger.note("unverified_end", message)

    def _remember_refusal(self) -> None:
        self._sharing.is_off = True
        if self.seats[0].exchange.sampling.temperature >= _COLDEST:
            self._server.dialect = replace(self._server.dialect, max_n=1)


def _has_output(choice: Choice) -> bool:
    delta = choice.delta or choice.message
    if choice.text or choice.tokens or choice.logprobs:
        return True
    if delta is None:
        return False
    reasoning = delta.reasoning_content or delta.reasoning or delta.reasoning_text
    return bool(delta.content or delta.refusal or delta.tool_calls or reasoning)


def _unread(seat: _Seat) -> int:
    """The tokens that came after a draft was left, by a stop string for one. They are billed all the same."""
    waiting = [seat.chunks.get_nowait() for _ in range(seat.chunks.qsize())]
    for item in waiting:
        seat.chunks.put_nowait(item)
    return sum(_has_output(item.choices[0]) for item in waiting if isinstance(item, Chunk) and item.choices)
