"""Checks for tests/released/surface.txt, which has a line for each name that a program can rely on.

The Python names in that file are kept by hand. `listed_lines` gives the rest, which the manual shows in full.
"""

import dataclasses
import inspect
import json
import pkgutil
import re
from pathlib import Path
from typing import get_args

import typer

from forkpoint import cli
from forkpoint.backends import Backend
from forkpoint.backends.local.settings import LocalSettings
from forkpoint.backends.remote.dialects import DIALECTS, Dialect
from forkpoint.backends.remote.settings import RemoteSettings
from forkpoint.backends.tinker.backend import TinkerSettings
from forkpoint.client import keywords, specs
from forkpoint.core.fidelity import Code
from forkpoint.core.results import plain
from forkpoint.core.results.usage import FinishReason
from forkpoint.openai_api.request import ChatRequest
from forkpoint.report.scores import Scores

ROOT = Path(__file__).parents[2]
_FOR_DEVELOPERS = ("development.md", "compatibility.md", "benchmarks.md")
_EXAMPLES_TO_FOLLOW = ("sdk/testing/toy.py", "strategies/rules/replace.py", "strategies/rules/truncation.py")


def shown_words():
    """Every word in the code of the manual, and in the source files that it gives as examples."""
    pages = [ROOT / "README.md", *(it for it in ROOT.glob("docs/*.md") if it.name not in _FOR_DEVELOPERS)]
    code = [span for page in pages for span in re.findall(r"(?s)```.*?```|`[^`\n]+`", page.read_text())]
    examples = [*ROOT.glob("examples/**/*.py"), *map(ROOT.joinpath, _EXAMPLES_TO_FOLLOW)]
    code += [example.read_text() for example in examples]
    return set(re.findall(r"\w+", " ".join([*code, Backend.__doc__])))


def holds(line):
    """Whether the name exists, and can still be called in the way that the line says."""
    path, _, signature = line.partition("(")
    owner_path, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(owner_path)
    if not hasattr(owner, name):  # a field, or an attribute that __init__ sets
        source = "".join(inspect.getsource(it) for it in owner.__mro__ if "forkpoint" in it.__module__)
        return re.search(rf"(?m)^    {name}:|self\.{name}\b.* = ", source) is not None
    if not signature:
        return True

    function = getattr(owner, name)
    listed, _, kind = signature.rpartition(")")
    promised = listed.split(", ") if listed else []
    actual = str(inspect.Signature(_bare_parameters(function)))[1:-1].replace("Ellipsis", "...").split(", ")
    positional = promised[: promised.index("*")] if "*" in promised else promised
    added = {parameter for parameter in actual if parameter and parameter not in promised}
    return (
        inspect.iscoroutinefunction(function) == (kind == " async")
        and actual[: len(positional)] == positional
        and set(promised) <= set(actual)
        and all(parameter.endswith("=...") or parameter.startswith("*") for parameter in added)
    )


def _bare_parameters(function):
    return [
        it.replace(annotation=it.empty, default=it.empty if it.default is it.empty else ...)
        for it in inspect.signature(function).parameters.values()
        if it.name != "self"
    ]


def listed_lines():
    for name in specs.names():
        part = specs.lookup(name)
        yield f"strategy {name}: forkpoint.strategies.{part.__name__}"
        for setting, field in part.fields().items():
            default = "" if field.default is dataclasses.MISSING else f" = {json.dumps(field.default)}"
            yield f"strategy {name}.{setting}{default}"
    yield "command --version"
    for command in cli.COMMANDS:
        yield from (f"command {command} {flag}" for flag in flags(command))
    tables = {
        "option": keywords.Keywords.__annotations__,
        "profile": ["backend", "strategy", "api_key_env", *keywords.DEFAULTS],
        "endpoint setting": RemoteSettings.fields(),
        "local setting": LocalSettings.fields(),
        "tinker setting": TinkerSettings.fields(),
        "dialect": DIALECTS,
        "dialect field": [field.name for field in dataclasses.fields(Dialect)],
        "request field": ChatRequest.__struct_fields__,
        "generate --json": plain._RESULT,
        "generate --json sample": plain._SAMPLE,
        "generate --json token": plain._TOKEN,
        "compare --json": [field.name for field in dataclasses.fields(Scores) if field.repr],
        "fidelity code": get_args(Code),
        "finish reason": get_args(FinishReason),
    }
    for kind, names in tables.items():
        yield from (f"{kind} {name}" for name in sorted(names))


def flags(command):
    for parameter in typer.main.get_command(cli.build_app(command)).commands[command].params:
        names = [*parameter.opts, *parameter.secondary_opts]
        yield from (name if name.startswith("-") else name.upper() for name in names)
