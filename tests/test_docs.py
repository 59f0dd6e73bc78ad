"""The docs say what the code does."""

import doctest
import importlib
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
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
from forkpoint.core.fidelity import EXPLANATIONS, Code
from forkpoint.core.request.options import Options
from forkpoint.openai_api import Limits
from forkpoint.openai_api.request import ChatRequest
from tests.support.programs import run_program

_UNLISTED_FIELDS = {"modalities", "continue_final_message", "add_generation_prompt"}  # only ever no-ops
ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *MANUAL]
WITHOUT_SERVER = [ROOT / "docs" / name for name in ("calls.md", "concepts.md", "extending.md", "local.md")]
SOURCES = sorted(
    path for folder in ("sdk", "backends", "strategies") for path in (ROOT / folder).rglob("*.py")
)
WITH_EXAMPLES = [path for path in SOURCES if ">>> " in path.read_text()]
INPUTS = {
    "slop.txt": "once upon a time\ntapestry\n",
    "prompts.txt": "Name a river.\nName a tree.\n",
    "prompts.csv": "prompt\nName a river.\n",
    "problems.jsonl": '{"question": "What is 2 + 2?", "answer": "4"}\n',
}


def blocks(page, *languages):
    """Each code block's language and text, in order and without the fragments."""
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    assert {language for language, _ in found} <= {"python", "sh", "toml", "text"}
    return [it for it in found if it[0] in languages and not it[1].startswith("# A fragment: ")]


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"{command[-1]}\n{done.stderr}"


def run_line(line):
    words = shlex.split(line, comments=True)
    if words[0] == "make":  # this test runs under one target, and test_examples.py runs the other's program
        run("make", "--dry-run", "-C", ROOT, *words[1:])
    elif words[0] == "pip":  # test_install.py installs for real
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert words[2] in [".", *(f".[{extra}]" for extra in project["optional-dependencies"])]
    elif words[1] == "serve":
        with subprocess.Popen([*words, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
            greeting = server.stderr.readline()
            server.terminate()
        assert "Serving http://127.0.0.1" in greeting
    else:
        run("sh", "-c", line)


def run_block(language, code):
    if language == "python":
        Path("block.py").write_text(code)
        run_program("block.py")
    else:
        for line in code.replace("\\\n", "").splitlines():
            run_line(line)


@pytest.fixture
def _user_files(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name, text in INPUTS.items():
        Path(name).write_text(text)


@pytest.mark.usefixtures("_user_files")
@pytest.mark.parametrize(
    "page",
    [page for page in MANUAL if blocks(page, "python", "sh") and page not in WITHOUT_SERVER],
    ids=lambda page: page.name,
)
def test_code_blocks_run(page, llama_url, ollama_url, monkeypatch):
    monkeypatch.setenv("FORKPOINT_BACKEND", llama_url)
    for language, code in blocks(page, "python", "sh"):
        code = code.replace("http://localhost:8080/v1", llama_url).replace("llama3.2:1b", "closing")
        code = code.replace("http://localhost:8080", llama_url.removesuffix("/v1"))
        run_block(language, code.replace("http://localhost:11434", ollama_url.removesuffix("/v1")))


@pytest.mark.slow
@pytest.mark.parametrize("page", WITHOUT_SERVER, ids=lambda page: page.name)
def test_code_blocks_that_need_no_server_run(page):
    for language, code in blocks(page, "python", "sh"):
        run_block(language, code)


@pytest.mark.usefixtures("_user_files")
@pytest.mark.parametrize("server", ["llama_url", "ollama_url"])
def test_the_readme_runs_on(server, request, monkeypatch):
    """Its agent is run on both in test_examples.py."""
    monkeypatch.setenv("FORKPOINT_BACKEND", request.getfixturevalue(server))
    monkeypatch.setenv("FORKPOINT_MODEL", "continuing")
    for language, code in blocks(README, "python", "sh"):
        code = re.sub(r"http://localhost:\d+(/v1)?", request.getfixturevalue(server), code)
        code = code.replace("llama3.2:1b", "continuing")
        if server == "ollama_url":  # it names no token ids, which records are made of
            if "read_experiences" in code:
                continue
            if "--experiences" in code:
                refused = subprocess.run(["sh", "-c", code], capture_output=True, text=True)
                assert refused.returncode != 0
                assert "no token ids" in refused.stderr
            code = code.replace(" --experiences", "")
        run_block(language, code)

    (first, _) = map(json.loads, Path("groups.jsonl").read_text().splitlines()[-2:])
    assert len({sample["text"] for sample in first["samples"]}) == 8
    assert "harbour" in Path("harbour.html").read_text()


def test_an_example_on_a_toy_model_prints_what_it_shows(capsys):
    pairs = [pair for page in PAGES for pair in itertools.pairwise(blocks(page, "python", "text"))]
    shown = [(code, text) for (_, code), (kind, text) in pairs if "ToyBackend" in code and kind == "text"]
    assert shown
    for code, text in shown:
        exec(code, {})
        assert capsys.readouterr().out == text


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda path: path.name)
def test_docstring_examples_run(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    module = importlib.import_module(".".join(["forkpoint", *(part for part in parts if part != "sdk")]))
    outcome = doctest.testmod(module)
    assert outcome.attempted > 0
    assert outcome.failed == 0


def test_toml_blocks_are_profiles_that_load_or_part_of_the_plugin(monkeypatch):
    monkeypatch.setenv("LLM_API_KEY", "key")
    plugin = (ROOT / "examples/plugin/pyproject.toml").read_text()
    for _, block in (block for page in PAGES for block in blocks(page, "toml")):
        Path("forkpoint.toml").write_text(block)
        assert [fp.connect(name) for name in re.findall(r"\[profiles\.(\w+)\]", block)] or block in plugin


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("fidelity.md", get_args(Code)),
        ("usage.md", Keywords.__annotations__),
        ("endpoints.md", [*DIALECTS, *RemoteSettings.fields()]),
        ("api.md", set(ChatRequest.__struct_fields__) - _UNLISTED_FIELDS),
        ("serving.md", Limits.fields()),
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

    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings]
