"""Options that several commands share."""

import json
import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from forkpoint.core.errors import ConfigError

TARGET_HELP = "A base URL, local:MODEL, tinker:MODEL, or a profile of forkpoint.toml."

Strategy = Annotated[
    list[str] | None, typer.Option(help="Names joined by commas, or JSON or inline TOML. May be repeated.")
]
Concurrency = Annotated[int, typer.Option(min=1, help="Rows at once.")]
Column = Annotated[str | None, typer.Option(help="The one that holds the prompt.")]
Model = Annotated[str | None, typer.Option(help="The model's name, if the server has several.")]
Dialect = Annotated[str | None, typer.Option(help="A dialect's name, or a JSON or TOML table of its fields.")]
ConfigFile = Annotated[Path | None, typer.Option(help="The config file, instead of ./forkpoint.toml.")]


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
                """Write it like '{"name": "entropy", "top_k": 20}'."""
            ) from None


def require_folder_of(path: Path) -> None:
    """Before the work, whose result would otherwise have nowhere to go."""
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise ConfigError(f"Cannot write {path}. Name a file in a folder that exists.")


def assignments(given: list[str] | None, option: str) -> dict[str, Any]:
    """Settings that are each written NAME=VALUE."""
    try:
        return tomllib.loads("\n".join(given or ()))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{option} takes NAME=VALUE, with a number, true or false: {error}.") from None


def strategy_spec(given: list[str] | None) -> list[Any] | None:
    parts: list[Any] = []
    for text in given or ():
        value = structured(text, "--strategy")
        parts += value.split(",") if isinstance(value, str) else value if isinstance(value, list) else [value]
    return parts or None
