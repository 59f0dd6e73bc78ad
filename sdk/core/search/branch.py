"""One line of generation, as a search sees it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from forkpoint.core.contracts.backend import Capabilities
from forkpoint.core.contracts.rule import TEXT_HOOKS, AnyRule
from forkpoint.core.decoding.audit import short_window_note
from forkpoint.core.errors import ConfigError, ForkpointError
from forkpoint.core.fidelity import Code
from forkpoint.core.plan.rules import plan_rules
from forkpoint.core.results.preferences import with_rejections
from forkpoint.core.results.sample import Chunk, Sample
from forkpoint.core.results.trace import Trace
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.search.attempts import Attempts
from forkpoint.core.text.detokenizer import Detokenizer, read_sample
from forkpoint.core.turn.turn import Turn


@dataclass(slots=True)
class BranchRegistry:
    """What the stream and the result of one call need to know of its branches."""

    n: int
    emit: Callable[[Chunk], None] | None
    """Takes each chunk, if the call streams."""
    published: dict[int, Branch] = field(default_factory=dict)
    """The branch that stands for each sample, by the sample's index."""
    furthest: list[Branch] = field(default_factory=list)
    """The n branches that have come furthest. The others are not held, since a search may make thousands."""
    traced: list[tuple[Branch, Trace]] = field(default_factory=list)
    peeked: list[Step] = field(default_factory=list)
    """Partial windows that the search has been handed."""
    cut_off: dict[Branch, FinishReason] = field(default_factory=dict)
    """The branches that a budget or the deadline has ended."""

    def record_progress(self, branch: Branch) -> None:
        if branch.finish_reason and branch.was_cut_off:
            self.cut_off[branch] = branch.finish_reason
        if branch not in self.furthest:
            self.furthest.append(branch)
        if len(self.furthest) > self.n:
            self.furthest.remove(min(reversed(self.furthest), key=_progress))

    def best_so_far(self) -> list[Branch]:
        """The branches to return for a search that did not finish: the published ones, or the furthest."""
        if self.published:
            return [self.published[index] for index in sorted(self.published)]
        return sorted(self.furthest, key=_progress, reverse=True)

    def streamed_samples(self) -> list[int]:
        """The indices of the samples that the caller has seen some of."""
        return [index for index, branch in self.published.items() if branch._streams[index].has_sent]


