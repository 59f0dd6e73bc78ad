"""How a strategy did on a set of questions, from its batch output."""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from forkpoint.report.problems import Problem

_Z = 1.959964  # for 95%

Grader = Callable[[Sequence[Mapping[str, Any]], Mapping[str, Any]], Sequence[float | None]]
"""Takes the samples of a row and the row. It returns a mark for each, or no marks if it cannot judge."""


def grade_by_answer(samples: Sequence[Mapping[str, Any]], row: Mapping[str, Any]) -> list[bool | None]:
    problem = Problem.of(row)
    return [problem.grade(sample) for sample in samples] if problem.has_answer else []


@dataclass(frozen=True, slots=True)
class Scores:
    """One strategy's scores. Each score is a mean over the rows that have a result."""

    strategy: str
    rows: int
    failed: int
    accuracy: float | None
    interval: tuple[float, float] | None
    pass_at_n: float | None
    n: int
    diversity: float | None
    billed_tokens: float
    requests: float
    seconds: float
    """The time that the whole run took."""
    notes: tuple[str, ...]
    unanswered: int = 0
    """How many of the judged replies had no answer that could be found. They count as wrong."""
    gain: float | None = None
    """The gain in accuracy over the baseline, on the rows that both strategies have."""
    gain_interval: tuple[float, float] | None = None
    _marks: Mapping[object, float] = field(default_factory=dict, repr=False)

    @classmethod
    def of(
        cls,
        strategy: str,
        lines: Iterable[Mapping[str, Any]],
        seconds: float,
        grade: Grader = grade_by_answer,
    ) -> Scores:
        """Score a run's output lines. This blocks, since expressions are compared in another process."""
        marks = {}
        passes = []
        diversities = []
        usages = []
        notes: set[str] = set()
        failed = 0
        unanswered = 0
        n = 0
        for number, line in enumerate(lines):
            if "error" in line:
                failed += 1
                continue
            samples = line["samples"]
            n = len(samples)
            usages.append(line["usage"])
            notes.update(note["code"] for note in line["fidelity"]["notes"])
            if n > 1:
                diversities.append(diversity([sample["text"] for sample in samples]))
            if grades := grade(samples, line["input"]):
                # A search that picks stands by its first sample. Otherwise any is as good as another.
                judged = grades[:1] if samples[0]["selected"] else grades
                marks[line.get("row", number)] = statistics.fmean(mark or 0 for mark in judged)
                unanswered += judged.count(None)
                passes.append(max(mark or 0 for mark in grades))
        accuracy = _mean(list(marks.values()))
        return cls(
            strategy=strategy,
            rows=len(usages),
            failed=failed,
            accuracy=accuracy,
            interval=None if accuracy is None else wilson(accuracy, len(marks)),
            pass_at_n=_mean(passes),
            n=n,
            diversity=_mean(diversities),
            billed_tokens=_mean([usage["billed_tokens"] for usage in usages]) or 0,
            requests=_mean([usage["requests"] for usage in usages]) or 0,
            seconds=seconds,
            notes=tuple(sorted(notes)),
            unanswered=unanswered,
            _marks=marks,
        )

    def against(self, baseline: Scores) -> Scores:
        gains = [mark - baseline._marks[row] for row, mark in self._marks.items() if row in baseline._marks]
        if not gains:
            return self
        return replace(self, gain=statistics.fmean(gains), gain_interval=paired_interval(gains))


def paired_interval(gains: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of the mean gain. A win and a loss are added, so few rows give a wide interval."""
    padded = [*gains, 1, -1]
    centre = statistics.fmean(padded)
    spread = _Z * statistics.pstdev(padded) / math.sqrt(len(padded))
    return max(-1.0, centre - spread), min(1.0, centre + spread)


def diversity(texts: Sequence[str]) -> float:
    """The mean Jaccard distance between two samples' sets of word pairs, from 0 (alike) to 1."""
    pairs = [
        set(itertools.pairwise(["", *re.findall(r"[\u2e80-\u9fff]|\w+", it.casefold()), ""])) for it in texts
    ]
    return statistics.fmean(1 - len(a & b) / len(a | b) for a, b in itertools.combinations(pairs, 2))


def wilson(share: float, count: int) -> tuple[float, float]:
    """Wilson's interval, over questions as their samples are not independent. Partial marks widen it."""
    centre, scale = share + _Z**2 / (2 * count), 1 + _Z**2 / count
    spread = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None
