"""What the client itself costs, on simulated servers.

    python -m benchmarks.client

The servers run in another process, so CPU time and memory here are the client's alone.
"""

import asyncio
import functools
import gc
import math
import multiprocessing
import resource
import statistics
import time
from contextlib import contextmanager

import openai

import forkpoint as fp
from benchmarks.common import hardware, report, verdict
from benchmarks.relay import delayed
from forkpoint.testing import ToyModel
from tests.support.http_server import HttpServer, Reply, event
from tests.support.simulated import FAITHFUL, UNPROBED, Simulated, chunk, entry

REPEATS = 9
QUESTION = [{"role": "user", "content": "Tell me a story."}]


def replay(request):
    """A stream with 20 logprobs a token, in which every draft is the likeliest token and is accepted."""

    async def body():
        for position in range(request.body["max_tokens"]):
            yield _replayed_token(position % 500)
        yield event(chunk(finish="length")) + event(b"[DONE]")

    return Reply(body())


@functools.cache
def _replayed_token(position):
    # As on a real model, a third of the steps leave `entropy` one token. The rest leave it several,
    # and are verified in full. All have a tail to fit.
    head, fall = ([0.9, 0.04], 1.5) if position % 3 == 0 else ([0.5, 0.3], 2.3)
    weights = [*head, *(head[1] * rank**-fall for rank in range(2, 20))]
    top = {f" word{(position * 7 + rank) % 3000}": math.log(weight) for rank, weight in enumerate(weights)}
    token = next(iter(top))
    return event(chunk(token, [entry(token, top[token], top)]))


def writer(**timing):
    return Simulated(ToyModel(_zipf), **timing)


def _zipf(text):
    return _ZIPF


_ZIPF = {f" w{rank}": rank**-2.0 for rank in range(1, 31)}


def _serve(make_handler, urls):
    async def forever():
        async with HttpServer(make_handler(), record=False) as server:
            urls.put(server.url)
            await asyncio.Event().wait()

    _allow_many_sockets()
    gc.freeze()  # or its collections would add to the delay that it is meant to have
    asyncio.run(forever())


def replayer():
    return replay


@contextmanager
def elsewhere(make_handler):
    context = multiprocessing.get_context("spawn")
    urls = context.Queue()
    process = context.Process(target=_serve, args=(make_handler, urls))
    process.start()
    try:
        yield urls.get(timeout=60)
    finally:
        process.terminate()
        process.join()


def _allow_many_sockets():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))


async def medians(clock, *jobs):
    """The jobs take turns; the first round is a warm-up."""
    times = [[] for _ in jobs]
    for _ in range(REPEATS + 1):
        for job, spent in zip(jobs, times, strict=True):
            started = clock()
            await job()
            spent.append(clock() - started)
    return [statistics.median(spent[1:]) for spent in times]


async def cpu(url):
    async with (
        fp.connect(url, draft_length=1, **UNPROBED) as stepping,
        fp.connect(url, draft_length=10_000, **UNPROBED) as llm,
        openai.AsyncOpenAI(base_url=url, api_key="none") as sdk,
    ):

        async def ours(tokens, requests=1):
            for _ in range(requests):
                stream = llm.stream(QUESTION, strategy="entropy", max_tokens=tokens)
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
        short, long, peer = await medians(clock, lambda: ours(500), lambda: ours(5000), lambda: theirs(500))
        request, call, peer_request = await medians(
            clock,
            lambda: stepping.generate(QUESTION, strategy="entropy", max_tokens=100),
            lambda: ours(1, 100),
            lambda: theirs(1, 100),
        )
    return [
        row("CPU per accepted token, against the openai SDK", short / 500, peer / 500, most=1.2),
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


def row(name, ours, peer, **bar):
    return [
        name,
        f"{ours * 1e6:,.0f} µs",
        f"{peer * 1e6:,.0f} µs",
        f"{ours / peer:.2f}",
        verdict(ours / peer, **bar) if bar else "",
    ]


def main():
    _allow_many_sockets()
    rows = []
    slow = functools.partial(writer, token_seconds=0.02)
    for make_handler, measure in ((replayer, cpu), (slow, diverse), (slow, crowd)):
        with elsewhere(make_handler) as url:
            rows += asyncio.run(measure(url))
    report(hardware(), [["", "ours", "beside", "ratio", ""], *rows])


if __name__ == "__main__":
    main()
