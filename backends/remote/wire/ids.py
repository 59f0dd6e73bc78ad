"""Reading a reply that gives token ids. The ids are the authority, so every token is a step of its own."""

from __future__ import annotations

from collections.abc import Sequence

from forkpoint.backends.remote.wire.entries import Entry, text_only_step, to_step, without_window
from forkpoint.backends.remote.wire.events import Event, Steps
from forkpoint.backends.remote.wire.request import DraftRequest
from forkpoint.core.errors import BackendError
from forkpoint.core.formats.calls import TAG
from forkpoint.core.sampling.tokens import Token


class IdSteps:
    """Makes steps of entries. The server's text shows only which tokens it hides, and where it stopped.

    The text also spells tokens whose own bytes are not known. Only an unusual vocabulary has any.
    """

    def __init__(self, request: DraftRequest) -> None:
        self._request = request
        self._unspelled: list[Entry] = []
        self._their_text = b""
        self._has_ended = False

    def feed(self, entries: Sequence[Entry], text: str, has_stopped: bool) -> list[Event]:
        """`text` is what these entries add to the reply."""
        if text and len(entries) == 1 and not self._unspelled:
            self._require_known(entries[0].token)
        tokens = [self._settled(entry.token, text, has_stopped and entry is entries[-1]) for entry in entries]
        unknown = [index for index, token in enumerate(tokens) if not token.resumable]
        if self._request.window_only or not (unknown or self._unspelled):
            events: list[Event] = [*self._steps(entries, tokens)]
        else:
            start = 0 if self._unspelled else unknown[0]
            stop = unknown[-1] + 1 if unknown else 0
            self._unspelled += entries[start:stop]
            self._their_text += (
                text.encode().removeprefix(_bytes(tokens[:start])).removesuffix(_bytes(tokens[stop:]))
            )
            events = [*self._steps(entries[:start], tokens[:start])]
            if tokens[stop:] or has_stopped:
                events += [self._spelled(), *self._steps(entries[stop:], tokens[stop:])]

        self._has_ended |= bool(tokens) and tokens[-1].is_end
        if has_stopped and not self._has_ended:  # the server did not list the token that it stopped at
            events.append([text_only_step(Token(b"", kind="end"), "unverified_end", self._request)])
        return events

    def _require_known(self, token: Token) -> None:
        """A fault may have passed for the end of the vocabulary, and the token would then lose its text."""
        if token.id is not None and token.id >= self._request.dialect.vocabulary:
            raise BackendError(
                f"The server wrote the token {token.id}, which it had not listed. Connect anew."
            )

    def _settled(self, token: Token, text: str, is_last: bool) -> Token:
        if is_last and not (token.bytes and text.encode().endswith(token.bytes)):
            return Token(b"", token.id, "end")
        is_tag = token.bytes.startswith((b"<", b"[")) and TAG.fullmatch(token.text)
        if is_tag and token.text not in text and token.text not in self._request.dialect.markup:
            return Token(b"", token.id, "special", name=token.text)  # such as <s>
        return token

    def _steps(self, entries: Sequence[Entry], tokens: Sequence[Token]) -> list[Steps]:
        return [[to_step(entry, token, self._request)] for entry, token in zip(entries, tokens, strict=True)]

    def _spelled(self) -> Steps:
        """The last of the unspelled tokens gets the bytes of all."""
        entries, data = self._unspelled, self._their_text
        self._unspelled, self._their_text = [], b""
        tokens = [
            Token(b"", entry.token.id, resumable=False, rest_of_character=data) for entry in entries[:-1]
        ]
        (first,), *rest = self._steps(entries, [*tokens, Token(data, entries[-1].token.id)])
        return [first, *(without_window(step, "split_character") for (step,) in rest)]


def _bytes(tokens: Sequence[Token]) -> bytes:
    return b"".join(token.bytes for token in tokens)
