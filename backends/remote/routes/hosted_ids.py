"""The completions routes of Fireworks and Cerebras, with token ids in and out.

Neither has a route to tokenize, so the model's tokenizer runs here, and each reply is checked against it.
"""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from typing import Any

from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.routes.chunks import Choice, Logprobs
from forkpoint.backends.remote.routes.completions import CompletionsRoute
from forkpoint.backends.remote.routes.entries import Entry, text_only_step, to_step
from forkpoint.backends.remote.routes.finishes import read_finish
from forkpoint.backends.remote.routes.route import Exchange, RenderedPrompt
from forkpoint.backends.remote.routes.wire import openai_fields, read_chunks
from forkpoint.backends.templates import continuation, with_one_bos
from forkpoint.backends.vocabulary import read_vocabulary
from forkpoint.backends.windows import IMPOSSIBLE
from forkpoint.core.errors import BackendError, ConfigError
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token, ids_of

_PART_OF_CHARACTER = Token(b"", resumable=False)


class _IdRoute(CompletionsRoute):
    prefill = "ids"

    async def setup(self, dialect: Dialect) -> dict[str, Any]:
        if not self.endpoint.settings.tokenizer:
            raise ConfigError(
                f"The {dialect.route} route needs the model's tokenizer. Set tokenizer to its name."
            )
        fields = await super().setup(dialect)
        self.hidden_markers = ""  # ids show them all
        self._tokens = await asyncio.to_thread(
            read_vocabulary, self._tokenizer, fields["vocabulary"], fields["end_tokens"], fields["markup"]
        )
        return fields

    async def complete(self, start: RenderedPrompt, kept: str, added: str) -> RenderedPrompt:
        # A template writes its own special tokens.
        is_templated = start.prompt.raw is None and bool(self._tokenizer.chat_template)
        ids = self._tokenizer.encode(kept + added, add_special_tokens=not is_templated, verbose=False)
        return RenderedPrompt(start.prompt, kept + added, with_one_bos(ids, self._tokenizer.bos_token_id))

    async def untemplated(self, prompt: Prompt) -> RenderedPrompt:
        if prompt.token_ids is None:
            return await super().untemplated(prompt)
        ids = (*prompt.token_ids, *ids_of(await self.tokenize(prompt.prefill)))
        return RenderedPrompt(prompt, self._tokenizer.decode(ids), ids)

    async def tokenize(self, text: str) -> list[Token]:
        async def encode(text: str) -> list[Token]:
            return [self._tokens[id] for id in self._tokenizer.encode(text, add_special_tokens=False)]

        return await continuation(text, encode)

    async def stream(self, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
        url = f"{self.base}/completions"
        body = openai_fields(exchange, self.model, integer_logprobs=True)
        body.update(self._id_fields(exchange), prompt=exchange.output_ids())
        has_ended = False
        async with aclosing(read_chunks(self, url, body, exchange)) as chunks:
            async for chunk in chunks:
                for choice in chunk.choices or ():
                    for entry in self._entries(choice):
                        exchange.drafted += 1
                        has_ended = entry.token.is_end
                        yield [to_step(entry, entry.token, exchange)]
                    if choice.finish_reason:
                        exchange.finish = read_finish(url, choice.finish_reason, exchange)
        if exchange.finish == "stop" and not has_ended:  # the token that it stopped at was left out
            if self.chat_format and len(self.chat_format.model.end_tokens) > 1:
                exchange.ledger.note("retokenized", "The server hid which of the model's end tokens it drew.")
            exchange.drafted += 1
            end = Token(b"", self._tokenizer.eos_token_id, "end")
            yield [text_only_step(end, "unverified_end", exchange)]

    @abstractmethod
    def _id_fields(self, exchange: Exchange) -> Mapping[str, Any]:
        """The fields that bring ids back."""

    @abstractmethod
    def _entries(self, choice: Choice) -> Iterator[Entry]: ...

    def _token(self, id: int | None, name: str = "") -> Token:
        """`name` is what the server calls it. Under another model's tokenizer, all ids would be misread."""
        if id is None:
            raise _without_ids()
        token = self._tokens[id] if id < len(self._tokens) else Token(b"", id, "special")
        is_word = name.isascii() and name.strip().isalnum()  # which no server writes in a way of its own
        if is_word and token.text.strip() != name.strip():
            raise ConfigError(
                f"The server's token {id} is {name!r:.40}, but the tokenizer has {token.text!r} there. "
                "Set tokenizer to that of the model which the server runs."
            )
        return token


class FireworksRoute(_IdRoute):
    def _id_fields(self, exchange: Exchange) -> Mapping[str, Any]:
        return {"logprobs": True, "top_logprobs": exchange.ranks}  # only this form has ids in its top list

    def _entries(self, choice: Choice) -> Iterator[Entry]:
        content = choice.logprobs.content if isinstance(choice.logprobs, Logprobs) else None
        if choice.text and not content:
            raise _without_ids()
        for drafted in content or ():
            top = drafted.top_logprobs or ()
            yield Entry(
                self._token(drafted.token_id, drafted.token),
                drafted.logprob,
                [self._token(listed.token_id, listed.token) for listed in top],
                [IMPOSSIBLE if listed.logprob is None else listed.logprob for listed in top],
            )


class CerebrasRoute(_IdRoute):
    """Its top list is keyed by text. A name that is no token of the vocabulary cannot be drawn."""

    async def setup(self, dialect: Dialect) -> dict[str, Any]:
        fields = await super().setup(dialect)
        self._named = {
            token.text: token for token in self._tokens if token.bytes == token.text.encode() != b""
        }
        for id, added in self._tokenizer.added_tokens_decoder.items():
            self._named[added.content] = self._token(id)
        return fields

    def _id_fields(self, exchange: Exchange) -> Mapping[str, Any]:
        return {"return_raw_tokens": True}

    def _entries(self, choice: Choice) -> Iterator[Entry]:
        ids = choice.tokens or ()
        if choice.text and not ids:
            raise _without_ids()
        logprobs = choice.logprobs if isinstance(choice.logprobs, Logprobs) else Logprobs()
        names = _one_each(logprobs.tokens, len(ids))
        values = _one_each(logprobs.token_logprobs, len(ids))
        tops = _one_each(logprobs.top_logprobs, len(ids))
        for id, name, logprob, top in zip(ids, names, values, tops, strict=True):
            drafted = self._token(id, name or "")
            ranked = sorted(top or (), key=lambda text: -top[text])
            listed = [
                drafted if text == name else self._named.get(text, _PART_OF_CHARACTER) for text in ranked
            ]
            yield Entry(drafted, logprob, listed, [top[text] for text in ranked])


def _without_ids() -> BackendError:
    return BackendError("The server did not return token ids. Set dialect={'route': 'completions'}.")


def _one_each(values: object, count: int) -> list[Any]:
    """Values that do not line up with the tokens are not known to belong to any."""
    return values if isinstance(values, list) and len(values) == count else [None] * count
