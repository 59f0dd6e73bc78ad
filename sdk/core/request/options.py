"""The options of one call."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from forkpoint.core.errors import ConfigError
from forkpoint.core.request.prompt import Message, Prompt, parse_messages, reasoning_of, require_unicode
from forkpoint.core.request.tools import ReplyFormat
from forkpoint.core.settings import (
    Count,
    Mass,
    Natural,
    NonNegative,
    Penalty,
    Positive,
    Probability,
    Settings,
    Text,
)

BASE_VALUES = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    name: ClassVar[str] = "generate"

    n: Count | None = None
    max_tokens: Count = 1024
    stop: Text | tuple[Text, ...] = ()
    seed: int | None = None
    strict: bool = False
    trace: bool = False
    logprobs: bool = True
    top_logprobs: Natural = 0
    sampling_mask: bool = False

    temperature: NonNegative | None = None
    top_p: Mass | None = None
    top_k: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    min_p: Probability | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None

    system: str | None = None
    prefill: str = ""
    raw: Text | None = None
    token_ids: Annotated[tuple[Natural, ...], Meta(min_length=1)] | None = None
    max_prompt_tokens: Count | None = None
    truncate_prompt: bool = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    extra_body: dict[str, Any] = field(default_factory=dict, repr=False)

    tools: tuple[dict[str, Any], ...] = ()
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: Any = None

    max_requests: Count | None = None
    max_billed_tokens: Count | None = None
    deadline: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.truncate_prompt and not self.max_prompt_tokens:
            raise ConfigError("truncate_prompt needs a length. Set max_prompt_tokens.")
        for name in ("top_logprobs", "sampling_mask"):
            if getattr(self, name) and not self.logprobs:
                raise ConfigError(f"{name} needs logprobs, which are switched off. Drop one of the two.")

    @property
    def stops(self) -> tuple[str, ...]:
        stops = (self.stop,) if isinstance(self.stop, str) else self.stop
        return tuple(require_unicode(stop, "stop") for stop in stops)

    @property
    def base_values(self) -> Mapping[str, float]:
        """The sampler settings that the caller gave, which replace the strategy's own."""
        values = {name: getattr(self, name) for name in BASE_VALUES}
        return {name: value for name, value in values.items() if value is not None}

    def prompt(self, given: str | Iterable[Message] | None) -> Prompt:
        if sum(form is not None for form in (given, self.raw, self.token_ids)) != 1:
            raise ConfigError("Give exactly one of: a prompt (text or messages), raw=, or token_ids=.")
        messages, begun = (None, None) if given is None else parse_messages(given)
        prefill = begun["content"] if begun else ""
        if prefill and self.prefill:
            raise ConfigError(
                "A final assistant message is a prefill already. Give it or prefill=, not both."
            )
        if self.system:
            if messages is None:
                raise ConfigError(
                    "system= needs a chat prompt. With raw= or token_ids=, write it into those."
                )
            messages.insert(0, {"role": "system", "content": require_unicode(self.system, "system")})
        format = ReplyFormat.parse(
            self.tools, self.tool_choice, self.parallel_tool_calls, self.response_format
        )
        if self.raw is not None and not format.is_prose:
            raise ConfigError("Tools and response_format need a chat prompt or token_ids=, not raw=.")
        if format.is_constrained and (prefill or self.prefill):
            raise ConfigError("A required tool call or a response_format cannot follow a prefill. Drop one.")
        return Prompt(
            messages=messages,
            raw=self.raw and require_unicode(self.raw, "raw"),
            token_ids=self.token_ids,
            prefill=prefill or require_unicode(self.prefill, "prefill"),
            drops_reasoning=bool(begun and reasoning_of(begun)),
            format=format,
            chat_template_kwargs=self.chat_template_kwargs,
            extra_body=self.extra_body,
        )
