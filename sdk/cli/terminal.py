"""Text on its way to a terminal."""

import itertools
import sys
from collections.abc import Sequence

from forkpoint.core.escapes import printable


def write(text: str) -> None:
    """Write text to standard output at once. A pipe gets the exact text, in UTF-8."""
    if sys.stdout.isatty():
        sys.stdout.buffer.write(printable(text).encode(sys.stdout.encoding, "backslashreplace"))
    else:
        sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def table(rows: Sequence[Sequence[str]]) -> str:
    """A row's last cell takes the room that it needs, so a short row can end in a long one."""
    columns = itertools.zip_longest(*(row[:-1] for row in rows), fillvalue="")
    widths = [max(map(len, column)) for column in columns]
    lines = ("  ".join([*map(str.ljust, row[:-1], widths), row[-1]]) for row in rows)
    return "".join(f"{line.rstrip()}\n" for line in lines)