class Branch:
    """One reply that is being written. A search is handed the root, and gets other branches from `fork`.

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

    def __init__(self, turn: Turn, registry: BranchRegistry, parent: Branch | None = None) -> None:
        sequence = turn.sequence
        self._registry = registry
        self._shared = sequence.shared
        self._streams: dict[int, Detokenizer] = {}
        """A stream for each sample that this branch is published as."""
        self._follow(turn)
        self.rules = sequence.plan.rules
        self.rng = sequence.rng
        self.parent = parent
        self.fork_position = sequence.position
        if sequence.plan.reads_logprobs:
            self._shared.ledger.logprobs = True

        # For a search to set.
        self.answer: str | None = parent.answer if parent else None
        self.score: float | None = parent.score if parent else None
        self.selected: bool = parent.selected if parent else False
        """Whether this branch, or its start, was picked by looking at what had been written."""

    @property
    def tokens(self) -> Sequence[Kept]:
        return self._sequence.transcript.kept

    @property
    def text(self) -> str:
        """The answer so far. Until the branch ends, this leaves out what may begin a stop string."""
        if self.finish_reason:
            return self.sample().text
        text, _ = self._sequence.transcript.answer_with(b"")
        return text

    @property
    def finish_reason(self) -> FinishReason | None:
        return None if self._sequence.is_attempt else self._sequence.finish_reason

    @property
    def was_cut_off(self) -> bool:
        """Whether a budget or the deadline ended the branch."""
        return self.finish_reason in ("budget", "deadline")

    @property
    def capabilities(self) -> Capabilities:
        return self._shared.capabilities

    @property
    def details(self) -> dict[str, Any]:
        """The result's `details`, which all branches share. Put only JSON data there."""
        return self._shared.details

    def note(self, code: Code, message: str | None = None) -> None:
        """Say in `fidelity` that the search fell short."""
        self._shared.ledger.note(code, message)

    def sample(self) -> Sample:
        """What the branch has written so far."""
        sequence = self._sequence
        sample = read_sample(sequence.transcript, self.finish_reason or "error", sequence.rewinds)
        # The result has the caller's prompt, and these logprobs would pass for those after it.
        reminded = [
            replace(
                token, logprob=None, behavior_logprob=None, top_logprobs=(), sampling=None, sampling_mask=None
            )
            for token in sample.tokens[sequence.reminded_at :]
        ]
        tokens = (*sample.tokens[: sequence.reminded_at], *reminded)
        declarations = (*sequence.plan.declarations, *self._turn.shape.declarations)
        # With `reach` alone, a rule leaves tokens open to be taken back at a dead end.
        could_rewind = any(each.hooks & {*TEXT_HOOKS, "reach"} for each in declarations)
        attachments = sequence.cursor.attachments
        sample = replace(sample, tokens=tokens, attachments=attachments, could_rewind=could_rewind)
        return with_rejections(sample, sequence.taken_back, sequence.transcript.kept)

    def fork(self, rules: Sequence[AnyRule] | None = None, at: int | None = None) -> Branch:
        """Return an independent branch that shares this one's tokens.

        Forking sends no request. The new branch has its own random generator, and a copy of the state of
        each rule that this one has too.

        Args:
            rules: The rules for the new branch. By default, this branch's.
            at: How many tokens to keep. By default, all. Check a position with `can_fork_at`.

        Raises:
            CapabilityError: If the backend cannot run `rules`.
            ConfigError: If `at` is not between 0 and the number of tokens.
        """
        if at is not None and not 0 <= at <= len(self.tokens):
            raise ConfigError(
                f"fork: at = {at} is not allowed. Give a position from 0 to {len(self.tokens)}."
            )
        plan = self._sequence.plan
        if rules is not None and rules is not plan.rules:
            plan = plan_rules(rules, self.capabilities)
            self._shared.ledger.record(plan.notes)
        fork = Branch(self._turn.fork(plan, at), self._registry, self)
        if at is not None:
            fork.selected = True
        return fork

    def can_fork_at(self, position: int) -> bool:
        """Whether a backend can go on from that position.

        The position must lie in prose, and not inside a character or the marker of a tool call.
        """
        transcript = self._sequence.transcript
        if not 0 < position <= len(self.tokens):
            return position == 0
        if self._turn.shape.openers.start_before(transcript, position) < position:
            return False
        is_prose = all(kept.channel == "answer" for kept in self.tokens[position - 1 : position + 1])
        has_ended = self.tokens[position - 1].token.is_end
        return is_prose and not has_ended and not transcript.is_inside_character(position)

    def extend(self, tokens: int | None = None) -> Coroutine[Any, Any, Branch]:
        """Decode until the branch ends, or has grown by `tokens`. Awaiting the result gives the branch.

        Empty branches that are all extended before any is awaited may share one request, by the API's `n`.
        """
        plan = self._sequence.plan
        if not self._sequence.position:
            asks_alike = (tokens, plan.sampling, plan.ranks, plan.avoid, plan.trusts_drafts, plan.intervenes)
            self._sequence.cursor.expect_draft((*asks_alike, repr(plan.samplers)))
        return self._extend(tokens)

    async def _extend(self, tokens: int | None) -> Branch:
        may_start_again = self._sequence.plan.rewind_methods & {"whole_reply", "auto"}
        try:
            if tokens is None and may_start_again and not self.finish_reason:
                await self._finish_by_attempts()
            else:
                await self._turn.write(until=ALL if tokens is None else len(self.tokens) + tokens)
        finally:
            self._registry.record_progress(self)
        return self

    async def peek(self, ranks: int) -> Step | None:
        """The next window that the rules leave to a draw. None if the branch ends first.

        If the window has fewer than `ranks` tokens, or an entropy is read from it, `fidelity` says so.
        """
        try:
            step = await self._turn.write(peek_ranks=ranks)
        finally:
            self._registry.record_progress(self)
        if step is not None and step.unlisted_mass:
            self._registry.peeked.append(step)
            if step.lacks(ranks):
                self._shared.ledger.record([short_window_note(step)])
        return step

    def excluded(self, step: Step) -> Collection[Token]:
        """The tokens of `step` not to choose: those that the rules exclude, or that begin a tool call."""
        markers = self._turn.shape.openers.towards_call(self._sequence.transcript, step)
        return set(self._sequence.excluded(step).union(markers))

    def choose(self, token: Token, step: Step) -> None:
        """Take one of the candidates of `step`. If it is excluded, another is drawn, with a note."""
        self._turn.choose(token, step)
        self._registry.record_progress(self)

    def forbid(self, position: int, tokens: Callable[[], Collection[Token]]) -> None:
        """Exclude what `tokens` then returns at `position`, until a rewind goes past it."""
        self._sequence.rules.forbid(position, tokens)

    def publish(self, index: int) -> None:
        """Make this branch sample `index`, so that its final text streams from now on.

        A search may later publish another branch under the same index. The stream then goes on from where
        it was, so that branch must be a fork that has all of the streamed tokens.

        Raises:
            ConfigError: If text has been streamed for this sample that this branch does not begin with.
        """
        previous = self._registry.published.get(index)
        if previous is self:
            return
        stream = self._new_stream(index)
        if previous:
            if previous._streams[index].has_sent:
                self._require_continues(previous, index)
                stream = previous._streams[index]
            del previous._streams[index]
            if previous._sequence.trace:
                previous._sequence.trace.sample = None
        self._registry.published[index] = self
        self._streams[index] = stream
        if self._sequence.trace:
            self._sequence.trace.sample = index
        self._stream()

    def discard(self) -> None:
        """Keep this branch out of what an error or the deadline returns, though it may look finished."""
        if self in self._registry.furthest:
            self._registry.furthest.remove(self)

    def _follow(self, turn: Turn) -> None:
        self._turn = turn
        self._sequence = turn.sequence
        if self._registry.emit:
            turn.sequence.on_final_text = self._stream
        if turn.sequence.trace:
            self._registry.traced.append((self, turn.sequence.trace))

    def _new_stream(self, index: int) -> Detokenizer:
        return Detokenizer(index, with_tokens=self._shared.top_logprobs > 0)

    def _stream(self) -> None:
        sequence = self._sequence
        emit = self._registry.emit
        may_be_dropped = sequence.is_attempt and (
            sequence.given_up_by or "whole_reply" in sequence.plan.rewind_methods
        )
        may_be_asked_again = self._turn.shape.refused_calls and sequence.finish_reason is None
        if emit and not (may_be_dropped or may_be_asked_again):
            for stream in self._streams.values():
                for chunk in stream.read(sequence.transcript, sequence.finish_reason is not None):
                    emit(chunk)

    def _require_continues(self, previous: Branch, index: int) -> None:
        streamed = previous._streams[index].position
        is_final = self.finish_reason is not None or self._sequence.transcript.final >= streamed
        if previous.finish_reason:
            is_final = self.finish_reason is not None and len(self.tokens) == streamed
        if not (is_final and self.tokens[:streamed] == previous.tokens[:streamed]):
            raise ConfigError(
                f"Text has been streamed as sample {index}, and the branch that now stands for that sample "
                "does not go on from it. Publish a branch only once the search has accepted its text."
            )

    async def _finish_by_attempts(self) -> None:
        first = self._turn
        streams_at_once = "whole_reply" not in self._sequence.plan.rewind_methods
        attempts = Attempts(first)
        try:
            await attempts.run(lambda: streams_at_once and any(it.has_sent for it in self._streams.values()))
        finally:  # an error's `partial` has the best attempt too
            best = attempts.best
            best.sequence.is_attempt = False
            if best is not first:
                if first.sequence.trace and best.sequence.trace:
                    best.sequence.trace.sample = first.sequence.trace.sample
                    first.sequence.trace.sample = None
                for index, stream in self._streams.items():
                    if not stream.has_sent:
                        self._streams[index] = self._new_stream(index)
                self._follow(best)
            self._stream()

    def _end_at_error(self) -> None:
        """Cut off what the rules were holding back and object to, as at any other end."""
        with suppress(ForkpointError):  # the first error is the one to report
            self._turn.halt("error")

    def _end_at_deadline(self) -> None:
        """End a branch whose search the deadline has interrupted. Even a whole reply is not yet a result."""
        self._turn.halt("deadline")
        if not self._streams:
            self._sequence.finish_reason = "deadline"


def _progress(branch: Branch) -> tuple[bool, int]:
    is_whole = branch.finish_reason is not None and not branch.was_cut_off
    return is_whole, len(branch.tokens)
