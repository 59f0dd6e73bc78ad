"""A result in the shape of OpenAI's Chat Completions."""

import time
import uuid
from typing import Any

import msgspec
from openai.types.chat import ChatCompletion

from forkpoint.core.experience import sampled_ids
from forkpoint.core.result import Result, Sample, SampleToken
from forkpoint.core.tokens import Token


def to_chat_completion(result: Result, token_ids: bool) -> ChatCompletion:
    usage = result.usage
    body: dict[str, Any] = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": result.model,
        "choices": [_choice(index, sample) for index, sample in enumerate(result.samples)],
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.kept_tokens,
            "total_tokens": usage.prompt_tokens + usage.kept_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        },
        "forkpoint": msgspec.to_builtins({"usage": usage, "fidelity": result.fidelity}),
    }
    if token_ids:
        for choice, sample in zip(body["choices"], result.samples, strict=True):
            body["prompt_token_ids"], choice["token_ids"] = sampled_ids(result, sample)
    return ChatCompletion.model_validate(body)


def _choice(index: int, sample: Sample) -> dict[str, Any]:
    message = {"role": "assistant", "content": sample.text}
    if sample.reasoning:
        message["reasoning_content"] = sample.reasoning

    shown = [token for token in sample.tokens if token.channel == "answer"]
    while shown and not shown[-1].text:  # end-of-text and stop text
        shown.pop()
    # The schema has no way to say that a logprob is unknown, so such a token gets no entry.
    entries = [_entry(token) for token in shown if token.logprob is not None]
    standard = sample.finish_reason in ("stop", "content_filter")
    return {
        "index": index,
        "message": message,
        "finish_reason": sample.finish_reason if standard else "length",
        "logprobs": {"content": entries} if entries else None,
    }


def _entry(token: SampleToken) -> dict[str, Any]:
    def described(token: SampleToken | Token, logprob: float | None) -> dict[str, Any]:
        return {"token": token.text, "bytes": list(token.bytes), "logprob": logprob}

    alternatives = [described(*alternative) for alternative in token.top_logprobs]
    return {**described(token, token.logprob), "top_logprobs": alternatives}
