"""The rows of an input file: JSON lines, a table, Parquet, or a prompt on each line."""

from __future__ import annotations

import csv
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from forkpoint.batch import parquet
from forkpoint.batch.layouts import CONVERSATION_COLUMNS, Template, advice_for, request_in
from forkpoint.client.tables import PROMPT_COLUMNS
from forkpoint.core.errors import ConfigError
from forkpoint.core.files import decoded

Format = Literal["jsonl", "csv", "lines"]

_BY_SUFFIX: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
}
FINGERPRINT_BYTES = 8
_HEADER_WITHIN = 20  # lines, for a title and notes above it
_NO_DELIMITER = "\x1f"


@dataclass(frozen=True, slots=True)
class Row:
    number: int
    """The row's number from 0, which counts neither blank lines nor a header."""
    line: int
    fields: dict[str, Any] = field(default_factory=dict)
    prompt: Any = None
    problem: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """The row's own, in a layout that has them."""
    saved_fields: dict[str, Any] | None = None
    """The fields as the file has them, if any has been respelled."""

    @property
    def fingerprint(self) -> bytes:
        """A hash of the row's content, which does not depend on how the file was saved."""
        data = msgspec.json.encode([self.prompt, self.saved_fields or self.fields], order="sorted")
        return hashlib.blake2b(data, digest_size=FINGERPRINT_BYTES).digest()


_Read = tuple[int, dict[str, Any] | str]
"""A line's number, and its fields or what is wrong with it."""


