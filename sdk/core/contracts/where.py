"""A rule's `where`: the parts of a reply that it applies to, as dotted paths."""

import re
from collections.abc import Sequence

from forkpoint.core.errors import ConfigError

PROSE = frozenset({"thinking", "answer"})
EVERYWHERE = ("thinking", "answer", "calls")

_PATH = re.compile(r"thinking|(answer|calls)(\.[^.]+)*")


def checked_where(given: str | Sequence[str], title: str) -> tuple[str, ...]:
    paths = (given,) if isinstance(given, str) else tuple(given)
    if not (paths and all(map(_PATH.fullmatch, paths))):
        raise ConfigError(
            f"{title}: where = {given!r:.80} is not allowed. List some of 'thinking', 'answer' and "
            "'calls', or "
            "narrow one, as in 'calls.write_file.content' or 'answer.summary'."
        )
    return paths


def covers(where: Sequence[str], path: str) -> bool:
    """Whether the path is one of `where`, or lies below one."""
    return any(f"{path}.".startswith(f"{each}.") for each in where)


def reaches_into(where: Sequence[str], path: str) -> bool:
    """Whether `where` covers the path or anything below it."""
    return covers(where, path) or any(covers([path], each) for each in where)
