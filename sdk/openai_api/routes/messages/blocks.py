"""From the content blocks of Anthropic's Messages API to chat messages."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from forkpoint.openai_api.routes.attachments import unpack_attachments

_BETWEEN_BLOCKS = "\n\n"
# Claude Code sends this block first, where it would spoil the prefix cache.
_BILLING_BLOCK = "x-anthropic-billing-header:"


class Text(msgspec.Struct, tag_field="type", tag="text"):
    text: str


class _Source(msgspec.Struct):
    type: Literal["base64", "url", "text"]
    media_type: str = ""
    data: str = ""
    url: str = ""

    @property
    def address(self) -> str:
        return self.url if self.type == "url" else f"data:{self.media_type};base64,{self.data}"


class _Image(msgspec.Struct, tag_field="type", tag="image"):
    source: _Source


class _Document(msgspec.Struct, tag_field="type", tag="document"):
    source: _Source
    title: str | None = None


class _ToolReference(msgspec.Struct, tag_field="type", tag="tool_reference"):
    tool_name: str


class _ToolResult(msgspec.Struct, tag_field="type", tag="tool_result"):
    tool_use_id: str
    content: str | list[Text | _Image | _Document | _ToolReference] = ""
    is_error: bool | None = None


class _ToolUse(msgspec.Struct, tag_field="type", tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class _Thinking(msgspec.Struct, tag_field="type", tag="thinking"):
    thinking: str
    signature: str = ""


class _RedactedThinking(msgspec.Struct, tag_field="type", tag="redacted_thinking"):
    data: str


class _User(msgspec.Struct, tag_field="role", tag="user"):
    content: str | list[Text | _Image | _Document | _ToolResult]


class _Assistant(msgspec.Struct, tag_field="role", tag="assistant"):
    content: str | list[Text | _ToolUse | _Thinking | _RedactedThinking]


class _System(msgspec.Struct, tag_field="role", tag="system"):
    content: str | list[Text]


Turn = _User | _Assistant | _System


def to_messages(system: str | list[Text], turns: Sequence[Turn]) -> list[dict[str, Any]]:
    if not isinstance(system, str):
        system = [block for block in system if not block.text.startswith(_BILLING_BLOCK)]
    messages: list[dict[str, Any]] = []
    for turn in [_System(system), *turns]:
        if isinstance(turn, _Assistant):
            messages.append(_assistant_message(turn))
        elif isinstance(turn, _User):
            messages += _user_messages(turn)
        elif turn.content:
            messages.append({"role": "system", "content": _content(turn.content)})
    return messages


def _user_messages(turn: _User) -> list[dict[str, Any]]:
    """Convert a user's turn. Each tool result becomes a message, and those come before the user's words."""
    blocks = [Text(turn.content)] if isinstance(turn.content, str) else turn.content
    messages = [_tool_message(block) for block in blocks if isinstance(block, _ToolResult)]
    if others := [block for block in blocks if not isinstance(block, _ToolResult)]:
        messages.append({"role": "user", "content": _content(others)})
    return messages


def _tool_message(result: _ToolResult) -> dict[str, Any]:
    blocks = [Text(result.content)] if isinstance(result.content, str) else result.content
    failure = [Text("The call failed.")] if result.is_error else []  # a chat message has no such flag
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": _content([*failure, *blocks])}


def _assistant_message(turn: _Assistant) -> dict[str, Any]:
    blocks = [Text(turn.content)] if isinstance(turn.content, str) else turn.content
    texts = [block for block in blocks if isinstance(block, Text)]
    message: dict[str, Any] = {"role": "assistant", "content": _content(texts)}
    if calls := [_call(block) for block in blocks if isinstance(block, _ToolUse)]:
        message["tool_calls"] = calls
    if thoughts := [block.thinking for block in blocks if isinstance(block, _Thinking)]:
        message["reasoning_content"] = _BETWEEN_BLOCKS.join(thoughts)
    for block in blocks:
        if isinstance(block, _RedactedThinking):
            unpack_attachments(message, block.data)
    return message


def _call(block: _ToolUse) -> dict[str, Any]:
    function = {"name": block.name, "arguments": json.dumps(block.input, ensure_ascii=False)}
    return {"id": block.id, "type": "function", "function": function}


def _content(
    blocks: str | Sequence[Text | _Image | _Document | _ToolReference],
) -> str | list[dict[str, Any]]:
    """Blocks that are all text become one string, since a template would join them with nothing between."""
    if isinstance(blocks, str):
        return blocks
    parts = [_part(block) for block in blocks]
    if all(part["type"] == "text" for part in parts):
        return _BETWEEN_BLOCKS.join(part["text"] for part in parts)
    return parts


def _part(block: Text | _Image | _Document | _ToolReference) -> dict[str, Any]:
    if isinstance(block, Text):
        return {"type": "text", "text": block.text}
    if isinstance(block, _ToolReference):
        return {"type": "text", "text": block.tool_name}
    if isinstance(block, _Image):
        return {"type": "image_url", "image_url": {"url": block.source.address}}
    if block.source.type == "text":
        return {"type": "text", "text": _BETWEEN_BLOCKS.join(filter(None, [block.title, block.source.data]))}
    return {
        "type": "file",
        "file": {"file_data": block.source.address, "filename": block.title or "document.pdf"},
    }
