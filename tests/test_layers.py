"""Imports point one way: faces → client → backends, strategies → core."""

import ast
import graphlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = [path for folder in ("sdk", "backends", "strategies") for path in (ROOT / folder).rglob("*.py")]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def ours(paths):
    return {name.split(".")[1] for path in paths for name in imports(path) if name.startswith("forkpoint.")}


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [("sdk/core", {"core"}), ("backends", {"core", "backends"}), ("strategies", {"core", "strategies"})],
)
def test_lower_layers(folder, allowed):
    assert ours((ROOT / folder).rglob("*.py")) == allowed


def module_of(path):
    first, *rest = path.relative_to(ROOT).with_suffix("").parts
    parts = ["forkpoint", *rest] if first == "sdk" else ["forkpoint", first, *rest]
    return ".".join(parts).removesuffix(".__init__")


def import_graph():
    """For each module, those that it imports: at the top, for typing, or inside a function."""
    modules = {module_of(path): path for path in SOURCE}
    graph = {}
    for module, path in modules.items():
        targets = {name if name in modules else name.rpartition(".")[0] for name in imports(path)}
        graph[module] = targets & modules.keys()
    return graph


def test_there_is_no_circle():
    graph = import_graph()
    assert "forkpoint.openai_api.transport" in graph["forkpoint.client.client"]  # even a late import counts
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, with the circle


CORE = [
    *("errors", "escapes", "files", "once", "settings", "threads", "fidelity", "json_schema"),
    *("sampling", "formats", "request", "grammars", "results", "text", "contracts"),
    *("plan", "decoding", "turn", "search", "choice"),
]


def test_a_part_of_the_core_imports_only_those_before_it():
    def level(module):
        return CORE.index(module.split(".")[2])

    upward = [
        (module, target)
        for module, targets in import_graph().items()
        for target in targets
        if module.startswith("forkpoint.core.") and level(target) > level(module)
    ]
    assert upward == []


def test_the_client_knows_no_face():
    """But for the transports, which `llm.openai()` loads when it is called."""
    used = {name for path in (ROOT / "sdk/client").glob("*.py") for name in imports(path)}
    below = ("forkpoint.core.", "forkpoint.client.", "forkpoint.backends.", "forkpoint.strategies")
    above = {name for name in used if name.startswith("forkpoint.") and not name.startswith(below)}
    assert above == {"forkpoint.openai_api.transport"}


def test_nothing_is_imported_by_its_folders_name():
    assert not {name.split(".")[0] for path in SOURCE for name in imports(path)} & {
        "sdk",
        "backends",
        "strategies",
    }


def test_every_package_is_in_the_wheel():
    folders = {".".join(path.parent.relative_to(ROOT).parts) for path in SOURCE}
    expected = {"forkpoint" + name[3:] if name.startswith("sdk") else f"forkpoint.{name}" for name in folders}
    assert (
        set(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"])
        == expected
    )


@pytest.mark.parametrize(
    ("modules", "unloaded"),
    [
        ("forkpoint.cli", {"numpy", "asyncio"}),
        (
            "forkpoint.exports, forkpoint.cli.compare",
            {"torch", "transformers", "openai", "tiktoken", "opentelemetry"},
        ),
    ],
)
def test_importing_loads_nothing_heavy(modules, unloaded):
    code = f"import sys, {modules}; print(*{unloaded} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"
