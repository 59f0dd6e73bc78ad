"""How a list of rules will run on a backend."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from forkpoint.core.contracts.backend import Capabilities, Fallback, Needs
from forkpoint.core.contracts.rule import AnyRule
from forkpoint.core.contracts.where import PROSE
from forkpoint.core.errors import CapabilityError
from forkpoint.core.fidelity import NOTES, Note
from forkpoint.core.plan.declarations import Declaration, declaration_of
from forkpoint.core.request.tools import ReplyFormat
from forkpoint.core.sampling.distribution import COUNT_PENALTIES, NEUTRAL, Sampling
from forkpoint.core.sampling.samplers import Sampler, samplers_of
from forkpoint.core.sampling.step import ALL

RewindMethod = Literal["resume", "redraw"] | Fallback
"""How a rule's rewinds are carried out on a backend, from the best method to the worst.

resume   Go back and continue by prefill. If the rule asks for it, exclude the token that stood there.
redraw   Go back and draw again, because no token can be excluded without logprobs.

Without prefill, the method is the rule's `Fallback`.
"""

IDEAL_BACKEND = Capabilities(attention=True, enforces="all")
"""A backend that has all that a rule can need, and that applies every common setting itself."""

_DEFAULT_HINT = Sampling(top_k=20)
_SAMPLER_RANKS = 20  # beside a server's own samplers, for the few steps that are drawn in the client
_UNSHAPED_RANKS = 20  # for the steps outside the `where` of a rule that reshapes


class UnsupportedStrategyError(CapabilityError):
    """The backend lacks something essential. `capabilities` lets the client name what would run."""

    def __init__(self, message: str, capabilities: Capabilities | None = None) -> None:
        self.capabilities = capabilities or Capabilities()
        super().__init__(f"{message} {self.capabilities.advice}".strip())


@dataclass(frozen=True, slots=True)
class RulePlan:
    rules: Sequence[AnyRule]
    declarations: Sequence[Declaration]
    hooks: frozenset[str]
    """The hooks that any of the rules has. They must all run on each steered token."""
    sampling: Sampling
    """The settings that the backend drafts with."""
    trusts_drafts: bool
    """True if the backend's drafts already follow the rules. Otherwise the client verifies each token."""
    native: Sampling | None
    """Plain settings that do all of the rules' reshaping, if there are any."""
    needs: Needs
    """What the backend must have."""
    ranks: int
    """The window to ask for at every step, if the backend has logprobs."""
    target_ranks: int
    """The window that a draw in the client reads, before exclusions, at a step that the rules reshape."""
    rewind_methods: frozenset[RewindMethod]
    redraws_earlier_tokens: bool
    """Whether a redraw may take back a few more tokens than a rule asked for, which delays streaming."""
    reads_text: bool
    reads_logprobs: bool
    avoid: tuple[str, ...]
    """Texts for the backend to bias against, where no token can be excluded."""
    samplers: Sequence[Sampler] = ()
    """The chain of the server's own samplers, if that does the reshaping."""
    draft_constraint: ReplyFormat | None = None
    """The grammar of a rule, if the backend can enforce it until another rule first rewinds."""
    ignored_settings: tuple[str, ...] = ()
    notes: Sequence[Note] = ()
    """What the backend cannot give these rules, as far as that is known before any request."""

    @property
    def is_greedy(self) -> bool:
        """Whether the backend would write the same text again."""
        return self.trusts_drafts and (self.sampling.temperature == 0 or self.sampling.top_k == 1)

    @property
    def intervenes(self) -> bool:
        """Whether a rule can overrule a token that the backend drew."""
        return any(rule.intervenes for rule in self.rules)

    @property
    def has_mask(self) -> bool:
        return any(each.is_masked for each in self.declarations)

    def is_lost_in_part(self, sampling: Sampling) -> bool:
        """Whether a required call or typed output, drawn under `sampling`, misses a rule meant for it."""
        unscoped = [each for each in self.declarations if each.steers_answer and each.rule.where is None]
        has_other_settings = self.native not in (None, NEUTRAL, sampling) and any(
            each.native for each in unscoped
        )
        return has_other_settings or any(each.ignores_fields for each in unscoped)

    def only_samples(self, sampling: Sampling | None) -> bool:
        """Whether the rules do no more to an answer than the backend does under `sampling`."""
        if self.native is None or self.native not in (NEUTRAL, sampling):
            return False
        return all(
            each.hooks <= {"reshape"}
            for each in self.declarations
            if each.steers_answer and "answer" in each.prose
        )


