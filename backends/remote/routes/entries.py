"""From the logprob entries of a server to steps.

Servers report text and logprobs side by side, and the two disagree around characters that span
several tokens: an entry may hold the true bytes, U+FFFD, an escape or nothing at all. The text is
the authority on what was written, and the entries on how it was cut into tokens.
"""

from __future__ import annotations

import codecs
import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from forkpoint.backends.formats.families import OPENERS
from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.routes.route import Exchange
from forkpoint.backends.windows import IMPOSSIBLE, falling_order
from forkpoint.core.fidelity import Code
from forkpoint.core.sampling.calls import ToolCall
from forkpoint.core.sampling.step import Draft, Step
from forkpoint.core.sampling.tokens import Channel, Token, ends_inside_character, is_whole

_SPECIAL = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]>")
_ESCAPED = re.compile(r"(?:bytes:)?([^\\]*(?:\\x[89a-f][0-9a-f][^\\]*)+)")
_REPLACEMENT = "\ufffd".encode()


class Entry(msgspec.Struct, frozen=True, gc=False):
    """One drafted token, with the listed candidates in the server's order."""

    token: Token
    logprob: float | None
    candidates: Sequence[Token] = ()
    logprobs: Sequence[float] = ()
    """`IMPOSSIBLE` where the server gave none."""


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
    if (escaped := _ESCAPED.fullmatch(text)) and is_whole(data):
        unescaped = codecs.decode(escaped[1].encode(), "unicode_escape").encode("latin-1")
        data = data if is_whole(unescaped) else unescaped
    if _REPLACEMENT in data:
        data = b""
    return Token(data, id, resumable=bool(data) and is_whole(data))


def to_step(entry: Entry, token: Token, exchange: Exchange, channel: Channel = "answer") -> Step:
    """The step at which the server drafted `token`, which is the entry's with its bytes settled."""
    tokens, listed = _window(entry, exchange.ranks)
    logprob = entry.logprob if entry.logprob is not None and entry.logprob > IMPOSSIBLE else None
    rank = None
    if entry.token.resumable or entry.token.id is not None:
        rank = tokens.index(entry.token) if entry.token in tokens else None
    elif logprob is not None:  # parts of characters can look alike, so their logprob tells them apart
        alike = (index for index, candidate in enumerate(tokens) if candidate == entry.token)
        rank = next((index for index in alike if listed[index] == logprob), None)
    if rank is None and logprob is not None and len(tokens) and logprob > listed[-1] + 1e-3:
        # Likely enough to be listed, yet not: llama.cpp gives a whole character its last token's window.
        return text_only_step(token, "split_character", exchange, channel)
    if logprob is None and rank is not None:
        logprob = listed[rank]
    draft = Draft(token, logprob, rank, exchange.known_sampling)
    return Step(tokens, np.array(listed), draft, channel, exchange.dialect.vocabulary)


def _window(entry: Entry, ranks: int) -> tuple[Sequence[Token], Sequence[float]]:
    """The candidates that have a value, in falling order, and no more than were asked for."""
    tokens = entry.candidates
    logprobs = entry.logprobs
    if not logprobs:
        return (), ()
    if logprobs[-1] > IMPOSSIBLE and len(logprobs) <= ranks and logprobs == sorted(logprobs, reverse=True):
        return tokens, logprobs  # as nearly every window is
    order = falling_order(logprobs)
    # vLLM puts the drafted token first whatever its rank. Last of all, it may not belong here.
    if len(order) == ranks > 1 and order[-1] == 0:
        order.pop()
    return [tokens[index] for index in order[:ranks]], [logprobs[index] for index in order[:ranks]]


def text_only_step(token: Token, why: Code, exchange: Exchange, channel: Channel = "answer") -> Step:
    """A step that has only its text."""
    return Step(draft=Draft(token, sampling=exchange.known_sampling), channel=channel, withheld=why)


def call_step(text: bytes, parts: Sequence[ToolCall]) -> Step:
    return Step(draft=Draft(Token(text)), channel="tool", tool_calls=tuple(parts))


def without_logprobs(step: Step, why: Code) -> Step:
    """`step` without its window, so that its draft stands."""
    assert step.draft is not None
    return Step(draft=step.draft._replace(rank=None), channel=step.channel, withheld=why)


