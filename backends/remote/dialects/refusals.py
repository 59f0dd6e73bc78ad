"""What a server's refusal of a request teaches about its dialect."""

import re
from collections.abc import Collection
from dataclasses import replace

from forkpoint.backends.remote.dialects.dialect import Dialect
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling

UNSUPPORTED = re.compile(
    r"unsupported|not (supported|permitted|allowed|enabled)|extra[_ ]|unknown|unrecognized|unexpected"
    r"|does not support|deprecated|only .{1,24} (allowed|supported)",
    re.IGNORECASE,
)
"""How a field is refused as such, and not for a value out of range."""

_NOT_TOGETHER = re.compile(r"\bboth\b|only one of|at the same time", re.IGNORECASE)
_OUT_OF_RANGE = re.compile(
    r"\b(above|below|over|exceeds?|at most|at least|than|between|range)\b", re.IGNORECASE
)
_ACCEPTED_FIELDS = re.compile(
    r"\b(expected one of|(supported|allowed|valid) (fields|parameters))\b.*", re.IGNORECASE
)
_OTHER_LENGTH_FIELD = re.compile(r"max_completion_tokens|unsupported parameter\W+max_tokens", re.IGNORECASE)


def without_refused(dialect: Dialect, refusal: str, sampling: Sampling) -> Dialect:
    """The dialect for another try, if the request can do without what `refusal` names."""
    refusal = _ACCEPTED_FIELDS.sub("", refusal)
    named = set(re.findall(r"\w+", refusal))
    if {"temperature", "top_p"} <= named and _NOT_TOGETHER.search(refusal):
        if {"temperature", "top_p"} <= sampling.changed():
            return replace(dialect, top_p_beside_temperature=False)
        named.remove("top_p" if "top_p" in sampling.changed() else "temperature")  # the other can go
    if "logit_bias" in named:
        dialect = replace(dialect, max_logit_bias=0)
    dialect = _without_neutral(dialect, named, sampling)
    if not UNSUPPORTED.search(refusal) or _OUT_OF_RANGE.search(refusal):
        return dialect
    if "max_tokens" in named and _OTHER_LENGTH_FIELD.search(refusal):
        dialect = replace(dialect, max_tokens_field="max_completion_tokens")
    return _without_unsupported(dialect, named, sampling)


def _without_neutral(dialect: Dialect, named: Collection[str], sampling: Sampling) -> Dialect:
    """For the fields that were sent only to switch something off.

    TGI refuses `top_p: 1`, and SGLang can be set to insist on its watermark. The server's own
    default then applies, so its sampler is no longer known.
    """
    sent = dialect.sampler_fields(sampling, reads_logprobs=True)
    neutral = dialect.sampler_fields(NEUTRAL, reads_logprobs=True)
    refused = tuple(name for name in sent if name in named and sent[name] == neutral.get(name))
    body = {name: value for name, value in dialect.neutral_body.items() if name not in named}
    if not refused and body == dialect.neutral_body:
        return dialect
    return replace(
        dialect, refused_neutral=dialect.refused_neutral + refused, neutral_body=body, known_sampler=False
    )


def _without_unsupported(dialect: Dialect, named: Collection[str], sampling: Sampling) -> Dialect:
    """For the fields that this model does not take at all. What a call then misses is noted."""
    refused = [name for name in sampling.changed() if dialect.samplers.get(name) in named]
    if refused:
        samplers = {name: wire_name for name, wire_name in dialect.samplers.items() if name not in refused}
        dialect = replace(dialect, samplers=samplers)
    penalties = tuple(name for name in dialect.count_penalties if name not in named)
    dialect = replace(dialect, count_penalties=penalties)
    if "chat_template_kwargs" in named:
        dialect = replace(dialect, template_kwargs=False)
    return dialect
