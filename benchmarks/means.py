"""What each means of a ban costs on real llama.cpp, with its logprobs, its prefill or both hidden.

python -m benchmarks.means PHRASES_FILE
"""

import asyncio
import sys
import time

import forkpoint as fp
from benchmarks.common import hardware, report
from forkpoint.strategies import Ban
from tests.support.real_servers import llama_server

# Stories, since published lists are of the phrases that models overuse in fiction.
PROMPTS = [
    "Tell me a story about a lighthouse keeper.",
    "Write the opening of a fantasy novel.",
    "Describe a city at night.",
    "Write a scene in which two old friends meet again.",
    "Write a short story about a robot who paints.",
    "Describe an ancient forest.",
    "Write a love letter from a sailor.",
    "Begin a mystery set on a train.",
]
SEEDS = range(3)
OPTIONS = {"max_tokens": 100, "temperature": 0.8, "top_k": 20}
MEANS = {
    "rewind and exclude": {},
    "rewind and draw again": {"max_logprobs": 0},
    "the whole reply again": {"max_logprobs": 0, "prefill": False},
}


async def measure(url, name, dialect, ban, strategy):
    async with fp.connect(url, dialect=dialect, strategy=strategy) as llm:
        started = time.monotonic()
        results = [await llm.generate(prompt, seed=seed, **OPTIONS) for prompt in PROMPTS for seed in SEEDS]
        seconds = time.monotonic() - started
    usages = [result.usage for result in results]
    totals = [
        sum(usage.requests for usage in usages),
        sum(usage.prompt_tokens for usage in usages),
        sum(usage.billed_tokens - usage.prompt_tokens for usage in usages),
        seconds,
    ]
    with_phrase = sum(ban.objects_to(result.text) for result in results)
    cut = sum(result.samples[0].finish_reason == "rejected" for result in results)
    return [name, *(f"{total / len(results):.1f}" for total in totals), with_phrase, cut]


async def compare(url, ban):
    rows = [
        ["for each reply", "requests", "prompt tokens", "output tokens", "seconds", "with a phrase", "cut"]
    ]
    rows.append(await measure(url, "no ban", {}, ban, None))
    for name, dialect in MEANS.items():
        rows.append(await measure(url, name, dialect, ban, ban))
    return rows


if __name__ == "__main__":
    listed = Ban(file=sys.argv[1])
    with llama_server() as address:
        title = (
            f"{len(listed.changed()['phrases']):,} phrases, {len(PROMPTS) * len(SEEDS)} replies; {hardware()}"
        )
        report(title, asyncio.run(compare(address, listed)))
