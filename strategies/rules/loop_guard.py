"""A reply that starts to repeat itself is taken back to where the repeat began.

It needs neither logprobs nor prefill. With both it goes on there with another token, with prefill alone it
draws again, and without prefill it ends the reply, so that nothing more is billed. A tool call that would
only repeat the calls before it is taken back too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import RefusedCall, Rule
from forkpoint.core.contracts.run import Rewind, Run
from forkpoint.core.contracts.where import EVERYWHERE, covers
from forkpoint.core.request.prompt import Message
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.settings import Natural, Text
from forkpoint.strategies.repeated_calls import cycle_at_end
from forkpoint.strategies.repeats import Loop, Repeats

_TRIES_AT_A_TURN = 4
_SPECIAL_TOKENS = 12  # in a row; as many as the copies of a word that make a loop


@dataclass(slots=True)
class LoopGuardState:
    repeats: Repeats
    escapes: int = 0


@dataclass(frozen=True, kw_only=True)
class LoopGuard(Rule[LoopGuardState]):
    """Step out of a loop, or end the reply where it began."""

    name = "loop_guard"
    reads_logprobs = False
    gives_up_as = "repetition"
    plain_text = ("exempt_tools",)

    copies: Annotated[int, Meta(ge=2, le=64)] = 4
    """How many times running the same sentence is a loop. The reader sees fewer."""
    max_escapes: Natural = 8
    """How often to step out of a loop in one reply. The next one ends it."""
    repeated_calls: Annotated[int, Meta(ge=1, le=64)] = 2
    """After this many equal calls with equal results, one more is taken back.

    So is a short cycle of calls.
    """
    exempt_tools: Text | Sequence[Text] = ()
    """The tools that may be called again and again, such as one that waits."""

    @property
    def needs(self) -> Needs:
        return Needs(prefill=True, fallback="cut")  # a window is asked for only where a token is excluded

    @property
    def default_where(self) -> tuple[str, ...]:
        return EVERYWHERE

    def refuses_call(self, messages: Sequence[Message]) -> RefusedCall | None:
        cycle = cycle_at_end(messages, self.repeated_calls)
        exempt = [self.exempt_tools] if isinstance(self.exempt_tools, str) else self.exempt_tools
        if not cycle or any(call.name in exempt for call in cycle):
            return None
        name, arguments, _ = cycle[0]
        if not covers(self.where or EVERYWHERE, f"calls.{name}"):
            return None
        reason = f"It repeats a call to {name} that has given the same result each time. Do something else."
        return RefusedCall(name, arguments, reason, _TRIES_AT_A_TURN)

    def start(self) -> LoopGuardState:
        return LoopGuardState(Repeats(self.copies))

    def review(self, kept: Kept, run: Run[LoopGuardState]) -> Rewind | None:
        if kept.token.kind == "special" and _ends_in_special_tokens(run):
            return self._escape(run.position - 1, run)
        run.state.repeats.is_file = run.path.startswith("calls")
        return self._rewind(run.state.repeats.find(run.text), run)

    def ending(self, run: Run[LoopGuardState]) -> Rewind | None:
        return self._rewind(run.state.repeats.find(run.text, has_ended=True), run)

    def rewound(self, position: int, own: bool, run: Run[LoopGuardState]) -> None:
        run.state.repeats.truncate(len(run.text))
        if own:
            run.state.escapes += 1

    def reach(self, position: int, run: Run[LoopGuardState]) -> int:
        end = run.offset_of(position)
        start = run.state.repeats.open_from(run.text, end)
        return min(position, run.position_of(start)) if start < end else position

    def _rewind(self, loop: Loop | None, run: Run[LoopGuardState]) -> Rewind | None:
        if loop is None or run.final == run.position:
            return None
        return self._escape(_position_of(loop, run), run)

    def _escape(self, position: int, run: Run[LoopGuardState]) -> Rewind:
        gives_up = run.state.escapes >= self.max_escapes
        return Rewind(
            position, exclude=True, gives_up=gives_up, reason="It repeats the same text over and over."
        )


def _ends_in_special_tokens(run: Run[LoopGuardState]) -> bool:
    """Special tokens have no text, so a loop of them shows only in the tokens."""
    last = run.tokens[-_SPECIAL_TOKENS:]
    return len(last) == _SPECIAL_TOKENS and all(kept.token.kind == "special" for kept in last)


def _position_of(loop: Loop, run: Run[LoopGuardState]) -> int:
    """A server's chunk may hold the end of the good text too. It stays, unless it holds the whole repeat."""
    position = run.position_of(loop.start)
    holds_good_text = bool(run.text[run.offset_of(position) : loop.start].strip())
    if holds_good_text and run.offset_of(position + 1) < loop.end:
        position = run.position_of(run.offset_of(position + 1))
    return min(max(position, run.final), run.position - 1)
