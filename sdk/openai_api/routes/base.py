"""What every route that generates does."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import msgspec

from forkpoint.core.contracts.backend import Backend
from forkpoint.core.results import completion
from forkpoint.core.results.experience import sampled_ids, without_ids
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Chunk, Sample
from forkpoint.openai_api.errors import Refusal
from forkpoint.openai_api.guard import Limits
from forkpoint.openai_api.request import ApiRequest, as_config_error
from forkpoint.openai_api.store import Store

DONE = b"data: [DONE]\n\n"


def event(data: Any) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


def named_event(data: Mapping[str, Any]) -> bytes:
    return f"event: {data['type']}\n".encode() + event(data)


class ApiRoute(ABC):
    """One request on one route. A reply is either `whole`, or `opening`, `of` each chunk and `closing`.

    The constructor, `whole` and `closing` run on a thread, so they may take their time.
    """

    defaults: Mapping[str, Any] = MappingProxyType({"max_tokens": 4096})
    """Options that neither the request nor the profile sets. A request without a length expects to finish."""

    def __init__(self, document: Mapping[str, Any], limits: Limits, store: Store) -> None:
        self.limits = limits
        self.store = store
        self.left_out: list[str] = []
        """What `translate` has dropped that could change the reply."""
        with as_config_error():
            self.request = ApiRequest.of(self.translate(document), limits, self.left_out)
        self.fields = self.request.fields
        self._ids_sent: Counter[int] = Counter()

    @abstractmethod
    def translate(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        """The body in the terms of Chat Completions."""

    async def prompts(self, backend: Backend) -> list[dict[str, Any]]:
        """The prompt of each call to make, as keywords of `generate`."""
        return [{"prompt": self.fields.prompt}]

    @property
    def streams_chunks(self) -> bool:
        """False if even a stream must wait for the results, and is then the whole reply as one event."""
        return True

    async def fetch_more(self, results: Sequence[Result], backend: Backend) -> None:  # noqa: B027
        """Get from the backend whatever `whole` needs beyond the results."""

    @abstractmethod
    def whole(self, results: Sequence[Result]) -> dict[str, Any]: ...

    @abstractmethod
    def opening(self, model: str, prompt_ids: Sequence[int] | None) -> bytes: ...

    @abstractmethod
    def of(self, chunk: Chunk, call: int) -> bytes: ...

    @abstractmethod
    def closing(self, results: Sequence[Result]) -> bytes: ...

    def failure(self, refusal: Refusal) -> bytes:
        """The end of a stream that has begun."""
        return event(refusal.body) + DONE

    def stop_text(self, sample: Sample) -> str:
        """What `include_stop_str_in_output` adds to the end of a sample's text."""
        return (sample.stop_string or "") if self.fields.include_stop_str_in_output else ""

    def streamed_ids(self, index: int, chunk: Chunk) -> dict[str, Any]:
        """The field of a streamed choice that `return_token_ids` asks for."""
        if not self.fields.return_token_ids:
            return {}
        self._ids_sent[index] += len(chunk.token_ids)
        return {"token_ids": chunk.token_ids}

    def remaining_ids(self, index: int, sample: Sample, result: Result) -> dict[str, Any]:
        """The `token_ids` field for the end of a choice, with the ids that no chunk has carried."""
        if not self.fields.return_token_ids:
            return {}
        _, ids = sampled_ids(result.prompt_ids, sample)
        return {"token_ids": ids[self._ids_sent[index] :]}

    def prompt_field(self, prompt_ids: Sequence[int] | None) -> dict[str, Any]:
        if not self.fields.return_token_ids:
            return {}
        if prompt_ids is None:
            raise without_ids()
        return {"prompt_token_ids": prompt_ids}

    def extra_field(self, result: Result) -> dict[str, Any]:
        extra = completion.extra_field(result.usage, result.fidelity, result.details)
        if self.request.ignored:
            extra["forkpoint"]["ignored_fields"] = self.request.ignored
        return extra

    def last_events(self, finishes: list[dict[str, Any]], result: Result) -> bytes:
        """End a stream of choices with their finish reasons, and then the usage if it was asked for."""
        if self.fields.stream_options and self.fields.stream_options.include_usage:
            usage = completion.usage(result.prompt_length, result.usage)
            finishes.append({**finishes[-1], "choices": [], "usage": usage})
        finishes[-1] |= self.extra_field(result)
        return b"".join(map(event, finishes)) + DONE
