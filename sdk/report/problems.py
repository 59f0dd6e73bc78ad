"""A row of a problem file: its choices, if it has any, and its expected answer."""

from __future__ import annotations

import dataclasses
import json
import re
import string
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from forkpoint.batch.rows import Row, Source
from forkpoint.core.errors import ConfigError
from forkpoint.strategies.answers.forms import canonical, plain, value_of, without_unit
from forkpoint.strategies.answers.grade import chosen, expected_forms, grade, grade_calls
from forkpoint.strategies.answers.numbers import DecimalMark, decimal_marks, with_decimal_mark

_ANSWER_COLUMNS = ("answer", "answerkey", "answers")
_CHOICE_COLUMNS = ("choices", "options")
_LETTERS = string.ascii_uppercase
_SPREADSHEET_ERROR = re.compile(r"#(?:[¡¿]?[A-ZÁÚА-Я]{3,8}(?:/0)?[!?]|N/?[ABDV]|Н/Д)")  # noqa: RUF001
_TOTAL = re.compile(
    r"(?:(?:grand |sub)?total[se]?|sum|summe|gesamt(?:summe)?|somme|s[ou]ma|итого|合[計计]):?", re.IGNORECASE
)
_IN_BRACKETS = re.compile(r"[$€£]? ?\( ?([^()-]*\d[^()-]*?) ?\)")


@dataclass(frozen=True, slots=True)
class Problem:
    choices: list[str]
    right_choice: int | None
    expected: list[str]
    """The answers that count as right, for a problem without choices."""

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Problem:
        """Raises `ConfigError` if the choices cannot be read, or the answer is not clearly one of them."""
        fields = {name.strip().lower(): value for name, value in fields.items() if value not in (None, "")}
        answer = next((fields[name] for name in _ANSWER_COLUMNS if name in fields), None)
        if _SPREADSHEET_ERROR.fullmatch(str(answer)):
            raise ConfigError(f"Its answer is the spreadsheet error {answer}. Mend that cell.")
        choices, labels = _choices(fields, answer)
        if choices and answer is not None:
            return cls(choices, _index_of(answer, choices, labels), [])
        return cls(choices, None, expected_forms(answer))

    @property
    def has_answer(self) -> bool:
        return self.right_choice is not None or bool(self.expected)

    def grade(self, sample: Mapping[str, Any]) -> bool | None:
        """Whether the sample is right. None if no answer can be found in it."""
        if sample.get("tool_calls"):
            return any(grade_calls(sample["tool_calls"], expected) for expected in self.expected)
        if self.choices:
            index = chosen(sample["text"], self.choices)
            return None if index is None else index == self.right_choice
        grades = [grade(sample["text"], expected) for expected in self.expected]
        return None if all(mark is None for mark in grades) else any(grades)


class Problems(Source):
    """A source whose questions have their choices after them, and whose numbers read in only one way."""

    def __iter__(self) -> Iterator[Row]:
        marks = self._decimal_marks()
        for row in super().__iter__():
            try:
                if isinstance(row.prompt, str) and _TOTAL.fullmatch(row.prompt.strip()):
                    raise ConfigError(f"It is the table's {row.prompt!r} row, and no question. Delete it.")
                choices = [] if row.problem else Problem.of(row.fields).choices
                row = row if choices else _with_plain_number(row, marks)
            except ConfigError as error:
                yield dataclasses.replace(row, problem=str(error))
                continue
            is_placed = self.template and set(self.template.columns) & {*_CHOICE_COLUMNS, "a"}
            if choices and not is_placed:
                row = dataclasses.replace(row, prompt=_with_choices(row.prompt, choices))
            yield row

    def _decimal_marks(self) -> set[DecimalMark]:
        """The marks that the answers of the whole file may be written with."""
        rows = Source(self.path, self.columns, self.format, template=self.template)
        numbers = [number for row in rows for number in _written_numbers(row).values()]
        with_point = [number for number in numbers if "." in decimal_marks(number)]
        with_comma = [number for number in numbers if "," in decimal_marks(number)]
        has_semicolons = bool(numbers) and self.has_semicolons()
        # A few cells such as 3,5 may be lists of two numbers.
        shows_comma = bool(with_comma) and (
            has_semicolons
            or len(with_comma) > 2 + len(with_point)
            or not all(re.fullmatch(r"-?[1-9]\d*,\d+", number) for number in with_comma)
        )
        if with_point:
            return {".", ","} if shows_comma else {"."}
        if shows_comma:
            return {","}
        # An answer in English seldom ends its decimals in zeros.
        has_round_thousands = any(re.search(r"[1-9]\d*\.\d00(?!\d)", number) for number in numbers)
        return {".", ","} if with_comma or has_semicolons or has_round_thousands else {"."}


def _answer_cells(row: Row) -> dict[str, Any]:
    return {name: cell for name, cell in row.fields.items() if name.strip().lower() in _ANSWER_COLUMNS}


def _written_numbers(row: Row) -> dict[str, str]:
    """The row's answers that are numbers saved as text, without their units, by their column."""
    cells = {name: cell for name, cell in _answer_cells(row).items() if isinstance(cell, str)}
    numbers = {name: without_unit(plain(cell).strip()) for name, cell in cells.items()}
    return {name: number for name, number in numbers.items() if value_of(canonical(number)) is not None}


