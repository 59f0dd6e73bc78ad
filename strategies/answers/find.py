"""Where a text gives its final answer."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from forkpoint.strategies.answers.forms import canonical, is_json, is_math, plain
from forkpoint.strategies.answers.numbers import (
    NUMBER,
    decimal_marks,
    has_words,
    is_english,
    with_decimal_mark,
)

Extractor = str | Callable[[str], str | None]
"""The name of one in `FINDERS`, or a function from a text to its answer."""

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_FENCED = re.compile(r"```(?:json)?\s*([\[{].*?)(?<!\s)\s*+```", re.DOTALL)
_ANNOUNCEMENT = re.compile(
    r"(?:(?<!this )(?<!that )\b(?:answer|(?:correct|best|right) (?:option|choice)"
    r"|(?P<in_comma_language>respuesta|réponse|antwort|antwoord|resposta|risposta|ответ|jawaban))"
    r"(?: (?:correcta|correcte|correta|finale?|to (?:the|this|your) \w+))?"
    r"(?: (?:is|would be|should be|es|est|ist|lautet|é|è|adalah)\b[*_]*\s*:?|[*_]*\s*[:=\u2014])"
    r"|(?:答案|答え|정답|उत्तर|الجواب|الإجابة)\s*(?:是|为|為|は|은|هو|هي|है|(?=:))\s*:?"
    r"|<answer>|^####(?= *\S+ *$))[\s*_`]*",
    re.IGNORECASE | re.MULTILINE,
)
_END_OF_STATEMENT = re.compile(
    r"\n|</answer>|(?<!\b[A-Z][a-z])(?<!\.[A-Z])[.!?](?=[*_\"')]*(?:\s|$))|[;\u3002\u0964]"
    r"|,?(?<!\s)\s++(?:because|since|which|as it|so that)\b|,\s++(?:as|so|but|not|and it)\b|です|입니다"
)
_NO_ANSWER_YET = re.compile(r"(?:as follows|below|the following)\b|(?<=\n)1[.)] +\S")
_LETTER = re.compile(
    r"(?:(?:[Oo]ption|[Cc]hoice)\s+)?(?:\(([A-Ja-j])\)|([A-J])(?=[*_]*(?:[).:]\s|[).:]?\s*$|\s[-(])))"
)
_INLINE_MATH = re.compile(
    r"\$\$.+?\$\$|\$(?!\s)(?:\\\$|[^$\n])+(?<![\s\\])\$(?!\d)"
    r"|\\\((?:(?!\\\().)+?\\\)|\\\[(?:(?!(?<!\\)\\\[).)+?\\\]",
    re.DOTALL,
)
_BARE_FORMULA = re.compile(r"-?(?<!\d)\d{0,9}(?:\\(?:[dt]?frac|sqrt)(?:\{[^{}]*\})+|√\d+)")
_LONGEST_NAME = 3  # words; a longer statement that has a number is taken to be about that number


class Answer(NamedTuple):
    value: str
    """The answer in a canonical form, so that different spellings of one answer are equal."""
    span: range
    """The indices of the answer's characters in the text."""


def find_answer(text: str, extractor: Extractor = "auto") -> Answer | None:
    """The final answer of a reply.

    Example:
        >>> find_answer("Of 3 cities, the answer is **Paris**.").value
        'paris'
    """
    if isinstance(extractor, str):
        span = FINDERS[extractor](text)
        value = _value_in(text, span) if span else ""
        return Answer(value, span) if span and value else None
    found = extractor(text)
    if found is None:
        return None
    value = str(found)
    start = text.rfind(value)
    return Answer(value, range(start, start + len(value)) if start >= 0 else range(len(text)))


def after_announcement(text: str) -> str:
    """The text after the last "The answer is", which is empty if there is no such phrase."""
    announcement = _last(_ANNOUNCEMENT, plain(text))
    return text[announcement.end() :] if announcement else ""


def _value_in(text: str, span: range) -> str:
    """A reply in German or French means seventy thousand by 70.000."""
    written = text[span.start : span.stop]
    grouped = with_decimal_mark(written, ",") if "," not in written and not is_math(written) else written
    return canonical(grouped if grouped != written and _groups_by_points(plain(text), written) else written)


def _groups_by_points(text: str, number: str) -> bool:
    announcement = _last(_ANNOUNCEMENT, text)
    if announcement and announcement["in_comma_language"]:
        return True
    is_foreign = has_words(text) and not is_english(text) and "." not in decimal_marks(text)
    return is_foreign and re.search(r"\.\d00", number) is not None  # few decimals end in two zeros


