"""What a long list of phrases costs, on a replayed stream in another process.

python -m benchmarks.ban
"""

import asyncio
import random
import time

import forkpoint as fp
from benchmarks.common import QUESTION, hardware, medians, report, row
from benchmarks.upstream import elsewhere, replayer
from forkpoint.strategies import Ban
from tests.support.simulated import UNPROBED

TOKENS = 2000


def phrases(count):
    """Made of the stream's own words, so that the long list often matches in part, and never fully."""
    rng = random.Random(0)
    return [
        " ".join(f"word{rng.randrange(3000)}" for _ in range(rng.randint(1, 5))) + " never"
        for _ in range(count)
    ]


async def measure(url):
    async with fp.connect(url, **UNPROBED) as llm:

        def job(strategy):
            return lambda: llm.generate(QUESTION, strategy=strategy, max_tokens=TOKENS)

        strategies = [Ban(phrases=phrases(8000)), Ban(phrases=phrases(10))]
        many, few = await medians(time.process_time, *map(job, strategies))
    return [row("CPU per token with 8,000 phrases, against 10", many / TOKENS, few / TOKENS, most=1.5)]


if __name__ == "__main__":
    with elsewhere(replayer) as url:
        report(hardware(), [["", "ours", "beside", "ratio", ""], *asyncio.run(measure(url))])
