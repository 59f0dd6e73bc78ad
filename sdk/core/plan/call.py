"""The plan of one call: a pure function of its strategy, its prompt, its options and the backend."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from forkpoint.core.contracts.backend import Capabilities, Needs
from forkpoint.core.contracts.rule import STEP_HOOKS, AnyRule
from forkpoint.core.errors import CapabilityError, nearest_name
from forkpoint.core.fidelity import Note
from forkpoint.core.formats.schemas import properties_of
from forkpoint.core.plan.constraints import format_for
from forkpoint.core.plan.declarations import Declaration, declaration_of
from forkpoint.core.plan.rules import (
    IDEAL_BACKEND,
    RulePlan,
    ignored_setting_notes,
    plan_rules,
    unsupported_settings,
    without_settings,
)
from forkpoint.core.request.options import Options
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.request.tools import ReplyFormat
from forkpoint.core.sampling.distribution import Sampling


class SearchDeclaration(Protocol):
    """The part of a `Search` that planning reads."""

    @property
    def needs(self) -> Needs: ...
    @property
    def watches(self) -> int: ...
    def title(self) -> str: ...
    def runs_on(self, offered: Capabilities) -> bool: ...
    def rules_for(self, rules: Sequence[AnyRule]) -> Sequence[AnyRule]: ...


@dataclass(frozen=True)
class Call:
    """What the caller asked for."""

    search: SearchDeclaration
    rules: Sequence[AnyRule]
    prompt: Prompt
    options: Options
    thinks_first: bool | None = None
    """Whether the model can think before a required call or typed output. Only its rendered prompt tells."""

    @functools.cached_property
    def ideal(self) -> RulePlan:
        """The plan of the rules on a backend that lacks nothing."""
        return plan_rules(_active_rules(self, runs_search=not _skips_search(self)))


@dataclass(frozen=True, slots=True)
class CallPlan:
    call: Call
    """The call, with a constraint that the backend enforces moved from its rules into its prompt."""
    capabilities: Capabilities
    rules: RulePlan
    search: Literal["run", "fall_back", "skip"]
    """Whether the search runs, uses its own fallback, or gives way to independent samples."""
    unsteered: Sampling
    """The settings for tool calls and typed output, and for the model's choice to make a call."""
    is_steered: bool
    """False if nothing reads or changes the backend's tokens, so that a reply can be taken as it comes."""
    only_judges_reply: bool
    """True if the backend cannot resume, and the rules only keep or drop the reply that it writes."""
    notes: Sequence[Note]

    @property
    def sampling(self) -> Sampling | None:
        """The plain settings of every token of the reply. None if there are no such settings."""
        reply = self.call.prompt.format
        native = self.rules.native and without_settings(self.rules.native, self.rules.ignored_settings)
        if reply.is_prose:
            return native
        reshapes_fields = any(
            each.fields and "reshape" in each.hooks and not each.native for each in self.declarations
        )
        is_plain = not reshapes_fields and (
            self.unsteered == native or (reply.is_constrained and not self.call.thinks_first)
        )
        return self.unsteered if is_plain else None

    @property
    def declarations(self) -> list[Declaration]:
        """The declarations of all the rules, those that apply only to calls or typed output included."""
        return [declaration_of(rule) for rule in _rules_beside_search(self.call)]


def plan_call(call: Call, capabilities: Capabilities) -> CallPlan:
    """Decide where each rule runs.

    Raises:
        CapabilityError: If the backend cannot serve the call.
    """
    call = _with_enforced_constraint(call, capabilities)
    capabilities = _usable(call, capabilities)
    search = call.search
    reply = call.prompt.format
    search_mode: Literal["run", "fall_back", "skip"] = "run"
    if _skips_search(call):
        search_mode = "skip"
    elif not search.runs_on(capabilities):
        search_mode = "fall_back"

    rules = plan_rules(_active_rules(call, runs_search=search_mode == "run"), capabilities)
    rules = _with_draft_constraint(rules, call.prompt, capabilities)
    unsteered = _plain_sampling(_rules_beside_search(call) if reply.is_constrained else call.rules, call)
    notes = [*_notes_on_constrained_reply(call), *_notes_on_misspelt_paths(call), *rules.notes]
    if call.prompt.drops_reasoning:
        notes.append(Note("ignored_setting", "A prefill is only text, so its reasoning was left out."))
    if not reply.is_prose:
        notes += ignored_setting_notes(unsupported_settings(unsteered, capabilities))

    search_needs = Needs() if search_mode == "skip" else search.needs
    is_steered = rules.native is None or rules.intervenes or search_needs != Needs()
    if not reply.is_constrained:
        is_steered = is_steered or rules.native != unsteered or call.options.top_logprobs > 0
    forks_midway = search_mode == "run" and search.needs.prefill
    backend_draws_all = rules.native == unsteered and rules.hooks.isdisjoint({"exclude", "force"})
    only_judges_reply = backend_draws_all and not (capabilities.resumes or forks_midway)
    return CallPlan(call, capabilities, rules, search_mode, unsteered, is_steered, only_judges_reply, notes)


