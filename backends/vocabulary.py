"""Each token id's bytes, for byte-level and SentencePiece vocabularies."""

import json
import re
from collections.abc import Callable
from typing import Any

from forkpoint.backends.templates import END_TOKENS
from forkpoint.core.errors import CapabilityError
from forkpoint.core.request.prompt import THINK_CLOSE, THINK_OPEN
from forkpoint.core.sampling.tokens import Token

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


def read_vocabulary(tokenizer: Any, model: Any, size: int, markup: str = "") -> list[Token]:
    """`size` is the width of the logits, which may be padded past the tokenizer's last id.

    Special tokens have no text, except the thinking tags and those in `markup`, which must be read.
    """
    markup += THINK_OPEN + THINK_CLOSE
    to_bytes, added, ends = (
        _piece_reader(tokenizer),
        tokenizer.added_tokens_decoder,
        end_ids(tokenizer, model),
    )
    pieces = {id: piece for piece, id in tokenizer.get_vocab().items()}

    def token(id: int) -> Token:
        if id in ends:
            return Token(b"", id, "end")
        if id not in pieces or (id in added and added[id].special and pieces[id] not in markup):
            return Token(b"", id, "special")
        return Token(to_bytes(pieces[id]), id)

    return [token(id) for id in range(size)]


def end_ids(tokenizer: Any, model: Any) -> set[int]:
    """Configs often name only some of a model's end-of-text tokens, so the usual names count too."""
    special = {it.content: id for id, it in tokenizer.added_tokens_decoder.items() if it.special}
    if "<|return|>" in special:  # gpt-oss, where <|end|> closes a message within the turn
        special.pop("<|end|>", None)
    ids = {special[name] for name in END_TOKENS if name in special}
    for source in (tokenizer, getattr(model, "config", None), getattr(model, "generation_config", None)):
        stated = getattr(source, "eos_token_id", None)
        ids.update([stated] if isinstance(stated, int) else stated or ())
    return ids


def _piece_reader(tokenizer: Any) -> Callable[[str], bytes]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    decoder = backend.decoder if backend else None
    steps = json.dumps(json.loads(decoder.__getstate__())) if decoder else ""
    if '"ByteLevel"' in steps:
        return _byte_level
    if hasattr(tokenizer, "sp_model") or any(name in steps for name in ('"Metaspace"', '"ByteFallback"')):
        return _sentencepiece
    raise CapabilityError(
        f"{type(tokenizer).__name__} is neither byte-level nor SentencePiece, so its tokens' bytes are not "
        "known. Serve this model with vLLM or llama.cpp instead."
    )


def _sentencepiece(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("\u2581", " ").encode()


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
