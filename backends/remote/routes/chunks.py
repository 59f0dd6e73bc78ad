"""The shapes of OpenAI's streamed replies, with the fields that servers add."""

from __future__ import annotations

from typing import Any

import msgspec

_NULL = msgspec.Raw(b"null")


class Listed(msgspec.Struct, gc=False):
    token: str = ""
    logprob: float | None = None
    token_id: int | None = None  # Fireworks
    bytes: msgspec.Raw = _NULL  # decoded only for a token that has not been seen before


class Drafted(Listed, gc=False):
    top_logprobs: list[Listed] | None = None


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


class Choice(msgspec.Struct, gc=False):
    index: int | None = None
    delta: Delta | None = None
    message: Delta | None = None
    text: str | None = None
    tokens: Any = None  # Cerebras: ids, in place of the text
    logprobs: Logprobs | float | None = None
    top_logprobs: dict[str, float] | None = None
    finish_reason: str | None = None
    error: Any = None


class _CacheDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _CacheDetails | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek

    @property
    def cached(self) -> int:
        details = self.prompt_tokens_details
        return (details and details.cached_tokens) or self.prompt_cache_hit_tokens or 0


class _Token(msgspec.Struct, gc=False):
    text: str = ""
    logprob: float | None = None


class Chunk(msgspec.Struct, gc=False):
    choices: list[Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None
    model: str | None = None
    # Together's completions have these two beside the choice.
    token: _Token | None = None
    finish_reason: str | None = None

    def __post_init__(self) -> None:
        if not (self.choices and (self.token or self.finish_reason)):
            return
        choice = self.choices[0]
        choice.finish_reason = choice.finish_reason or self.finish_reason
        if self.token and choice.text and choice.logprobs is None:
            choice.logprobs = Logprobs(tokens=[self.token.text], token_logprobs=[self.token.logprob])


CHUNK = msgspec.json.Decoder(Chunk)