def needs_to_verify(call: Call, claimed: Capabilities) -> Needs:
    """The capabilities that the plan would rely on, so that a backend probes those and no others."""
    call = _with_enforced_constraint(call, claimed)
    options = call.options
    plan = call.ideal
    needs = plan.needs | Needs(options.top_logprobs, prefill=bool(call.prompt.prefill))
    if not _skips_search(call):
        needs |= call.search.needs | Needs(call.search.watches)
    if any(each.needs.prefill and each.rule.intervenes for each in plan.declarations):
        needs |= Needs(prefill=True)

    # To record logprobs under sampler settings, it must be known whether the settings alter them.
    records_logprobs = (options.logprobs or plan.reads_logprobs) and plan.sampling.changed()
    may_exclude = any(each.fallback not in (None, "edit") for each in plan.declarations)
    if records_logprobs or may_exclude or options.trace or plan.ranks:
        needs |= Needs(ranks=1)
    if claimed.ranks and unsupported_settings(plan.sampling, claimed) and claimed is not IDEAL_BACKEND:
        needs |= Needs(prefill=True)  # to apply those settings in the client
    return needs


def _with_enforced_constraint(call: Call, capabilities: Capabilities) -> Call:
    """Leave a lone constraint to a backend that can enforce it, which then costs one request.

    A server starts its grammar anew with each request, so nothing else may rewind or fork the answer.
    """
    prompt = call.prompt
    constraining = [rule for rule in call.rules if rule.native_constraint is not None]
    if len(constraining) != 1 or not prompt.format.is_prose or prompt.prefill or call.search.needs.prefill:
        return call
    constraint = declaration_of(constraining[0]).native_constraint
    others = [rule for rule in call.rules if rule is not constraining[0]]
    plan = plan_rules(call.search.rules_for(others))
    if constraint is None:
        return call
    if not plan.only_samples(plan.native):
        judging = [each for each in plan.declarations if not each.native and each.steers_answer]
        judges_strings = all(each.fields and each.hooks.isdisjoint(STEP_HOOKS) for each in judging)
        if isinstance(constraint, str) or not (judges_strings and capabilities.tools):
            return call
        # As typed output, the schema's keys and constants are kept from those rules.
        return replace(call, prompt=replace(prompt, format=ReplyFormat.of_schema(constraint)))
    format = format_for(constraint, prompt, plan.sampling, capabilities)
    return replace(call, rules=others, prompt=replace(prompt, format=format)) if format else call


def _with_draft_constraint(plan: RulePlan, prompt: Prompt, capabilities: Capabilities) -> RulePlan:
    """Let the backend enforce a constraint on the first draft, if the other rules only review."""
    deciding = [each for each in plan.declarations if not each.hooks.isdisjoint({"exclude", "force"})]
    if len(deciding) != 1 or not plan.trusts_drafts or plan.samplers:
        return plan
    constraint = deciding[0].native_constraint
    if constraint is None or not prompt.format.is_prose or prompt.prefill:
        return plan
    return replace(plan, draft_constraint=format_for(constraint, prompt, plan.sampling, capabilities))


def _usable(call: Call, capabilities: Capabilities) -> Capabilities:
    """The capabilities that this call can use. Raises if its prompt or options need one that is missing."""
    prompt = call.prompt
    options = call.options
    if not (prompt.format.is_prose or capabilities.tools):
        raise CapabilityError("This backend takes no tools and no response_format. Leave them out.")
    if prompt.media and not capabilities.media:
        raise CapabilityError(
            f"This backend takes only text, and the prompt has {' and '.join(prompt.media)} parts. "
            "Leave them out, or use an endpoint's chat route: dialect={'route': 'chat'}."
        )
    if prompt.prefill and capabilities.prefill == "none":
        raise CapabilityError(f"This backend does not continue a prefill. {capabilities.advice}")
    if options.top_logprobs > capabilities.ranks:
        raise CapabilityError(
            f"top_logprobs is {options.top_logprobs}, but this backend lists {capabilities.ranks}. "
            "Ask for fewer."
        )
    # A backend's samplers and masks would change the chance of a tool call, and hide their work from a trace.
    # A field of extra_body might also change or replace them unseen.
    if options.trace or prompt.extra_body or not prompt.format.is_prose:
        return replace(capabilities, runs_samplers=None, masks_tokens=False)
    return capabilities


