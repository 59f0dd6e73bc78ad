"""A result in the shape of OpenAI's Chat Completions, as plain data."""

import time
import uuid
from collections.abc import Iterable
from typing import Any

import msgspec

from forkpoint.core.results.experience import sampled_ids
from forkpoint.core.results.result import Result, Sample, SampleToken, spelling
from forkpoint.core.sampling.tokens import Token

# Tokens without text, under names that other clients know to be special.
_SILENT = {"end": "<|endoftext|>", "special": "<|special|>"}


def heading(kind: str, model: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def completion(result: Result, top_logprobs: int | None, token_ids: bool = False) -> dict[str, Any]:
    """With `top_logprobs` None there are no logprobs at all."""
    choices: list[dict[str, Any]] = [
        {
            "index": index,
            "message": sample.to_message(),
            "finish_reason": finish_reason(sample),
            "logprobs": None if top_logprobs is None else entries(spelling(sample.tokens), top_logprobs),
        }
        for index, sample in enumerate(result.samples)
    ]
    body = {**heading("chat.completion", result.model), "choices": choices, "usage": usage(result)}
    if token_ids:
        for choice, sample in zip(choices, result.samples, strict=True):
            body["prompt_token_ids"], choice["token_ids"] = sampled_ids(result, sample)
    return body | extra_field(result)


def finish_reason(sample: Sample) -> str:
    standard = sample.finish_reason in ("stop", "tool_calls", "content_filter")
    return sample.finish_reason if standard else "length"


def usage(result: Result) -> dict[str, int]:
    """The prompt counts once, since agents read this to tell how full their context is."""
    prompt, kept = result.prompt_length, result.usage.kept_tokens
    return {"prompt_tokens": prompt, "completion_tokens": kept, "total_tokens": prompt + kept}


def extra_field(result: Result) -> dict[str, Any]:
    details = {"details": result.details} if result.details else {}
    return {"forkpoint": msgspec.to_builtins({"usage": result.usage, "fidelity": result.fidelity, **details})}


def entries(tokens: Iterable[SampleToken], top_logprobs: int) -> dict[str, Any] | None:
    """The schema has no way to say that a logprob is unknown, so such a token gets no entry."""
    content = [
        {
            "token": token.text,
            "bytes": list(token.bytes),
            "logprob": token.logprob,
            "top_logprobs": [_alternative(*listed) for listed in token.top_logprobs[:top_logprobs]],
        }
        for token in tokens
        if token.logprob is not None
    ]
    return {"content": content} if content else None


def _alternative(token: Token, logprob: float) -> dict[str, Any]:
    text = _SILENT.get(token.kind) or token.bytes.decode(errors="backslashreplace")
    return {"token": text, "bytes": list(token.bytes) or None, "logprob": logprob}
