"""What each provider's finish reasons mean."""

from forkpoint.backends.remote.faults import RetryableError
from forkpoint.backends.remote.routes.route import Exchange, Finish

_SPELLINGS: dict[Finish, str] = {
    "stop": "stop tool_calls function_call tool_use eos eos_token end_turn stop_sequence",
    "length": "length model_length max_tokens model_context_window_exceeded",
    "content_filter": "content_filter content_filtered function_call_filter refusal sensitive safety "
    "recitation blocklist prohibited_content spii guardrail_intervened",
    "repetition": "repetition",
}
_MEANINGS = {name: finish for finish, names in _SPELLINGS.items() for name in names.split()}
_RETRYABLE = ("abort", "error", "network_error", "insufficient_system_resource")


def read_finish(url: str, reason: str, exchange: Exchange) -> Finish:
    """One that is not known ends the reply with a note, since its text has been paid for."""
    name = reason.partition(":")[0].strip().lower()  # Gemini adds a cause, as in "content_filter: RECITATION"
    if name in _MEANINGS:
        return _MEANINGS[name]
    if name in _RETRYABLE:
        raise RetryableError(f"{url} gave up on the reply, with the finish reason {reason!r:.40}.")
    message = (
        f"The server ended the reply with the unknown finish reason {reason!r:.40}, so it may be cut off."
    )
    exchange.ledger.note("unverified_end", message)
    return "stop"
