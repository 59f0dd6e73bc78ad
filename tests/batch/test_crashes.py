"""Real processes, killed. Ray is a real cluster on this machine."""

import asyncio
import json
import os
import random
import resource
import signal
import sys
from pathlib import Path

import pytest

from forkpoint.testing import ToyModel
from tests.support.http_server import HttpServer
from tests.support.simulated import UNPROBED, Simulated

pytestmark = pytest.mark.slow

ROWS = 120


@pytest.fixture
async def server():
    async with HttpServer(Simulated(ToyModel.random("abcdef"), token_seconds=0.01)) as server:
        Path("in.csv").write_text("prompt,id\n" + "".join(f"p{index},{index}\n" for index in range(ROWS)))
        yield server


@pytest.fixture
async def start(server):
    """Starts `forkpoint batch`, and ends whatever is left of it after the test."""
    processes = []

    async def start(output, *options, **spawning):
        dialect = json.dumps(UNPROBED["dialect"])
        command = [
            sys.executable,
            "-m",
            "forkpoint",
            "batch",
            "in.csv",
            "-o",
            output,
            "--seed",
            "3",
            "--model",
            "m",
        ]
        command += ["--dialect", dialect, "--max-tokens", "8", "--concurrency", "8", *options]
        env = {**os.environ, "FORKPOINT_BACKEND": server.url, **spawning.pop("env", {})}
        processes.append(
            await asyncio.create_subprocess_exec(
                *command, stderr=asyncio.subprocess.PIPE, env=env, **spawning
            )
        )
        return processes[-1]

    yield start
    for process in processes:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def finish(process, status=0):
    said = (await asyncio.wait_for(process.communicate(), 120))[1].decode()
    assert process.returncode == status, said
    return said


def count(path):
    return Path(path).read_bytes().count(b"\n") if Path(path).exists() else 0


async def until(path, lines):
    async with asyncio.timeout(90):
        while count(path) < lines:
            await asyncio.sleep(0.002)


@pytest.fixture
async def undisturbed(start):
    assert f"{ROWS}/{ROWS}" in await finish(await start("plain.jsonl", "--concurrency", "60"))
    assert count("plain.jsonl") == ROWS
    return Path("plain.jsonl").read_bytes()


async def test_killed_at_random_moments(start, undisturbed):
    rng = random.Random(0)
    for number in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        process = await start("out.jsonl")
        await until("out.jsonl", count("out.jsonl") + rng.randint(1, 6))
        await asyncio.sleep(rng.random() / 20)
        process.send_signal(number)
        said = await finish(process, 130 if number == signal.SIGINT else -number)
        assert "Traceback" not in said
    assert "from before" in await finish(await start("out.jsonl"))
    assert Path("out.jsonl").read_bytes() == undisturbed


async def test_a_full_disk_loses_nothing(start, undisturbed):
    """A limit on the size of files stands in for the disk."""
    process = await start(
        "out.jsonl", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
    )
    assert "rows are safe" in await finish(process, 1)
    kept = Path("out.jsonl").read_bytes().splitlines(keepends=True)
    assert len(kept) > 5
    assert set(kept) < set(undisturbed.splitlines(keepends=True))
    await finish(await start("out.jsonl"))
    assert Path("out.jsonl").read_bytes() == undisturbed


async def test_the_exit_status_says_that_a_row_failed(start):
    Path("in.csv").write_text("prompt,id\na,1\n,2\n")
    assert "line 3" in await finish(await start("out.jsonl"), 3)


def descendants(pid):
    """The command line of each process under this one."""
    found = {}
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, children.read_text().split()):
            found |= {child: Path(f"/proc/{child}/cmdline").read_bytes(), **descendants(child)}
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
async def test_a_ray_worker_is_killed_and_the_endpoints_limit_is_shared(start, server, undisturbed):
    Path("forkpoint.toml").write_text(f'[profiles.slow]\nbackend = "{server.url}"\nmax_concurrency = 4\n')
    server.most_streams = 0
    process = await start("out.jsonl", "--backend", "slow", "--ray", "--workers", "2")
    await until("out.jsonl", 20)
    cluster = descendants(process.pid)
    workers = [pid for pid, command in cluster.items() if command.startswith(b"ray::Worker")]
    assert len(workers) == 2
    assert not any(b"dashboard.py" in command for command in cluster.values())  # it would call out
    os.kill(workers[0], signal.SIGKILL)
    assert "A worker was lost" in await finish(process)
    assert Path("out.jsonl").read_bytes() == undisturbed
    assert server.most_streams <= 4
