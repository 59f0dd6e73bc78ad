"""How a list of rules will run on a backend: drawn by the backend, or verified here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from forkpoint.core.contracts.backend import Capabilities, Fallback, Needs
from forkpoint.core.contracts.rule import HOOKS, AnyRule
from forkpoint.core.errors import CapabilityError
from forkpoint.core.sampling.distribution import COUNT_PENALTIES, NEUTRAL, Sampling
from forkpoint.core.sampling.samplers import Sampler, samplers_of
from forkpoint.core.sampling.step import ALL

Means = Literal["token", "text"] | Fallback
"""How a rule's rewinds are carried out, from the best to the worst.

token   as the rule asks: go back, and exclude a token there if it says so
text    go back and draw again, a bounded number of times and further back if the text keeps coming
and, where there is no prefill, the rule's own fallback.
"""

_DEFAULT_HINT = Sampling(top_k=20)
_EVERYTHING = Capabilities()
_SAMPLER_RANKS = 20  # beside a server's own samplers, for the few steps that are drawn here


class UnsupportedStrategyError(CapabilityError):
    """The backend lacks something essential. `capabilities` lets the client name what would run."""

    def __init__(self, message: str, capabilities: Capabilities | None = None) -> None:
        self.capabilities = capabilities or Capabilities()
        super().__init__(f"{message} {self.capabilities.advice}".strip())


@dataclass(frozen=True, slots=True)
class Plan:
    rules: Sequence[AnyRule]
    hooks: frozenset[str]
    """Those that some rule has, and that each token of prose is therefore owed."""
    answer_hooks: frozenset[str]
    """Those of them that have a say in the answer."""
    sampling: Sampling
    """How the backend is to draft."""
    binding: bool
    """True if the backend's own draws follow the rules, so that none has to be verified."""
    native: Sampling | None
    """The settings under which they would, on a backend that can apply them all."""
    reads_logprobs: bool
    """Whether a rule reads the logprobs of the tokens that are kept."""
    needs: Needs
    """What the backend must have."""
    ranks: int
    """The window to ask for at every step, as far as the backend has one."""
    target_ranks: int
    """The window that a draw made here reads, before exclusions."""
    ignored_settings: tuple[str, ...] = ()
    means: frozenset[Means] = frozenset()
    """Those by which its rules run."""
    avoid: tuple[str, ...] = ()
    """What the rules would have the backend bias against."""
    samplers: Sequence[Sampler] = ()
    """The backend's own, if it does the reshaping. Its draws then stand, but for the rules' corrections."""

    @property
    def is_greedy(self) -> bool:
        """Whether the backend would write the same text again."""
        return self.binding and (self.sampling.temperature == 0 or self.sampling.top_k == 1)

    def only_samples(self, sampling: Sampling) -> bool:
        """Whether the rules do no more to an answer than the backend does under `sampling`."""
        return self.native in (NEUTRAL, sampling) and self.answer_hooks <= {"reshape"}

    def only_reads(self, sampling: Sampling) -> bool:
        """Whether the rules leave each draw to the backend under `sampling`, and only judge what it wrote."""
        return self.native == sampling and self.hooks.isdisjoint({"exclude", "force"})

    @classmethod
    def ideal(cls, rules: Sequence[AnyRule]) -> Plan:
        """The plan for a backend that has all that the rules want, and can apply every setting itself."""
        return cls._by_means(rules, _EVERYTHING)

    @classmethod
    def _by_means(cls, rules: Sequence[AnyRule], capabilities: Capabilities) -> Plan:
        """Each rule runs by the best means that the backend has, and needs no more than those take."""
        reshaping = [rule for rule in rules if rule.uses("reshape")]
        native = _native_sampling(reshaping)
        as_written = [rule for rule in rules if means_for(rule, capabilities) == "token"]
        needs = _needs(rule for rule in as_written if not rule.uses("reshape"))
        reads_window = [rule.ranks_read for rule in rules if rule.uses("exclude") or rule.uses("force")]
        reads_logprobs = any(rule.reads_logprobs for rule in rules)
        biases = capabilities.biases_tokens and not (capabilities.ranks and capabilities.resumes)
        plan = cls(
            rules=rules,
            hooks=_hooks(rules),
            answer_hooks=_hooks([rule for rule in rules if rule.steers_answer]),
            sampling=native or NEUTRAL,
            binding=True,
            native=native,
            reads_logprobs=reads_logprobs,
            needs=needs,
            ranks=max([needs.ranks, *reads_window, 1 if reads_logprobs else 0]),
            # With no rule to reshape, the target is the model's whole distribution.
            target_ranks=max(_needs(reshaping).ranks, 1) if reshaping else ALL,
            means=frozenset(means_for(rule, capabilities) for rule in rules),
            avoid=tuple(text for rule in rules for text in rule.avoids) if biases else (),
        )
        return plan if native else plan._verified()

    @classmethod
    def fit(cls, rules: Sequence[AnyRule], capabilities: Capabilities) -> Plan:
        """The plan for this backend.

        Raises:
            UnsupportedStrategyError: If the rules cannot run on it at all.
        """
        plan = cls._by_means(rules, capabilities)
        samplers = None if plan.native else _server_samplers(rules)
        if samplers and capabilities.runs_samplers and capabilities.runs_samplers(samplers):
            plan = plan._handed_over(samplers)
        if capabilities.lacks(plan.needs):
            raise _unsupported(plan, capabilities)

        unsupported = unsupported_settings(plan.sampling, capabilities)
        # A server counts only the tokens of one request, so it would forget them at each rewind.
        counts_anew = capabilities.ranks < ALL and any(rule.intervenes for rule in rules)
        forgets = counts_anew and not COUNT_PENALTIES.isdisjoint(plan.sampling.changed())
        if not (plan.binding and (unsupported or forgets)):
            return plan
        verified = plan._verified()
        # A penalty needs logits, so it could not be applied here either.
        if unsupported != ("repetition_penalty",) and not capabilities.lacks(verified.needs):
            return verified
        return replace(plan, sampling=applicable(plan.sampling, capabilities), ignored_settings=unsupported)

    def _handed_over(self, samplers: Sequence[Sampler]) -> Plan:
        """The same rules, with their reshaping done by the backend."""
        others = [rule for rule in self.rules if not rule.uses("reshape")]
        bounded = [rule.ranks_read for rule in self.rules if rule.ranks_read < ALL]
        return replace(
            self,
            sampling=NEUTRAL,
            binding=True,
            samplers=samplers,
            needs=replace(self.needs, all_logits=_needs(others).all_logits),
            ranks=max([_SAMPLER_RANKS, *bounded, *(rule.ranks_read for rule in others)]),
        )

    def _verified(self) -> Plan:
        """The same rules, with each of the backend's drafts verified here."""
        hints = [rule.draft_hint for rule in self.rules if rule.draft_hint]
        needs = _needs(self.rules) | Needs(ranks=1, prefill=True)
        return replace(
            self,
            sampling=hints[-1] if hints else _DEFAULT_HINT,
            binding=False,
            needs=needs,
            ranks=max(self.ranks, needs.ranks),
        )


