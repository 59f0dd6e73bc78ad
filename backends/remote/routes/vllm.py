"""vLLM's completions route, with token ids in and out."""

from collections.abc import AsyncGenerator, Sequence

import msgspec

from forkpoint.backends.remote.routes.route import Exchange
from forkpoint.backends.remote.routes.token_ids import TokenIdRoute
from forkpoint.backends.remote.routes.wire import openai_fields, openai_stream
from forkpoint.backends.windows import Window
from forkpoint.core.errors import BackendError
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None] | None = None


class _Choice(msgspec.Struct):
    logprobs: _Logprobs


class _Echo(msgspec.Struct):
    choices: tuple[_Choice]


class VllmRoute(TokenIdRoute):
    def stream(self, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
        body = {
            **openai_fields(exchange, self.model, integer_logprobs=True),
            "prompt": exchange.output_ids(),
            "logprobs": exchange.ranks,
            # By text, tokens that look alike would collapse into one key.
            "return_tokens_as_token_ids": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            **self.text_fields,
        }
        if exchange.grammar is not None:
            body["structured_outputs"] = {"grammar": exchange.grammar}
        elif exchange.schema is not None:
            described = {"name": "reply", "schema": exchange.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": described}
        return openai_stream(self, f"{self.base}/completions", body, exchange, self._named, self.as_written)

    async def score(self, ids: Sequence[int], ranks: int) -> tuple[list[float | None], list[Window | None]]:
        body = {"model": self.model, "prompt": ids, "echo": True, "logprobs": ranks, "max_tokens": 0}
        if ranks:
            body["return_tokens_as_token_ids"] = True
        reply = await self.endpoint.call(f"{self.base}/completions", _Echo, body)
        logprobs = reply.choices[0].logprobs
        windows: list[Window | None] = [
            [(self._named(name).id or 0, value) for name, value in (top or {}).items()]
            for top in (logprobs.top_logprobs if ranks else None) or ()
        ]
        return logprobs.token_logprobs, windows

    def _named(self, name: str) -> Token:
        id = name.removeprefix("token_id:")
        if not id.isdigit():
            raise BackendError("The server did not return token ids. Set dialect={'route': 'chat'}.")
        return self.token(int(id))
