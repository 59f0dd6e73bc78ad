"""From the ways a strategy can be written (object, name, mapping, list) to a `Strategy`."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import forkpoint.strategies as built_in
from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import HOOKS, AnyRule, Rule
from forkpoint.core.errors import ConfigError, unknown_name_error
from forkpoint.core.sampling.distribution import COUNT_PENALTIES
from forkpoint.core.search.search import Independent, Search, Strategy
from forkpoint.strategies import Greedy, Sample

Part: TypeAlias = AnyRule | Search
StrategySpec: TypeAlias = Part | str | Mapping[str, Any] | Sequence[object]
"""A list holds any of the first three. Type checkers infer no more than `object` for such a mixture."""

_BUILT_IN: dict[str, type[Part]] = {
    kind.name: kind
    for kind in map(vars(built_in).__getitem__, built_in.__all__)
    if issubclass(kind, Rule | Search)
}


def names() -> list[str]:
    return sorted({*_BUILT_IN, *plugins("forkpoint.strategies")})


def is_built_in(part: Part) -> bool:
    return type(part) is _BUILT_IN.get(part.name)


def with_defaults() -> Iterator[tuple[str, Strategy]]:
    """Yield each strategy that can be built from its name, with its example settings if it has any."""
    for name in names():
        try:
            strategy = parse(example(name))
        except ConfigError:  # it has a setting without a default
            continue
        yield name, strategy


def lookup(name: object) -> type[Part]:
    if isinstance(name, type) and issubclass(name, Rule | Search):  # from `with_own_code`
        return name
    key = str(name).strip().lower()
    if ":" in key:
        raise ConfigError(
            f"Unknown strategy {name!r:.80}. It names code, which only the command line and a profile can "
            "do. In Python, pass an instance of the class."
        )
    if key in _BUILT_IN:
        return _BUILT_IN[key]
    if key not in plugins("forkpoint.strategies"):
        raise unknown_name_error("strategy", name, names())
    found = load_plugin("forkpoint.strategies", key)
    if not (isinstance(found, type) and issubclass(found, Rule | Search)):
        raise ConfigError(f"The entry point of the strategy {key!r} must name a subclass of Rule or Search.")
    return found


def with_own_code(spec: Any, folder: Path) -> Any:
    """The spec with each `module:name` imported, from `folder` if it is not installed.

    Only the command line and a profile call this, so a request over HTTP can never name code.
    """
    if isinstance(spec, str) and ":" in spec:
        spec = [{"name": name.strip()} if ":" in name else name for name in listed(spec)]
    if isinstance(spec, list):
        return [part for item in spec for part in listed(with_own_code(item, folder))]
    if not isinstance(spec, dict):
        return spec
    if isinstance(spec.get("judge"), str):
        spec = {**spec, "judge": _imported(spec["judge"], folder)}
    if isinstance(spec.get("name"), str) and ":" in spec["name"]:
        found = _imported(spec["name"], folder)
        if not (isinstance(found, type) and issubclass(found, Rule | Search)):
            raise ConfigError(f"The strategy {spec['name']!r} must name a subclass of Rule or Search.")
        spec = {**spec, "name": found}
    return spec


def _imported(name: str, folder: Path) -> Any:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise ConfigError(
            f"{name!r} failed to load: {error!r}. Write it as module:name, without .py, and have the module "
            f"installed or in {folder}."
        ) from error


@functools.cache
def plugins(group: str) -> dict[str, importlib.metadata.EntryPoint]:
    return {point.name.lower(): point for point in importlib.metadata.entry_points(group=group)}


def load_plugin(group: str, name: str) -> Any:
    point = plugins(group)[name]
    try:
        return point.load()
    except Exception as error:
        raise ConfigError(
            f"{name!r} ({point.value}) failed to load: {error!r}. Check that entry point and its package."
        ) from error


def listed(spec: object) -> list[Any]:
    """The parts of a strategy's spec, as they are written. A string may join several names with commas."""
    if spec is None:
        return []
    items = spec if isinstance(spec, list | tuple) else [spec]
    return [part for item in items for part in (item.split(",") if isinstance(item, str) else [item])]


def build(spec: StrategySpec | None) -> list[Part]:
    parts = [_part(item) for item in listed(spec)]
    for part in parts:
        _check_shape(part)
    if len(searches := [part.title() for part in parts if isinstance(part, Search)]) > 1:
        raise ConfigError(
            f"A strategy has at most one search, but this has {' and '.join(searches)}. Keep one."
        )
    return parts


