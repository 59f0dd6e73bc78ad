"""The completions routes of Fireworks and Cerebras, with token ids in and out.

Neither has a route to tokenize, so the model's tokenizer runs here, and each reply is checked against it.
"""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.servers.completions import CompletionsRoute
from forkpoint.backends.remote.wire.chunks import Choice
from forkpoint.backends.remote.wire.entries import Entry, text_only_step, to_step
from forkpoint.backends.remote.wire.events import Event, Finish, read_finish
from forkpoint.backends.remote.wire.openai import ChunkReader, openai_fields
from forkpoint.backends.remote.wire.request import DraftRequest, RenderedPrompt
from forkpoint.backends.remote.wire.route import Post
from forkpoint.backends.templates import continuation, with_one_bos
from forkpoint.backends.vocabulary import read_vocabulary
from forkpoint.core.errors import BackendError, ConfigError
from forkpoint.core.fidelity import Note
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.tokens import Token, ids_of


class HostedIdRoute(CompletionsRoute):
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

    def draft(self, request: DraftRequest) -> Post:
        body = openai_fields(request, self.model, integer_logprobs=True)
        body.update(self._id_fields(request), prompt=request.ids())
        return self.post(f"{self.base}/completions", body, request, _Reader(self, request))

    def unseen_end(self, request: DraftRequest) -> list[Event]:
        """The events for the end of a reply whose server left out the token at which it stopped."""
        end = text_only_step(Token(b"", self._tokenizer.eos_token_id, "end"), "unverified_end", request)
        if self.chat_format and len(self.chat_format.model.end_tokens) > 1:
            return [Note("retokenized", "The server hid which of the model's end tokens it drew."), [end]]
        return [[end]]

    @abstractmethod
    def _id_fields(self, request: DraftRequest) -> Mapping[str, Any]:
        """The fields that bring ids back."""

    @abstractmethod
    def entries(self, choice: Choice) -> Iterator[Entry]: ...

    def _token(self, id: int | None, name: str = "") -> Token:
        """`name` is what the server calls it. Under another model's tokenizer, all ids would be misread."""
        if id is None:
            raise without_ids()
        token = self._tokens[id] if id < len(self._tokens) else Token(b"", id, "special")
        is_word = name.isascii() and name.strip().isalnum()  # which no server writes in a way of its own
        if is_word and token.text.strip() != name.strip():
            raise ConfigError(
                f"The server's token {id} is {name!r:.40}, but the tokenizer has {token.text!r} there. "
                "Set tokenizer to that of the model which the server runs."
            )
        return token


class _Reader(ChunkReader):
    def __init__(self, route: HostedIdRoute, request: DraftRequest) -> None:
        self._route = route
        self._request = request
        self._has_ended = False

    def read_choice(self, choice: Choice) -> Sequence[Event]:
        events: list[Event] = []
        for entry in self._route.entries(choice):
            self.drafted += 1
            self._has_ended = entry.token.is_end
            events.append([to_step(entry, entry.token, self._request)])
        if choice.finish_reason:
            finish, notes = read_finish(choice.finish_reason)
            events += [*notes, Finish(finish)]
            if finish == "stop" and not self._has_ended:
                self.drafted += 1
                events += self._route.unseen_end(self._request)
        return events


def without_ids() -> BackendError:
    return BackendError("The server did not return token ids. Set dialect={'route': 'completions'}.")
