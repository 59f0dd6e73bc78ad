"""Which tokens of a reply a server's grammar left no choice about. No server says.

The reply is followed here, byte by byte, through a grammar for the same calls or schema.
"""

from __future__ import annotations

import functools
from contextlib import suppress

from forkpoint.backends.formats.masks import Constraint, Grammars
from forkpoint.core.errors import BackendError, ConfigError
from forkpoint.core.formats.calls import CallFormat
from forkpoint.core.request.tools import ReplyFormat
from forkpoint.core.sampling.tokens import Token

_END = 256
_WHITESPACE = b" \t\r\n"


class ForcedText:
    """A token counts as forced if its text is, however else the tokenizer might have cut that."""

    def __init__(self, reply: ReplyFormat, calls: CallFormat | None) -> None:
        self._written: list[int] = []
        self._constraint: Constraint | None = None
        """None where the server's grammar takes more than this one. Any token may then be a choice."""
        with suppress(ConfigError):
            self._constraint = _byte_grammars().constrain(reply, calls, has_free_spaces=True)

    def take(self, token: Token) -> bool:
        """Go past the token, and say whether it was forced."""
        forced = [self._take_byte(byte) for byte in ([_END] if token.is_end else token.bytes)]
        return bool(forced) and all(forced)

    def _take_byte(self, byte: int) -> bool:
        if self._constraint is None:
            return False
        try:
            allowed = self._constraint.allowed_after(self._written)
        except BackendError:
            self._constraint = None
            return False
        if allowed[byte]:
            self._written.append(byte)
            return int(allowed.sum()) == 1
        if byte == _END or byte not in _WHITESPACE:  # servers let a model indent its JSON
            self._constraint = None
        return False


class _Bytes:
    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(text.encode())


@functools.cache
def _byte_grammars() -> Grammars:
    return Grammars(
        _Bytes(), [*(Token(bytes([byte]), byte) for byte in range(_END)), Token(b"", _END, "end")]
    )
