"""Draft and verify: speculative sampling (Leviathan et al. 2023; Chen et al. 2023), with the roles turned.

The server drafts x from q, and the client wants π. Keeping x with probability min(1, π(x)/q(x)), and
otherwise drawing from max(π − q, 0), gives a token that follows π exactly.
"""

import math

import numpy as np

from forkpoint.core.sampling.distribution import (
    NEUTRAL,
    ROUNDING,
    Distribution,
    Sampling,
    Target,
    in_rank_order,
)
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.sampling.step import Draft, Step


def draw(target: Target, step: Step, rng: Rng) -> int:
    """A rank that follows `target`, and that is the draft's as often as possible."""
    x = step.draft.rank if step.draft else None
    if x is not None and target[x] == 1:  # a common step, which needs neither q nor a draw
        return x
    q = draft_distribution(step)
    if q is None:
        return rng.pick(np.asarray(target))  # exact too, and agrees with a draft less often
    if x is not None and accepts(target[x], q._probability(x), rng):
        return x
    residual = np.maximum(np.asarray(target) - q.probabilities[: len(target)], 0.0)
    return rng.pick(residual if residual.any() else np.asarray(target))  # empty only where π = q, by rounding


def accepts(target: float, draft: float, rng: Rng) -> bool:
    return target > 0 and (target >= draft or rng.chance(target / draft))


def draft_distribution(step: Step) -> Distribution | None:
    """q, where it follows exactly from the listed logprobs."""
    sampling = step.draft.sampling if step.draft else None
    if sampling is None or sampling.has_penalty or not step.tokens:
        return None
    is_cut_within_window = sampling.temperature == 0 or 0 < sampling.top_k <= len(step.tokens)
    if is_cut_within_window or _is_min_p_within(step, sampling) or not step.unlisted_mass:
        return sampling.apply(step.distribution())
    if sampling == NEUTRAL:
        return step.with_lumped_tail()
    # Only at temperature 1 is the mass of a nucleus known without the whole vocabulary.
    if sampling.changed() == {"top_p"} and 1 - step.unlisted_mass >= sampling.top_p:
        lumped = step.with_lumped_tail()
        size = lumped.nucleus_size(sampling.top_p, in_rank_order(len(lumped.weights)))
        return lumped.without_ranks(range(size, len(lumped.weights)))
    return None


def _is_min_p_within(step: Step, sampling: Sampling) -> bool:
    """Whether min-p has cut the last listed token, and so all that are not listed."""
    gap = step.logprobs.item(-1) - step.logprobs.item(0)
    return sampling.min_p > 0 and gap / sampling.temperature < math.log(sampling.min_p * ROUNDING)


def draft_logprob(step: Step, draft: Draft) -> float | None:
    """ln q of the drafted token, if it is known exactly."""
    if draft.behavior_logprob is not None or draft.sampling is None:
        return draft.behavior_logprob
    if draft.sampling == NEUTRAL:
        return draft.logprob
    if draft.sampling.temperature == 0:
        return 0.0
    q = draft_distribution(step)
    if q is None or draft.rank is None:
        return None
    probability = q._probability(draft.rank)
    return math.log(probability) if probability > 0 else None
