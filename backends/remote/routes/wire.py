"""OpenAI's streamed replies, chat and completions alike, with the variations that servers add."""

from __future__ import annotations

import functools
import operator
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any

import msgspec

from forkpoint.backends.remote.routes.chunks import (
    CHUNK,
    CallDelta,
    Choice,
    Chunk,
    Delta,
    Drafted,
    Listed,
    Logprobs,
)
from forkpoint.backends.remote.routes.entries import Aligner, Entry, TokenNames, read_token
from forkpoint.backends.remote.routes.finishes import read_finish
from forkpoint.backends.remote.routes.route import ChatTurn, Exchange, Route
from forkpoint.backends.remote.turns import for_api
from forkpoint.backends.windows import IMPOSSIBLE
from forkpoint.core.request.prompt import ATTACHMENTS
from forkpoint.core.sampling.calls import ToolCall, new_call_id
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token

_KNOWN_TOKENS = 1 << 17
_NEVER = -100  # as a logit bias

_attachments_of = operator.attrgetter(*ATTACHMENTS)


class OpenAIRoute(Route):
    """A route of a server that has OpenAI's chat route too."""

    def chat(self, request: ChatTurn, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
        body = openai_fields(exchange, self.model, integer_logprobs=exchange.dialect.logprobs_as_integer)
        body.update(request.fields, messages=for_api(request.messages, exchange.dialect))
        return openai_stream(self, f"{self.base}/chat/completions", body, exchange)


def openai_fields(exchange: Exchange, model: str, *, integer_logprobs: bool) -> dict[str, Any]:
    """All of a request but its prompt."""
    dialect = exchange.dialect
    is_streamed = dialect.streams_logprobs or not exchange.ranks
    body = {
        "model": model,
        "stream": is_streamed,
        dialect.max_tokens_field: max(exchange.length, dialect.least_max_tokens),
        **dialect.sampler_fields(exchange.sampling, reads_logprobs=exchange.ranks > 0),
    }
    if is_streamed and dialect.stream_usage:
        body["stream_options"] = {"include_usage": True}
    if dialect.seed_field:
        body[dialect.seed_field] = exchange.seed
    if exchange.barred_ids:
        body["logit_bias"] = dict.fromkeys(map(str, exchange.barred_ids), _NEVER)
    if exchange.ranks and integer_logprobs:
        body["logprobs"] = exchange.ranks
    elif exchange.ranks:
        body.update(logprobs=True, top_logprobs=exchange.ranks)
    return body


async def openai_stream(
    route: Route,
    url: str,
    body: Mapping[str, Any],
    exchange: Exchange,
    token_of: Callable[[str], Token] | None = None,
    as_written: Callable[[str, Sequence[Entry]], str] | None = None,
) -> AsyncGenerator[list[Step], None]:
    """`token_of` reads a token's name, where that is not its text. `as_written` mends a chunk's text."""
    aligner = Aligner(exchange)
    names = TokenNames.of(exchange.dialect)
    token_of = token_of or (lambda text: read_token(text, names))
    calls = CallParts()
    refused = False
    async with aclosing(read_chunks(route, url, body, exchange)) as chunks:
        async for chunk in chunks:
            if not chunk.choices:
                continue
            choice = chunk.choices[0]
            text, reasoning = _texts(choice)
            delta = choice.delta or choice.message
            deltas = delta.tool_calls if delta else None
            refused |= bool(delta and delta.refusal)
            if delta and (any(_attachments_of(delta)) or isinstance(delta.content, list)):
                exchange.attachments.append(_attachments(delta))
            if text or reasoning or not deltas:
                entries = _entries(choice, text or reasoning, names, token_of)
                for group in aligner.feed(
                    as_written(text, entries) if as_written else text, entries, reasoning
                ):
                    yield group
            if deltas:
                yield aligner.feed_calls(calls.read(deltas))
            if choice.finish_reason:
                exchange.finish = (
                    "content_filter" if refused else read_finish(url, choice.finish_reason, exchange)
                )
    for group in aligner.close():
        yield group


async def read_chunks(
    route: Route, url: str, body: Mapping[str, Any], exchange: Exchange
) -> AsyncGenerator[Chunk, None]:
    """The chunks of a reply. Their errors are raised, and their model and usage go into `exchange`."""
    if exchange.shared:
        async with aclosing(exchange.shared(url, body)) as chunks:
            async for chunk in chunks:
                exchange.model = chunk.model or exchange.model
                yield chunk
        return

    async with aclosing(route.events(url, body, exchange)) as events:
        async for event in events:
            chunk = route.endpoint.chunk(url, CHUNK, event)
            if chunk.object == "error":
                raise route.endpoint.error(url, event)
            for choice in chunk.choices or ():
                if choice.error:
                    raise route.endpoint.error(url, msgspec.json.encode(choice.error))
            exchange.model = chunk.model or exchange.model
            if chunk.usage:
                exchange.prompt_tokens = chunk.usage.prompt_tokens
                exchange.billed = chunk.usage.completion_tokens or 0
                exchange.cached_tokens = chunk.usage.cached
            yield chunk


class CallParts:
    """Numbers the calls of one reply. Servers leave out the index or the id, or repeat the name."""

    def __init__(self) -> None:
        self._ids: list[str] = []
        self._latest: dict[int | None, int] = {}

    def read(self, deltas: Sequence[CallDelta]) -> list[ToolCall]:
        return [self._part(delta) for delta in deltas]

    def _part(self, delta: CallDelta) -> ToolCall:
        name = delta.function.name or ""
        arguments = delta.function.arguments
        if not isinstance(arguments, str | None):
            arguments = msgspec.json.encode(arguments).decode()
        index = self._latest.get(delta.index)
        is_new = name and (delta.id not in self._ids if delta.id else delta.index is None)
        if index is not None and not is_new:
            return ToolCall(index, arguments=arguments or "", extra_content=delta.extra_content)
        index = self._latest[delta.index] = len(self._ids)
        self._ids.append(delta.id or new_call_id())
        return ToolCall(index, self._ids[index], name, arguments or "", delta.extra_content)


def listed_entries(content: Sequence[Drafted], names: TokenNames) -> list[Entry]:
    known = _known_tokens(names)
    entries = []
    for drafted in content:
        token = known.get(drafted.token) or _read_listed(drafted, names)
        candidates = []
        logprobs = []
        for listed in drafted.top_logprobs or ():
            candidates.append(known.get(listed.token) or _read_listed(listed, names))
            logprobs.append(IMPOSSIBLE if listed.logprob is None else listed.logprob)
        entries.append(Entry(token, drafted.logprob, candidates, logprobs))
    return entries


def _read_listed(listed: Listed, names: TokenNames) -> Token:
    try:
        given = bytes(msgspec.json.decode(listed.bytes, type=list[int] | None) or ())
    except ValueError:
        given = None
    token = read_token(listed.token, names, given)
    known = _known_tokens(names)
    text_says_it_all = token.resumable and token.bytes == listed.token.encode(errors="ignore")
    if text_says_it_all and len(known) < _KNOWN_TOKENS:
        known[listed.token] = token
    return token


@functools.cache
def _known_tokens(names: TokenNames) -> dict[str, Token]:
    return {}


def _entries(choice: Choice, text: str, names: TokenNames, token_of: Callable[[str], Token]) -> list[Entry]:
    logprobs = choice.logprobs
    if isinstance(logprobs, float):  # Together's chat stream: one bare number for the chunk's token
        tops = [choice.top_logprobs]
        logprobs = Logprobs(tokens=[text], token_logprobs=[logprobs], top_logprobs=tops) if text else None
    if logprobs is None:
        return []
    if logprobs.content or logprobs.reasoning_content:
        return listed_entries([*(logprobs.reasoning_content or ()), *(logprobs.content or ())], names)

    drafted = logprobs.tokens or ()
    maps = [logprobs.top_logprobs] if isinstance(logprobs.top_logprobs, dict) else logprobs.top_logprobs or []
    entries = []
    for index, (name, logprob) in enumerate(zip(drafted, logprobs.token_logprobs or (), strict=False)):
        top = (maps[index] if len(maps) == len(drafted) else None) or {}
        ranked = sorted(top, key=top.__getitem__, reverse=True)
        entries.append(
            Entry(
                token_of(name), logprob, [token_of(text) for text in ranked], [top[text] for text in ranked]
            )
        )
    return entries


def _texts(choice: Choice) -> tuple[str, str]:
    """The answer's text and the reasoning's."""
    delta = choice.delta or choice.message
    if choice.text is not None or delta is None:
        return choice.text or "", ""
    if isinstance(delta.content, list):  # Mistral's reasoning models
        thoughts = (thought for part in delta.content for thought in part.get("thinking", ()))
        text = "".join(part.get("text", "") for part in delta.content)
        reasoning = "".join(thought.get("text", "") for thought in thoughts)
        return text, reasoning
    reasoning = delta.reasoning_content or delta.reasoning or delta.reasoning_text or ""
    return delta.content or delta.refusal or "", reasoning


def _attachments(delta: Delta) -> dict[str, Any]:
    fields = {name: value for name, value in zip(ATTACHMENTS, _attachments_of(delta), strict=True) if value}
    for part in delta.content if isinstance(delta.content, list) else ():
        if part.get("signature"):
            fields["reasoning_signature"] = part["signature"]
    return fields
