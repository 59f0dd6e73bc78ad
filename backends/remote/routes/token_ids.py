"""What vLLM and SGLang share: prompts of token ids, and routes to tokenize and detokenize."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.routes.entries import read_token
from forkpoint.backends.remote.routes.route import RenderedPrompt, template_fields
from forkpoint.backends.remote.routes.wire import OpenAIRoute
from forkpoint.backends.templates import continuation
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import BackendError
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


class TokenIdRoute(OpenAIRoute):
    prefill = "ids"
    detokenize_fields: ClassVar[Mapping[str, Any]] = {}

    _texts: Sequence[str] = ()

    async def setup(self, dialect: Dialect) -> dict[str, Any]:
        """Learn each id's text. Asking as they turn up would add a round trip to most steps."""
        anchored = await self._encode({"prompt": f"\n{_SEPARATOR}", "add_special_tokens": False})
        self._texts = await self._read_vocabulary(separator=anchored.tokens[-2:])
        self._end_tokens = dialect.end_tokens
        return {"vocabulary": len(self._texts), "context": anchored.max_model_len}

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
    async def score(self, ids: Sequence[int]) -> Sequence[float | None]:
        """The logprob of each id, from the first, which has none."""

    def token(self, id: int) -> Token:
        return read_token(self._texts[id] if id < len(self._texts) else "", self._end_tokens, None, id)

    async def prepare(self, prompt: Prompt, dialect: Dialect, ledger: Ledger) -> RenderedPrompt:
        ids = prompt.token_ids
        if prompt.raw is not None:
            text = prompt.raw + prompt.prefill
            return RenderedPrompt(prompt, text, tuple((await self._encode({"prompt": text})).tokens))
        if ids is None:
            ids = (await self._encode({"messages": prompt.messages, **template_fields(prompt)})).tokens
        # Apart from the messages, because a template may trim the prefill.
        ids = (*ids, *ids_of(await self.tokenize(prompt.prefill)))
        known = [self._texts[id] if id < len(self._texts) else "\ufffd" for id in ids]
        text = "".join(known)
        return RenderedPrompt(prompt, await self._decode(ids) if "\ufffd" in text else text, ids)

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
