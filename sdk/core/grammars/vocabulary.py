"""A backend's tokens, arranged so that a grammar can judge all of them at once."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence

import llguidance

from forkpoint.core.sampling.tokens import Token

END = 256
"""llguidance's id for the end of the text. The ids below it are the bytes, and a backend's tokens follow."""


class _Pieces:
    """The pieces of text, in the shape that llguidance takes."""

    bos_token_id = None
    eos_token_id = END
    special_token_ids = (END,)

    def __init__(self, tokens: Sequence[Token]) -> None:
        self.tokens = [*(bytes([byte]) for byte in range(END)), b"<end>", *(token.bytes for token in tokens)]

    def __call__(self, text: str | bytes) -> list[int]:
        return list(text.encode() if isinstance(text, str) else text)


class Vocabulary:
    """`tokens` holds each token at the index of its id. To compile 128,000 of them takes about a second."""

    def __init__(self, tokens: Sequence[Token] = ()) -> None:
        self.tokens = tokens
        self.compiled = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Pieces(tokens)))
        self.end_ids = [id for id, token in enumerate(tokens) if token.is_end]
        self.ids_by_first_byte: dict[bytes, list[int]] = defaultdict(list)
        for id, token in enumerate(tokens):
            self.ids_by_first_byte[token.bytes[:1]].append(id)


@functools.cache
def only_bytes() -> Vocabulary:
    return Vocabulary()
