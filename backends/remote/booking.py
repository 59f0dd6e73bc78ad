"""One request, within the endpoint's limits and on the call's books."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from forkpoint.backends.remote.endpoint import Endpoint
from forkpoint.backends.remote.faults import NotReceivedError
from forkpoint.backends.remote.recovery import Recovery
from forkpoint.backends.remote.routes.route import Exchange
from forkpoint.core.contracts.ledger import Halt
from forkpoint.core.errors import BackendError


@asynccontextmanager
async def booked(
    endpoint: Endpoint, recovery: Recovery, exchange: Exchange, n: int = 1
) -> AsyncIterator[None]:
    """Wait until `n` choices may be asked for, shorten them to the budget, and book what they cost."""
    prompt_tokens = exchange.context.tokens + len(exchange.output)
    async with (
        endpoint.slots,
        endpoint.rates.book(exchange.ledger, prompt_tokens, n * exchange.length) as booking,
    ):
        exchange.length = booking.length // n
        booking.prompt_tokens = 0
        if exchange.length < 1:
            raise Halt("budget")
        await recovery.require_same_server()  # only now, since the wait may have been long
        was_refused = False
        try:
            yield
        except BackendError as error:
            has_status = error.status is not None
            was_refused = (has_status or isinstance(error, NotReceivedError)) and not exchange.drafted
            raise
        finally:
            booking.prompt_tokens = 0 if was_refused else _count_prompt(exchange)
            booking.cached_tokens = exchange.cached_tokens
            booking.drafted = exchange.drafted
            booking.unseen = exchange.unseen


def _count_prompt(exchange: Exchange) -> int:
    """A stream that is closed early brings no usage. The first count corrects the estimates of those."""
    context = exchange.context
    correction = 0
    if exchange.prompt_tokens and context.ids is None:
        length = exchange.prompt_tokens - len(exchange.output)
        correction = (length - context.tokens) * context.estimated_requests
        context.tokens = length
        context.counted = True
    context.estimated_requests = 0 if context.counted else context.estimated_requests + 1
    exchange.ledger.estimated |= not context.counted
    exchange.ledger.prompt_length = context.tokens
    return (exchange.prompt_tokens or context.tokens + len(exchange.output)) + correction
