import ast
import asyncio
import re
import subprocess
from pathlib import Path

import pytest

from forkpoint.testing import ToyModel
from tests.support.agents import call_chunks, served
from tests.support.helpers import toy
from tests.support.http_server import streamed
from tests.support.programs import run_program
from tests.support.real_servers import MODEL
from tests.support.simulated import Simulated, chunk

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, backend):
    return run_program(EXAMPLES / name, FORKPOINT_BACKEND=backend)


def run_script(name):
    return subprocess.check_output(EXAMPLES / name, text=True)


def test_every_example_is_run_here():
    """But for the plugin, which test_install.py installs."""
    calls = [node for node in ast.walk(ast.parse(Path(__file__).read_text())) if isinstance(node, ast.Call)]
    started = {call.args[0].value for call in calls if getattr(call.func, "id", "") in ("run", "run_script")}
    programs = [path for path in (*EXAMPLES.glob("*.py"), *EXAMPLES.glob("agents/*")) if path.is_file()]
    assert started == {path.relative_to(EXAMPLES).as_posix() for path in programs}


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


@pytest.mark.parametrize("where", ["local", "llama_url"])
def test_swap_backends(request, where):
    output = run("swap_backends.py", "" if where == "local" else request.getfixturevalue(where))
    assert (f"{MODEL}: 0 requests" if where == "local" else "q8.gguf") in output


def test_dpo_trains_on_the_rows_as_they_are():
    assert re.search(
        r"[1-9]\d* pairs\. Replies with a banned word: \d before, and \d after", run("dpo.py", "")
    )


def test_own_rule(llama_url):
    output = run("own_rule.py", llama_url)
    assert len(output.split()) > 3
    assert "e" not in output.lower()


def test_openai_client(llama_url):
    assert "'requests': " in run("agents/openai_client.py", llama_url)


async def test_the_agents_sdk_sends_its_tools_result_and_prints_the_answer(serve):
    def model(request):
        last = request.body["messages"][-1]
        if last["role"] == "tool":
            return streamed(chunk(f"The tool says: {last['content']}"), chunk(finish="stop"))
        return streamed(*call_chunks("get_weather"), chunk(finish="tool_calls"))

    server, _ = await serve(model)
    write_profile_for(server)
    output = await asyncio.to_thread(lambda: run("agents/agents_sdk.py", ""))
    assert output == "The tool says: It is snowing in Paris.\n"


async def test_langchain_prints_the_reply(serve):
    server, _ = await serve(Simulated(ToyModel.script("Rain", " is", " wet.")))
    write_profile_for(server)
    assert await asyncio.to_thread(lambda: run("agents/langchain_chat.py", "")) == "Rain is wet."


def write_profile_for(server):
    profile = f'backend = "{server.url}"\nmodel = "m"\ndialect = "generic"\nprobe = false'
    Path("forkpoint.toml").write_text(f'default = "p"\n[profiles.p]\n{profile}')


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
        assert '"content":"Wet."' in await asyncio.to_thread(lambda: run_script("agents/curl.sh"))


def test_grpo():
    assert float(re.search(r"'grad_norm': '?([\d.]+)", run("grpo.py", ""))[1]) > 0
