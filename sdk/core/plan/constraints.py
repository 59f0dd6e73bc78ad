"""Whether a backend can be trusted to enforce a regular expression or a JSON schema by itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from forkpoint.core.contracts.backend import Capabilities, Needs
from forkpoint.core.formats.patterns import regex_gbnf
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.request.tools import ReplyFormat
from forkpoint.core.sampling.distribution import Sampling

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


def format_for(
    constraint: str | Mapping[str, Any], prompt: Prompt, sampling: Sampling, offered: Capabilities
) -> ReplyFormat | None:
    """The reply format that makes the backend enforce the constraint. None if the client must enforce it."""
    if not _is_enforced(constraint, offered):
        return None
    if offered.enforces == "schema" and prompt.messages is None:
        return None  # such a server takes a schema only on its chat route
    if sampling.changed() - offered.settings and not offered.lacks(_STEERING):
        return None  # only the client can apply those settings
    if isinstance(constraint, str):
        return ReplyFormat(regex=constraint)
    return ReplyFormat.of_schema(constraint)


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
