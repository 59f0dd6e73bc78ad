"""Which lines of a call quote the user or a tool's result.

Rules leave those alone, so that edits still apply.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from contextlib import suppress

from forkpoint.core.request.prompt import Message
from forkpoint.core.sampling.calls import strings_in


class Quotes:
    def __init__(self, messages: Sequence[Message]) -> None:
        self._messages = messages
        self._found_at = 0

    @functools.cached_property
    def _source(self) -> bytes:
        texts = []
        for message in self._messages:
            if message["role"] in ("user", "tool"):
                texts.append(message["content"])
                with suppress(ValueError, RecursionError):  # a tool may have returned a file inside JSON
                    texts += strings_in(json.loads(message["content"]))
        return "\n".join(texts).encode(errors="replace")

    def has(self, line: bytes) -> bool:
        """Whether the line, or the start of one, stands word for word in the messages."""
        words = line.strip().lstrip(b"+-").strip()  # a patch puts a sign before the line that it quotes
        is_path = b"/" in words and len(words.split()) == 1
        return self._contains(words) or (is_path and all(map(self._contains, words.split(b"/"))))

    def count(self, line: bytes) -> int:
        return self._source.count(line.strip())

    def _contains(self, text: bytes) -> bool:
        """A line grows token by token, so the place of the last find is tried first."""
        found = self._found_at if self._source.startswith(text, self._found_at) else self._source.find(text)
        self._found_at = max(found, 0)
        return found >= 0
