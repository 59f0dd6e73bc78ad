"""The grammar of the values that a JSON schema allows, in JSON or in a syntax like it.

No library writes the syntaxes of all families, and the base install has none that writes GBNF.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any

from forkpoint.core.formats.calls import JsonArguments, QuotedArguments
from forkpoint.core.formats.schemas import alternatives, declared_types, listed_values, resolved
from forkpoint.core.grammars.notations import Notation
from forkpoint.core.json_schema import ASSERTIONS, Schema

UNENFORCED = ASSERTIONS | {"prefixItems", "patternProperties", "allOf"}

_TYPES = ("object", "array", "string", "number", "boolean", "null")
_MOST_KEYS_IN_ANY_ORDER = 6
_MOST_COUNTED_ITEMS = 64  # servers unroll a repetition


class Values:
    def __init__(self, notation: Notation, syntax: JsonArguments | QuotedArguments, root: Schema) -> None:
        self._notation = notation
        self._syntax = syntax
        self._root = root
        self._rules: dict[str, str] = {}
        self._comma = '"," " "?'

    def of(self, schema: Any) -> str:
        """The rule for a value of `schema`, which is the root or part of it."""
        notation = self._notation
        schema = resolved(schema, self._root)
        is_left_to_notation = isinstance(self._syntax, JsonArguments) and not _has_keys_to_order(schema)
        own = notation.json(schema, self._root) if is_left_to_notation else None
        if own:
            return own
        key = json.dumps(schema, default=str)
        if key not in self._rules:
            self._rules[key] = notation.rule()  # before its body, which may refer to it
            notation.unenforced |= UNENFORCED & schema.keys()
            notation.define(self._rules[key], notation.any_of(self._options(schema)))
        return self._rules[key]

    def _options(self, schema: Schema) -> list[str]:
        if listed_values(schema):
            return [self._notation.literal(self._syntax.write(value)) for value in listed_values(schema)]
        if alternatives(schema) and "properties" not in schema:
            return [self.of(member) for member in alternatives(schema)]
        if alternatives(schema):
            self._notation.unenforced.add("anyOf")
        implied = ["object"] if "properties" in schema else _TYPES
        types = [name for name in declared_types(schema) if name in (*_TYPES, "integer")]
        return [self._of_type(name, schema) for name in types or implied]

    def _of_type(self, name: str, schema: Schema) -> str:
        one_of = self._notation.one_of
        digits = f"{one_of('[0-9]')}{{1,16}}"
        integer = f'"-"? ("0" | {one_of("[1-9]")} {one_of("[0-9]")}{{0,18}})'
        match name:
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "string":
                return self._string()
            case "integer":
                return integer
            case "number":
                return f'{integer} ("." {digits})? ({one_of("[eE]")} ("-" | "+")? {one_of("[0-9]")}{{1,2}})?'
            case "boolean":
                return '("true" | "false")'
        return '("null" | "None")' if isinstance(self._syntax, QuotedArguments) else '"null"'

    def _string(self) -> str:
        notation = self._notation
        if isinstance(self._syntax, QuotedArguments):
            return f"{notation.literal(self._syntax.quote)} {notation.until(self._syntax.quote)}"
        plain = notation.one_of(r'[^"\\\x00-\x1f]')
        escaped = notation.one_of(r'["\\/bfnrt]')
        code = notation.one_of("[0-9a-fA-F]")
        return rf'"\"" ({plain} | "\\" ({escaped} | "u" {code}{{4}}))* "\""'

    def _array(self, schema: Schema) -> str:
        item = self.of(schema.get("items", {}))
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        if not all(isinstance(count, int) and count <= _MOST_COUNTED_ITEMS for count in (least, most or 0)):
            self._notation.unenforced.add("minItems or maxItems")
            least = 0
            most = None
        if most == 0:
            return '"[" "]"'
        counts = f"{{{max(0, least - 1)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f"{item} ({self._comma} {item}){counts}"
        return f'"[" {items} "]"' if least else f'"[" ({items})? "]"'

    def _object(self, schema: Schema) -> str:
        notation = self._notation
        is_json = isinstance(self._syntax, JsonArguments)
        properties = named_properties(schema)
        others = schema.get("additionalProperties", True)
        if not properties and others is not False:
            any_key = self._string() if is_json else notation.one_of("[^:{},<]") + "+"
            pair = f'{any_key} ":" " "? {self.of(others)}'
            return f'"{{" ({pair} ({self._comma} {pair})*)? "}}"'

        pairs = {}
        for key in properties if is_json else sorted(properties):  # as that family's template writes them
            written = json.dumps(key, ensure_ascii=False) if is_json else key
            pairs[key] = notation.rule(f'{notation.literal(written + ":")} " "? {self.of(properties[key])}')
        return f'"{{" {each_once(notation, pairs, required_keys(schema), self._comma)} "}}"'


def _has_keys_to_order(schema: Schema) -> bool:
    """llguidance takes keys only in order, so a model that begins with a later one loses the earlier.

    So objects and what holds them are written out here, unless that would leave a keyword unenforced.
    """
    has_others = isinstance(schema.get("additionalProperties"), Mapping)
    if UNENFORCED & schema.keys() or has_others or listed_values(schema):
        return False
    if "properties" in schema:
        return (
            declared_types(schema) in ([], ["object"])
            and not alternatives(schema)
            and len(named_properties(schema)) > 0
        )
    is_array = declared_types(schema) == ["array"] and "items" in schema
    return is_array or (len(alternatives(schema)) > 0 and not declared_types(schema))


def named_properties(schema: Schema) -> dict[str, Any]:
    """The schema's properties, and also the keys that it only requires, which may have any value."""
    properties = schema.get("properties")
    declared = dict(properties) if isinstance(properties, Mapping) else {}
    return declared | {key: {} for key in required_keys(schema) if key not in declared}


def required_keys(schema: Schema) -> list[str]:
    required = schema.get("required")
    return [key for key in required if isinstance(key, str)] if isinstance(required, list) else []


def each_once(notation: Notation, pairs: Mapping[str, str], required: Collection[str], separator: str) -> str:
    """The expression for all the required pairs and any of the others, in any order.

    It takes a rule for each set of keys that may be left. So of many keys only the required ones are counted,
    and the others may repeat. Many required ones must come in their given order.
    """
    has_few = len(pairs) <= _MOST_KEYS_IN_ANY_ORDER
    counted = tuple(key for key in pairs if has_few or key in required)
    uncounted = [key for key in pairs if key not in counted]
    rules: dict[tuple[str, ...], str] = {}

    def rest(left: tuple[str, ...], lead: str) -> str:
        if not (left or uncounted):
            return ""
        is_optional = not any(key in required for key in left)
        return f"({lead} {some_of(left)})?" if is_optional else f"{lead} {some_of(left)}"

    def some_of(left: tuple[str, ...]) -> str:
        if left not in rules:
            rules[left] = notation.rule()
            may_come = [*(left if len(counted) <= _MOST_KEYS_IN_ANY_ORDER else left[:1]), *uncounted]
            then = {key: tuple(other for other in left if other != key) for key in may_come}
            notation.define(
                rules[left], " | ".join(f"{pairs[key]} {rest(then[key], separator)}" for key in may_come)
            )
        return rules[left]

    return rest(counted, "")
