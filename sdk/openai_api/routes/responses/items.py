"""From the input items of the Responses API to chat messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from forkpoint.core.errors import ConfigError
from forkpoint.openai_api.routes.attachments import unpack_attachments
from forkpoint.openai_api.routes.responses.tools import custom_arguments, function_name

ITEM_TYPES = (
    *("message", "reasoning", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output"),
)


class _Text(msgspec.Struct, tag_field="type", tag="input_text"):
    text: str


class _OutputText(_Text, tag="output_text"):
    pass


class _Refusal(msgspec.Struct, tag_field="type", tag="refusal"):
    refusal: str


class _Image(msgspec.Struct, tag_field="type", tag="input_image"):
    image_url: str
    detail: str | None = None


class _File(msgspec.Struct, tag_field="type", tag="input_file"):
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None


_Content = str | list[_Text | _OutputText | _Refusal | _Image | _File]


class _Message(msgspec.Struct, tag_field="type", tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Call(msgspec.Struct, tag_field="type", tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(_Call, tag="custom_tool_call"):
    arguments: str = msgspec.field(name="input")


class _CallOutput(msgspec.Struct, tag_field="type", tag="function_call_output"):
    call_id: str
    output: _Content


class _CustomCallOutput(_CallOutput, tag="custom_tool_call_output"):
    pass


class _Thought(msgspec.Struct):
    text: str


class _Reasoning(msgspec.Struct, tag_field="type", tag="reasoning"):
    summary: list[_Thought] | None = None
    content: list[_Thought] | None = None
    encrypted_content: str | None = None


def to_messages(items: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Reasoning, text and calls that follow each other are one turn of the assistant."""
    try:
        typed = [{"type": "message", **item} for item in items]
        parsed = msgspec.convert(
            typed, list[_Message | _Call | _CustomCall | _CallOutput | _CustomCallOutput | _Reasoning]
        )
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"An item of input cannot be read: {error}. This server takes {', '.join(ITEM_TYPES)} and "
            "item_reference items, with images and files given in the item itself."
        ) from None

    messages: list[dict[str, Any]] = []
    for item in parsed:
        if isinstance(item, _CallOutput):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
        elif isinstance(item, _Message) and item.role != "assistant":
            messages.append({"role": item.role, "content": _content(item.content)})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": []})
            _add_to_turn(messages[-1], item)
    return messages


def _add_to_turn(turn: dict[str, Any], item: _Message | _Call | _Reasoning) -> None:
    if isinstance(item, _Message):
        content = _content(item.content)
        if turn["content"]:  # such as a comment before a call, and then the final answer
            turn["content"].append({"type": "text", "text": "\n\n"})
        turn["content"] += [{"type": "text", "text": content}] if isinstance(content, str) else content
    elif isinstance(item, _Call):
        arguments = custom_arguments(item.arguments) if isinstance(item, _CustomCall) else item.arguments
        function = {"name": function_name(item.name, item.namespace), "arguments": arguments}
        turn.setdefault("tool_calls", []).append(
            {"id": item.call_id, "type": "function", "function": function}
        )
    else:
        text = "".join(thought.text for thought in item.content or item.summary or ())
        if text:
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text
        unpack_attachments(turn, item.encrypted_content or "")


def _content(content: _Content) -> str | list[dict[str, Any]]:
    return content if isinstance(content, str) else [_part(part) for part in content]


def _part(part: _Text | _Refusal | _Image | _File) -> dict[str, Any]:
    if isinstance(part, _Image):
        detail = {"detail": part.detail} if part.detail else {}
        return {"type": "image_url", "image_url": {"url": part.image_url, **detail}}
    if isinstance(part, _File):
        if not (part.file_data or part.file_url):
            raise ConfigError(
                "This server stores no files. Give an input_file its file_data or its file_url."
            )
        name = {"filename": part.filename} if part.filename else {}
        return {"type": "file", "file": {"file_data": part.file_data or part.file_url, **name}}
    return {"type": "text", "text": part.refusal if isinstance(part, _Refusal) else part.text}
