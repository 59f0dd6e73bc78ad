"""What one call learns from a refused request.

A refusal's wording is only a hint, since it may quote anything that the caller sent. So a correction stays in
its call, until a request that was sent with it has succeeded.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.wire.reasoning_fields import for_api
from forkpoint.backends.remote.wire.request import DraftRequest
from forkpoint.core.request.prompt import REASONING_FIELDS, Message, reasoning_of
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling

# How a field is refused as such, and not for a value out of range.
_UNSUPPORTED = re.compile(
    r"unsupported|not (supported|permitted|allowed|enabled)|extra[_ ]|unknown|unrecognized|unexpected"
    r"|does not support|deprecated|only .{1,24} (allowed|supported)",
    re.IGNORECASE,
)
_NOT_TOGETHER = re.compile(r"\bboth\b|only one of|at the same time", re.IGNORECASE)
_OUT_OF_RANGE = re.compile(
    r"\b(above|below|over|exceeds?|at most|at least|than|between|range)\b|[<>]", re.IGNORECASE
)
_ACCEPTED_FIELDS = re.compile(
    r"\b(expected one of|(supported|allowed|valid) (fields|parameters))\b.*", re.IGNORECASE
)
_ABOUT_SCHEMA = re.compile(
    r"\b(schema|grammar|regex|property)\b|\b(tools|functions?|response_format)(\[|\.\w)", re.IGNORECASE
)
_LOCATION = re.compile(r"""['"]loc['"]: ?[\[(]([^\])]*)""")  # pydantic's, beside which it quotes the input
_OVERFLOW = re.compile(r"maximum context length (?:is|of) (\d+).*?requested (?:a total of )?(\d+)")
_OTHER_LENGTH_FIELD = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_OPTIONAL_FIELDS = ("seed_field", "cache_key_field")


class Corrections:
    """The fields of the dialect that one call has changed, in the hope that the server takes its requests."""

    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}
        self._refused: list[Dialect] = []
        self._answers: dict[str, list[str]] = {}
        """The fields that were changed in answer to each refusal."""

    def over(self, dialect: Dialect) -> Dialect:
        return replace(dialect, **self.fields) if self.fields else dialect

    def learn(self, request: DraftRequest, refusal: str) -> bool:
        """Correct the request's dialect, if it can do without what `refusal` names. Says whether it can."""
        sent = request.dialect
        self._refused.append(sent)
        for name in self._answers.pop(refusal, ()):  # the same refusal again shows that these did not help
            self.fields.pop(name, None)
        corrected = _corrected(request, refusal)
        if corrected in self._refused:
            return False
        changes = {name: value for name, value in vars(corrected).items() if value != getattr(sent, name)}
        self.fields |= changes
        self._answers[refusal] = list(changes)
        return True

    def take_proven(self, accepted: Dialect) -> dict[str, Any]:
        """Give up the corrections that a request under the `accepted` dialect has shown to be right."""
        proven = [name for name, value in self.fields.items() if getattr(accepted, name) == value]
        return {name: self.fields.pop(name) for name in proven}


def _corrected(request: DraftRequest, refusal: str) -> Dialect:
    dialect = request.dialect
    overflow = _OVERFLOW.search(refusal)
    if overflow:
        return _with_shorter_context(request, excess=max(1, int(overflow[2]) - int(overflow[1])))
    refusal = _ACCEPTED_FIELDS.sub("", refusal)
    named = set(re.findall(r"\w+", " ".join(_LOCATION.findall(refusal)) or refusal))
    if _ABOUT_SCHEMA.search(refusal):  # a tool's parameter may have the name of a setting
        schemas = f"{request.prompt.shown_tools} {request.prompt.format.response_format}"
        named -= set(re.findall(r"\w+", schemas))
    dialect = _without_refused(dialect, refusal, named, request.sampling)
    if _UNSUPPORTED.search(refusal):
        dialect = _without_history(dialect, {name.lower() for name in named}, request.prompt.messages or ())
    return dialect


def _with_shorter_context(request: DraftRequest, excess: int) -> Dialect:
    """Shorten the dialect's context, for a server that keeps back a few tokens of what it states."""
    if request.dialect.context is None or excess >= request.length:
        return request.dialect
    asked = request.prompt_tokens + len(request.output) + request.length
    return replace(request.dialect, context=asked - excess)


def _without_refused(dialect: Dialect, refusal: str, named: set[str], sampling: Sampling) -> Dialect:
    if {"temperature", "top_p"} <= named and _NOT_TOGETHER.search(refusal):
        if {"temperature", "top_p"} <= sampling.changed():
            return replace(dialect, top_p_beside_temperature=False)
        named = named - {"top_p" if "top_p" in sampling.changed() else "temperature"}  # the other can go
    if "logit_bias" in named:
        dialect = replace(dialect, max_logit_bias=0)
    dialect = _without_neutral(dialect, named, sampling)
    if not _UNSUPPORTED.search(refusal) or _OUT_OF_RANGE.search(refusal):
        return dialect
    return _without_unsupported(dialect, named, sampling)


def _without_neutral(dialect: Dialect, named: Collection[str], sampling: Sampling) -> Dialect:
    """Drop from the dialect the refused fields that were sent only to switch a sampler off.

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
    """Drop from the dialect the fields that this model does not take. A call that needs one gets a note."""
    refused = [name for name in sampling.changed() if dialect.samplers.get(name) in named]
    if refused:
        samplers = {name: wire_name for name, wire_name in dialect.samplers.items() if name not in refused}
        dialect = replace(dialect, samplers=samplers)
    penalties = tuple(name for name in dialect.count_penalties if name not in named)
    dialect = replace(dialect, count_penalties=penalties)
    if "chat_template_kwargs" in named:
        dialect = replace(dialect, template_kwargs=False)
    if "stream_options" in named:
        dialect = replace(dialect, stream_usage=False)
    if dialect.max_tokens_field in named and dialect.max_tokens_field in _OTHER_LENGTH_FIELD:
        dialect = replace(dialect, max_tokens_field=_OTHER_LENGTH_FIELD[dialect.max_tokens_field])
    unsent: dict[str, Any] = {name: None for name in _OPTIONAL_FIELDS if getattr(dialect, name) in named}
    return replace(dialect, **unsent)


def _without_history(dialect: Dialect, named: set[str], messages: Sequence[Message]) -> Dialect:
    """Drop the fields that some provider put on an earlier turn, and that this server refuses."""
    refused = named & {name for message in for_api(messages, dialect) for name in message}
    field = dialect.reasoning_field
    if field == "chunks" and any(map(reasoning_of, messages)):
        refused |= named & {"reasoning", "thinking"}  # only a model that reasons takes them
    if "reasoning_content" in refused:
        field = "reasoning"
    elif refused & set(REASONING_FIELDS):
        field = "none"
    attachments = tuple(name for name in dialect.attachments if name not in refused)
    return replace(dialect, reasoning_field=field, attachments=attachments)
