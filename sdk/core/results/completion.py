"""The parts of a result in the shape of OpenAI's Chat Completions, as plain data."""

import time
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from forkpoint.core.fidelity import Fidelity
from forkpoint.core.results.sample import Sample, SampleToken, answer_tokens
from forkpoint.core.results.usage import Usage
from forkpoint.core.sampling.tokens import Token

# Tokens without text, under names that other clients know to be special.
_SILENT = {"end": "<|endoftext|>", "special": "<|special|>"}


def heading(kind: str, model: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def choice(index: int, sample: Sample, top_logprobs: int | None) -> dict[str, Any]:
    shown = [*answer_tokens(sample.tokens), *call_tokens(sample)]
    return {
        "index": index,
        "message": sample.to_message(),
        "finish_reason": finish_reason(sample),
        "logprobs": None if top_logprobs is None else entries(shown, top_logprobs),
    }


def finish_reason(sample: Sample) -> str:
    """The nearest of the four that OpenAI's clients know."""
    if sample.finish_reason in ("stop", "tool_calls", "content_filter"):
        return sample.finish_reason
    return "content_filter" if sample.finish_reason == "rejected" else "length"


def usage(prompt_length: int, billed: Usage) -> dict[str, int]:
    """The prompt counts once, since agents read this to tell how full their context is."""
    return {
        "prompt_tokens": prompt_length,
        "completion_tokens": billed.kept_tokens,
        "total_tokens": prompt_length + billed.kept_tokens,
    }


def extra_field(billed: Usage, fidelity: Fidelity, details: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {"usage": billed, "fidelity": fidelity}
    if details:
        fields["details"] = details
    return {"forkpoint": msgspec.to_builtins(fields)}


def call_tokens(sample: Sample) -> list[SampleToken]:
    return [token for token in sample.tokens if token.channel == "tool" and token.bytes]


def entries(tokens: Iterable[SampleToken], top_logprobs: int) -> dict[str, Any] | None:
    """The schema has no way to say that a logprob is unknown, so such a token gets no entry."""
    content = [entry(token, top_logprobs) for token in tokens if token.logprob is not None]
    return {"content": content} if content else None


def entry(token: SampleToken, top_logprobs: int) -> dict[str, Any]:
    return {
        "token": token.text,
        "bytes": list(token.bytes),
        "logprob": token.logprob,
        "top_logprobs": [_alternative(*listed) for listed in token.top_logprobs[:top_logprobs]],
    }


def name_of(token: Token) -> str:
    return _SILENT.get(token.kind) or token.bytes.decode(errors="backslashreplace")


def _alternative(token: Token, logprob: float) -> dict[str, Any]:
    return {"token": name_of(token), "bytes": list(token.bytes) or None, "logprob": logprob}
