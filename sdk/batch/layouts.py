"""From a row's columns to its prompt: as it stands, from another tool's layout, or by a template."""

from __future__ import annotations

import json
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forkpoint.client.tables import plain_cell
from forkpoint.core.errors import ConfigError

CONVERSATION_COLUMNS = ("conversations", "conversation")

_MESSAGES = re.compile(r'\[\s*\{\s*"(role|content)"')
_SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model"), "assistant"),
    "system": "system",
}
# The fields of a request in OpenAI's batch files.
_AS_OPTIONS = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_tokens"),
    **{name: name for name in ("n", "stop", "seed", "temperature", "top_p", "top_k", "min_p")},
    **{name: name for name in ("presence_penalty", "frequency_penalty", "chat_template_kwargs")},
    **{name: name for name in ("tools", "tool_choice", "parallel_tool_calls", "response_format")},
    "instructions": "system",
}
_WITHOUT_EFFECT = (
    "model",
    "stream",
    "stream_options",
    "user",
    "metadata",
    "store",
    "logprobs",
    "top_logprobs",
)


class Request(NamedTuple):
    prompt: Any
    options: Mapping[str, Any] = {}
    """The row's own, which beat the run's."""


class Template:
    """Text with columns in braces. A shell passes \\n as two characters, which stand for a line end."""

    def __init__(self, text: str) -> None:
        try:
            self._parts = list(string.Formatter().parse(text.replace("\\n", "\n")))
        except ValueError:
            self._parts = []
        self.columns = [name.strip().lower() for _, name, _, _ in self._parts if name is not None]
        if (
            not self.columns
            or not all(self.columns)
            or any(spec or conversion for _, _, spec, conversion in self._parts)
        ):
            raise ConfigError(
                "--template needs columns in braces, as in '{instruction}\\n\\n{input}'. "
                "Double any other brace."
            )

    def fill(self, fields: Mapping[str, Any]) -> str:
        cells = {name.strip().lower(): value for name, value in fields.items()}
        for name in self.columns:
            if name not in cells:
                raise ConfigError(
                    f"It has no column {name!r}, only {_listed(fields)}. Mend it, or --template."
                )
        pieces = (
            text + ("" if name is None else _as_text(cells[name.strip().lower()]))
            for text, name, _, _ in self._parts
        )
        return "".join(pieces).strip()


def request_in(fields: Mapping[str, Any], columns: Sequence[str]) -> Request:
    """`columns` are those that may hold the prompt."""
    given = [name for name in columns if fields.get(name) not in (None, "")]
    if not given:
        given = [name for name in fields if _is_other_layout(name.strip().lower(), fields[name])]
    if len(given) > 1:
        raise ConfigError(f"It has both {' and '.join(given)}. Pick one with --column.")
    if not given:
        names = " or ".join(map(repr, columns))
        is_empty = any(name in fields for name in columns)
        raise ConfigError(f"It has no {names}. {'Fill that in.' if is_empty else advice_for(list(fields))}")

    cell = fields[given[0]]
    is_conversation = given[0].strip().lower() in CONVERSATION_COLUMNS and _is_list_of_turns(cell)
    if isinstance(cell, str) and (given == ["messages"] or is_conversation or _MESSAGES.match(cell)):
        try:  # as in a table
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            raise ConfigError("Its messages are not JSON. Write them as a JSON list.") from None
    match plain_cell(cell):
        case [{"from": _}, *_] as turns:
            return Request(_without_last_reply(_from_sharegpt(turns, fields.get("system"))))
        case [{"role": _}, *_] as messages if is_conversation and given[0] not in columns:
            return Request(_without_last_reply(messages))
        case dict(body) if body.keys() & {"messages", "prompt", "input"}:
            return _from_openai(body, str(fields.get("url", "")))
        case prompt:
            return Request(prompt)


def advice_for(names: Sequence[str]) -> str:
    """The flags that would make a prompt of those columns."""
    lowered = [name.strip().lower() for name in names]
    inputs = [name for name in ("instruction", "context", "input", "question", "text") if name in lowered]
    first, *others = inputs or lowered[:2] or ["text"]
    joined = "\\n\\n".join(f"{{{name}}}" for name in (first, *others))
    return (
        f"Of {_listed(names)}, name one with --column {first!r}, or join several with --template '{joined}'."
    )


def _is_other_layout(name: str, cell: Any) -> bool:
    return (name == "body" and isinstance(cell, dict)) or (
        name in CONVERSATION_COLUMNS and _is_list_of_turns(cell)
    )


def _is_list_of_turns(cell: Any) -> bool:
    """A column of that name may as well hold an id."""
    return isinstance(cell, list) or (isinstance(cell, str) and re.match(r"\[\s*\{", cell) is not None)


def _without_last_reply(messages: list[Any]) -> list[Any]:
    """Drop the final replies of a published conversation. They are to be written anew, not continued."""
    kept = messages.copy()
    while kept and isinstance(kept[-1], dict) and kept[-1].get("role") == "assistant":
        kept.pop()
    return kept


def _from_sharegpt(turns: list[Any], system: Any) -> list[dict[str, Any]]:
    messages = [{"role": "system", "content": system}] if isinstance(system, str) and system else []
    for turn in turns:
        speaker = str(turn.get("from")).lower() if isinstance(turn, dict) else ""
        if speaker not in _SPEAKERS:
            raise ConfigError(
                f"A turn is from {speaker!r:.40}. Use human, gpt and system, or OpenAI's messages."
            )
        if "value" not in turn:
            raise ConfigError(f"A turn from {speaker} has no value. Fill that in.")
        messages.append({"role": _SPEAKERS[speaker], "content": turn["value"]})
    return messages


def _from_openai(given: Mapping[str, Any], url: str) -> Request:
    body = {name: plain_cell(value) for name, value in given.items() if value is not None}
    if url and not url.endswith(("/completions", "/responses")):
        raise ConfigError(f"It is for {url!r:.60}, and only completions and responses generate. Remove it.")
    options = {_AS_OPTIONS[name]: body.pop(name) for name in list(body) if name in _AS_OPTIONS}
    others = {name: value for name, value in body.items() if name not in _WITHOUT_EFFECT}
    prompt = None
    if "messages" in others:
        prompt = others.pop("messages")
    elif isinstance(others.get("prompt"), str):
        options["raw"] = others.pop("prompt")
    elif "prompt" in others:
        options["token_ids"] = others.pop("prompt")
    elif others.keys() == {"input"} and "tools" not in options:
        prompt = _from_items(others.pop("input"))
    else:
        raise ConfigError(
            "Of a response's fields, only text and samplers are read. Write it as a chat completion."
        )
    return Request(prompt, {**options, "extra_body": others} if others else options)


def _from_items(given: Any) -> Any:
    """The Responses API has its own names for a part that is text."""
    match given:
        case list():
            return [_from_items(item) for item in given]
        case {"type": "input_text" | "output_text", "text": text}:
            return {"type": "text", "text": text}
        case {"role": role, "content": content}:
            return {"role": role, "content": _from_items(content)}
    return given


def _as_text(cell: Any) -> str:
    if cell is None:
        return ""
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)


def _listed(names: Any) -> str:
    return ", ".join(f"{name!r:.40}" for name in list(names)[:12]) or "its columns"
