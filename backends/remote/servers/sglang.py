"""SGLang's native route, the only one of its routes with ids in the top list."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from forkpoint.backends.remote.http.errors import PayloadError, decode
from forkpoint.backends.remote.wire.entries import Entry, Listing, is_listed
from forkpoint.backends.remote.wire.events import Event, Finish, Reader, Usage, WeightVersion, read_finish
from forkpoint.backends.remote.wire.extra_body import ExtraFields
from forkpoint.backends.remote.wire.ids import IdSteps
from forkpoint.backends.remote.wire.request import DraftRequest
from forkpoint.backends.remote.wire.route import Post
from forkpoint.backends.remote.wire.tokenizing import TokenizingRoute
from forkpoint.backends.windows import IMPOSSIBLE, Window, scored_tokens
from forkpoint.core.sampling.kept import Kept

_Triple = tuple[float | None, int, Any]  # logprob, id, text
_TOP = msgspec.json.Decoder(list[_Triple])


class _FinishReason(msgspec.Struct, gc=False):
    type: str = ""
    # A scheduler's refusal is an "abort" with these two.
    status_code: int | None = None
    message: str | None = None


class _Meta(msgspec.Struct, gc=False):
    completion_tokens: int = 0
    cached_tokens: int = 0
    weight_version: str | int | None = None
    finish_reason: _FinishReason | None = None
    input_token_logprobs: list[_Triple] | None = None
    input_top_logprobs: list[list[_Triple] | None] | None = None
    output_token_logprobs: list[_Triple] = []
    output_top_logprobs: list[msgspec.Raw] = []  # most are repeats, which stay undecoded


class _Chunk(msgspec.Struct, gc=False):
    text: str = ""
    meta_info: _Meta = msgspec.field(default_factory=_Meta)
    error: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)


class SGLangRoute(TokenizingRoute):
    detokenize_fields: ClassVar[Mapping[str, Any]] = {"skip_special_tokens": False}
    extra_fields = ExtraFields(
        top="lora_path custom_logit_processor watermark session_params require_reasoning max_thinking_tokens "
        "custom_labels log_metrics no_logs routed_dp_rank",
        group="sampling_params",
        grouped="logit_bias presence_penalty frequency_penalty min_new_tokens ignore_eos stop_token_ids "
        "stop_regex json_schema regex ebnf structural_tag custom_params stream_interval",
    )

    def draft(self, request: DraftRequest) -> Post:
        settings = {
            **request.dialect.sampler_fields(request.sampling),
            "max_new_tokens": request.length,
            "sampling_seed": request.seed,
            **self.text_fields,
        }
        if request.grammar is not None:
            settings["ebnf"] = request.grammar
        elif request.schema is not None:
            settings["json_schema"] = json.dumps(request.schema)
        body = {**self._body(request.ids(), settings), "top_logprobs_num": request.ranks, "stream": True}
        return self.post(f"{self.root}/generate", body, request, _Reader(self, request))

    async def score(self, ids: Sequence[int], ranks: int) -> Sequence[Kept]:
        body = {**self._body(ids, {"max_new_tokens": 1, "temperature": 1}), "logprob_start_len": 0}
        if ranks:
            body["top_logprobs_num"] = ranks
        meta = (await self.endpoint.call_once(f"{self.root}/generate", _Chunk, body)).meta_info
        logprobs = [logprob for logprob, *_ in meta.input_token_logprobs or ()]
        tops = (meta.input_top_logprobs or []) if ranks else [None] * len(ids)
        windows: list[Window] = [
            [(id, IMPOSSIBLE if value is None else value) for value, id, _ in top or ()] for top in tops
        ]
        return scored_tokens(ids, logprobs[1 : len(ids)], windows[1 : len(ids)], self.token)

    def _body(self, ids: Sequence[int], settings: Mapping[str, Any]) -> dict[str, Any]:
        """The request's body. It has no field for the model, so the adapter goes in `lora_path`."""
        body = {"input_ids": ids, "sampling_params": settings, "return_logprob": True}
        return {**body, "lora_path": self.adapter} if self.adapter else body


class _Reader(Reader):
    def __init__(self, route: SGLangRoute, request: DraftRequest) -> None:
        self._route = route
        self._steps = IdSteps(request)
        self._text_length = 0

    def feed(self, payload: bytes) -> list[Event]:
        chunk = decode(_CHUNK, payload)
        meta = chunk.meta_info
        events: list[Event] = [Usage(cached_tokens=meta.cached_tokens)]
        if meta.weight_version is not None:
            events.append(WeightVersion(str(meta.weight_version)))
        finish = None
        if reason := meta.finish_reason:
            if reason.type == "abort" and reason.message:
                raise PayloadError.reporting(reason.message, reason.status_code or 503)
            finish, notes = read_finish(reason.type)
            events += [*notes, Finish(finish)]
        # By default each event repeats all before it, and a server flag makes events disjoint.
        # Either way, the new tokens are the last ones.
        entries = [self._entry(meta, index) for index in range(self.drafted - meta.completion_tokens, 0)]
        self.drafted = max(self.drafted, meta.completion_tokens)
        repeats = len(meta.output_token_logprobs) == meta.completion_tokens
        text = chunk.text[self._text_length :] if repeats else chunk.text
        self._text_length += len(text)
        return events + self._steps.feed(entries, text, finish == "stop")

    def _entry(self, meta: _Meta, index: int) -> Entry:
        logprob, id, _ = meta.output_token_logprobs[index]
        listing = None
        if meta.output_top_logprobs and is_listed(meta.output_top_logprobs[index]):
            # A copy, since the window would otherwise keep its whole event in memory.
            listing = functools.partial(self._listing, meta.output_top_logprobs[index].copy())
        return Entry(self._route.token(id), logprob, listing)

    def _listing(self, listed: msgspec.Raw) -> Listing:
        top = decode(_TOP, listed)
        tokens = [self._route.token(id) for _, id, _ in top]
        return tokens, [IMPOSSIBLE if value is None else value for value, _, _ in top]


ROUTE = SGLangRoute
