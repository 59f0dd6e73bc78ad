"""Whether the strategies help a small model, on generated word problems and on writing prompts.

    python -m benchmarks.quality [FOLDER]

It takes about half an hour on two cores. With a folder it keeps the samples there, and can resume.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import hardware

MODEL = "local:HuggingFaceTB/SmolLM2-360M-Instruct"
PROBLEMS = 100

_THINGS = ["apples", "books", "coins", "stamps", "pencils", "shells"]
_PLACES = ["shop", "school", "club", "library"]
_SUBJECTS = [
    "a lighthouse",
    "the last train",
    "a lost key",
    "winter",
    "a stranger",
    "the sea",
    "a robot",
    "an old map",
]

# Left to itself the model is so wordy that a comparison would mostly measure who is cut off.
_WORKED = [
    {
        "role": "user",
        "content": "A farm has 30 eggs. It sells 12, then finds 5. How many eggs does it have in the end?",
    },
    {
        "role": "assistant",
        "content": "After selling, 30 - 12 = 18. After finding, 18 + 5 = 23. The answer is 23.",
    },
    {
        "role": "user",
        "content": "A bus has 4 rows of 6 seats, and 2 are broken. How many good seats does it have?",
    },
    {
        "role": "assistant",
        "content": "All the seats are 4 * 6 = 24. Without the broken ones, 24 - 2 = 22. The answer is 22.",
    },
]

REASONING = [
    "greedy",
    {"name": "sample", "temperature": 0.7},
    "entropy",
    "adaptive_temperature",
    [{"name": "vote", "width": 6}, {"name": "sample", "temperature": 0.7}],
    [{"name": "best_of", "width": 6}, {"name": "sample", "temperature": 0.7}],
    {"name": "deepconf", "width": 6, "warmup": 3, "window": 16, "temperature": 0.7, "top_p": 1},
    {"name": "cot", "width": 6},
    {"name": "power", "width": 6, "block": 16},
]
WRITING = [
    "greedy",
    {"name": "sample", "temperature": 0.7},
    "sample",
    "diverse",
    "entropy",
    "creative",
    "xtc",
]
WRITING += ["dynamic_temperature", "typical", "dry"]


def problem(rng):
    things, place = rng.choice(_THINGS), rng.choice(_PLACES)
    a, b, c, few = rng.randint(21, 60), rng.randint(5, 20), rng.randint(5, 20), rng.randint(3, 9)
    story, answer = rng.choice(
        [
            (f"has {a} {things}. It gets {b} more, then gives away {c}", a + b - c),
            (f"has {few} boxes with {b} {things} in each, and {c} loose {things}", few * b + c),
            (f"buys {few} packs of {b} {things} and uses {few + 1} {things}", few * b - few - 1),
            (f"has {a + 20} {things}. It sells {b}, then loses {c}", a + 20 - b - c),
        ]
    )
    question = f"A {place} {story}. How many {things} does it have in the end?"
    return {"messages": [*_WORKED, {"role": "user", "content": question}], "answer": answer}


def compare(folder, name, rows, strategies, *options):
    data = folder / f"{name}.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [
        sys.executable,
        "-m",
        "forkpoint",
        "compare",
        data,
        "--backend",
        MODEL,
        "-o",
        folder / name,
        *options,
    ]
    for it in strategies:
        command += ["--strategy", it if isinstance(it, str) else json.dumps(it)]
    subprocess.run([*command, "--page", folder / f"{name}.html"], check=True)


def main(folder):
    print(hardware(), flush=True)
    rng = random.Random(0)
    compare(folder, "problems", [problem(rng) for _ in range(PROBLEMS)], REASONING, "--max-tokens", "96")
    stories = [{"question": f"Write the opening of a story about {subject}."} for subject in _SUBJECTS]
    compare(folder, "writing", stories, WRITING, "--max-tokens", "48", "-n", "4")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        kept = Path(sys.argv[1] if sys.argv[1:] else scratch)
        kept.mkdir(parents=True, exist_ok=True)
        main(kept)
