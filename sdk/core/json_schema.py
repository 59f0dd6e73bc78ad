"""Checking a reply against a JSON schema, and loosening a schema that a grammar cannot express."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import regex

Schema = Mapping[str, Any]

ASSERTIONS = frozenset(
    {
        *("pattern", "format", "minLength", "maxLength"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("uniqueItems", "contains", "minContains", "maxContains", "minProperties", "maxProperties"),
        *("not", "if", "then", "else", "dependentRequired", "dependentSchemas", "propertyNames"),
    }
)
"""The keywords that only narrow a schema. Grammars often lack them, and a schema can do without them."""

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_INNER_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_COMBINED = ("anyOf", "oneOf", "$ref")
_PATTERN_SECONDS = 1.0


def map_subschemas(schema: Any, change: Callable[[dict[str, Any], str], Any], path: str = "$") -> Any:
    """Apply `change` to the schema and to each schema in it. `change` also gets the path of the field."""
    if isinstance(schema, list | tuple):
        return [map_subschemas(member, change, path) for member in schema]
    if not isinstance(schema, Mapping):
        return schema
    mapped = dict(schema)
    for keyword, value in schema.items():
        if keyword in _INNER_SCHEMAS:
            mapped[keyword] = map_subschemas(value, change, path)
        elif keyword in _NAMED_SCHEMAS and isinstance(value, Mapping):
            mapped[keyword] = {
                name: map_subschemas(inner, change, f"{path}.{name}") for name, inner in value.items()
            }
    return change(mapped, path)


def without_assertions(schema: Schema) -> Schema:
    """The structure of the schema alone, which any server can compile."""

    def strip(subschema: dict[str, Any], _: str) -> dict[str, Any]:
        return {keyword: value for keyword, value in subschema.items() if keyword not in ASSERTIONS}

    stripped: Schema = map_subschemas(schema, strip)
    return stripped


def with_closed_objects(schema: Schema) -> Schema:
    """The schema as servers' grammars read it: an object has no other keys, unless the schema says so."""

    def close(subschema: dict[str, Any], _: str) -> dict[str, Any]:
        is_plain = "properties" in subschema and subschema.keys().isdisjoint(_COMBINED)
        return {"additionalProperties": False, **subschema} if is_plain else subschema

    closed: Schema = map_subschemas(schema, close)
    return schema if "allOf" in json.dumps(schema) else closed


def is_well_formed(schema: Schema) -> bool:
    import jsonschema  # it takes a tenth of a second to load

    try:
        jsonschema.Draft202012Validator.check_schema(dict(schema))
    except jsonschema.SchemaError:
        return False
    return True


def violation(text: str, schema: Schema) -> str | None:
    """Say which field of the JSON text breaks which keyword. None if the text keeps to the schema."""
    import jsonschema
    import referencing.exceptions

    def pattern(_: object, wanted: str, value: object, __: object) -> Iterator[jsonschema.ValidationError]:
        # Unlike `re`, this engine has the Unicode classes of JSON Schema's patterns, and a time limit.
        if isinstance(value, str) and not regex.search(wanted, value, timeout=_PATTERN_SECONDS):
            yield jsonschema.ValidationError(f"{value!r} does not match {wanted!r}")

    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return "the reply is not JSON"
    draft: Any = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    checker = jsonschema.validators.extend(draft, {"pattern": pattern})  # type: ignore[no-untyped-call]
    try:
        draft.check_schema(dict(schema), format_checker=None)
        # With an empty registry, no $ref is fetched.
        errors = checker(schema, registry=referencing.Registry()).iter_errors(document)
        error = jsonschema.exceptions.best_match(errors)
    except (jsonschema.SchemaError, referencing.exceptions.Unresolvable, regex.error, RecursionError):
        return None  # only the server that took this schema knows what it means
    except TimeoutError:
        return f"a pattern took over {_PATTERN_SECONDS:g} s to check"
    if error is None:
        return None
    return f"at {error.json_path}, {error.message:.200} (the keyword {error.validator})"
