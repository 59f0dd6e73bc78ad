"""Raw completions, with a Hugging Face chat template applied here. For endpoints without chat prefill."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.routes.route import Exchange, RenderedPrompt, refuse_token_ids
from forkpoint.backends.remote.routes.wire import OpenAIRoute, openai_fields, openai_stream
from forkpoint.backends.templates import load_tokenizer, render
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import ConfigError
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.step import Step


class CompletionsRoute(OpenAIRoute):
    _tokenizer: Any = None

    async def setup(self, dialect: Dialect) -> dict[str, Any]:
        if not (name := self.endpoint.settings.tokenizer):
            return {}
        tokenizer = self._tokenizer = await asyncio.to_thread(load_tokenizer, name)
        ends = (*dialect.end_tokens, tokenizer.eos_token) if tokenizer.eos_token else dialect.end_tokens
        return {"vocabulary": len(tokenizer), "end_tokens": ends}

    async def prepare(self, prompt: Prompt, dialect: Dialect, ledger: Ledger) -> RenderedPrompt:
        refuse_token_ids(prompt)
        if prompt.raw is not None:
            return RenderedPrompt(prompt, prompt.raw + prompt.prefill)
        if self._tokenizer is None:
            raise ConfigError(
                "The completions route needs a chat template. Set tokenizer to the model's Hugging Face "
                "name or folder, or send raw= text."
            )
        text = render(self._tokenizer, prompt)
        if self._tokenizer.bos_token_id in self._tokenizer.encode(""):  # the server will add it again
            text = text.removeprefix(self._tokenizer.bos_token)
        return RenderedPrompt(prompt, text)

    def stream(self, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
        body = openai_fields(exchange, self.model, integer_logprobs=True)
        body["prompt"] = self._prompt_with_output(exchange)
        return openai_stream(self, f"{self.base}/completions", body, exchange)

    def _prompt_with_output(self, exchange: Exchange) -> str:
        if exchange.output:
            exchange.ledger.note("text_prefill")
        return f"{exchange.context.text}{exchange.output_text()}"
