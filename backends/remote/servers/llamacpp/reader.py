"""llama.cpp's stream. A token that ends inside a character gets no entry there, so its id is recovered."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from forkpoint.backends.formats.derive import SUSPECT_TOKEN
from forkpoint.backends.remote.http.errors import decode
from forkpoint.backends.remote.wire.chunks import NULL
from forkpoint.backends.remote.wire.entries import (
    Entry,
    Listing,
    is_listed,
    text_only_step,
    to_step,
    without_window,
)
from forkpoint.backends.remote.wire.events import Event, Finish, Lookup, Reader, Usage
from forkpoint.backends.remote.wire.request import DraftRequest
from forkpoint.backends.windows import IMPOSSIBLE
from forkpoint.core.errors import BackendError
from forkpoint.core.fidelity import NOTES, Note
from forkpoint.core.formats.model_format import unread_marker_message
from forkpoint.core.once import Once
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token, ends_inside_character, is_whole


class _Listed(msgspec.Struct, gc=False):
    id: int
    bytes: msgspec.Raw  # decoded only for an id that has not been seen before
    logprob: float | None = None


class _Drafted(_Listed, gc=False):
    top_logprobs: msgspec.Raw = NULL


class _Timings(msgspec.Struct, gc=False):
    cache_n: int = 0


class Chunk(msgspec.Struct, gc=False):
    completion_probabilities: list[_Drafted] = []
    tokens_predicted: int = 0
    stop_type: str | None = None
    id_slot: int | None = None
    timings: _Timings | None = None
    error: Any = None


_CHUNK = msgspec.json.Decoder(Chunk)
_LISTED = msgspec.json.Decoder(list[_Listed])
_BYTES = msgspec.json.Decoder(list[int])


class Vocabulary:
    """The tokens that the server has shown so far. It has no route that lists them."""

    def __init__(
        self, list_all: Callable[[], Awaitable[Chunk]], detokenize: Callable[[Sequence[int]], Awaitable[str]]
    ) -> None:
        self.end_ids: list[int] = []
        self.tokens: dict[int, Token] = {}
        self.partial_tokens = Once(self._fetch_partial_tokens)
        self._list_all = list_all
        self._detokenize = detokenize

    def new_token(self, id: int, data: bytes) -> Token:
        if id in self.end_ids:
            return Token(b"", id, "end")
        return Token(data, id, "text" if data else "special")

    def learn(self, listed: _Listed) -> Token:
        token = self.new_token(listed.id, bytes(_BYTES.decode(listed.bytes)))
        return self.tokens.setdefault(listed.id, token)

    def listing(self, drafted: _Drafted) -> Listing:
        top = decode(_LISTED, drafted.top_logprobs)
        tokens = [self.tokens.get(listed.id) or self.learn(listed) for listed in top]
        return tokens, [IMPOSSIBLE if listed.logprob is None else listed.logprob for listed in top]

    async def name(self, special: Token) -> Token:
        """The stream shows no text for a special token, but a stop string may name it."""
        assert special.id is not None
        if not special.name:
            self.tokens[special.id] = Token(
                b"", special.id, "special", name=await self._detokenize([special.id])
            )
        return self.tokens[special.id]

    async def _fetch_partial_tokens(self) -> dict[bytes, Token]:
        (drafted,) = (await self._list_all()).completion_probabilities
        return {token.bytes: token for token in self.listing(drafted)[0] if not is_whole(token.bytes)}


class LlamaCppReader(Reader):
    def __init__(self, vocabulary: Vocabulary, request: DraftRequest) -> None:
        self._vocabulary = vocabulary
        self._request = request
        self._cached_tokens = 0

    def feed(self, payload: bytes) -> list[Event]:
        chunk = decode(_CHUNK, payload)
        vocabulary = self._vocabulary
        hidden = chunk.tokens_predicted - self.drafted - 1
        self.drafted = max(self.drafted, chunk.tokens_predicted)
        events: list[Event] = []
        if chunk.timings and chunk.timings.cache_n != self._cached_tokens:
            self._cached_tokens = chunk.timings.cache_n
            events.append(Usage(cached_tokens=self._cached_tokens))
        if chunk.stop_type:
            events.append(Finish("length" if chunk.stop_type == "limit" else "stop", chunk.id_slot))
        for drafted in chunk.completion_probabilities:
            if hidden > 0:
                events.append(Lookup(functools.partial(self._spell, drafted, hidden)))
                continue
            token = vocabulary.tokens.get(drafted.id) or vocabulary.learn(drafted)
            if token.kind == "special":
                events.append(Lookup(functools.partial(self._name, drafted, token)))
            else:
                events.append([self._step(drafted, token)])
        return events

    def _step(self, drafted: _Drafted, token: Token) -> Step:
        if not is_listed(drafted.top_logprobs):  # the server's own speculative decoding gives no logprobs
            return text_only_step(token, "no_logprobs", self._request)
        entry = Entry(token, drafted.logprob, functools.partial(self._vocabulary.listing, drafted))
        return to_step(entry, token, self._request)

    async def _name(self, drafted: _Drafted, special: Token) -> list[Event]:
        token = await self._vocabulary.name(special)
        steps = [self._step(drafted, token)]
        if SUSPECT_TOKEN.search(
            token.name
        ):  # the template never showed it, yet it may mark thinking or a call
            return [Note("unknown_format", unread_marker_message(token.name)), steps]
        return [steps]

    async def _spell(self, drafted: _Drafted, hidden: int) -> list[Event]:
        """Recover the tokens of a character, which comes as one entry: the last id and all the bytes."""
        data = bytes(_BYTES.decode(drafted.bytes))
        partial = await self._vocabulary.partial_tokens()
        last = self._vocabulary.tokens[drafted.id]
        spellings = list(_spellings(data.removesuffix(last.bytes), hidden, partial))
        if not spellings:
            raise BackendError(f"llama.cpp hid {hidden} tokens, and none of its vocabulary spell {data!r}.")
        steps = [text_only_step(token, "split_character", self._request) for token in spellings[0]]
        steps.append(without_window(self._step(drafted, last), "split_character"))
        return [NOTES["retokenized"], steps] if len(spellings) > 1 else [steps]


def _spellings(data: bytes, count: int, partial: Mapping[bytes, Token], at: int = 0) -> Iterator[list[Token]]:
    """The ways to write `data[at:]` in `count` tokens that each end inside a character, longest first."""
    if count == 0:
        if at == len(data):
            yield []
        return
    for end in range(len(data), at, -1):
        if (token := partial.get(data[at:end])) and ends_inside_character(data[:end]):
            yield from ([token, *rest] for rest in _spellings(data, count - 1, partial, end))
