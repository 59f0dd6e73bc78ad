"""Tools and typed output: what a reply may hold besides prose, in OpenAI's terms."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from forkpoint.core.errors import ConfigError, unknown_name_error

Json = Mapping[str, Any]

_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_TOOL_EXAMPLE = '{"type": "function", "function": {"name": ..., "parameters": {...}}}'


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    tools: Sequence[Json] = ()
    choice: Literal["auto", "none", "required"] = "none"
    named: str | None = None
    """The one tool that must be called."""
    parallel: bool | None = None
    response_format: Json | None = None
    regex: str | None = None
    """A regular expression that the whole answer must match, on a backend that enforces one."""

    @classmethod
    def parse(
        cls,
        tools: Sequence[Json],
        tool_choice: str | Json | None,
        parallel: bool | None,
        response_format: Any,
    ) -> ReplyFormat:
        names = [_tool_name(tool, f"tools[{index}]") for index, tool in enumerate(tools)]
        if len(set(names)) < len(names):
            raise ConfigError("Two tools have the same name. Rename one.")
        choice: Any = "auto" if tool_choice is None else tool_choice
        match choice:
            case {"type": "allowed_tools", "allowed_tools": {"mode": str(mode), "tools": list(allowed)}}:
                allowed_names = [_chosen_name(tool) for tool in allowed]
                if unknown := [name for name in allowed_names if name not in names]:
                    raise unknown_name_error("tool in allowed_tools:", unknown[0], names)
                tools = [tool for tool, name in zip(tools, names, strict=True) if name in allowed_names]
                choice = mode
        named = None
        if choice not in ("auto", "none", "required"):
            named = _chosen_name(choice)
            choice = "required"
            if named not in names:
                raise unknown_name_error("tool_choice", named, ["auto", "none", "required", *names])
        if choice == "required" and not tools:
            raise ConfigError("tool_choice is 'required', but there are no tools. Give some.")
        return cls(tools, choice if tools else "none", named, parallel, _checked_format(response_format))

    @classmethod
    def of_schema(cls, schema: Json) -> ReplyFormat:
        return cls(
            response_format={"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        )

    @property
    def callable(self) -> Sequence[Json]:
        """The tools that this reply may call."""
        if self.choice == "none":
            return ()
        return [tool for tool in self.tools if self.named in (None, tool["function"]["name"])]

    @property
    def parameters(self) -> dict[str, Json]:
        """The schema of each callable tool. A function fails on an argument that it does not name."""
        closed = {"type": "object", "additionalProperties": False}
        # Beside these, the properties are named elsewhere, and closing the object would forbid them all.
        indirect = {"$ref", "allOf", "anyOf", "oneOf"}
        schemas = {}
        for tool in self.callable:
            schema = tool["function"].get("parameters") or {}
            schemas[tool["function"]["name"]] = schema if indirect & schema.keys() else {**closed, **schema}
        return schemas

    @property
    def schema(self) -> Json | None:
        if self.response_format is None:
            return None
        return self.response_format.get("json_schema", {}).get("schema") or {"type": "object"}

    @property
    def is_typed(self) -> bool:
        """Whether an answer keeps to a schema or a regular expression."""
        return self.response_format is not None or self.regex is not None

    @property
    def is_constrained(self) -> bool:
        """Whether the reply cannot be prose."""
        return self.choice == "required" or self.is_typed

    @property
    def is_prose(self) -> bool:
        """Whether the reply can only be prose."""
        return self.choice == "none" and not self.is_typed


def _tool_name(tool: Json, where: str) -> str:
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, Mapping):
        raise ConfigError(f"{where} must be a function tool, like {_TOOL_EXAMPLE}.")
    name = function.get("name")
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ConfigError(f"{where} needs a name of up to 128 letters, digits, dots, dashes or underscores.")
    if not isinstance(function.get("parameters"), Mapping | None):
        raise ConfigError(f"The parameters of {where} must be a JSON schema, as a mapping.")
    return name


def _chosen_name(choice: str | Json) -> str:
    match choice:
        case str(name) | {"type": "function", "function": {"name": str(name)}}:
            return name
    raise ConfigError(
        "tool_choice must be 'auto', 'none', 'required', or "
        '{"type": "function", "function": {"name": ...}}.'
    )


def _checked_format(given: Any) -> Json | None:
    if isinstance(given, type) and hasattr(given, "model_json_schema"):  # a pydantic model
        described = {"name": given.__name__, "schema": given.model_json_schema()}
        return {"type": "json_schema", "json_schema": described}
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "json_object"}
        case {"type": "json_schema", "json_schema": {"schema": Mapping()} as described}:
            return {"type": "json_schema", "json_schema": {"name": "reply", **described}}
        case {"type": "json_schema", "json_schema": {"name": str()} as described} if not described.get(
            "schema"
        ):
            return {"type": "json_object"}
    raise ConfigError(
        'response_format must be {"type": "json_object"}, a pydantic model, or '
        '{"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}.'
    )
