"""Runs several strategies on the same problems, and scores them."""

from __future__ import annotations

import asyncio
import inspect
import json
import os
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, SupportsFloat, Unpack

import msgspec

from forkpoint.batch import contenders
from forkpoint.batch.job import describe_cuts
from forkpoint.batch.rows import Source
from forkpoint.client.client import Client
from forkpoint.client.fanout import DEFAULT_CONCURRENCY
from forkpoint.client.keywords import DefaultSeed, Keywords
from forkpoint.client.specs import StrategySpec
from forkpoint.client.tables import PROMPT_COLUMNS, plain_cell, rows_of
from forkpoint.core.errors import ConfigError
from forkpoint.core.escapes import printable
from forkpoint.report.problems import Problem, Problems
from forkpoint.report.scores import Grader, Scores, grade_by_answer

QUESTION_COLUMNS = ("question", *PROMPT_COLUMNS)
_SAMPLES_FOR_DIVERSITY = 4

Scorer = Callable[[Mapping[str, Any], Mapping[str, Any]], float | Awaitable[float | None] | None]
"""Takes a sample and its row, and returns a score from 0 to 1, or None if the sample has no answer."""


async def compare(
    llm: Client,
    data: str | os.PathLike[str] | Iterable[Mapping[str, Any] | str] | Source,
    strategies: Iterable[StrategySpec] | Mapping[str, StrategySpec],
    *,
    score: Scorer | None = None,
    output: str | os.PathLike[str] | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
    **keywords: Unpack[Keywords],
) -> list[Scores]:
    """Run each strategy on every row with the same seeds, and score it against the first strategy.

    Args:
        data: A file as `forkpoint compare` reads it, or rows with a `question` or a `prompt`.
        strategies: The contenders. A mapping gives each a label.
        score: Scores a sample in place of the row's `answer`. It may be async.
        output: A folder to keep the samples in, from which a second call resumes.

    Example:
        >>> import asyncio
        >>> import forkpoint as fp
        >>> from forkpoint.report import compare
        >>> from forkpoint.testing import ToyBackend, ToyModel
        >>> llm = fp.connect(ToyBackend(ToyModel(lambda text: {"a": 0.6, "b": 0.4})))
        >>> def has_no_b(sample, row):
        ...     return "b" not in sample["text"]
        >>> scores = asyncio.run(compare(llm, ["x", "y"], ["greedy"], score=has_no_b, max_tokens=3))
        >>> scores[0].accuracy
        1.0
    """
    if not isinstance(llm, Client):
        raise ConfigError("compare needs the client that fp.connect returns. Run it with asyncio.run.")
    if not isinstance(strategies, Mapping):
        listed = [strategies] if isinstance(strategies, str) else strategies
        strategies = contenders.labelled(listed)
    if not strategies:
        raise ConfigError("compare needs at least one strategy.")
    grade = _grader(score, asyncio.get_running_loop()) if score else grade_by_answer

    with tempfile.TemporaryDirectory() as scratch:
        source = _source_of(data, Path(scratch))
        if keywords.get("seed") is None:
            keywords["seed"] = DefaultSeed(0)
        if keywords.get("n") is None and score is None and not _has_answers(source):
            keywords["n"] = _SAMPLES_FOR_DIVERSITY
        await contenders.require_runnable(llm, strategies)

        results = []
        for label, strategy in strategies.items():
            print(printable(label), file=sys.stderr)
            samples = contenders.output_of(label, Path(output or scratch))
            own: Keywords = {**keywords, "strategy": strategy}
            summary, seconds = await contenders.run_timed(llm, source, samples, own, concurrency)
            if summary.first_error:
                failure = printable(summary.first_error)
                print(f"{summary.failed} rows failed. One was {failure}", file=sys.stderr)
            if summary.cut:
                print(describe_cuts(summary.cut), file=sys.stderr)
            with samples.open("rb") as lines:
                results.append(
                    await asyncio.to_thread(Scores.of, label, map(json.loads, lines), seconds, grade)
                )
    baseline, *others = results
    return [baseline, *(scores.against(baseline) for scores in others)]


def _source_of(data: Any, scratch: Path) -> Source:
    if isinstance(data, Source):
        return data
    if isinstance(data, str | os.PathLike):
        return Problems(Path(data), QUESTION_COLUMNS)
    path = scratch / "rows.jsonl"
    path.write_bytes(b"".join(msgspec.json.encode(row, enc_hook=_as_json) + b"\n" for row in rows_of(data)))
    return Problems(path, QUESTION_COLUMNS, format="jsonl")


def _as_json(value: Any) -> Any:
    """numpy's arrays and numbers become lists and numbers. Any other value that JSON lacks becomes text."""
    plain = plain_cell(value)
    return str(value) if plain is value else plain


def _has_answers(source: Source) -> bool:
    return any(Problem.of(row.fields).has_answer for row in source if not row.problem)


def _grader(score: Scorer, loop: asyncio.AbstractEventLoop) -> Grader:
    """Grading has a thread of its own, from which an async scorer is run on the loop."""

    async def awaited(pending: Awaitable[float | None]) -> float | None:
        return await pending

    def grade_one(sample: Mapping[str, Any], row: Mapping[str, Any]) -> float | None:
        mark: Any = score(sample, row)
        if inspect.isawaitable(mark):
            mark = asyncio.run_coroutine_threadsafe(awaited(mark), loop).result()
        if mark is not None and not (isinstance(mark, SupportsFloat) and 0 <= float(mark) <= 1):
            raise ConfigError(f"score must return a number from 0 to 1, or None, but gave {mark!r:.40}.")
        return None if mark is None else float(mark)

    return lambda samples, row: [grade_one(sample, row) for sample in samples]
