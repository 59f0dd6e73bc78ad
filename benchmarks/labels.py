"""`choose` beside generating a label: the topic of a short text, on a local model.

    python -m benchmarks.labels FORTUNES_FOLDER

The texts are those of Debian's `fortunes` package, and a text's label is the file that it is kept in.
It takes about a quarter of an hour on two cores.
"""

import asyncio
import random
import statistics
import sys
from pathlib import Path

import forkpoint as fp
from benchmarks.common import hardware, report
from benchmarks.gsm8k import MODEL, SETTINGS, gain
from forkpoint.strategies.answers.grade import chosen

TOPICS = ["computers", "food", "law", "medicine", "sports"]
QUESTION = "Is this text about computers, food, law, medicine or sports? Answer with one word."
EACH = 20


def texts(folder):
    for topic in TOPICS:
        entries = (" ".join(entry.split()) for entry in Path(folder, topic).read_text().split("\n%\n"))
        fitting = [entry for entry in entries if 60 <= len(entry) <= 240]
        for text in random.Random(0).sample(fitting, EACH):
            yield f"{text}\n\n{QUESTION}", topic


async def generated(llm, prompt, **options):
    result = await llm.generate(prompt, max_tokens=8, **options)
    index = chosen(result.text, TOPICS)
    return None if index is None else TOPICS[index], result.usage.billed_tokens


async def by_choose(llm, prompt):
    result = await llm.choose(prompt, TOPICS)
    return result.choice, result.usage.billed_tokens


async def main(folder):
    examples = list(texts(folder))
    rows = [["", "accuracy", "gain over the first", "no label", "billed tokens"]]
    baseline = None
    async with fp.connect(MODEL, **SETTINGS) as llm:
        contenders = {
            "greedy": lambda prompt: generated(llm, prompt, strategy="greedy"),
            "sample": lambda prompt: generated(llm, prompt, seed=len(prompt)),
            "choose": lambda prompt: by_choose(llm, prompt),
        }
        # The contenders take each text together, so that they share its cached prompt.
        outcomes = await asyncio.gather(
            *(asyncio.gather(*(label(prompt) for label in contenders.values())) for prompt, _ in examples)
        )
    for name, found in zip(contenders, zip(*outcomes, strict=True), strict=True):
        marks = [label == topic for (label, _), (_, topic) in zip(found, examples, strict=True)]
        baseline = baseline or marks
        unlabelled = sum(label is None for label, _ in found)
        tokens = statistics.fmean(billed for _, billed in found)
        rows.append(
            [name, f"{statistics.fmean(marks):.0%}", gain(marks, baseline), unlabelled, f"{tokens:.0f}"]
        )
    report(hardware(), rows)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
