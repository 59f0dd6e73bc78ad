"""A judge of your own, which may be async, takes back a line, a sentence, a call or a reply.

The judge of each piece starts as a task, and the draft runs on meanwhile. Verdicts are applied in the order
of the text, and nothing is streamed before it has been judged.
"""

from __future__ import annotations

import asyncio
import bisect
import functools
import inspect
import itertools
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Literal

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import Judges, Rule
from forkpoint.core.contracts.run import Rewind, Run, Wait
from forkpoint.core.contracts.where import PROSE
from forkpoint.core.errors import ConfigError, ForkpointError
from forkpoint.core.formats.thinking import ThinkingFormat
from forkpoint.core.sampling.calls import ToolCall
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.settings import Count
from forkpoint.strategies.repeats import SENTENCE_BREAK

_ENDS = {"line": re.compile(rb"\n"), "sentence": SENTENCE_BREAK}
_LIST_NUMBER = re.compile(rb"\s*\d+\.")
_MOST_UNJUDGED = 8  # pieces, after which the draft waits for the judge


@dataclass(frozen=True, slots=True)
class Piece:
    """What a judge is given."""

    text: str
    """The line, the sentence or the reply, without the whitespace around it. For a call, its arguments."""
    before: str
    """The text of the reply before it."""
    call: ToolCall | None = None


Judge = Callable[[Piece], str | Awaitable[str | None] | None]


@dataclass(slots=True, eq=False)
class _Trial:
    span: range
    """The offsets of the piece."""
    verdict: asyncio.Future[str | None]
    is_shared: bool = False
    """Whether a fork waits for this verdict too, so that it must not be cancelled."""

    @property
    def has_verdict(self) -> bool:
        return self.verdict.done() and not self.verdict.cancelled() and self.verdict.exception() is None

    def __deepcopy__(self, memo: object) -> _Trial:
        self.is_shared = True
        return self


@dataclass(slots=True)
class CheckState:
    ends: list[int] = field(default_factory=lambda: [0])
    """The offset after each piece so far."""
    trials: list[_Trial] = field(default_factory=list)
    """The pieces whose verdicts have not been applied, in the order of the text."""
    failures: Counter[int] = field(default_factory=Counter)
    """How often the piece at each offset has been rejected."""


