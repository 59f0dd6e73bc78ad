"""Whether the strategies help a small model. Each part keeps its samples in FOLDER, and can resume.

    python -m benchmarks.quality problems FOLDER GSM8K_FILE [ROWS]
    python -m benchmarks.quality stories FOLDER

The file has JSON lines with a `question` and an `answer`, as GSM8K's test set does.
"""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.common import hardware

SOLVER = [
    "--backend",
    "local:HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "--set",
    "dtype=bfloat16",
    "--set",
    "max_batch=256",
]
WRITER = ["--backend", "local:HuggingFaceTB/SmolLM2-360M-Instruct"]

_SUBJECTS = [
    *("a lighthouse", "the last train", "a lost key", "winter"),
    *("a stranger", "the sea", "a robot", "an old map"),
]

# Left to itself the model is so wordy that a comparison would mostly measure who is cut off.
_WORKED = [
    {
        "role": "user",
        "content": "A bus has 4 rows of 6 seats, and 2 are broken. How many good seats does it have?",
    },
    {
        "role": "assistant",
        "content": "All the seats are 4 * 6 = 24. Without the broken ones, 24 - 2 = 22. The answer is 22.",
    },
]

WARM = {"name": "sample", "temperature": 0.7}
REASONING = [
    "greedy",
    WARM,
    [{"name": "vote", "width": 8}, WARM],
    [{"name": "vote", "width": 8, "confidence": 0.85}, WARM],
    "entropy",
    [{"name": "best_of", "width": 4}, WARM],
    {"name": "cot", "width": 4},
]
WRITING = [
    "greedy",
    WARM,
    "sample",
    "diverse",
    "entropy",
    "creative",
    "xtc",
    "dynamic_temperature",
    "typical",
    "dry",
]


def compare(folder, name, rows, strategies, *options):
    data = folder / f"{name}.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [sys.executable, "-m", "forkpoint", "compare", data, "-o", folder / name, *options]
    for strategy in strategies:
        command += ["--strategy", strategy if isinstance(strategy, str) else json.dumps(strategy)]
    subprocess.run([*command, "--page", folder / f"{name}.html"], check=True)


def problems(folder, file, count="100"):
    given = [json.loads(line) for line in Path(file).read_text().splitlines()[: int(count)]]
    rows = [
        {"messages": [*_WORKED, {"role": "user", "content": row["question"]}], "answer": row["answer"]}
        for row in given
    ]
    compare(folder, "problems", rows, REASONING, *SOLVER, "--max-tokens", "160", "--concurrency", "64")


def stories(folder):
    rows = [{"question": f"Write the opening of a story about {subject}."} for subject in _SUBJECTS]
    compare(folder, "writing", rows, WRITING, *WRITER, "--max-tokens", "48", "-n", "4")


if __name__ == "__main__":
    part, kept, *rest = sys.argv[1:]
    Path(kept).mkdir(parents=True, exist_ok=True)
    print(hardware(), flush=True)
    {"problems": problems, "stories": stories}[part](Path(kept), *rest)
