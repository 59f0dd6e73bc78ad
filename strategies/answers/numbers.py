"""Numbers as people write them, with the decimal mark and the grouping of any common locale."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal
from typing import Literal

DecimalMark = Literal[".", ","]

LONGEST_NUMBER = 1000
"""The longest number that is read, in characters. A reply that loops on a digit is not worth reading."""

CURRENCY = r"(?:(?:US|[ACR])?\\?\$|[€£¥₹₽₩₺₪]|USD|EUR|GBP|CHF|INR|JPY|CNY|RUB|BRL|Rs\.?|Fr\.|Rp)"
"""The signs and codes of money that may stand before a number."""

_GAP = r"(?:[ '\u202f\u2009\u2019]|,?\\[,;! ] ?)"
_COMMA = r"(?:,|\{,\})"
_SPACED = rf"(?<![\d.,])[1-9]\d{{0,2}}(?:{_GAP}\d{{3}})++(?![\d/]|-\w)"  # 70 000, or 70'000
_WITH_DECIMAL_COMMA = "|".join(
    [
        rf"{_SPACED}{_COMMA}\d++",  # 1 234,5
        rf"(?<![\d.,(\[])[1-9]\d{{0,2}}(?:\.\d{{3}})++{_COMMA}\d++(?![.,]\d|[)\]])",  # 1.234,5
        r"(?<![\d.,])[1-9]\d{0,2}(?:\.\d{3}){2,}+(?!\.?\d)",  # 1.234.567
        r"(?<![\d,(\[])\d++,(?:\d{1,2}|\d{4,})(?![\d)\]]|,\S)",  # 1,5, but not the pair (1,5)
        r"(?<=\()\d++,\d\d?(?= [^\d,])|(?<=\w )\d++,\d\d?(?=\))",  # (2,5 h), or (about 2,5)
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
_EXPONENT = (
    r"[eE][-+]?\d{1,3}(?!\d)|\s?(?:[x*×·⋅]|\\times|\\cdot)\s?10"
    r"(?:\^\{?[-+]?\d{1,3}(?!\d)\}?|\^\([-+]?\d{1,3}\)|[⁻⁺]?[⁰¹²³⁴-⁹]{1,3})"
)
_RAISED = str.maketrans("⁻⁺⁰¹²³⁴⁵⁶⁷⁸⁹", "-+0123456789")
_SCALE_WORDS = {
    9: "billion|milliard(?:s|en?)?|miliard[oi]|mil millones|bilhões|bilhão|mrd|миллиард|миллиарда|миллиардов"
    "|млрд|مليار",
    7: "crores?",
    6: "million(?:s|en)?|millones|millón|milhões|milhão|milion[ei]|mio|миллион|миллиона|миллионов|млн|مليون",
    5: "lakhs?",
    3: "thousand|tausend|mil|mille|mila|тысяч[аи]?|тыс|ألف|آلاف",
}
_SCALES = {power: rf"[ \u202f](?i:{words})\b" for power, words in _SCALE_WORDS.items()}
_POWER = re.compile("|".join([_EXPONENT, *_SCALES.values()]))

# Chinese, Japanese and Korean count in ten thousands, so 5万7500 is 57,500.
_MYRIADS = {"万": 10**4, "萬": 10**4, "만": 10**4, "亿": 10**8, "億": 10**8, "억": 10**8}
_WITHIN_MYRIAD = {"百": 100, "千": 1000, "천": 1000}
_MYRIAD = "".join(_MYRIADS)
_TERM = r"(?:\d{1,3}(?:,\d{3}){1,2}|\d{1,9})(?:\.\d{1,9})?(?!\d)"
_THOUSANDS = r"(?:\d[千천](?![克米瓦卡])(?:\d百)?|\d百)"  # 千克 is a kilogram
_IN_MYRIADS = (
    rf"(?<![\d.])(?:(?:(?:{_THOUSANDS}|{_TERM})[{_MYRIAD}](?:(?<=[만억]) (?=\d{{3}}|\d천))?){{1,2}}"
    rf"(?:{_THOUSANDS}|(?=[\d,]{{3}}){_TERM})?|{_THOUSANDS}(?!\d))"
)

_SIGN = rf"(?<![A-Za-z\d)])(?<![a-z]\^)-(?:{CURRENCY}[ \u202f]?)?|\b(?:negative|(?<![\d)] )minus) "
_SUBSCRIPT = r"(?:(?<=[A-Z])|(?<=[ /ck][ms])|(?<=[a-z]\^-))\d(?![.,]?\d)|(?<=[a-z]\^)"  # in CO2, m2 or cm^2
_VULGAR_FRACTION = "[¼-¾⅐-⅞]"

NUMBER = re.compile(
    rf"(?:{_SIGN})?(?!{_SUBSCRIPT})"
    rf"(?:(?<!\d)(?:\d++ (?=\d/))?\d++/\d++(?![.,]\d)|(?<!\d)(?:\d++ ?)?{_VULGAR_FRACTION}|{_IN_MYRIADS}"
    rf"|(?:{_WITH_DECIMAL_COMMA}|{_WITH_DECIMAL_POINT})(?:{_POWER.pattern})?)"
)
_ENGLISH = re.compile(r"\b(?:the|it|of|and|answer)\b", re.IGNORECASE)
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{3}")
_AMBIGUOUS = re.compile(r"(?<![\d.,])(?<!\d[ '\u202f])([1-9]\d{0,2})([.,]|\{,\})(\d{3})(?![.,]?\d|\{,\})")


def in_plain_digits(text: str) -> str | None:
    """The number as a fraction, or with a decimal point and no zero to spare. None unless it is one number.

    Three digits after a lone mark are read as in English: 1,200 is 1200, and 1.200 is 1.2.
    """
    if len(text) > LONGEST_NUMBER or not NUMBER.fullmatch(text):
        return None
    digits = _without_sign(text)
    sign = "" if digits == text else "-"
    if re.search(_VULGAR_FRACTION, digits):
        fraction = unicodedata.normalize("NFKC", digits[-1]).replace("\u2044", "/")
        return sign + f"{digits[:-1].strip()} {fraction}".strip()
    if "/" in digits:
        return sign + digits
    number = _value_in_myriads(digits) if re.fullmatch(_IN_MYRIADS, digits) else _decimal_value(digits)
    plain = f"{sign}{number:f}" if number else "0"
    return plain.rstrip("0").rstrip(".") if "." in plain else plain


def _without_sign(number: str) -> str:
    return re.sub(f"^(?:{_SIGN})", "", number)


def _decimal_value(digits: str) -> Decimal:
    power = "0"
    if written := _POWER.search(digits):
        digits = digits[: written.start()]
        scales = [str(power) for power, words in _SCALES.items() if re.fullmatch(words, written[0])]
        exponents = re.findall(r"[-+]?\d+|[⁻⁺]?[⁰¹²³⁴-⁹]+", written[0])
        power = (scales or exponents)[-1].translate(_RAISED)
    if re.fullmatch(_WITH_DECIMAL_COMMA, digits):
        digits = re.sub(_GAP, "", digits).replace(".", "").replace(",", ".")
    return Decimal(re.sub(r"[^\d.]", "", digits) + "e" + power)


def _value_in_myriads(digits: str) -> Decimal:
    total = Decimal(0)
    for group, myriad in re.findall(f"([^{_MYRIAD}]+)(.?)", digits.replace(",", "")):
        for number, unit in re.findall(r"([\d.]+)(\D?)", group):
            total += Decimal(number) * _WITHIN_MYRIAD.get(unit, 1) * _MYRIADS.get(myriad, 1)
    return total


def decimal_marks(text: str) -> set[DecimalMark]:
    """The decimal marks that the text's numbers show beyond doubt, as 2.5 and 1.234.567 do."""
    marks: set[DecimalMark] = set()
    for number in NUMBER.finditer(_AMBIGUOUS.sub("0", text)):
        digits = _POWER.sub("", _without_sign(number[0]))
        if re.fullmatch(_WITH_DECIMAL_COMMA, digits):
            marks.add(",")
        elif re.search(r"\.\d|\d,\d", digits):
            marks.add(".")
    return marks


def is_english(text: str) -> bool:
    return _ENGLISH.search(text) is not None


def has_words(text: str) -> bool:
    return _WORD.search(text) is not None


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
