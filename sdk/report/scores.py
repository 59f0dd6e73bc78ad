"""How a strategy did on a set of questions, from its batch output."""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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


def _expected(fields: Mapping[str, Any]) -> str | None:
    """A worked solution gives its answer after ####."""
    given = next((value for name, value in fields.items() if name.strip().lower() == "answer"), None)
    final = "" if given is None else str(given).rpartition("####")[2].strip().removeprefix("$")
    found = find_answer(final, "boxed") or find_answer(final, "text")
    return found.value if found else None


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None
