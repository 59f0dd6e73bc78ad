"""The wheel, in a clean environment outside the checkout. Its dependencies come through pip."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.real_servers import llama_server

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_clean_install(tmp_path_factory, llama_program):
    """One test, so that only one of the test processes waits for the install."""
    folder = tmp_path_factory.mktemp("install")
    install_into(folder)
    programs = folder / "env/bin"
    a_missing_extra_is_named(programs)
    with llama_server() as url:
        it_steers_an_endpoint_without_torch(programs, url)
        a_rule_from_another_package_is_compared_and_traced(programs, url)
    users_scripts_pass_strict_mypy(programs)


def pip_for(programs):
    return [sys.executable, "-m", "pip", "--python", programs / "python"]


def install_into(folder):
    """The base install, with the example plugin beside it."""
    junk = shutil.ignore_patterns(".*", "build", "gpu-kit", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, folder / "source", ignore=junk)
    run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    pip = pip_for(folder / "env/bin")
    run(*pip, "wheel", "--no-deps", "--wheel-dir", folder, source)
    (wheel,) = folder.glob("*.whl")
    run(*pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", wheel, source / "examples/plugin")
    shutil.rmtree(source)


def it_steers_an_endpoint_without_torch(programs, llama_url):
    assert not re.search("torch|transformers", run(*pip_for(programs), "freeze"))
    strategy = '["diverse", "entropy", {name = "ban", phrases = "the"}]'
    options = ["--backend", llama_url, "--strategy", strategy, "-n", "3", "--max-tokens", "12", "--json"]
    result = json.loads(run(programs / "forkpoint", "generate", "Describe rain.", *options))
    assert len({sample["tokens"][0]["id"] for sample in result["samples"]}) == 3


def a_missing_extra_is_named(programs):
    done = subprocess.run([programs / "forkpoint", "generate", "Hi"], capture_output=True, text=True)
    assert (done.returncode, 'pip install "forkpoint[local]"' in done.stderr) == (2, True)


def a_rule_from_another_package_is_compared_and_traced(programs, llama_url):
    Path("data.jsonl").write_text('{"question": "What is 2 + 2?", "answer": "4"}')
    options = ["--backend", llama_url, "--max-tokens", "8", "--strategy", "no_stutter"]
    scores = run(programs / "forkpoint", "compare", "data.jsonl", *options, "--strategy", "greedy", "--json")
    assert [(it["strategy"], it["rows"]) for it in json.loads(scores)] == [("no_stutter", 1), ("greedy", 1)]
    run(programs / "forkpoint", "generate", "Describe rain.", *options, "--trace", "trace.html")
    assert "<h1>no_stutter on " in Path("trace.html").read_text()


def users_scripts_pass_strict_mypy(programs):
    """Those of the examples and the docs that need only the base install."""
    pages = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    examples = [*ROOT.glob("examples/*.py"), *ROOT.glob("examples/plugin/*.py")]
    scripts = re.findall(r"```python\n(.*?)```", pages, re.DOTALL) + [it.read_text() for it in examples]
    for index, code in enumerate(
        it for it in scripts if not re.search("transformers|trl|pydantic_ai|# A fragment", it)
    ):
        Path(f"script_{index}.py").write_text(code)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", programs / "python", "."]
    assert "no issues found" in run(*mypy)

    # The types must also be real ones, which `Any` would pass for.
    Path("wrong.py").write_text("import forkpoint as fp\nfp.connect_blocking().generate(max_token=1).txt")
    assert subprocess.run(mypy, capture_output=True, text=True).stdout.count("wrong.py:2: error") == 2
