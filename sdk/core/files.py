"""Text files as editors and shells save them."""

import codecs
import io
from typing import IO


def decoded(binary: IO[bytes], errors: str = "strict") -> io.TextIOWrapper:
    """UTF-8 or, by its byte order mark, UTF-16, with any line ends. `binary` must be able to seek."""
    is_wide = binary.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    binary.seek(0)
    return io.TextIOWrapper(binary, "utf-16" if is_wide else "utf-8-sig", errors)


def decode(data: bytes) -> str:
    return decoded(io.BytesIO(data)).read()