def parse(spec: StrategySpec | None, base_values: Mapping[str, float] | None = None) -> Strategy:
    parts = build(spec)
    search = next((part for part in parts if isinstance(part, Search)), Independent())
    values = dict(base_values or {})
    penalties = {name: values.pop(name) for name in sorted(COUNT_PENALTIES & values.keys())}
    strategy = _with_base_values(search, [part for part in parts if isinstance(part, Rule)], values)
    return _with_penalties(strategy, penalties) if penalties else strategy


def example(name: str) -> StrategySpec:
    return {"name": name, **lookup(name).example}


def describe(strategy: Strategy) -> list[Any]:
    """The strategy as a spec, without the settings that are at their defaults."""
    parts = [part for part in (strategy.search, *strategy.rules) if not isinstance(part, Independent)]
    described = [{"name": it.title(), **it.changed()} if it.changed() else it.title() for it in parts]
    return described or ["sample"]


def title(strategy: Strategy) -> str:
    """The names alone, since settings such as a ban's phrases are the user's text."""
    return ",".join(part if isinstance(part, str) else part["name"] for part in describe(strategy))


def _part(spec: object) -> Part:
    if isinstance(spec, Rule | Search):
        return spec
    if isinstance(spec, str):
        return lookup(spec).parse({})
    if isinstance(spec, Mapping) and "name" in spec:
        return lookup(spec["name"]).parse({key: value for key, value in spec.items() if key != "name"})
    if isinstance(spec, type) and issubclass(spec, Rule | Search):
        raise ConfigError(f"The strategy is the class {spec.__name__}. Pass an instance: {spec.__name__}().")
    raise ConfigError(
        f"{spec!r:.80} is not a strategy. Give a name, a mapping like {{'name': 'entropy', 'top_k': 20}}, "
        "a rule or search object, or a flat list of these."
    )


def _check_shape(part: Part) -> None:
    """Mistakes in a user's class that would pass for a strategy without effect, or fail far from here."""
    has_methods = any(callable(it) and not name.startswith("_") for name, it in vars(type(part)).items())
    if isinstance(part, Rule) and has_methods and not any(map(part.uses, HOOKS)):
        raise ConfigError(
            f"{part.title()} has no hook, so it would do nothing. Name one of: {', '.join(HOOKS)}."
        )
    if not isinstance(part.needs, Needs):
        raise ConfigError(f"{part.title()}.needs must be a Needs. If it is a method, add @property.")


def _with_base_values(search: Search, rules: list[AnyRule], values: Mapping[str, float]) -> Strategy:
    """Give each value to the search and the first rule that have such a setting, else to a last `sample`."""
    reshaped = any(rule.uses("reshape") for rule in rules)
    left = {}
    for name, value in values.items():
        if name in search.fields():
            search = _replace(search, name, value)
        index = next((index for index, rule in enumerate(rules) if name in rule.fields()), None)
        if index is not None:
            rules[index] = _replace(rules[index], name, value)
        elif reshaped or name not in search.fields():
            left[name] = value
    # Unless a rule reshapes, the values amend the search's own way to sample, if it has one.
    last = [
        rule
        for rule in search.rules_for(rules)
        if _is_greedy_throughout(rule) or (isinstance(rule, Sample) and not reshaped)
    ]
    if left and not any(isinstance(rule, Greedy) for rule in last):  # no sampler moves the likeliest token
        rules.append(Sample.parse({**(last[-1].changed() if last else {}), **left}))
    return Strategy(search, rules)


def _with_penalties(strategy: Strategy, penalties: Mapping[str, Any]) -> Strategy:
    """Add penalties to a strategy. They go before all other reshaping, and apply under `greedy` too."""
    rules = list(strategy.search.rules_for(strategy.rules))
    for index, rule in enumerate(rules):
        if _is_greedy_throughout(rule) or isinstance(rule, Sample):
            sample = rule if isinstance(rule, Sample) else Sample(temperature=0)
            rules[index] = dataclasses.replace(sample, **penalties)
            return Strategy(strategy.search, rules) if any(penalties.values()) or rule is sample else strategy
        if rule.uses("reshape"):
            break
    return Strategy(strategy.search, [Sample(**penalties), *rules]) if any(penalties.values()) else strategy


def _is_greedy_throughout(rule: AnyRule) -> bool:
    return isinstance(rule, Greedy) and rule.where is None


def _replace(part: Any, name: str, value: float) -> Any:
    return dataclasses.replace(part, **{name: value})
