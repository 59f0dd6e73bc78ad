"""What vLLM and SGLang share: prompts of token ids, and routes to tokenize and detokenize."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.wire.entries import REPLACEMENT, TokenNames, read_token
from forkpoint.backends.remote.wire.openai import OpenAIRoute
from forkpoint.backends.remote.wire.request import RenderedPrompt
from forkpoint.backends.remote.wire.route import template_fields
from forkpoint.backends.remote.wire.templated import TemplatedRoute, token_fields
from forkpoint.backends.remote.wire.token_bytes import find_partial_bytes
from forkpoint.backends.templates import continuation, with_one_bos
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import BackendError
from forkpoint.core.formats.calls import TAG
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.tokens import Token, ids_of

# Tokenizers cut between a letter and the punctuation after it, so no token contains this.
_SEPARATOR = "Q~"
_PAGE = 1 << 15
_LARGEST_VOCABULARY = 1 << 20
_CONFIRMATIONS = 8
_UNKNOWN_ID = (400, 500)  # SGLang refuses such an id, and on vLLM some tokenizers raise


class _Encoded(msgspec.Struct):
    tokens: list[int]
    max_model_len: int | None = None


class _Decoded(msgspec.Struct):
    prompt: str = ""  # vLLM
    text: str = ""  # SGLang


class _UnknownId(Exception):
    """The server failed to decode some ids, perhaps because its vocabulary ends before them."""


class TokenizingRoute(TemplatedRoute, OpenAIRoute):
    prefill = "ids"
    constraints = "grammar"
    grammar_shapes_logprobs = True
    detokenize_fields: ClassVar[Mapping[str, Any]] = {}
    tokenize_states_context: ClassVar[bool] = False
    """Whether the length that /tokenize states is the server's context, and not the tokenizer's own limit."""

    text_fields: Mapping[str, Any] = {}
    """The fields that keep a model's markers in the text, and stop at every token that ends its turn."""
    _texts: Sequence[str] = ()

    async def setup(self, dialect: Dialect) -> dict[str, Any]:
        """Learn each id's bytes. Asking as they turn up would add a round trip to most steps."""
        anchored = await self._encode({"prompt": f"\n{_SEPARATOR}", "add_special_tokens": False})
        self._separator = anchored.tokens[-2:]
        self._texts = await self._read_vocabulary()
        self._partial_bytes = await find_partial_bytes(self._texts, self._encode_text, self._decode_each)
        tags = [text for text in self._texts if TAG.fullmatch(text)]
        spelled = "".join(self._text(id) for id in anchored.tokens)

        async def control_tokens(_: str) -> Collection[str]:
            return [*tags, *(name for name in self.format_choice.end_tokens if name in self._texts)]

        chat = await self.find_format(dialect, control_tokens, has_dummy_space=spelled.startswith(" "))
        fields = token_fields(chat, dialect)
        self._names = TokenNames(**fields)
        self._tokens: dict[int, Token] = {}
        if any(tag in chat.markup for tag in tags):
            self.text_fields = {
                "skip_special_tokens": False,
                "spaces_between_special_tokens": False,
                "stop_token_ids": [
                    self._texts.index(end) for end in chat.model.end_tokens if end in self._texts
                ],
            }
        if self.tokenize_states_context:
            fields["context"] = anchored.max_model_len
        return {"vocabulary": len(self._texts), **fields}

    async def _read_vocabulary(self) -> list[str]:
        """The text of each id. For an id past the last one, a server gives no text or an error."""
        texts: list[str] = []
        size = _LARGEST_VOCABULARY
        while len(texts) < size and (not texts or texts[-1]):
            page = range(len(texts), min(len(texts) + _PAGE, size))
            try:
                texts += await self._decode_each([[id] for id in page], may_be_unknown=True)
            except _UnknownId:
                size = await self._first_unknown(page)
                texts += await self._decode_each([[id] for id in range(page.start, size)])
                size = _LARGEST_VOCABULARY if size == page.stop else size
        while texts and not texts[-1]:
            texts.pop()
        return texts

    async def _first_unknown(self, page: range) -> int:
        """Bisect, and then confirm the boundary: a passing fault, as of one replica, looks just the same."""
        known, unknown = page.start - 1, page.stop
        while unknown - known > 1:
            middle = (known + unknown) // 2
            known, unknown = (middle, unknown) if await self._is_known(middle) else (known, middle)
        for _ in range(_CONFIRMATIONS if unknown < page.stop else 0):
            if await self._is_known(unknown):
                return await self._first_unknown(range(unknown + 1, page.stop))
        return unknown

    async def _is_known(self, id: int) -> bool:
        try:
            await self._decode([id], may_be_unknown=True)
        except _UnknownId:
            return False
        return True

    async def _decode_each(self, runs: Sequence[Sequence[int]], may_be_unknown: bool = False) -> list[str]:
        """The text of each run of ids, from one request."""
        ids = list(self._separator)
        for run in runs:
            ids += [*run, *self._separator]
        texts = (await self._decode(ids, may_be_unknown)).split(_SEPARATOR)[1:-1]
        if len(texts) != len(runs):
            raise BackendError("The server's tokens cannot be told apart. Set dialect={'route': 'chat'}.")
        return texts

    def token(self, id: int) -> Token:
        """A prompt of ids may end inside a character, so a token is resumable if its bytes are known."""
        token = self._tokens.get(id)
        if token is None:
            if id in self._partial_bytes:
                token = Token(self._partial_bytes[id], id)
            elif self._text(id):
                token = read_token(self._text(id), self._names, None, id)
            else:
                token = Token(b"", id, "special")
            self._tokens[id] = token
        return token

    async def render(self, prompt: Prompt, dialect: Dialect, ledger: Ledger) -> RenderedPrompt:
        ids = (await self._encode({"messages": prompt.messages, **template_fields(prompt)})).tokens
        return RenderedPrompt(prompt, await self._text_of(ids), tuple(ids))

    async def complete(self, start: RenderedPrompt, kept: str, added: str) -> RenderedPrompt:
        """The prefill is tokenized apart from the messages, because a template may trim it."""
        ids = list(start.ids or ())
        surplus = len(start.text or "") - len(kept)
        while surplus > 0:
            surplus -= len(self._text(ids.pop()))
        shared_token = kept[len(kept) + surplus :]  # where the cut fell inside one
        return RenderedPrompt(
            start.prompt, kept + added, (*ids, *ids_of(await self.tokenize(shared_token + added)))
        )

    async def untemplated(self, prompt: Prompt) -> RenderedPrompt:
        if prompt.raw is None:
            ids = (*(prompt.token_ids or ()), *ids_of(await self.tokenize(prompt.prefill)))
            return RenderedPrompt(prompt, await self._text_of(ids), ids)
        text = prompt.raw + prompt.prefill
        encoded = (await self._encode({"prompt": text})).tokens
        first = self._text(encoded[0])
        was_written_once = text.startswith(first) and not text.startswith(2 * first)
        return RenderedPrompt(prompt, text, with_one_bos(encoded, encoded[0] if was_written_once else None))

    def _text(self, id: int) -> str:
        return self._texts[id] if id < len(self._texts) else ""

    def _bytes(self, id: int) -> bytes:
        return self._partial_bytes.get(id) or self._text(id).encode()

    async def _text_of(self, ids: Sequence[int]) -> str:
        """Decode ids. A request is needed only if some id's bytes are not known."""
        data = b"".join(self._bytes(id) or REPLACEMENT for id in ids)
        text = data.decode(errors="replace")
        return await self._decode(ids) if "\ufffd" in text else text

    async def tokenize(self, text: str) -> list[Token]:
        async def encode(text: str) -> list[Token]:
            tokens = []
            for is_known, run in itertools.groupby(await self._encode_text(text), self._has_known_bytes):
                ids = list(run)
                if is_known:
                    tokens += [Token(self._bytes(id), id) for id in ids]
                else:  # the last of them gets the bytes of all
                    tokens += [*map(self.token, ids[:-1]), Token((await self._decode(ids)).encode(), ids[-1])]
            return tokens

        return await continuation(text, encode)

    def _has_known_bytes(self, id: int) -> bool:
        return self.token(id).resumable

    async def _encode_text(self, text: str) -> list[int]:
        return (await self._encode({"prompt": text, "add_special_tokens": False})).tokens

    async def _encode(self, body: Mapping[str, Any]) -> _Encoded:
        return await self.endpoint.call(f"{self.root}/tokenize", _Encoded, {"model": self.model, **body})

    async def _decode(self, ids: Sequence[int], may_be_unknown: bool = False) -> str:
        body = {"model": self.model, "tokens": ids, **self.detokenize_fields}

        async def attempt() -> _Decoded:
            try:
                return await self.endpoint.call_once(f"{self.root}/detokenize", _Decoded, body)
            except BackendError as error:
                if may_be_unknown and error.status in _UNKNOWN_ID:
                    raise _UnknownId from None
                raise

        decoded = await self.endpoint.retrying(attempt)
        return decoded.prompt or decoded.text
