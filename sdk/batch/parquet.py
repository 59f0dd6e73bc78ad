"""Parquet files, through pyarrow.

Such a file cannot be appended to. So a run keeps its lines in a journal beside the output, and writes the
output from that. Once every row is done and the output has been read back, the journal goes.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from forkpoint.core.errors import ConfigError, ForkpointError, missing_extra

SUFFIXES = (".parquet", ".pq")
_MAGIC = b"PAR1"
_METADATA = b"forkpoint"
_BATCH_ROWS = 256
_DEEPEST_TYPE = 24  # levels; Parquet's readers refuse a schema that is nested much deeper
_MOST_FIELDS = 1024  # in one column; past that, its keys are taken to differ from row to row
_ALWAYS_JSON = ("run", "details")  # their keys vary, and a struct would give each row all of them


def is_parquet(path: Path) -> bool:
    """Whether the file begins and ends with Parquet's magic bytes. A prompt might begin with them too."""
    if not path.is_file() or path.stat().st_size < 3 * len(_MAGIC):
        return False
    with path.open("rb") as file:
        start = file.read(len(_MAGIC))
        file.seek(-len(_MAGIC), os.SEEK_END)
        return start == file.read() == _MAGIC


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each row as plain data. In a run's output, the columns that hold JSON are decoded."""
    with _reading(path) as file:
        metadata = (file.schema_arrow.metadata or {}).get(_METADATA)
        as_json = msgspec.json.decode(metadata)["json_columns"] if metadata else ()
        for batch in file.iter_batches(_BATCH_ROWS):
            for cells in zip(*map(_cells, batch.columns), strict=True):
                row = dict(zip(batch.schema.names, cells, strict=True))
                yield row | {
                    name: msgspec.json.decode(row[name]) for name in as_json if row[name] is not None
                }


def _cells(column: Any) -> list[Any]:
    """A time that Python's own types cannot hold, such as one in nanoseconds, becomes text."""
    pyarrow = load_pyarrow()
    with suppress(ValueError, OverflowError):
        return list(column.to_pylist())
    if len(column) > 1:
        return [cell for index in range(len(column)) for cell in _cells(column.slice(index, 1))]
    if pyarrow.types.is_struct(column.type):
        return [{field.name: _cells(column.field(field.name))[0] for field in column.type}]
    if pyarrow.types.is_nested(column.type):
        return [_cells(column[0].values)]
    return list(column.cast(pyarrow.string()).to_pylist())


def column_names(path: Path) -> list[str]:
    with _reading(path) as file:
        return list(file.schema_arrow.names)


def is_output(path: Path) -> bool:
    """Whether a run wrote it."""
    with _reading(path) as file:
        return _METADATA in (file.schema_arrow.metadata or {})


def write(journal: Path, output: Path) -> None:
    """The journal's lines as a table, which replaces the output in one step."""
    pyarrow = load_pyarrow()
    types = _column_types(journal)
    as_json = [name for name, type in types.items() if type is None]
    fields = [(name, pyarrow.string() if type is None else type) for name, type in types.items()]
    schema = pyarrow.schema(fields, metadata={_METADATA: msgspec.json.encode({"json_columns": as_json})})
    output = output.resolve()
    copy = output.with_name(f".{output.name}.copy")
    try:
        with copy.open("wb") as file:
            with pyarrow.parquet.ParquetWriter(file, schema) as writer:
                for rows in _batches(journal):
                    writer.write_table(
                        pyarrow.Table.from_pylist([_encoded(row, as_json) for row in rows], schema)
                    )
            file.flush()
            os.fsync(file.fileno())
        _require_same_rows(copy, journal)
        copy.replace(output)
    except OSError as error:
        raise ForkpointError(
            f"Cannot write {output}: {error.strerror or error}. Its rows are safe in {journal}. "
            "Make room, and run the same command again."
        ) from None
    finally:
        copy.unlink(missing_ok=True)


def _require_same_rows(table: Path, journal: Path) -> None:
    written = ((row["row"], row.get("text")) for rows in _batches(journal) for row in rows)
    read = ((row["row"], row.get("text")) for row in read_rows(table))
    with suppress(ConfigError):
        if all(first == second for first, second in itertools.zip_longest(written, read)):
            return
    raise ForkpointError(
        f"The rows could not be read back from Parquet. They are safe in {journal}, as JSON lines. "
        "Use that file as the output."
    )


def load_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise missing_extra("parquet", "A Parquet file", error) from None
    return pyarrow


def _column_types(journal: Path) -> dict[str, Any]:
    """The Arrow type of each column. A column that no one type fits has None, and is written as JSON."""
    pyarrow = load_pyarrow()
    types: dict[str, Any] = {}
    for rows in _batches(journal):
        for name in dict.fromkeys(name for row in rows for name in row):
            so_far = types.setdefault(name, None if name in _ALWAYS_JSON else pyarrow.null())
            if so_far is None:
                continue
            try:
                found = pyarrow.array([row.get(name) for row in rows]).type
                both = [pyarrow.schema([(name, type)]) for type in (so_far, found)]
                unified = pyarrow.unify_schemas(both, promote_options="permissive").types[0]
                types[name] = unified if _is_modest(unified) else None
            except (pyarrow.ArrowException, OverflowError):
                types[name] = None
    # Only the user's own columns can mix kinds of numbers, which Arrow would convert.
    if types.get("input") is not None and not all(_fits(rows, types["input"]) for rows in _batches(journal)):
        types["input"] = None
    # Parquet has no way to store a struct without fields.
    return {name: None if "struct<>" in str(type) else type for name, type in types.items()}


def _is_modest(type: Any) -> bool:
    """Whether the type is shallow and narrow enough to be a column's."""
    level = [type]
    fields = 0
    for _ in range(_DEEPEST_TYPE):
        level = [outer.field(index).type for outer in level for index in range(outer.num_fields)]
        fields += len(level)
    return not level and fields <= _MOST_FIELDS


def _fits(rows: list[dict[str, Any]], type: Any) -> bool:
    pyarrow = load_pyarrow()
    inputs = [row["input"] for row in rows]
    try:
        return _is_kept(inputs, pyarrow.array(inputs, type).to_pylist())
    except (pyarrow.ArrowException, OverflowError):
        return False


def _is_kept(given: Any, stored: Any) -> bool:
    """A struct may gain fields, which are null."""
    if isinstance(given, dict):
        return all(_is_kept(value, stored[name]) for name, value in given.items())
    if isinstance(given, list):
        return all(map(_is_kept, given, stored))
    return bool(given == stored) and isinstance(given, bool) == isinstance(stored, bool)


def _batches(journal: Path) -> Iterator[list[dict[str, Any]]]:
    with journal.open("rb") as file:
        while lines := list(itertools.islice(file, _BATCH_ROWS)):
            yield [msgspec.json.decode(line) for line in lines]


def _encoded(row: Mapping[str, Any], as_json: list[str]) -> dict[str, Any]:
    return {
        name: msgspec.json.encode(value).decode() if name in as_json else value for name, value in row.items()
    }


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    pyarrow = load_pyarrow()
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise ConfigError(f"{path} is not a whole Parquet file ({error}). Copy or save it again.") from None
