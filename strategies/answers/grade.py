"""A reply against the expected answer."""

from __future__ import annotations

import json
import re
import string
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from forkpoint.strategies.answers.find import after_announcement, find_answer
from forkpoint.strategies.answers.forms import (
    canonical,
    canonical_calls,
    is_json,
    is_math,
    plain,
    value_of,
    without_unit,
)
from forkpoint.strategies.answers.numbers import decimal_marks, has_words, is_english, with_decimal_mark
from forkpoint.strategies.answers.symbolic import are_equal

_POLAR = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
_NUMBER_OR_LIST = re.compile(r"\d\d?(?:,\d\d)+,\d{3}|\d{4,},\d{3}")  # as 30,60,120 is
_SPACED = r"[^\W\u0e00-\u0eff\u2e80-\ud7ff]"  # a letter of a script that parts its words by spaces
_LONE_CAPITAL = re.compile(
    r"(?<![A-Za-z\d'.-])(?!I [a-z]|I'|A (?!is\b|and\b|or\b)[a-z])[A-Z](?![A-Za-z\d'-])"
)


def expected_forms(given: Any) -> list[str]:
    """The answers that a cell counts as right. A worked solution gives its answer in a box or after ####."""
    if isinstance(given, Mapping):
        return [canonical(json.dumps(given))]
    if isinstance(given, list):  # alternatives, or else one answer in JSON
        return [*(form for item in given for form in expected_forms(item)), canonical(json.dumps(given))]
    final = "" if given is None else str(given).rpartition("####")[2].strip()
    found = find_answer(final, "boxed") or find_answer(final, "text")
    if found is None:
        return []
    written = final[found.span.start : found.span.stop]
    if _NUMBER_OR_LIST.fullmatch(written):
        return [found.value, canonical(written.replace(",", ", "))]
    return list(dict.fromkeys([found.value, canonical(without_unit(written))]))


def grade(reply: str, expected: str) -> bool | None:
    """Whether the reply is right, or None if it has no answer of the kind that is expected.

    What a reply boxes or states decides. Otherwise a number must be its last, and words must stand in it.
    """
    if is_json(expected):
        found = find_answer(reply, "json") or find_answer(reply, "boxed") or find_answer(reply, "stated")
        return None if found is None else are_equal(expected, found.value)
    if value_of(expected) is not None:
        grades = [_grade_math(reading, _marked(reading), expected) for reading in _readings(reply)]
        return True in grades or grades[0]
    marked = _marked(reply)
    if is_math(expected):
        return _grade_math(reply, marked, expected)
    if len(expected) == 1 and expected in string.ascii_lowercase:
        letter = marked if marked and len(marked) == 1 else _last_capital(reply, string.ascii_uppercase)
        return None if letter is None else letter == expected
    if expected in _POLAR:
        return _grade_polar(marked or reply, expected)
    if not reply.strip():
        return None
    if marked and marked.startswith("not ") and not expected.startswith("not "):
        return False
    # An answer may hold what would end a statement, as "George W. Bush" does.
    statement = after_announcement(reply).lstrip("\"'")
    return (
        marked == expected or _holds(marked or reply, expected) or _holds(statement, expected, at_start=True)
    )


def grade_calls(calls: Sequence[Mapping[str, Any]], expected: str) -> bool:
    """`expected` is a call, or a list of them, each with a name and its arguments."""
    wanted = json.loads(expected) if is_json(expected) else None
    listed = wanted if isinstance(wanted, list) else [wanted]
    if not all(isinstance(call, dict) for call in listed):
        return False

    def written(some: Sequence[Any]) -> str:
        functions = [call.get("function", call) for call in some]
        pairs = [(str(function.get("name")), function.get("arguments", {})) for function in functions]
        return canonical_calls(
            (name, text if isinstance(text, str) else json.dumps(text)) for name, text in pairs
        )

    return written(calls) == written(listed)


