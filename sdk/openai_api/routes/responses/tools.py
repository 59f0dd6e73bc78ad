"""The tools of the Responses API, as the plain functions that a model is trained to call.

A custom tool takes free text, and becomes a function with one string. A namespace's name goes before those of
its tools. A hosted tool is left out, because nothing here could run it.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from forkpoint.core.errors import CapabilityError, unknown_name_error

_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Grammar(msgspec.Struct):
    syntax: str = ""
    definition: str = ""


class _Tool(msgspec.Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _Grammar | None = None
    tools: list[_Tool] = []


class Origin(NamedTuple):
    """The tool that a function stands for."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """Arguments of any other shape go to the tool as they are, so that its error can correct the model."""
    with suppress(ValueError, RecursionError):
        match json.loads(arguments):
            case {"input": str(text)}:
                return text
    return arguments


class Toolbox:
    def __init__(self, tools: Sequence[Mapping[str, Any]]) -> None:
        self.left_out: list[str] = []
        """What the model is not offered, or not held to."""
        self._functions: list[dict[str, Any]] = []
        self._origins: dict[str, Origin] = {}
        for tool in msgspec.convert(tools, list[_Tool]):
            if tool.description and tool.tools:  # a model is shown only functions, so the first one has it
                first = tool.tools[0]
                about = f"About the {tool.name} tools: {tool.description}"
                first.description = f"{first.description or ''}\n\n{about}".strip()
            for member in tool.tools if tool.type == "namespace" else [tool]:
                self._add(member, tool.name if member is not tool else None)

    def origin(self, function: str) -> Origin:
        return self._origins.get(function) or Origin(function)

    def chat_fields(self, choice: str | Mapping[str, Any]) -> dict[str, Any]:
        """`tools` and `tool_choice`, as Chat Completions has them."""
        functions = self._functions
        match choice:
            case {"type": "function" | "custom", "name": str(name), **rest}:
                named = function_name(name, str(rest.get("namespace") or ""))
                choice = {"type": "function", "function": {"name": named}}
            case {"type": "allowed_tools", "mode": str(mode), "tools": list(allowed)}:
                names = {tool.name for tool in msgspec.convert(allowed, list[_Tool])}
                known = {name for origin in self._origins.values() for name in origin[:2] if name}
                if unknown := names - known - {""}:  # a hosted tool has no name
                    raise unknown_name_error("tool in allowed_tools:", min(unknown), sorted(known))
                functions = [it for it in functions if names.intersection(self.origin(it["name"])[:2])]
                choice = mode
            case Mapping():
                raise _cannot_run(str(choice.get("type")))
        if choice == "required" and self.left_out and not functions:
            raise _cannot_run(self.left_out[0].removeprefix("tools."))
        return {"tools": [{"type": "function", "function": it} for it in functions], "tool_choice": choice}

    def _add(self, tool: _Tool, namespace: str | None) -> None:
        if tool.type not in ("function", "custom"):
            self.left_out.append(f"tools.{tool.type}")
            return
        name = function_name(tool.name, namespace)
        description = tool.description
        if tool.format and tool.format.definition:
            grammar = f"The input keeps to this {tool.format.syntax} grammar:\n{tool.format.definition}"
            description = f"{description or ''}\n\n{grammar}".strip()
            self.left_out.append(f"tools.{name}.format")
        parameters = _CUSTOM_PARAMETERS if tool.type == "custom" else tool.parameters
        function = {"name": name, "description": description, "parameters": parameters, "strict": tool.strict}
        self._functions.append({key: value for key, value in function.items() if value is not None})
        self._origins[name] = Origin(tool.name, namespace, tool.type == "custom")


def _cannot_run(kind: str) -> CapabilityError:
    return CapabilityError(
        f"tool_choice requires the tool {kind!r:.80}, which this server cannot run. It takes function, "
        "custom and namespace tools, which the client runs."
    )
