"""Tool calls and typed output that are valid whatever the model, by llguidance's token masks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from forkpoint.backends.templates import ANCHORS, spelling_of
from forkpoint.core.errors import BackendError, ConfigError
from forkpoint.core.formats.calls import CallFormat
from forkpoint.core.grammars.calls import call_grammar
from forkpoint.core.grammars.matcher import regex_lark
from forkpoint.core.grammars.notations import Lark
from forkpoint.core.request.tools import ReplyFormat
from forkpoint.core.sampling.tokens import Token, ids_of


class _Vocabulary:
    """A model's vocabulary in the shape that llguidance takes."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, tokens: Sequence[Token], end_id: int) -> None:
        self._tokenizer = tokenizer
        self._tokens = tokens
        self.tokens = [token.bytes or f"<[{id}]>".encode() for id, token in enumerate(tokens)]
        self.special_token_ids = [id for id, token in enumerate(tokens) if not token.bytes]
        self.eos_token_id = end_id

    def __call__(self, text: str) -> list[int]:
        """The ids of text that follows other text, and so has no dummy space."""
        for anchor in ANCHORS:
            ids: list[int] = self._tokenizer.encode(anchor + text, add_special_tokens=False)
            tokens = spelling_of(text, [self._tokens[id] for id in ids])
            if tokens is not None:
                return ids_of(tokens)
        return ids


class Grammars:
    """One model's vocabulary, compiled for llguidance. It calls the tokenizer, so it lives on that thread."""

    def __init__(self, tokenizer: Any, tokens: Sequence[Token]) -> None:
        ends = [id for id, token in enumerate(tokens) if token.is_end]
        if not ends:
            raise ConfigError("This model has no end-of-text token, so it cannot end a call or a schema.")
        wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, tokens, ends[0]))
        self._vocabulary = llguidance.LLTokenizer(wrapper, eos_token=ends)

    def constrain(self, reply: ReplyFormat, calls: CallFormat | None) -> Constraint:
        """Return the constraint for a turn of `calls`, or without `calls` for the reply's schema."""
        # Some families write the JSON of their calls without spaces.
        notation = Lark() if calls else Lark(spacing=(", ", ": "))
        if calls:
            lark = call_grammar(notation, calls, reply)
        elif reply.regex:
            lark = regex_lark(reply.regex)
        else:
            lark = notation.finish(notation.json(reply.schema or {}, {}))
        matcher = llguidance.LLMatcher(
            self._vocabulary, llguidance.LLMatcher.grammar_from_lark(lark), log_level=0
        )
        if matcher.is_error():
            raise ConfigError(
                f"The JSON schema cannot be enforced: {_first_line(matcher)}. Correct or simplify it."
            )
        return Constraint(matcher, self._vocabulary.vocab_size, ", ".join(sorted(notation.unenforced)))


class Constraint:
    """Follows one reply, and says which tokens may come next."""

    def __init__(self, matcher: llguidance.LLMatcher, size: int, relaxed: str) -> None:
        self.relaxed = relaxed
        """What had to be left unenforced, if anything."""
        self._matcher = matcher
        self._size = size
        self._length: int | None = None

    def allowed_after(self, ids: Sequence[int]) -> NDArray[np.bool_]:
        """For each id, whether it may follow. The grammar starts after the `ids` of the first call."""
        if self._length is not None:
            self._matcher.consume_tokens(list(ids[self._length :]))
        self._length = len(ids)
        packed = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        if self._matcher.is_error():
            raise BackendError(f"The schema is too complex to enforce: {_first_line(self._matcher)}.")
        return np.unpackbits(packed, count=self._size, bitorder="little").view(np.bool_)


def _first_line(matcher: llguidance.LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0][:200]
