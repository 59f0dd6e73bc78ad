"""Draft and verify on a real llama.cpp: speed, requests and waste.

    python -m benchmarks.remote [--only PART ...] [--seeds 3] [--tokens 100]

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
import openai

import forkpoint as fp
from benchmarks.common import PROMPTS, hardware, report, verdict
from benchmarks.relay import delayed
from benchmarks.serve import serving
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
                clients[name] = await stack.enter_async_context(fp.connect(**{"target": url, **variant}))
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
    tabulate(title, totals)
    return totals


def tabulate(title, totals):
    columns = ["requests", "prompt_tokens", "cached_tokens", "discarded_tokens"]
    rows = [
        [name, f"{speed(it):.1f}", *(f"{per_100(it, key):.1f}" for key in columns)]
        for name, it in totals.items()
    ]
    report(f"{title} (counts are per 100 kept tokens)", [["", "tokens/s", *columns], *rows])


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
        got = await compare(
            "100 ms round trip", relay, {"entropy": entropy(), PLAIN: None}, ENGLISH, arguments
        )
    yield row(
        "entropy, 100 ms, against the plain stream", speed(got["entropy"]) / speed(got[PLAIN]), least=0.65
    )


async def tls(url, arguments):
    """Spare connections are not opened through an `AsyncOpenAI`, which so shows what they gain."""
    async with (
        delayed(url, 0.1, handshake_trips=2) as relay,
        openai.AsyncOpenAI(base_url=relay, api_key="none") as sdk,
    ):
        title = "100 ms round trip, and two more to connect, as over TLS"
        variants = {"entropy": entropy(), "without spares": entropy(target=sdk), PLAIN: None}
        got = await compare(title, relay, variants, ENGLISH, arguments, seeds=1)
    yield row("spare connections there", speed(got["entropy"]) / speed(got["without spares"]), least=1.1)
    yield row(
        "the same, where connecting costs two round trips",
        speed(got["entropy"]) / speed(got[PLAIN]),
        least=0.6,
    )


async def gateway(url, arguments):
    with serving(url) as (beside, _):
        async with delayed(beside, 0.1) as relay:
            variants = {"at no distance": entropy(), "through a gateway": entropy(target=relay)}
            got = await compare("A gateway 100 ms away", url, variants, ENGLISH, arguments)
    near_speed, far_speed = map(speed, got.values())
    yield row("entropy through a gateway at 100 ms, against no distance", far_speed / near_speed, least=0.85)


async def load(url, arguments):
    """18 calls at once on 8 slots."""
    prompts = [
        f"{audience}: {prompt}"
        for audience in ("For a child", "Briefly", "In full")
        for prompt in PROMPTS[:6]
    ]
    totals = {"entropy": Counter(), "sample, with 20 logprobs": Counter(), PLAIN: Counter()}
    async with fp.connect(url, max_tokens=arguments.tokens) as llm, httpx.AsyncClient(timeout=600) as http:
        await llm.generate("Warm up.", max_tokens=8)

        async def call(name, prompt, seed):
            if name == PLAIN:
                return await plain_stream(http, url, prompt, seed, arguments.tokens)
            options = {"strategy": "entropy"} if name == "entropy" else {"top_logprobs": 20}
            return asdict((await llm.generate(prompt, seed=seed, **options)).usage)

        for round in range(arguments.seeds):
            for name, total in totals.items():
                started = time.perf_counter()
                calls = (call(name, prompt, 100 * round + index) for index, prompt in enumerate(prompts))
                for usage in await asyncio.gather(*calls):
                    total.update(usage)
                total.update(seconds=time.perf_counter() - started)
    tabulate("18 calls on 8 slots", totals)
    yield row(
        "entropy, 18 calls, against plain streams", speed(totals["entropy"]) / speed(totals[PLAIN]), least=0.6
    )


async def samplers(url, arguments):
    names = ["xtc", "typical", "dynamic_temperature", "dry", "top_n_sigma"]
    variants = {name: {"strategy": name} for name in names}
    got = await compare("The server's own samplers", url, variants, ENGLISH, arguments, seeds=1)
    for name in names:
        yield row(f"{name}, requests per 100 kept tokens", per_100(got[name]), most=4)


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


PARTS = {part.__name__: part for part in (near, far, tls, gateway, load, samplers, requests)}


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
