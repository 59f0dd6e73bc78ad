"""Handing a constraint to a backend that enforces it by itself, which then costs one request."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from forkpoint.core.contracts.backend import Backend, Capabilities, Needs
from forkpoint.core.decoding.plan import Plan
from forkpoint.core.formats.patterns import regex_gbnf
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.request.tools import ReplyFormat
from forkpoint.core.search.search import Strategy

_STEERING = Needs(ranks=1, prefill=True)
# Servers skip these keywords, or enforce them only in part.
_UNEVEN = frozenset(
    {
        "pattern",
        "patternProperties",
        "format",
        "multipleOf",
        "allOf",
        "oneOf",
        "minProperties",
        "maxProperties",
    }
)
_BOUNDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"})


async def handed_off(backend: Backend, prompt: Prompt, strategy: Strategy) -> tuple[Prompt, Strategy]:
    """The prompt with a rule's constraint as its format, and the strategy without that rule.

    A server starts its grammar anew with each request, so nothing else may rewind or fork the answer.
    Otherwise both are as they were, and the rule excludes tokens here.
    """
    constraining = [rule for rule in strategy.rules if rule.native_constraint is not None]
    if (
        len(constraining) != 1
        or not prompt.format.is_prose
        or prompt.prefill
        or strategy.search.needs.prefill
    ):
        return prompt, strategy
    rest = Strategy(strategy.search, [rule for rule in strategy.rules if rule.native_constraint is None])
    plan = Plan.ideal(rest.search.rules_for(rest.rules))
    if plan.native is None or not plan.only_samples(plan.native):
        return prompt, strategy

    constraint = constraining[0].native_constraint
    assert constraint is not None
    offered = await backend.capabilities_for(prompt, Needs())
    if offered.enforces == "none":  # which may rest on claims that a probe has yet to check
        offered = await backend.capabilities_for(prompt, _STEERING)
    is_chat = prompt.messages is not None
    if not (_is_enforced(constraint, offered) and (is_chat or offered.enforces != "schema")):
        return prompt, strategy
    if plan.native.changed() - offered.settings and not offered.lacks(_STEERING):
        return prompt, strategy  # those settings can be applied only here
    if isinstance(constraint, str):
        return replace(prompt, format=ReplyFormat(regex=constraint)), rest
    typed = {"type": "json_schema", "json_schema": {"name": "reply", "schema": constraint}}
    return replace(prompt, format=ReplyFormat(response_format=typed)), rest


def _is_enforced(constraint: str | Mapping[str, Any], offered: Capabilities) -> bool:
    if offered.enforces in ("none", "all"):
        return offered.enforces == "all"
    if isinstance(constraint, str):
        return offered.enforces == "regex" and regex_gbnf(constraint) is not None
    # Where nothing can be steered, the server is the only hope, and its reply is checked.
    return bool(offered.lacks(_STEERING)) or not _is_uneven(constraint)


def _is_uneven(schema: Any) -> bool:
    if isinstance(schema, list | tuple):
        return any(map(_is_uneven, schema))
    if not isinstance(schema, Mapping):
        return False
    if _UNEVEN & schema.keys() or (_BOUNDS & schema.keys() and schema.get("type") != "integer"):
        return True
    named = [name for name in ("properties", "$defs", "definitions") if isinstance(schema.get(name), Mapping)]
    inner = [list(value.values()) if name in named else value for name, value in schema.items()]
    return _is_uneven(inner)
