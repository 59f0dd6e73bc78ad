"""The prompts of a table: a Hugging Face dataset, a DataFrame, a mapping of columns, or rows as mappings."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from typing import Any

from forkpoint.core.errors import ConfigError

PROMPT_COLUMNS = ("prompt", "messages")


def prompts_of(given: Iterable[Any], column: str | None) -> Iterator[Any]:
    """Iterating over most tables would give the names of their columns. A wrong table is refused at once."""
    if isinstance(given, str):
        raise ConfigError("batch takes many prompts. Put this one in a list, or call generate.")
    table: Any = given
    if isinstance(given, Mapping):
        names = _names_in(given)
    else:
        names = getattr(table, "column_names", getattr(table, "columns", None))
    if names is None:
        return (_prompt_in(row, column) for row in given)
    return map(plain_cell, table[_prompt_column(list(names), column)])


def rows_of(table: Any) -> list[Any]:
    """Iterating over a DataFrame or a mapping of columns would give its columns."""
    for convert in ("to_pylist", "to_dicts"):  # Arrow and Polars
        if hasattr(table, convert):
            return list(getattr(table, convert)())
    if hasattr(table, "columns"):
        return list(table.to_dict("records"))
    if not isinstance(table, Mapping):
        return list(table)
    if _names_in(table) is None:
        raise ConfigError("The data is one row. Give a list of rows, or a table.")
    return [dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)]


def _names_in(columns: Mapping[Any, Any]) -> list[Any] | None:
    """The column names of a table. None if the mapping is not a table, but has prompts as its keys."""
    if any(hasattr(split, "column_names") for split in columns.values()):
        raise ConfigError(f"This dataset has splits. Pass one, as in dataset[{next(iter(columns))!r}].")
    is_column = [
        isinstance(cells, Sized) and not isinstance(cells, str | Mapping) for cells in columns.values()
    ]
    if is_column and all(is_column):
        return list(columns)
    if any(name in columns for name in PROMPT_COLUMNS) or "role" in columns:
        raise ConfigError(
            "batch takes many prompts, and this is one row. Put it in a list, or call generate."
        )
    return None


def _prompt_in(row: Any, column: str | None) -> Any:
    if not isinstance(row, Mapping):
        return plain_cell(row)
    try:
        return plain_cell(row[_prompt_column(list(row), column)])
    except ConfigError as error:
        return error  # it fails its own row, and not the others


def _prompt_column(names: Collection[Any], column: str | None) -> Any:
    wanted = [column.lower()] if column else PROMPT_COLUMNS
    found = [column] if column in names else [name for name in names if str(name).strip().lower() in wanted]
    if len(found) == 1:
        return found[0]
    if found:
        raise ConfigError(f"The table has both {found[0]!r} and {found[1]!r}. Pick one with column=.")
    shown = ", ".join(f"{name!r:.40}" for name in list(names)[:12])
    raise ConfigError(
        f"There is no column {' or '.join(map(repr, wanted))}, only {shown}. Name the prompts' with column=."
    )


def plain_cell(cell: Any) -> Any:
    """pandas and Arrow hand out lists in types of their own, and give each message every field."""
    for convert in ("as_py", "tolist", "to_list"):
        if hasattr(cell, convert):
            cell = getattr(cell, convert)()
    if isinstance(cell, list) and cell and all(isinstance(item, Mapping) for item in cell):
        return [
            {name: plain_cell(value) for name, value in item.items() if value is not None} for item in cell
        ]
    return cell
