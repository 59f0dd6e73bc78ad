"""The docs say what the code does."""

import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

import forkpoint as fp
from forkpoint.backends.local.settings import LocalSettings
from forkpoint.backends.remote.dialects import DIALECTS
from forkpoint.backends.remote.settings import RemoteSettings
from forkpoint.backends.tinker.backend import TinkerSettings
from forkpoint.client import specs
from forkpoint.client.keywords import Keywords
from forkpoint.core.request.options import Options
from forkpoint.core.results.fidelity import EXPLANATIONS, Code
from forkpoint.openai_api import Limits
from forkpoint.openai_api.request import ChatRequest

_UNLISTED_FIELDS = {"modalities", "continue_final_message", "add_generation_prompt"}  # only ever no-ops
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_blocks_run(page, llama_url, monkeypatch):
    monkeypatch.setenv("FORKPOINT_BACKEND", llama_url)
    code = "\n".join(blocks(page, "python")).replace("http://localhost:8080/v1", llama_url)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_profiles_load(monkeypatch):
    monkeypatch.setenv("LLM_API_KEY", "key")
    backends = []
    for block in (block for page in PAGES for block in blocks(page, "toml")):
        Path("forkpoint.toml").write_text(block)
        backends += [fp.connect(name).backend for name in re.findall(r"\[profiles\.(\w+)\]", block)]
    assert len(backends) == 3


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("fidelity.md", get_args(Code)),
        ("usage.md", Keywords.__annotations__),
        ("endpoints.md", [*DIALECTS, *RemoteSettings.fields()]),
        ("agents.md", [*Limits.fields(), *set(ChatRequest.__struct_fields__) - _UNLISTED_FIELDS]),
        ("tinker.md", TinkerSettings.fields()),
        ("local.md", LocalSettings.fields()),
        ("records.md", fp.Experience.__annotations__),
    ],
)
def test_every_name_is_documented(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize("name", specs.names())
def test_every_strategy_is_documented(name):
    page = "rules.md" if issubclass(specs.lookup(name), fp.Rule) else "searches.md"
    assert all(f"`{name}`" in (ROOT / "docs" / it).read_text() for it in (page, "strategies.md"))


def test_lists_that_must_agree():
    assert set(EXPLANATIONS) == set(get_args(Code))
    assert set(Keywords.__annotations__) == {"strategy", *Options.fields()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https://)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
