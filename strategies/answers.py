"""The final answer in a text, and the vote among several."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from forkpoint.core.errors import unknown_name_error
from forkpoint.core.results.sample import Sample
from forkpoint.core.search.branch import Branch
from forkpoint.core.search.search import Search
from forkpoint.core.settings import Count

Extractor = str | Callable[[str], str | None]
"""The name of one below, or a function from a text to its answer."""

_NUMBER = re.compile(
    r"(?:(?<![\w)])[-−]\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+|/\d+)?|(?<![\w.])\.\d+)"
)
_BOX = "\\boxed{"
_DECORATION = re.compile(r"\\[$%!,]|[$%]|(?<=\d)\s*\\(?:text|mathrm)\{[^{}]*\}$|\^\{?\\circ\}?")  # and units


class Answer(NamedTuple):
    value: str
    """In a form under which equal answers are equal."""
    span: range
    """Its characters in the text."""


def _last(pattern: re.Pattern[str], text: str) -> range | None:
    matches = list(pattern.finditer(text))
    return range(*matches[-1].span()) if matches else None


def _boxed(text: str) -> range | None:
    before, box, _ = text.rpartition(_BOX)
    start = len(before + box)
    depth = 1
    for at in range(start, len(text)) if box else ():
        depth += (text[at] == "{") - (text[at] == "}")
        if not depth:
            return range(start, at)
    return None


def _whole(text: str) -> range | None:
    return range(len(text)) if text.strip() else None


def _auto(text: str) -> range | None:
    return (_is_json(text) and _whole(text)) or _boxed(text) or _last(_NUMBER, text) or _whole(text)


_FINDERS: dict[str, Callable[[str], range | None]] = {
    "auto": _auto,
    "boxed": _boxed,
    "number": lambda text: _last(_NUMBER, text),
    "last_line": lambda text: _last(re.compile(r"\S.*"), text),
    "text": _whole,
}


@dataclass(frozen=True, kw_only=True)
class Poll(Search):
    """A search that votes among the answers of up to `width` branches."""

    plain_text = ("answer",)

    width: Count
    answer: Extractor = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (callable(self.answer) or (isinstance(self.answer, str) and self.answer in _FINDERS)):
            raise unknown_name_error("answer extractor", self.answer, _FINDERS)

    def breadth(self, n: int) -> int:
        return max(self.width, n)


def find_answer(text: str, extractor: Extractor = "auto") -> Answer | None:
    if isinstance(extractor, str):
        span = _FINDERS[extractor](text)
        return Answer(_normalised(text[span.start : span.stop]), span) if span else None
    found = extractor(text)
    if found is None:
        return None
    value = str(found)
    start = text.rfind(value)
    return Answer(value, range(start, start + len(value)) if start >= 0 else range(len(text)))


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def read_answers(branches: Sequence[Branch], extractor: Extractor) -> None:
    """Set each one's `answer`. Of a text that was cut short, it counts only if all of them were."""
    any_whole = any(branch.finish_reason in ("stop", "tool_calls") for branch in branches)
    for branch in branches:
        if branch.was_cut_off or (any_whole and branch.finish_reason in ("length", "rejected", "repetition")):
            branch.answer = None
        elif branch.answer is None:
            branch.answer = _answer_of(branch.sample(), extractor)


def _answer_of(sample: Sample, extractor: Extractor) -> str | None:
    if sample.tool_calls:
        return " ".join(call.name + _normalised(call.arguments) for call in sample.tool_calls)
    found = find_answer(sample.text, extractor)
    return found.value if found else None


def tally(votes: Iterable[tuple[str | None, float]]) -> dict[str, float]:
    """Each answer's weight, the heaviest first. Of equals, the one that came first leads."""
    totals: dict[str, float] = defaultdict(float)
    for answer, weight in votes:
        if answer is not None:
            totals[answer] += weight
    return dict(sorted(totals.items(), key=lambda total: -total[1]))


def by_vote(branches: Iterable[Branch], votes: dict[str, float], n: int) -> list[Branch]:
    """The n best: by their answer's place in the vote, and then by their own score."""
    places: dict[str | None, int] = {answer: place for place, answer in enumerate(votes)}

    def rank(branch: Branch) -> tuple[int, bool, float]:
        return places.get(branch.answer, len(places)), branch.was_cut_off, -(branch.score or 0)

    ranked = sorted(branches, key=rank)
    if not votes:
        ranked[0].note("fallback", "No sample had an answer to vote on. Check the answer setting.")
    for branch in ranked:
        branch.selected = True
    return ranked[:n]


def _normalised(answer: str) -> str:
    if _is_json(answer):
        return json.dumps(json.loads(answer), sort_keys=True, ensure_ascii=False)
    answer = " ".join(answer.split()).casefold().strip("*").rstrip(".!*")
    bare = _DECORATION.sub("", answer).replace("{,}", ",").replace("−", "-").strip()
    answer = bare if is_number(bare) else re.sub(r"^\\text\{(.*)\}$", r"\1", answer)
    if is_number(answer) and "/" not in answer:
        digits = f"{Decimal(answer.replace(',', '')):f}"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return answer


def _is_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(text), dict | list)
    return False
