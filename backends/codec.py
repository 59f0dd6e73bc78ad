"""Text to token ids, for the backends that hold the model's tokenizer."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from forkpoint.backends.templates import continuation, render
from forkpoint.core.errors import ConfigError
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.tokens import Token, ids_of

T = TypeVar("T")


class AsyncTokenizer:
    def __init__(self, tokenizer: Any, tokens: Sequence[Token]) -> None:
        self.tokenizer, self.tokens = tokenizer, tokens
        self._thread = ThreadPoolExecutor(1, "forkpoint-tokenizer")

    async def run(self, work: Callable[[], T]) -> T:
        """On a thread of its own: a tokenizer is not safe to share, and must not wait for a forward pass."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def encode(self, prompt: Prompt) -> tuple[str, tuple[int, ...]]:
        """The text and the ids of the prompt with its prefill."""
        if prompt.token_ids is None:
            return await self.run(lambda: self._encode(prompt))
        self.require_known(prompt.token_ids)
        text = await self.run(lambda: self.tokenizer.decode(prompt.token_ids))
        prefill = ids_of(await self.tokenize(prompt.prefill))
        return text + prompt.prefill, (*prompt.token_ids, *prefill)

    async def tokenize(self, text: str) -> list[Token]:
        async def encode(text: str) -> list[Token]:
            ids = await self.run(lambda: self.tokenizer.encode(text, add_special_tokens=False))
            return [self.tokens[id] for id in ids]

        return await continuation(text, encode)

    def require_known(self, ids: Sequence[int]) -> None:
        if max(ids) >= len(self.tokens):
            raise ConfigError(
                f"token_ids has {max(ids)}, but this model's ids end at {len(self.tokens) - 1}."
            )

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _encode(self, prompt: Prompt) -> tuple[str, tuple[int, ...]]:
        text = render(self.tokenizer, prompt) if prompt.raw is None else prompt.raw + prompt.prefill
        templated = prompt.raw is None and self.tokenizer.chat_template  # it writes its own special tokens
        return text, tuple(self.tokenizer.encode(text, add_special_tokens=not templated, verbose=False))
