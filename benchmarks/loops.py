"""`loop_guard`: its false alarms on real texts, its cost a token, and greedy replies on real llama.cpp.

python -m benchmarks.loops [FORTUNE_FILE]

The file, such as songs-poems of Debian's `fortunes` package, has texts between lines of %.
"""

import asyncio
import importlib.metadata
import re
import sys
import sysconfig
import time
from pathlib import Path

import forkpoint as fp
from benchmarks.common import PROMPTS, QUESTION, hardware, medians, report, row
from benchmarks.upstream import elsewhere, replayer
from forkpoint.strategies.repeats import Repeats
from tests.support.helpers import LOOPING_PROMPTS, most_in_a_row
from tests.support.real_servers import llama_server
from tests.support.simulated import UNPROBED

LONGEST = 30_000  # characters of a text, which is about the most that a reply has


def real_texts(fortune_file):
    readmes = {package.name: package.metadata.get_payload() for package in importlib.metadata.distributions()}
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = {
        "READMEs of the installed packages": {name: text for name, text in readmes.items() if text},
        "Python's modules, without a fence": {path.name: path.read_text(errors="ignore") for path in modules},
    }
    if fortune_file:
        poems = Path(fortune_file).read_text(errors="ignore").split("\n%\n")
        texts["songs and poems"] = {" ".join(poem.split())[:50]: poem for poem in poems}
    return texts


def alarm(text):
    """The text that it takes for a repeat, if any. It reads a word at a time, as it would a stream."""
    repeats = Repeats(copies=4)
    written = bytearray()
    for piece in re.findall(r"\s?\w+|.", text[:LONGEST], re.DOTALL):
        written += piece.encode()
        loop = repeats.find(written)
        if loop:
            return written[loop.start : loop.end].decode(errors="ignore")
    return None


def false_alarms(fortune_file):
    rows = [["", "texts", "characters", "alarms"]]
    for kind, texts in real_texts(fortune_file).items():
        alarms = {name: repeat for name, text in texts.items() if (repeat := alarm(text))}
        rows.append(
            [kind, len(texts), f"{sum(len(text[:LONGEST]) for text in texts.values()):,}", len(alarms)]
        )
        rows += [[f"  {name}", f"{repeat!r:.70}"] for name, repeat in alarms.items()]
    return rows


async def cost(url):
    async with fp.connect(url, **UNPROBED) as llm:

        def job(strategy, tokens):
            return lambda: llm.generate(QUESTION, strategy=strategy, max_tokens=tokens)

        jobs = [job("loop_guard", 2000), job("loop_guard", 200), job("sample", 2000)]
        long, short, plain = await medians(time.process_time, *jobs)
    return [
        row("CPU for each of 2,000 tokens, beside each of 200", long / 2000, short / 200, most=1.5),
        row("CPU for each token, beside `sample`", long / 2000, plain / 2000),
    ]


async def greedy_loops(url):
    contenders = {
        "greedy": ({}, "greedy"),
        "with loop_guard": ({}, ["greedy", "loop_guard"]),
        "the same, without logprobs": ({"max_logprobs": 0}, ["greedy", "loop_guard"]),
        "the same, without prefill either": ({"max_logprobs": 0, "prefill": False}, ["greedy", "loop_guard"]),
    }
    rows = [
        [
            "",
            "replies",
            "with a sentence 4 times running",
            "ended for repetition",
            "requests",
            "output tokens",
        ]
    ]
    for name, (dialect, strategy) in contenders.items():
        async with fp.connect(url, dialect=dialect, strategy=strategy, max_tokens=256) as llm:
            results = [await llm.generate(prompt, seed=0) for prompt in [*LOOPING_PROMPTS, *PROMPTS]]
        rows.append(
            [
                name,
                len(results),
                sum(most_in_a_row(result.text) >= 4 for result in results),
                sum(result.samples[0].finish_reason == "repetition" for result in results),
                sum(result.usage.requests for result in results),
                sum(result.usage.billed_tokens - result.usage.prompt_tokens for result in results),
            ]
        )
    return rows


if __name__ == "__main__":
    report("False alarms", false_alarms(sys.argv[1] if len(sys.argv) > 1 else None))
    with elsewhere(replayer) as address:
        report(hardware(), [["", "ours", "beside", "ratio", ""], *asyncio.run(cost(address))])
    with llama_server() as address:
        report("On llama.cpp", asyncio.run(greedy_loops(address)))
