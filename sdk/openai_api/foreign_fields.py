"""The names that vLLM, SGLang, llama.cpp and KoboldCpp have for the options of a request."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import msgspec

_SPELLINGS = {
    "max_length": "max_tokens",
    "max_new_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "sampler_seed": "seed",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
}
_STOP_FIELDS = ("stop_sequence", "stopping_strings")
_STRUCTURED_OUTPUTS = {"json": "json_schema", "regex": "regex", "choice": "choice"}
_TEXT = {"type": "text"}
_OBJECT = {"type": "json_object"}
_MEAN_UNSET = {"seed": (-1, 0xFFFFFFFF), "max_tokens": (-1, -2), "top_k": (-1,)}


def with_usual_names(document: Mapping[str, Any]) -> dict[str, Any]:
    """The body in the terms of Chat Completions. Where a field is given twice, the usual name wins."""
    body = dict(document)
    for foreign, usual in _SPELLINGS.items():
        if foreign in body:
            body.setdefault(usual, body.pop(foreign))
    for name, values in _MEAN_UNSET.items():
        if body.get(name) in values:
            del body[name]

    for name in _STOP_FIELDS:
        if name in body:
            body["stop"] = list(dict.fromkeys([*_strings(body.get("stop")), *_strings(body.pop(name))]))
    if "trim_stop" in body:
        body.setdefault("include_stop_str_in_output", not body.pop("trim_stop"))
    if ranks := body.pop("n_probs", 0):
        body.update(logprobs=True, top_logprobs=body.get("top_logprobs") or ranks)
    if "enable_thinking" in body:
        switches = msgspec.convert(body.get("chat_template_kwargs", {}), dict[str, Any])
        body["chat_template_kwargs"] = {"enable_thinking": body.pop("enable_thinking"), **switches}
    if isinstance(body.get("custom_params"), dict) and body["custom_params"].keys() == {"thinking_budget"}:
        body["thinking_token_budget"] = body.pop("custom_params")["thinking_budget"]
    _read_constraints(body)
    return body


def _read_constraints(body: dict[str, Any]) -> None:
    """A schema becomes the `response_format`. A regex and a choice stay, for `SamplerFields`."""
    given = msgspec.convert(body.pop("structured_outputs", {}), dict[str, Any])
    for foreign, usual in _STRUCTURED_OUTPUTS.items():
        if value := given.pop(foreign, None):
            body[usual] = value
    wants_object = given.pop("json_object", None)
    if any(given.values()):
        body["structured_outputs"] = given  # such as a grammar, which is then reported as not applied

    format = body.get("response_format", _TEXT)
    if wants_object and format == _TEXT:
        body["response_format"] = _OBJECT
    schema = body.pop("json_schema", None)
    if schema in (None, ""):
        return
    schema = msgspec.json.decode(schema) if isinstance(schema, str) else schema
    match format:
        case {"type": "text" | "json_object"}:  # a schema is the stricter of the two
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        case {"json_schema": {"schema": usual_schema}} if usual_schema != schema:
            body["json_schema"] = schema  # which is then reported as not applied


def any_of(choices: list[str]) -> str:
    """A regular expression for exactly these texts."""
    return "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", choice) for choice in choices)


def _strings(given: object) -> list[str]:
    return [given] if isinstance(given, str) else msgspec.convert(given or [], list[str])
