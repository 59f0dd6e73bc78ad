"""Tokens, as a backend offers them."""

import builtins
from collections.abc import Iterable
from typing import Literal

import msgspec

Channel = Literal["answer", "reasoning", "tool"]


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
    """If this is a drafted part of a character and not `resumable`, the bytes up to the character's end.

    Such parts can look alike. This field lets a rule judge, and exclude, the whole character at once.
    """

    @property
    def text(self) -> str:
        """The whole characters in this token."""
        return self.bytes.decode(errors="ignore")

    @property
    def is_end(self) -> bool:
        return self.kind == "end"


def ids_of(tokens: Iterable[Token]) -> list[int]:
    """The ids of the tokens, on a backend whose tokens all have ids."""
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
