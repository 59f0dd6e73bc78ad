"""What vLLM and SGLang share: prompts of token ids, and routes to tokenize and detokenize."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.routes.entries import Entry, TokenNames, read_token
from forkpoint.backends.remote.routes.route import RenderedPrompt, template_fields
from forkpoint.backends.remote.routes.templated import TemplatedRoute, token_fields
from forkpoint.backends.remote.routes.wire import OpenAIRoute
from forkpoint.backends.templates import continuation, with_one_bos
from forkpoint.backends.windows import Window
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import BackendError
from forkpoint.core.formats.calls import TAG
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.tokens import Token, ids_of, is_whole

# Tokenizers cut between a letter and the punctuation after it, so no token contains this.
_SEPARATOR = "Q~"
_PAGE = 1 << 15
_LARGEST_VOCABULARY = 1 << 20
_VALID_IDS = re.compile(r"valid range is \[0, (\d+)\)")  # from SGLang's refusal of an unknown id


class _Encoded(msgspec.Struct):
    tokens: list[int]
    max_model_len: int | None = None


class _Decoded(msgspec.Struct):
    prompt: str = ""  # vLLM
    text: str = ""  # SGLang


class TokenIdRoute(TemplatedRoute, OpenAIRoute):
    prefill = "ids"
    constraints = "grammar"
    grammar_shapes_logprobs = True
    detokenize_fields: ClassVar[Mapping[str, Any]] = {}

    text_fields: Mapping[str, Any] = {}
    """For a model with markers: they keep those in the text, and stop at every token that ends its turn."""
    _texts: Sequence[str] = ()

    async def setup(self, dialect: Dialect) -> dict[str, Any]:
        """Learn each id's text. Asking as they turn up would add a round trip to most steps."""
        anchored = await self._encode({"prompt": f"\n{_SEPARATOR}", "add_special_tokens": False})
        self._texts = await self._read_vocabulary(separator=anchored.tokens[-2:])
        tags = [text for text in self._texts if TAG.fullmatch(text)]
        spelled = "".join(self._text(id) for id in anchored.tokens)

        async def control_tokens(_: str) -> Collection[str]:
            return [*tags, *(name for name in self.format_choice.end_tokens if name in self._texts)]

        chat = await self.find_format(dialect, control_tokens, has_dummy_space=spelled.startswith(" "))
        fields = token_fields(chat, dialect)
        self._names = TokenNames(**fields)
        if any(tag in chat.markup for tag in tags):
            self.text_fields = {
                "skip_special_tokens": False,
                "spaces_between_special_tokens": False,
                "stop_token_ids": [
                    self._texts.index(end) for end in chat.model.end_tokens if end in self._texts
                ],
            }
        return {"vocabulary": len(self._texts), "context": anchored.max_model_len, **fields}

    async def _read_vocabulary(self, separator: Sequence[int]) -> list[str]:
        """The text of each id. Past the last one, vLLM gives no text, and SGLang refuses and names it."""
        texts: list[str] = []
        size = _LARGEST_VOCABULARY
        while len(texts) < size and (not texts or texts[-1]):
            page = range(len(texts), min(len(texts) + _PAGE, size))
            try:
                texts += await self._read_page(page, separator)
            except BackendError as error:
                stated = _VALID_IDS.search(str(error))
                if stated is None or int(stated[1]) >= page.stop:
                    raise
                size = int(stated[1])
        while texts and not texts[-1]:
            texts.pop()
        return texts

    async def _read_page(self, page: range, separator: Sequence[int]) -> list[str]:
        ids = list(separator)
        for id in page:
            ids += [id, *separator]
        texts = (await self._decode(ids)).split(_SEPARATOR)[1:-1]
        if len(texts) != len(page):
            raise BackendError("The server's tokens cannot be told apart. Set dialect={'route': 'chat'}.")
        return texts

    @abstractmethod
    async def score(self, ids: Sequence[int], ranks: int) -> tuple[list[float | None], list[Window | None]]:
        """The logprob of each id and, if `ranks` asks for it, its window. The first has neither."""

    def token(self, id: int) -> Token:
        return read_token(self._text(id), self._names, None, id)

    def as_written(self, text: str, entries: Sequence[Entry]) -> str:
        """A chunk's text as its tokens spell it: with the format's markers, and no other control token."""
        for entry in entries if self.text_fields else ():
            token = entry.token
            if token.kind != "text":
                text = text.replace(self._text(token.id or 0), "", 1)
            elif not text and len(entries) == 1 and TAG.fullmatch(token.text):
                return token.text  # a proxy may have dropped `text_fields`
        return text

    async def render(self, prompt: Prompt, dialect: Dialect, ledger: Ledger) -> RenderedPrompt:
        ids = (await self._encode({"messages": prompt.messages, **template_fields(prompt)})).tokens
        return RenderedPrompt(prompt, await self._spell(ids), tuple(ids))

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
            return RenderedPrompt(prompt, await self._spell(ids), ids)
        text = prompt.raw + prompt.prefill
        encoded = (await self._encode({"prompt": text})).tokens
        first = self._text(encoded[0])
        was_written_once = text.startswith(first) and not text.startswith(2 * first)
        return RenderedPrompt(prompt, text, with_one_bos(encoded, encoded[0] if was_written_once else None))

    def _text(self, id: int) -> str:
        return self._texts[id] if id < len(self._texts) else ""

    async def _spell(self, ids: Sequence[int]) -> str:
        """Only a text with a character of several tokens takes a request."""
        text = "".join(self._texts[id] if id < len(self._texts) else "\ufffd" for id in ids)
        return await self._decode(ids) if "\ufffd" in text else text

    async def tokenize(self, text: str) -> list[Token]:
        async def encode(text: str) -> list[Token]:
            ids = (await self._encode({"prompt": text, "add_special_tokens": False})).tokens
            tokens = [Token(self._texts[id].encode(), id) for id in ids]
            # The bytes of part of a character are not known, so its last token gets them all.
            start = None
            for index, token in enumerate([*tokens, Token(b"")]):
                if "\ufffd" in token.text:
                    start = index if start is None else start
                elif start is not None:
                    whole = (await self._decode(ids[start:index])).encode()
                    tokens[start:index] = [Token(b"", id, resumable=False) for id in ids[start:index]]
                    tokens[index - 1] = Token(whole, ids[index - 1], resumable=is_whole(whole))
                    start = None
            return tokens

        return await continuation(text, encode)

    async def _encode(self, body: Mapping[str, Any]) -> _Encoded:
        return await self.endpoint.call(f"{self.root}/tokenize", _Encoded, {"model": self.model, **body})

    async def _decode(self, ids: Sequence[int]) -> str:
        body = {"model": self.model, "tokens": ids, **self.detokenize_fields}
        decoded = await self.endpoint.call(f"{self.root}/detokenize", _Decoded, body)
        return decoded.prompt or decoded.text
