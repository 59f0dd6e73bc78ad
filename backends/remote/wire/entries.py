"""From the logprob entries of a server to steps."""

from __future__ import annotations

import codecs
import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from forkpoint.backends.formats.families import OPENERS
from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.wire.request import DraftRequest
from forkpoint.backends.windows import IMPOSSIBLE, falling_order
from forkpoint.core.fidelity import Code
from forkpoint.core.sampling.calls import ToolCall
from forkpoint.core.sampling.step import Draft, Step
from forkpoint.core.sampling.tokens import Channel, Token, is_whole

REPLACEMENT = "\ufffd".encode()

_SPECIAL = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]>")
_ESCAPED = re.compile(r"(?:bytes:)?([^\\]*(?:\\x[89a-f][0-9a-f][^\\]*)+)")

Listing = tuple[Sequence[Token], Sequence[float]]
"""The listed tokens in the server's order, and their logprobs, with `IMPOSSIBLE` where it gave none."""


class Entry(msgspec.Struct, frozen=True):
    """One drafted token."""

    token: Token
    logprob: float | None
    listing: Callable[[], Listing] | None = None
    """Decodes the top logprobs, if the server sent any. That is most of the work, and is often not needed."""


class TokenNames(NamedTuple):
    """What the name of a control token means for one model."""

    end_tokens: tuple[str, ...]
    markup: str

    @classmethod
    def of(cls, dialect: Dialect) -> TokenNames:
        return cls(dialect.end_tokens, dialect.markup)


@functools.lru_cache(maxsize=1 << 16)
def read_token(text: str, names: TokenNames, given: bytes | None = None, id: int | None = None) -> Token:
    """A token from its text and perhaps its bytes. Part of a character has its true bytes or none."""
    if text in names.end_tokens:
        return Token(b"", id, "end")
    if _SPECIAL.fullmatch(text) and text.encode() not in OPENERS and text not in names.markup:
        return Token(b"", id, "special", resumable=id is not None, name=text)
    data = given or text.encode(errors="replace")
    if (escaped := _ESCAPED.fullmatch(text)) and is_whole(data) and id is None:
        unescaped = codecs.decode(escaped[1].encode(), "unicode_escape").encode("latin-1")
        data = data if is_whole(unescaped) else unescaped
    if REPLACEMENT in data:
        data = b""
    return Token(data, id, resumable=bool(data) and is_whole(data))


def to_step(entry: Entry, token: Token, request: DraftRequest, channel: Channel = "answer") -> Step:
    """The step at which the server drafted `token`, which is the entry's token with its bytes settled."""
    logprob = entry.logprob
    if entry.listing is None and logprob == 0 and request.ranks:
        # llama.cpp, and so Ollama, makes up such an entry for a token from its own speculative decoding.
        return text_only_step(token, "no_logprobs", request, channel)
    is_plain = token.id is not None or token.bytes.isascii()  # else the entry may be of another token
    if request.defers_windows and entry.listing and is_plain and logprob is not None and logprob > IMPOSSIBLE:
        decode = functools.partial(_with_window, entry, token, request, channel)
        return Step(draft=Draft(token, logprob, None, request.known_sampling), channel=channel, decode=decode)
    return _with_window(entry, token, request, channel)


def _with_window(entry: Entry, token: Token, request: DraftRequest, channel: Channel) -> Step:
    tokens, listed = _window(*entry.listing(), request.ranks) if entry.listing else ((), ())
    logprob = entry.logprob if entry.logprob is not None and entry.logprob > IMPOSSIBLE else None
    rank = None
    if entry.token.resumable or entry.token.id is not None:
        rank = tokens.index(entry.token) if entry.token in tokens else None
    elif logprob is not None:  # parts of characters can look alike, so their logprob tells them apart
        alike = (index for index, candidate in enumerate(tokens) if candidate == entry.token)
        rank = next((index for index in alike if listed[index] == logprob), None)
    if rank is None and logprob is not None and len(tokens) and logprob > listed[-1] + 1e-3:
        # Likely enough to be listed, yet not: llama.cpp gives a whole character its last token's window.
        return text_only_step(token, "split_character", request, channel)
    if rank is not None:
        logprob = listed[rank] if logprob is None else logprob
        if token.rest_of_character and not request.window_only:
            tokens = [*tokens[:rank], token, *tokens[rank + 1 :]]  # to exclude this character, and no other
    draft = Draft(token, logprob, rank, request.known_sampling)
    return Step(tokens, np.array(listed), draft, channel, request.dialect.vocabulary)


def _window(tokens: Sequence[Token], logprobs: Sequence[float], ranks: int) -> Listing:
    """The candidates that have a value, in falling order, and no more than were asked for."""
    if not logprobs:
        return (), ()
    if logprobs[-1] > IMPOSSIBLE and len(logprobs) <= ranks and logprobs == sorted(logprobs, reverse=True):
        return tokens, logprobs  # as nearly every window is
    order = falling_order(logprobs)
    # vLLM puts the drafted token first whatever its rank. Last of all, it may not belong here.
    if len(order) == ranks > 1 and order[-1] == 0:
        order.pop()
    return [tokens[index] for index in order[:ranks]], [logprobs[index] for index in order[:ranks]]


def is_listed(top_logprobs: msgspec.Raw) -> bool:
    """Whether undecoded JSON holds more than `null` or an empty list."""
    return len(top_logprobs) > len(b"null")


def text_only_step(token: Token, why: Code, request: DraftRequest, channel: Channel = "answer") -> Step:
    """A step that has only its text."""
    return Step(draft=Draft(token, sampling=request.known_sampling), channel=channel, withheld=why)


def call_step(text: bytes, parts: Sequence[ToolCall]) -> Step:
    return Step(draft=Draft(Token(text)), channel="tool", tool_calls=tuple(parts))


def without_window(step: Step, why: Code) -> Step:
    """The step without its window, so that its draft is taken as it is."""
    assert step.draft is not None
    return Step(draft=step.draft._replace(rank=None), channel=step.channel, withheld=why)
