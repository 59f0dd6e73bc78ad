"""Sending one request, within the endpoint's limits and on the call's books."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

from forkpoint.backends.remote.discovery.server import Server
from forkpoint.backends.remote.http.errors import NotReceivedError
from forkpoint.backends.remote.wire.reply import Reply, StreamedReply
from forkpoint.backends.remote.wire.request import DraftRequest
from forkpoint.backends.remote.wire.route import Post
from forkpoint.core.contracts.ledger import Halt, Ledger
from forkpoint.core.errors import BackendError


class Account:
    """Books the requests of one cursor and its forks, which all have the same prompt."""

    def __init__(self, server: Server, ledger: Ledger, prompt_tokens: int, is_counted: bool) -> None:
        self.ledger = ledger
        self.prompt_tokens = prompt_tokens
        """The prompt's length. It is an estimate until `is_counted`."""
        self.is_counted = is_counted
        self._server = server
        self._estimated_requests = 0
        """How many requests are on the books with that estimate."""

    @asynccontextmanager
    async def send(
        self, request: DraftRequest, write: Callable[[DraftRequest], Post]
    ) -> AsyncIterator[Reply]:
        """Wait until the request may be sent, shorten it to the budget, and book what it has cost."""
        endpoint = self._server.endpoint
        watch = self._server.watch
        prompt_tokens = self.prompt_tokens + len(request.output)
        async with (
            endpoint.slot(),
            endpoint.rates.book(self.ledger, prompt_tokens, request.n * request.length) as booking,
        ):
            booking.prompt_tokens = 0
            if booking.length < request.n:
                raise Halt("budget")
            await watch.check_after_interruption()  # only now, since the wait may have been long
            watch.require_same_model()
            request = replace(request, length=booking.length // request.n)
            post = write(request)
            self.ledger.record(post.notes)

            reply = StreamedReply(endpoint, request, post, self.ledger)
            was_refused = False
            try:
                async with aclosing(reply):
                    yield reply
            except BackendError as error:
                was_refused = not reply.drafted and bool(error.status or isinstance(error, NotReceivedError))
                raise
            finally:
                booking.prompt_tokens = 0 if was_refused else self._count_prompt(reply)
                booking.cached_tokens = reply.usage.cached_tokens
                booking.drafted = reply.drafted
                booking.unseen = max(0, reply.usage.output_tokens - reply.drafted)

    def _count_prompt(self, reply: Reply) -> int:
        """A stream that is closed early brings no usage. The first count corrects the estimates of those."""
        stated = reply.usage.prompt_tokens
        output_tokens = len(reply.request.output)
        correction = 0
        if stated and reply.request.rendered.ids is None:
            correction = (stated - output_tokens - self.prompt_tokens) * self._estimated_requests
            self.prompt_tokens = stated - output_tokens
            self.is_counted = True
        self._estimated_requests = 0 if self.is_counted else self._estimated_requests + 1
        self.ledger.estimated |= not self.is_counted
        self.ledger.prompt_length = self.prompt_tokens
        return (stated or self.prompt_tokens + output_tokens) + correction
