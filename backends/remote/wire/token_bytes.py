"""Finding the bytes of tokens that are only part of a character, on a server that decodes ids to text.

Such a token decodes to U+FFFD. So it is decoded again between tokens whose single bytes are known, and that
complete its first and its last character. What remains of the text without those bytes is the token.
"""

import itertools
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence

from forkpoint.core.errors import BackendError

Encode = Callable[[str], Awaitable[Sequence[int]]]
DecodeEach = Callable[[Sequence[Sequence[int]]], Awaitable[list[str]]]

_CONTINUATION_BYTES = 64
# Unassigned characters of four bytes, which a vocabulary spells byte by byte. Some lack a lead byte or two.
# Each has a low and a high continuation byte, because some lead bytes take only the one or the other.
_SPELLED_OUT = [
    bytes([lead, low, high, low]) for low, high in [(0x87, 0xB7), (0x8E, 0xA2)] for lead in (0xF3, 0xF1, 0xF2)
]


async def find_partial_bytes(
    texts: Sequence[str], encode: Encode, decode_each: DecodeEach
) -> dict[int, bytes]:
    """The bytes of each id whose text has U+FFFD. It is empty if the vocabulary has no tokens of one byte."""
    partial = {id: text for id, text in enumerate(texts) if "\ufffd" in text}
    has_single_bytes = list(partial.values()).count("\ufffd") >= _CONTINUATION_BYTES
    byte_ids = await _find_byte_ids(partial, encode) if has_single_bytes else None
    if not byte_ids:
        return {}

    trials = [(id, *ends) for id, text in partial.items() for ends in _ends_to_try(text, *byte_ids)]
    decoded = await decode_each(
        [
            [*map(byte_ids.__getitem__, before), id, *map(byte_ids.__getitem__, after)]
            for id, before, after in trials
        ]
    )
    # A token that no ends complete is U+FFFD itself, or a byte that no text has. Either shows as U+FFFD.
    found = {id: text.encode() for id, text in partial.items()}
    for (id, before, after), text in zip(trials, decoded, strict=True):
        data = text.encode()
        if "\ufffd" not in text and data.startswith(before) and data.endswith(after):
            found[id] = data[len(before) : len(data) - len(after)]
    return found


async def _find_byte_ids(partial: Mapping[int, str], encode: Encode) -> dict[int, int] | None:
    """The ids of a lead byte, a low continuation byte and a high one, in that order."""
    for character in _SPELLED_OUT:
        try:
            ids = [id for id in await encode(character.decode()) if id in partial]
        except BackendError as error:
            if error.status not in range(400, 429):
                raise
            return None  # the server refuses unassigned characters
        if len(ids) == len(character) and ids[1] == ids[3] and all(partial[id] == "\ufffd" for id in ids):
            return dict(zip(character, ids, strict=True))
    return None


def _ends_to_try(text: str, lead: int, low: int, high: int) -> Iterator[tuple[bytes, bytes]]:
    """Each stray continuation byte gives one U+FFFD, and so does an unfinished last character."""
    strays = len(text) - len(text.lstrip("\ufffd"))
    counts = {strays, strays - 1} if strays == len(text) else {strays}
    befores = [bytes([lead, low, low][: 4 - count]) if count else b"" for count in counts if count <= 3]
    afters = [b""]
    if text.endswith("\ufffd"):
        afters += [bytes([first, low, low][:count]) for first in (low, high) for count in (1, 2, 3)]
    return itertools.product(befores, afters)
