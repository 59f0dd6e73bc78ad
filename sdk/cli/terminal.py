"""Text on its way to a terminal."""

import re
import sys
from collections.abc import Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """A model or a server must not be able to move the cursor, retitle the window or reorder the line."""
    return _CONTROL.sub(lambda match: "\\x0d" if match[0] == "\r" else ascii(match[0])[1:-1], text)


def write(text: str) -> None:
    """To standard output, at once. A pipe gets the text exactly, in UTF-8."""
    if sys.stdout.isatty():
        sys.stdout.buffer.write(printable(text).encode(sys.stdout.encoding, "backslashreplace"))
    else:
        sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "".join(f"{line.rstrip()}\n" for line in lines)
