"""Reads the strings in tool calls and typed output as they are written, for rules to judge.

The reader gives each string's path and its text, with escapes decoded. It never gives a key. The parsers are
generators, which pause whenever they have run out of input.
"""

from __future__ import annotations

import json
import re
from collections.abc import Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from forkpoint.core.formats.call_parser import ToolCallParser, typed_value
from forkpoint.core.formats.calls import CallFormat, QuotedArguments, TaggedArguments, markup_pattern
from forkpoint.core.formats.schemas import enumerated, item_schemas, member_schemas, types_of
from forkpoint.core.json_schema import Schema

T = TypeVar("T")
Reading = Generator[None, None, T]

_JSON_QUOTES = (b'"',)
_PYTHON_QUOTES = (b'"', b"'")  # older templates write a list or a mapping as Python prints it
_HEX = rb"[0-9a-fA-F]"
_ESCAPE = re.compile(
    rb"\\u[dD][89abAB]%s{2}\\u%s{4}" % (_HEX, _HEX)  # a pair of surrogates
    + rb"|\\u(?![dD][89abAB])%s{4}|\\u%s{4}(?=[^\\]|\\[^u])" % (_HEX, _HEX)
    + rb"|\\[^u]|\\u(?=%s{0,3}[^0-9a-fA-F])" % _HEX
)
_NOT_BLANK = re.compile(rb"\S")


@dataclass(frozen=True, slots=True, eq=False)
class FreeString:
    path: str
    """The string's path as `where` names it, such as calls.write_file.content. List items share a path."""
    start: int
    """The offset of its first byte in the output."""
    is_escaped: bool
    constants: tuple[bytes, ...]
    """The values that its schema lists. Text that equals one of them is the schema's, and not the model's."""


class Piece(NamedTuple):
    string: FreeString
    start: int
    """The offset in the output of the bytes that spell `text`."""
    text: bytes
    is_last: bool


class _Value(NamedTuple):
    """A place in a JSON document."""

    path: str
    schemas: list[Any]


