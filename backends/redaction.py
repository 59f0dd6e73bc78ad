"""Keeping credentials out of messages. Some servers quote the key, or the whole request, that they refuse."""

from __future__ import annotations

import functools
import html.entities
import re
from collections.abc import Mapping
from typing import Any

SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|sig", re.IGNORECASE)
KEY_LIKE = re.compile(
    r"(?:sk|pk|hf|gsk|xai|csk|fw|tml)[-_][\w-]{12,}|(?=.*\d)(?=.*[A-Za-z])[\w-]*[^\W_]{20}[\w-]*"
)
"""Text that is a key by its looks, wherever it stands."""

_SHORTEST = 4  # under a secret's name; any other value must be twice as long to be taken for one
_TELLING_PART = 16  # characters; a server may cut what it quotes
_MOST_SECRETS = 64
_PUBLIC_HEADERS = ("accept", "content-", "user-agent", "x-stainless-", "x-title", "http-referer")


def without_keys(text: str) -> str:
    """Hide keys in a message that quotes a user's input, where a key may have been put by mistake."""
    return re.sub(r"[\w-]+", lambda word: "[key]" if KEY_LIKE.fullmatch(word[0]) else word[0], text)


class Secrets:
    """The latest ones, since a client may fetch a new key for each request."""

    def __init__(self) -> None:
        self._known: dict[str, None] = {}

    def add(self, secret: str) -> None:
        if len(secret) >= _SHORTEST and secret not in self._known:
            self._known[secret] = None
            if len(self._known) > _MOST_SECRETS:
                del self._known[next(iter(self._known))]

    def add_fields(self, fields: Mapping[str, str]) -> None:
        """Headers or a query. A gateway may want its key under any name."""
        for name, value in fields.items():
            is_named = SECRET_NAME.search(name) is not None
            if is_named or (
                len(value) >= 2 * _SHORTEST and not name.startswith(_PUBLIC_HEADERS) and "version" not in name
            ):
                self.add(value.rpartition(" ")[2])
            if name == "cookie":
                for cookie in value.split(";"):
                    self.add(cookie.partition("=")[2])

    def add_body(self, body: Mapping[str, Any]) -> None:
        for name, value in body.items():
            if isinstance(value, Mapping):
                self.add_body(value)
            elif isinstance(value, str) and (SECRET_NAME.search(str(name)) or KEY_LIKE.fullmatch(value)):
                self.add(value)

    def redact(self, text: str) -> str:
        for secret in sorted(self._known, key=len, reverse=True):
            text = _quoted(secret).sub("[redacted]", text)
        return text


@functools.lru_cache(maxsize=_MOST_SECRETS)
def _quoted(secret: str) -> re.Pattern[str]:
    """The secret, or a long start or end of it, with any of its characters escaped."""
    characters = [_escapes_of(character) for character in secret]
    forms = ["".join(characters)]
    if len(secret) > _TELLING_PART:
        more = r"[\w+/=%.-]"
        forms.append("".join(characters[:_TELLING_PART]) + f"(?:{more}|\\\\+[/u])*")
        forms.append("".join(characters[-_TELLING_PART:]))
    return re.compile("|".join(forms), re.IGNORECASE)


@functools.cache
def _escapes_of(character: str) -> str:
    """A pattern for the character's escapes in JSON at any depth, in a URL, or in HTML."""
    code = ord(character)
    entities = [
        re.escape(f"&{name}")
        for name, text in html.entities.html5.items()
        if text == character and name.endswith(";")
    ]
    forms = [
        re.escape(character) if character.isalnum() else rf"\\{{0,8}}{re.escape(character)}",
        rf"\\{{1,8}}(?:u{code:04x}|x{code:02x})",
        rf"%(?:25)?{code:02x}",
        rf"&#0*{code};",
        rf"&#x0*{code:x};",
        *entities,
    ]
    return f"(?:{'|'.join(forms)})"
