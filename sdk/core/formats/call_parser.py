"""Reads tool calls from a model's own markup, and hands out their parts as soon as each is known."""

from __future__ import annotations

import ast
import codecs
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from forkpoint.core.formats.calls import CallFormat, QuotedArguments, TaggedArguments, markup_pattern
from forkpoint.core.formats.schemas import enumerated, json_type, properties_of, types_of
from forkpoint.core.json_schema import Schema
from forkpoint.core.sampling.calls import ToolCall, new_call_id

_NAME = r"\s*(?P<name>[\w.:-]+)"
_VALUE_BEGINS = r"\s*(?:\Z|[{\[]|(?:-?\d[\d.eE+-]*|(?i:true|false|null|none))\s*[,}])"
_BARE_KEY = re.compile(rf'(?<=[{{,])\s*([^{{}},"]+?)\s*:(?={_VALUE_BEGINS})')  # a key may hold a colon too
_PYTHON_CONSTANTS = {"None": "null", "True": "true", "False": "false"}  # as some templates write them


class ToolCallParser:
    r"""Feed it a reply's bytes from the start of its first call. Arguments come out as JSON text.

    Example:
        >>> tagged = CallFormat("<f=", ">", "</f>", arguments=TaggedArguments("<p=", ">", "</p>"))
        >>> parser = ToolCallParser(tagged, {"roll": {"properties": {"sides": {"type": "integer"}}}})
        >>> [(part.name, part.arguments) for part in parser.feed(b"<f=roll><p=sides>6</p></f>")]
        [('roll', '{"sides": 6}')]
    """

    def __init__(self, format: CallFormat, parameters: Mapping[str, Schema]) -> None:
        self._format = format
        self._parameters = parameters
        leads = _any_of(format, format.before, format.joint)
        arguments_begin = r"(?=\s*<)" if isinstance(format.arguments, TaggedArguments) else r"\s*(?=\{)"
        self._head = re.compile(leads + _NAME + _any_of(format, format.between) + arguments_begin)
        self.names: tuple[str, ...] = ()
        """The names of the calls that have begun."""
        self._unfinished_character = b""
        self._text = ""
        """What has not been read yet."""
        self._skipped = ""
        self._is_in_arguments = False
        # Within arguments.
        self._keys = 0
        self._depth = 0
        self._is_in_string = False
        self._is_escaped = False

    def feed(self, data: bytes) -> list[ToolCall]:
        data = self._unfinished_character + data
        text, length = codecs.utf_8_decode(data, "ignore", False)
        self._unfinished_character = data[length:]
        self._text += text

        parts = []
        while self._text:
            part = ToolCall(len(self.names) - 1) if self._is_in_arguments else self._read_head()
            if part is None:
                break
            part = replace(part, arguments=self._read_arguments())
            if part.name or part.arguments:
                parts.append(part)
            if self._is_in_arguments:
                break
        return parts

    @property
    def unread(self) -> str:
        """The text, at the end of a turn, that was neither a whole call nor a call's markup."""
        if self._is_in_arguments:
            return self._text or "the end of the arguments"
        rest = re.sub(_any_of(self._format, self._format.after), "", self._text, count=1)
        unread = (self._skipped + rest).strip()
        return unread if re.search(r"\w", unread) else ""

    def _read_head(self) -> ToolCall | None:
        head = self._head.search(self._text)
        if head is None:
            return None
        self._skipped += re.sub(_any_of(self._format, self._format.after), "", self._text[: head.start()])
        self._text = self._text[head.end() :]
        self._is_in_arguments = True
        self._keys = 0
        self.names += (head["name"],)
        return ToolCall(len(self.names) - 1, new_call_id(), head["name"])

    def _read_arguments(self) -> str:
        syntax = self._format.arguments
        if isinstance(syntax, TaggedArguments):
            return self._read_tagged(syntax)
        if isinstance(syntax, QuotedArguments):
            return self._read_quoted(syntax.quote)
        return self._read_json()

    def _read_json(self) -> str:
        for index, character in enumerate(self._text):
            if self._is_escaped:
                self._is_escaped = False
            elif self._is_in_string:
                self._is_escaped = character == "\\"
                self._is_in_string = character != '"'
            elif character == '"':
                self._is_in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
            if self._depth == 0:
                self._is_in_arguments = False
                return self._take(index + 1)
        return self._take(len(self._text))

    def _read_tagged(self, tags: TaggedArguments) -> str:
        """An argument is handed out once it is whole, since its type is not known before."""
        before_key = tags.before_key.strip()
        after_value = tags.after_value.strip()
        arguments = ""
        while (ahead := self._text.lstrip()).startswith(before_key):
            argument, is_closed, rest = ahead.removeprefix(before_key).partition(after_value)
            if not is_closed:
                return arguments
            self._text = rest
            arguments += (", " if self._keys else "{") + self._tagged_pair(argument, tags)
            self._keys += 1
        if before_key.startswith(ahead):
            return arguments
        self._is_in_arguments = False
        return arguments + ("}" if self._keys else "{}")

    def _tagged_pair(self, argument: str, tags: TaggedArguments) -> str:
        key, *values = re.split(markup_pattern(tags.before_value), argument, maxsplit=1)
        text = "".join(values)
        # Of a value's whitespace, only the one newline that the markup has at either end is not its own.
        if tags.before_value.endswith("\n"):
            text = text.removeprefix("\n")
        if tags.after_value.startswith("\n"):
            text = text.removesuffix("\n")
        root = self._parameters.get(self.names[-1], {})
        schema = properties_of(root, root).get(key.strip(), root.get("additionalProperties"))
        is_listed = text in enumerated(schema, root)
        pair = {key.strip(): text if is_listed else typed_value(text, types_of(schema, root))}
        return json.dumps(pair, ensure_ascii=False)[1:-1]

    def _read_quoted(self, quote: str) -> str:
        """The arguments are handed out together, once their closing brace has come."""
        as_json = ""
        depth = 0
        pieces = self._text.split(quote)
        for index, piece in enumerate(pieces):
            if index % 2:
                if index == len(pieces) - 1:
                    break  # the text is still being written
                as_json += json.dumps(piece, ensure_ascii=False)
                continue
            for brace in re.finditer(r"[{}]", piece):
                depth += 1 if brace[0] == "{" else -1
                if depth == 0:
                    self._text = quote.join([piece[brace.end() :], *pieces[index + 1 :]])
                    self._is_in_arguments = False
                    return as_json + _unquoted_as_json(piece[: brace.end()])
            as_json += _unquoted_as_json(piece)
        return ""

    def _take(self, length: int) -> str:
        taken = self._text[:length]
        self._text = self._text[length:]
        return taken