def _skips_search(call: Call) -> bool:
    """A search that forks within prose has nothing to do in a required tool call or typed output."""
    return call.prompt.format.is_constrained and call.search.needs.prefill


def _rules_beside_search(call: Call) -> Sequence[AnyRule]:
    return call.rules if _skips_search(call) else call.search.rules_for(call.rules)


def _active_rules(call: Call, runs_search: bool) -> Sequence[AnyRule]:
    """The rules that steer the reply. A reply that holds no prose or thinking keeps only a plain sampler."""
    rules = [rule for rule in call.rules if declaration_of(rule).prose]
    if call.prompt.format.is_constrained:
        rules = [rule for rule in rules if _steers_thinking(declaration_of(rule))]
        given = plan_rules(rules)
        steers_thinking = call.thinks_first and (given.native is None or given.intervenes)
        if not steers_thinking:
            candidates = () if _skips_search(call) else call.search.rules_for(rules)
            rules = [rule for rule in candidates if _is_plain(declaration_of(rule))][-1:]
    return call.search.rules_for(rules) if runs_search else rules


def _steers_thinking(declaration: Declaration) -> bool:
    return "thinking" in declaration.prose and declaration.native_constraint is None


def _is_plain(declaration: Declaration) -> bool:
    """Whether the rule is only sampler settings, which hold for every part of a reply."""
    return (
        declaration.native is not None and declaration.rule.where is None and not declaration.rule.intervenes
    )


def _plain_sampling(rules: Sequence[AnyRule], call: Call) -> Sampling:
    """The sampler settings that the caller gave, as options or as plain sampling rules."""
    values: dict[str, Any] = dict(call.options.base_values)
    for rule in rules:
        if rule.native and rule.where is None and (native := declaration_of(rule).native):
            values |= {name: getattr(native, name) for name in native.changed()}
    return Sampling(**values)


def _notes_on_misspelt_paths(call: Call) -> list[Note]:
    """Note the paths in a `where` that nearly match. A profile may serve other tools, so no others count."""
    narrowed = [(rule, path) for rule in call.rules for path in rule.where or () if "." in path]
    if not narrowed:
        return []
    reply = call.prompt.format
    schemas = {f"calls.{name}": schema for name, schema in reply.parameters.items()}
    schemas["answer"] = reply.schema or {}
    paths = [*schemas, *(f"{path}.{key}" for path, it in schemas.items() for key in properties_of(it, it))]
    notes = []
    for rule, given in narrowed:
        path = ".".join(given.split(".")[: 3 if given.startswith("calls") else 2])
        if path not in paths and (nearest := nearest_name(path, paths, cutoff=0.9)):
            message = (
                f"{rule.title()}'s where names {path!r}, which this call lacks. Did you mean {nearest!r}?"
            )
            notes.append(Note("ignored_setting", message))
    return notes


def _notes_on_constrained_reply(call: Call) -> list[Note]:
    """Name the search and the rules that a required tool call or typed output goes without."""
    if not call.prompt.format.is_constrained:
        return []
    notes = []
    if _skips_search(call):
        message = f"{call.search.title()} works on prose, so plain samples were drawn instead."
        notes.append(Note("fallback", message))
    plan = plan_rules(_rules_beside_search(call))
    is_typed = call.prompt.format.is_typed
    missed = [
        each.rule.title()
        for each in plan.declarations
        if each.steers_answer and each.ignores_fields and not (is_typed and each.native_constraint)
    ]
    if missed:
        names = " + ".join(missed)
        message = f"Rules steer prose unless they have a `where`, so {names} was not applied to this reply."
        notes.append(Note("unsteered_output", message))
    names = " + ".join(each.rule.title() for each in plan.declarations if not each.steers_answer)
    if names and call.thinks_first is False:
        message = "No thinking can be steered before this required call or typed output"
        notes.append(Note("unsteered_output", f"{message}, so {names} was not applied."))
    return notes
