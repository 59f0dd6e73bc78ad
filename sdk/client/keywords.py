"""The keywords of a call, and those that a client or a profile can give a default."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from forkpoint.client import specs
from forkpoint.core.errors import ConfigError
from forkpoint.core.request.options import BASE_VALUES, Options
from forkpoint.core.request.prompt import Message

PromptArgument = str | Iterable[Message] | None

DEFAULTS = (
    "max_tokens",
    "stop",
    "strict",
    "chat_template_kwargs",
    "extra_body",
    "max_requests",
    "max_billed_tokens",
    "deadline",
)
"""The options that tend to follow the backend, and not the prompt."""


class DefaultSeed(int):
    """A seed that the user did not ask for. It seeds the client's draws, and binds no server to a seed."""


class Keywords(TypedDict, total=False):
    """The keywords of `generate` and `stream`. None stands for the default."""

    strategy: specs.StrategySpec | None
    n: int | None
    max_tokens: int | None
    stop: str | Sequence[str] | None
    seed: int | None
    strict: bool | None
    trace: bool | None
    logprobs: bool | None
    top_logprobs: int | None
    sampling_mask: bool | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    system: str | None
    prefill: str | None
    raw: str | None
    token_ids: Sequence[int] | None
    max_prompt_tokens: int | None
    truncate_prompt: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    extra_body: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    response_format: Mapping[str, Any] | type | None
    max_requests: int | None
    max_billed_tokens: int | None
    deadline: float | None


class ChoiceKeywords(TypedDict, total=False):
    """The keywords of `choose`. The last three matter only where it has to count samples."""

    system: str | None
    prefill: str | None
    raw: str | None
    token_ids: Sequence[int] | None
    strict: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    extra_body: Mapping[str, Any] | None
    max_requests: int | None
    max_billed_tokens: int | None
    deadline: float | None
    n: int | None
    max_tokens: int | None
    seed: int | None


def split_defaults(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The defaults for calls, checked, and what is left for the backend."""
    for name, value in given.items():
        if name in BASE_VALUES:
            rule = f'{{name = "sample", {name} = {value}}}'
            raise ConfigError(
                f"{name} belongs to a strategy. Set it in a rule that has it, add {rule} to the strategy's "
                "list, or pass it with each call."
            )
        if name in Options.fields() and name not in DEFAULTS:
            raise ConfigError(f"{name} has no default for a client or a profile. Pass it with each call.")
    defaults = {name: copy.deepcopy(value) for name, value in given.items() if name in DEFAULTS}
    Options.parse(defaults)
    return defaults, {name: value for name, value in given.items() if name not in DEFAULTS}


def merge_options(defaults: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Merge keywords into defaults. A keyword of None is ignored, and mappings are merged one level deep."""
    values = dict(defaults)
    for name, value in keywords.items():
        if isinstance(value, Mapping) and name in DEFAULTS and isinstance(values.get(name), Mapping):
            values[name] = {**values[name], **value}
        elif value is not None:
            values[name] = value
    return values
