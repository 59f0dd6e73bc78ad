"""A request to the Responses API, and its response as a whole or as events."""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import msgspec

from forkpoint.core.errors import CapabilityError
from forkpoint.core.request.prompt import checked_message
from forkpoint.core.results import completion
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Chunk, Sample, answer_tokens
from forkpoint.core.settings import Count, Natural
from forkpoint.openai_api.errors import Refusal
from forkpoint.openai_api.request import take
from forkpoint.openai_api.routes.attachments import pack_attachments
from forkpoint.openai_api.routes.base import ApiRoute, named_event
from forkpoint.openai_api.routes.responses.items import ITEM_TYPES, to_messages
from forkpoint.openai_api.routes.responses.output import Event, Output
from forkpoint.openai_api.routes.responses.tools import Toolbox

# What needs the state that OpenAI keeps, and what to do instead.
_HOSTED_FIELDS = {
    "background": "Wait for the reply, or stream it.",
    "conversation": "Use previous_response_id, or send the whole conversation as input.",
    "prompt": "Send the prompt's text as instructions.",
}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class _Text(msgspec.Struct):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class _Reasoning(msgspec.Struct):
    effort: str | None = None


class _Body(msgspec.Struct):
    input: str | list[dict[str, Any]] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    include: list[str] = []
    top_logprobs: Natural = 0
    metadata: dict[str, str] = {}
    n: Literal[1] = 1
    truncation: str = "disabled"  # a prompt that is too long is an error either way
    max_tool_calls: int = 0  # it limits only hosted tools


