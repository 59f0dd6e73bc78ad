"""The known dialects, and how a user's choice is laid over them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, get_args

from forkpoint.backends.remote.dialects.dialect import Dialect, Sampler
from forkpoint.backends.remote.dialects.hosted import HOSTED
from forkpoint.backends.remote.dialects.servers import SERVERS
from forkpoint.core.errors import unknown_name_error

__all__ = ["DIALECTS", "Choice", "Dialect", "for_host"]

DIALECTS = {dialect.name: dialect for dialect in (*SERVERS, *HOSTED)}


def for_host(host: str) -> Dialect | None:
    return next((dialect for dialect in HOSTED if dialect.serves(host)), None)


@dataclass(frozen=True, slots=True)
class Choice:
    """What the user said: perhaps a dialect, and fields that beat both the table and the probe."""

    named: Dialect | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, setting: str | Mapping[str, Any] | None) -> "Choice":
        overrides = {"name": setting} if isinstance(setting, str) else dict(setting or {})
        name = overrides.pop("name", None)
        key = str(name).strip().lower().replace(".", "")
        if name is not None and key not in DIALECTS:
            raise unknown_name_error("dialect", name, DIALECTS)
        for sampler in Dialect.parse(overrides).samplers:
            if sampler not in get_args(Sampler):
                raise unknown_name_error("sampler", sampler, get_args(Sampler))
        return cls(None if name is None else DIALECTS[key], overrides)

    def over(self, dialect: Dialect, **found: Any) -> Dialect:
        """`dialect` with what was `found` about the server, and the user's fields on top."""
        body = merged(dialect.body, self.overrides.get("body", {}))
        return Dialect(**{**asdict(dialect), **found, **self.overrides, "body": body})

    def updated(self, dialect: Dialect, found: Mapping[str, Any]) -> Dialect:
        """A dialect that already has the user's fields, with what was `found` in its other ones."""
        return replace(dialect, **{name: found[name] for name in found.keys() - self.overrides.keys()})


def merged(base: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """`extra` over `base`, descending into mappings that both have."""
    result = dict(base)
    for key, value in extra.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if nested else value
    return result
