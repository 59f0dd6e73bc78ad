"""Options that several commands share."""

import json
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from forkpoint.batch import layouts
from forkpoint.client import specs
from forkpoint.core.errors import ConfigError
from forkpoint.core.files import decode

TARGET_HELP = "A base URL, local:MODEL, tinker:MODEL, or a profile of forkpoint.toml."
_BOOLEANS = {"True": "true", "False": "false"}  # as messages and docs write them for Python

Strategy = Annotated[
    list[str] | None,
    typer.Option(help="Names or module:Class, joined by commas; or JSON or inline TOML. May be repeated."),
]
Concurrency = Annotated[int, typer.Option(min=1, help="Rows at once.")]
Column = Annotated[str | None, typer.Option(help="The one that holds the prompt.")]
Template = Annotated[
    str | None, typer.Option(help="Build the prompt from columns, as in '{instruction}\\n\\n{input}'.")
]


def structured(text: str | None, option: str) -> Any:
    """A plain name, or a value written in JSON or inline TOML."""
    if text is None or not text.lstrip().startswith(("{", "[")):
        return text
    try:
        return json.loads(text)
    except ValueError as not_json:
        try:
            return tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            raise ConfigError(
                f"{option} is neither JSON ({not_json}) nor inline TOML. "
                """Write it like '{"name": "entropy", "top_k": 20}'. If the shell strips the inner quotes, """
                "escape them, or use a profile."
            ) from None


def require_folder_of(path: Path) -> None:
    """Check that the path can be written, before any work is done whose result would be lost."""
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise ConfigError(f"Cannot write {path}. Name a file in a folder that exists.")


def columns(given: str | None, usual: Sequence[str]) -> Sequence[str]:
    return (given.strip().lower(),) if given else usual


def template(given: str | None, column: str | None) -> layouts.Template | None:
    if given is not None and column:
        raise ConfigError("--template and --column both say what the prompt is. Leave one out.")
    return None if given is None else layouts.Template(given)


def assignments(given: list[str] | None, option: str) -> dict[str, Any]:
    """Parse NAME=VALUE arguments. A value is read as TOML or JSON, and most text needs no quotes."""
    values: dict[str, Any] = {}
    for assignment in given or ():
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not (name and equals):
            raise ConfigError(f"{option} takes NAME=VALUE, with no space before the =.")
        name = name.replace("-", "_")
        try:
            values[name] = tomllib.loads(f"value = {_BOOLEANS.get(text, text)}")["value"]
        except tomllib.TOMLDecodeError:
            values[name] = structured(text, f"{option} {name}")
    return values


def strategy_spec(given: list[str] | None) -> list[Any] | None:
    parts = [part for text in given or () for part in specs.listed(structured(text, "--strategy"))]
    return specs.with_own_code(parts, Path.cwd()) or None


def prompt(argument: str | None) -> str:
    if argument not in (None, "-"):
        return str(argument)
    if argument is None and sys.stdin.isatty():
        raise ConfigError("There is no prompt. Give it as an argument, or pipe it in.")
    try:
        return decode(sys.stdin.buffer.read()).rstrip("\n")
    except UnicodeDecodeError as error:
        raise ConfigError(f"Standard input is not UTF-8 (at byte {error.start}). Convert it first.") from None