class StringReader:
    """Reads typed output, or with `format` a turn of calls. `schemas` is by a tool's name, or by "answer"."""

    def __init__(self, format: CallFormat | None, schemas: Mapping[str, Schema]) -> None:
        self._output = bytearray()
        self._at = 0
        self._pieces: list[Piece] = []
        self._root: Schema = {}
        self._schemas = schemas
        self._parser = self._calls(format) if format else self._typed_output()

    @property
    def offset(self) -> int:
        """How far the output has been read. The bytes after that wait for more to come."""
        return self._at

    def feed(self, data: bytes) -> list[Piece]:
        self._output += data
        next(self._parser)
        pieces = self._pieces
        self._pieces = []
        return pieces

    def _typed_output(self) -> Reading[None]:
        self._root = self._schemas["answer"]
        while True:
            yield from self._json(_Value("answer", [self._root]), _JSON_QUOTES, is_escaped=True)

    def _calls(self, format: CallFormat) -> Reading[None]:
        syntax = format.arguments
        while True:
            name = yield from self._head(format)
            self._root = self._schemas.get(name, {})
            arguments = _Value(f"calls.{name}", [self._root])
            if isinstance(syntax, TaggedArguments):
                yield from self._tagged(arguments, syntax)
            elif isinstance(syntax, QuotedArguments):
                yield from self._json(arguments, (syntax.quote.encode(),), is_escaped=False)
            else:
                yield from self._json(arguments, _JSON_QUOTES, is_escaped=True)

    def _head(self, format: CallFormat) -> Reading[str]:
        """Read up to the next call's arguments, and return its name. The first byte of them settles that."""
        parser = ToolCallParser(format, {})
        while True:
            while self._at == len(self._output):
                yield
            parser.feed(bytes(self._output[self._at : self._at + 1]))
            if parser.names:
                return parser.names[0]
            self._at += 1

    def _json(self, value: _Value, quotes: tuple[bytes, ...], is_escaped: bool) -> Reading[None]:
        """Read one value. Its keys may be bare, and numbers and constants are skipped."""
        marks = re.compile(b"|".join([*map(re.escape, quotes), rb"[\[\]{},:]"]))
        containers: list[tuple[bytes, _Value]] = []
        key = None
        expects_key = False
        while True:
            skipped, mark = yield from self._skip_to(marks)
            if mark in quotes and expects_key:
                key = yield from self._key(mark, is_escaped)
            elif mark in quotes:
                yield from self._string(value, mark, is_escaped)
            elif mark == b":" and containers:
                value = self._member(containers[-1][1], skipped.strip() if key is None else key)
                key = None
                expects_key = False
            elif mark in b"{[":
                containers.append((mark, value))
            elif mark in b"}]":
                del containers[-1:]
                expects_key = False
            if not containers:
                return
            if mark in b"{[,":
                opener, container = containers[-1]
                expects_key = opener == b"{"
                value = _Value(container.path, item_schemas(container.schemas, self._root))

    def _tagged(self, arguments: _Value, tags: TaggedArguments) -> Reading[None]:
        before_key = tags.before_key.strip().encode()
        before_value = re.compile(markup_pattern(tags.before_value.strip()).encode())
        after_value = tags.after_value.strip().encode()
        while (yield from self._comes_next(before_key)):
            self._at += len(before_key)
            key, _ = yield from self._skip_to(before_value)
            value = self._member(arguments, key.strip())
            types = frozenset[str]().union(*(types_of(schema, self._root) for schema in value.schemas))
            may_be_container = not types or not types.isdisjoint({"object", "array"})
            if may_be_container and (yield from self._comes_container(types, after_value)):
                yield from self._json(value, _PYTHON_QUOTES, is_escaped=True)
            yield from self._string(value, after_value, is_escaped=False)

    def _comes_container(self, types: frozenset[str], closer: bytes) -> Reading[bool]:
        """Whether a tagged value is a list or an object. Nothing of the value is read."""
        start = self._at
        is_container = (yield from self._comes_next(b"{")) or (yield from self._comes_next(b"["))
        if is_container and (not types or "string" in types):  # only the whole value tells it from text
            text, _ = yield from self._skip_to(re.compile(re.escape(closer)))
            is_container = not isinstance(typed_value(text.decode(errors="replace"), types), str)
        self._at = start
        return is_container

    def _member(self, container: _Value, key: bytes) -> _Value:
        name = key.decode(errors="replace")
        return _Value(f"{container.path}.{name}", member_schemas(container.schemas, name, self._root))

    def _key(self, quote: bytes, is_escaped: bool) -> Reading[bytes]:
        key = b""
        while True:
            text, is_last = self._take_text(quote, is_escaped)
            key += text
            if is_last:
                return key
            yield

    def _string(self, value: _Value, closer: bytes, is_escaped: bool) -> Reading[None]:
        listed = [each for schema in value.schemas for each in enumerated(schema, self._root)]
        constants = tuple(each.encode(errors="replace") for each in listed if isinstance(each, str))
        string = FreeString(value.path, self._at, is_escaped, constants)
        self._pieces.append(Piece(string, self._at, b"", is_last=False))
        while True:
            start = self._at
            text, is_last = self._take_text(closer, is_escaped)
            if text or is_last:
                self._pieces.append(Piece(string, start, text, is_last))
            if is_last:
                return
            yield

    def _take_text(self, closer: bytes, is_escaped: bool) -> tuple[bytes, bool]:
        """The text that is certain by now, and whether `closer` has ended it."""
        output = self._output
        text = bytearray()
        while self._at < len(output):
            if output.startswith(closer, self._at):
                self._at += len(closer)
                return bytes(text), True
            if closer.startswith(output[self._at : self._at + len(closer)]):
                break
            if is_escaped and output[self._at] == ord("\\"):
                escape = _ESCAPE.match(output, self._at)
                if escape is None:
                    break
                text += _unescaped(bytes(escape[0]))
                self._at = escape.end()
            else:
                text.append(output[self._at])
                self._at += 1
        return bytes(text), False

    def _skip_to(self, pattern: re.Pattern[bytes]) -> Reading[tuple[bytes, bytes]]:
        """Read past the next match. Returns the bytes before it, and its own."""
        while (match := pattern.search(self._output, self._at)) is None:
            yield
        skipped = bytes(self._output[self._at : match.start()])
        self._at = match.end()
        return skipped, bytes(match[0])

    def _comes_next(self, marker: bytes) -> Reading[bool]:
        """Read past any whitespace, and say whether the marker follows."""
        yield from self._skip_to(_NOT_BLANK)
        self._at -= 1
        while len(ahead := self._output[self._at : self._at + len(marker)]) < len(marker):
            if not marker.startswith(ahead):
                break
            yield
        return ahead == marker


def _unescaped(escape: bytes) -> bytes:
    with suppress(ValueError):
        text: str = json.loads(b'"%s"' % escape)
        return text.encode(errors="replace")
    return escape[1:]