def _with_plain_number(row: Row, marks: set[DecimalMark]) -> Row:
    """Raises `ConfigError` if the answer can be read as either of two numbers."""
    for cell in map(str, _answer_cells(row).values()):
        if re.fullmatch(r"\d([\d.,]*\d)?-", cell):
            raise ConfigError(f"Its answer, {cell!r}, may be negative. Write -{cell[:-1]}, or else ({cell}).")
        if amount := _amount_in_brackets(plain(cell).strip(), marks):
            raise _ambiguous(cell, [amount, f"-{amount}"])
    for name, number in _written_numbers(row).items():
        readings = sorted({canonical(with_decimal_mark(number, mark)) for mark in marks})
        if len(readings) > 1:
            raise _ambiguous(number, readings)
        if readings[0] != canonical(number):
            row = dataclasses.replace(row, fields={**row.fields, name: readings[0]}, saved_fields=row.fields)
    return row


def _amount_in_brackets(cell: str, marks: set[DecimalMark]) -> str | None:
    """The amount, if the cell is written as accountants write a loss. (3,4) is a pair, and no amount."""
    found = _IN_BRACKETS.fullmatch(cell)
    if found is None or "/" in found[1]:
        return None
    has_cents = marks == {","} and re.fullmatch(r"\d+,\d\d", found[1])
    if cell.startswith("(") and re.fullmatch(r"\d+(,\d+)+", found[1]) and not has_cents:
        return None
    amount = canonical(with_decimal_mark(found[1], max(marks)))
    return None if value_of(amount) is None else amount


def _ambiguous(cell: str, readings: list[str]) -> ConfigError:
    shown = [reading + "0" if re.search(r"\.\d{3}$", reading) else reading for reading in readings]
    return ConfigError(f"Its answer, {cell!r}, may mean {' or '.join(shown)}. Write one of those.")


def _with_choices(prompt: Any, choices: list[str]) -> Any:
    lines = [f"{letter}. {choice}" for letter, choice in zip(_LETTERS, choices, strict=False)]
    listing = "\n\n" + "\n".join(lines) + "\n\nEnd your reply with the letter of the right choice."
    match prompt:
        case str():
            return prompt + listing
        case [*earlier, {"role": "user", "content": str(text)} as last]:
            return [*earlier, {**last, "content": text + listing}]
        case [*earlier, {"role": "user", "content": list(parts)} as last]:
            return [*earlier, {**last, "content": [*parts, {"type": "text", "text": listing}]}]
        case [*earlier, {"role": "assistant"} as prefill]:
            return [*_with_choices(earlier, choices), prefill]
    return prompt


def _choices(fields: Mapping[str, Any], answer: Any) -> tuple[list[str], list[str]]:
    """The texts of the row's choices, and any labels that the file has for them."""
    given = next((fields[name] for name in _CHOICE_COLUMNS if name in fields), None)
    if given is None:  # a column for each
        count = next((index for index, letter in enumerate(_LETTERS) if letter.lower() not in fields), 0)
        texts = [str(fields[letter.lower()]) for letter in _LETTERS[:count]]
        # Columns a, b and c may also be a sum's operands.
        is_lettered = count > 1 and canonical(str(answer)).upper() in list(_LETTERS[:count])
        return (texts if is_lettered else []), []
    if isinstance(given, str):
        with suppress(ValueError):
            given = json.loads(given)
    labels: list[Any] = []
    if isinstance(given, Mapping):
        is_parallel = isinstance(given.get("text"), list)
        labels = list(given.get("label", ()) if is_parallel else given)
        given = given["text"] if is_parallel else list(given.values())
    is_flat = isinstance(given, list) and not any(isinstance(choice, list | Mapping) for choice in given)
    if not is_flat or len(given) > len(_LETTERS):
        raise ConfigError(
            'Its choices cannot be read. Write up to 26 as a JSON list, such as ["Oslo", "Rome"].'
        )
    return [str(choice) for choice in given], [str(label) for label in labels]


def _index_of(answer: Any, choices: list[str], labels: list[str]) -> int:
    """The answer is a choice's label, its letter, its text, or its index from 0."""
    if isinstance(answer, list) and len(answer) == 1:
        answer = answer[0]
    text = canonical(str(answer))
    named = [canonical(label) for label in labels] or list(_LETTERS[: len(choices)].lower())
    if text in named:
        return named.index(text)
    readings = {index for index, choice in enumerate(choices) if canonical(choice) == text}
    if text.isdecimal() and int(text) < len(choices):
        # A JSON number is an index, as in MMLU. A table's cell may be either.
        readings = {int(text)} if isinstance(answer, int) else readings | {int(text)}
    if len(readings) == 1 or (readings and not text.isdecimal()):
        return min(readings)
    cause = "is both a choice and the index of another" if readings else "is none of its choices"
    raise ConfigError(f"Its answer, {answer!r:.40}, {cause}. Give the letter, or the index from 0.")
