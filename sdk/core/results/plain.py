"""A result as plain data. Users store it, so a field here is never renamed or dropped."""

from typing import Any

from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Sample, SampleToken

_SAMPLE = (
    "text",
    "finish_reason",
    "reasoning",
    "rewinds",
    "parent",
    "fork_position",
    "answer",
    "score",
    "selected",
    "tool_calls",
)
_TOKEN = ("text", "id", "logprob", "behavior_logprob", "origin", "channel", "labels")
_RESULT = ("usage", "fidelity", "details", "model", "weights", "prompt_text", "prompt_ids", "prompt_length")


def sample_fields(sample: Sample) -> dict[str, Any]:
    """The sample as plain data, without its tokens."""
    fields = {name: getattr(sample, name) for name in _SAMPLE}
    for name in ("attachments", "stop_string", "sampled_text"):
        if value := getattr(sample, name):
            fields[name] = value
    if sample.rewinds or sample.rejections:
        fields["rejections"] = sample.rejections
    return fields


def result_fields(result: Result) -> dict[str, Any]:
    samples = []
    for sample in result.samples:
        tokens = [_token_fields(token) for token in sample.tokens]
        samples.append({**sample_fields(sample), "tokens": tokens})
    return {"text": result.text, "samples": samples, **{name: getattr(result, name) for name in _RESULT}}


def _token_fields(token: SampleToken) -> dict[str, Any]:
    listed = [
        {"text": candidate.text, "bytes": list(candidate.bytes), "id": candidate.id, "logprob": logprob}
        for candidate, logprob in token.top_logprobs
    ]
    fields = {name: getattr(token, name) for name in _TOKEN}
    return {**fields, "bytes": list(token.bytes), "top_logprobs": listed}
