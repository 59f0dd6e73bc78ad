"""Whether the client's CPU for a token grows with the reply, on a replayed stream in another process.

python -m benchmarks.growth
"""

import asyncio
import time

import forkpoint as fp
from benchmarks.common import QUESTION, hardware, medians, report, row
from benchmarks.upstream import elsewhere, shuffled_replayer
from tests.support.simulated import UNPROBED

SHORT = 500
LONG = 5000
CASES = {
    "dry": {"strategy": ["dry", "greedy"]},
    "a pattern that stays open": {"strategy": {"name": "ban", "patterns": r"\b[a-z]+\d*\b.*, but"}},
    "64 stops of 1,000 characters": {"stop": [f" word{index}" + "x" * 990 for index in range(64)]},
}


async def measure(url):
    rows = []
    async with fp.connect(url, **UNPROBED) as llm:

        def job(tokens, options):
            async def run():
                async with llm.stream(QUESTION, max_tokens=tokens, **options) as stream:
                    async for _ in stream:
                        pass
                usage = stream.result.usage
                assert (usage.kept_tokens, usage.requests) == (tokens, 1)

            return run

        for name, options in CASES.items():
            long, short = await medians(time.process_time, job(LONG, options), job(SHORT, options))
            rows.append(row(name, long / LONG, short / SHORT, most=1.5))
    return rows


if __name__ == "__main__":
    with elsewhere(shuffled_replayer) as url:
        heading = ["CPU a token", f"of {LONG:,}", f"of {SHORT}", "ratio", ""]
        report(hardware(), [heading, *asyncio.run(measure(url))])
