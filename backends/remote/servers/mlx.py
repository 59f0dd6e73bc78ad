"""The server of mlx-lm. It never continues a chat prefill, and has logprobs only in a whole reply.

A reply gives either the drafted ids or the windows, never both: with `top_logprobs`, each entry repeats
the first of its unsorted window, whatever was drawn. So windows come with greedy drafts, which they
determine. Tokens are named as the vocabulary writes them, and are read here by id.
"""

from __future__ import annotations

import asyncio
import codecs
from collections.abc import Sequence
from typing import Any

import msgspec

from forkpoint.backends.formats.families import OPENERS
from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.http.errors import decode
from forkpoint.backends.remote.servers.completions import CompletionsRoute
from forkpoint.backends.remote.wire.aligner import Aligner
from forkpoint.backends.remote.wire.entries import Entry
from forkpoint.backends.remote.wire.events import Event, Finish, Reader, Usage, read_finish
from forkpoint.backends.remote.wire.extra_body import ExtraFields
from forkpoint.backends.remote.wire.request import DraftRequest
from forkpoint.backends.remote.wire.route import Post
from forkpoint.backends.vocabulary import read_vocabulary
from forkpoint.core.errors import ConfigError
from forkpoint.core.sampling.tokens import Token, is_whole


class _Listed(msgspec.Struct):
    id: int
    logprob: float


class _Drafted(_Listed):
    top_logprobs: list[_Listed] = []


class _Logprobs(msgspec.Struct):
    content: list[_Drafted] = []


class _Choice(msgspec.Struct):
    finish_reason: str
    logprobs: _Logprobs = msgspec.field(default_factory=_Logprobs)


class _Usage(msgspec.Struct):
    prompt_tokens: int
    prompt_tokens_details: dict[str, int] = {}


class _Reply(msgspec.Struct):
    choices: tuple[_Choice]
    usage: _Usage
    error: Any = None


_REPLY = msgspec.json.Decoder(_Reply)


class MlxRoute(CompletionsRoute):
    drafts_greedily = True
    takes_n = False
    extra_fields = ExtraFields(
        "logit_bias adapters draft_model num_draft_tokens xtc_probability xtc_threshold repetition_penalty "
        "repetition_context_size presence_penalty presence_context_size frequency_penalty "
        "frequency_context_size"
    )

    _tokens: Sequence[Token] = ()

    async def setup(self, dialect: Dialect) -> dict[str, Any]:
        fields = await super().setup(dialect)
        if self._tokenizer is None:
            raise ConfigError("The mlx route needs the model's tokens. Set tokenizer to its name or folder.")
        self.hidden_markers = ""  # tokens are read by their ids
        markup = fields["markup"] + b"".join(OPENERS).decode()
        size = len(self._tokenizer)
        self._tokens = await asyncio.to_thread(
            read_vocabulary, self._tokenizer, size, fields["end_tokens"], markup
        )
        return fields

    def draft(self, request: DraftRequest) -> Post:
        continues_text = bool(request.output or request.prompt.prefill or request.prompt.raw)
        # Its text lacks the space that a reply begins with, and may lack markers, so those need the ids.
        if not (request.ranks or continues_text or request.rendered.format.thinks):
            return super().draft(request)
        body = {
            "model": self.model,
            "prompt": request.text(),
            "max_tokens": request.length,
            "logprobs": True,
            **request.dialect.sampler_fields(request.sampling),
        }
        if request.is_seeded:
            body["seed"] = request.seed
        if request.sampling.temperature == 0:
            body["top_logprobs"] = request.ranks
        return self.post(f"{self.base}/completions", body, request, _Reader(self._tokens, request))


class _Reader(Reader):
    """Reads a whole reply, which comes as one payload."""

    def __init__(self, vocabulary: Sequence[Token], request: DraftRequest) -> None:
        self._vocabulary = vocabulary
        self._aligner = Aligner(request)

    def feed(self, payload: bytes) -> list[Event]:
        reply = decode(_REPLY, payload)
        (choice,) = reply.choices
        self.drafted = len(choice.logprobs.content)
        finish, events = read_finish(choice.finish_reason)
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        for drafted in choice.logprobs.content:
            window = sorted(drafted.top_logprobs, key=lambda listed: (-listed.logprob, listed.id))
            entry = self._entry(drafted, window)
            whole_characters = self._aligner.feed(decoder.decode(entry.token.bytes), [entry])
            events += whole_characters
            if whole_characters and len(window) > 1 and window[0].logprob == window[1].logprob:
                # 16-bit logprobs often tie, and the later windows may follow the other token.
                finish = "stop" if entry.token.is_end else "paused"
                break
        cached = reply.usage.prompt_tokens_details.get("cached_tokens", 0)
        usage = Usage(reply.usage.prompt_tokens, cached_tokens=cached)
        return [usage, Finish(finish), *events, *self._aligner.close(finish)]

    def _entry(self, drafted: _Drafted, window: Sequence[_Listed]) -> Entry:
        taken = window[0] if window else drafted
        listing = ([self._token(listed.id) for listed in window], [listed.logprob for listed in window])
        return Entry(self._token(taken.id), taken.logprob, lambda: listing)

    def _token(self, id: int) -> Token:
        """The token for an id. Output goes back as text, so the token has no id, and must be whole text."""
        token = self._vocabulary[id] if id < len(self._vocabulary) else Token(b"", kind="special")
        is_resumable = token.kind != "special" and is_whole(token.bytes)
        return Token(token.bytes, None, token.kind, is_resumable, token.name)


ROUTE = MlxRoute
