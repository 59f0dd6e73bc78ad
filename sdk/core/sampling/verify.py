"""Draft and verify: speculative sampling (Leviathan et al. 2023; Chen et al. 2023), with the roles turned.

The server drafts x from q, and the client wants π. Keeping x with probability min(1, π(x)/q(x)), and
otherwise drawing from max(π − q, 0), gives a token that follows π exactly.
"""

import numpy as np

from forkpoint.core.sampling.rng import Floats, Rng
from forkpoint.core.sampling.step import Step


def draw(target: Floats, step: Step, rng: Rng) -> int:
    """A rank that follows `target`, and that is the draft's as often as possible."""
    x = step.draft.rank if step.draft else None
    if x is not None and target[x] == 1:  # a common step, which needs neither q nor a draw
        return x
    q = step.draft_probabilities()
    if q is None:
        return rng.pick(target)  # exact too, and agrees with a draft less often
    if x is not None and accepts(target[x], q[x], rng):
        return x
    residual = np.maximum(target - q, 0.0)
    return rng.pick(residual if residual.any() else target)  # empty only by rounding, where π = q


def accepts(target: float, draft: float, rng: Rng) -> bool:
    return target > 0 and (target >= draft or rng.chance(target / draft))
