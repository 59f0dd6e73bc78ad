"""Cerebras' completions route, with token ids in and out.

Its top list is keyed by text. A name that is no token of the vocabulary cannot be drawn.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.servers._hosted_ids import HostedIdRoute, without_ids
from forkpoint.backends.remote.wire.chunks import Choice, Logprobs
from forkpoint.backends.remote.wire.entries import Entry, Listing
from forkpoint.backends.remote.wire.request import DraftRequest
from forkpoint.core.sampling.tokens import Token

_PART_OF_CHARACTER = Token(b"", resumable=False)


class CerebrasRoute(HostedIdRoute):
    async def setup(self, dialect: Dialect) -> dict[str, Any]:
        fields = await super().setup(dialect)
        self._named = {
            token.text: token for token in self._tokens if token.bytes == token.text.encode() != b""
        }
        for id, added in self._tokenizer.added_tokens_decoder.items():
            self._named[added.content] = self._token(id)
        return fields

    def _id_fields(self, request: DraftRequest) -> Mapping[str, Any]:
        return {"return_raw_tokens": True}

    def entries(self, choice: Choice) -> Iterator[Entry]:
        ids = choice.tokens or ()
        if choice.text and not ids:
            raise without_ids()
        logprobs = choice.logprobs if isinstance(choice.logprobs, Logprobs) else Logprobs()
        names = _one_each(logprobs.tokens, len(ids))
        values = _one_each(logprobs.token_logprobs, len(ids))
        tops = _one_each(logprobs.top_logprobs, len(ids))
        for id, name, logprob, top in zip(ids, names, values, tops, strict=True):
            drafted = self._token(id, name or "")
            yield Entry(
                drafted, logprob, functools.partial(self._listing, top, name, drafted) if top else None
            )

    def _listing(self, top: Mapping[str, float], drafted_name: str, drafted: Token) -> Listing:
        ranked = sorted(top, key=top.__getitem__, reverse=True)
        tokens = [
            drafted if name == drafted_name else self._named.get(name, _PART_OF_CHARACTER) for name in ranked
        ]
        return tokens, [top[name] for name in ranked]


def _one_each(values: object, count: int) -> list[Any]:
    """Values that do not line up with the tokens are not known to belong to any."""
    return values if isinstance(values, list) and len(values) == count else [None] * count


ROUTE = CerebrasRoute
