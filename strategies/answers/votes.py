"""The vote among several samples' answers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from forkpoint.core.errors import unknown_name_error
from forkpoint.core.results.sample import Sample
from forkpoint.core.search.branch import Branch
from forkpoint.core.search.search import Search
from forkpoint.core.settings import Count
from forkpoint.strategies.answers.find import FINDERS, Extractor, find_answer
from forkpoint.strategies.answers.forms import canonical_calls
from forkpoint.strategies.answers.symbolic import compare


@dataclass(frozen=True, kw_only=True)
class Poll(Search):
    """A search that votes among the answers of up to `width` branches."""

    plain_text = ("answer",)

    width: Count
    answer: Extractor = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (callable(self.answer) or (isinstance(self.answer, str) and self.answer in FINDERS)):
            raise unknown_name_error("answer extractor", self.answer, FINDERS)

    def breadth(self, n: int) -> int:
        return max(self.width, n)


async def read_answers(branches: Sequence[Branch], extractor: Extractor) -> None:
    """Set each one's `answer`, in the spelling of the first that gave an equal one.

    Of a text that was cut short, it counts only if all of them were.
    """
    any_whole = any(branch.finish_reason in ("stop", "tool_calls") for branch in branches)
    groups: list[str] = []
    for branch in branches:
        if branch.was_cut_off or (any_whole and branch.finish_reason in ("length", "rejected", "repetition")):
            branch.answer = None
        elif branch.answer is None:
            branch.answer = _answer_of(branch.sample(), extractor)
        # A user's own function has the last word on what is equal.
        if branch.answer is not None and isinstance(extractor, str):
            branch.answer = await _group_of(branch.answer, groups, branch)


async def _group_of(answer: str, groups: list[str], branch: Branch) -> str:
    """Equality is not transitive, so an answer is held against each group's first member."""
    if answer in groups:
        return answer
    for first in groups:
        is_equal = await compare(first, answer)
        if is_equal is None:
            branch.note("fallback", "Two answers could not be compared in time, and count as different.")
        if is_equal:
            return first
    groups.append(answer)
    return answer


def _answer_of(sample: Sample, extractor: Extractor) -> str | None:
    if sample.tool_calls:
        return canonical_calls((call.name, call.arguments) for call in sample.tool_calls)
    found = find_answer(sample.text, extractor)
    return found.value if found else None


def tally(votes: Iterable[tuple[str | None, float]]) -> dict[str, float]:
    """Sum each answer's weight, and put the heaviest first. In a tie, the earlier answer leads."""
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
