"""Draft and verify on a real llama.cpp: speed, requests and waste.

    python -m benchmarks.remote [--only near far tls requests] [--seeds 3] [--tokens 100]

The variants of a table take turns on each prompt and seed, so that noise falls on all alike.
"""

import argparse
import asyncio
import json
import time
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import asdict

import httpx

import forkpoint as fp
from benchmarks.common import PROMPTS, hardware, report, verdict
from benchmarks.relay import delayed
from tests.support.real_servers import llama_server

CHINESE = [
    ("请讲一个关于灯塔的故事。", "从前，海边有一座"),
    ("请解释疫苗是如何起作用的。", "疫苗是一种"),
    ("请介绍一下北京。", "北京是中国的"),
    ("怎样学好数学？", "学好数学需要"),
]
ENGLISH = [(prompt, "") for prompt in PROMPTS]
PLAIN = "the server's plain stream"


async def plain_stream(http, url, prompt, seed, tokens):
    """The server alone: its chat route, without logprobs."""
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": tokens,
        "seed": seed,
        "stream": True,
    }
    async with http.stream(
        "POST", f"{url}/chat/completions", json={**body, "stream_options": {"include_usage": True}}
    ) as reply:
        events = [line async for line in reply.aiter_lines() if line.startswith("data: {")]
    usage = json.loads(events[-1].removeprefix("data: "))["usage"]
    return {"requests": 1, "prompt_tokens": usage["prompt_tokens"], "kept_tokens": usage["completion_tokens"]}


async def compare(title, url, variants, prompts, arguments, seeds=None):
    """`variants` maps a name to a strategy and settings. Returns each one's totals."""
    totals = {name: Counter() for name in variants}
    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(httpx.AsyncClient(timeout=60))
        clients = {}
        for name, variant in variants.items():
            if variant:
                clients[name] = await stack.enter_async_context(fp.connect(url, **variant))
                await clients[name].generate("Warm up: 你好", prefill="你好，", max_tokens=8)

        for seed in range(seeds or arguments.seeds):
            for prompt, prefill in prompts:
                names = list(variants)
                for name in names[seed % len(names) :] + names[: seed % len(names)]:
                    started = time.perf_counter()
                    if name in clients:
                        call = clients[name].generate(
                            prompt, prefill=prefill, seed=seed, max_tokens=arguments.tokens
                        )
                        usage = asdict((await call).usage)
                    else:
                        usage = await plain_stream(http, url, prompt, seed, arguments.tokens)
                    totals[name].update(usage, seconds=time.perf_counter() - started, samples=1)
                    await asyncio.sleep(0.15)  # let the server notice the last hang-up

    columns = ["requests", "prompt_tokens", "cached_tokens", "discarded_tokens"]
    rows = [
        [name, f"{speed(it):.1f}", *(f"{per_100(it, key):.1f}" for key in columns)]
        for name, it in totals.items()
    ]
    report(f"{title} (counts are per 100 kept tokens)", [["", "tokens/s", *columns], *rows])
    return totals


def speed(totals):
    return totals["kept_tokens"] / totals["seconds"]


def per_100(totals, key="requests"):
    return 100 * totals[key] / totals["kept_tokens"]


def entropy(**settings):
    return {"strategy": "entropy", **settings}


async def near(url, arguments):
    fixed = {f"drafts of {length}": entropy(draft_length=length) for length in (1, 8, 24, arguments.tokens)}
    got = await compare("No delay", url, {"entropy": entropy(), **fixed, PLAIN: None}, ENGLISH, arguments)
    best = max(speed(got[name]) for name in fixed)
    yield row("entropy, no delay, against the best fixed length", speed(got["entropy"]) / best, least=0.9)
    yield row("entropy, requests per 100 kept tokens", per_100(got["entropy"]), most=15)


async def far(url, arguments):
    async with delayed(url, 0.1) as relay:
        variants = {"entropy": entropy(), "drafts of 1": entropy(draft_length=1), PLAIN: None}
        got = await compare("100 ms round trip", relay, variants, ENGLISH, arguments)
    ours, stepping, plain = map(speed, got.values())
    yield row("entropy, 100 ms, against one token a request", ours / stepping, least=2.5)
    yield row("entropy, 100 ms, against the plain stream", ours / plain, least=0.6)


async def tls(url, arguments):
    async with delayed(url, 0.1, handshake_trips=2) as relay:
        title = "100 ms round trip, and two more to connect, as over TLS"
        got = await compare(title, relay, {"entropy": entropy(), PLAIN: None}, ENGLISH, arguments, seeds=1)
    yield row("the same, where connecting costs two round trips", speed(got["entropy"]) / speed(got[PLAIN]))


async def requests(url, arguments):
    got = await compare("English", url, {"creative": {"strategy": "creative"}}, ENGLISH, arguments)
    yield row("creative, requests per 100 kept tokens", per_100(got["creative"]), most=70)
    got = await compare("Chinese", url, {"entropy": entropy()}, CHINESE, arguments)
    yield row("entropy in Chinese, requests per 100 kept tokens", per_100(got["entropy"]), most=35)
    plain = {name: {"strategy": name} for name in ("sample", "greedy")}
    got = await compare("Both scripts", url, plain, ENGLISH + CHINESE, arguments, seeds=1)
    most = max(it["requests"] / it["samples"] for it in got.values())
    yield row("sample and greedy, requests a sample", most, most=1)


def row(name, value, **bar):
    return [name, f"{value:.2f}", verdict(value, **bar) if bar else ""]


PARTS = {part.__name__: part for part in (near, far, tls, requests)}


async def main(url, arguments):
    report(hardware(), [line for name in arguments.only async for line in PARTS[name](url, arguments)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=100)
    options = parser.parse_args()
    with llama_server() as server_url:
        asyncio.run(main(server_url, options))
