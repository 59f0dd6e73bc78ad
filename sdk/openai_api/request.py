"""The one request that every route is translated to, and its way to the keywords of `generate`."""

from __future__ import annotations

import codecs
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import msgspec

from forkpoint.client import specs
from forkpoint.client.keywords import Keywords
from forkpoint.core.errors import ConfigError
from forkpoint.core.request.prompt import ATTACHMENTS, REASONING_FIELDS, Message
from forkpoint.core.request.tools import ReplyFormat
from forkpoint.core.settings import Count, Natural, Positive
from forkpoint.openai_api import guard
from forkpoint.openai_api.foreign_fields import with_usual_names
from forkpoint.openai_api.guard import Limits
from forkpoint.openai_api.sampler_fields import SamplerFields
from forkpoint.openai_api.schema_guard import check_constraints
from forkpoint.strategies import Constrain

Shape = TypeVar("Shape", bound=msgspec.Struct)

_LEAST_MASS = 1e-9
_MOST_NAMES = 64  # of unknown fields, to report
_LONGEST_NAME = 80

_FORWARDED = ("logit_bias", "reasoning_effort", "verbosity")
_WITHOUT_EFFECT = (
    *("metadata", "client_metadata", "prediction", "safety_identifier", "service_tier", "store", "user"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("cache_control", "context_management", "diagnostics", "inference_geo", "speed"),  # Anthropic
    *("priority", "request_id", "session_id", "rid", "stream_interval"),  # vLLM, SGLang
    *("cache_prompt", "id_slot", "n_cache_reuse", "return_progress", "timings_per_token"),  # llama.cpp
    *("genkey", "quiet", "max_context_length"),  # KoboldCpp
)
_MESSAGE_FIELDS = (
    "role",
    "content",
    "name",
    "refusal",
    "tool_call_id",
    "tool_calls",
    *REASONING_FIELDS,
    *ATTACHMENTS,
)


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ChatRequest(msgspec.Struct, kw_only=True):
    """The fields, by the names that Chat Completions has for them."""

    messages: list[dict[str, Any]]
    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions | None = None
    n: Count = 1
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    logprobs: bool = False
    top_logprobs: Natural = 0
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    modalities: list[Literal["text"]] = []

    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, float] = {}
    reasoning_effort: str = ""
    verbosity: str = ""

    # Beyond OpenAI's.
    strategy: str | dict[str, Any] | list[Any] | None = None
    top_k: int | None = None
    min_p: float | None = None
    strict: bool | None = None
    max_requests: Count | None = None
    max_billed_tokens: Count | None = None
    deadline: Positive | None = None
    chat_template_kwargs: dict[str, Any] = {}
    return_token_ids: bool = False
    include_stop_str_in_output: bool = False
    # How clients of vLLM ask for what is always done here with a final assistant message.
    continue_final_message: bool = True
    add_generation_prompt: bool = False

    @property
    def prompt(self) -> list[Message]:
        """Other fields stay behind, since a server might take one as the address of an image."""
        return [
            {name: it[name] for name in _MESSAGE_FIELDS if it.get(name) is not None} for it in self.messages
        ]

    @property
    def forwarded(self) -> dict[str, Any]:
        """What only a server behind this one can apply."""
        return {name: value for name in _FORWARDED if (value := getattr(self, name))}

    @property
    def length(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def schemas(self) -> list[Any]:
        """The JSON schemas of the tools and of the typed output."""
        reply = ReplyFormat.parse(
            self.tools, self.tool_choice, self.parallel_tool_calls, self.response_format
        )
        return [*(tool["function"].get("parameters") for tool in self.tools), reply.schema]

    def keywords(self, limits: Limits, defaults: Mapping[str, Any]) -> Keywords:
        """A length or a budget that the request leaves out is the client's default, within the limit."""
        unless_given = {
            name: min(defaults.get(name, math.inf), getattr(limits, name))
            for name in ("max_tokens", "max_requests", "max_billed_tokens")
        }
        return Keywords(
            n=self.n,
            max_tokens=self.length or unless_given["max_tokens"],
            stop=self.stop,
            seed=self.seed,
            strict=self.strict,
            top_logprobs=self.top_logprobs or int(self.logprobs),
            temperature=self.temperature,
            top_p=_LEAST_MASS if self.top_p == 0 else self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.response_format,
            chat_template_kwargs=self.chat_template_kwargs,
            extra_body=self.forwarded,
            max_requests=self.max_requests or unless_given["max_requests"],
            max_billed_tokens=self.max_billed_tokens or unless_given["max_billed_tokens"],
            deadline=self.deadline,
        )

    def check(self, limits: Limits) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ConfigError("top_logprobs needs logprobs to be true.")
        has_prefill = self.messages and self.messages[-1].get("role") == "assistant"
        if has_prefill and (self.add_generation_prompt or not self.continue_final_message):
            raise ConfigError("A final assistant message is always continued. Add a user message after it.")

        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        limits.require("max_tokens", self.length or 0, "The length")
        limits.require("max_requests", self.max_requests or 0, "max_requests")
        limits.require("max_billed_tokens", self.max_billed_tokens or 0, "max_billed_tokens")
        limits.require("stops", len(stops), "The number of stop strings")
        limits.require("phrase_length", max(map(len, stops), default=0), "A stop string's length")
        limits.require("messages", len(self.messages), "The number of messages")
        for message in self.messages:
            guard.check_media(message.get("content"), limits)
        guard.check_template_switches(self.chat_template_kwargs)


@dataclass(slots=True)
class ApiRequest:
    fields: ChatRequest
    samplers: SamplerFields
    strategy: list[specs.Part] | None
    """The strategy that the request names."""
    rules: dict[str, specs.Part]
    """The rules that the sampler fields turn on, by the name of the field."""
    ignored: list[str]
    """The fields that could change the reply, and are not applied."""

    @classmethod
    def of(cls, document: Mapping[str, Any], limits: Limits, left_out: Sequence[str] = ()) -> ApiRequest:
        """Read a body in the terms of Chat Completions, and check it against the limits. This blocks."""
        given = {name: value for name, value in document.items() if value is not None}
        with as_config_error():
            given = with_usual_names(given)
            known = {*ChatRequest.__struct_fields__, *_WITHOUT_EFFECT}
            others = {name: value for name, value in given.items() if name not in known}
            fields = msgspec.convert(given, ChatRequest)
            samplers, unknown = SamplerFields.split(others)
            rules = samplers.rules(fields.temperature)
        fields.check(limits)
        if any(message.get("function_call") for message in fields.messages):  # the form before `tool_calls`
            unknown.append("messages.function_call")

        parts = [*specs.listed(fields.strategy), *rules.values()]
        guard.check_strategy(fields.strategy, limits)
        guard.check_strategy([rule for name, rule in rules.items() if name != "choice"], limits)
        check_constraints([*fields.schemas, *_constraints(parts)], limits)
        return cls(
            fields,
            samplers,
            None if fields.strategy is None else specs.build(fields.strategy),
            dict(zip(rules, specs.build(list(rules.values())), strict=True)),
            [name[:_LONGEST_NAME] for name in list(dict.fromkeys([*left_out, *unknown]))[:_MOST_NAMES]],
        )


def _constraints(parts: Sequence[Any]) -> Iterator[Any]:
    for part in parts:
        if isinstance(part, Mapping) and specs.lookup(part.get("name")) is Constrain:
            yield from (part.get("schema"), part.get("regex"))


def read_document(body: bytes, limits: Limits) -> dict[str, Any]:
    """The fields of a body, less those that are null."""
    guard.check_values(body, limits)
    try:
        with as_config_error():
            document = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except RecursionError:
        raise guard.too_deep(limits) from None
    guard.check_nesting(document, limits)
    return {name: value for name, value in document.items() if value is not None}


def take(document: Mapping[str, Any], shape: type[Shape]) -> tuple[Shape, dict[str, Any]]:
    """A route's own fields, and the others, which it shares with Chat Completions."""
    with as_config_error():
        own = msgspec.convert(document, shape)
    return own, {name: value for name, value in document.items() if name not in shape.__struct_fields__}


@contextmanager
def as_config_error() -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"The body is not a valid request in UTF-8 JSON: {error}.") from None
