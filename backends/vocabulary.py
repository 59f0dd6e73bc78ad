"""Each token id's bytes, for byte-level and SentencePiece vocabularies."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

from forkpoint.core.errors import CapabilityError
from forkpoint.core.formats.calls import TAG
from forkpoint.core.sampling.tokens import Token

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_SPACE = "\u2581"  # as SentencePiece writes it


def read_vocabulary(tokenizer: Any, size: int, end_tokens: Collection[str], markup: str) -> list[Token]:
    """`size` is the width of the logits, which may be padded past the tokenizer's last id.

    Special tokens have no text, except those in `markup`, which must be found in a reply.
    """
    pieces = {id: piece for piece, id in tokenizer.get_vocab().items()}
    to_bytes = _piece_reader(tokenizer, pieces.values())
    added = tokenizer.added_tokens_decoder

    def token(id: int) -> Token:
        piece = pieces.get(id)
        if piece in end_tokens:
            return Token(b"", id, "end")
        if piece is None or (id in added and added[id].special and piece not in markup):
            return Token(b"", id, "special", name=piece or "")
        is_tag = id in added and TAG.fullmatch(piece)
        return Token(piece.encode() if is_tag else to_bytes(piece), id)

    return [token(id) for id in range(size)]


def end_pieces(tokenizer: Any, model: Any) -> list[str]:
    """The end-of-text tokens that the configs name, which are often only some of a model's."""
    ids: list[int] = []
    for source in (tokenizer, getattr(model, "config", None), getattr(model, "generation_config", None)):
        stated = getattr(source, "eos_token_id", None)
        ids += [stated] if isinstance(stated, int) else stated or ()
    return [tokenizer.convert_ids_to_tokens(id) for id in ids if id < len(tokenizer)]


def has_dummy_space(tokenizer: Any) -> bool:
    """Whether the tokenizer's own decode drops a space that opens a text."""
    return _SPACE in tokenizer.get_vocab() and bool(tokenizer.convert_tokens_to_string([_SPACE, "a"]) == "a")


def _piece_reader(tokenizer: Any, pieces: Collection[str]) -> Callable[[str], bytes]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    decoder = backend.decoder if backend else None
    steps = json.dumps(json.loads(decoder.__getstate__())) if decoder else ""
    if '"ByteLevel"' in steps:
        return _byte_level
    if hasattr(tokenizer, "sp_model") or any(name in steps for name in ('"Metaspace"', '"ByteFallback"')):
        return _sentencepiece
    if _BYTE_OF.keys() <= set(pieces):  # a class of the model's own, such as Kimi's over tiktoken
        return _byte_level
    raise CapabilityError(
        f"{type(tokenizer).__name__} is neither byte-level nor SentencePiece, so its tokens' bytes are not "
        "known. Serve this model with vLLM or llama.cpp instead."
    )


def _sentencepiece(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace(_SPACE, " ").encode()


def _byte_level(piece: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, piece))
    except KeyError:  # an added token, which is stored as plain text
        return piece.encode()


def _byte_alphabet() -> dict[str, int]:
    """GPT-2's alphabet: a printable byte stands for itself, and the rest follow on from U+0100."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


_BYTE_OF = _byte_alphabet()
