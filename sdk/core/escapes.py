"""Text from a model or a server, made safe to show."""

import re

_HIDDEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape the characters that could move a terminal's cursor, retitle it or reorder a line."""
    return _HIDDEN.sub(lambda match: ascii(match[0])[1:-1], text)
