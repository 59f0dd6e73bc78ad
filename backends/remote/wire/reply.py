"""One reply as it streams. It hands out the steps, and keeps whatever else the events say."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from forkpoint.backends.remote.http.endpoint import Endpoint
from forkpoint.backends.remote.http.errors import PayloadError, RetryableError
from forkpoint.backends.remote.wire.events import (
    Attachment,
    Event,
    Finish,
    Lookup,
    ModelName,
    Steps,
    Usage,
    WeightVersion,
)
from forkpoint.backends.remote.wire.request import DraftRequest
from forkpoint.backends.remote.wire.route import Post
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.request.tools import Json


class Reply(ABC):
    def __init__(self, request: DraftRequest, post: Post, ledger: Ledger) -> None:
        self.request = request
        self.post = post
        self.finish: Finish | None = None
        self.usage = Usage()
        self.model: str | None = None
        self.attachments: list[Json] = []
        self.was_cut = False
        """Whether the stream broke off after its finish reason."""
        self._ledger = ledger
        self._ready: deque[Steps] = deque()
        self._has_end_token = False
        self._is_over = False

    @abstractmethod
    async def _next_events(self) -> Sequence[Event] | None:
        """The events of the next payload. None once there is no more."""

    @property
    def drafted(self) -> int:
        return self.post.reader.drafted

    async def next(self) -> Steps | None:
        """The next steps, or None at the end of the reply.

        Raises:
            RetryableError: If the stream breaks off.
        """
        while not (self._ready or self._is_over):
            await self._take(await self._next_events())
        if not self._is_over and (self._has_end_token or self.drafted >= self.request.length):
            await self._drain()
        if self._ready:
            return self._ready.popleft()
        if self.finish is None:
            raise RetryableError(f"The stream from {self.post.url} ended before its finish reason.")
        return None

    async def _drain(self) -> None:
        """Read a reply that is all but over. Its usage comes last, and its connection can then be reused."""
        most = self.request.length + self.request.dialect.least_max_tokens + 1  # it may ignore max_tokens
        with suppress(RetryableError):
            while not self._is_over and len(self._ready) <= most:
                await self._take(await self._next_events())
        self._is_over = True

    async def _take(self, events: Sequence[Event] | None) -> None:
        if events is None:
            self._is_over = True
            return
        for event in events:
            match event:
                case list():
                    self._add(event)
                case Usage():
                    self.usage = self.usage.updated(event)
                case Finish():
                    self.finish = event
                case ModelName(name):
                    self.model = name
                case WeightVersion(name):
                    self._ledger.record_weights(name)
                case Attachment(fields):
                    self.attachments.append(fields)
                case Lookup(fetch):
                    await self._take(await fetch())
                case _:
                    self._ledger.record([event])

    def _add(self, steps: Steps) -> None:
        if self._has_end_token:  # the server does not stop at that token, so the reply is left here
            self.finish = Finish("stop")
            self._is_over = True
            return
        if self.post.strip:
            steps = self.post.strip(steps)
        if steps:
            self._ready.append(steps)
            draft = steps[-1].draft
            self._has_end_token = draft is not None and draft.token.is_end


class StreamedReply(Reply):
    """The reply to a request of its own. The request is sent when the first steps are asked for."""

    def __init__(self, endpoint: Endpoint, request: DraftRequest, post: Post, ledger: Ledger) -> None:
        super().__init__(request, post, ledger)
        self._endpoint = endpoint
        self._payloads = endpoint.stream(post.url, post.body, post.headers, post.reader)
        self._has_closed_reader = False

    async def aclose(self) -> None:
        await self._payloads.aclose()

    async def _next_events(self) -> Sequence[Event] | None:
        if self._has_closed_reader:
            return None
        try:
            payload = await anext(self._payloads, None)
            if payload is not None:
                return self._feed(payload)
        except RetryableError:
            if self.finish is None:  # after the finish reason, only the usage is lost
                raise
            self.was_cut = True
        self._has_closed_reader = True
        return self.post.reader.close()

    def _feed(self, payload: bytes) -> Sequence[Event]:
        try:
            return self.post.reader.feed(payload)
        except PayloadError as error:
            raise self._endpoint.explain(self.post.url, error) from None
