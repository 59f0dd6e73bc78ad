"""The things that a step can come to."""

from __future__ import annotations

from typing import Literal

import msgspec

from forkpoint.core.contracts.rule import AnyRule
from forkpoint.core.decoding.tool_gate import ToolGate
from forkpoint.core.fidelity import Note
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token

Source = Literal[
    "backend",  # its draft, taken as it is
    "drawn",  # here, from the rules' target
    "marker",  # here, with the model's own chance of beginning a tool call
    "chosen",  # by a search or a rule
    "inserted",  # as part of a rule's text
    "fallback",  # from the model alone, since the rules left nothing
]


NOT_FETCHED = Step(withheld="partial_window")
"""Stands for the step of a pending token, for which the backend is asked only if something reads it."""


class Emit(msgspec.Struct, frozen=True):
    """Add a token."""

    token: Token
    source: Source
    step: Step
    logprob: float | None
    """The model's raw value."""
    draw_logprob: float | None = None
    """ln of the product of the draws that led to it at this step, if all of them are known."""


class Insert(msgspec.Struct, frozen=True):
    """Have the backend tokenize this text. Each of its tokens then comes back through `decide`."""

    text: str


class Refetch(msgspec.Struct, frozen=True):
    """Ask the backend about the same position again."""

    ranks: int | None = None
    """For a window this wide. None asks for a fresh draft."""


class Redraws(msgspec.Struct, frozen=True):
    """The failures to get past one place."""

    position: int
    failures: int
    later: Redraws | None = None
    """Those at a later place, from which the text was taken back to before this one."""


class Backtrack(msgspec.Struct, frozen=True):
    """Keep the first `position` tokens."""

    position: int
    gate: ToolGate | None
    by: AnyRule | None = None
    then: str = ""
    """Text to go on with."""
    forbid: Token | None = None
    """A token that must not come there again."""
    redraws: Redraws | None = None
    """Set if the text is drawn again for want of an exclusion."""
    gives_up: bool = False
    """Whether the reply ends there, since `by` objects to what followed."""


class Edit(msgspec.Struct, frozen=True):
    """Replace the text from `position` on, and go on reading the reply that the backend is writing."""

    position: int
    gate: ToolGate | None
    by: AnyRule
    then: str
    rest: bytes
    """The model's own text, which follows `then` again."""


class BeginCall(msgspec.Struct, frozen=True):
    """The tokens from `position` on came as prose, and are the start of a tool call. They stay."""

    position: int
    gate: ToolGate


class Commit(msgspec.Struct, frozen=True):
    """Make the first `final` tokens final, and go on."""

    final: int
    gate: ToolGate | None


class Finish(msgspec.Struct, frozen=True):
    reason: FinishReason


Decision = Emit | Insert | Refetch | Backtrack | Edit | BeginCall | Commit | Finish


class Audit(msgspec.Struct, frozen=True):
    """How a decision differs from the one that full logits would have led to."""

    notes: tuple[Note, ...] = ()
    behavior_logprob: float | None = None
