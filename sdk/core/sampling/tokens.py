"""Tokens, as a backend offers them and as a generation keeps them."""

import builtins
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Literal

import msgspec

from forkpoint.core.sampling.calls import ToolCall

if TYPE_CHECKING:
    from forkpoint.core.sampling.distribution import Sampling

Channel = Literal["answer", "reasoning", "tool"]

Origin = Literal[
    "sampled",  # drawn from the rules' distribution
    "chosen",  # one of the model's candidates, picked by a search or a rule
    "inserted",  # text that a rule put there
    "forced",  # the grammar of a call or a schema left no choice
]


class Token(msgspec.Struct, frozen=True, gc=False):
    """A piece of output. It is bytes, since one character can span several tokens."""

    bytes: builtins.bytes
    id: int | None = None
    kind: Literal["text", "special", "end"] = "text"
    resumable: bool = True
    """False if the backend can go on from this token only when it drafted the token itself."""
    name: str = ""
    """How a special token is spelled, such as "<|im_start|>". No reply shows the name."""
    rest_of_character: builtins.bytes = b""
    """For a drafted part of a character that is not `resumable`: the bytes from here to the character's end.

    Such parts can look alike. This field lets a rule judge, and exclude, the whole character at once.
    """

    @property
    def text(self) -> str:
        """The whole characters in this token."""
        return self.bytes.decode(errors="ignore")

    @property
    def is_end(self) -> bool:
        return self.kind == "end"


class SamplingMask(msgspec.Struct, frozen=True, gc=False):
    """The ids that a token could have been drawn from."""

    packed_ids: builtins.bytes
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
    sampling: "Sampling | None" = None
    """The plain settings under which the backend drew the token, if nothing else had a say in the draw."""
    sampling_mask: SamplingMask | None = None
    alternatives: tuple[Token, ...] = ()
    """Where a rule has rejected a token: the likely others that the rules would have allowed."""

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


def ids_of(tokens: Iterable[Token]) -> list[int]:
    """For a backend whose tokens all have one."""
    return [token.id for token in tokens if token.id is not None]


def is_whole(data: bytes) -> bool:
    """Whether `data` consists of whole UTF-8 characters."""
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def ends_inside_character(data: bytes) -> bool:
    """Whether the last character of `data` still lacks bytes."""
    for present, byte in enumerate(reversed(data[-3:]), 1):
        if byte < 0x80:
            return False
        if byte >= 0xC0:
            return present < (2 if byte < 0xE0 else 3 if byte < 0xF0 else 4)
    return False
