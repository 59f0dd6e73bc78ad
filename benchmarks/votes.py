"""The early-stopping vote on recorded replies, and grading beside published marks.

    python -m benchmarks.votes REPLIES [MARKS]

REPLIES has JSON lines with an `answer` and 40 or more replies in `generated_answer`, as the files of
github.com/Yiwei98/ESC do. MARKS has an `answer`, the `boxed` answers of replies, and `published_right`.
"""

import asyncio
import json
import random
import statistics
import sys
from pathlib import Path

import forkpoint as fp
from benchmarks.common import report
from forkpoint.backends import Backend, Cursor, Draft
from forkpoint.report.problems import Problem

WIDTH = 40
ORDERS = 10


class Replay(Backend):
    """Each sample is the next of the recorded replies, in one piece."""

    def __init__(self, replies):
        self.replies = iter(replies)

    async def capabilities(self, needs):
        return fp.Capabilities(ranks=0)

    async def open(self, prompt, ledger):
        return ReplayCursor(self.replies)


class ReplayCursor(Cursor):
    def __init__(self, replies):
        super().__init__(None, None)
        self.replies = replies

    async def fetch(self, ask):
        token = fp.Token(b"", kind="end") if self.tokens else fp.Token(next(self.replies).encode())
        return fp.Step(draft=Draft(token))

    async def tokenize(self, text):
        return [fp.Token(text.encode())]


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


async def vote(rows, strategy):
    """The accuracy and the mean count of samples, over several orders of each question's replies."""
    marks = []
    counts = []
    for order in range(ORDERS):
        for row in rows:
            replies = random.Random(order).sample(row["generated_answer"], WIDTH)
            backend = Replay(replies)
            result = await fp.connect(backend).generate("x", strategy=strategy)
            marks.append(Problem.of(row).grade({"text": result.text}) is True)
            counts.append(WIDTH - len(list(backend.replies)))
    return [f"{statistics.fmean(marks):.1%}", f"{statistics.fmean(counts):.1f}"]


def grading(rows):
    pairs = [
        (Problem.of(row).grade({"text": f"So \\boxed{{{boxed}}}."}) is True, bool(is_right))
        for row in rows
        for boxed, is_right in zip(row["boxed"], row["published_right"], strict=True)
    ]
    return [
        ["", "published right", "published wrong"],
        ["graded right", pairs.count((True, True)), pairs.count((True, False))],
        ["graded wrong", pairs.count((False, True)), pairs.count((False, False))],
    ]


async def main(replies, marks=None):
    contenders = {
        "one sample": "sample",
        "vote of 40": {"name": "vote", "width": WIDTH},
        "with confidence 0.95": {"name": "vote", "width": WIDTH, "confidence": 0.95},
    }
    table = [[name, *await vote(rows_of(replies), strategy)] for name, strategy in contenders.items()]
    report("Votes", [["", "accuracy", "samples a question"], *table])
    if marks:
        report("Grading", grading(rows_of(marks)))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
