"""The caller's `extra_body` reaches the model, or the result says that it did not.

Most servers ignore a field that they do not know. So each raw route declares the fields that it applies.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from forkpoint.backends.remote.wire.request import DraftRequest
from forkpoint.core.fidelity import Note

SHAPING_FIELDS = frozenset(
    {
        *("logit_bias", "presence_penalty", "frequency_penalty", "bad_words", "allowed_token_ids"),
        *("min_tokens", "ignore_eos", "grammar", "json_schema", "response_format", "structured_outputs"),
        *("min_new_tokens", "regex", "ebnf", "structural_tag", "custom_logit_processor", "typical_p"),
    }
)
"""The fields that change which token the server draws, and that a draw from its window leaves out."""

_LABEL = re.compile(
    r"(^|_)(identifier|user|metadata|trace|tags|key|store|priority|salt|tier)$"
    r"|(^|_)(user|request|session|trace|span|run|job|task|thread|conversation|correlation|customer|project)_id$"
)


def is_label(name: str) -> bool:
    """Whether the field only tags a request, and so changes nothing about what the model writes."""
    return _LABEL.search(name) is not None


@dataclass(frozen=True, slots=True)
class ExtraFields:
    """The fields of `extra_body` that a raw route applies. Each set is written as one string of names."""

    top: str = ""
    """The fields that the server reads at the top of a request."""
    group: str = ""
    """The name of the object in which the server reads its sampler's settings, if it has one."""
    grouped: str = ""
    """The fields that the server reads only in that object. They are moved there."""

    def place(self, request: DraftRequest) -> tuple[dict[str, Any], list[Note]]:
        """Put each field where the server reads it. An unknown field is sent too, for a gateway."""
        fields = _sent_with(request)
        fields.pop("reasoning_effort", None)  # the chat template has had it
        grouped = self.grouped.split()
        in_group = {name: fields.pop(name) for name in grouped if name in fields}
        if isinstance(fields.get(self.group), Mapping):
            in_group |= fields.pop(self.group)
        unknown = (fields.keys() - self.top.split()) | (in_group.keys() - grouped)
        return ({**fields, self.group: in_group} if in_group else fields), _notes(unknown)


def for_chat_route(request: DraftRequest) -> tuple[dict[str, Any], list[Note]]:
    """A provider's chat route is what `extra_body` is written for. The dialect lists what that ignores."""
    fields = _sent_with(request)
    if request.dialect.thinking_off and fields.get("reasoning_effort") == "none":
        del fields["reasoning_effort"]  # `thinking_off` says the same, and the two together are refused
    notes = _notes(fields.keys() & request.dialect.ignored_fields)
    if request.prompt.chat_template_kwargs and not request.dialect.template_kwargs:
        message = (
            "This API takes no chat_template_kwargs, so they were left out. Use its own extra_body fields."
        )
        notes.append(Note("ignored_setting", message))
    return fields, notes


def _sent_with(request: DraftRequest) -> dict[str, Any]:
    """A request for a window alone leaves out what would shape its draft, or the window with it."""
    fields = request.prompt.extra_body
    return {name: fields[name] for name in fields if not (request.window_only and name in SHAPING_FIELDS)}


def _notes(names: Iterable[str]) -> list[Note]:
    return [
        Note("ignored_setting", f"This route of the server is not known to apply extra_body's {name}.")
        for name in sorted(names)
        if not is_label(name)
    ]
