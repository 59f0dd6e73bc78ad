"""A regular expression as a grammar in GBNF, for the servers that take one."""

from __future__ import annotations

import re
from collections.abc import Iterable
from re import _parser  # type: ignore[attr-defined]  # Python has no public parser of its patterns
from typing import Any

_CATEGORIES = {"DIGIT": "0-9", "WORD": "0-9A-Za-z_", "SPACE": r" \t\n\r\x0c\x0b"}


class _Unsupported(Exception):
    pass


def regex_gbnf(pattern: str) -> str | None:
    """None if it has a part that is not translated, such as a flag."""
    try:
        tree = _parser.parse(pattern)
        if tree.state.flags != re.UNICODE or re.search(
            r"\[:|&&|--|~~", pattern
        ):  # llguidance reads those its own way
            return None
        return f"root ::= {_sequence(tree)}\n"
    except (re.error, _Unsupported):
        return None


def _sequence(nodes: Iterable[tuple[Any, Any]]) -> str:
    return " ".join(_node(str(kind), value) for kind, value in nodes if str(kind) != "AT") or '""'


def _node(kind: str, value: Any) -> str:
    match kind:
        case "LITERAL":
            return f'"{_escaped(value)}"'
        case "NOT_LITERAL":
            return f"[^{_escaped(value)}]"
        case "ANY":
            return r"[^\n]"
        case "IN":
            return "[" + "".join(_member(str(kind), member, len(value)) for kind, member in value) + "]"
        case "BRANCH":
            return "(" + " | ".join(map(_sequence, value[1])) + ")"
        case "SUBPATTERN" if not (value[1] or value[2]):
            return f"({_sequence(value[3])})"
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, most, inner = value
            return f"({_sequence(inner)}){{{least},{'' if most is _parser.MAXREPEAT else most}}}"
    raise _Unsupported


def _member(kind: str, value: Any, size: int) -> str:
    """Of a class of characters, which has `size` members."""
    match kind:
        case "NEGATE":
            return "^"
        case "LITERAL":
            return _escaped(value)
        case "RANGE":
            return f"{_escaped(value[0])}-{_escaped(value[1])}"
    is_negated = "NOT" in str(value)
    if is_negated and size > 1:
        raise _Unsupported
    return ("^" if is_negated else "") + _CATEGORIES[str(value).rpartition("_")[2]]


def _escaped(code: int) -> str:
    character = chr(code)
    return character if character.isalnum() or code > 0x7F else f"\\x{code:02x}"
