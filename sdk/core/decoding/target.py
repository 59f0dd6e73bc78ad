"""From the rules' reshaping to π, the distribution that a token is drawn from."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from forkpoint.core.decoding.decision import Emit
from forkpoint.core.decoding.evidence import Evidence
from forkpoint.core.decoding.plan import Plan
from forkpoint.core.decoding.rule_set import RuleSet
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling, Target
from forkpoint.core.sampling.rng import Floats
from forkpoint.core.sampling.step import ALL, ESTIMATED_RANKS, Step
from forkpoint.core.sampling.tokens import Token


def rules_target(
    step: Step, excluded: Collection[Token], ranks: int, rules: RuleSet, refused: Collection[Token] = ()
) -> Target | None:
    """π over the window, or None if the rules leave nothing to draw.

    Args:
        excluded: Taken out before the rules reshape, so that a top-k fills their places.
        ranks: How many the rules read.
        refused: Taken out afterwards, which is the same as drawing again whenever one of them comes.
    """
    distribution = step.distribution(ESTIMATED_RANKS if ranks == ALL else ranks)
    if excluded:
        distribution = distribution.without(*excluded)
    distribution = rules.reshape(distribution, step)
    if refused:
        distribution = distribution.without(*refused)

    listed = distribution._listed()
    rules.evidence.lost_mass = listed.lost_mass
    if step.lacks(ranks):
        rules.evidence.short_windows["reshape"] = step
    return listed.probabilities


def plain_target(step: Step, sampling: Sampling) -> Floats:
    """The listed tokens' probabilities under plain settings. Unlisted ranks are estimated."""
    if sampling == NEUTRAL:
        return step.probabilities
    return sampling.apply(step.distribution(ESTIMATED_RANKS)).probabilities[: len(step.tokens)]


def traced_target(emit: Emit, evidence: Evidence, plan: Plan) -> Floats | None:
    """π over the window, for a trace, if it is known."""
    step = emit.step
    if emit.source == "drawn":
        return None if evidence.target is None else np.asarray(evidence.target)
    if emit.source != "backend" or not step.tokens or step.draft is None:
        return None
    sampling = step.draft.sampling or (plan.sampling if plan.binding and not plan.samplers else None)
    if sampling is None or sampling.has_penalty:
        return None
    return plain_target(step, sampling)
