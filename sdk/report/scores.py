"""How a strategy did on a set of questions, from its batch output."""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forkpoint.report.page import Axes, Page, text, ticks
from forkpoint.strategies.answers import find_answer, is_number

_Z = 1.959964  # for 95%


@dataclass(frozen=True, slots=True)
class Scores:
    """Each is a mean over the rows that have a result."""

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
    """For the whole run."""
    notes: tuple[str, ...]

    @classmethod
    def of(cls, strategy: str, lines: Iterable[Mapping[str, Any]], seconds: float) -> Scores:
        marks, passes, diversities, usages, notes, failed, n = [], [], [], [], set[str](), 0, 0
        for line in lines:
            if "error" in line:
                failed += 1
                continue
            samples = line["samples"]
            texts, n = [sample["text"] for sample in samples], len(samples)
            usages.append(line["usage"])
            notes.update(note["code"] for note in line["fidelity"]["notes"])
            diversities += [diversity(texts)] if n > 1 else []
            if (expected := _expected(line["input"])) is not None:
                right = [is_right(it, expected) for it in texts]
                # A search that picks stands by its first sample. Otherwise any is as good as another.
                marks.append(right[0] if samples[0]["selected"] else statistics.fmean(right))
                passes.append(any(right))
        accuracy = _mean(marks)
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
        )


def is_right(reply: str, expected: str) -> bool:
    """A number must be the reply's last, or its boxed one. Other answers must stand in it as words."""
    if len(expected) == 1 and expected.isalpha():  # a choice, which the word "a" must not pass for
        boxed = find_answer(reply, "boxed")
        return (
            boxed.value if boxed else "".join(re.findall(r"\b[A-HJ-Z]\b", reply)[-1:]).lower()
        ) == expected
    if not is_number(expected):
        return bool(re.search(rf"(?<!\w){re.escape(expected)}(?!\w)", " ".join(reply.split()).casefold()))
    found = find_answer(reply, "boxed") or find_answer(reply, "number")
    return found is not None and found.value == expected


def diversity(texts: Sequence[str]) -> float:
    """The mean Jaccard distance between two samples' sets of word pairs, from 0 (alike) to 1."""
    pairs = [
        set(itertools.pairwise(["", *re.findall(r"[\u2e80-\u9fff]|\w+", it.casefold()), ""])) for it in texts
    ]
    return statistics.fmean(1 - len(a & b) / len(a | b) for a, b in itertools.combinations(pairs, 2))


def wilson(share: float, count: int) -> tuple[float, float]:
    """Over questions, as a question's samples are not independent. For partial marks it errs wide."""
    centre, scale = share + _Z**2 / (2 * count), 1 + _Z**2 / count
    spread = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def as_table(results: Sequence[Scores]) -> list[list[str]]:
    """With a header, and without the columns that nothing fills."""
    columns: dict[str, Sequence[object]] = {
        "strategy": [it.strategy for it in results],
        "accuracy": [_percent(it.accuracy) for it in results],
        "95% interval": [" to ".join(map(_percent, it.interval or ())) for it in results],
        "pass@n": [it.pass_at_n is not None and f"{it.pass_at_n:.0%} @{it.n}" for it in results],
        "diversity": [it.diversity is not None and f"{it.diversity:.2f}" for it in results],
        "billed tokens/row": [f"{it.billed_tokens:,.0f}" for it in results],
        "requests/row": [f"{it.requests:.1f}" for it in results],
        "time": [f"{it.seconds:,.0f} s" for it in results],
        "failed rows": [it.failed and str(it.failed) for it in results],
        "fidelity notes": [", ".join(it.notes) for it in results],
    }
    filled = [[name, *(str(cell or "") for cell in cells)] for name, cells in columns.items() if any(cells)]
    return [list(row) for row in zip(*filled, strict=True)]


def comparison_page(title: str, results: Sequence[Scores]) -> Page:
    header, *rows = ([text(cell) for cell in row] for row in as_table(results))
    body = "".join(f"<tr><td>{'<td>'.join(row)}" for row in rows)
    table = f"<table><tr><th>{'<th>'.join(header)}{body}</table>"
    return Page.of(title, f"<main><h1>{text(title)}</h1>{_plot(results)}{table}</main>")


def _plot(results: Sequence[Scores]) -> str:
    has_answers = any(it.accuracy is not None for it in results)
    qualities = [(it, it.accuracy if has_answers else it.diversity) for it in results]
    points = [
        (it, 100 * quality) for it, quality in qualities if quality is not None and it.billed_tokens >= 1
    ]
    if not points:
        return ""
    costs = [it.billed_tokens for it, _ in points]
    steps = [base * 10**power for power in range(12) for base in (1, 2, 5)]
    low, high = max(it for it in steps if it <= min(costs)), min(it for it in steps if it > 1.5 * max(costs))
    axes = Axes([it for it in steps if low <= it <= high], ticks(100, 5), height=400, log_x=True)

    marks, labels = "", list[tuple[float, float]]()
    for scores, quality in sorted(points, key=lambda it: -it[1]):
        x, y = axes.x(scores.billed_tokens), axes.y(quality)
        if scores.interval:
            bottom, top = (axes.y(100 * it) for it in scores.interval)
            marks += f'<path class="mark" opacity="0.4" d="M{x} {bottom}V{top}"/>'
        row = max(
            [y, *(other + 14 for at, other in labels if abs(at - x) < 130)]
        )  # below its neighbours' names
        labels.append((x, row))
        marks += f'<circle class="mark" cx="{x}" cy="{y}" r="4"/>'
        marks += f'<path class="grid" d="M{x + 5} {y}L{x + 16} {row}"/>'
        marks += f'<text class="name" x="{x + 18}" y="{row + 4}">{text(scores.strategy[:32])}</text>'
    measure = "Accuracy in percent, with its 95% interval" if has_answers else "Diversity in percent"
    return axes.figure(marks, f"{measure}, against billed tokens for each row")


def _expected(fields: Mapping[str, Any]) -> str | None:
    """A worked solution gives its answer after ####."""
    given = next((value for name, value in fields.items() if name.strip().lower() == "answer"), None)
    final = "" if given is None else str(given).rpartition("####")[2].strip().removeprefix("$")
    found = find_answer(final, "boxed") or find_answer(final, "text")
    return found.value if found else None


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"
