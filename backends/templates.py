"""Chat templates and tokenizers, for the backends that apply them on this side."""

from collections.abc import Awaitable, Callable
from typing import Any

from forkpoint.backends.calls import with_parsed_arguments
from forkpoint.core.errors import CapabilityError, ConfigError, missing_extra
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.tokens import Token

END_TOKENS = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|return|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<end_of_turn>",
    "<eos>",
    "</s>",
)
"""What the common model families call the end of a turn or a text."""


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


def render(tokenizer: Any, prompt: Prompt) -> str:
    """The messages as the model's text. The prefill is added afterwards, so no template can trim it."""
    assert prompt.messages is not None
    if not tokenizer.chat_template:
        lines = [f"{message['role']}: {message['content']}" for message in prompt.messages]
        return "\n".join([*lines, "assistant:"]) + prompt.prefill
    try:
        text: str = tokenizer.apply_chat_template(
            with_parsed_arguments(prompt.messages),
            tools=list(prompt.shown_tools) or None,
            add_generation_prompt=True,
            tokenize=False,
            **prompt.chat_template_kwargs,
        )
    except Exception as error:  # a template can raise anything
        raise ConfigError(f"The model's chat template refused these messages: {error}") from error
    return text + prompt.prefill


async def continuation(text: str, encode: Callable[[str], Awaitable[list[Token]]]) -> list[Token]:
    """Tokens for text that follows other text.

    SentencePiece puts a space before whatever it encodes. So where the plain tokens do not spell the
    text, encode it after an anchor, and drop the anchor's tokens.
    """
    if not text:
        return []
    wanted = text.encode()
    for anchor in ("", "\n", "\x01"):
        tokens = await encode(anchor + text)
        while sum(len(token.bytes) for token in tokens) > len(wanted):
            tokens = tokens[1:]
        if b"".join(token.bytes for token in tokens) == wanted:
            return tokens
    raise CapabilityError(f"The model's tokenizer cannot spell {text!r}. Insert other text.")