def plan_rules(rules: Sequence[AnyRule], capabilities: Capabilities = IDEAL_BACKEND) -> RulePlan:
    """Find the cheapest way to run the rules on a backend.

    Raises:
        UnsupportedStrategyError: If the rules cannot run on the backend at all.
    """
    plan = _first_plan(rules, capabilities)
    if plan.native is None:
        plan = _with_verification(plan)
        samplers = _server_samplers(plan.declarations)
        if samplers and capabilities.runs_samplers and capabilities.runs_samplers(samplers):
            plan = _with_server_samplers(plan, samplers)
    if capabilities.lacks(plan.needs):
        raise _unsupported(plan, capabilities)
    if plan.trusts_drafts and capabilities is not IDEAL_BACKEND:
        plan = _with_supported_settings(plan, capabilities)
    notes = _notes(plan, capabilities)
    return replace(plan, notes=notes) if notes else plan


def rewind_method(declaration: Declaration, capabilities: Capabilities) -> RewindMethod:
    """The best method that this backend has for the rule's rewinds."""
    fallback = declaration.fallback
    if fallback is None:
        return "resume"  # the rule cannot do without prefill, so a backend that lacks it is refused
    if not capabilities.resumes:
        return fallback
    return "resume" if capabilities.ranks or fallback == "edit" else "redraw"


def unsupported_settings(sampling: Sampling, capabilities: Capabilities) -> tuple[str, ...]:
    return tuple(sorted(sampling.changed() - capabilities.settings))


def without_settings(sampling: Sampling, names: Iterable[str]) -> Sampling:
    return replace(sampling, **{name: getattr(NEUTRAL, name) for name in names})


def ignored_setting_notes(names: Iterable[str]) -> list[Note]:
    return [
        Note("ignored_setting", f"The backend cannot apply {name}, so it was left out.") for name in names
    ]


def _first_plan(rules: Sequence[AnyRule], capabilities: Capabilities) -> RulePlan:
    """The plan in which the backend does the reshaping with plain settings."""
    declarations = [declaration_of(rule) for rule in rules]
    if capabilities.masks_tokens:
        declarations = [each.masked() for each in declarations]
    reshaping = [each for each in declarations if "reshape" in each.hooks]
    if not reshaping:
        native: Sampling | None = NEUTRAL
    elif len(reshaping) == 1:
        native = reshaping[0].native
    else:
        native = None  # two rules do not reduce to one set of settings

    methods = [(each, rewind_method(each, capabilities)) for each in declarations]
    # A rule needs nothing for reshaping that the backend does, or for rewinds that a fallback replaces.
    needs = _required_by(
        each
        for each, method in methods
        if method == "resume" and ("reshape" not in each.hooks or each.window)
    )
    can_exclude = capabilities.ranks and capabilities.resumes
    uses_bias = capabilities.biases_tokens and not can_exclude
    return RulePlan(
        rules=rules,
        declarations=declarations,
        hooks=frozenset(hook for each in declarations for hook in each.hooks),
        sampling=native or NEUTRAL,
        trusts_drafts=True,
        native=native,
        needs=needs,
        ranks=max([needs.ranks, *(each.window for each in declarations)]),
        # With no rule to reshape, the target is the model's whole distribution.
        target_ranks=max(_required_by(reshaping).ranks, 1) if reshaping else ALL,
        rewind_methods=frozenset(method for _, method in methods),
        redraws_earlier_tokens=any(
            method == "redraw" and each.fallback != "auto" for each, method in methods
        ),
        reads_text=any(each.reads_text for each in declarations),
        reads_logprobs=any(each.reads_logprobs for each in declarations),
        avoid=tuple(text for rule in rules for text in rule.avoids) if uses_bias else (),
    )


