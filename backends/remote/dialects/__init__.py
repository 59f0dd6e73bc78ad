"""Each server's quirks, as data.

dialect       the fields, with the defaults of an unknown OpenAI-style server
self_hosted   one row for each server that people run themselves
hosted        one row for each hosted API
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, get_args

from forkpoint.backends.remote.dialects.dialect import Dialect, SamplerName
from forkpoint.backends.remote.dialects.hosted import HOSTED
from forkpoint.backends.remote.dialects.self_hosted import SELF_HOSTED
from forkpoint.core.errors import unknown_name_error

__all__ = ["DIALECTS", "Dialect", "DialectOverrides", "for_host"]

DIALECTS = {dialect.name: dialect for dialect in (*SELF_HOSTED, *HOSTED)}


def for_host(host: str) -> Dialect | None:
    return next((dialect for dialect in HOSTED if dialect.serves(host)), None)


@dataclass(frozen=True, slots=True)
class DialectOverrides:
    """What the user said: perhaps a dialect, and fields that beat both the table and the probe."""

    named: Dialect | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, setting: str | Mapping[str, Any] | None) -> "DialectOverrides":
        overrides = {"name": setting} if isinstance(setting, str) else dict(setting or {})
        name = overrides.pop("name", None)
        key = str(name).strip().lower().replace(".", "")
        if name is not None and key not in DIALECTS:
            raise unknown_name_error("dialect", name, DIALECTS)
        for sampler in Dialect.parse(overrides).samplers:
            if sampler not in get_args(SamplerName):
                raise unknown_name_error("sampler", sampler, get_args(SamplerName))
        return cls(None if name is None else DIALECTS[key], overrides)

    def over(self, dialect: Dialect, **found: Any) -> Dialect:
        """`dialect` with what was `found` about the server, and the user's fields on top."""
        body = merged(found.get("body", dialect.body), self.fields.get("body", {}))
        return Dialect(**{**asdict(dialect), **found, **self.fields, "body": body})

    def updated(self, dialect: Dialect, found: Mapping[str, Any]) -> Dialect:
        """A dialect that already has the user's fields, with what was `found` in its other ones."""
        return replace(dialect, **{name: found[name] for name in found.keys() - self.fields.keys()})


def merged(base: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """`extra` over `base`, descending into mappings that both have."""
    result = dict(base)
    for key, value in extra.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if nested else value
    return result
