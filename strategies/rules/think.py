"""Budget forcing (s1, Muennighoff et al. 2025): a least and a greatest length for a <think> block.

It needs prefill but no logprobs, and costs one request for each time that it steps in.
"""

from dataclasses import dataclass, field
from types import MappingProxyType

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import Rule
from forkpoint.core.contracts.run import Force, Rewind, Run
from forkpoint.core.errors import ConfigError
from forkpoint.core.request.prompt import THINK_CLOSE
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Kept
from forkpoint.core.settings import Count, Natural, Text


@dataclass(slots=True)
class ThinkState:
    is_open: bool = False
    """As it was before the token under review."""
    was_seen: bool = False
    nudges: list[int] = field(default_factory=list)
    """Their positions."""


@dataclass(frozen=True, kw_only=True)
class Think(Rule[ThinkState]):
    """Say "Wait" where thinking ends too soon, and end it where it runs too long."""

    name = "think"
    plain_text = ("nudge", "conclusion")
    example = MappingProxyType({"max_tokens": 4})
    reads_text = False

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
        if is_over and run.is_thinking and run.start_of(THINK_CLOSE, run.position) == run.position:
            return Force(THINK_CLOSE + self.conclusion)
        return None

    def review(self, kept: Kept, run: Run[ThinkState]) -> Rewind | None:
        state = run.state
        has_ended = state.is_open and (kept.token.is_end or not run.is_thinking)
        self._look(run)
        if not has_ended or len(state.nudges) == self.max_nudges:
            return None
        # A server that keeps reasoning apart shows no tag, and a model may end its text without one.
        tag = run.text.find(THINK_CLOSE.encode())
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
            run.note(
                "ignored_setting",
                "think found no thinking block to lengthen. Open one with prefill='<think>'.",
            )

    def rewound(self, position: int, own: bool, run: Run[ThinkState]) -> None:
        self._look(run)
        last_kept = position if own else position - 1  # its own rewind has just put a nudge there
        run.state.nudges = [nudge for nudge in run.state.nudges if nudge <= last_kept]

    def reach(self, position: int, run: Run[ThinkState]) -> int:
        start = run.start_of(THINK_CLOSE, position)
        return start if start < self.min_tokens else position

    def _look(self, run: Run[ThinkState]) -> None:
        run.state.is_open = run.is_thinking
        run.state.was_seen |= run.state.is_open
