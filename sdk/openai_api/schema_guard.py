"""The limits on a request's schemas and regular expressions, whose cost does not follow from their size."""

from __future__ import annotations

import functools
import json
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from forkpoint.core.errors import ConfigError
from forkpoint.core.formats.schemas import referenced
from forkpoint.core.grammars.matcher import Matcher, regex_lark, schema_lark
from forkpoint.openai_api.guard import Limits

_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
"""The keywords whose subschemas apply to the same value as their parent."""
_ALL_TOGETHER = 12  # an agent may have hundreds of tools, whose one grammar is compiled on a thread
_REPEAT = re.compile(r"(\)?)\{(\d{1,18})")


def check_constraints(constraints: Sequence[Any], limits: Limits) -> None:
    """Refuse regular expressions and JSON schemas that would hold the event loop. This blocks."""
    texts = [json.dumps(constraint) for constraint in constraints]
    limits.require("schema_characters", sum(map(len, texts)), "The length of all schemas")
    parts = 0
    for constraint in constraints:
        if isinstance(constraint, str):
            limits.require("phrase_length", len(constraint), "The regex's length")
            _check_pattern(constraint, limits)
        for subschema in _objects_in(constraint):
            _check_keywords(subschema, limits)
            for _ in _applied_with(subschema, constraint):
                parts += 1
                limits.require("schema_parts", parts, "With references followed, the number of subschemas")

    total = 0.0
    for text in texts:
        seconds = _seconds_to_compile(text)
        total += seconds
        if seconds > limits.grammar_seconds or total > _ALL_TOGETHER * limits.grammar_seconds:
            raise ConfigError(
                f"This server allows {limits.grammar_seconds:g} s to compile a schema, and {_ALL_TOGETHER} "
                "times that for all of them (grammar_seconds). Send simpler or fewer ones."
            )


def _check_keywords(schema: Mapping[str, Any], limits: Limits) -> None:
    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(schema.get(keyword), str) and not schema[keyword].startswith("#"):
            raise ConfigError("A schema's $ref must point within the schema, not to a URL or a file.")
    if isinstance(schema.get("properties"), Mapping):
        limits.require("schema_properties", len(schema["properties"]), "The number of an object's properties")

    has_pattern = isinstance(schema.get("pattern"), str)  # else it is a property of that name
    if has_pattern:
        _check_pattern(schema["pattern"], limits)
    if (has_pattern or schema.keys() & {"patternProperties", "x-guidance"}) and not limits.schema_patterns:
        raise ConfigError(
            "A schema has a pattern, and this server takes no regular expressions. Remove it, or start the "
            "server with --limit schema_patterns=true."
        )


def _check_pattern(pattern: str, limits: Limits) -> None:
    """A grammar spells out all the text that must come next, which nested repeats make very long."""
    repeats = _REPEAT.findall(pattern)
    of_groups = math.prod(int(count) or 1 for is_group, count in repeats if is_group)
    of_characters = max((int(count) or 1 for is_group, count in repeats if not is_group), default=1)
    limits.require("pattern_repeats", of_groups * of_characters, "The product of a pattern's repeats")


def _objects_in(data: Any) -> Iterator[Mapping[str, Any]]:
    """Every object at any depth. That includes data such as defaults, since a $ref can point to any part."""
    if isinstance(data, Mapping):
        yield data
        data = list(data.values())
    for inner in data if isinstance(data, list) else ():
        yield from _objects_in(inner)


def _applied_with(schema: Mapping[str, Any], root: Any) -> Iterator[Mapping[str, Any]]:
    """The schema, and each that applies to the same value. References in a circle make that endless."""
    waiting: list[Any] = [schema]
    while waiting:
        each = waiting.pop()
        if isinstance(each, list):
            waiting += each
        elif isinstance(each, Mapping):
            yield each
            waiting += [each[keyword] for keyword in _SAME_VALUE if keyword in each]
            if isinstance(each.get("$ref"), str):
                waiting.append(referenced(each["$ref"], root))


@functools.lru_cache(maxsize=256)  # an agent sends the same tools with every turn
def _seconds_to_compile(constraint_json: str) -> float:
    """llguidance lets other threads run meanwhile. What it cannot compile is reported when it is needed."""
    constraint = json.loads(constraint_json)
    started = time.thread_time()
    with suppress(ConfigError):
        if isinstance(constraint, str):
            Matcher(regex_lark(constraint)).next_bytes()
        elif isinstance(constraint, dict):
            Matcher(schema_lark(constraint)).next_bytes()
    return time.thread_time() - started