def _with_verification(plan: RulePlan) -> RulePlan:
    """Return the plan in which the client verifies each of the backend's drafts."""
    hints = [hint for rule in plan.rules if (hint := rule.draft_hint)]
    needs = _required_by(plan.declarations) | Needs(ranks=1, prefill=True)
    is_narrowed = any("reshape" in each.hooks and each.prose != PROSE for each in plan.declarations)
    return replace(
        plan,
        sampling=hints[-1] if hints else _DEFAULT_HINT,
        trusts_drafts=False,
        needs=needs,
        ranks=max(plan.ranks, needs.ranks, _UNSHAPED_RANKS if is_narrowed else 0),
    )


def _with_server_samplers(plan: RulePlan, samplers: Sequence[Sampler]) -> RulePlan:
    """Return the plan in which the server's own samplers do the rules' reshaping."""
    others = [each for each in plan.declarations if "reshape" not in each.hooks]
    bounded = [each.needs.ranks for each in plan.declarations if each.needs.ranks < ALL]
    return replace(
        plan,
        sampling=NEUTRAL,
        trusts_drafts=True,
        samplers=samplers,
        needs=replace(plan.needs, all_logits=_required_by(others).all_logits),
        ranks=max([_SAMPLER_RANKS, *bounded, *(max(each.needs.ranks, each.window) for each in others)]),
    )


def _with_supported_settings(plan: RulePlan, capabilities: Capabilities) -> RulePlan:
    """Apply in the client the settings that the backend lacks. If that cannot be done, leave them out."""
    unsupported = unsupported_settings(plan.sampling, capabilities)
    # A server counts only the tokens of one request, so it would forget them at each rewind.
    counts_tokens = not COUNT_PENALTIES.isdisjoint(plan.sampling.changed())
    forgets_counts = counts_tokens and capabilities.ranks < ALL and plan.intervenes
    if not (unsupported or forgets_counts):
        return plan
    verified = _with_verification(plan)
    # A repetition penalty needs logits, so the client could not apply it either.
    if unsupported != ("repetition_penalty",) and not capabilities.lacks(verified.needs):
        return verified
    return replace(plan, sampling=without_settings(plan.sampling, unsupported), ignored_settings=unsupported)


def _server_samplers(declarations: Sequence[Declaration]) -> list[Sampler] | None:
    """The chain that does all of the rules' reshaping, if there is one that plain settings cannot express."""
    reshaping = [each for each in declarations if "reshape" in each.hooks]
    if all(each.native for each in reshaping):
        return None
    chain: list[Sampler] = []
    for each in reshaping:
        stages = samplers_of(each.native) if each.native else each.server_samplers
        if stages is None or each.rule.intervenes:
            return None
        chain += stages
    return chain


def _notes(plan: RulePlan, capabilities: Capabilities) -> list[Note]:
    """Whole replies and redraws change which replies come at all. An edit or a cut is noted if it happens."""
    notes = []
    if plan.needs.attention and not capabilities.attention:
        notes.append(NOTES["no_attention"])
    if "whole_reply" in plan.rewind_methods:
        notes.append(NOTES["whole_reply"])
    fallbacks = [each.needs.fallback for each in plan.declarations]
    if "redraw" in plan.rewind_methods and "whole_reply" in fallbacks:
        notes.append(NOTES["redrawn"])
    return notes + ignored_setting_notes(plan.ignored_settings)


def _unsupported(plan: RulePlan, capabilities: Capabilities) -> UnsupportedStrategyError:
    """The error names only the rules that are at fault."""
    at_fault = []
    for each in plan.declarations:
        is_left_to_backend = plan.trusts_drafts and each.native
        if each.fallback is None and not is_left_to_backend and capabilities.lacks(each.required):
            at_fault.append(each.rule)
    names = " + ".join(rule.title() for rule in at_fault or plan.rules)
    missing = " and ".join(capabilities.lacks(plan.needs))
    return UnsupportedStrategyError(f"{names} needs {missing}, which this backend lacks.", capabilities)


def _required_by(declarations: Iterable[Declaration]) -> Needs:
    return functools.reduce(operator.or_, (each.required for each in declarations), Needs())
