"""The limits on a request, and what it may never ask for: a URL, a file, a regular expression or code."""

from __future__ import annotations

import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from forkpoint.client import specs
from forkpoint.core.contracts.where import EVERYWHERE
from forkpoint.core.errors import ConfigError
from forkpoint.core.request.prompt import is_media
from forkpoint.core.settings import Count, Natural, Positive, Settings
from forkpoint.strategies import Constrain
from forkpoint.strategies.phrases import NEEDS_EXACT_MATCH

_TEMPLATE_SWITCHES = ("enable_thinking", "reasoning_effort", "thinking")  # others can replace the template
_LARGEST_SETTING = 1_000_000
_MARK = re.compile(r"\*.|_")
_INLINE = re.compile(r"(data:[^,]*,)?[A-Za-z0-9+/=\s]*")


@dataclass(frozen=True, kw_only=True)
class Limits(Settings):
    name: ClassVar[str] = "limits"

    body_bytes: Count = 16 << 20
    body_seconds: Positive = 60.0
    body_values: Count = 500_000
    """JSON values in a body. Each takes up to 100 bytes once it is parsed."""
    nesting: Count = 64
    messages: Count = 10_000
    n: Count = 256
    """Samples, and the branches of a search."""
    max_tokens: Count = 131_072
    stops: Count = 64
    phrases: Count = 20_000
    """Texts in a request's strategy, all told."""
    phrase_length: Count = 1_000
    """Characters in one of those, or in a stop string."""
    phrase_characters: Count = 1_000_000
    """The characters in all those texts together. Their index takes about 40 bytes for each character."""
    marked_phrases: Count = 1_000
    """The phrases that are each matched as a regular expression, such as those with `*` or `_` inside."""
    rules: Count = 16
    ranks: Count = 128
    """Alternatives kept with each token, for the caller or for a search."""
    total_logprobs: Count = 3_000_000
    """`ranks` times `total_tokens`. A logprob that is returned to the caller counts as three."""
    max_requests: Count = 20_000
    max_billed_tokens: Count = 50_000_000
    queue: Count = 1_024
    """Requests that are running or waiting for the backend."""
    schema_patterns: bool = False
    """Whether a JSON schema may hold regular expressions."""
    schema_characters: Count = 1_000_000
    """The characters in all the schemas of a request, written as JSON."""
    schema_parts: Count = 20_000
    """The subschemas of those. A `$ref` counts with all the alternatives that it leads to."""
    schema_properties: Count = 1_000
    """The properties of one object. The object's grammar grows with the square of their number."""
    pattern_repeats: Count = 20_000
    """The counts of a regular expression's nested repeats, multiplied."""
    grammar_seconds: Positive = 0.25
    """CPU time to compile one schema or regular expression, which is tried on a thread first."""
    media_urls: bool = False
    """Whether an image or the like may be given by its address, which the backend would then fetch."""
    total_tokens: Count = 1 << 20
    """Samples, or a search's branches, times their length."""
    stored_responses: Natural = 1_000
    """Responses that are kept for `previous_response_id` and `item_reference`."""
    stored_bytes: Natural = 64 << 20

    def require(self, limit: str, value: int, what: str) -> None:
        if value > (most := getattr(self, limit)):
            raise ConfigError(f"{what} is {value:,}, over this server's limit of {most:,} ({limit}).")


def check_values(body: bytes, limits: Limits) -> None:
    """Count a body's values by its punctuation, since parsing millions of them would take seconds."""
    if _punctuation(body) <= limits.body_values:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    limits.require("body_values", unescaped.count(b'"') // 2, "The number of strings in the body")
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    limits.require("body_values", _punctuation(outside_strings), "The number of values in the body")


def _punctuation(text: bytes) -> int:
    return text.count(b",") + text.count(b"[") + text.count(b"{")


def check_nesting(document: Any, limits: Limits) -> None:
    level = [document]
    for _ in range(limits.nesting):
        inner = (it.values() if isinstance(it, dict) else it for it in level)
        level = [it for values in inner for it in values if isinstance(it, dict | list)]
        if not level:
            return
    raise too_deep(limits)


def too_deep(limits: Limits) -> ConfigError:
    return ConfigError(f"The body is nested deeper than this server's limit of {limits.nesting} (nesting).")


def check_strategy(spec: Any, limits: Limits) -> None:
    """Check a strategy before it is built. A setting may get text only if it is in `plain_text`."""
    parts, texts = specs.listed(spec), list[Any]()
    literal = list[Any]()
    limits.require("rules", len(parts), "The number of rules")
    for part in parts:
        if not (isinstance(part, Mapping) and "name" in part):
            continue
        kind = specs.lookup(part["name"])
        if kind is Constrain and (limits.schema_patterns or part.get("regex") is None):
            continue  # `schema_guard` checks it
        for name, field in kind.fields().items():
            value = part.get(name)
            if isinstance(value, int | float) and abs(value) > _LARGEST_SETTING:
                raise ConfigError(f"{name} of {kind.title()} is over {_LARGEST_SETTING:,}. Set it lower.")
            if isinstance(value, int | float | None) or typing.get_origin(field.type) is typing.Literal:
                continue
            if name not in kind.plain_text and name != "where":
                raise ConfigError(
                    f"A request cannot set {name} of {kind.title()} to text, since that might name a file, a "
                    "regular expression or code. Set it in a profile, and name that as the model."
                )
            given = value if isinstance(value, list) else [value]
            texts += [text for text in given if name != "where" or text not in EVERYWHERE]
            literal += given if part.get("literal") else []
    limits.require("phrases", len(texts), "The number of phrases")
    marked = sum(_MARK.search(str(text)) is not None for text in texts)
    marked += sum(not _MARK.search(it) for it in map(str, literal) if NEEDS_EXACT_MATCH.search(it))
    limits.require("marked_phrases", marked, "The number of phrases with *, _ or whitespace at an end")
    limits.require("phrase_length", max((len(str(it)) for it in texts), default=0), "A phrase's length")
    limits.require("phrase_characters", sum(len(str(it)) for it in texts), "The length of all phrases")


def check_media(content: Any, limits: Limits) -> None:
    """Parts that are not text go on to the backend as they are, so they must hold their own data."""
    if limits.media_urls or not (isinstance(content, list) and any(map(is_media, content))):
        return
    if not all(map(_is_inline, content)):
        raise ConfigError(
            "This server takes images, audio and files only inline, as base64 in OpenAI's own fields. Send a "
            "data: URL, or start the server with --limit media_urls=true."
        )


def _is_inline(part: Any) -> bool:
    match part:
        case {"type": "text", "text": str(), **rest}:
            return rest.keys() <= {"cache_control"}
        case {"type": "image_url", "image_url": {"url": str(url), **details}, **rest}:
            return url.startswith("data:") and details.keys() <= {"detail"} and not rest
        case {"type": "input_audio", "input_audio": {"data": str(data), **details}, **rest}:
            return _INLINE.fullmatch(data) is not None and details.keys() <= {"format"} and not rest
        case {"type": "file", "file": {"file_data": str(data), **details}, **rest}:
            return _INLINE.fullmatch(data) is not None and details.keys() <= {"filename"} and not rest
    return False


def check_template_switches(switches: Mapping[str, Any]) -> None:
    for name, value in switches.items():
        if name not in _TEMPLATE_SWITCHES or not (isinstance(value, bool) or str(value).isalpha()):
            raise ConfigError(
                f"chat_template_kwargs takes only {', '.join(_TEMPLATE_SWITCHES)}, as a boolean or one word."
            )
