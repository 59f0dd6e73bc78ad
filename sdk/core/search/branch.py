"""A line of generation, as a search sees it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from forkpoint.core.contracts.backend import Capabilities
from forkpoint.core.contracts.rule import AnyRule
from forkpoint.core.decoding.loop import Loop
from forkpoint.core.decoding.output import Output
from forkpoint.core.fidelity import Code
from forkpoint.core.results.sample import Sample
from forkpoint.core.results.trace import Trace
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Kept, Token
from forkpoint.core.text.detokenizer import read_sample


@dataclass(slots=True)
class Branches:
    """Those of one call that its result may need."""

    published: dict[int, Branch] = field(default_factory=dict)
    """By the index of their sample."""
    traced: list[tuple[Branch, Trace]] = field(default_factory=list)


class Branch:
    """A search is handed one, and gets the others from `fork`."""

    def __init__(self, output: Output, branches: Branches, parent: Branch | None = None) -> None:
        self._branches = branches
        self._output, self._loop = output, Loop(output)
        self._call, self.rules, self.rng = output.call, output.rules, output.rng
        self.parent, self.fork_position = parent, output.cursor.position
        if output.trace:
            branches.traced.append((self, output.trace))

        # For a search to set.
        self.answer: str | None = parent.answer if parent else None
        self.score: float | None = parent.score if parent else None
        self.selected: bool = parent.selected if parent else False
        """Whether it, or its start, was picked by looking at what had been written."""

    @property
    def tokens(self) -> Sequence[Kept]:
        return self._output.transcript.kept

    @property
    def text(self) -> str:
        """The answer so far. Until it ends, that is without what may be the start of a stop string."""
        return self.sample().text if self.finish_reason else self._output.transcript.answer_with(b"")[0]

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._output.finish_reason

    @property
    def was_cut_off(self) -> bool:
        """Whether a budget or the deadline ended it."""
        return self.finish_reason in ("budget", "deadline")

    @property
    def capabilities(self) -> Capabilities:
        return self._call.capabilities

    @property
    def details(self) -> dict[str, Any]:
        """The result's `details`, which all branches share. Put only JSON data there."""
        return self._call.details

    def note(self, code: Code, message: str | None = None) -> None:
        """Say in `fidelity` that the search fell short."""
        self._call.ledger.note(code, message)

    def sample(self) -> Sample:
        """What it has written so far."""
        return read_sample(self._output.transcript, self.finish_reason or "error", self._output.rewinds)

    def fork(self, rules: Sequence[AnyRule] | None = None, at: int | None = None) -> Branch:
        """An independent branch from here on, or from the earlier position `at`, under `rules` if given."""
        fork = Branch(self._output.fork(self.rules if rules is None else rules, at), self._branches, self)
        fork.selected |= at is not None
        return fork

    def can_fork_at(self, position: int) -> bool:
        """Whether a backend can take up the output there: in prose, and between whole characters."""
        is_prose = self.tokens[position - 1].channel == self.tokens[position].channel == "answer"
        return is_prose and not self._output.transcript.is_inside_character(position)

    async def extend(self, tokens: int | None = None) -> Branch:
        """Decode until the branch ends, or has grown by `tokens`."""
        await self._loop.run(until=ALL if tokens is None else len(self.tokens) + tokens)
        return self

    async def peek(self, ranks: int) -> Step | None:
        """The next window that the rules leave to a draw. None if the branch ends first."""
        return await self._loop.next_window(ranks)

    def excluded(self, step: Step) -> Collection[Token]:
        return self._loop.excluded(step)

    def choose(self, token: Token, step: Step) -> None:
        """Take one of the candidates of `step`."""
        self._loop.choose(token, step)

    def forbid(self, position: int, tokens: Callable[[], Collection[Token]]) -> None:
        """Exclude what `tokens` then returns at `position`, until a rewind goes past it."""
        self._output.ensemble.forbid(position, tokens)

    def publish(self, index: int) -> None:
        """Declare this branch to be sample `index`, so that its final text streams from now on."""
        if self._branches.published.get(index) is not self:
            self._branches.published[index] = self
            self._output.publish(index)
