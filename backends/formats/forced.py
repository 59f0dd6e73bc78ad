"""Which tokens of a reply a server's grammar left no choice about. No server says.

The reply is followed here through a grammar for the same calls, schema or regular expression.
"""

from __future__ import annotations

from contextlib import suppress

from forkpoint.core.errors import ConfigError
from forkpoint.core.formats.calls import CallFormat
from forkpoint.core.grammars.calls import call_grammar
from forkpoint.core.grammars.matcher import Matcher, regex_lark, schema_lark
from forkpoint.core.grammars.notations import Lark
from forkpoint.core.request.tools import ReplyFormat
from forkpoint.core.sampling.tokens import Token


class ForcedText:
    """A token counts as forced if its text is, however else the tokenizer might have cut that."""

    def __init__(self, reply: ReplyFormat, calls: CallFormat | None) -> None:
        if calls:
            lark = call_grammar(Lark(), calls, reply)
        else:
            lark = regex_lark(reply.regex) if reply.regex else schema_lark(reply.schema or {})
        self._written = b""
        self._matcher: Matcher | None = None
        """Our grammar. It is None once the server's has allowed more, and no token then counts as forced."""
        with suppress(ConfigError):
            self._matcher = Matcher(lark)

    def take(self, token: Token) -> bool:
        """Go past the token, and say whether it was forced."""
        matcher = self._matcher
        if matcher is None:
            return False
        try:
            if token.is_end:
                return not matcher.next_bytes()
            is_forced = bool(token.bytes) and matcher.forced_bytes().startswith(token.bytes)
            for byte in (bytes([value]) for value in token.bytes):
                if matcher.move_to(self._written + byte):
                    self._written += byte
                elif not byte.isspace():  # servers let a model indent its JSON
                    self._matcher = None
                    break
        except ConfigError:
            self._matcher = None
            return False
        return is_forced
