"""What the benchmarks share."""

import os
import platform
import statistics
from pathlib import Path

from forkpoint.cli.terminal import table

REPEATS = 9
QUESTION = [{"role": "user", "content": "Tell me a story."}]
PROMPTS = [
    "Tell me a story about a lighthouse keeper.",
    "Explain how vaccines work.",
    "Write a Python function that checks whether a number is prime.",
    "What caused the First World War?",
    "Give me a recipe for lentil soup.",
    "Write an email asking my landlord to fix the heating.",
    "A train covers 180 km in 2.5 hours. What is its speed? Show your steps.",
    "Compare living in a city with living in the country.",
]


def report(title, rows):
    print(f"\n{title}\n{table([[str(cell) for cell in row] for row in rows])}", flush=True)


def verdict(value, least=None, most=None):
    met = value >= least if most is None else value <= most
    return f"{'at least' if most is None else 'at most'} {least or most}: {'met' if met else 'MISSED'}"


def hardware():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )
    return f"{name}, {os.cpu_count()} cores, Python {platform.python_version()}"


async def medians(clock, *jobs):
    """The jobs take turns; the first round is a warm-up."""
    times = [[] for _ in jobs]
    for _ in range(REPEATS + 1):
        for job, spent in zip(jobs, times, strict=True):
            started = clock()
            await job()
            spent.append(clock() - started)
    return [statistics.median(spent[1:]) for spent in times]


def row(name, ours, peer, **bar):
    return [
        name,
        f"{ours * 1e6:,.0f} µs",
        f"{peer * 1e6:,.0f} µs",
        f"{ours / peer:.2f}",
        verdict(ours / peer, **bar) if bar else "",
    ]
