"""The form under which two ways to write an answer are the same text, and the value of a number."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction

from forkpoint.strategies.answers.numbers import CURRENCY, LONGEST_NUMBER, NUMBER, in_plain_digits

# Each character becomes one other, so that offsets still hold.
_PLAIN = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\u2212\u2013\u2011\u2044\u066b\u066c\u060c\u066a\uffe5\u2018\u2019\u201c\u201d\u00a0\u200e\u200f\u061c",
    "---/.,,%¥''\"\"\u202f   ",  # the last three are the invisible marks of a text's direction
)
_OTHER_DIGIT = re.compile(r"[^\D0-9]")

_FRACTION = re.compile(r"(-?)(\d*)\\frac\{(-?\d+)\}\{(\d+)\}")
_NUMBER_WORDS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
).split()
_HAN_DIGITS = "零一二三四五六七八九"
_HAN_UNITS = {"十": 10, "百": 100, "千": 1000}

_WRAPPERS = (("$$", "$$"), ("$", "$"), ("\\(", "\\)"), ("\\[", "\\]"), ('"', '"'), ("'", "'"))
_MORE_WRAPPERS = ("()", "[]", "<>", "«»", "「」", "【】")
_MOST_WRAPPERS = 16
_EDGES = " *_`"
_CURRENCY_AFTER = rf"(?:{CURRENCY}|kr|zł|Kč|Ft|руб|元|円|원)"  # noqa: RUF001
_UNITS = re.compile(
    rf"(?:^|(?<=^-)){CURRENCY} ?(?=-?\d)|\\[$%]|[$%€£¥₹₽₩₺°]|\^\{{?\\circ\}}?"
    rf"|(?:(?<=[\d.])|(?<=\w )) ?(?:\\ )?{_CURRENCY_AFTER}$|(?<=\d)[.,/]-$"
    r"|(?<=[\d}])\s*(?:\\[ ,])?\\(?:text|mathrm|mbox)\{[^{}\d]*\}(?:\^\{?\d\}?)?$"
)
_SYMBOL = (
    r"(?:[kcdmµn]?m|[km]?g|[mµn]?s|h|min|m?[lL]|mol|ft|in|mi|yd|lbs?|oz|[kM]?(?:[NJWV]|Pa|Hz|Wh)|K|°[CF]?)"
    r"(?:\^\{?-?\d\}?|⁻?[¹²³])?"
)
_MONEY = r"(?i:dollars?|euros?|cents?|pounds?|francs?|rupees?|reais|pesos?|yen)"
_UNIT = rf"(?:{_SYMBOL}(?:[/· ]{_SYMBOL}){{0,3}}|{_MONEY}|%|{_CURRENCY_AFTER})"
_WORD = r"(?:[^\W\d_]{3,}+|[^\W\d_A-Za-zπ]++)"  # one or two Latin letters may be variables
# These are compiled at their first use, since each copy of `NUMBER` would add 7 ms to every program's start.
_AMOUNT = rf"(?P<number>(?:{CURRENCY} ?)?(?:{NUMBER.pattern}))"
_BEFORE_UNIT = r"(?: |(?=[°%]))"
_QUANTITY = _AMOUNT + _BEFORE_UNIT + _UNIT
_COUNT = rf"{_AMOUNT}(?:{_BEFORE_UNIT}(?:{_UNIT}|{_WORD})){{1,6}}"

_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_LAYOUT = re.compile(r"\\(?:left|right|displaystyle|q?quad)(?![a-z])|(?<!\\)\\[,;:! ]|~")
_BARE_FRACTION = re.compile(r"\\frac\s*(\{[^{}]*\}|\\[a-z]+|\w)\s*(\\pi|\w|(?=\{))")
_MATH = re.compile(r"[\\^=√π]|\d_|^-?\d+[a-z]$|\d\s*[-+*/,]|[-+*/,]\s*\d|\b[a-zA-Z]\s*[+*/]\s*[a-zA-Z]\b")


def plain(text: str) -> str:
    """Replace full-width characters and other scripts' digits and signs with ASCII. The length stays."""
    return _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text.translate(_PLAIN))


def canonical(answer: str) -> str:
    r"""Normalise an answer, so that answers that differ only in how they are written are equal.

    Example:
        >>> [canonical(answer) for answer in ("**Paris.**", "$1,250.00", r"\dfrac 1 2")]
        ['paris', '1250', '\\frac{1}{2}']
    """
    if is_json(answer):
        return json.dumps(json.loads(answer, parse_float=_json_number), sort_keys=True, ensure_ascii=False)
    answer = _unwrapped(" ".join(plain(unicodedata.normalize("NFC", answer)).split()))
    bare = _UNITS.sub("", answer).strip()
    number = _number(bare.rstrip(".")) or _spelled_number(bare.casefold())
    if number:
        return number
    words = _TEXT.fullmatch(answer)
    if words:
        return canonical(words[1])
    return _tidy_latex(bare) if is_math(answer) else answer.casefold()


