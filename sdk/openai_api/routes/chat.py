"""Chat Completions."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from forkpoint.core.results import completion
from forkpoint.core.results.result import Result, chat_completion
from forkpoint.core.results.sample import Chunk, Sample, SampleToken, answer_tokens
from forkpoint.openai_api.routes.base import ApiRoute, event


class ChatRoute(ApiRoute):
    """Chat Completions. A streamed choice opens with its role and ends with a finish reason."""

    def translate(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        return document

    def whole(self, results: Sequence[Result]) -> dict[str, Any]:
        (result,) = results
        body = chat_completion(result, None, self.fields.return_token_ids)
        for choice, sample in zip(body["choices"], result.samples, strict=True):
            # Logprobs take many times the memory of their JSON, so each choice's are encoded at once.
            shown = [*answer_tokens(sample.tokens), *completion.call_tokens(sample)]
            choice["logprobs"] = msgspec.Raw(msgspec.json.encode(self._logprobs(sample, shown)))
            if stop := self.stop_text(sample):
                choice["message"]["content"] = sample.text + stop
        return body | self.extra_field(result)

    def opening(self, model: str, prompt_ids: Sequence[int] | None) -> bytes:
        self._heading = completion.heading("chat.completion.chunk", model)
        role = {"role": "assistant", "content": ""}
        prompt = self.prompt_field(prompt_ids)
        return b"".join(event(self._choice(index, role) | prompt) for index in range(self.fields.n))

    def of(self, chunk: Chunk, call: int) -> bytes:
        ids = self.streamed_ids(chunk.index, chunk)
        if chunk.tool_calls:
            calls = [{"index": part.index, **part.to_openai()} for part in chunk.tool_calls]
            return event(self._choice(chunk.index, {"tool_calls": calls}, **ids))
        if chunk.reasoning:
            return event(self._choice(chunk.index, {"reasoning_content": chunk.reasoning}, **ids))
        logprobs = None if ids else completion.entries(chunk.tokens, self.fields.top_logprobs)
        return event(self._choice(chunk.index, {"content": chunk.text}, logprobs=logprobs, **ids))

    def closing(self, results: Sequence[Result]) -> bytes:
        (result,) = results
        finishes = [
            self._choice(
                index,
                self._last_delta(sample),
                finish_reason=completion.finish_reason(sample),
                logprobs=self._logprobs(sample, completion.call_tokens(sample)),
                **self.remaining_ids(index, sample, result),
            )
            for index, sample in enumerate(result.samples)
        ]
        return self.last_events(finishes, result)

    def _last_delta(self, sample: Sample) -> dict[str, Any]:
        delta = _as_delta(sample.attachments)
        if stop := self.stop_text(sample):
            delta["content"] = stop
        return delta

    def _logprobs(self, sample: Sample, shown: Sequence[SampleToken]) -> dict[str, Any] | None:
        """A trainer pairs entries with ids, so beside ids every token has one, shown or not."""
        if not self.fields.logprobs:
            return None
        if self.fields.return_token_ids:
            return {"content": [completion.entry(token, self.fields.top_logprobs) for token in sample.tokens]}
        return completion.entries(shown, self.fields.top_logprobs)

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
