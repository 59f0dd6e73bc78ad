"""The grammar of a turn of tool calls, in a model's own markup."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from llguidance.gbnf_to_lark import gbnf_to_lark

from forkpoint.core.formats.calls import CALL_ID, CallFormat, JsonArguments, TaggedArguments
from forkpoint.core.formats.schemas import (
    alternatives,
    json_type,
    listed_values,
    properties_of,
    resolved,
    types_of,
)
from forkpoint.core.grammars.matcher import constraint_grammars
from forkpoint.core.grammars.notations import Gbnf, Lark, Notation
from forkpoint.core.grammars.values import UNENFORCED, Values, each_once, named_properties, required_keys
from forkpoint.core.json_schema import Schema
from forkpoint.core.request.tools import Json, ReplyFormat

JSON_CALL = CallFormat('{"name": "', '", "arguments": ', "}")
"""The form of a call that is asked for by JSON schema."""


def call_grammars(format: CallFormat, reply: ReplyFormat) -> Iterator[str]:
    """The grammars that a turn of calls may have been begun under, in Lark. The strictest comes first."""
    if format == JSON_CALL:
        yield from constraint_grammars(call_schema(reply))
    else:
        yield call_grammar(Lark(), format, reply)
        yield gbnf_to_lark(call_grammar(Gbnf(), format, reply))


def call_grammar(notation: Notation, format: CallFormat, reply: ReplyFormat) -> str:
    """The grammar of one or more calls to the tools that `reply` may call, with nothing after them."""

    def markup(piece: str) -> str:
        return notation.any_of(_markup(notation, spelling) for spelling in format.spellings(piece))

    calls = []
    for name, schema in reply.parameters.items():
        if isinstance(format.arguments, TaggedArguments):
            arguments = _tagged_arguments(notation, format.arguments, schema)
        else:
            arguments = Values(notation, format.arguments, schema).of(schema)
        calls.append(f"{notation.literal(name)} {markup(format.between)} {arguments}")
    call = notation.rule(" | ".join(calls))

    may_repeat = reply.parallel is not False and not reply.named
    more = f"({markup(format.joint)} {call})*" if format.joint and may_repeat else ""
    # A tokenizer may join whitespace to the first token, and some models end on a newline.
    lead = notation.one_of(r"[ \n]") + "{0,2}"
    return notation.finish(rf'{lead} {markup(format.before)} {call} {more} {markup(format.after)} "\n"?')


def _markup(notation: Notation, markup: str) -> str:
    """The grammar of a piece of markup, in which all whitespace is optional."""
    parts = []
    for part in re.split(rf"(\s+|{re.escape(CALL_ID)})", markup):
        if part == CALL_ID:
            parts.append(notation.one_of("[a-zA-Z0-9]") + "{9}")
        elif part:
            parts.append(notation.literal(part) + ("?" if part.isspace() else ""))
    return " ".join(parts)


def _tagged_arguments(notation: Notation, tags: TaggedArguments, root: Schema) -> str:
    schema = resolved(root, root)
    notation.unenforced |= UNENFORCED & schema.keys()
    if alternatives(schema):
        notation.unenforced.add("anyOf")
    values = Values(notation, JsonArguments(), root)
    pairs = {}
    for key, given in (properties_of(root, root) | named_properties(schema)).items():
        options = _bare_values(notation, values, given, root)
        if options:
            value = f"{notation.any_of(options)} {_markup(notation, tags.after_value)}"
        else:
            closing = tags.after_value.strip()
            value = f"{notation.until(closing)} {_markup(notation, tags.after_value.partition(closing)[2])}"
        opening = [
            _markup(notation, tags.before_key),
            notation.literal(key),
            _markup(notation, tags.before_value),
        ]
        pairs[key] = notation.rule(" ".join([*opening, value]))

    if not pairs and schema.get("additionalProperties", True) is not False:
        any_key = notation.one_of("[^<>]") + "+"
        opening = [_markup(notation, tags.before_key), any_key, _markup(notation, tags.before_value)]
        return rf'({" ".join(opening)} {notation.until(tags.after_value.strip())} "\n"?)*'
    return each_once(notation, pairs, required_keys(schema), separator="")


def _bare_values(notation: Notation, values: Values, given: Any, root: Schema) -> list[str]:
    """The ways to write a tagged value. There are none to list if it may be any text."""
    schema = resolved(given, root)
    options = []
    may_be_any_text = False
    for alternative in alternatives(schema) or [schema]:
        member = resolved(alternative, root)
        types = types_of(member, root)
        listed = listed_values(member)
        if listed:
            options += [
                notation.literal(value if isinstance(value, str) else json.dumps(value)) for value in listed
            ]
        elif types and "string" not in types:
            options.append(values.of(member))
        else:
            notation.unenforced |= (UNENFORCED | {"anyOf", "oneOf"}) & member.keys()
            may_be_any_text = True
        # Some templates write a constant as Python prints it, and so do their models.
        for constant in (True, False, None):
            if json_type(constant) in types and (not listed or constant in listed):
                options.append(notation.literal(str(constant)))
    return [] if may_be_any_text else options


def call_schema(reply: ReplyFormat) -> Json:
    """The schema of one call to any callable tool. Each tool's schema moves to $defs with its references."""
    calls = []
    definitions = {}
    for index, (name, parameters) in enumerate(reply.parameters.items()):
        home = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = _moved(parameters, home)
        properties = {"name": {"const": name}, "arguments": {"$ref": home}}
        calls.append(
            {
                "type": "object",
                "properties": properties,
                "required": [*properties],
                "additionalProperties": False,
            }
        )
    return {"anyOf": calls, "$defs": definitions}


def _moved(schema: Any, home: str) -> Any:
    if isinstance(schema, list):
        return [_moved(part, home) for part in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: _moved(value, home) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = home + target[1:]
    return moved
