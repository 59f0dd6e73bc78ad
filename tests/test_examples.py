import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.real_servers import MODEL

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, backend):
    env = {**os.environ, "FORKPOINT_BACKEND": backend}
    done = subprocess.run([sys.executable, EXAMPLES / name], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_example_is_run_here():
    assert all(path.name in Path(__file__).read_text() for path in EXAMPLES.glob("*.py"))


def test_three_strategies():
    output = run("three_strategies.py", f"local:{MODEL}")
    assert len({line for line in output.splitlines() if line.startswith("  - ")}) == 4
    assert output.count("rewinds; exact]") == 2


@pytest.mark.parametrize("remote", [False, True])
def test_swap_backends(request, remote):
    output = run("swap_backends.py", request.getfixturevalue("llama_url") if remote else "")
    assert ("q8.gguf" if remote else f"{MODEL}: 0 requests") in output


def test_own_rule(llama_url):
    output = run("own_rule.py", llama_url)
    assert len(output.split()) > 3
    assert "e" not in output.lower()
