"""Checking a reply against a JSON schema, and loosening a schema that a grammar cannot express."""

from __future__ import annotations

import functools
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import regex

from forkpoint.core.threads import in_thread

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
_CHECK_SECONDS = 1.0
_SECONDS_PER_CHARACTER = 2e-5  # several times what a long reply needs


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


async def violation(text: str, schema: Schema) -> str | None:
    """Say which field of the JSON text breaks which keyword. None if the text keeps to the schema.

    A pattern or a few references can make a check take for ever, so it has a thread and a time limit.
    """
    seconds = _CHECK_SECONDS + _SECONDS_PER_CHARACTER * len(text)
    try:
        return await in_thread(_violation, text, schema, seconds)
    except TimeoutError:
        return f"checking it took over {seconds:.0f} s, so simplify the schema's patterns and references"


def _violation(text: str, schema: Schema, seconds: float) -> str | None:
    import jsonschema
    import referencing.exceptions

    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return "the reply is not JSON"
    draft: Any = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        draft.check_schema(dict(schema), format_checker=None)
        keywords = _TimedKeywords(draft.VALIDATORS, seconds).by_name()
        checker = jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]
        # At each `$schema`, jsonschema would go back to its own keywords.
        plain = json.loads(json.dumps(schema, default=dict), object_hook=_without_draft_name)
        # With an empty registry, no $ref is fetched.
        errors = checker(plain, registry=referencing.Registry()).iter_errors(document)
        error = jsonschema.exceptions.best_match(errors)
    except (jsonschema.SchemaError, referencing.exceptions.Unresolvable, regex.error, RecursionError):
        return None  # only the server that took this schema knows what it means
    if error is None:
        return None
    return f"at {error.json_path}, {error.message:.200} (the keyword {error.validator})"


def _without_draft_name(schema: dict[str, Any]) -> dict[str, Any]:
    if isinstance(schema.get("$schema"), str):
        del schema["$schema"]
    return schema


class _TimedKeywords:
    """jsonschema's keywords, each of which raises `TimeoutError` once the thread has used its CPU time.

    Patterns are matched by `regex`. Unlike `re`, it has JSON Schema's Unicode classes and a time limit.
    """

    def __init__(self, keywords: Mapping[str, Callable[..., Any]], seconds: float) -> None:
        self._keywords = {**keywords, "pattern": self._pattern}
        self._deadline = time.thread_time() + seconds

    def by_name(self) -> dict[str, Callable[..., Any]]:
        return {name: functools.partial(self._apply, name) for name in self._keywords}

    def _apply(self, name: str, validator: object, _: object, value: object, schema: Schema) -> Any:
        self._seconds_left()
        if isinstance(value, dict) and "patternProperties" in schema:
            schema = {**schema, "patternProperties": self._as_literals(schema["patternProperties"], value)}
        return self._keywords[name](validator, schema[name], value, schema)

    def _pattern(self, _: object, pattern: str, value: object, __: object) -> Iterator[Exception]:
        import jsonschema

        if isinstance(value, str) and not self._matches(pattern, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")

    def _as_literals(self, by_pattern: Schema, value: Mapping[str, Any]) -> Schema:
        """Replace patterns with ones that only spell the value's keys, which are safe for `re` to run."""
        literals = {}
        for key in value:
            if schemas := [schema for pattern, schema in by_pattern.items() if self._matches(pattern, key)]:
                literals[rf"\A{re.escape(key)}\Z"] = {"allOf": schemas}
        return literals

    def _matches(self, pattern: str, text: str) -> bool:
        return regex.search(pattern, text, timeout=self._seconds_left(), concurrent=True) is not None

    def _seconds_left(self) -> float:
        seconds = self._deadline - time.thread_time()
        if seconds <= 0:
            raise TimeoutError
        return seconds
