"""Chat Completions."""

from collections.abc import Mapping, Sequence
from typing import Any

from forkpoint.core.contracts.backend import Backend
from forkpoint.core.results import completion
from forkpoint.core.results.result import Result, chat_completion
from forkpoint.core.results.sample import Chunk
from forkpoint.openai_api.faces.face import Face, event


class ChatFace(Face):
    """In a stream, each choice opens with its role and ends with its finish reason."""

    def translate(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        return document

    async def whole(self, results: Sequence[Result], backend: Backend) -> dict[str, Any]:
        top_logprobs = self.fields.top_logprobs if self.fields.logprobs else None
        return chat_completion(results[0], top_logprobs) | self.extra_field(results[0])

    def opening(self, model: str) -> bytes:
        self._heading = completion.heading("chat.completion.chunk", model)
        role = {"role": "assistant", "content": ""}
        return b"".join(event(self._choice(index, role)) for index in range(self.fields.n))

    def of(self, chunk: Chunk, call: int) -> bytes:
        if chunk.tool_calls:
            calls = [{"index": part.index, **part.to_openai()} for part in chunk.tool_calls]
            return event(self._choice(chunk.index, {"tool_calls": calls}))
        if chunk.reasoning:
            return event(self._choice(chunk.index, {"reasoning_content": chunk.reasoning}))
        logprobs = completion.entries(chunk.tokens, self.fields.top_logprobs)
        return event(self._choice(chunk.index, {"content": chunk.text}, logprobs=logprobs))

    def closing(self, results: Sequence[Result]) -> bytes:
        finishes = [
            self._choice(index, _as_delta(sample.attachments), finish_reason=completion.finish_reason(sample))
            for index, sample in enumerate(results[0].samples)
        ]
        return self.last_events(finishes, results[0])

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
