"""llama.cpp's native routes, with token ids in and out."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Collection, Iterator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, ClassVar, TypeVar

import msgspec

from forkpoint.backends.formats.derive import SUSPECT_TOKEN
from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.endpoint import Endpoint
from forkpoint.backends.remote.routes import llamacpp_samplers
from forkpoint.backends.remote.routes.entries import (
    Entry,
    text_only_step,
    to_step,
    without_logprobs,
)
from forkpoint.backends.remote.routes.frames import Frames
from forkpoint.backends.remote.routes.route import Exchange, RenderedPrompt, template_fields
from forkpoint.backends.remote.routes.templated import TemplatedRoute
from forkpoint.backends.remote.routes.wire import OpenAIRoute
from forkpoint.backends.remote.slots import Slots
from forkpoint.backends.templates import continuation, with_one_bos
from forkpoint.backends.windows import IMPOSSIBLE
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import BackendError, ForkpointError
from forkpoint.core.formats.calls import TAG
from forkpoint.core.formats.model_format import unread_marker_message
from forkpoint.core.once import Once
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.samplers import Sampler
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token, ends_inside_character, ids_of, is_whole

Reply = TypeVar("Reply")

_EVERY_TOKEN = 1 << 20  # as n_probs, which the server cuts to its vocabulary
_NO_SEED = 0xFFFFFFFF
_BYTES = msgspec.json.Decoder(list[int])


class _Listed(msgspec.Struct, gc=False):
    id: int
    bytes: msgspec.Raw  # decoded only for an id that has not been seen before
    logprob: float | None = None


class _Drafted(_Listed, gc=False):
    top_logprobs: list[_Listed] = []


class _Timings(msgspec.Struct, gc=False):
    cache_n: int = 0


class _Chunk(msgspec.Struct, gc=False):
    completion_probabilities: list[_Drafted] = []
    tokens_predicted: int = 0
    stop_type: str | None = None
    id_slot: int | None = None
    timings: _Timings | None = None
    error: Any = None


class _Piece(msgspec.Struct):
    id: int
    piece: str | list[int]


class _Pieces(msgspec.Struct):
    tokens: list[_Piece]


class _Params(msgspec.Struct):
    seed: int | None = None


class _Slot(msgspec.Struct):
    id: int
    params: _Params | None = None


_CHUNK = msgspec.json.Decoder(_Chunk)


class LlamaCppRoute(TemplatedRoute, OpenAIRoute):
    prefill = "ids"
    constraints = "grammar"
    # It hangs up after a streamed reply without saying so, and the next request there would be lost.
    stream_headers: ClassVar[Mapping[str, str]] = {"connection": "close"}

    def __init__(self, endpoint: Endpoint, model: str) -> None:
        super().__init__(endpoint, model)
        self._url = f"{self.root}/completion"
        self._end_ids: list[int] = []
        self._bos: int | None = None
        """The id that the server puts before a text, if any."""
        self._tokens: dict[int, Token] = {}
        self._frames = Frames()
        self._partial_tokens = Once(self._fetch_partial_tokens)

    async def setup(self, dialect: Dialect) -> dict[str, Any]:
        # /props names one end-of-text token of several. ignore_eos bans them all, and reports the bans.
        body = {"prompt": "a", "n_predict": 1, "ignore_eos": True, "temperature": 0}
        used = (await self._post("completion", dict[str, Any], body)).get("generation_settings", {})
        self._end_ids = [ban["token"] for ban in used.get("logit_bias", ())]
        if not self._end_ids:
            raise BackendError("llama.cpp named no end-of-text token. Upgrade it, or use dialect='generic'.")

        *added, letter = await self._pieces("a", add_special=True)
        self._bos = added[0].id if added and added[0].piece != " " else None
        has_dummy_space = letter.piece == " a" or any(token.piece == " " for token in added)
        control_ids: dict[str, int] = {}

        async def control_tokens(text: str) -> Collection[str]:
            tags = set(TAG.findall(text)) | {
                *(self.format_choice.thinking or ()),
                *self.format_choice.end_tokens,
            }
            for token in await self._pieces("\n".join(sorted(tags))):
                if isinstance(token.piece, str) and token.piece in tags:
                    control_ids[token.piece] = token.id
            return control_ids

        chat = await self.find_format(dialect, control_tokens, has_dummy_space=has_dummy_space)
        for name, id in control_ids.items():
            if name in chat.model.end_tokens:
                self._end_ids.append(id)
            elif name in chat.markup:
                self._tokens[id] = Token(name.encode(), id)  # the server shows no text for a control token
        self._end_ids = [id for id in dict.fromkeys(self._end_ids) if id not in self._tokens]
        listed = await self._list_slots()
        if any(slot.params and slot.params.seed is not None for slot in listed):
            self.slots = Slots(len(listed), self._slots_with_seed)
        return {}

    async def _list_slots(self) -> list[_Slot]:
        """None if the server was started with --no-slots, or is behind a proxy that hides them."""
        try:
            return await self.endpoint.call_once(f"{self.root}/slots", list[_Slot])
        except BackendError:
            return []

    async def _slots_with_seed(self, seed: int) -> list[int]:
        return [slot.id for slot in await self._list_slots() if slot.params and slot.params.seed == seed]

    async def render(self, prompt: Prompt, dialect: Dialect, ledger: Ledger) -> RenderedPrompt:
        """If its text can be guessed, the prompt is tokenized meanwhile, which saves a round trip."""
        guess = self._frames.guess(prompt) if self.chat_format else None
        early_ids = (
            None if guess is None else asyncio.create_task(self._try_to_encode(guess + prompt.prefill))
        )
        try:
            body = {"messages": prompt.messages, **template_fields(prompt)}
            text = (await self._post("apply-template", dict[str, str], body))["prompt"]
            if early_ids and text == guess:
                return RenderedPrompt(prompt, text, await early_ids)
        finally:
            if early_ids:
                early_ids.cancel()
        self._frames.learn(prompt, text)
        return RenderedPrompt(prompt, text)

    async def complete(self, start: RenderedPrompt, kept: str, added: str) -> RenderedPrompt:
        text = kept + added
        is_encoded = start.ids is not None and text == f"{start.text}{start.prompt.prefill}"
        return RenderedPrompt(start.prompt, text, start.ids if is_encoded else await self._encode(text))

    async def _encode(self, text: str) -> tuple[int, ...]:
        encoded = await self._post("tokenize", dict[str, list[int]], {"content": text, "add_special": True})
        return with_one_bos(encoded["tokens"], self._bos)

    async def _try_to_encode(self, text: str) -> tuple[int, ...] | None:
        try:
            return await self._encode(text)
        except ForkpointError:  # if it matters, it comes again
            return None

    async def untemplated(self, prompt: Prompt) -> RenderedPrompt:
        if prompt.token_ids is None:
            return await self.complete(RenderedPrompt(prompt), prompt.raw or "", prompt.prefill)
        ids = (*prompt.token_ids, *ids_of(await self.tokenize(prompt.prefill)))
        return RenderedPrompt(prompt, await self._detokenize(ids), ids)

    async def tokenize(self, text: str) -> list[Token]:
        async def encode(text: str) -> list[Token]:
            pieces = await self._pieces(text)
            data = [
                token.piece.encode() if isinstance(token.piece, str) else bytes(token.piece)
                for token in pieces
            ]
            return [self._new_token(token.id, piece) for token, piece in zip(pieces, data, strict=True)]

        return await continuation(text, encode)

    def runs_samplers(self, chain: Sequence[Sampler]) -> bool:
        return llamacpp_samplers.runs(chain)

    async def stream(self, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
        body = {
            "model": self.model,
            "prompt": exchange.output_ids(),
            "n_predict": exchange.length,
            "n_probs": max(1, exchange.ranks),
            "seed": exchange.seed,
            "stream": True,
            "timings_per_token": True,  # the only way that an aborted stream reports cache hits
            "response_fields": ["stop_type", "tokens_predicted", "timings", "id_slot"],
            **exchange.dialect.sampler_fields(exchange.sampling),
        }
        if exchange.samplers:
            body |= llamacpp_samplers.fields(exchange.samplers, exchange.whole_context)
        if llamacpp_samplers.tosses_coin(exchange.samplers):
            if not exchange.ledger.seeded:
                body["seed"] = exchange.seed = _NO_SEED
            elif exchange.length > 1:  # the first toss comes before any draw
                exchange.ledger.note("shared_seed")
        if exchange.slot is not None:
            body["id_slot"] = exchange.slot
        if exchange.window_only:
            body.update(self._force_end())
        elif exchange.grammar is not None:
            body["grammar"] = exchange.grammar
        elif exchange.schema is not None:
            body["json_schema"] = exchange.schema
        async with aclosing(self.events(self._url, body, exchange)) as events:
            async for event in events:
                chunk = self.endpoint.chunk(self._url, _CHUNK, event)
                hidden = chunk.tokens_predicted - exchange.drafted - 1
                exchange.drafted = max(exchange.drafted, chunk.tokens_predicted)
                exchange.cached_tokens = chunk.timings.cache_n if chunk.timings else exchange.cached_tokens
                if chunk.stop_type:
                    exchange.finish = "length" if chunk.stop_type == "limit" else "stop"
                    exchange.slot = chunk.id_slot
                for drafted in chunk.completion_probabilities:
                    if hidden > 0:
                        yield await self._spell(drafted, hidden, exchange)
                        continue
                    token = self._tokens.get(drafted.id) or self._learn(drafted)
                    if token.kind == "special":
                        await self._name_special(drafted.id, exchange.ledger)
                    yield [self._step(drafted, exchange)]

    async def _name_special(self, id: int, ledger: Ledger) -> None:
        """The stream shows no text for a special token, but a stop string may name it."""
        if not self._tokens[id].name:
            self._tokens[id] = Token(b"", id, "special", name=await self._detokenize([id]))
        name = self._tokens[id].name
        if SUSPECT_TOKEN.search(name):  # the template never showed it, yet it may mark thinking or a call
            ledger.note("unknown_format", unread_marker_message(name))

    def _step(self, drafted: _Drafted, exchange: Exchange, token: Token | None = None) -> Step:
        known = self._tokens
        top = drafted.top_logprobs
        token = token or known.get(drafted.id) or self._learn(drafted)
        if not top:  # a token from the server's own speculative decoding, whose logprob of 0 is made up
            return text_only_step(token, "no_logprobs", exchange)
        candidates = [known.get(listed.id) or self._learn(listed) for listed in top]
        logprobs = [IMPOSSIBLE if listed.logprob is None else listed.logprob for listed in top]
        return to_step(Entry(token, drafted.logprob, candidates, logprobs), token, exchange)

    async def _spell(self, drafted: _Drafted, hidden: int, exchange: Exchange) -> list[Step]:
        """Recover the tokens of a character, which comes as one entry: the last id and all the bytes."""
        data = bytes(_BYTES.decode(drafted.bytes))
        partial = await self._partial_tokens()
        last = self._tokens[drafted.id]
        spellings = list(_spellings(data.removesuffix(last.bytes), hidden, partial))
        if not spellings:
            raise BackendError(f"llama.cpp hid {hidden} tokens, and none of its vocabulary spell {data!r}.")
        if len(spellings) > 1:
            exchange.ledger.note("retokenized")
        steps = [text_only_step(token, "split_character", exchange) for token in spellings[0]]
        return [*steps, without_logprobs(self._step(drafted, exchange, last), "split_character")]

    async def _fetch_partial_tokens(self) -> dict[bytes, Token]:
        """The server has no route that lists its vocabulary, but a window can hold all of it."""
        body = {"prompt": "a", "n_probs": _EVERY_TOKEN, **self._force_end()}
        (drafted,) = (await self._post("completion", _Chunk, body)).completion_probabilities
        tokens = [self._learn(listed) for listed in drafted.top_logprobs]
        return {token.bytes: token for token in tokens if not token.resumable}

    def _force_end(self) -> dict[str, Any]:
        """A token that ends inside a character gets no entry. End-of-text always gets one."""
        return {"n_predict": 1, "logit_bias": [[self._end_ids[0], 1000]], "temperature": 0}

    def _learn(self, listed: _Listed) -> Token:
        token = self._new_token(listed.id, bytes(_BYTES.decode(listed.bytes)))
        return self._tokens.setdefault(listed.id, token)

    def _new_token(self, id: int, data: bytes) -> Token:
        if id in self._end_ids:
            return Token(b"", id, "end")
        # A prompt that ends inside a character gets a 500.
        return Token(data, id, "text" if data else "special", resumable=is_whole(data))

    async def _pieces(self, text: str, **fields: bool) -> list[_Piece]:
        return (
            await self._post("tokenize", _Pieces, {"content": text, "with_pieces": True, **fields})
        ).tokens

    async def _detokenize(self, ids: Sequence[int]) -> str:
        return (await self._post("detokenize", dict[str, str], {"tokens": ids}))["content"]

    async def _post(self, path: str, reply: type[Reply], body: Mapping[str, Any]) -> Reply:
        return await self.endpoint.call(f"{self.root}/{path}", reply, {"model": self.model, **body})


def _spellings(data: bytes, count: int, partial: Mapping[bytes, Token], at: int = 0) -> Iterator[list[Token]]:
    """The ways to write `data[at:]` in `count` tokens that each end inside a character, longest first."""
    if count == 0:
        if at == len(data):
            yield []
        return
    for end in range(len(data), at, -1):
        if (token := partial.get(data[at:end])) and ends_inside_character(data[:end]):
            yield from ([token, *rest] for rest in _spellings(data, count - 1, partial, end))
