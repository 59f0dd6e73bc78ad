"""What a provider behind this server wants back with a turn, as one opaque string for a client to return."""

from __future__ import annotations

import base64
from typing import Any

import msgspec

from forkpoint.core.request.prompt import ATTACHMENTS
from forkpoint.core.results.sample import Sample


class _Attachments(msgspec.Struct):
    of_turn: dict[str, Any]
    of_calls: dict[str, dict[str, Any]]


def pack_attachments(sample: Sample) -> str | None:
    of_calls = {call.id: dict(call.extra_content) for call in sample.tool_calls if call.extra_content}
    if not (sample.attachments or of_calls):
        return None
    return base64.b64encode(msgspec.json.encode(_Attachments(dict(sample.attachments), of_calls))).decode()


def unpack_attachments(turn: dict[str, Any], packed: str) -> None:
    """Put the attachments back on an assistant's message, and on the calls that it has."""
    try:
        attachments = msgspec.json.decode(base64.b64decode(packed), type=_Attachments)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return  # another server's, which means nothing to this model
    turn.update({name: value for name, value in attachments.of_turn.items() if name in ATTACHMENTS})
    for call in turn.get("tool_calls", ()):
        if call["id"] in attachments.of_calls:
            call["extra_content"] = attachments.of_calls[call["id"]]