def canonical_calls(calls: Iterable[tuple[str, str]]) -> str:
    """Normalise calls, each a name and JSON arguments. The order of parallel calls does not count."""
    written = (
        name + (canonical(arguments) if is_json(arguments) else arguments) for name, arguments in calls
    )
    return " ".join(sorted(written))


def value_of(answer: str) -> Fraction | None:
    """The value of an answer in canonical form, if it is a decimal, a fraction or a mixed number."""
    if len(answer) > LONGEST_NUMBER:
        return None
    with suppress(ZeroDivisionError):
        if re.fullmatch(r"-?\d+(\.\d+|/\d+)?", answer):
            return Fraction(answer)
        fraction = _FRACTION.fullmatch(answer)
        if fraction:
            sign, whole, numerator, denominator = fraction.groups()
            return (int(whole or 0) + Fraction(int(numerator), int(denominator))) * (-1 if sign else 1)
    return None


def without_unit(answer: str) -> str:
    """The number of a quantity such as "12,5 kg". Any other answer stays as it is."""
    quantity = re.fullmatch(_QUANTITY, _with_plain_spaces(answer))
    return quantity["number"] if quantity else answer


def _with_plain_spaces(answer: str) -> str:
    return " ".join(plain(answer[:LONGEST_NUMBER]).split())


def is_math(answer: str) -> bool:
    """Whether the answer is an expression, in which spaces do not count and case does."""
    if not _MATH.search(answer):
        return False
    is_count = re.fullmatch(_COUNT, _with_plain_spaces(answer).strip(_EDGES))  # as "-3 m/s" or "2,5 ans" is
    has_words = re.search(r"(?<![\\\w{])[^\W\d_]{4,}", _TEXT.sub("", answer)) is not None
    is_range_or_date = re.fullmatch(r"\d+(-\d+)+|\d+/\d+/\d+", answer) is not None
    return not (is_count or has_words or is_range_or_date or is_json(answer))


def is_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(text), dict | list)
    return False


def _json_number(written: str) -> float | int:
    number = float(written)
    return int(number) if number.is_integer() else number


def _unwrapped(answer: str) -> str:
    """Strip emphasis, quotes, a full stop, and brackets that only set the answer off."""
    for _ in range(_MOST_WRAPPERS):
        bare = answer.strip(_EDGES).rstrip(".!\u3002\u0964")
        inner = bare[1:-1]
        if bare[:1] + bare[-1:] in _MORE_WRAPPERS and not re.search(r"[,()\[\]<>]", inner):
            bare = inner
        for opener, closer in _WRAPPERS:
            if bare.startswith(opener) and bare[len(opener) :].endswith(closer):
                inner = bare[len(opener) : -len(closer)]
                bare = bare if closer in inner.replace("\\$", "") else inner
        if bare == answer:
            break
        answer = bare
    return answer


def _number(text: str) -> str | None:
    number = in_plain_digits(text)
    return _tidy_latex(number) if number and "/" in number else number


def _spelled_number(text: str) -> str | None:
    if text in _NUMBER_WORDS:
        return str(_NUMBER_WORDS.index(text))
    if not re.fullmatch(f"(?:[{_HAN_DIGITS[1:]}]?[十百千]零?)*[{_HAN_DIGITS}]?", text) or not text:
        return None
    terms = re.findall(f"([{_HAN_DIGITS[1:]}]?)([十百千]?)", text)
    return str(
        sum(
            _HAN_DIGITS.index(digit or "一") * _HAN_UNITS.get(unit, 1)
            for digit, unit in terms
            if digit or unit
        )
    )


def _tidy_latex(expression: str) -> str:
    def braced(fraction: re.Match[str]) -> str:
        return "\\frac" + "".join(f"{{{part.strip('{}')}}}" for part in fraction.groups() if part)

    expression = _LAYOUT.sub(" ", _TEXT.sub(r"\1", expression))
    expression = _BARE_FRACTION.sub(braced, re.sub(r"\\[dt]frac", r"\\frac", expression))
    expression = re.sub(r"\\sqrt\s*(\w)", r"\\sqrt{\1}", expression)
    expression = re.sub(r"([_^])\{(\w)\}", r"\1\2", expression)
    expression = re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", expression)
    # A space must stay after a command's name, and after a comma that would pass for a decimal one.
    pieces = re.findall(r"\\[a-zA-Z]+(?:\s(?=\s*[a-zA-Z]))?|\S", expression)
    return "".join(pieces).replace(",", ", ")