@dataclass(frozen=True, slots=True)
class Source:
    path: Path
    columns: Sequence[str] = PROMPT_COLUMNS
    """The names of the columns that may hold the prompt."""
    format: Format | None = None
    limit: int | None = None
    template: Template | None = None

    def __iter__(self) -> Iterator[Row]:
        try:
            if self.path.is_dir():
                raise ConfigError(
                    f"{self.path} is a folder. Name one file in it, or join its files into one."
                )
            if self.path.exists() and not self.path.is_file():
                raise ConfigError(
                    f"{self.path} is not a regular file, and a run must be able to read it again."
                )
            if parquet.is_parquet(self.path):
                yield from self._rows(self._parquet())
                return
            # A byte that is not UTF-8 spoils only its own row.
            with self.path.open("rb") as binary, decoded(binary, "surrogateescape") as text:
                yield from self._rows(self._read(text))
        except OSError as error:
            raise ConfigError(f"Cannot read {self.path}: {error.strerror}. Check the path.") from None
        except UnicodeError as error:
            raise ConfigError(f"{self.path} is not valid UTF-16 ({error}). Save it again as UTF-8.") from None

    def has_semicolons(self) -> bool:
        """Whether the file is a table divided by semicolons, as is usual where a comma marks decimals."""
        with self.path.open("rb") as binary, decoded(binary, "replace") as text:
            header = self._find_header(list(itertools.islice(text, _HEADER_WITHIN)), self._wanted)
        return header is not None and header[1] == ";"

    def _rows(self, reads: Iterator[_Read]) -> Iterator[Row]:
        for number, (line, read) in enumerate(itertools.islice(reads, self.limit)):
            yield self._row(number, line, read)

    def _parquet(self) -> Iterator[_Read]:
        names = parquet.column_names(self.path)
        prompt_columns = [name for name in names if _key(name) in {*self._wanted, "body"}]
        if not prompt_columns:
            raise ConfigError(f"{self.path} has no column {self._names}. {advice_for(names)}")
        for number, row in enumerate(parquet.read_rows(self.path), 1):
            row |= {name: _with_bytes_as_text(row[name]) for name in prompt_columns}
            # Dates become text and other bytes become base64, as they will be in the output.
            yield number, self._keyed(msgspec.to_builtins(row, enc_hook=str))

    def _keyed(self, fields: dict[str, Any]) -> dict[str, Any] | str:
        keyed = {_key(key) if _key(key) in self.columns else key: value for key, value in fields.items()}
        if len(keyed) < len(fields):
            return f"It has {self._names} twice, in different spellings. Rename one."
        return keyed

    def _read(self, text: Iterable[str]) -> Iterator[_Read]:
        lines = (line.removeprefix("\ufeff").rstrip("\x1a") for line in text)  # left by joining files
        head = list(itertools.islice(lines, _HEADER_WITHIN))
        if any("\0" in line for line in head):
            raise ConfigError(
                f"{self.path} is not plain text, nor a whole Parquet file. Unpack it, or save it as UTF-8 "
                "CSV or JSON lines."
            )
        numbered, header = enumerate(itertools.chain(head, lines), 1), self._find_header(head, self._wanted)
        first = next((line.strip() for line in head if line.strip()), "")
        format = self.format or _BY_SUFFIX.get(self.path.suffix.lower())
        if format is None and re.match(r'(\[\s*)?\{\s*"', "".join(head).lstrip()):
            format = "jsonl"
        elif format is None and self.path.suffix.lower() in parquet.SUFFIXES:
            raise ConfigError(
                f"{self.path} is text and not Parquet, as a Git LFS pointer is. Download the file itself, "
                "or give --format."
            )
        elif format is None:
            format = "csv" if self._find_header([first], set(self._asked_for)) else "lines"
        if format == "lines":
            return ((at, {self.columns[0]: line.strip()}) for at, line in numbered if line.strip())
        if format == "jsonl" and (first.startswith("[") or first == "{"):
            return self._document("".join(line for _, line in numbered))
        if format == "jsonl":
            return ((at, self._object(line)) for at, line in numbered if line.strip())
        if header is None:
            names = max((_cells(first, delimiter) for delimiter in ",;\t"), key=len)
            raise ConfigError(
                f"{self.path} has no header with a column {self._names}. {advice_for(names)} If it has no "
                "header at all, add one, or use --format lines."
            )
        return self._table((line for _, line in numbered), *header)

    def _find_header(self, head: Sequence[str], wanted: set[str]) -> tuple[int, str] | None:
        """How many lines precede it, and its delimiter."""
        # A lone "Prompt" may be a title. A lone column has no delimiter, so its commas are just commas.
        for delimiters, least in ((",;\t|", 2), (_NO_DELIMITER, 1)):
            for (skipped, line), delimiter in itertools.product(enumerate(head), delimiters):
                names = [_key(cell) for cell in _cells(line, delimiter)]
                is_sentence = (
                    any(len(name) > 60 or name.endswith(("?", ".", "!")) for name in names) and skipped
                )
                if len(names) >= least and set(names) & wanted and not is_sentence:
                    # Under rows of its own width it is itself a row, which happens to hold that word.
                    above = [
                        it for it in head[:skipped] if sum(map(bool, _cells(it, delimiter))) == len(names) > 1
                    ]
                    return None if len(above) > 1 else (skipped, delimiter)
        return None

    def _table(self, lines: Iterator[str], skipped: int, delimiter: str) -> Iterator[_Read]:
        csv.field_size_limit(2**31 - 1)
        reader = csv.reader(
            itertools.islice(lines, skipped, None), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        at, names = skipped + 1, list[str]()
        try:
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                if not names:
                    names = [_key(cell) for cell in cells]
                    if twice := next((name for name in names if name and names.count(name) > 1), None):
                        raise ConfigError(f"{self.path} has the column {twice!r} twice. Rename one.")
                elif any(cells) and [_key(cell) for cell in cells] != names:  # joined files repeat the header
                    yield at, _named(names, cells)
                at = skipped + reader.line_num + 1
        except csv.Error as error:
            # Where the rows after it begin is anyone's guess.
            raise ConfigError(
                f"{self.path}, line {at}: a quote is out of place ({error}). Quote the whole cell, and "
                "double the quotes inside it."
            ) from None

    def _object(self, line: str) -> dict[str, Any] | str:
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            return f"It is not valid JSON: {getattr(error, 'msg', 'it is nested too deep')}. Mend that line."
        return self._fields(value)

    def _document(self, text: str) -> Iterator[_Read]:
        """Read a file that is one JSON list, as ShareGPT is. An item's number serves as its line number."""
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ConfigError(
                f"{self.path} is neither one JSON list nor an object on each line: {error}. Mend that place."
            ) from None
        return enumerate(map(self._fields, document if isinstance(document, list) else [document]), 1)

    def _fields(self, value: Any) -> dict[str, Any] | str:
        if isinstance(value, dict):
            return self._keyed(value)
        return (
            {self.columns[0]: value}
            if isinstance(value, str)
            else f"It must be an object with {self._names}."
        )

    def _row(self, number: int, line: int, read: dict[str, Any] | str) -> Row:
        if isinstance(read, str):
            return Row(number, line, problem=read)
        try:
            msgspec.json.encode(read)
        except (UnicodeError, RecursionError):
            return Row(number, line, problem="It is not valid Unicode. Save the file as UTF-8.")
        try:
            if self.template:
                return Row(number, line, read, self.template.fill(read))
            prompt, options = request_in(read, self.columns)
        except ConfigError as error:
            return Row(number, line, read, problem=str(error))
        return Row(number, line, read, prompt, options=options)

    @property
    def _asked_for(self) -> Sequence[str]:
        return self.template.columns if self.template else self.columns

    @property
    def _wanted(self) -> set[str]:
        """The columns by which a table's header is known."""
        return {*self._asked_for, *CONVERSATION_COLUMNS}

    @property
    def _names(self) -> str:
        return " or ".join(map(repr, self._asked_for))


def _with_bytes_as_text(cell: Any) -> Any:
    """Hive and Impala save text as bytes. Bytes that are not UTF-8 spoil only their own row."""
    match cell:
        case bytes():
            return cell.decode(errors="surrogateescape")
        case list():
            return [_with_bytes_as_text(item) for item in cell]
        case dict():
            return {name: _with_bytes_as_text(value) for name, value in cell.items()}
    return cell


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])


def _key(name: str) -> str:
    return name.strip().lower()


def _named(names: Sequence[str], cells: Sequence[str]) -> dict[str, Any] | str:
    width = max(index for index, name in enumerate(names) if name) + 1
    if len(cells) < width or any(cells[len(names) :]):
        return (
            f"It has {len(cells)} cells, and the header has {width}. Quote a cell that holds the delimiter."
        )
    return {
        name or f"column {index + 1}": cell
        for index, (name, cell) in enumerate(zip(names, cells, strict=False))
        if name or cell
    }
