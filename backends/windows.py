"""Making a window of the logprobs that a service lists."""

from collections.abc import Sequence

IMPOSSIBLE = -9000.0
"""Services write −9999, −99999 or the lowest float for "no value". Anything below this is that."""


def falling_order(logprobs: Sequence[float]) -> list[int]:
    """The indices of the logprobs that have a value, likeliest first. Ties keep their order."""
    order = [index for index, logprob in enumerate(logprobs) if logprob > IMPOSSIBLE]
    order.sort(key=logprobs.__getitem__, reverse=True)
    return order
