"""Pairing the text of a reply with its logprob entries, for servers that give no token ids.

The two disagree around characters that span several tokens: an entry may hold the true bytes, U+FFFD, an
escape or nothing at all. The text is the authority on what was written, and the entries on how it was cut
into tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from forkpoint.backends.remote.wire.entries import (
    REPLACEMENT,
    Entry,
    Listing,
    call_step,
    text_only_step,
    to_step,
    without_window,
)
from forkpoint.backends.remote.wire.events import FinishReason, Steps
from forkpoint.backends.remote.wire.request import DraftRequest
from forkpoint.core.sampling.calls import ToolCall
from forkpoint.core.sampling.tokens import Channel, Token, ends_inside_character, is_whole


class Aligner:
    """Pairs the text of a stream with its entries, and hands out groups that end on whole characters."""

    def __init__(self, request: DraftRequest) -> None:
        self.drafted = 0
        self._request = request
        self._entries: list[Entry] = []
        self._held = b""
        """Text of the waiting entries, which a server sent ahead of the character that they begin."""
        self._channel: Channel = "answer"

    def feed(self, text: str, entries: Sequence[Entry], reasoning: str = "") -> list[Steps]:
        self.drafted += len(entries) or bool(text or reasoning)
        if len(entries) == 1 and text and not (self._entries or reasoning):  # nearly every chunk
            token = entries[0].token
            if token.bytes == text.encode(errors="ignore"):
                self._channel = "answer"
                return [[to_step(entries[0], token, self._request)]]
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
        if REPLACEMENT in data and spelled and not all(entry.token.resumable for entry in self._entries):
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

    def feed_calls(self, parts: Sequence[ToolCall]) -> Steps:
        """Entries that still wait for their text were the call's own markup."""
        self._entries = []
        self._held = b""
        self.drafted += 1
        return [call_step("".join(part.arguments for part in parts).encode(errors="ignore"), parts)]

    def close(self, finish: FinishReason | None) -> list[Steps]:
        """What is left once the reply has finished."""
        request = self._request
        left = self._entries
        if request.window_only and left:
            return [[to_step(left[0], left[0].token, request)]]
        if finish != "stop":
            return []
        if not left or (left[-1].token.bytes and left[-1].token.id is None):
            self.drafted += 1
            return [[text_only_step(Token(b"", kind="end"), "unverified_end", request)]]
        *silent, last = left
        end = to_step(last, Token(b"", last.token.id, "end"), request)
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

    def _group(self, run: Sequence[Entry], data: bytes, channel: Channel) -> Steps:
        request = self._request
        if not run:
            return [text_only_step(Token(data), "no_logprobs", request, channel)]
        tokens = [entry.token for entry in run]
        if b"".join(token.bytes for token in tokens) != data or tokens[-1].is_end:
            # The true bytes are not known, so the character goes to the token that completes it.
            tokens = [
                Token(b"", token.id, resumable=token.id is not None and len(run) == 1) for token in tokens
            ]
            tokens[-1] = msgspec.structs.replace(tokens[-1], bytes=data, resumable=bool(data))
        for index in range(len(tokens) - 1):
            remaining = b"".join(token.bytes for token in tokens[index:])
            tokens[index] = msgspec.structs.replace(tokens[index], rest_of_character=remaining)
        first, *rest = (
            to_step(entry, token, request, channel) for entry, token in zip(run, tokens, strict=True)
        )
        if not data and len(run) == 1 and run[0].token.bytes:
            first = replace(without_window(first, "unsteered_reasoning"), channel="reasoning")
        return [first, *(without_window(step, "split_character") for step in rest)]


def _as_written(entry: Entry, data: bytes, offset: int) -> Entry:
    r"""A token named `\xff` is usually that byte. It is those four characters if the text has them here."""
    part = entry.token
    if is_whole(part.bytes):
        return entry
    literal = Token(part.bytes.decode(errors="backslashreplace").encode(), part.id)
    if not data.startswith(literal.bytes, offset):
        return entry

    def listing() -> Listing:
        tokens, logprobs = entry.listing() if entry.listing else ((), ())
        return [literal if token == part else token for token in tokens], logprobs

    return Entry(literal, entry.logprob, entry.listing and listing)


def _any_found(entries: Sequence[Entry], data: bytes, at: int) -> bool:
    return any(not entry.token.resumable or data.startswith(entry.token.bytes, at) for entry in entries)


def _character_run(entries: Sequence[Entry], start: int, data: bytes, at: int) -> tuple[int, int]:
    """The end of the run of partial tokens at `start`, as an index in `entries` and an offset in `data`."""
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
