"""Whether the strategies help a small model on word problems: accuracy against billed tokens.

    python -m benchmarks.gsm8k FILE ROWS OUTPUT

The file has JSON lines with a `question` and an `answer`, as GSM8K's test set does. Each question is sampled
8 times. The votes then run on those same samples, in their order, and are billed for those that they take.
It takes most of a minute a question on two cores, so OUTPUT keeps each question's marks, and a run resumes.
"""

import asyncio
import json
import statistics
import sys
from pathlib import Path

import forkpoint as fp
from benchmarks.common import hardware, report
from benchmarks.votes import Replay, rows_of
from forkpoint.report.problems import Problem
from forkpoint.report.scores import paired_interval

MODEL = "local:HuggingFaceTB/SmolLM2-1.7B-Instruct"
SETTINGS = {"dtype": "float32", "max_batch": 128, "cache_tokens": 24_000, "max_tokens": 160}
AT_ONCE = 14
WIDTH = 8
VOTES = {
    "vote of 8": {"name": "vote", "width": WIDTH},
    "the same, confidence 0.95": {"name": "vote", "width": WIDTH, "confidence": 0.95},
    "the same, confidence 0.85": {"name": "vote", "width": WIDTH, "confidence": 0.85},
}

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


async def attempts(llm, row, seed):
    """For each contender, its mark and its billed tokens."""
    problem = Problem.of(row)
    messages = [*_WORKED, {"role": "user", "content": row["question"]}]
    greedy, entropy, drawn = await asyncio.gather(
        llm.generate(messages, strategy="greedy"),
        llm.generate(messages, strategy="entropy", seed=seed),
        llm.generate(messages, n=WIDTH, temperature=0.7, seed=seed),
    )

    def mark(text):
        return problem.grade({"text": text}) is True

    lengths = [len(sample.tokens) for sample in drawn.samples]
    best = max(drawn.samples, key=lambda sample: statistics.fmean(token.logprob for token in sample.tokens))
    outcomes = {
        "greedy": (mark(greedy.text), greedy.usage.billed_tokens),
        "sample at 0.7": (
            statistics.fmean(mark(sample.text) for sample in drawn.samples),
            drawn.prompt_length + statistics.fmean(lengths),
        ),
        "entropy": (mark(entropy.text), entropy.usage.billed_tokens),
        "best_of 8": (mark(best.text), drawn.usage.billed_tokens),
    }
    # A reply that was cut off has no vote.
    replies = [sample.text if sample.finish_reason == "stop" else " " for sample in drawn.samples]
    for name, strategy in VOTES.items():
        backend = Replay(replies)
        result = await fp.connect(backend).generate("x", strategy=strategy)
        taken = WIDTH - len(list(backend.replies))
        outcomes[name] = (mark(result.text), drawn.prompt_length + sum(lengths[:taken]))
    return outcomes


def gain(marks, baseline):
    gains = [mark - other for mark, other in zip(marks, baseline, strict=True)]
    low, high = paired_interval(gains)
    return f"{100 * statistics.fmean(gains):+.0f} ({100 * low:+.0f} to {100 * high:+.0f})"


async def measure(rows, output):
    done = {line["index"] for line in rows_of(output)}
    waiting = (index for index in range(len(rows)) if index not in done)

    async def work(llm):
        for index in waiting:
            outcomes = await attempts(llm, rows[index], seed=index)
            with output.open("a") as file:
                print(json.dumps({"index": index, "outcomes": outcomes}), file=file)

    async with fp.connect(MODEL, **SETTINGS) as llm:
        await asyncio.gather(*(work(llm) for _ in range(AT_ONCE)))


async def main(file, count, output):
    rows = rows_of(file)[: int(count)]
    Path(output).touch()
    await measure(rows, Path(output))
    questions = [line["outcomes"] for line in rows_of(output) if line["index"] < len(rows)]
    marks = {name: [question[name][0] for question in questions] for name in questions[0]}
    table = [["", "accuracy", "gain over greedy", "over one sample", "billed tokens"]]
    for name, own in marks.items():
        tokens = statistics.fmean(question[name][1] for question in questions)
        gains = [gain(own, marks[baseline]) for baseline in ("greedy", "sample at 0.7")]
        table.append([name, f"{statistics.fmean(own):.0%}", *gains, f"{tokens:.0f}"])
    report(hardware(), table)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
