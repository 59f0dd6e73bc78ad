"""From messages as OpenAI's API takes them to messages as a chat template does."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from forkpoint.core.request.prompt import ATTACHMENTS, REASONING_FIELDS, Message, reasoning_of
from forkpoint.core.request.tools import Json


@dataclass(frozen=True, slots=True)
class HistoryStyle:
    """Templates disagree on the shape of an assistant's turn. The default is the API's own."""

    parses_arguments: bool = False
    """Whether a call's arguments are a mapping, and not JSON text."""
    reasoning_in: Literal["fields", "chunks", "content"] = "fields"

    def apply(self, messages: Sequence[Message]) -> list[Message]:
        return [self._turn(message) if message["role"] == "assistant" else message for message in messages]

    def _turn(self, message: Message) -> Message:
        left_out = (*ATTACHMENTS, *REASONING_FIELDS, "tool_calls")
        turn = {name: value for name, value in message.items() if name not in left_out}
        calls = message.get("tool_calls")
        if calls:
            rewrite = with_parsed_arguments if self.parses_arguments else _with_valid_arguments
            turn["tool_calls"] = [rewrite(call) for call in calls]

        reasoning = reasoning_of(message)
        text = message["content"]
        if reasoning and self.reasoning_in == "chunks":
            turn["content"] = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]
        elif reasoning and self.reasoning_in == "content" and calls:
            turn["content"] = reasoning
        elif reasoning:
            turn |= dict.fromkeys(REASONING_FIELDS, reasoning)
        return turn


def arguments_of(call: Message) -> dict[str, Any]:
    text = call["function"]["arguments"]
    try:
        arguments = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        arguments = None
    # Anything else is a model's own mistake, which the agent is telling it about.
    return arguments if isinstance(arguments, dict) else {"arguments": text}


def with_parsed_arguments(call: Message) -> Message:
    return {**call, "function": {**call["function"], "arguments": arguments_of(call)}}


def _with_valid_arguments(call: Message) -> Message:
    """Servers parse them before their template sees them, and fail on text that is no JSON object."""
    text = json.dumps(arguments_of(call), ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}


def results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Most templates show no ids, so that a result belongs to a call only by its place."""
    ordered: list[Message] = []
    place: dict[object, int] = {}
    for is_result, run in itertools.groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result:
            ordered += sorted(run, key=lambda result: place.get(result.get("tool_call_id"), len(place)))
        else:
            ordered += run
            place = {call.get("id"): index for index, call in enumerate(ordered[-1].get("tool_calls") or ())}
    return ordered


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Parallel calls as turns of their own, each followed by its result."""
    split: list[Message] = []
    waiting: list[Message] = []  # calls of the latest turn that have not been written yet
    for message in messages:
        calls = message.get("tool_calls") or ()
        if message["role"] == "tool" and waiting:
            ids = [turn["tool_calls"][0].get("id") for turn in waiting]
            call_id = message.get("tool_call_id")
            split.append(waiting.pop(ids.index(call_id) if call_id in ids else 0))
        else:
            split += waiting
            waiting = []
        if len(calls) > 1:
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
            waiting[0] = {**message, "tool_calls": calls[:1]}
        else:
            split.append(message)
    return split + waiting


def regular(messages: Sequence[Message], has_system: bool) -> list[Message]:
    """Rewrite a conversation in the narrowest form, for a template that has refused it as it was.

    At most one system message leads. After it the user and the assistant take turns, and none is empty.
    Call ids have nine letters or digits, and results name their tool.
    """
    names = {
        call.get("id"): call["function"]["name"] for turn in messages for call in turn.get("tool_calls") or ()
    }
    merged: list[dict[str, Any]] = []
    for given in messages:
        message = dict(given)
        leads = has_system and all(earlier["role"] == "system" for earlier in merged)
        if message["role"] == "system" and not leads:
            message["role"] = "user"
        if message["role"] == "tool":
            call_id = message.get("tool_call_id")
            message.setdefault("name", names.get(call_id, ""))
            message["tool_call_id"] = _short_id(call_id)
        elif message.get("tool_calls"):
            message["tool_calls"] = [
                {**call, "id": _short_id(call.get("id"))} for call in given["tool_calls"]
            ]
        elif not message["content"].strip():
            continue

        last = merged[-1] if merged else {"role": "system"}
        if message["role"] == "assistant" and last["role"] == "system":
            merged.append({"role": "user", "content": ""})
        elif message["role"] == "user" and last["role"] == "tool":
            merged.append({"role": "assistant", "content": "..."})
        elif merged and message["role"] == last["role"] != "tool" and not last.get("tool_calls"):
            texts = [merged.pop()["content"], message["content"]]
            message["content"] = "\n\n".join(filter(None, texts))
        merged.append(message)
    return list(merged)


def spelled_out(tool: Json) -> Json:
    """A tool with the fields that the API leaves optional, and some templates do not."""
    function = {name: value for name, value in tool["function"].items() if value is not None}
    parameters = {"type": "object", "properties": {}, **function.get("parameters", {})}
    return {**tool, "function": {"description": "", **function, "parameters": parameters}}


def _short_id(call_id: object) -> str:
    if isinstance(call_id, str) and re.fullmatch(r"[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.blake2b(str(call_id).encode()).hexdigest()[:9]