class Aligner:
    """Pairs the text of a stream with its entries, and hands out groups that end on whole characters."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._entries: list[Entry] = []
        self._held = b""
        """Text of the waiting entries, which a server sent ahead of the character that they begin."""
        self._channel: Channel = "answer"

    def feed(self, text: str, entries: Sequence[Entry], reasoning: str = "") -> list[list[Step]]:
        self._exchange.drafted += len(entries) or bool(text or reasoning)
        if len(entries) == 1 and text and not (self._entries or reasoning):  # nearly every chunk
            token = entries[0].token
            if token.bytes == text.encode(errors="ignore"):
                self._channel = "answer"
                return [[to_step(entries[0], token, self._exchange)]]
        self._entries += entries
        if not (text or reasoning):
            return []
        thought = reasoning.encode(errors="ignore")
        data = thought + text.encode(errors="ignore")
        if self._held:
            thought = thought and self._held + thought
            data = self._held + data
            self._held = b""
        self._channel = "answer" if text else "reasoning"

        spelled = b"".join(entry.token.bytes for entry in self._entries)
        if _REPLACEMENT in data and spelled and not all(entry.token.resumable for entry in self._entries):
            # The text itself is broken up, so true bytes in the entries are all there is to go by.
            if ends_inside_character(spelled):
                return []
            data = spelled if is_whole(spelled) else data

        groups = []
        offset = 0
        for run, covered in self._cut(data):
            if offset < len(thought) < offset + len(covered):  # no entry marks where the reasoning ends
                inside = len(thought) - offset
                groups.append(self._group([], covered[:inside], "reasoning"))
                covered = covered[inside:]
                offset = len(thought)
            groups.append(self._group(run, covered, "reasoning" if offset < len(thought) else "answer"))
            offset += len(covered)
        return groups

    def feed_calls(self, parts: Sequence[ToolCall]) -> list[Step]:
        """Entries that still wait for their text were the call's own markup."""
        self._entries = []
        self._held = b""
        self._exchange.drafted += 1
        return [call_step("".join(part.arguments for part in parts).encode(errors="ignore"), parts)]

    def close(self) -> list[list[Step]]:
        """What is left once the reply has finished."""
        exchange = self._exchange
        left = self._entries
        if exchange.window_only and left:
            return [[to_step(left[0], left[0].token, exchange)]]
        if exchange.finish != "stop":
            return []
        if not left or (left[-1].token.bytes and left[-1].token.id is None):
            exchange.drafted += 1
            return [[text_only_step(Token(b"", kind="end"), "unverified_end", exchange)]]
        *silent, last = left
        end = to_step(last, Token(b"", last.token.id, "end"), exchange)
        return [self._group(silent, self._held, self._channel), [end]] if silent else [[end]]

    def _cut(self, data: bytes) -> list[tuple[list[Entry], bytes]]:
        """Split the waiting entries into runs, each with the bytes of `data` that it stands for."""
        entries = self._entries
        at = 0
        runs: list[tuple[list[Entry], bytes]] = []
        start = 0
        while start < len(entries) and at < len(data):
            entries[start] = _as_written(entries[start], data, at)
            token = entries[start].token
            end = start + 1
            if token.resumable and token.bytes and data.startswith(token.bytes, at):
                stop = at + len(token.bytes)
            elif token.resumable:  # a tag such as <think>, which the server took out of the text
                stop = at if _any_found(entries[end:], data, at) else len(data)
            else:
                end, stop = _character_run(entries, start, data, at)
                if end == len(entries) and token.kind == "text" and data[at:].isascii():
                    self._entries = entries[start:]
                    self._held = data[at:]
                    return runs
            runs.append((entries[start:end], data[at:stop]))
            start = end
            at = stop
        self._entries = entries[start:]
        return [*runs, ([], data[at:])] if at < len(data) else runs

    def _group(self, run: Sequence[Entry], data: bytes, channel: Channel) -> list[Step]:
        exchange = self._exchange
        if not run:
            return [text_only_step(Token(data), "no_logprobs", exchange, channel)]
        tokens = [entry.token for entry in run]
        if b"".join(token.bytes for token in tokens) != data or tokens[-1].is_end:
            # The true bytes are not known, so the character goes to the token that completes it.
            tokens = [
                Token(b"", token.id, resumable=token.id is not None and len(run) == 1) for token in tokens
            ]
            tokens[-1] = msgspec.structs.replace(tokens[-1], bytes=data, resumable=bool(data))
        first, *rest = (
            to_step(entry, token, exchange, channel) for entry, token in zip(run, tokens, strict=True)
        )
        if not data and len(run) == 1 and run[0].token.bytes:
            first = replace(without_logprobs(first, "unsteered_reasoning"), channel="reasoning")
        return [first, *(without_logprobs(step, "split_character") for step in rest)]


def _as_written(entry: Entry, data: bytes, offset: int) -> Entry:
    r"""A token named `\xff` is usually that byte. It is those four characters if the text has them here."""
    part = entry.token
    if is_whole(part.bytes):
        return entry
    literal = Token(part.bytes.decode(errors="backslashreplace").encode(), part.id)
    if not data.startswith(literal.bytes, offset):
        return entry
    candidates = [literal if token == part else token for token in entry.candidates]
    return Entry(literal, entry.logprob, candidates, entry.logprobs)


def _any_found(entries: Sequence[Entry], data: bytes, at: int) -> bool:
    return any(not entry.token.resumable or data.startswith(entry.token.bytes, at) for entry in entries)


def _character_run(entries: Sequence[Entry], start: int, data: bytes, at: int) -> tuple[int, int]:
    """Where the run of partial tokens at `start` ends, in `entries` and in `data`."""
    spelled = b""
    end = start
    while end < len(entries) and not entries[end].token.resumable:
        spelled += entries[end].token.bytes
        end += 1
        if spelled and is_whole(spelled) and data.startswith(spelled, at):
            return end, at + len(spelled)
    following = entries[end].token.bytes if end < len(entries) else b""
    if following and data.startswith(following, at) and not spelled and len(following) > 1:
        rest = b"".join(entry.token.bytes for entry in entries[end:])
        if not following.isascii() and len(rest) >= len(data) - at:  # that entry carries the whole character
            return end + 1, at + len(following)
    found = data.find(following, at + 1) if following else -1
    # The run holds at least one character that is not ASCII, so a match before that is a false one.
    while found >= 0 and data[at:found].isascii():
        found = data.find(following, found + 1)
    if found < 0 and following and data.startswith(following, at):
        return end, at  # silent tokens, such as special ones
    return end, found if found >= 0 else len(data)
