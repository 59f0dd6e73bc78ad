"""What the OpenAI-style face adds, on a simulated upstream.

    python -m benchmarks.serve

The upstream and `forkpoint serve` each have a process of their own. Memory is read from /proc.
"""

import asyncio
import functools
import re
import statistics
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import openai

import forkpoint as fp
from benchmarks.common import QUESTION, hardware, report, verdict
from benchmarks.upstream import elsewhere, writer


@contextmanager
def serving(upstream):
    command = [sys.executable, "-m", "forkpoint", "serve", "--port", "0", "--backend", upstream]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stderr.readline())[0]
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield url, process.pid
        finally:
            process.terminate()


async def texts(client, tokens, seed=None):
    options = {"max_tokens": tokens, "seed": seed, "stream": True}
    async for chunk in await client.chat.completions.create(model="toy", messages=QUESTION, **options):
        if chunk.choices and chunk.choices[0].delta.content:
            yield chunk.choices[0].delta.content


async def first_token(upstream, served, _):
    async with fp.connect(upstream) as llm, openai.AsyncOpenAI(base_url=upstream, api_key="none") as plain:
        clients = [plain, served, llm.openai()]
        times = [[] for _ in clients]
        for _ in range(101):
            for client, spent in zip(clients, times, strict=True):
                started = time.perf_counter()
                spent.append([time.perf_counter() - started async for _ in texts(client, 2)][0])  # noqa: RUF015
    direct, *others = (1000 * statistics.median(spent[1:]) for spent in times)
    return [
        [f"first token {how}", f"{ms:.1f} ms", f"{direct:.1f} ms directly", verdict(ms - direct, most=10)]
        for how, ms in zip(("through serve", "in process"), others, strict=True)
    ]


async def crowd(upstream, client, _, count=200, tokens=100):
    """Each stream must match what the same seed gives without the server."""

    async def read(seed):
        return "".join([text async for text in texts(client, tokens, seed)])

    streamed = await asyncio.gather(*map(read, range(count)), return_exceptions=True)
    async with fp.connect(upstream) as llm:
        expected = await asyncio.gather(
            *(llm.generate(QUESTION, max_tokens=tokens, seed=it) for it in range(count))
        )
    wrong = sum(text != result.text for text, result in zip(streamed, expected, strict=True))
    return [[f"{count} streams at once", f"{wrong} lost or changed", "", "MISSED" if wrong else "met"]]


async def memory(_, client, pid):

    async def resident_after(requests, workers=20):
        async def work():
            for _ in range(requests // workers):
                assert len([text async for text in texts(client, 4)]) == 4

        await asyncio.gather(*(work() for _ in range(workers)))
        return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024

    sizes = [await resident_after(requests) for requests in (2000, 5000, 5000)]
    shown = ", ".join(f"{size:.1f}" for size in sizes)
    return [["MB after 2,000, 7,000 and 12,000 requests", shown, "", verdict(sizes[-1] / sizes[0], most=1.1)]]


async def with_client(measure, upstream, url, pid):
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        return await measure(upstream, client, pid)


def main():
    rows = []
    for measure, pause in ((first_token, 0.02), (crowd, 0.02), (memory, 0)):
        with (
            elsewhere(functools.partial(writer, token_seconds=pause)) as upstream,
            serving(upstream) as server,
        ):
            rows += asyncio.run(with_client(measure, upstream, *server))
    report(hardware(), [["", "ours", "beside", ""], *rows])


if __name__ == "__main__":
    main()
