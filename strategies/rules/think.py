"""Budget forcing (s1, Muennighoff et al. 2025): a least and a greatest length for thinking.

It needs prefill but no logprobs, and costs one request for each time that it steps in.
"""

from dataclasses import dataclass, field
from types import MappingProxyType

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import Rule
from forkpoint.core.contracts.run import Force, Rewind, Run
from forkpoint.core.errors import ConfigError
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.step import Step
from forkpoint.core.settings import Count, Natural, Text
from forkpoint.core.text.stops import find_stop

_PARAGRAPH_BREAKS = 3  # put in place of stray markers, which needs no logprobs; later ones are excluded


@dataclass(slots=True)
class ThinkState:
    is_open: bool = False
    """Whether the model was thinking before the token under review."""
    was_seen: bool = False
    ended_at: int | None = None
    """The position at which this rule last ended the thinking."""
    nudges: list[int] = field(default_factory=list)
    """The position of each nudge."""
    stray_markers: int = 0
    """How often the model has written a marker in its answer, after this rule had ended the thinking."""


@dataclass(frozen=True, kw_only=True)
class Think(Rule[ThinkState]):
    """Say "Wait" where thinking ends too soon, and end it where it runs too long."""

    name = "think"
    plain_text = ("nudge", "conclusion")
    example = MappingProxyType({"max_tokens": 4})
    reads_text = False
    reads_logprobs = False
    steers_answer = False

    min_tokens: Natural = 0
    max_tokens: Natural | None = None
    nudge: Text = "Wait"
    max_nudges: Count | None = None
    conclusion: str = "\n\n"
    """Follows a forced end, as in "\\n\\nFinal Answer:"."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_tokens is None and not self.min_tokens:
            raise ConfigError("think needs a budget. Set min_tokens, max_tokens or both.")
        if self.max_tokens is not None and self.max_tokens < self.min_tokens:
            raise ConfigError("think: max_tokens is below min_tokens. Swap them.")

    @property
    def needs(self) -> Needs:
        return Needs(prefill=True)

    def start(self) -> ThinkState:
        return ThinkState()

    def force(self, step: Step, run: Run[ThinkState]) -> Force | None:
        self._look(run)
        is_over = self.max_tokens is not None and run.position >= self.max_tokens
        thinking = run.format.thinking
        if not (is_over and run.is_thinking) or run.start_of(thinking.closer, run.position) < run.position:
            return None
        has_thought_again = run.state.ended_at is not None and run.state.ended_at < run.position
        run.state.ended_at = run.position
        if not thinking.has_headers:
            return Force(thinking.end_reasoning + self.conclusion)
        # The next header is the model's to write, since it may name a call. But it may not think on.
        conclusion = self.conclusion.lstrip()
        into_answer = thinking.answer_header + conclusion if conclusion or has_thought_again else ""
        return Force(thinking.end_reasoning + into_answer)

    def review(self, kept: Kept, run: Run[ThinkState]) -> Rewind | None:
        state = run.state
        if self._has_cut_thinking_short(run) and not state.is_open:
            return self._take_back_marker(run)
        has_ended = state.is_open and (kept.token.is_end or not run.is_thinking)
        self._look(run)
        if not has_ended or len(state.nudges) == self.max_nudges:
            return None
        # A server that keeps reasoning apart shows no tag, and a model may end its text without one.
        tag = run.text.rfind(run.format.thinking.closer.encode()) if not kept.token.is_end else -1
        rewind = run.cut(tag, then=self.nudge) if tag >= 0 else Rewind(run.position - 1, then=self.nudge)
        if rewind.position >= self.min_tokens or kept.origin == "inserted":
            return None
        if rewind.position in state.nudges:  # another rule would not have the nudge there
            return None
        state.nudges.append(rewind.position)
        return rewind

    def ending(self, run: Run[ThinkState]) -> None:
        if any(kept.channel == "reasoning" for kept in run.tokens) and not run.state.was_seen:
            run.note("unsteered_reasoning")
        elif self.min_tokens and not run.state.was_seen:
            opener = run.format.thinking.opener
            run.note(
                "ignored_setting", f"think found no thinking to lengthen. Open it with prefill={opener!r}."
            )

    def rewound(self, position: int, own: bool, run: Run[ThinkState]) -> None:
        self._look(run)
        if run.state.ended_at is not None and position <= run.state.ended_at:
            run.state.ended_at = None
        last_kept = position if own else position - 1  # its own rewind has just put a nudge there
        run.state.nudges = [nudge for nudge in run.state.nudges if nudge <= last_kept]

    def reach(self, position: int, run: Run[ThinkState]) -> int:
        thinking = run.format.thinking
        start = run.start_of(thinking.closer, position)
        if self._has_cut_thinking_short(run):
            return min(start, run.start_of(thinking.opener, position))
        return start if start < self.min_tokens else position

    def _has_cut_thinking_short(self, run: Run[ThinkState]) -> bool:
        """A format with headers is left out, because its markers are in order after any message."""
        return run.state.ended_at is not None and not (run.is_thinking or run.format.thinking.has_headers)

    def _take_back_marker(self, run: Run[ThinkState]) -> Rewind | None:
        """A model that was stopped in mid-thought may close the block again, or open another."""
        thinking = run.format.thinking
        open_from = run.offset_of(run.final)
        markers = [thinking.closer.encode(), thinking.opener.encode()]
        offset = find_stop(run.text, markers, run.sections[-1].start, new_from=open_from)
        if offset is None or run.tokens[-1].origin == "inserted":
            return None
        if offset < open_from:  # a fork has made the start of the marker final
            return Rewind(run.final, exclude=True)
        run.state.stray_markers += 1
        if run.state.stray_markers <= _PARAGRAPH_BREAKS:
            return run.cut(offset, then="\n\n")
        return Rewind(run.cut(offset).position, exclude=True)

    def _look(self, run: Run[ThinkState]) -> None:
        run.state.is_open = run.is_thinking
        run.state.was_seen |= run.state.is_open
