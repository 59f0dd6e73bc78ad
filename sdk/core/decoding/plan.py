"""How a list of rules will run on a backend: drawn by the backend, or verified here."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from forkpoint.core.contracts.backend import Capabilities, Needs
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.contracts.rule import AnyRule
from forkpoint.core.errors import CapabilityError
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling
from forkpoint.core.sampling.step import ALL

_DEFAULT_HINT = Sampling(top_k=20)


class UnsupportedStrategyError(CapabilityError):
    """The backend lacks something essential. `offered` lets the client name what would run."""

    def __init__(self, message: str, offered: Capabilities | None = None) -> None:
        self.offered = offered or Capabilities()
        super().__init__(f"{message} {self.offered.advice}".strip())


@dataclass(frozen=True, slots=True)
class Plan:
    sampling: Sampling
    binding: bool
    """True if the backend's own draws follow the rules, so that none has to be verified."""
    needs: Needs
    """At every step."""
    steering_ranks: int
    """At a step that is drawn here, as one with exclusions is even under a binding plan."""

    @classmethod
    def ideal(cls, rules: Sequence[AnyRule]) -> Plan:
        """The plan for a backend that can apply every setting itself."""
        reshaping = [rule for rule in rules if rule.uses("reshape")]
        native = NEUTRAL if not reshaping else reshaping[0].native if len(reshaping) == 1 else None
        if native is None:
            return cls._verified(rules)
        others = [rule for rule in rules if not rule.uses("reshape")]
        # With no rule to reshape, the target is the model's whole distribution.
        return cls(native, True, _needs(others), _needs(rules).ranks if reshaping else ALL)

    @classmethod
    def fit(cls, rules: Sequence[AnyRule], offered: Capabilities, ledger: Ledger) -> Plan:
        """The plan for this backend. What it gives up is noted; what it cannot do raises."""
        plan = cls.ideal(rules)
        if missing := offered.lacks(plan.needs):
            names = " + ".join(rule.title() for rule in rules)
            lacking = " and ".join(missing)
            raise UnsupportedStrategyError(f"{names} needs {lacking}, which this backend lacks.", offered)
        if plan.needs.attention and not offered.attention:
            ledger.note("no_attention")

        unsupported = plan.sampling.changed() - offered.settings
        if not (plan.binding and unsupported):
            return plan
        verified = cls._verified(rules)
        if unsupported != {"repetition_penalty"} and not offered.lacks(verified.needs):
            return verified
        return replace(plan, sampling=applicable(plan.sampling, offered, ledger))

    @classmethod
    def _verified(cls, rules: Sequence[AnyRule]) -> Plan:
        hint = next((rule.draft_hint for rule in reversed(rules) if rule.draft_hint), _DEFAULT_HINT)
        needs = _needs(rules) | Needs(ranks=1, prefill=True)
        return cls(hint, False, needs, needs.ranks)


def applicable(sampling: Sampling, offered: Capabilities, ledger: Ledger) -> Sampling:
    """`sampling` less the settings that the backend cannot apply, each of which is noted."""
    unsupported = sorted(sampling.changed() - offered.settings)
    for name in unsupported:
        ledger.note("ignored_setting", f"The backend cannot apply {name}, so it was left out.")
    return replace(sampling, **{name: getattr(NEUTRAL, name) for name in unsupported})


def _needs(rules: Sequence[AnyRule]) -> Needs:
    return functools.reduce(operator.or_, (rule.needs for rule in rules), Needs())
