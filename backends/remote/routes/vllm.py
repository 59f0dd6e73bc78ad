"""vLLM's completions route, with token ids in and out."""

from collections.abc import AsyncGenerator

from forkpoint.backends.remote.routes.route import Exchange
from forkpoint.backends.remote.routes.token_ids import TokenIdRoute
from forkpoint.backends.remote.routes.wire import openai_fields, openai_stream
from forkpoint.core.errors import BackendError
from forkpoint.core.step import Step
from forkpoint.core.tokens import Token


class VllmRoute(TokenIdRoute):
    def stream(self, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
        body = {
            **openai_fields(exchange, self.model, integer_logprobs=True),
            "prompt": exchange.output_ids(),
            "logprobs": exchange.ranks,
            # By text, tokens that look alike would collapse into one key.
            "return_tokens_as_token_ids": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        return openai_stream(self, f"{self.base}/completions", body, exchange, self._named)

    def _named(self, name: str) -> Token:
        id = name.removeprefix("token_id:")
        if not id.isdigit():
            raise BackendError("The server did not return token ids. Set dialect={'route': 'chat'}.")
        return self.token(int(id))
