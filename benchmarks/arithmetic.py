"""Whether a judge that checks the arithmetic of each line helps on word problems.

python -m benchmarks.arithmetic FILE ROWS OUTPUT

The arguments are those of benchmarks.gsm8k, and a run resumes in the same way.
"""

import asyncio
import json
import math
import re
import statistics
import sys
from pathlib import Path

import forkpoint as fp
from benchmarks.common import hardware, report
from benchmarks.gsm8k import AT_ONCE, MODEL, gain
from benchmarks.votes import Replay, rows_of
from forkpoint.report.problems import Problem
from forkpoint.strategies import Check

WIDTH = 2
# Most CPUs have no bfloat16 arithmetic, and run that type several times slower than float32.
SETTINGS = {"dtype": "float32", "max_batch": 64, "cache_tokens": 10_000, "max_tokens": 160}
_WORKED = [
    {
        "role": "user",
        "content": "A bus has 4 rows of 6 seats, and 2 are broken. How many good seats does it have?",
    },
    {
        "role": "assistant",
        "content": "All the seats are 4 * 6 = 24.\nWithout the broken ones, 24 - 2 = 22.\nThe answer is 22.",
    },
]
_NUMBER = r"\d+(?:\.\d+)?"
_EQUATION = re.compile(
    r"(?<![\d.)+*/%-])(?<![-+*/)%] )"  # not the end of a longer expression
    rf"({_NUMBER}(?: ?[-+*/] ?{_NUMBER})+) ?= ?({_NUMBER})"
    r"(?![\d%]|\.\d| ?[-+*/])"  # nor the start of one
)


def arithmetic(piece):
    for left, right in _EQUATION.findall(piece.text.replace(",", "").replace("$", "")):
        try:
            value = eval(left)  # the pattern lets only numbers and the four operators through
        except (SyntaxError, ZeroDivisionError):
            continue
        if not math.isclose(value, float(right), rel_tol=0.01):
            return f"{left} is not {right}."
    return None


async def attempts(llm, row, seed):
    """For each contender: its mark, its billed tokens and its rejections."""
    messages = [*_WORKED, {"role": "user", "content": row["question"]}]
    greedy, checked, drawn = await asyncio.gather(
        llm.generate(messages, strategy="greedy"),
        llm.generate(messages, strategy=[Check(judge=arithmetic, tries=6), "greedy"], seed=seed),
        llm.generate(messages, n=WIDTH, temperature=0.7, seed=seed),
    )
    replies = [sample.text if sample.finish_reason == "stop" else " " for sample in drawn.samples]
    voted = await fp.connect(Replay(replies)).generate("x", strategy={"name": "vote", "width": WIDTH})
    contenders = {"greedy": (greedy, greedy), "check": (checked, checked), f"vote of {WIDTH}": (voted, drawn)}
    return {
        name: (
            Problem.of(row).grade({"text": answer.text}) is True,
            billed.usage.billed_tokens,
            len(answer.samples[0].rejections),
        )
        for name, (answer, billed) in contenders.items()
    }


async def main(file, count, output):
    rows = rows_of(file)[: int(count)]
    Path(output).touch()
    done = {line["index"] for line in rows_of(output)}
    waiting = (index for index in range(len(rows)) if index not in done)

    async def work(llm):
        for index in waiting:
            outcomes = await attempts(llm, rows[index], seed=index)
            with Path(output).open("a") as lines:
                print(json.dumps({"index": index, "outcomes": outcomes}), file=lines)

    async with fp.connect(MODEL, **SETTINGS) as llm:
        await asyncio.gather(*(work(llm) for _ in range(AT_ONCE)))

    questions = [line["outcomes"] for line in rows_of(output) if line["index"] < len(rows)]
    table = [["", "accuracy", "gain over greedy", "billed tokens", "replies with a rejection"]]
    for name in questions[0]:
        marks, tokens, rejections = zip(*(question[name] for question in questions), strict=True)
        over_greedy = gain(marks, [question["greedy"][0] for question in questions])
        accuracy = f"{statistics.fmean(marks):.0%}"
        table.append(
            [name, accuracy, over_greedy, f"{statistics.fmean(tokens):.0f}", sum(map(bool, rejections))]
        )
    report(f"{len(questions)} problems; {hardware()}", table)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