@dataclass(frozen=True, kw_only=True)
class Check(Rule[CheckState]):
    """Let a function of yours judge each line, sentence, call or reply.

    Example:
        >>> import forkpoint as fp
        >>> from forkpoint.testing import END, ToyBackend, ToyModel
        >>> async def judge(piece):
        ...     return "That is wrong." if piece.text == "2+2=5" else None
        >>> model = ToyModel(lambda text: {END: 1} if text else {"2+2=5": 0.9, "2+2=4": 0.1})
        >>> with fp.connect_blocking(ToyBackend(model)) as llm:
        ...     llm.generate("x", strategy=[Check(judge=judge), "greedy"]).text
        '2+2=4'
    """

    name = "check"
    example = MappingProxyType({"judge": lambda _: None})
    reads_logprobs = False
    skips_quotes = False  # a judge of commands must also see one that the user has named

    judge: Judge
    """Returns None to keep the piece, or a string that says why not."""
    each: Literal["line", "sentence", "call", "reply"] = "line"
    tries: Count = 3
    """How often one piece is drawn, before the reply ends as `rejected`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.judge):
            raise ConfigError('check: judge must be a function, or "module:function" in a profile.')
        where = self.where or self.default_where
        if self.each == "call" and any(not path.startswith("calls") for path in where):
            raise ConfigError("check: with each = 'call', where can name only 'calls' or 'calls.TOOL'.")
        if self.each == "reply" and not PROSE.issuperset(where):
            raise ConfigError("check: with each = 'reply', where can name only 'thinking' and 'answer'.")

    @property
    def needs(self) -> Needs:
        return Needs(prefill=True, fallback="whole_reply", tries=self.tries)

    @property
    def default_where(self) -> tuple[str, ...]:
        return ("calls",) if self.each == "call" else ("answer",)

    @property
    def judges(self) -> Judges:
        if self.each == "call":
            return "calls"
        return "replies" if self.each == "reply" else "strings"

    def start(self) -> CheckState:
        return CheckState()

    def review(self, kept: Kept, run: Run[CheckState]) -> Rewind | Wait | None:
        trials = run.state.trials
        earlier = len(trials)
        for span in self._new_pieces(run, has_ended=False):
            self._begin_trial(span, run)
        if not run.is_seeded:
            return self._apply(run, due=len(trials) - _MOST_UNJUDGED, takes_early=True)
        # A seeded call must not depend on timing, so a verdict is due once the next piece has ended.
        return self._apply(run, due=earlier if len(trials) > earlier else 0, takes_early=False)

    def ending(self, run: Run[CheckState]) -> Rewind | Wait | None:
        for span in self._new_pieces(run, has_ended=True):
            self._begin_trial(span, run)
        return self._apply(run, due=len(run.state.trials), takes_early=False)

    async def review_call(self, call: ToolCall, before: str) -> str | None:
        return await self._ask(Piece(call.arguments, before, call))

    def rewound(self, position: int, own: bool, run: Run[CheckState]) -> None:
        state = run.state
        length = len(run.text)
        for trial in state.trials:
            if trial.span.stop > length and not trial.is_shared:
                trial.verdict.cancel()
        state.trials = [trial for trial in state.trials if trial.span.stop <= length]
        state.ends = [end for end in state.ends if end <= length]
        if not own:
            state.failures = Counter(
                {start: count for start, count in state.failures.items() if start <= length}
            )

    def reach(self, position: int, run: Run[CheckState]) -> int:
        state = run.state
        start = state.trials[0].span.start if state.trials else state.ends[-1]
        return min(position, run.position_of(start))

    def _new_pieces(self, run: Run[CheckState], has_ended: bool) -> Iterator[range]:
        ends = run.state.ends
        text = run.text
        judges_answer = bool(run.path) or "answer" in (self.where or self.default_where)
        for section in run.sections if judges_answer else run.sections[:-1]:
            stop = min(section.stop, run.end)
            start = max(section.start, ends[-1])
            while end := self._end_of_piece(text, start, stop):
                ends.append(end)
                yield range(start, end)
                start = end
            if start < stop and (has_ended or section.stop < run.sections[-1].start):
                ends.append(stop)
                yield range(start, stop)

    def _end_of_piece(self, text: bytes, start: int, stop: int) -> int | None:
        """The offset after the line or the sentence that begins at `start`, if it ends before `stop`."""
        breaks = _ENDS[self.each].finditer(text, start, stop) if self.each in _ENDS else ()
        ends = (found.end() for found in breaks)
        return next((end for end in ends if not _LIST_NUMBER.fullmatch(text, start, end)), None)

    def _piece_length(
        self, start: int, thinking: ThinkingFormat, is_in_thinking: bool, tokens: Sequence[Kept]
    ) -> int:
        """Count the tokens up to the end of the piece that begins at the offset `start` of their text."""
        texts = [kept.token.bytes for kept in tokens if kept.channel != "tool"]
        text = b"".join(texts)
        thought, closer, _ = text.partition(thinking.closer.encode())
        if is_in_thinking:
            text = thought
        elif text.lstrip().startswith(thinking.opener.encode()):  # this time the model has thought first
            start = len(thought + closer)
        first_word = len(text) - len(text[start:].lstrip())
        end = self._end_of_piece(text, first_word, len(text)) or len(text)
        return bisect.bisect_left([0, *itertools.accumulate(map(len, texts))], end)

    def _begin_trial(self, span: range, run: Run[CheckState]) -> None:
        text = run.text_between(span.start, span.stop)[1].strip()
        if text:
            before = run.prefill + run.text_between(0, span.start)[1].lstrip("\n")
            run.state.trials.append(_Trial(span, run.start_task(self._ask(Piece(text, before)))))

    def _apply(self, run: Run[CheckState], due: int, takes_early: bool) -> Rewind | Wait | None:
        """Act on the first `due` verdicts, and with `takes_early` on later ones that have come."""
        trials = run.state.trials
        while trials and (due > 0 or takes_early) and trials[0].has_verdict:
            reason = trials[0].verdict.result()
            if reason is not None:
                return self._reject(trials[0], reason, run)
            del trials[0]
            due -= 1
        has_failed = bool(trials) and takes_early and trials[0].verdict.done()
        if due <= 0 and not has_failed:
            return None

        async def verdict() -> Rewind | None:
            await asyncio.shield(trials[0].verdict)  # raises if the judge has failed
            action = self._apply(run, due, takes_early)
            return await action.verdict() if isinstance(action, Wait) else action

        return Wait(verdict, otherwise=Rewind(_position_of(trials[0].span.start, run)))

    def _reject(self, trial: _Trial, reason: str, run: Run[CheckState]) -> Rewind | None:
        if run.final == run.position:
            run.note("dead_end", "A piece that the judge rejects stands, since a fork had made it final.")
            run.state.trials.remove(trial)
            return None
        failures = run.state.failures
        failures[trial.span.start] += 1
        position = _position_of(trial.span.start, run)
        until = max(position, run.position_of(trial.span.stop - 1)) + 1
        gives_up = failures[trial.span.start] >= self.tries
        start = max(0, trial.span.start - run.offset_of(position))
        is_in_thinking = trial.span.start < run.sections[-1].start
        length = functools.partial(self._piece_length, start, run.format.thinking, is_in_thinking)
        return Rewind(position, gives_up=gives_up, reason=reason, until=until, piece_length=length)

    async def _ask(self, piece: Piece) -> str | None:
        """A plain function runs on the event loop, so a slow judge should be async."""
        try:
            given = self.judge(piece)
            verdict: object = await given if inspect.isawaitable(given) else given
        except Exception as error:
            raise ForkpointError(f"check's judge raised {error!r:.300}.") from error
        if verdict is None or (isinstance(verdict, str) and verdict):
            return verdict
        raise ConfigError(
            f"check's judge returned {verdict!r:.40}. It must return None to keep a piece, or a string that "
            "says why not."
        )


def _position_of(offset: int, run: Run[CheckState]) -> int:
    return min(max(run.position_of(offset), run.final), run.position - 1)
