"""A regular expression as a grammar in GBNF, for the servers that take one.

GBNF has the same groups, alternatives and quantifiers, so the pattern is translated piece by piece.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

_CHARACTER = r"(?:\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\[nrtfv]|\\[^\w<>]|[^\\])"
_PIECE = re.compile(
    r"(?P<group>\((?:\?:|\?P<\w+>|(?!\?)))"
    r"|(?P<same>[)|])"
    r"|(?P<quantifier>[*+?]|\{\d+(?:,\d*)?\})\??(?![*+?{])"
    r"|(?P<set>\[\^?+\]?+(?:\\.|[^][\\])*\]|\\[dwsDWS]|\.)"
    rf"|(?![{{(*+?^$\[])(?P<character>{_CHARACTER})"
    r"|(?P<other>.)",
    re.DOTALL,
)
_MEMBER = re.compile(rf"\\(?P<category>[dws])|(?P<low>{_CHARACTER})(?:-(?P<high>{_CHARACTER}))?")
_OUTER_ANCHOR = re.compile(r"^\^|(?<!\\)((?:\\\\)*)\$$")
_SET_OPERATOR = re.compile(r"&&|--|~~")
_EMPTY_ALTERNATIVE = re.compile(r"(?<=[=(|]) (?=[)|\n])")
_CATEGORIES = {"d": "0-9", "w": "0-9A-Za-z_", "s": r" \t\n\r\x0c\x0b"}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v"}


def without_anchors(pattern: str) -> str:
    """Drop ^ and $ from the ends of each alternative. They say nothing where the whole text must match."""
    return "|".join(_OUTER_ANCHOR.sub(r"\1", alternative) for alternative in _alternatives(pattern))


def _alternatives(pattern: str) -> Iterator[str]:
    """Split a pattern at each | that is outside all groups and sets."""
    depth = start = 0
    for piece in _PIECE.finditer(pattern):
        # A lone [ opens a set with another set inside. Its end is not tracked, so nothing after it is split.
        if piece[0].startswith("(") or piece[0] == "[":
            depth += 1
        elif piece[0] == ")":
            depth -= 1
        elif piece[0] == "|" and depth == 0:
            yield pattern[start : piece.start()]
            start = piece.end()
    yield pattern[start:]


def regex_gbnf(pattern: str) -> str | None:
    """Translate a valid pattern. Return None if it has a part that is not translated, such as a flag."""
    pieces = []
    for match in _PIECE.finditer(without_anchors(pattern)):
        piece = _translated(match)
        if piece is None:
            return None
        pieces.append(piece if match["quantifier"] else f" {piece}")
    return _EMPTY_ALTERNATIVE.sub(' "" ', f"root ::={''.join(pieces)} \n")


def _translated(piece: re.Match[str]) -> str | None:
    if piece["group"]:
        return "("
    if piece["set"]:
        return _character_set(piece["set"])
    if piece["character"]:
        return f'"{_escaped(piece["character"])}"'
    return piece["same"] or piece["quantifier"]


def _character_set(written: str) -> str | None:
    if written == ".":
        return r"[^\n]"
    if written.startswith("\\"):
        negation = "^" if written.isupper() else ""
        return f"[{negation}{_CATEGORIES[written[1].lower()]}]"
    negation = "^" if written.startswith("[^") else ""
    members = written[1:-1].removeprefix("^")
    if _MEMBER.sub("", members) or _SET_OPERATOR.search(members):
        return None
    return f"[{negation}{_MEMBER.sub(_member, members)}]"


def _member(member: re.Match[str]) -> str:
    if member["category"]:
        return _CATEGORIES[member["category"]]
    return "-".join(_escaped(end) for end in (member["low"], member["high"]) if end)


def _escaped(written: str) -> str:
    """Spell one character of the pattern so that GBNF cannot take it for syntax."""
    if len(written) > 2:
        character = chr(int(written[2:], 16))
    elif len(written) == 2:
        character = _CONTROLS.get(written[1], written[1])
    else:
        character = written
    return character if character.isalnum() or not character.isascii() else f"\\x{ord(character):02x}"
