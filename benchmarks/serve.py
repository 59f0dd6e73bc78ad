"""What `forkpoint serve` adds to one request, on a simulated upstream.

    python -m benchmarks.serve

It measures the delay of a first token and the memory. benchmarks.serve_load measures the server under load.

The upstream and `forkpoint serve` each have a process of their own. Memory is read from /proc.
"""

import asyncio
import functools
import json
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
def serving(upstream, *flags):
    command = [sys.executable, "-m", "forkpoint", "serve", "--port", "0", "--backend", upstream, *flags]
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


async def response_texts(client, tokens):
    """Each response is stored, as by default."""
    options = {"max_output_tokens": tokens, "stream": True}
    async for event in await client.responses.create(model="toy", input=QUESTION, **options):
        if event.type == "response.output_text.delta":
            yield event.delta


async def completion_texts(client, tokens):
    async for chunk in await client.completions.create(
        model="toy", prompt="Once", max_tokens=tokens, stream=True
    ):
        if chunk.choices and chunk.choices[0].text:
            yield chunk.choices[0].text


async def first_token(upstream, served, _, routes, dialect=None):
    """The first of `routes` is also the upstream's own."""
    async with (
        fp.connect(upstream, dialect=dialect) as llm,
        openai.AsyncOpenAI(base_url=upstream, api_key="none") as plain,
    ):
        ways = {"directly": (plain, next(iter(routes.values())))}
        for route, read in routes.items():
            ways |= {f"{route} through serve": (served, read), f"{route} in process": (llm.openai(), read)}
        times = {name: [] for name in ways}
        for _ in range(101):
            for name, (client, read) in ways.items():
                started = time.perf_counter()
                times[name].append([time.perf_counter() - started async for _ in read(client, 2)][0])  # noqa: RUF015
    medians = {name: 1000 * statistics.median(spent[1:]) for name, spent in times.items()}
    direct = medians.pop("directly")
    return [
        [f"first token, {name}", f"{ms:.1f} ms", f"{direct:.1f} ms directly", verdict(ms - direct, most=10)]
        for name, ms in medians.items()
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
                assert len([text async for text in response_texts(client, 4)]) == 4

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
    chat = functools.partial(first_token, routes={"chat": texts, "responses": response_texts})
    raw = {"route": "completions"}
    completions = functools.partial(first_token, routes={"completions": completion_texts}, dialect=raw)
    runs = [
        (chat, 0.02, []),
        (completions, 0.02, ["--dialect", json.dumps(raw)]),
        (crowd, 0.02, []),
        (memory, 0, []),
    ]
    for measure, pause, flags in runs:
        with (
            elsewhere(functools.partial(writer, token_seconds=pause)) as upstream,
            serving(upstream, *flags) as server,
        ):
            rows += asyncio.run(with_client(measure, upstream, *server))
    report(hardware(), [["", "ours", "beside", ""], *rows])


if __name__ == "__main__":
    main()
