import asyncio
import json
import re
import signal
import subprocess
import sys
from asyncio.subprocess import PIPE
from pathlib import Path

import pytest

import forkpoint as fp
from forkpoint.client import specs
from forkpoint.core.escapes import printable
from forkpoint.testing import ToyModel
from tests.support.helpers import constant, table
from tests.support.real_servers import free_port
from tests.support.simulated import Simulated, error

pytestmark = pytest.mark.slow

HI = ToyModel.script("Hi", " é")


async def start(*arguments):
    return await asyncio.create_subprocess_exec(
        sys.executable, "-m", "forkpoint", *arguments, stdin=PIPE, stdout=PIPE, stderr=PIPE
    )


async def forkpoint(*arguments, stdin=b""):
    process = await start(*arguments)
    out, err = await process.communicate(stdin)
    return process.returncode, out.decode(), err.decode()


async def test_generate_reads_stdin_and_reports_on_stderr(serve):
    server, _ = await serve(Simulated(HI))
    status, out, err = await forkpoint(
        "generate", "--backend", server.url, "--system", "S", stdin="Qé\r\n".encode("utf-8-sig")
    )
    assert (status, out) == (0, "Hi é\n")
    assert (
        err == "1 request, 10 prompt tokens (0 cached), 3 kept, 0 discarded, 0 rewinds; "
        "approximate (unknown_sampler)\n"
    )
    assert [message["content"] for message in server.bodies[0]["messages"]] == ["S", "Qé"]


@pytest.mark.parametrize(
    "strategy",
    ["diverse,greedy", '[{"name": "diverse"}, "greedy"]', '[{name = "diverse", top_k = 1}, "greedy"]'],
)
async def test_several_samples(serve, strategy):
    server, _ = await serve(Simulated(table({"": {"a": 0.6, "b": 0.4}})))
    arguments = ["Q", "--backend", server.url, "--strategy", strategy, "-n", "2", "--temperature", "0"]
    assert (await forkpoint("generate", *arguments))[1] == "--- 1 of 2 ---\na\n\n--- 2 of 2 ---\nb\n"


async def test_json(serve):
    server, _ = await serve(Simulated(HI))
    result = json.loads(
        (await forkpoint("generate", "Q", "--backend", server.url, "--prefill", "Hi", "--json"))[1]
    )
    assert (result["text"], result["usage"]["kept_tokens"], result["fidelity"]["exact"]) == (" é", 2, False)
    assert result["samples"][0]["tokens"][0]["bytes"] == [32, 195, 169]


@pytest.mark.parametrize("leave", ["ctrl-c", "closed pipe"])
async def test_it_streams_and_can_be_left_quietly(serve, leave):
    server, _ = await serve(Simulated(constant({"a": 1}), token_seconds=0.02))
    process = await start("generate", "Q", "--backend", server.url)
    assert await process.stdout.read(1) == b"a"
    if leave == "ctrl-c":
        process.send_signal(signal.SIGINT)
    else:
        process._transport.get_pipe_transport(1).close()
    assert b"Traceback" not in await process.stderr.read()
    assert await process.wait() == (130 if leave == "ctrl-c" else 1)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--strategy", "entropi"], 2, "Did you mean 'entropy'"),
        (["--strategy", "{name: entropy}"], 2, "neither JSON"),
        (["--temperature", "nan"], 2, "finite"),
        (["--set", "timeout"], 2, "NAME=VALUE"),
        (["--set", "timeot=3"], 2, "Did you mean 'timeout'"),
        (["--set", "api_key=sk-1"], 2, "FORKPOINT_API_KEY"),
        (["--extra-body", "key=sk-1"], 2, "extra_body is not allowed"),
        ([], 1, "Cannot reach"),
    ],
)
async def test_errors_are_one_line(arguments, status, message):
    got, out, err = await forkpoint(
        "generate", "Q", "--backend", f"http://127.0.0.1:{free_port()}", *arguments
    )
    assert (got, out) == (status, "")
    assert re.fullmatch(f"error: .*{message}.*\n", err)


async def test_settings_and_structured_options(serve):
    server, _ = await serve(Simulated(constant({"a": 0.9, "b": 0.1})))
    settings = ["--set", "max-tokens=2", "--set", "probe=False", "--set", 'headers={"x-team": "a"}']
    options = ["--extra-body", "{tag = 1}", "--top-logprobs", "2", "--temperature", "0", "--json"]
    result = json.loads((await forkpoint("generate", "Q", "--backend", server.url, *settings, *options))[1])
    (request,) = (it for it in server.requests if it.body)
    assert (result["text"], request.body["tag"], request.headers["x-team"]) == ("aa", 1, "a")
    assert [it["text"] for it in result["samples"][0]["tokens"][0]["top_logprobs"]] == ["a", "b"]


async def test_version():
    assert await forkpoint("--version") == (0, f"{fp.__version__}\n", "")


async def test_strategies():
    _, out, _ = await forkpoint("strategies")
    assert re.findall(r"^(\w+) \((?:rule|search)\): \w", out, re.MULTILINE) == specs.names()
    assert "logprobs (top 51), prefill" in out
    assert "eos_penalty=0.8" in out