def _auto(text: str) -> range | None:
    return _json(text) or _boxed(text) or _stated(text) or _letter(text) or _expression(text) or _whole(text)


def _json(text: str) -> range | None:
    if is_json(text):
        return range(len(text))
    fenced = _last(_FENCED, text)
    return range(*fenced.span(1)) if fenced and is_json(fenced[1]) else None


def _boxed(text: str) -> range | None:
    box = _last(_BOX, text)
    depth = 1
    for offset in range(box.end(), len(text)) if box else ():
        if text[offset - 1] != "\\":
            depth += {"{": 1, "}": -1}.get(text[offset], 0)
        if box and not depth:
            return range(box.end(), offset)
    return None


def _stated(text: str) -> range | None:
    """What follows the last "The answer is", to the end of its sentence."""
    text = plain(text)
    announcement = _last(_ANNOUNCEMENT, text)
    if announcement is None:
        return None
    start = announcement.end()
    math = _INLINE_MATH.match(text, start)
    if math:
        return _after_equals(text, range(*math.span()))
    letter = _LETTER.match(text[start:].partition("\n")[0])
    if letter:
        return _shifted(range(*letter.span(letter.lastindex or 0)), start)

    end = _END_OF_STATEMENT.search(text, start)
    span = range(start, end.start() if end else len(text))
    statement = text[span.start : span.stop]
    if not canonical(statement) or _NO_ANSWER_YET.match(text, start):
        return None
    return _within_statement(text, _after_equals(text, span))


def _within_statement(text: str, span: range) -> range:
    """The number of "18 dollars" or of "that she has 18", but all of "Apollo 11" or "3 + x"."""
    statement = text[span.start : span.stop].strip()
    numbers = list(NUMBER.finditer(text, span.start, span.stop))
    if not numbers or is_math(statement) or is_json(statement):
        return span
    if re.fullmatch(
        r"\W*\d+(?: or \d+|(?:[-:/]\d+)+(?: [APap]\.?[Mm]\.?)?)\W*", statement
    ):  # a hedge, a date or a time
        return span
    before = text[span.start : numbers[0].start()]
    if re.fullmatch(r"(?:about|approximately|around|\W)*", before):
        return range(*numbers[0].span())
    is_name = len(statement.split()) < _LONGEST_NAME and re.match(r"\W*[A-Za-z]", before)
    return span if is_name else range(*numbers[-1].span())


def _letter(text: str) -> range | None:
    """A reply that opens by naming a choice, as in "B) 42"."""
    start = len(text) - len(text.lstrip(" \n*"))
    first_line, _, rest = plain(text[start:]).partition("\n")
    letter = _LETTER.match(first_line)
    is_list = any(_LETTER.match(line.lstrip(" *")) for line in rest.splitlines())
    if letter is None or is_list or first_line.startswith("A:"):  # which follows a "Q:"
        return None
    return _shifted(range(*letter.span(letter.lastindex or 0)), start)


def _expression(text: str) -> range | None:
    """The last number, or all of the formula that it stands in."""
    number = _number(text)
    math = _last(_INLINE_MATH, text)
    if math and re.search(r"\\[a-z]|\^", math[0]) and (number is None or math.end() >= number.stop):
        return _after_equals(text, range(*math.span()))
    formula = _last(_BARE_FORMULA, text[: number.stop + 1]) if number else None
    return range(*formula.span()) if formula and number and formula.end() >= number.stop else number


def _number(text: str) -> range | None:
    number = _last(NUMBER, plain(text))
    return range(*number.span()) if number else None


def _last_line(text: str) -> range | None:
    line = _last(re.compile(r"\S.*"), text)
    return range(*line.span()) if line else None


def _whole(text: str) -> range | None:
    return range(len(text)) if text.strip() else None


def _after_equals(text: str, span: range) -> range:
    """The result of a calculation, or a variable's value. An equation in several stays whole."""
    equals = text.rfind("=", span.start, span.stop)
    left = text[span.start : span.stop].partition("=")[0]
    if equals < 0 or len(re.findall(r"(?<![A-Za-z\\])[a-z](?![A-Za-z(])", left)) > 1:
        return span
    result = re.sub(r"(?:\$|\\[)\]])*\s*$", "", text[equals + 1 : span.stop])
    return range(equals + 1, equals + 1 + len(result))


def _shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    matches = list(pattern.finditer(text))
    return matches[-1] if matches else None


FINDERS: dict[str, Callable[[str], range | None]] = {
    "auto": _auto,
    "boxed": _boxed,
    "stated": _stated,
    "json": _json,
    "letter": _letter,
    "number": _number,
    "expression": _expression,
    "last_line": _last_line,
    "text": _whole,
}
