"""Replacing text in a reply that the backend cannot resume."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, Self

from forkpoint.core.contracts.backend import Ask, Cursor
from forkpoint.core.sampling.step import Draft, Step
from forkpoint.core.sampling.tokens import Channel, Token


class EditedCursor(Cursor):
    """Holds the edited text, while the backend's own cursor reads on in the reply that it is writing.

    The model never sees an edit. It goes on from its own words.
    """

    def __init__(self, original: Cursor) -> None:
        super().__init__(original.prompt_text, original.prompt_ids)
        self._original = original
        self._original_positions = list(range(original.position + 1))
        """For each position in the edited text, where the original cursor stood."""
        self._put_back = b""
        """The model's text that an edit took back only because it shared a token with the replaced text."""
        self._next_token_is_from: Literal["model", "put_back"] | None = None
        for token, channel in zip(original.tokens, original.channels, strict=True):
            super().advance(token, channel)

    @classmethod
    def after_edit(cls, cursor: Cursor, position: int, put_back: bytes) -> EditedCursor:
        """A cursor that keeps `position` tokens. After any inserted tokens, it gives `put_back` again."""
        edited = cursor if isinstance(cursor, EditedCursor) else cls(cursor)
        edited._put_back = put_back + edited._put_back
        edited._keep(position)
        return edited

    async def peek(self, ask: Ask) -> Step:
        """Fetch the next step. No window is remembered, because the model wrote it after other text."""
        return await self.fetch(ask)

    async def fetch(self, ask: Ask) -> Step:
        if self._put_back:
            self._next_token_is_from = "put_back"
            return Step(draft=Draft(Token(self._put_back)))
        self._next_token_is_from = "model"
        return await self._original.fetch(ask)

    def advance(self, token: Token, channel: Channel = "answer") -> None:
        """A token that no fetch came before is inserted text, which the backend must not hear of."""
        if self._next_token_is_from == "model":
            self._original.advance(token, channel)
        elif self._next_token_is_from == "put_back":
            self._put_back = b""
        self._next_token_is_from = None
        self._original_positions.append(self._original.position)
        super().advance(token, channel)

    def rewind(self, position: int) -> None:
        if position < self.position:
            self._original.rewind(self._original_positions[position])
            self._put_back = b""
            self._keep(position)

    def fork(self) -> Self:
        twin = super().fork()
        twin._original = self._original.fork()
        twin._original_positions = self._original_positions.copy()
        return twin

    async def tokenize(self, text: str) -> list[Token]:
        return await self._original.tokenize(text)

    async def release(self) -> None:
        await self._original.release()

    @property
    def attachments(self) -> Mapping[str, Any]:
        return self._original.attachments

    def _keep(self, position: int) -> None:
        super().rewind(position)
        del self._original_positions[position + 1 :]
        self._next_token_is_from = None
