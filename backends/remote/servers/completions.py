"""Raw completions, with a Hugging Face chat template applied here. For endpoints without chat prefill."""

import asyncio
from typing import Any

from forkpoint.backends.formats.derive import ChatFormat
from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.wire.extra_body import ExtraFields
from forkpoint.backends.remote.wire.openai import OpenAIRoute, TextReader, openai_fields
from forkpoint.backends.remote.wire.request import DraftRequest, RenderedPrompt
from forkpoint.backends.remote.wire.route import Post, refuse_token_ids
from forkpoint.backends.remote.wire.templated import TemplatedRoute, token_fields
from forkpoint.backends.templates import load_tokenizer, read_format, render
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import ConfigError
from forkpoint.core.request.prompt import Prompt


class CompletionsRoute(TemplatedRoute, OpenAIRoute):
    takes_n = True
    extra_fields = ExtraFields("logit_bias presence_penalty frequency_penalty")

    _tokenizer: Any = None

    async def setup(self, dialect: Dialect) -> dict[str, Any]:
        name = self.endpoint.settings.tokenizer
        if not name:
            self.chat_format = ChatFormat(self.format_choice.without_template())
            return {}
        tokenizer = self._tokenizer = await asyncio.to_thread(load_tokenizer, name)
        chat = await asyncio.to_thread(read_format, tokenizer, None, self.format_choice)
        special = [added.content for added in tokenizer.added_tokens_decoder.values() if added.special]
        if chat.model.thinks and any(token in chat.model.thinking.markup for token in special):
            self.hidden_markers = (
                "The model marks its thinking with special tokens, which a completions route may leave out. "
                "Unset tokenizer, so that the server's chat route parts the reply."
            )
        self.chat_format = chat
        return {"vocabulary": len(tokenizer), **token_fields(chat, dialect)}

    async def render(self, prompt: Prompt, dialect: Dialect, ledger: Ledger) -> RenderedPrompt:
        if self._tokenizer is None:
            raise ConfigError(
                "The completions route needs a chat template. Set tokenizer to the model's Hugging Face "
                "name or folder, or send raw= text."
            )
        return RenderedPrompt(prompt, render(self._tokenizer, prompt))

    async def complete(self, start: RenderedPrompt, kept: str, added: str) -> RenderedPrompt:
        tokenizer = self._tokenizer
        if tokenizer and tokenizer.bos_token_id in tokenizer.encode(""):  # the server will add it again
            kept = kept.removeprefix(tokenizer.bos_token)
        return RenderedPrompt(start.prompt, kept + added)

    async def untemplated(self, prompt: Prompt) -> RenderedPrompt:
        refuse_token_ids(prompt)
        return await self.complete(RenderedPrompt(prompt), prompt.raw or "", prompt.prefill)

    def draft(self, request: DraftRequest) -> Post:
        body = openai_fields(request, self.model, integer_logprobs=True)
        body["prompt"] = request.text()
        return self.post(f"{self.base}/completions", body, request, TextReader(request))


ROUTE = CompletionsRoute
