"""The server of mlx-lm. It never continues a chat prefill, and has logprobs only in a whole reply.

A reply gives either the drafted ids or the windows, never both: with `top_logprobs`, each entry repeats
the first of its unsorted window, whatever was drawn. So windows come with greedy drafts, which they
determine. Tokens are named as the vocabulary writes them, and are read here by id.
"""

import asyncio
import codecs
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

import msgspec

from forkpoint.backends.formats.families import OPENERS
from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.routes.completions import CompletionsRoute
from forkpoint.backends.remote.routes.entries import Aligner, Entry
from forkpoint.backends.remote.routes.finishes import read_finish
from forkpoint.backends.remote.routes.route import Exchange
from forkpoint.backends.vocabulary import read_vocabulary
from forkpoint.core.errors import ConfigError
from forkpoint.core.sampling.step import Step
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

    def stream(self, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
        prompt = exchange.context.prompt
        continues_text = bool(exchange.output or prompt.prefill or prompt.raw)
        # Its text lacks the space that a reply begins with, and may lack markers, so those need the ids.
        if exchange.ranks or continues_text or exchange.context.format.thinks:
            return self._whole_reply(exchange)
        return super().stream(exchange)

    async def _whole_reply(self, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
        url = f"{self.base}/completions"
        body = {
            "model": self.model,
            "prompt": self._prompt_with_output(exchange),
            "max_tokens": exchange.length,
            "seed": exchange.seed,
            "logprobs": True,
            **exchange.dialect.sampler_fields(exchange.sampling),
        }
        if exchange.sampling.temperature == 0:
            body["top_logprobs"] = exchange.ranks
        async with aclosing(self.events(url, body, exchange)) as events:
            (reply,) = [self.endpoint.chunk(url, _REPLY, event) async for event in events]

        (choice,) = reply.choices
        exchange.finish = read_finish(url, choice.finish_reason, exchange)
        exchange.prompt_tokens = reply.usage.prompt_tokens
        exchange.cached_tokens = reply.usage.prompt_tokens_details.get("cached_tokens", 0)
        aligner = Aligner(exchange)
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        groups = []
        for drafted in choice.logprobs.content:
            entry = self._entry(drafted)
            whole_characters = aligner.feed(decoder.decode(entry.token.bytes), [entry])
            groups += whole_characters
            is_tie = len(entry.logprobs) > 1 and entry.logprobs[0] == entry.logprobs[1]
            if is_tie and whole_characters:
                # 16-bit logprobs often tie, and the later windows may follow the other token.
                exchange.finish = "stop" if entry.token.is_end else "paused"
                break
        groups += aligner.close()
        exchange.drafted = len(choice.logprobs.content)
        for group in groups:
            yield group

    def _entry(self, drafted: _Drafted) -> Entry:
        window = sorted(drafted.top_logprobs, key=lambda listed: (-listed.logprob, listed.id))
        taken = window[0] if window else drafted
        candidates = [self._token(listed.id) for listed in window]
        return Entry(self._token(taken.id), taken.logprob, candidates, [listed.logprob for listed in window])

    def _token(self, id: int) -> Token:
        """Without its id, since output goes back as text. For the same reason it must be whole text."""
        token = self._tokens[id] if id < len(self._tokens) else Token(b"", kind="special")
        is_resumable = token.kind != "special" and is_whole(token.bytes)
        return Token(token.bytes, None, token.kind, is_resumable, token.name)
