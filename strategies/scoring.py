"""A user's own measure of a text."""

import inspect
import math
from collections.abc import Awaitable, Callable
from typing import SupportsFloat

from forkpoint.core.errors import ConfigError
from forkpoint.core.results.sample import Sample

Scorer = Callable[[str], float | Awaitable[float]]


def check_function(what: str, given: object) -> None:
    if not (given is None or callable(given)):
        raise ConfigError(f"{what} must be a function, and so can be given only in Python.")


def text_with_calls(sample: Sample) -> str:
    """The answer, and after it each tool call on a line of its own, as name(arguments)."""
    calls = [f"{call.name}({call.arguments})" for call in sample.tool_calls]
    return "\n".join(filter(None, [sample.text, *calls]))


async def apply(scorer: Scorer, text: str) -> float:
    """A plain function runs on the event loop, so a slow one should be async."""
    given = scorer(text)
    score = await given if inspect.isawaitable(given) else given
    if not isinstance(score, SupportsFloat) or not float(score) < math.inf:
        raise ConfigError(f"The score function returned {score!r:.40}. It must give a number, or -inf.")
    return float(score)