async def test_doctor_on_a_server_without_prefill(serve):
    server, _ = await serve(Simulated(ToyModel.random(), prefill="ignore"))
    status, out, _ = await forkpoint("doctor", server.url)
    assert status == 0
    for line in (
        r"prefill +no",
        r"logprobs +top 20",
        r"entropy +not at all +no prefill",
        r"greedy +approximately",
        r"ban +approximately +whole_reply.* +\d+ +the whole reply again: 1 a try",
        r"loop_guard +approximately .* 2 +end the reply: 1",
    ):
        assert re.search(f"^{line}", out, re.MULTILINE)
    assert "set tokenizer" in out


async def test_doctor_ends_with_its_table_whatever_a_trial_meets(serve):
    simulated = Simulated(ToyModel.random())

    def handler(request):
        is_trial = "Tell a story" in str(request.body)
        return error(400, "Too cold") if is_trial and request.body["temperature"] == 0 else simulated(request)

    server, _ = await serve(handler)
    status, out, _ = await forkpoint("doctor", server.url)
    assert status == 0
    assert re.search(r"(?ms)^greedy +not at all .*?400: Too cold.*^vote +approximately", out)


async def test_doctor_says_what_to_do_about_a_cache_without_hits(serve):
    server, _ = await serve(Simulated(ToyModel.random(), prompt_tokens=100))
    Path("forkpoint.toml").write_text(
        f'[profiles.p]\nbackend = "{server.url}"\ndialect = {{ name = "vllm", route = "chat" }}'
    )
    _, out, _ = await forkpoint("doctor", "p")
    assert re.search(r"(?s)prefix cache +0 of .*--block-size\s+32", out)


async def test_doctor_on_llama_cpp(llama_url):
    _, out, _ = await forkpoint("doctor", llama_url)
    for line in (
        r"prefill +yes, as token ids",
        r"end tokens +<.im_end.>",
        r"diverse +exactly",
        r"prefix cache +1\d\d of 1\d\d tokens of a repeated prompt$",
        r"typical +exactly .*the server's own sampler",
        r"entropy +approximately +no_attention",
    ):
        assert re.search(f"^{line}", out, re.MULTILINE)


async def test_the_short_flags_add_to_the_strategy(serve):
    server, _ = await serve(Simulated(ToyModel(lambda text: {" a": 0.4, " b": 0.3, " c": 0.2, " d": 0.1})))
    Path("list.txt").write_text("- b\n- never\n")
    flags = [
        "--ban",
        "a",
        "--ban-file",
        "list.txt",
        "--no-loops",
        "--strategy",
        "greedy",
        "--max-tokens",
        "2",
    ]
    status, out, said = await forkpoint("generate", "x", "--backend", server.url, *flags)
    assert (status, out) == (0, " c c\n")
    assert said.count("Read 2 phrases and 0 patterns from list.txt.") == 1


async def test_batch_says_what_was_cut_and_how_to_do_it_again(serve):
    server, _ = await serve(Simulated(ToyModel.script("a", "b", "c")))
    Path("in.csv").write_text("task,subject\nDescribe,rain\n")
    command = [
        "batch",
        "in.csv",
        "-o",
        "out.jsonl",
        "--backend",
        server.url,
        "--template",
        "{task} {subject}.",
    ]
    status, _, said = await forkpoint(*command, "--max-tokens", "2")
    assert (status, server.bodies[-1]["messages"][0]["content"]) == (0, "Describe rain.")
    assert "1 by length. To do them again, raise --max-tokens, and add --redo-cut." in said
    status, _, said = await forkpoint(*command, "--max-tokens", "9", "--redo-cut")
    assert (status, "cut" in said, json.loads(Path("out.jsonl").read_text())["text"]) == (0, False, "abc")


def test_control_characters_do_not_reach_a_terminal():
    assert printable("a\x1b[2J\r\n\tb") == "a\\x1b[2J\\r\n\tb"


async def test_a_broken_plugin_hides_no_other_strategy(serve):
    Path("bad.py").write_text("import forkpoint as fp\nclass Bad(fp.Rule):\n    def review(*_): 1 / 0")
    (info := Path("bad-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: bad\nVersion: 1")
    (info / "entry_points.txt").write_text("[forkpoint.strategies]\nabsent = bad:Nope\nbad = bad:Bad")
    server, _ = await serve(Simulated(ToyModel.random()))
    assert re.search(r"(?s)absent \(broken\).*bad:Nope.*xtc \(rule", (await forkpoint("strategies"))[1])
    assert re.search(r"(?s)bad +not at all.*ZeroDivision.*xtc", (await forkpoint("doctor", server.url))[1])


def test_a_second_ctrl_c_ends_a_slow_clean_up_quietly():
    code = """
import asyncio, signal
from forkpoint.cli import running
async def work():
    try:
        signal.raise_signal(signal.SIGINT)
        await asyncio.sleep(60)
    finally:
        print("cancelled", flush=True)
        signal.raise_signal(signal.SIGINT)
running.run(work())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGINT, "cancelled\n", "")
