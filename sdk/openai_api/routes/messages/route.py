"""A request to Anthropic's Messages API, and its message as a whole or as events."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec

from forkpoint.core.errors import CapabilityError
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Chunk, Sample
from forkpoint.core.settings import Natural
from forkpoint.openai_api.errors import Refusal
from forkpoint.openai_api.request import take
from forkpoint.openai_api.routes.attachments import pack_attachments
from forkpoint.openai_api.routes.base import ApiRoute, named_event
from forkpoint.openai_api.routes.messages.blocks import Text, Turn, to_messages

Event = dict[str, Any]

_SIGNATURE = "unsigned"  # some clients drop a thinking block whose signature is empty
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "rejected": "refusal",
    "content_filter": "refusal",
}


class _Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(msgspec.Struct):
    type: str
    budget_tokens: Natural | None = None


class _Format(msgspec.Struct):
    schema: dict[str, Any]


class _OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: _Format | None = None


class _Body(msgspec.Struct):
    messages: list[Turn]
    system: str | list[Text] = ""
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    stop_sequences: list[str] | None = None
    n: Literal[1] = 1
    return_token_ids: Literal[False] = False


class MessagesRoute(ApiRoute):
    """Calls are sent last and whole, because a server may mix their parts and blocks cannot overlap."""

    def translate(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        body, chat = take(document, _Body)
        self._blocks = 0
        self._open_block: str | None = None
        chat |= {"messages": to_messages(body.system, body.messages), **self._tool_fields(body)}
        if body.stop_sequences:
            chat["stop"] = body.stop_sequences
        if body.thinking:
            chat["enable_thinking"] = body.thinking.type != "disabled"
            chat["thinking_token_budget"] = body.thinking.budget_tokens
        if body.output_config.effort:
            chat["reasoning_effort"] = body.output_config.effort
        if body.output_config.format:
            chat["json_schema"] = body.output_config.format.schema
        return chat

    def _tool_fields(self, body: _Body) -> dict[str, Any]:
        """A tool without a schema is one of Anthropic's own, which no other model knows."""
        choice = body.tool_choice
        own = [tool for tool in body.tools if tool.input_schema is not None]
        hosted = [tool.name or str(tool.type) for tool in body.tools if tool.input_schema is None]
        if hosted and (choice.name in hosted or (choice.type == "any" and not own)):
            raise CapabilityError(
                f"tool_choice requires {choice.name or hosted[0]!r:.80}, which only Anthropic's models know. "
                "This server takes tools that have an input_schema."
            )
        self.left_out += [f"tools.{name}" for name in hosted]
        named = {"type": "function", "function": {"name": choice.name}}
        return {
            "tools": [{"type": "function", "function": _function(tool)} for tool in own],
            "tool_choice": _TOOL_CHOICES.get(choice.type, named),
            "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
        }

    def whole(self, results: Sequence[Result]) -> dict[str, Any]:
        (result,) = results
        (sample,) = result.samples
        content: list[dict[str, Any]] = []
        if sample.reasoning:
            content.append({"type": "thinking", "thinking": sample.reasoning, "signature": _SIGNATURE})
        if text := sample.text + self.stop_text(sample):
            content.append({"type": "text", "text": text})
        return {
            **_message(result.model, result.prompt_length),
            "content": [*content, *_last_blocks(sample)],
            "usage": _usage(result),
            **_ending(sample),
            **self.extra_field(result),
        }

    def opening(self, model: str, prompt_ids: Sequence[int] | None) -> bytes:
        return named_event({"type": "message_start", "message": _message(model, len(prompt_ids or ()))})

    def of(self, chunk: Chunk, call: int) -> bytes:
        if chunk.reasoning:
            return _encoded(self._add_text("thinking", chunk.reasoning))
        if chunk.text:
            return _encoded(self._add_text("text", chunk.text))
        return named_event({"type": "ping"})

    def closing(self, results: Sequence[Result]) -> bytes:
        (result,) = results
        (sample,) = result.samples
        stop_text = self.stop_text(sample)
        events = [*(self._add_text("text", stop_text) if stop_text else ()), *self._close_block()]
        for block in _last_blocks(sample):
            if block["type"] == "tool_use":
                events += self._start_block({**block, "input": {}})
                events.append(self._delta("input_json_delta", partial_json=json.dumps(block["input"])))
            else:
                events += self._start_block(block)
        events += self._close_block()
        ending = {"type": "message_delta", "delta": _ending(sample), "usage": _usage(result)}
        return _encoded([*events, ending | self.extra_field(result), {"type": "message_stop"}])

    def failure(self, refusal: Refusal) -> bytes:
        return named_event(refusal.anthropic_body)

    def _add_text(self, kind: str, text: str) -> Iterator[Event]:
        if self._open_block != kind:
            signature = {"signature": ""} if kind == "thinking" else {}
            yield from self._start_block({"type": kind, kind: "", **signature})
        yield self._delta(f"{kind}_delta", **{kind: text})

    def _start_block(self, block: Mapping[str, Any]) -> Iterator[Event]:
        yield from self._close_block()
        self._open_block = block["type"]
        yield {"type": "content_block_start", "index": self._blocks, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Event:
        return {"type": "content_block_delta", "index": self._blocks, "delta": {"type": kind, **fields}}

    def _close_block(self) -> Iterator[Event]:
        if self._open_block == "thinking":
            yield self._delta("signature_delta", signature=_SIGNATURE)
        if self._open_block:
            yield {"type": "content_block_stop", "index": self._blocks}
            self._blocks += 1
        self._open_block = None


def _function(tool: _Tool) -> dict[str, Any]:
    fields = {"description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}
    return {"name": tool.name, **{name: value for name, value in fields.items() if value is not None}}


def _message(model: str, input_tokens: int) -> dict[str, Any]:
    return {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": input_tokens, "output_tokens": 0},
    }


def _last_blocks(sample: Sample) -> Iterator[dict[str, Any]]:
    """The calls, and what the provider wants back. A call that was cut off must not be run."""
    if packed := pack_attachments(sample):
        yield {"type": "redacted_thinking", "data": packed}
    for call in sample.tool_calls:
        arguments = _as_object(call.arguments)
        if arguments is None and sample.finish_reason == "tool_calls":
            arguments = {"INVALID_JSON": call.arguments}  # so that the tool's error can correct the model
        if arguments is not None and (call.arguments or sample.finish_reason == "tool_calls"):
            yield {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _as_object(arguments: str) -> dict[str, Any] | None:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(arguments or "{}", type=dict[str, Any])
    return None


def _ending(sample: Sample) -> dict[str, Any]:
    if sample.finish_reason == "stop" and sample.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": sample.stop_string}
    return {"stop_reason": _STOP_REASONS.get(sample.finish_reason, "max_tokens"), "stop_sequence": None}


def _usage(result: Result) -> dict[str, int]:
    """The prompt counts once, as in a chat."""
    return {"input_tokens": result.prompt_length, "output_tokens": result.usage.kept_tokens}


def _encoded(events: Iterable[Event]) -> bytes:
    return b"".join(map(named_event, events))
