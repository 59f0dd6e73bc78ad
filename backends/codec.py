"""Prompts, token ids and grammars, for the backends that hold the model's tokenizer."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from forkpoint.backends.formats.derive import FormatChoice
from forkpoint.backends.formats.prompts import render_fitted, with_usable_tools
from forkpoint.backends.templates import continuation, read_format, render, with_one_bos
from forkpoint.backends.vocabulary import read_vocabulary
from forkpoint.core.contracts.backend import Form
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import ConfigError
from forkpoint.core.formats.model_format import ModelFormat
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.request.tools import ReplyFormat
from forkpoint.core.sampling.tokens import Token, ids_of

if TYPE_CHECKING:
    from forkpoint.backends.formats.masks import Constraint, Grammars
    from forkpoint.core.grammars.vocabulary import Vocabulary

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    """A prompt as text and as ids, with the chat template and the prefill."""

    text: str
    ids: tuple[int, ...]
    reply: ReplyFormat
    format: ModelFormat
    """The model's, with the form of calls that this prompt asks for."""


class AsyncTokenizer:
    def __init__(self, tokenizer: Any, model: Any, size: int, choice: FormatChoice) -> None:
        """Read the model's format, which blocks. `size` is the logits' width, and `model` may be None."""
        self.tokenizer = tokenizer
        self.chat = read_format(tokenizer, model, choice)
        self.tokens = read_vocabulary(tokenizer, size, self.chat.model.end_tokens, self.chat.markup)
        self.can_end = any(token.is_end for token in self.tokens)
        """Whether the model has an end-of-text token, without which a mask could not end a reply."""
        self._grammars: Grammars | None = None
        self._vocabulary: Vocabulary | None = None
        self._thread = ThreadPoolExecutor(1, "forkpoint-tokenizer")

    async def run(self, work: Callable[[], T]) -> T:
        """Run work on the tokenizer's own thread. It is unsafe to share, and must not wait for the model."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def encode(self, prompt: Prompt, ledger: Ledger) -> EncodedPrompt:
        prompt, format = with_usable_tools(prompt, self.chat, ledger)
        if prompt.rendered_ids is not None:
            return await self._of_ids(prompt.rendered_ids, "", prompt.format, format)
        if prompt.token_ids is not None:
            return await self._of_ids(prompt.token_ids, prompt.prefill, prompt.format, format)

        if prompt.raw is not None:
            text = prompt.raw + prompt.prefill
        else:
            rendered = await render_fitted(prompt, self.chat, self._render)
            text = "".join(format.thinking.join(rendered, prompt.prefill))
        is_templated = prompt.raw is None and self.tokenizer.chat_template  # it writes its own special tokens
        ids = await self.run(
            lambda: self.tokenizer.encode(text, add_special_tokens=not is_templated, verbose=False)
        )
        return EncodedPrompt(text, with_one_bos(ids, self.tokenizer.bos_token_id), prompt.format, format)

    async def constrain(self, prompt: EncodedPrompt, form: Form, ledger: Ledger) -> Constraint:
        """Start to hold a reply to the grammar of its calls, or to its schema."""
        calls = prompt.format.calls if form == "call" else None
        constraint = await self.run(lambda: self._loaded_grammars().constrain(prompt.reply, calls))
        is_promised = form == "typed" or prompt.reply.choice == "required"
        if constraint.relaxed and is_promised:
            ledger.note(
                "ignored_setting", f"Part of the schema is only checked afterwards: {constraint.relaxed}"
            )
        return constraint

    def start(self, work: Callable[[], T]) -> Future[T]:
        """Start work on the tokenizer's thread, such as a grammar's mask, to run beside a forward pass."""
        return self._thread.submit(work)

    async def vocabulary(self) -> Vocabulary:
        return self._vocabulary or await self.run(self._compiled_vocabulary)

    async def tokenize(self, text: str) -> list[Token]:
        async def encode(text: str) -> list[Token]:
            ids = await self.run(lambda: self.tokenizer.encode(text, add_special_tokens=False))
            return [self.tokens[id] for id in ids]

        return await continuation(text, encode)

    def token(self, id: int) -> Token:
        return self.tokens[id] if id < len(self.tokens) else Token(b"", id, "special")  # logits may be padded

    def require_known(self, ids: Sequence[int]) -> None:
        if max(ids) >= len(self.tokens):
            raise ConfigError(
                f"token_ids has {max(ids)}, but this model's ids end at {len(self.tokens) - 1}."
            )

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    async def _of_ids(
        self, ids: Sequence[int], prefill: str, reply: ReplyFormat, format: ModelFormat
    ) -> EncodedPrompt:
        self.require_known(ids)
        text = await self.run(lambda: self.tokenizer.decode(list(ids)))
        return EncodedPrompt(text + prefill, (*ids, *ids_of(await self.tokenize(prefill))), reply, format)

    async def _render(self, prompt: Prompt) -> str:
        return await self.run(lambda: render(self.tokenizer, prompt))

    def _compiled_vocabulary(self) -> Vocabulary:
        from forkpoint.core.grammars.vocabulary import Vocabulary

        self._vocabulary = self._vocabulary or Vocabulary(self.tokens)
        return self._vocabulary

    def _loaded_grammars(self) -> Grammars:
        if self._grammars is None:
            from forkpoint.backends.formats.masks import Grammars

            self._grammars = Grammars(self.tokenizer, self.tokens)
        return self._grammars
