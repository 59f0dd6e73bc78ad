"""The shapes of OpenAI's streamed replies, with the fields that servers add."""

from __future__ import annotations

from typing import Any

import msgspec

from forkpoint.backends.remote.http.errors import PayloadError, decode
from forkpoint.backends.remote.wire.events import Usage
from forkpoint.core.fidelity import Note

NULL = msgspec.Raw(b"null")


class Listed(msgspec.Struct, gc=False):
    token: str = ""
    logprob: float | None = None
    token_id: int | None = None  # Fireworks
    bytes: msgspec.Raw = NULL  # decoded only for a token that has not been seen before


class Drafted(Listed, gc=False):
    top_logprobs: msgspec.Raw = NULL  # decoded only when something reads the window


class Logprobs(msgspec.Struct, gc=False):
    content: list[Drafted] | None = None
    reasoning_content: list[Drafted] | None = None
    # The older shape, of completions and of Together.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | dict[str, float] | None = None


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class CallDelta(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function = msgspec.field(default_factory=_Function)
    extra_content: dict[str, Any] | None = None


class Delta(msgspec.Struct, gc=False):
    content: str | list[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[CallDelta] | None = None
    reasoning_text: str | None = None
    # Attachments.
    reasoning_details: Any = None
    reasoning_signature: Any = None
    extra_content: Any = None
    thinking_blocks: Any = None
    reasoning_items: Any = None
    reasoning_opaque: Any = None
    encrypted_content: Any = None


class _Span(msgspec.Struct, gc=False):
    version: str | int


class Choice(msgspec.Struct, gc=False):
    index: int | None = None
    delta: Delta | None = None
    message: Delta | None = None
    text: str | None = None
    tokens: Any = None  # Cerebras: ids, in place of the text
    logprobs: Logprobs | float | None = None
    top_logprobs: dict[str, float] | None = None
    finish_reason: str | None = None
    weight_versions: list[_Span] | None = None  # vLLM
    error: Any = None


class _CacheDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _CacheDetails | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek

    def event(self) -> Usage:
        details = self.prompt_tokens_details
        cached = (details and details.cached_tokens) or self.prompt_cache_hit_tokens or 0
        output = self.completion_tokens or 0
        if self.total_tokens and self.prompt_tokens:  # Gemini counts thinking only in the total
            output = max(output, self.total_tokens - self.prompt_tokens)
        return Usage(self.prompt_tokens, output, cached)


class _Groq(msgspec.Struct, gc=False):
    usage: _Usage | None = None
    error: str | None = None
    """Why the stream was stopped early."""


class _Fidelity(msgspec.Struct, gc=False):
    notes: list[Note] = []


class _Gateway(msgspec.Struct, gc=False):
    fidelity: _Fidelity = msgspec.field(default_factory=_Fidelity)


class _Token(msgspec.Struct, gc=False):
    text: str = ""
    logprob: float | None = None


class Chunk(msgspec.Struct, gc=False):
    choices: list[Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None
    model: str | None = None
    x_groq: _Groq | None = None
    forkpoint: _Gateway | None = None
    # Together's completions have these two beside the choice.
    token: _Token | None = None
    finish_reason: str | None = None

    def __post_init__(self) -> None:
        if self.x_groq:
            self.usage = self.usage or self.x_groq.usage
        if not (self.choices and (self.token or self.finish_reason)):
            return
        choice = self.choices[0]
        choice.finish_reason = choice.finish_reason or self.finish_reason
        if self.token and choice.text and choice.logprobs is None:
            choice.logprobs = Logprobs(tokens=[self.token.text], token_logprobs=[self.token.logprob])


_CHUNK = msgspec.json.Decoder(Chunk)
_LISTED = msgspec.json.Decoder(list[Listed])


def read_chunk(payload: bytes) -> Chunk:
    """Decode a chunk. Raise if it reports an error, in any of the places that servers have for one."""
    chunk = decode(_CHUNK, payload)
    if chunk.object == "error":
        raise PayloadError(payload)
    if chunk.x_groq and chunk.x_groq.error:
        raise PayloadError.reporting(chunk.x_groq.error, 503)
    for choice in chunk.choices or ():
        if choice.error:
            raise PayloadError(msgspec.json.encode(choice.error))
    return chunk


def top_logprobs(drafted: Drafted) -> list[Listed]:
    return decode(_LISTED, drafted.top_logprobs)
