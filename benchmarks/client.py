"""What the client itself costs, on simulated servers.

    python -m benchmarks.client

The servers run in another process, so CPU time and memory here are the client's alone.
"""

import asyncio
import functools
import math
import resource
import time

import openai

import forkpoint as fp
from benchmarks.common import QUESTION, hardware, medians, report, row, verdict
from benchmarks.relay import delayed
from benchmarks.upstream import allow_many_sockets, elsewhere, replayer, writer
from tests.support.simulated import FAITHFUL, UNPROBED


async def cpu(url):
    async with (
        fp.connect(url, draft_length=1, **UNPROBED) as stepping,
        fp.connect(url, draft_length=10_000, **UNPROBED) as llm,
        openai.AsyncOpenAI(base_url=url, api_key="none") as sdk,
    ):

        async def ours(tokens, requests=1, strategy="entropy"):
            for _ in range(requests):
                stream = llm.stream(QUESTION, strategy=strategy, max_tokens=tokens)
                async for _ in stream:
                    pass
                usage = stream.result.usage
                assert (usage.requests, usage.kept_tokens) == (1, tokens), usage

        async def theirs(tokens, requests=1):
            for _ in range(requests):
                options = {"max_tokens": tokens, "logprobs": True, "top_logprobs": 20, "stream": True}
                async for _ in await sdk.chat.completions.create(model="m", messages=QUESTION, **options):
                    pass

        clock = time.process_time
        short, long, ban, loop_guard, peer = await medians(
            clock,
            lambda: ours(500),
            lambda: ours(5000),
            lambda: ours(500, strategy={"name": "ban", "phrases": ["delve", "a testament to"]}),
            lambda: ours(500, strategy="loop_guard"),
            lambda: theirs(500),
        )
        request, call, peer_request = await medians(
            clock,
            lambda: stepping.generate(QUESTION, strategy="entropy", max_tokens=100),
            lambda: ours(1, 100),
            lambda: theirs(1, 100),
        )
    return [
        row("CPU per accepted token of entropy, against the openai SDK", short / 500, peer / 500, most=0.65),
        row("The same for ban", ban / 500, peer / 500, most=0.5),
        row("The same for loop_guard", loop_guard / 500, peer / 500, most=0.5),
        row("CPU per request, against the openai SDK", request / 100, peer_request / 100, most=1),
        row("CPU for a whole call of one token, against the same", call / 100, peer_request / 100),
        row("CPU per token of 5,000, against 500", long / 5000, short / 500, most=1.5),
    ]


async def diverse(url, round_trip=0.1):
    dialect = {
        "name": "generic",
        **FAITHFUL,
        "samplers": {**FAITHFUL["samplers"], "repetition_penalty": "penalty"},
    }
    async with (
        delayed(url, round_trip) as far,
        fp.connect(far, model="m", dialect=dialect, probe=False) as llm,
    ):
        eight, one = await medians(
            time.perf_counter,
            lambda: llm.generate(QUESTION, strategy="diverse", n=8, max_tokens=32),
            lambda: llm.generate(QUESTION, max_tokens=32),
        )
    return [row("diverse, n=8, against one sample and a round trip", eight, one + round_trip, most=1.3)]


async def crowd(url, count=1000, tokens=100):
    async with fp.connect(url, max_concurrency=count, **UNPROBED) as llm:
        started = time.perf_counter()
        calls = (
            llm.generate(QUESTION, strategy="entropy", max_tokens=tokens, seed=seed) for seed in range(count)
        )
        results = await asyncio.gather(*calls, return_exceptions=True)
    lost = sum(not isinstance(it, fp.Result) or it.usage.kept_tokens != tokens for it in results)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    took = f"{lost} lost, in {time.perf_counter() - started:.0f} s"
    return [
        [
            "1,000 at once: peak MB of the process",
            f"{megabytes:.0f}",
            took,
            "",
            verdict(math.inf if lost else megabytes, most=500),
        ]
    ]


def main():
    allow_many_sockets()
    rows = []
    slow = functools.partial(writer, token_seconds=0.02)
    for make_handler, measure in ((replayer, cpu), (slow, diverse), (slow, crowd)):
        with elsewhere(make_handler) as url:
            rows += asyncio.run(measure(url))
    report(hardware(), [["", "ours", "beside", "ratio", ""], *rows])


if __name__ == "__main__":
    main()
