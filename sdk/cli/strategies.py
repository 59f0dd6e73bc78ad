"""forkpoint strategies"""

from __future__ import annotations

import dataclasses
import inspect
import json
import textwrap
from typing import Annotated

import typer

from forkpoint.cli.terminal import write
from forkpoint.client import specs
from forkpoint.core.errors import ConfigError
from forkpoint.core.sampling.step import ALL
from forkpoint.core.search.search import Search


def strategies(name: Annotated[str | None, typer.Argument(help="Show only this one.")] = None) -> None:
    write(_describe(name) if name else "\n".join(map(_entry, specs.names())))


def _entry(name: str) -> str:
    """Describe one strategy. A broken plugin is reported, so that it does not hide the others."""
    try:
        return _describe(name)
    except ConfigError as error:
        return f"{name} (broken): {error}\n"


def _describe(name: str) -> str:
    part = specs.lookup(name)
    kind = "search" if issubclass(part, Search) else "rule"
    summary = (inspect.getdoc(part) or "").partition("\n")[0]
    settings = ", ".join(key + _default(field) for key, field in part.fields().items()) or "none"
    listed = textwrap.fill(settings, 100, initial_indent="  settings: ", subsequent_indent=" " * 12)
    return f"{name} ({kind}): {summary}\n  needs:    {_needs(name)}\n{listed}\n"


def _default(field: dataclasses.Field[object]) -> str:
    return "" if field.default is dataclasses.MISSING else f"={json.dumps(field.default, default=repr)}"


def _needs(name: str) -> str:
    try:
        strategy = specs.parse(specs.example(name))
    except ConfigError:
        return "depends on its settings"
    needs = strategy.needs
    wanted = {
        f"logprobs ({'all' if needs.ranks == ALL else f'top {needs.ranks}'})": needs.ranks,
        "prefill": needs.prefill,
        "attention where there is any": needs.attention,
    }
    return ", ".join(text for text, applies in wanted.items() if applies) or "nothing"
