import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from forkpoint.testing import ToyModel
from tests.support.agents import served
from tests.support.helpers import toy
from tests.support.real_servers import MODEL

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, backend):
    env = {**os.environ, "FORKPOINT_BACKEND": backend}
    done = subprocess.run([sys.executable, EXAMPLES / name], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_example_is_run_here():
    """But for the plugin, which test_install.py installs."""
    programs = [*EXAMPLES.glob("*.py"), *EXAMPLES.glob("agents/*")]
    assert all(path.name in Path(__file__).read_text() for path in programs if path.is_file())


def test_the_tour_is_the_readmes_program():
    lines = run("tour.py", f"local:{MODEL}").splitlines()
    assert [bool(re.search(r"season\b|characterized by", line)) for line in lines[:2]] == [True, False]
    assert re.fullmatch(r"(posi|nega)tive [01]\.\d\d\n\d{4}", "\n".join(lines[-2:]))
    program = (EXAMPLES / "tour.py").read_text().partition('"""\n\n')[2]
    assert program in (EXAMPLES.parent / "README.md").read_text()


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


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("openai_client.py", "'requests': "),
        ("agents_sdk.py", r"\w"),
        ("langchain_chat.py", r"\w"),
    ],
)
def test_agents(llama_url, name, pattern):
    assert re.search(pattern, run(f"agents/{name}", llama_url))


@pytest.mark.parametrize("where", ["llama_url", "ollama_url", "local"])
def test_an_agent_with_a_tool_swaps_backends_in_config(request, where):
    backend = f"local:{MODEL}" if where == "local" else request.getfixturevalue(where)
    model = 'model = "continuing"' if where == "ollama_url" else ""
    Path("forkpoint.toml").write_text(
        f'default = "p"\n[profiles.p]\nbackend = "{backend}"\nstrategy = "entropy"\n{model}'
    )
    output = run("agents/pydantic_ai_agent.py", "")
    assert re.search(r"(?s)\[get_weather\('(Oslo|Paris)'\)\].*mood='(happy|sad)'", output)


async def test_curl(monkeypatch):
    async with served(toy(ToyModel.script("Wet."))) as url:
        monkeypatch.setenv("FORKPOINT_URL", url)
        assert b'"content":"Wet."' in await asyncio.to_thread(
            subprocess.check_output, EXAMPLES / "agents/curl.sh"
        )


def test_grpo():
    assert float(re.search(r"'grad_norm': '?([\d.]+)", run("grpo.py", ""))[1]) > 0
