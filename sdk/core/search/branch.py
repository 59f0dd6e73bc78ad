"""A sequence, as a search sees it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from forkpoint.core.contracts.backend import Capabilities
from forkpoint.core.contracts.rule import AnyRule
from forkpoint.core.decoding.attempts import Attempts
from forkpoint.core.decoding.audit import audit_peek, audit_plan
from forkpoint.core.decoding.loop import DecodeLoop
from forkpoint.core.decoding.plan import Plan
from forkpoint.core.decoding.sequence import SequenceState
from forkpoint.core.errors import ForkpointError
from forkpoint.core.fidelity import Code
from forkpoint.core.results.sample import Sample
from forkpoint.core.results.trace import Trace
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Kept, Token
from forkpoint.core.text.detokenizer import read_sample


@dataclass(slots=True)
class BranchRegistry:
    """What the result of one call may need of its branches."""

    n: int
    published: dict[int, Branch] = field(default_factory=dict)
    """By the index of their sample."""
    furthest: list[Branch] = field(default_factory=list)
    """The n that have come furthest. The others are not held, since a search may make thousands."""
    traced: list[tuple[Branch, Trace]] = field(default_factory=list)
    peeked: list[Step] = field(default_factory=list)
    """Partial windows that the search has been handed."""
    cut_off: dict[Branch, FinishReason] = field(default_factory=dict)
    """Those that a budget or the deadline has ended."""

    def record_progress(self, branch: Branch) -> None:
        if branch.finish_reason and branch.was_cut_off:
            self.cut_off[branch] = branch.finish_reason
        if branch not in self.furthest:
            self.furthest.append(branch)
        if len(self.furthest) > self.n:
            self.furthest.remove(min(reversed(self.furthest), key=_progress))

    def best_so_far(self) -> list[Branch]:
        """For a search that did not finish: those that it has streamed, or else the furthest."""
        if self.published:
            return [self.published[index] for index in sorted(self.published)]
        return sorted(self.furthest, key=_progress, reverse=True)


class Branch:
    """One line of generation. A search is handed the root, and gets the others from `fork`.

    Example:
        >>> import forkpoint as fp
        >>> from forkpoint.testing import ToyBackend, ToyModel
        >>> class SharedOpening(fp.Search):
        ...     async def run(self, root, n):
        ...         await root.extend(3)
        ...         return await fp.finish_all([root.fork() for _ in range(n)])
        >>> with fp.connect_blocking(ToyBackend(ToyModel.random("abc"))) as llm:
        ...     result = llm.generate("x", strategy=SharedOpening(), n=4, max_tokens=8)
        >>> len({sample.text[:3] for sample in result.samples})
        1
    """

    def __init__(
        self, sequence: SequenceState, registry: BranchRegistry, parent: Branch | None = None
    ) -> None:
        self._sequence = sequence
        self._context = sequence.context
        self._loop = DecodeLoop(sequence)
        self._registry = registry
        self.rules = sequence.plan.rules
        self.rng = sequence.rng
        self.parent = parent
        self.fork_position = sequence.position
        if sequence.trace:
            registry.traced.append((self, sequence.trace))

        # For a search to set.
        self.answer: str | None = parent.answer if parent else None
        self.score: float | None = parent.score if parent else None
        self.selected: bool = parent.selected if parent else False
        """Whether it, or its start, was picked by looking at what had been written."""

    @property
    def tokens(self) -> Sequence[Kept]:
        return self._sequence.transcript.kept

    @property
    def text(self) -> str:
        """The answer so far. Until it ends, that is without what may be the start of a stop string."""
        if self.finish_reason:
            return self.sample().text
        text, _ = self._sequence.transcript.answer_with(b"")
        return text

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._sequence.finish_reason

    @property
    def was_cut_off(self) -> bool:
        """Whether a budget or the deadline ended it."""
        return self.finish_reason in ("budget", "deadline")

    @property
    def capabilities(self) -> Capabilities:
        return self._context.capabilities

    @property
    def details(self) -> dict[str, Any]:
        """The result's `details`, which all branches share. Put only JSON data there."""
        return self._context.details

    def note(self, code: Code, message: str | None = None) -> None:
        """Say in `fidelity` that the search fell short."""
        self._context.ledger.note(code, message)

    def sample(self) -> Sample:
        """What it has written so far."""
        sequence = self._sequence
        sample = read_sample(sequence.transcript, self.finish_reason or "error", sequence.rewinds)
        attachments = sequence.cursor.attachments
        return replace(sample, attachments=attachments) if attachments else sample

    def fork(self, rules: Sequence[AnyRule] | None = None, at: int | None = None) -> Branch:
        """Return an independent branch that shares this one's tokens.

        Forking sends no request. The new branch has its own random generator, and a copy of the state of
        each rule that this one has too.

        Args:
            rules: The rules for the new branch. By default, this branch's.
            at: How many tokens to keep. By default, all. Check a position with `can_fork_at`.

        Raises:
            CapabilityError: If the backend cannot run `rules`.
        """
        plan = self._sequence.plan
        if rules is not None and rules is not plan.rules:
            plan = Plan.fit(rules, self.capabilities)
            self._context.ledger.record(audit_plan(plan, self.capabilities))
        fork = Branch(self._sequence.fork(plan, at), self._registry, self)
        if at is not None:
            fork.selected = True
        return fork

    def can_fork_at(self, position: int) -> bool:
        """Whether a backend can take up the output there: in prose, and in no character or call's marker."""
        transcript = self._sequence.transcript
        gate = self._sequence.gate
        if gate and gate.openers.start_before(transcript, position) < position:
            return False
        is_prose = self.tokens[position - 1].channel == self.tokens[position].channel == "answer"
        return is_prose and not transcript.is_inside_character(position)

    async def extend(self, tokens: int | None = None) -> Branch:
        """Decode until the branch ends, or has grown by `tokens`. Returns the branch."""
        try:
            if tokens is None and "whole_reply" in self._sequence.plan.means and not self.finish_reason:
                await self._finish_by_attempts()
            else:
                await self._loop.run(until=ALL if tokens is None else len(self.tokens) + tokens)
        finally:
            self._registry.record_progress(self)
        return self

    async def _finish_by_attempts(self) -> None:
        attempts = Attempts(self._sequence)
        try:
            await attempts.run()
        finally:  # an error's `partial` has the best one too
            best = attempts.best
            self._sequence.hand_over(best)
            self._sequence = best
            self._loop = DecodeLoop(best)
            if best.trace:
                self._registry.traced.append((self, best.trace))

    async def peek(self, ranks: int) -> Step | None:
        """The next window that the rules leave to a draw. None if the branch ends first.

        If it has fewer than `ranks` tokens, or an entropy is read from a partial one, `fidelity` says so.
        """
        try:
            step = await self._loop.next_window(ranks)
        finally:
            self._registry.record_progress(self)
        if step is not None and step.unlisted_mass:
            self._context.ledger.record(audit_peek(step, ranks))
            self._registry.peeked.append(step)
        return step

    def excluded(self, step: Step) -> Collection[Token]:
        """The tokens of `step` not to choose: those that the rules exclude, or that begin a tool call."""
        sequence = self._sequence
        markers = sequence.gate.openers.towards_call(sequence.transcript, step) if sequence.gate else ()
        return set(sequence.rules.exclude(step).union(markers))

    def choose(self, token: Token, step: Step) -> None:
        """Take one of the candidates of `step`. If it is excluded, another is drawn, with a note."""
        self._loop.choose(token, step)
        self._registry.record_progress(self)

    def forbid(self, position: int, tokens: Callable[[], Collection[Token]]) -> None:
        """Exclude what `tokens` then returns at `position`, until a rewind goes past it."""
        self._sequence.rules.forbid(position, tokens)

    def publish(self, index: int) -> None:
        """Declare this branch to be sample `index`, so that its final text streams from now on."""
        if self._registry.published.get(index) is not self:
            self._registry.published[index] = self
            self._sequence.publish(index)

    def discard(self) -> None:
        """Keep this branch out of what an error or the deadline returns, though it may look finished."""
        if self in self._registry.furthest:
            self._registry.furthest.remove(self)

    def _end_at_error(self) -> None:
        """Cut off what the rules were holding back and object to, as at any other end."""
        with suppress(ForkpointError):  # the first error is the one to report
            self._loop.halt("error")

    def _end_at_deadline(self) -> None:
        """For a search that the deadline has interrupted. Even a whole reply is not yet its result."""
        self._loop.halt("deadline")
        if self not in self._registry.published.values():
            self._sequence.finish_reason = "deadline"


def _progress(branch: Branch) -> tuple[bool, int]:
    is_whole = branch.finish_reason is not None and not branch.was_cut_off
    return is_whole, len(branch.tokens)
