"""What the benchmarks share."""

import os
import platform
from pathlib import Path

from forkpoint.cli.terminal import table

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
