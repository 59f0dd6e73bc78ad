"""What a reply says, as typed events, and the reader that makes them of its payloads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal, NamedTuple

from forkpoint.backends.remote.http.errors import PayloadError
from forkpoint.core.fidelity import Note
from forkpoint.core.request.tools import Json
from forkpoint.core.sampling.step import Step

FinishReason = Literal[
    "stop",
    "length",
    "content_filter",
    "repetition",
    "paused",  # the route could use only the start of the reply; another request goes on from there
]

Steps = list[Step]
"""Steps that can only be taken together: one token, or the tokens of a character that cannot be resumed."""


class Finish(NamedTuple):
    reason: FinishReason
    slot: int | None = None
    """The server's slot that wrote the reply."""


class Usage(NamedTuple):
    """The server's own counts."""

    prompt_tokens: int | None = None
    output_tokens: int = 0
    cached_tokens: int = 0

    def updated(self, later: Usage) -> Usage:
        """A later event replaces the counts that it states."""
        return Usage(
            later.prompt_tokens or self.prompt_tokens,
            later.output_tokens or self.output_tokens,
            later.cached_tokens or self.cached_tokens,
        )


class ModelName(NamedTuple):
    name: str


class WeightVersion(NamedTuple):
    """A version of the weights that has written part of the reply."""

    name: str


class Attachment(NamedTuple):
    """Part of what a provider attaches to the turn, and wants back with it."""

    fields: Json


class Lookup(NamedTuple):
    """Events that the reader can give only after it has asked the server about some tokens."""

    fetch: Callable[[], Awaitable[Sequence[Event]]]


Event = Steps | Finish | Usage | ModelName | WeightVersion | Attachment | Note | Lookup


class Reader(ABC):
    """Reads the payloads of one reply. It does no I/O."""

    drafted = 0
    """How many tokens the server has written, including those of an unfinished character."""

    @abstractmethod
    def feed(self, payload: bytes) -> Sequence[Event]:
        """Raises `PayloadError` if the payload reports an error, or cannot be read."""

    def close(self) -> Sequence[Event]:
        """The events that were waiting for the end of the stream."""
        return ()


_SPELLINGS: dict[FinishReason, str] = {
    "stop": "stop tool_calls function_call tool_use eos eos_token end_turn stop_sequence",
    "length": "length model_length max_tokens model_context_window_exceeded",
    "content_filter": "content_filter content_filtered function_call_filter refusal sensitive safety "
    "recitation blocklist prohibited_content spii guardrail_intervened",
    "repetition": "repetition",
}
_MEANINGS = {name: finish for finish, names in _SPELLINGS.items() for name in names.split()}
_RETRYABLE = ("abort", "error", "network_error", "insufficient_system_resource")


def read_finish(reason: str) -> tuple[FinishReason, list[Event]]:
    """What a provider's finish reason means, and a note if that is not known. The text has been paid for."""
    name = reason.partition(":")[0].strip().lower()  # Gemini adds a cause, as in "content_filter: RECITATION"
    if name in _MEANINGS:
        return _MEANINGS[name], []
    if name in _RETRYABLE:
        raise PayloadError.reporting(f"It gave up on the reply, with the finish reason {reason!r:.40}", 503)
    message = (
        f"The server ended the reply with the unknown finish reason {reason!r:.40}, so it may be cut off."
    )
    return "stop", [Note("unverified_end", message)]
