"""`forkpoint serve` under load: its CPU for each token, how two workers share, and clients that hang up.

    python -m benchmarks.serve_load [cpu] [workers] [soak]

The upstream is simulated, and has a process of its own. Times and memory are read from /proc.
"""

import asyncio
import functools
import json
import os
import random
import re
import statistics
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import httpx

import forkpoint as fp
from benchmarks.common import QUESTION, hardware, report, verdict
from benchmarks.serve import serving
from benchmarks.upstream import allow_many_sockets, elsewhere, shuffled_replayer, writer

DIALECT = {"name": "generic", "max_n": 1}
FLAGS = [
    "--model",
    "toy",
    "--dialect",
    json.dumps(DIALECT),
    "--set",
    "probe=false",
    "--set",
    "max_concurrency=1024",
]
TOKENS = 200
ROUTES = {
    "/chat/completions": {"messages": QUESTION},
    "/responses": {"input": "Go.", "max_output_tokens": 4000},
    "/messages": {"messages": QUESTION},
    "/forkpoint/generate": {"messages": QUESTION, "n": 2},
}


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def post(url, route, body):
    """A bare socket, so that the load takes little of the cores."""
    address = urlsplit(url)
    reader, socket = await asyncio.open_connection(address.hostname, address.port)
    data = json.dumps(body).encode()
    head = f"POST /v1{route} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: {len(data)}"
    socket.write(f"{head}\r\n\r\n".encode() + data)
    return reader, socket


async def read_streams(url, streams, tokens=TOKENS):
    async def read():
        reader, socket = await post(
            url, "/chat/completions", {"messages": QUESTION, "max_tokens": tokens, "stream": True}
        )
        assert (await reader.read()).count(b" word") == tokens
        socket.close()

    await asyncio.gather(*(read() for _ in range(streams)))


async def cpu(upstream):
    """Microseconds for each token. The peer is the SDK, streaming the same calls in this process."""

    async def in_sdk(llm, streams):
        async def read():
            assert len([chunk async for chunk in llm.stream(QUESTION, max_tokens=TOKENS)]) == TOKENS

        started = time.process_time()
        await asyncio.gather(*(read() for _ in range(streams)))
        return 1e6 * (time.process_time() - started) / (streams * TOKENS)

    async def served(streams):
        started = cpu_seconds(pid)
        await read_streams(url, streams)
        return 1e6 * (cpu_seconds(pid) - started) / (streams * TOKENS)

    settings = {"model": "toy", "dialect": DIALECT, "probe": False, "max_concurrency": 1024}
    with serving(upstream, *FLAGS) as (url, pid):
        async with fp.connect(upstream, **settings) as llm:
            await asyncio.gather(in_sdk(llm, 8), served(8))
            pairs = [(await in_sdk(llm, 64), await served(64)) for _ in range(5)]
        crowded = await served(512)
    peer, ours = map(statistics.median, zip(*pairs, strict=True))
    return [
        [
            "µs for each token at 64 streams",
            f"{ours:.0f}",
            f"{peer:.0f} in the SDK",
            verdict(ours - peer, most=40),
        ],
        ["the same at 512 streams", f"{crowded:.0f}", f"{ours:.0f} at 64", verdict(crowded / ours, most=1.5)],
    ]


async def workers(upstream):
    """The busier worker's share of the CPU time. The system decides which worker accepts a connection."""

    async def busier_share(load):
        before = [cpu_seconds(it) for it in pids]
        await load
        spent = [cpu_seconds(it) - started for it, started in zip(pids, before, strict=True)]
        return max(spent) / sum(spent)

    async def client():
        for _ in range(5):
            await read_streams(url, 1)

    with serving(upstream, *FLAGS, "--workers", "2") as (url, pid):
        await asyncio.sleep(5)
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        pids = [it for it in children if "spawn_main" in Path(f"/proc/{it}/cmdline").read_text()]
        steady = await busier_share(asyncio.gather(*(client() for _ in range(64))))
        burst = statistics.fmean([await busier_share(read_streams(url, 64)) for _ in range(5)])
    return [
        ["the busier worker's share of 64 clients", f"{steady:.2f}", "", verdict(steady, most=0.6)],
        ["the same, of one burst of 64 connections", f"{burst:.2f}", "", ""],
    ]


async def soak(upstream):
    """Each client hangs up at a random moment, which may be before the first byte of its reply."""
    rng = random.Random(0)

    async def hang_up(times):
        for _ in range(times):
            route, body = rng.choice(list(ROUTES.items()))
            extra = {
                "stream": rng.random() < 0.7,
                "strategy": rng.choice(["sample", "entropy", "loop_guard"]),
            }
            _, socket = await post(url, route, {**body, **extra, "max_tokens": 4000})
            await asyncio.sleep(rng.random() * 0.2)
            socket.close()

    with serving(upstream, *FLAGS) as (url, pid):
        sizes = []
        for _ in range(3):
            await asyncio.gather(*(hang_up(50) for _ in range(20)))
            await asyncio.sleep(1)
            sizes.append(int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024)
        running = re.search(
            r"\nforkpoint_requests_running (\S+)", httpx.get(url.replace("/v1", "/metrics")).text
        )
    left = int(float(running[1]))
    still_writing = httpx.get(f"{upstream}/writing").json()
    shown = ", ".join(f"{size:.1f}" for size in sizes)
    return [
        [
            "requests running after 3,000 hang-ups",
            left,
            f"{still_writing} upstream",
            verdict(left + still_writing, most=0),
        ],
        ["MB after each 1,000", shown, "", verdict(sizes[-1] / sizes[0], most=1.1)],
    ]


def main(names):
    allow_many_sockets()
    slow_writer = functools.partial(writer, token_seconds=0.02)
    rows = []
    for measure, handler in ((cpu, shuffled_replayer), (workers, shuffled_replayer), (soak, slow_writer)):
        if measure.__name__ in names or not names:
            with elsewhere(handler) as upstream:
                rows += asyncio.run(measure(upstream))
    report(hardware(), [["", "ours", "beside", ""], *rows])


if __name__ == "__main__":
    main(sys.argv[1:])
