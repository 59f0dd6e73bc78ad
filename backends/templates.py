"""Chat templates and tokenizers, for the backends that apply them on this side."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

from forkpoint.backends.formats.derive import ChatFormat, FormatChoice, derive
from forkpoint.backends.formats.history import HistoryStyle
from forkpoint.backends.vocabulary import end_pieces, has_dummy_space
from forkpoint.core.errors import CapabilityError, ConfigError, missing_extra
from forkpoint.core.request.prompt import Message, Prompt
from forkpoint.core.request.tools import Json
from forkpoint.core.sampling.tokens import Token

ANCHORS = ("", "\n", "\x01")
"""SentencePiece puts a space before whatever it encodes. So text is tried after each of these in turn."""

_STYLES = (HistoryStyle(parses_arguments=True), HistoryStyle(parses_arguments=False))


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise missing_extra("templates", "A Hugging Face chat template", error) from None
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise cannot_load(name, error) from error


def cannot_load(name: str, error: Exception) -> ConfigError:
    cause = " ".join(str(error).split())[:300]
    return ConfigError(
        f"Cannot load {name!r}. Give a Hugging Face model name or a folder with its files; a model that "
        f"ships its own code also needs trust_remote_code=True. ({cause})"
    )


def read_format(tokenizer: Any, model: Any, choice: FormatChoice) -> ChatFormat:
    """The format of a model whose tokenizer is here. It blocks, and is for a worker thread."""

    async def render_trial(messages: Sequence[Message], tools: Sequence[Json]) -> str | None:
        try:
            return _apply_template(tokenizer, messages, tools, {})
        except ConfigError:
            return None

    async def control_tokens(_: str) -> Collection[str]:
        return [added.content for added in tokenizer.added_tokens_decoder.values()]

    return asyncio.run(
        derive(
            render_trial,
            control_tokens,
            choice,
            end_tokens=end_pieces(tokenizer, model),
            has_dummy_space=has_dummy_space(tokenizer),
            styles=_STYLES,
        )
    )


def render(tokenizer: Any, prompt: Prompt) -> str:
    """The messages as the model's text. The prefill is added afterwards, so that no template can trim it."""
    assert prompt.messages is not None
    return _apply_template(tokenizer, prompt.messages, prompt.shown_tools, prompt.chat_template_kwargs)


def _apply_template(
    tokenizer: Any, messages: Sequence[Message], tools: Sequence[Json], switches: Mapping[str, Any]
) -> str:
    if not tokenizer.chat_template:
        lines = [f"{message['role']}: {message['content']}" for message in messages]
        return "\n".join([*lines, "assistant:"])
    try:
        text: str = tokenizer.apply_chat_template(
            messages, tools=list(tools) or None, add_generation_prompt=True, tokenize=False, **switches
        )
    except Exception as error:  # a template can raise anything
        raise ConfigError(f"The model's chat template refused these messages: {error}") from error
    return text


def with_one_bos(ids: Sequence[int], bos: int | None) -> tuple[int, ...]:
    """Drop a second BOS token, which the tokenizer adds to text that already begins with one."""
    return tuple(ids[1:] if list(ids[:2]) == [bos, bos] else ids)


async def continuation(text: str, encode: Callable[[str], Awaitable[list[Token]]]) -> list[Token]:
    """Tokens for text that follows other text."""
    if not text:
        return []
    for anchor in ANCHORS:
        tokens = spelling_of(text, await encode(anchor + text))
        if tokens is not None:
            return tokens
    raise CapabilityError(f"The model's tokenizer cannot spell {text!r}. Insert other text.")


def spelling_of(text: str, tokens: list[Token]) -> list[Token] | None:
    """The last of `tokens`, if they spell exactly `text`. Those before them are an anchor's."""
    wanted = text.encode()
    while sum(len(token.bytes) for token in tokens) > len(wanted):
        tokens = tokens[1:]
    return tokens if b"".join(token.bytes for token in tokens) == wanted else None