class ResponsesRoute(ApiRoute):
    """A whole reply is built from the same events as a stream."""

    def translate(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        self._body, shared = take(document, _Body)
        body = self._body
        for name, advice in _HOSTED_FIELDS.items():
            if shared.pop(name, None):
                raise CapabilityError(f"This server does not have {name}. {advice}")
        if shared.get("return_token_ids"):
            raise CapabilityError("A response has no place for token ids. Use /v1/chat/completions.")
        earlier = self.store.conversation(body.previous_response_id) if body.previous_response_id else []
        items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
        items = self._own_items(items)
        self._conversation = earlier + to_messages(items)
        messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
        messages += self._conversation
        ends_with_assistant = bool(messages) and messages[-1]["role"] == "assistant"
        opens_turn = ends_with_assistant and (not items or _is_finished(items[-1]))
        self._has_prefill = ends_with_assistant and not (opens_turn or messages[-1].get("tool_calls"))
        if opens_turn:
            messages.append({"role": "assistant", "content": ""})  # an empty prefill opens a new turn

        is_asked = bool(shared.get("logprobs")) or "message.output_text.logprobs" in body.include
        has_logprobs = is_asked or body.top_logprobs > 0
        toolbox = Toolbox(body.tools)
        self.left_out += toolbox.left_out
        self._output = Output(body.top_logprobs if has_logprobs else None, toolbox)
        self._numbers = itertools.count()
        renamed = {
            "max_tokens": body.max_output_tokens,
            "response_format": _chat_format(body.text.format),
            "reasoning_effort": body.reasoning.effort,
            "verbosity": body.text.verbosity,
        }
        return {
            **shared,
            **{name: value for name, value in renamed.items() if value},
            "messages": messages,
            **toolbox.chat_fields(body.tool_choice),
            "logprobs": has_logprobs,
            "top_logprobs": body.top_logprobs,
        }

    def _own_items(self, items: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Look up the items that are references, and leave out the calls that were made to hosted tools."""
        self.limits.require("messages", len(items), "The number of items")
        own = []
        for item in items:
            kind = str(item.get("type") or ("item_reference" if item.keys() == {"id"} else "message"))
            if kind == "item_reference":
                own.append(self.store.item(str(item.get("id"))))
            elif kind not in ITEM_TYPES and kind.endswith(("_call", "_call_output")):
                self.left_out.append(f"input.{kind}")
            else:
                own.append(item)
        return own

    def whole(self, results: Sequence[Result]) -> dict[str, Any]:
        self._begin(results[0].model)
        (sample,) = results[0].samples
        chunk = Chunk(
            0, sample.text, sample.reasoning, sample.tool_calls, tuple(answer_tokens(sample.tokens))
        )
        *_, last = *self._output.add(chunk), *self._finish(results[0])
        response: dict[str, Any] = last["response"]
        return response

    def opening(self, model: str, prompt_ids: Sequence[int] | None) -> bytes:
        self._begin(model)
        kinds = ("response.created", "response.in_progress")
        return self._encode({"type": kind, "response": self._response} for kind in kinds)

    def of(self, chunk: Chunk, call: int) -> bytes:
        return self._encode(self._output.add(chunk))

    def closing(self, results: Sequence[Result]) -> bytes:
        return self._encode(self._finish(results[0]))

    def failure(self, refusal: Refusal) -> bytes:
        """The official client raises only for an event that has an `error` member."""
        message = str(refusal)
        error = {"type": "error", "code": refusal.code, "message": message, "param": None, **refusal.body}
        failed = {**self._response, "status": "failed", "error": {"code": "server_error", "message": message}}
        return self._encode([error, {"type": "response.failed", "response": failed}])

    def _begin(self, model: str) -> None:
        body = self._body
        self._response: dict[str, Any] = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output.items,
            "error": None,
            "incomplete_details": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": self.fields.parallel_tool_calls is not False,
            "previous_response_id": body.previous_response_id,
            "temperature": self.fields.temperature,
            "text": {"format": body.text.format or {"type": "text"}},
            "tool_choice": body.tool_choice,
            "tools": body.tools,
            "top_p": self.fields.top_p,
            "usage": None,
        }

    def _finish(self, result: Result) -> Iterator[Event]:
        (sample,) = result.samples
        reason = _INCOMPLETE.get(completion.finish_reason(sample))
        status = "incomplete" if reason else "completed"
        yield from self._output.add(Chunk(0, self.stop_text(sample)))
        yield from self._output.close(status, pack_attachments(sample))
        if self._body.store:
            self.store.keep(self._response["id"], self._with_reply(sample), self._output.items)
        self._response.update(
            status=status,
            model=result.model,
            incomplete_details={"reason": reason} if reason else None,
            usage=_usage(result),
            **self.extra_field(result),
        )
        yield {"type": f"response.{status}", "response": self._response}

    def _with_reply(self, sample: Sample) -> list[Any]:
        """The conversation to store. A prefill and the text that continues it are one turn."""
        reply = sample.to_message()
        if self._has_prefill:
            prefill = checked_message(self._conversation[-1], "The prefill")
            return [*self._conversation[:-1], {**reply, "content": prefill["content"] + sample.text}]
        return [*self._conversation, reply]

    def _encode(self, events: Iterable[Event]) -> bytes:
        return b"".join(named_event({**data, "sequence_number": next(self._numbers)}) for data in events)


def _is_finished(item: Mapping[str, Any]) -> bool:
    """Whether an assistant's item is a reply that has ended. A bare message is a prefill, as in a chat."""
    return item.get("status") == "completed" or ("id" in item and not item.get("status"))


def _usage(result: Result) -> dict[str, Any]:
    """The prompt counts once, as in a chat. Tokens from the cache are in the `forkpoint` field."""
    reasoning = sum(token.channel == "reasoning" for token in result.samples[0].tokens)
    cached = result.usage.cached_tokens if result.usage.requests == 1 else 0
    return {
        "input_tokens": result.prompt_length,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": result.usage.kept_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": result.prompt_length + result.usage.kept_tokens,
    }


def _chat_format(format: dict[str, Any] | None) -> dict[str, Any] | None:
    if format is None or format.get("type") != "json_schema":
        return format
    described = {name: value for name, value in format.items() if name != "type" and value is not None}
    return {"type": "json_schema", "json_schema": described}