def chosen(reply: str, choices: Sequence[str]) -> int | None:
    """The index of the choice that a reply names, by its letter or by its text."""
    letters = string.ascii_uppercase[: len(choices)]
    texts = [canonical(choice) for choice in choices]
    marked = _marked(reply)
    last_line = find_answer(reply, "last_line")
    for named in (marked, last_line and last_line.value):
        if named and len(named) == 1 and named.upper() in letters:
            return letters.index(named.upper())
        if named in texts:
            return texts.index(named)

    closing = _last_capital(reply.rstrip(" \n.*)")[-4:], letters)
    if closing and not marked and reply.rstrip(" \n.*)")[-1:].lower() == closing:
        return letters.index(closing.upper())
    for part in filter(None, (marked, reply)):
        mentioned = [text for text in texts if text and _holds(part, text)]
        # "New York" also mentions "York".
        longest = [
            text for text in mentioned if not any(text != other and text in other for other in mentioned)
        ]
        if len(longest) == 1:
            return texts.index(longest[0])
    letter = _last_capital(reply, letters)
    return None if letter is None else letters.index(letter.upper())


def _readings(reply: str) -> list[str]:
    """A number such as 70.000 reads in two ways. In English, 2,000 must still not pass for 2."""
    text = plain(reply)
    marks = decimal_marks(text)
    readings = [reply, with_decimal_mark(text, ".")]
    if marks == {"."}:
        return list(dict.fromkeys(readings))
    working = text.strip().rpartition("\n")[0]
    if marks:
        only = ""
    elif is_english(working if has_words(working) else text):
        only = r"\.\d\d0"  # English seldom ends its decimals in a zero
    else:  # a prompt may have asked for a last line in English
        only = "" if has_words(text) and not is_english(text) else r"\."
    return list(dict.fromkeys([*readings, with_decimal_mark(text, ",", only)]))


def _marked(reply: str) -> str | None:
    """The answer, where the reply itself says which part that is."""
    document = find_answer(reply, "json")
    fields = json.loads(document.value) if document else None
    if isinstance(fields, dict) and "answer" in fields:
        return canonical(str(fields["answer"]))
    found = find_answer(reply, "boxed") or find_answer(reply, "stated") or find_answer(reply, "letter")
    return found.value if found else None


def _grade_polar(reply: str, expected: str) -> bool | None:
    found = re.search(r"(\bnot |n't )?\b(yes|no|true|false)\b", plain(reply).casefold())
    if found is None:
        return None
    agrees = _POLAR[found[2]] == _POLAR[expected]
    return not agrees if found[1] else agrees


def _grade_math(reply: str, marked: str | None, expected: str) -> bool | None:
    box = find_answer(reply, "boxed")
    if (
        box
        and "," in expected
        and canonical(reply[box.span.start : box.span.stop].replace(",", ", ")) == expected
    ):
        return True  # its comma was no decimal one
    if marked and re.search(r"\d or \d", marked):
        return False
    first_word = canonical(marked.partition(" ")[0]) if marked and not is_math(marked) else ""
    if value_of(first_word) is not None:  # as in "three apples"
        return are_equal(expected, first_word)
    whole = canonical(reply)
    for answer in (marked, whole):
        if answer and (value_of(answer) is not None or is_math(answer)):
            if are_equal(expected, answer):
                return True
            if answer == marked:
                return False
    if box:
        number = find_answer(marked or "", "number")  # as in \boxed{18 eggs}
        return number is not None and are_equal(expected, number.value)
    found = find_answer(reply, "expression")
    return None if found is None else are_equal(expected, found.value)


def _last_capital(reply: str, letters: str) -> str | None:
    """The words "A" and "I" do not count."""
    found = [letter for letter in _LONE_CAPITAL.findall(plain(reply)) if letter in letters]
    return found[-1].lower() if found else None


def _holds(text: str, words: str, at_start: bool = False) -> bool:
    text = " ".join(plain(unicodedata.normalize("NFC", text)).split()).casefold()
    before = f"(?<!{_SPACED})" if re.match(_SPACED, words) else ""
    after = f"(?!{_SPACED})" if re.match(_SPACED, words[-1]) else ""
    return re.search(("^" if at_start else before) + re.escape(words) + after, text) is not None
