"""Text on its way to a terminal."""

import sys
from collections.abc import Sequence

from forkpoint.core.escapes import printable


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
