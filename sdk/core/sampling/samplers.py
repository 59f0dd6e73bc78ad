"""Samplers that some servers have themselves, and that a rule can hand its work to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from forkpoint.core.sampling.distribution import Sampling
from forkpoint.core.sampling.rng import Floats

LONGEST_REPEAT = 50
"""The length in tokens past which a repeat adds no more to the penalty of `dry`."""

_IN_ORDER = (
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "temperature",
    "min_p",
    "top_k",
    "top_p",
)


class Sampler(NamedTuple):
    """One stage of a server's chain, by the name and the settings that Forkpoint has for it."""

    name: str
    settings: Mapping[str, Any]


Correction = Floats | Literal["redraw"] | None
"""What to do about a draft that a server's sampler drew, where that is not quite the rule.

None       The two agree at this step, so the draft stands.
Floats     For each listed token, a probability to take it with. Otherwise the draft stands.
"redraw"   The draft is of no use.
"""


def adaptive_sharpness(entropy: Any) -> Any:
    """The inverse temperature of Veličković et al. 2024, for an entropy in nats or an array of them."""
    return -0.037 * entropy**4 + 0.481 * entropy**3 - 2.3 * entropy**2 + 4.917 * entropy - 1.791


def samplers_of(sampling: Sampling) -> list[Sampler]:
    """A stage for each setting that has an effect."""
    changed = sampling.changed()
    return [Sampler(name, {name: getattr(sampling, name)}) for name in _IN_ORDER if name in changed]