def _any_of(format: CallFormat, *markups: str | None) -> str:
    spellings = [
        spelling for markup in markups if markup is not None for spelling in format.spellings(markup)
    ]
    return "(?:" + "|".join(map(markup_pattern, sorted(spellings, key=len, reverse=True))) + ")"


def _unquoted_as_json(text: str) -> str:
    """Convert to JSON what lies between two strings: punctuation, bare keys, numbers and constants."""
    text = _BARE_KEY.sub(lambda key: json.dumps(key[1], ensure_ascii=False) + ": ", text)
    return re.sub(r'"[^"]*"|\w+', lambda word: _PYTHON_CONSTANTS.get(word[0], word[0]), text)


def typed_value(text: str, types: frozenset[str]) -> Any:
    """The value that bare text stands for, where a schema allows these types. Text that fits none stays."""
    if types == {"string"}:
        return text
    # Older templates write a value as Python prints it. Python's ways of writing numbers are only text.
    may_be_python = text.strip() in _PYTHON_CONSTANTS or text.lstrip().startswith(("{", "["))
    parsers: list[Callable[[str], Any]] = [json.loads, ast.literal_eval] if may_be_python else [json.loads]
    for parse in parsers:
        try:
            value = parse(text.strip())
            json.dumps(value, allow_nan=False)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        kind = json_type(value)
        if kind in ("", "string"):
            break
        fits = kind in types or (kind == "integer" and "number" in types)
        return value if fits or "string" not in types else text
    return text
