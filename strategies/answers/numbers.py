"""Numbers as people write them, with the decimal mark and the grouping of any common locale."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal
from typing import Literal

DecimalMark = Literal[".", ","]

LONGEST_NUMBER = 1000
"""The longest number that is read, in characters. A reply that loops on a digit is not worth reading."""

_GAP = r"(?:[ '\u202f\u2009\u2019]|,?\\[,;! ] ?)"
_COMMA = r"(?:,|\{,\})"
_SPACED = rf"(?<![\d.,])[1-9]\d{{0,2}}(?:{_GAP}\d{{3}})++(?![\d/]|-\w)"  # 70 000, or 70'000
_WITH_DECIMAL_COMMA = "|".join(
    [
        rf"{_SPACED}{_COMMA}\d++",  # 1 234,5
        rf"(?<![\d.,(\[])[1-9]\d{{0,2}}(?:\.\d{{3}})++{_COMMA}\d++(?![.,]\d|[)\]])",  # 1.234,5
        r"(?<![\d.,])[1-9]\d{0,2}(?:\.\d{3}){2,}+(?!\.?\d)",  # 1.234.567
        r"(?<![\d,(\[])\d++,(?:\d{1,2}|\d{4,})(?![\d)\]]|,\S)",  # 1,5, but not the pair (1,5)
        r"(?<!\d)\d++\{,\}(?:\d{1,2}|\d{4,})(?![\d{])",
        rf"(?<![\d,(\[])[1-9]\d{{3,}}+{_COMMA}\d{{3}}(?![\d)\]]|,\S)",  # 1234,567
        rf"(?<!\d)0{_COMMA}\d+",
    ]
)
_WITH_DECIMAL_POINT = "|".join(
    [
        rf"(?:{_SPACED}|(?<![\d,(\[])\d\d?(?:,\d\d)+,\d{{3}}(?!,?\d))(?:\.\d+)?",  # also India's 1,23,456
        rf"\d{{1,3}}(?:{_COMMA}\d{{3}})+(?!\d)(?:\.\d+)?",
        r"\d+(?:\.\d+)?",
        r"(?<![\w.])\.\d+",
    ]
)
_EXPONENT = r"[eE][-+]?\d{1,3}(?!\d)|\s?(?:[x*×]|\\times|\\cdot)\s?10\^\{?[-+]?\d{1,3}(?!\d)\}?"
_SCALE_WORDS = {
    3: "thousand|Tausend|тысяч[аи]?|тыс",
    5: "lakhs?",
    6: "[Mm]illion(?:s|en)?|millones|millón|milhões|milhão|milion[ei]|Mio|миллион|миллиона|миллионов|млн",
    7: "crores?",
    9: "billion|[Mm]illiard(?:s|en?)?|miliard[oi]|Mrd|миллиард|миллиарда|миллиардов|млрд",
}
_SCALES = {power: rf" (?:{words})\b" for power, words in _SCALE_WORDS.items()} | {
    4: "[万萬만]",
    8: "[亿億억]",
}
_POWER = re.compile("|".join([_EXPONENT, *_SCALES.values()]))

NUMBER = re.compile(
    r"(?:(?<![A-Za-z\d)])-\$?|\bnegative )?(?<![a-z]\^)"  # the 2 of cm^2 is none
    r"(?:(?<!\d)(?:\d++ (?=\d/))?\d++/\d++(?![.,]\d)"
    rf"|(?:{_WITH_DECIMAL_COMMA}|{_WITH_DECIMAL_POINT})(?:{_POWER.pattern})?)"
)
_AMBIGUOUS = re.compile(r"(?<![\d.,])(?<!\d[ '\u202f])([1-9]\d{0,2})([.,]|\{,\})(\d{3})(?![.,]?\d|\{,\})")


def with_ascii_digits(number: str) -> str:
    """A match of `NUMBER` with ASCII digits and a plain minus sign, and without a dollar sign."""
    digits = "".join(str(unicodedata.decimal(character, character)) for character in number)
    return digits.replace("$", "").replace("negative ", "-")


def in_plain_digits(text: str) -> str | None:
    """The number with a decimal point and no zero to spare. None unless `text` is one decimal number.

    Three digits after a lone mark are read as in English: 1,200 is 1200, and 1.200 is 1.2.
    """
    if len(text) > LONGEST_NUMBER or "/" in text or not NUMBER.fullmatch(text):
        return None
    digits = with_ascii_digits(text)
    power = "0"
    if written := _POWER.search(digits):
        digits = digits[: written.start()]
        scales = [str(power) for power, words in _SCALES.items() if re.fullmatch(words, written[0])]
        power = (scales or re.findall(r"[-+]?\d+", written[0]))[-1]
    if re.fullmatch(_WITH_DECIMAL_COMMA, digits.removeprefix("-")):
        digits = re.sub(_GAP, "", digits).replace(".", "").replace(",", ".")
    number = Decimal(re.sub(r"[^-\d.]", "", digits) + "e" + power)
    plain = f"{number:f}" if number else "0"
    return plain.rstrip("0").rstrip(".") if "." in plain else plain


def decimal_marks(text: str) -> set[DecimalMark]:
    """The decimal marks that the text's numbers show beyond doubt, as 2.5 and 1.234.567 do."""
    marks: set[DecimalMark] = set()
    for number in NUMBER.finditer(_AMBIGUOUS.sub("0", text)):
        digits = _POWER.sub("", number[0]).lstrip("-$")
        if re.fullmatch(_WITH_DECIMAL_COMMA, digits):
            marks.add(",")
        elif re.search(r"\.\d|\d,\d", digits):
            marks.add(".")
    return marks


def with_decimal_mark(text: str, mark: DecimalMark, only: str = "") -> str:
    """The text with each ambiguous number, such as 1.200, respelled as it reads under that decimal mark.

    With the pattern `only`, a number that does not hold a match of it is left alone.
    """

    def respelled(number: re.Match[str]) -> str:
        if not re.search(only, number[0]):
            return number[0]
        whole, written_mark, rest = number.groups()
        return f"{whole}.{rest}0" if mark in written_mark else whole + rest

    return _AMBIGUOUS.sub(respelled, text)
