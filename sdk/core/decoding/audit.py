"""Fidelity notes and behaviour logprobs, derived from the evidence of a step.

The audit starts from the hooks that must run on a token, and notes whatever the evidence does not show.
"""

from __future__ import annotations

import numpy as np

from forkpoint.core.decoding.context import SharedState
from forkpoint.core.decoding.decision import Decision, Evidence, Source
from forkpoint.core.fidelity import NOTES, Note
from forkpoint.core.plan.rules import RulePlan
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling
from forkpoint.core.sampling.kept import SamplingMask
from forkpoint.core.sampling.masks import mask_of_draft, mask_of_target, mask_of_tokens
from forkpoint.core.sampling.rng import Floats
from forkpoint.core.sampling.step import ALL, ESTIMATED_RANKS, Step

REQUIRED_HOOKS: dict[Source, frozenset[str]] = {
    "chosen": frozenset({"exclude"}),
    "inserted": frozenset({"exclude"}),
    "draft": frozenset({"exclude", "force"}),
    "constrained": frozenset(),
    "reserved": frozenset({"exclude", "force"}),
    "drawn": frozenset({"exclude", "force", "reshape"}),
    "dead_end": frozenset(),
}
"""For each kind of steered token, the hooks that must have run before it is kept."""

_UNSEEN_REASONING = Note(
    "unsteered_reasoning", "The server sends reasoning apart, where no rule can read it."
)


def audit_token(decision: Decision, evidence: Evidence, plan: RulePlan, shared: SharedState) -> list[Note]:
    """How the token falls short of the one that the rules would have decided from full logits."""
    step = decision.step
    source = decision.source
    notes = []
    if shared.kept_ranks and source != "trial":
        notes += _audit_alternatives(decision, shared)
    if source == "unsteered" and decision.token.bytes.strip() and not plan.only_samples(shared.unsteered):
        notes.append(NOTES["unsteered_output"])
    if source not in REQUIRED_HOOKS:
        return notes

    skips_reshape = source == "draft" and step.tokens and not plan.trusts_drafts
    if skips_reshape or not plan.hooks & REQUIRED_HOOKS[source] <= evidence.hooks_run:
        notes.append(NOTES["unsteered_output"])
    if source == "dead_end":
        notes.append(NOTES["dead_end"])
    if step.channel == "reasoning" and plan.reads_text:
        notes.append(_UNSEEN_REASONING if step.tokens else NOTES["unsteered_reasoning"])
    return notes


def audit_windows(evidence: Evidence, plan: RulePlan) -> list[Note]:
    """What the hooks that did run were not given."""
    notes = [NOTES["lost_mass"]] if evidence.lost_mass else []
    # The notes `lost_mass` and `estimated_entropy` already say that a rule's ranks were not all listed.
    is_explained = evidence.lost_mass or (evidence.read_estimate and plan.target_ranks != ALL)
    for step in evidence.short_windows.values():
        if not (step.tokens and is_explained):
            notes.append(short_window_note(step))
    return notes


def short_window_note(step: Step) -> Note:
    """The note for reading more of a step than the backend gave."""
    return NOTES["partial_window" if step.tokens else step.withheld]


def behavior_logprob(decision: Decision, evidence: Evidence) -> float | None:
    """The token's logprob given the tokens before it. None unless every draw on the way is known."""
    if evidence.used_rng:
        return None
    return None if _hides_exclusions(decision, evidence) else decision.draw_logprob


def plain_sampling(decision: Decision, evidence: Evidence) -> Sampling | None:
    """The settings from which the token's behaviour logprob and its mask follow, given its window."""
    return None if evidence.used_rng or _hides_exclusions(decision, evidence) else decision.sampling


def sampling_mask(decision: Decision, evidence: Evidence) -> SamplingMask | None:
    """The ids that the token could have been drawn from, after every cut and exclusion. None if not known."""
    step = decision.step
    if decision.source == "inserted":
        return mask_of_tokens([decision.token])
    if _hides_exclusions(decision, evidence):
        return None
    if decision.draw_logprob is not None:
        if evidence.target is not None:
            target = np.asarray(evidence.target)
            return mask_of_target(target if evidence.markers is None else target + evidence.markers, step)
        if step.draft and step.draft.sampling_mask and decision.source != "reserved":
            return step.draft.sampling_mask
    return mask_of_draft(step, step.draft) if step.draft and decision.sampling else None


def _hides_exclusions(decision: Decision, evidence: Evidence) -> bool:
    """Another draft might have been excluded, which would leave more probability for this one."""
    asked = evidence.excluded_in
    return decision.source == "draft" and asked is not None and asked.unlisted_mass > 0


def plain_target(step: Step, sampling: Sampling) -> Floats:
    """The listed tokens' probabilities under plain settings. Unlisted ranks are estimated."""
    if sampling == NEUTRAL:
        return step.probabilities
    return sampling.apply(step.distribution(ESTIMATED_RANKS)).probabilities[: len(step.tokens)]


def _audit_alternatives(decision: Decision, shared: SharedState) -> list[Note]:
    """The search and the caller may read the alternatives that are kept with a token."""
    step = decision.step
    if step.lacks(shared.search_ranks):
        return [short_window_note(step)]
    is_drawn_text = decision.source not in ("inserted", "exempt")
    if shared.top_logprobs and is_drawn_text and not step.tokens and step.withheld == "no_logprobs":
        return [NOTES["no_logprobs"]]
    return []
