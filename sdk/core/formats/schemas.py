"""Looking into a tool's JSON schema, for call formats in which a value's type is not written."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from forkpoint.core.json_schema import Schema

_DEEPEST = 16  # references may go round in a circle


def resolved(schema: Any, root: Schema) -> Schema:
    """`schema` with a local `$ref`, or an `allOf` of one, replaced by what it points to."""
    for _ in range(_DEEPEST):
        if not isinstance(schema, Mapping):
            return {}  # `true`, which allows anything
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference.startswith("#"):
            schema = referenced(reference, root)
        elif isinstance(schema.get("allOf"), list) and len(schema["allOf"]) == 1:
            schema = schema["allOf"][0]
        else:
            return schema
    return {}


def alternatives(schema: Schema) -> list[Any]:
    """The members of an `anyOf` or a `oneOf`."""
    members = schema.get("anyOf") or schema.get("oneOf")
    return members if isinstance(members, list) else []


def listed_values(schema: Schema) -> list[Any]:
    """The values of an `enum` or a `const`."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def declared_types(schema: Schema) -> list[str]:
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    return [name for name in names if isinstance(name, str)]


def types_of(schema: Any, root: Schema) -> frozenset[str]:
    """The JSON types that a value may have. It is empty if the schema does not say."""
    types: set[str] = set()
    for option in _options(schema, root):
        types.update(declared_types(option) or map(json_type, listed_values(option)))
    return frozenset(types)


def enumerated(schema: Any, root: Schema) -> list[Any]:
    """The values that are listed under any of the schema's alternatives."""
    return [value for option in _options(schema, root) for value in listed_values(option)]


def properties_of(schema: Any, root: Schema) -> dict[str, Any]:
    """The properties that an object may have, under any of the schema's alternatives."""
    properties: dict[str, Any] = {}
    for option in _options(schema, root):
        if isinstance(option.get("properties"), Mapping):
            properties |= option["properties"]
    return properties


def member_schemas(schemas: Sequence[Any], key: str, root: Schema) -> list[Any]:
    """Every schema that the value of this key may have, in an object of any of these schemas."""
    members = []
    for option in (option for schema in schemas for option in _options(schema, root)):
        properties = option.get("properties")
        by_pattern = option.get("patternProperties")
        if isinstance(properties, Mapping) and key in properties:
            members.append(properties[key])
        else:
            members.append(option.get("additionalProperties"))
            members += by_pattern.values() if isinstance(by_pattern, Mapping) else ()
        constants = [each for each in listed_values(option) if isinstance(each, Mapping) and key in each]
        members += [{"const": constant[key]} for constant in constants]
    return [member for member in members if member]


def item_schemas(schemas: Sequence[Any], root: Schema) -> list[Any]:
    """Every schema that an item may have, in an array of any of these schemas."""
    items: list[Any] = []
    for option in (option for schema in schemas for option in _options(schema, root)):
        for given in (option.get("items"), option.get("prefixItems")):
            items += given if isinstance(given, list) else [given]
        items += [{"enum": constant} for constant in listed_values(option) if isinstance(constant, list)]
    return [item for item in items if item]


def json_type(value: Any) -> str:
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return "null" if value is None else names.get(type(value), "")


def _options(schema: Any, root: Schema, depth: int = 0) -> Iterator[Schema]:
    schema = resolved(schema, root)
    yield schema
    parts = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
    for member in [*alternatives(schema), *parts] if depth < 3 else ():
        yield from _options(member, root, depth + 1)


def referenced(reference: str, root: Schema) -> Any:
    """What a `$ref` within the schema points to. None if there is no such part."""
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, Mapping) else None
    return target
