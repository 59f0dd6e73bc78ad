"""Making a window of the logprobs that a service lists."""

from collections.abc import Callable, Sequence

from forkpoint.core.errors import BackendError
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.tokens import Token

Window = Sequence[tuple[int, float]]
"""Ids, each with its logprob."""

IMPOSSIBLE = -9000.0
"""Services write −9999, −99999 or the lowest float for "no value". Anything below this is that."""


def falling_order(logprobs: Sequence[float]) -> list[int]:
    """The indices of the logprobs that have a value, likeliest first. Ties keep their order."""
    order = [index for index, logprob in enumerate(logprobs) if logprob > IMPOSSIBLE]
    order.sort(key=logprobs.__getitem__, reverse=True)
    return order


def scored_tokens(
    ids: Sequence[int],
    logprobs: Sequence[float | None],
    windows: Sequence[Window | None],
    token_of: Callable[[int], Token],
) -> list[Kept]:
    """Build the result of `Backend.score_tokens` from the logprob and window of each id but the first."""
    known = [logprob for logprob in logprobs if logprob is not None and logprob > IMPOSSIBLE]
    if not len(known) == len(windows) == len(ids) - 1:
        raise BackendError(f"The server scored {len(known)} of {len(ids) - 1} tokens. Check its log.")
    scored = [Kept(token_of(ids[0]), "inserted", None, None)]
    for id, logprob, window in zip(ids[1:], known, windows, strict=True):
        ranked = sorted(window or (), key=lambda listed: -listed[1])
        top = tuple((token_of(listed_id), value) for listed_id, value in ranked if value > IMPOSSIBLE)
        scored.append(Kept(token_of(id), "inserted", logprob, None, top_logprobs=top))
    return scored
