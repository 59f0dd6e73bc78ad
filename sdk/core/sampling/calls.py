"""Tool calls, whole and in the parts that tokens spell."""

import json
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A whole call. In a stream it comes in parts, of which only the first has `id` and `name`."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""
    """JSON text."""
    extra_content: Mapping[str, Any] | None = None
    """What a vendor attaches to a call, and wants back with its result."""

    def to_openai(self) -> dict[str, Any]:
        extra = {"extra_content": self.extra_content} if self.extra_content else {}
        if not self.id:
            return {"function": {"arguments": self.arguments}, **extra}
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function, **extra}


def new_call_id() -> str:
    return uuid.uuid4().hex[-9:]  # Mistral's templates take nine letters or digits, and no other form


def join_calls(parts: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    """Whole calls from their streamed parts. The first part of each has its name and id."""
    parts_by_index: dict[int, list[ToolCall]] = {}
    for part in parts:
        parts_by_index.setdefault(part.index, []).append(part)
    calls = []
    for call_parts in parts_by_index.values():
        arguments = "".join(part.arguments for part in call_parts)
        extra = {name: value for part in call_parts for name, value in (part.extra_content or {}).items()}
        calls.append(replace(call_parts[0], arguments=arguments, extra_content=extra or None))
    return tuple(calls)


def arguments_value(text: str) -> Any:
    """A value that is equal for arguments that are equal as JSON. Text that is not JSON stands for itself."""
    try:
        return _comparable(json.loads(text or "{}"))
    except (ValueError, RecursionError):
        return text


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    return (value,) if isinstance(value, bool) else value  # to Python, True equals 1


def argument_texts(call: ToolCall) -> list[str]:
    """The text values in a call's arguments. Arguments that are not JSON count as one text."""
    try:
        return list(strings_in(json.loads(call.arguments)))
    except (ValueError, RecursionError):
        return [call.arguments]


def strings_in(value: Any) -> Iterator[str]:
    """The strings of a JSON value, at any depth and without its keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)
