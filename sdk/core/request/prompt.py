"""A prompt in any of its three forms, checked before it costs anything."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from forkpoint.core.errors import ConfigError, unknown_name_error
from forkpoint.core.request.tools import Json, ReplyFormat

Message = Mapping[str, Any]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""The names under which APIs and templates keep an assistant's reasoning."""

ATTACHMENTS = (
    "reasoning_details",  # OpenRouter
    "reasoning_signature",  # of Mistral's thinking chunk
    "extra_content",  # Gemini
    "thinking_blocks",  # Anthropic's, through LiteLLM
    "reasoning_items",  # OpenAI's, through LiteLLM
    "reasoning_opaque",  # GitHub Copilot
    "encrypted_content",
)
"""Fields that a provider puts on an assistant's turn, and wants back untouched."""

PARTS = "content_parts"
"""The key under which a checked message keeps content that is not all text. `content` has the text."""

_TEXT_PARTS = ("text", "refusal", "thinking")
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True, slots=True)
class Prompt:
    """Messages for the chat template, raw text, or token ids. The output continues `prefill`."""

    messages: Sequence[Message] | None = None
    raw: str | None = None
    token_ids: Sequence[int] | None = None
    prefill: str = ""
    format: ReplyFormat = field(default_factory=ReplyFormat)
    tools_in_messages: bool = False
    """The tools have been written into the messages, so a template must not be given them."""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    own_values: Collection[str] | None = None
    """The names of the sampler options that a call sets, if the call leaves its strategy to a gateway."""
    rendered_ids: Sequence[int] | None = None
    """In an episode, the ids to use for the messages and the prefill. Earlier turns are as sampled."""
    drops_reasoning: bool = False
    """Whether the prefill was a message with reasoning, which a prefill has no place for."""

    @property
    def shown_tools(self) -> Sequence[Json]:
        """The tools to give to a chat template."""
        return () if self.tools_in_messages or self.format.choice == "none" else self.format.tools

    @property
    def media(self) -> list[str]:
        """The types of the parts that are not text, such as image_url."""
        parts = (part for message in self.messages or () for part in message.get(PARTS, ()))
        return list(dict.fromkeys(part["type"] for part in parts if is_media(part)))

    @property
    def involves_tools(self) -> bool:
        messages = self.messages or ()
        has_used_tools = any(message["role"] == "tool" or message.get("tool_calls") for message in messages)
        return has_used_tools or self.format.choice != "none"


def parse_messages(prompt: str | Iterable[Message]) -> tuple[list[Message], Message | None]:
    """Checked copies of the messages, and apart from them a final assistant message that is a prefill."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, Mapping | bytes) or not isinstance(prompt, Iterable):
        raise ConfigError(f"The prompt must be a string or a list of messages, not {type(prompt).__name__}.")
    messages = [checked_message(message, f"messages[{index}]") for index, message in enumerate(prompt)]

    prefill = None
    if messages and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
        if PARTS in messages[-1]:
            raise ConfigError(
                "A final assistant message is a prefill, and so only text. End with a user message."
            )
        prefill = messages.pop()
    if not any(message["content"].strip() or PARTS in message for message in messages):
        raise ConfigError("The prompt is empty. Give some text, or a user message that has content.")
    return messages, prefill


def reasoning_of(message: Message) -> str:
    """The message's reasoning, whichever field holds it."""
    texts = (message.get(name) for name in REASONING_FIELDS)
    return next((text for text in texts if text and isinstance(text, str)), "")


def is_media(part: object) -> bool:
    """Whether a part of a message's content is an image, audio, a file or the like."""
    return isinstance(part, Mapping) and isinstance(part.get("type"), str) and part["type"] not in _TEXT_PARTS


def require_unicode(text: str, what: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ConfigError(
            f"{what} is not valid Unicode at character {error.start}. Check the encoding it was read with."
        ) from None
    return text


def checked_message(message: object, where: str) -> Message:
    if hasattr(message, "model_dump"):  # a reply of the openai package, passed back
        message = message.model_dump(exclude_none=True)
    if not isinstance(message, Mapping) or "role" not in message:
        raise ConfigError(f'{where} must be a mapping like {{"role": "user", "content": "Hello"}}.')
    if message["role"] not in _ROLES:
        raise unknown_name_error(f"role in {where}:", message["role"], _ROLES)

    _check_calls(message.get("tool_calls") or [], where)
    content = message.get("content")
    if content is None and message["role"] in ("assistant", "tool"):
        content = message.get("refusal") or ""
    elif isinstance(content, list):
        message = {**_thinking_chunks(content), **message}
        if any(map(is_media, content)):
            message[PARTS] = list(content)
        content = "".join(_text_of(part, where) for part in content if not is_media(part))
    if not isinstance(content, str):
        raise ConfigError(f'{where} needs a "content" that is a string or a list of parts.')
    role = "system" if message["role"] == "developer" else message["role"]
    return {**message, "role": role, "content": require_unicode(content, where)}


def _check_calls(calls: object, where: str) -> None:
    for call in calls if isinstance(calls, list | tuple) else [None]:
        match call:
            case {"function": {"name": str(), "arguments": str()}}:
                continue
        raise ConfigError(
            f"Each tool call in {where} needs a function with a name, and arguments as JSON text."
        )


def _thinking_chunks(parts: Sequence[object]) -> dict[str, Any]:
    """Reasoning that is given within the content, as Mistral's API gives it."""
    fields: dict[str, Any] = {}
    texts = []
    for part in parts:
        match part:
            case {"type": "thinking", "thinking": str() | list() as thinking, **rest}:
                chunks = [{"type": "text", "text": thinking}] if isinstance(thinking, str) else thinking
                texts += [_text_of(chunk, "A thinking chunk") for chunk in chunks]
                if isinstance(rest.get("signature"), str):
                    fields["reasoning_signature"] = rest["signature"]
    return {**fields, "reasoning_content": "".join(texts)} if texts else fields


def _text_of(part: object, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "thinking", "thinking": str() | list()}:
            return ""
    raise ConfigError(
        f'{where} has a part that cannot be read. Write text as {{"type": "text", "text": ...}}.'
    )
