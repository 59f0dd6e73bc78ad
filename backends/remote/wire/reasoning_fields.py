"""What a provider attaches to an assistant's turn: joining it from a stream, and sending it back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from forkpoint.backends.remote.dialects import Dialect, merged
from forkpoint.core.request.prompt import ATTACHMENTS, PARTS, REASONING_FIELDS, Message, reasoning_of

_STREAMED = ("text", "summary", "thinking", "signature", "data", "encrypted_content")
"""The fields of an item that may come in pieces."""


def join_attachments(deltas: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The fields of a whole message, from their parts in a stream."""
    joined: dict[str, Any] = {}
    for delta in deltas:
        for name, part in delta.items():
            so_far = joined.get(name)
            if isinstance(part, list):
                joined[name] = _join_items(so_far if isinstance(so_far, list) else [], part)
            elif isinstance(part, Mapping) and isinstance(so_far, Mapping):
                joined[name] = merged(so_far, part)
            elif isinstance(part, str) and isinstance(so_far, str) and part != so_far:
                joined[name] = so_far + part
            else:
                joined[name] = part
    return joined


def _join_items(items: Sequence[Any], parts: Sequence[Any]) -> list[Any]:
    joined = list(items)
    for part in parts:
        # Without an index, a part can only go on with the latest item.
        is_numbered = isinstance(part, Mapping) and part.get("index") is not None
        candidates = range(len(joined)) if is_numbered else range(len(joined))[-1:]
        index = next((index for index in reversed(candidates) if _goes_on(joined[index], part)), None)
        if index is None:
            joined.append(part)
        else:
            joined[index] = _extended(joined[index], part)
    return joined


def _goes_on(item: Any, part: Any) -> bool:
    if not (isinstance(item, Mapping) and isinstance(part, Mapping)):
        return False
    for name in ("type", "index", "id"):
        if None not in (item.get(name), part.get(name)) and item[name] != part[name]:
            return False
    has_text = any(part.get(name) for name in ("text", "summary", "thinking"))
    if item.get("signature") and has_text:
        return False  # a signature closes its item
    is_named = part.get("index") is not None or part.get("id") is not None
    return is_named or not (part.get("data") or part.get("encrypted_content"))


def _extended(item: Mapping[str, Any], part: Mapping[str, Any]) -> dict[str, Any]:
    extended = dict(item)
    for name, value in part.items():
        so_far = item.get(name)
        if name in _STREAMED and isinstance(so_far, str) and isinstance(value, str):
            is_repeat = name not in ("text", "summary", "thinking") and value == so_far
            extended[name] = so_far if is_repeat else so_far + value
        elif value is not None:
            extended[name] = value
    return extended


def for_api(messages: Sequence[Message], dialect: Dialect) -> list[Message]:
    """The messages as this API takes them, with all their parts and with reasoning in the right field."""
    sent = []
    for message in messages:
        turn = _turn_for(message, dialect) if message["role"] == "assistant" else message
        sent.append({**_without(turn, PARTS), "content": turn[PARTS]} if PARTS in turn else turn)
    return sent


def _turn_for(message: Message, dialect: Dialect) -> Message:
    field = dialect.reasoning_field
    left_out = {name for name in ATTACHMENTS if name not in dialect.attachments}
    if field != "as_given":
        left_out.update(REASONING_FIELDS)
    turn = {name: value for name, value in message.items() if name not in left_out}
    if message.get("tool_calls") and "extra_content" in left_out:
        turn["tool_calls"] = [_without(call, "extra_content") for call in message["tool_calls"]]

    reasoning = reasoning_of(message)
    if field in ("chunks", "none"):
        signature = turn.pop("reasoning_signature", None)
        if reasoning and field == "chunks":
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]}
            answer = [{"type": "text", "text": message["content"]}] if message["content"] else []
            turn["content"] = [{**thought, "signature": signature} if signature else thought, *answer]
    elif field != "as_given" and (reasoning or field in message):
        turn[field] = reasoning
    return turn


def _without(mapping: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name != key}
