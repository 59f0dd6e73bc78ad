"""A streamed reply, as server-sent events."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from forkpoint.core.results import completion
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Chunk
from forkpoint.openai_api.request import ChatRequest

DONE = b"data: [DONE]\n\n"


def event(data: Any) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


class Events:
    """Each choice opens with its role and ends with its finish reason. Usage follows them all."""

    def __init__(self, request: ChatRequest, model: str) -> None:
        self._request = request
        self._heading = completion.heading("chat.completion.chunk", model)

    def opening(self) -> bytes:
        role = {"role": "assistant", "content": ""}
        return b"".join(event(self._choice(index, role)) for index in range(self._request.n))

    def of(self, chunk: Chunk) -> bytes:
        if chunk.tool_calls:
            calls = [{"index": part.index, **part.to_openai()} for part in chunk.tool_calls]
            return event(self._choice(chunk.index, {"tool_calls": calls}))
        if chunk.reasoning:
            return event(self._choice(chunk.index, {"reasoning_content": chunk.reasoning}))
        logprobs = completion.entries(chunk.tokens, self._request.top_logprobs)
        return event(self._choice(chunk.index, {"content": chunk.text}, logprobs=logprobs))

    def closing(self, result: Result) -> Iterator[bytes]:
        last = [
            self._choice(index, _as_delta(sample.attachments), finish_reason=completion.finish_reason(sample))
            for index, sample in enumerate(result.samples)
        ]
        if self._request.stream_options and self._request.stream_options.include_usage:
            usage = completion.usage(result.prompt_length, result.usage)
            last.append({**self._heading, "choices": [], "usage": usage})
        last[-1] |= completion.extra_field(result.usage, result.fidelity, result.details)
        yield from map(event, last)
        yield DONE

    def _choice(self, index: int, delta: dict[str, Any], **fields: Any) -> dict[str, Any]:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None, **fields}
        return {**self._heading, "choices": [choice]}


def _as_delta(attachments: Mapping[str, Any]) -> dict[str, Any]:
    """Clients join the items of a delta by their `index`, which some providers give to several."""
    delta = dict(attachments)
    for name, items in attachments.items():
        if isinstance(items, list) and all(isinstance(item, Mapping) and "index" in item for item in items):
            delta[name] = [{**item, "index": index} for index, item in enumerate(items)]
    return delta
