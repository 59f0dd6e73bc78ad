"""forkpoint.toml: named profiles, each a backend with its settings and a default strategy."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forkpoint.client import specs
from forkpoint.client.keywords import split_defaults
from forkpoint.core.errors import ConfigError, unknown_name_error
from forkpoint.core.files import decode
from forkpoint.core.settings import Text, checked

FILE_NAME = "forkpoint.toml"


@dataclass(frozen=True, slots=True)
class Profile:
    backend: str
    strategy: Any = None
    api_key_env: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The default values for the options of a call."""
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The backend's."""


@dataclass(frozen=True, slots=True)
class Config:
    default: str | None = None
    profiles: Mapping[str, Profile] = field(default_factory=dict)


def variable(name: str) -> str | None:
    """An environment variable; one that is set to nothing counts as unset."""
    return os.environ.get(name, "").strip() or None


def load(path: str | os.PathLike[str] | None = None) -> Config:
    """The given file, else FORKPOINT_CONFIG, else forkpoint.toml in the working folder if there is one."""
    if not isinstance(path, str | os.PathLike | None):
        raise ConfigError(f"config must be the path of a TOML file, not {type(path).__name__}.")
    named = path or variable("FORKPOINT_CONFIG")
    file = Path(named or FILE_NAME).expanduser()
    if not named and not file.exists():
        return Config()
    try:
        return _parse(tomllib.loads(decode(file.read_bytes())), file.absolute().parent)
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {file}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{file} is not UTF-8 (at byte {error.start}). Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        is_escape = re.search("hex value|Unescaped", str(error))
        fix = "Write a path with / for each backslash." if is_escape else "Check the quotes and spaces there."
        raise ConfigError(f"{file} is not valid TOML: {error}. {fix}") from None
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None


def _parse(document: dict[str, Any], folder: Path) -> Config:
    for key in document:
        if key not in ("default", "profiles"):
            raise unknown_name_error("key", key, ("default", "profiles"))
    tables = checked("profiles", document.get("profiles", {}), dict[str, dict[str, Any]])
    default = checked("default", document.get("default"), Text | None)
    if default is not None and default not in tables:
        raise unknown_name_error("default profile", default, tables)
    return Config(default, {name: _profile(name, dict(table), folder) for name, table in tables.items()})


def _profile(name: str, table: dict[str, Any], folder: Path) -> Profile:
    for key in table:
        if key != (usual := re.sub(r"[-\s]+", "_", key.strip().lower())):
            raise ConfigError(f"Profile {name!r} has the key {key!r}. Write it as {usual}.")
    if "api_key" in table:
        raise ConfigError(
            f"Profile {name!r} holds a key. Put it in a variable, and name that in api_key_env."
        )
    if "backend" not in table:
        has = f" It has only {', '.join(table)}." if table else ""
        raise ConfigError(
            f'Profile {name!r} needs a backend, like backend = "http://localhost:8000/v1".{has}'
        )
    backend = checked(f"profiles.{name}.backend", table.pop("backend"), Text)
    key_variable = checked(f"profiles.{name}.api_key_env", table.pop("api_key_env", None), Text | None)
    strategy = specs.with_own_code(_anchored(table.pop("strategy", None), folder), folder)
    try:
        return Profile(backend.strip(), strategy, key_variable, *split_defaults(table))
    except ConfigError as error:
        raise ConfigError(f"Profile {name!r}: {error}") from None


def _anchored(strategy: Any, folder: Path) -> Any:
    """A strategy's `file` lies beside the config, wherever the program is started."""
    if isinstance(strategy, list):
        return [_anchored(part, folder) for part in strategy]
    if isinstance(strategy, dict) and isinstance(strategy.get("file"), str):
        return {**strategy, "file": str(folder / Path(strategy["file"]).expanduser())}
    return strategy
