"""SGLang's native route, the only one of its routes with ids in the top list."""

import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, ClassVar

import msgspec

from forkpoint.backends.remote.routes.entries import Aligner, Entry
from forkpoint.backends.remote.routes.finishes import read_finish
from forkpoint.backends.remote.routes.route import Exchange
from forkpoint.backends.remote.routes.token_ids import TokenIdRoute
from forkpoint.backends.windows import IMPOSSIBLE, Window
from forkpoint.core.sampling.step import Step

_Triple = tuple[float | None, int, Any]  # logprob, id, text
_TOP = msgspec.json.Decoder(list[_Triple] | None)


class _Meta(msgspec.Struct, gc=False):
    completion_tokens: int = 0
    cached_tokens: int = 0
    finish_reason: dict[str, Any] | None = None
    input_token_logprobs: list[_Triple] | None = None
    input_top_logprobs: list[list[_Triple] | None] | None = None
    output_token_logprobs: list[_Triple] = []
    output_top_logprobs: list[msgspec.Raw] = []  # most are repeats, which stay undecoded


class _Chunk(msgspec.Struct, gc=False):
    text: str = ""
    meta_info: _Meta = msgspec.field(default_factory=_Meta)
    error: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)


class SGLangRoute(TokenIdRoute):
    detokenize_fields: ClassVar[Mapping[str, Any]] = {"skip_special_tokens": False}

    async def stream(self, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
        url = f"{self.root}/generate"
        body = {
            "input_ids": exchange.output_ids(),
            "sampling_params": {
                **exchange.dialect.sampler_fields(exchange.sampling),
                "max_new_tokens": exchange.length,
                "sampling_seed": exchange.seed,
                **self.text_fields,
                **_constraint_fields(exchange),
            },
            "return_logprob": True,
            "top_logprobs_num": exchange.ranks,
            "stream": True,
        }
        aligner = Aligner(exchange)
        seen = 0
        shown = ""
        async with aclosing(self.events(url, body, exchange)) as events:
            async for event in events:
                chunk = self.endpoint.chunk(url, _CHUNK, event)
                meta = chunk.meta_info
                exchange.cached_tokens = meta.cached_tokens
                # By default each event repeats all before it; a server flag makes events disjoint.
                repeats = len(meta.output_token_logprobs) == meta.completion_tokens
                text = chunk.text.removeprefix(shown) if repeats else chunk.text
                entries = [self._entry(meta, index) for index in range(seen - meta.completion_tokens, 0)]
                seen = meta.completion_tokens
                shown = shown + text
                for group in aligner.feed(self.as_written(text, entries), entries):
                    yield group
                if meta.finish_reason:
                    exchange.finish = read_finish(url, meta.finish_reason.get("type", ""), exchange)
        for group in aligner.close():
            yield group

    async def score(self, ids: Sequence[int], ranks: int) -> tuple[list[float | None], list[Window | None]]:
        settings = {"max_new_tokens": 1, "temperature": 1}
        body = {"input_ids": ids, "sampling_params": settings, "return_logprob": True, "logprob_start_len": 0}
        if ranks:
            body["top_logprobs_num"] = ranks
        meta = (await self.endpoint.call(f"{self.root}/generate", _Chunk, body)).meta_info
        windows: list[Window | None] = [
            [(id, IMPOSSIBLE if value is None else value) for value, id, _ in top or ()]
            for top in meta.input_top_logprobs or ()
        ]
        return [logprob for logprob, *_ in meta.input_token_logprobs or ()], windows

    def _entry(self, meta: _Meta, index: int) -> Entry:
        logprob, id, _ = meta.output_token_logprobs[index]
        top = (_TOP.decode(meta.output_top_logprobs[index]) if meta.output_top_logprobs else None) or []
        candidates = [self.token(listed_id) for _, listed_id, _ in top]
        logprobs = [IMPOSSIBLE if value is None else value for value, _, _ in top]
        return Entry(self.token(id), logprob, candidates, logprobs)


def _constraint_fields(exchange: Exchange) -> dict[str, str]:
    if exchange.grammar is not None:
        return {"ebnf": exchange.grammar}
    return {} if exchange.schema is None else {"json_schema": json.dumps(exchange.schema)}
