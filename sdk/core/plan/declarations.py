"""What a rule has declared about its hooks.

A declaration, such as `needs` or `native`, describes the hooks of the class that made it. A subclass that
overrides a hook and does not declare again gets the defaults for that hook.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from forkpoint.core.contracts.backend import Fallback, Needs
from forkpoint.core.contracts.rule import (
    HOOKS,
    STEP_HOOKS,
    TEXT_HOOKS,
    AnyRule,
    Rule,
    default_needs,
    hooks_of,
)
from forkpoint.core.contracts.where import PROSE
from forkpoint.core.sampling.distribution import Sampling
from forkpoint.core.sampling.samplers import Sampler
from forkpoint.core.sampling.step import ALL


@dataclass(frozen=True, slots=True)
class Declaration:
    """A rule's properties, less any that a subclass has outdated. `Rule` documents each property."""

    rule: AnyRule
    hooks: frozenset[str]
    needs: Needs
    native: Sampling | None
    server_samplers: Sequence[Sampler] | None
    native_constraint: str | Mapping[str, Any] | None
    steers_answer: bool
    reads_text: bool
    reads_logprobs: bool
    prose: frozenset[str]
    """The parts of prose that the rule applies to: "thinking", "answer" or both."""
    fields: tuple[str, ...]
    """The paths at which it applies in tool calls and typed output."""
    has_mask: bool
    """Whether `Rule.allowed` does all that its `exclude` and `force` do."""
    is_masked: bool = False
    """Whether the backend applies that mask."""

    def masked(self) -> Declaration:
        """The declaration for a backend that masks tokens, where the rule reads no window."""
        if not self.has_mask:
            return self
        hooks = self.hooks - {"exclude", "force"}
        return replace(self, hooks=hooks, needs=replace(self.needs, ranks=0), is_masked=True)

    @property
    def ignores_fields(self) -> bool:
        """Whether nothing says that the rule is meant to leave calls and typed output alone."""
        return self.rule.where is None and self.rule.default_where is None

    @property
    def required(self) -> Needs:
        """The part of `needs` that the rule cannot run without."""
        return Needs(prefill=self.needs.prefill) if self.needs.window_is_optional else self.needs

    @property
    def window(self) -> int:
        """How many ranks the rule's `exclude` and `force` hooks read."""
        if "exclude" in self.hooks:
            return self.needs.ranks or ALL  # the hook picks from the window, so it cannot read none
        return self.needs.ranks if "force" in self.hooks else 0

    @property
    def fallback(self) -> Fallback | None:
        """What replaces the rule's rewinds on a backend without prefill. None if nothing can."""
        if self.needs.fallback:
            return self.needs.fallback
        only_judges_text = self.hooks & TEXT_HOOKS and not (self.hooks & STEP_HOOKS or self.needs.ranks)
        return "whole_reply" if only_judges_text and self.needs.prefill else None


def declaration_of(rule: AnyRule) -> Declaration:
    hooks_after = functools.partial(_hooks_overridden_after, cast(Any, type(rule)))
    hooks = hooks_of(rule)
    judges_text = bool(hooks & TEXT_HOOKS)
    where = tuple(rule.where or rule.default_where or ())
    prose = PROSE.intersection(where) if where else PROSE
    is_narrowed = prose != PROSE  # a backend would apply its own settings to all of the text
    return Declaration(
        rule=rule,
        hooks=hooks,
        needs=_with_defaults(rule.needs, hooks_after("needs")),
        native=None if is_narrowed or "reshape" in hooks_after("native") else rule.native,
        server_samplers=None
        if is_narrowed or "reshape" in hooks_after("server_samplers")
        else rule.server_samplers,
        native_constraint=None if hooks_after("native_constraint") else rule.native_constraint,
        steers_answer=rule.steers_answer or bool(hooks_after("steers_answer")),
        reads_text=judges_text and (rule.reads_text or bool(hooks_after("reads_text"))),
        reads_logprobs=judges_text and (rule.reads_logprobs or bool(hooks_after("reads_logprobs"))),
        prose=prose,
        fields=tuple(path for path in where if path != "thinking"),
        has_mask=rule.uses("allowed") and not (is_narrowed or hooks_after("allowed") & {"exclude", "force"}),
    )


@functools.lru_cache(maxsize=4096)
def _hooks_overridden_after(rule_class: type[AnyRule], name: str) -> frozenset[str]:
    """The hooks that subclasses have overridden since a rule last declared the attribute `name`."""
    overridden: set[str] = set()
    for base in rule_class.__mro__:
        if name in vars(base):
            # A base class without hooks of its own makes the declaration for its subclasses.
            return frozenset(overridden if issubclass(base, Rule) and hooks_of(base) else ())
        overridden |= vars(base).keys() & set(HOOKS)
    return frozenset()


def _with_defaults(declared: Needs, undeclared_hooks: frozenset[str]) -> Needs:
    """The declared needs, widened to cover the hooks that were overridden after the declaration."""
    if not undeclared_hooks:
        return declared
    defaults = default_needs(undeclared_hooks)
    if undeclared_hooks & STEP_HOOKS:
        is_optional = defaults.window_is_optional and (declared.window_is_optional or not declared.ranks)
        return replace(declared | defaults, tries=declared.tries, window_is_optional=is_optional)
    if declared.prefill:
        return declared
    return replace(declared, prefill=defaults.prefill, fallback=defaults.fallback)
