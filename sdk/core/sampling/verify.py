"""Draft and verify: speculative sampling (Leviathan et al. 2023; Chen et al. 2023), with the roles turned.

The server drafts x from q, and the client wants π. Keeping x with probability min(1, π(x)/q(x)), and
otherwise drawing from max(π − q, 0), gives a token that follows π exactly.
"""

import math

import numpy as np

from forkpoint.core.sampling.distribution import NEUTRAL, Distribution, in_rank_order
from forkpoint.core.sampling.rng import Floats, Rng
from forkpoint.core.sampling.step import Step


def draw(target: Floats, step: Step, rng: Rng) -> int:
    """A rank that follows `target`, and that is the draft's as often as possible."""
    x = step.draft.rank if step.draft else None
    if x is not None and target[x] == 1:  # a common step, which needs neither q nor a draw
        return x
    q = draft_probabilities(step)
    if q is None:
        return rng.pick(target)  # exact too, and agrees with a draft less often
    if x is not None and accepts(target[x], q[x], rng):
        return x
    residual = np.maximum(target - q, 0.0)
    return rng.pick(residual if residual.any() else target)  # empty only by rounding, where π = q


def accepts(target: float, draft: float, rng: Rng) -> bool:
    return target > 0 and (target >= draft or rng.chance(target / draft))


def draft_probabilities(step: Step) -> Floats | None:
    """q over the window, where it follows exactly from the listed logprobs."""
    sampling = step.draft.sampling if step.draft else None
    if sampling is None or sampling.repetition_penalty != 1 or not step.tokens:
        return None
    if sampling == NEUTRAL:
        return step.probabilities
    if step.unlisted_mass and sampling.temperature > 0 and not 0 < sampling.top_k <= len(step.tokens):
        return None
    listed = Distribution(step.tokens, step.probabilities, in_rank_order(len(step.tokens)))
    return sampling.apply(listed).probabilities


def draft_logprob(step: Step) -> float | None:
    """ln q of the drafted token, if it is known exactly."""
    assert step.draft is not None
    _, logprob, rank, sampling, given = step.draft
    if given is not None or sampling is None:
        return given
    if sampling == NEUTRAL:
        return logprob
    if sampling.temperature == 0:
        return 0.0
    q = draft_probabilities(step)
    return math.log(q[rank]) if q is not None and rank is not None and q[rank] > 0 else None
