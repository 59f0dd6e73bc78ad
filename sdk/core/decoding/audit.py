"""Fidelity notes and behaviour logprobs, derived from the evidence of a step.

The audit starts from the hooks that must run on a token, and notes whatever the evidence does not show.
"""

from __future__ import annotations

from forkpoint.core.decoding.context import SharedState
from forkpoint.core.decoding.decision import Decision, Evidence, Source
from forkpoint.core.fidelity import NOTES, Note
from forkpoint.core.plan.rules import RulePlan
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling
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
    if decision.source == "draft" and evidence.excluded_in and evidence.excluded_in.unlisted_mass:
        return None  # another draft might have been excluded, which leaves more probability for this one
    return decision.draw_logprob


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
