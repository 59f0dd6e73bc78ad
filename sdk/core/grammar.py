"""Following text through a grammar, byte by byte, with llguidance. It needs no model's tokenizer."""

from __future__ import annotations

import copy
import functools
import json
import re
from collections.abc import Mapping
from typing import Any, Self

import llguidance

from forkpoint.core.errors import ConfigError

_END = 256


class _Bytes:
    """A vocabulary of single bytes, in the shape that llguidance takes."""

    bos_token_id = None
    eos_token_id = _END
    special_token_ids = (_END,)
    tokens = (*(bytes([byte]) for byte in range(_END)), b"<end>")

    def __call__(self, text: str | bytes) -> list[int]:
        return list(text.encode() if isinstance(text, str) else text)


@functools.cache
def _vocabulary() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes()))


def regex_lark(pattern: str) -> str:
    r"""A grammar for text that matches from end to end. \d, \w and \s are ASCII."""
    unanchored = re.sub(r"^\^|(?<!\\)((?:\\\\)*)\$$", r"\1", pattern)
    return f"start: /{llguidance.regex_to_lark(unanchored, 'dws')}/"


def schema_lark(schema: Mapping[str, Any]) -> str:
    """A grammar for JSON on one line. Given free whitespace, a small model can write it for ever."""
    options = {
        "whitespace_flexible": False,
        "item_separator": ", ?",
        "key_separator": ": ?",
    }
    return "start: %json " + json.dumps({**schema, "x-guidance": options})


class Matcher:
    """Where a text stands in a grammar.

    Raises:
        ConfigError: If the grammar cannot be enforced.
    """

    def __init__(self, lark: str) -> None:
        self._matcher = llguidance.LLMatcher(
            _vocabulary(), llguidance.LLMatcher.grammar_from_lark(lark), log_level=0
        )
        self._text = b""
        self._require_no_error()

    def __deepcopy__(self, memo: object) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def move_to(self, text: bytes) -> bool:
        """Stand after `text`, and say whether the grammar allows it. If not, stand after a start of it."""
        if not text.startswith(self._text):
            pairs = enumerate(zip(text, self._text, strict=False))
            shared = text[: next((offset for offset, (new, old) in pairs if new != old), len(text))]
            self._matcher.rollback(len(self._text) - len(shared))
            self._text = shared
        added = text[len(self._text) :]
        if not self.allows(added):
            return False
        self._matcher.consume_tokens(list(added))
        self._require_no_error()
        self._text = text
        return True

    def allows(self, data: bytes) -> bool:
        return not data or self._matcher.validate_tokens(list(data)) == len(data)

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def next_bytes(self) -> bytes:
        """Each byte that may come next."""
        mask = self._matcher.compute_logit_bias()
        self._require_no_error()
        return bytes(byte for byte in range(_END) if mask[byte])

    def forced_bytes(self) -> bytes:
        """The text that must come next, which may be none."""
        return b"" if self._matcher.is_stopped() else self._matcher.compute_ff_bytes()

    def _require_no_error(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().partition("<state>")[0].split())[:300]
            raise ConfigError(f"The constraint cannot be enforced: {cause}. Correct or simplify it.")
