"""Imports point one way: faces → client → backends, strategies → core."""

import ast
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
        ("forkpoint.exports, forkpoint.cli.compare", {"torch", "transformers", "openai", "tiktoken"}),
    ],
)
def test_importing_loads_nothing_heavy(modules, unloaded):
    code = f"import sys, {modules}; print(*{unloaded} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"