def means_for(rule: AnyRule, capabilities: Capabilities) -> Means:
    """The best that this backend has for the rule."""
    fallback = rule.fallback
    if fallback is None:
        return "token"
    if not capabilities.resumes:
        return fallback
    return "token" if capabilities.ranks or fallback == "edit" else "text"


def _unsupported(plan: Plan, capabilities: Capabilities) -> UnsupportedStrategyError:
    """It names only the rules that are at fault."""
    at_fault = [
        rule
        for rule in plan.rules
        if rule.fallback is None and not (plan.binding and rule.native) and capabilities.lacks(rule.needs)
    ]
    names = " + ".join(rule.title() for rule in at_fault or plan.rules)
    missing = " and ".join(capabilities.lacks(plan.needs))
    return UnsupportedStrategyError(f"{names} needs {missing}, which this backend lacks.", capabilities)


def unsupported_settings(sampling: Sampling, capabilities: Capabilities) -> tuple[str, ...]:
    return tuple(sorted(sampling.changed() - capabilities.settings))


def applicable(sampling: Sampling, capabilities: Capabilities) -> Sampling:
    """`sampling` less the settings that the backend cannot apply."""
    unsupported = unsupported_settings(sampling, capabilities)
    return replace(sampling, **{name: getattr(NEUTRAL, name) for name in unsupported})


def _native_sampling(reshaping: Sequence[AnyRule]) -> Sampling | None:
    if not reshaping:
        return NEUTRAL
    if len(reshaping) == 1:
        return reshaping[0].native
    return None  # two rules do not reduce to one set of settings


def _server_samplers(rules: Sequence[AnyRule]) -> list[Sampler] | None:
    """The chain that does all of the rules' reshaping, if there is one that plain settings cannot express."""
    reshaping = [rule for rule in rules if rule.uses("reshape")]
    if all(rule.native for rule in reshaping):
        return None
    chain: list[Sampler] = []
    for rule in reshaping:
        own = samplers_of(rule.native) if rule.native else rule.server_samplers
        if own is None or rule.intervenes or _has_own_reshape(rule):
            return None
        chain += own
    return chain


def _has_own_reshape(rule: AnyRule) -> bool:
    """Whether it is a subclass that has changed `reshape`, and only inherits the claim to a sampler."""
    claims = {"native", "server_samplers"}
    nearest = next(vars(cls) for cls in type(rule).__mro__ if {"reshape", *claims} & vars(cls).keys())
    return claims.isdisjoint(nearest)


def _hooks(rules: Sequence[AnyRule]) -> frozenset[str]:
    return frozenset(hook for hook in HOOKS for rule in rules if rule.uses(hook))


def _needs(rules: Iterable[AnyRule]) -> Needs:
    needs = Needs()
    for rule in rules:
        needs |= rule.needs
    return needs
