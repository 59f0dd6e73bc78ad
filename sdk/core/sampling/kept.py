"""A token as a generation keeps it, with the facts of its draw."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import msgspec

from forkpoint.core.sampling.calls import ToolCall
from forkpoint.core.sampling.distribution import Sampling
from forkpoint.core.sampling.tokens import Channel, Token

Origin = Literal[
    "sampled",  # drawn from the rules' distribution
    "chosen",  # one of the model's candidates, picked by a search or a rule
    "inserted",  # text that a rule put there
    "forced",  # the grammar of a call or a schema left no choice
]


class SamplingMask(msgspec.Struct, frozen=True, gc=False):
    """The ids that a token could have been drawn from."""

    packed_ids: bytes
    """The ids in rising order, as little-endian int32."""
    excludes: bool = False
    """Whether the mask is the whole vocabulary less these ids."""


class Kept(msgspec.Struct, frozen=True, gc=False):
    """A token in a generation, with how it got there. A logprob that is not known is None."""

    token: Token
    origin: Origin
    logprob: float | None
    behavior_logprob: float | None
    channel: Channel = "answer"
    labels: Mapping[str, str] | None = None
    top_logprobs: tuple[tuple[Token, float], ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    sampling: Sampling | None = None
    """The plain settings under which the backend drew the token, if nothing else had a say in the draw."""
    sampling_mask: SamplingMask | None = None
    alternatives: tuple[Token, ...] = ()
    """The other likely tokens that the rules allowed, if a rule had rejected a token at this position."""

    @property
    def recorded_logprob(self) -> float | None:
        """`logprob` for a result or a trace, where None speaks for itself and needs no note."""
        return self.logprob


class KeptWithoutLogprob(Kept, frozen=True, gc=True):
    """A token whose logprob the backend withheld. A rule or a search that reads it gets None, and a note."""

    on_read: Callable[[], None] = lambda: None

    @property  # type: ignore[misc]  # the property takes the place of the field
    def logprob(self) -> None:
        self.on_read()

    @property
    def recorded_logprob(self) -> None:
        return None


PieceLength = Callable[[Sequence[Kept]], int]
"""Counts how many of the given tokens make up their first line, sentence, call or reply."""
