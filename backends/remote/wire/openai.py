"""OpenAI's request fields and streamed replies, for chat and completions, with what servers vary in them."""

from __future__ import annotations

import functools
import operator
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from forkpoint.backends.remote.wire.aligner import Aligner
from forkpoint.backends.remote.wire.chunks import (
    CallDelta,
    Choice,
    Delta,
    Drafted,
    Listed,
    Logprobs,
    read_chunk,
    top_logprobs,
)
from forkpoint.backends.remote.wire.entries import Entry, Listing, TokenNames, is_listed, read_token
from forkpoint.backends.remote.wire.events import (
    Attachment,
    Event,
    Finish,
    FinishReason,
    ModelName,
    Reader,
    read_finish,
)
from forkpoint.backends.remote.wire.reasoning_fields import for_api
from forkpoint.backends.remote.wire.request import ChatTurn, DraftRequest
from forkpoint.backends.remote.wire.route import Post, Route
from forkpoint.backends.windows import IMPOSSIBLE
from forkpoint.core.request.prompt import ATTACHMENTS
from forkpoint.core.sampling.calls import ToolCall, new_call_id
from forkpoint.core.sampling.tokens import Token

_KNOWN_TOKENS = 1 << 17
_NEVER = -100  # as a logit bias

_attachments_of = operator.attrgetter(*ATTACHMENTS)


class OpenAIRoute(Route):
    """A route of a server that has OpenAI's chat route too."""

    def chat(self, turn: ChatTurn, request: DraftRequest) -> Post:
        body = openai_fields(request, self.model, integer_logprobs=request.dialect.logprobs_as_integer)
        body.update(turn.fields, messages=for_api(turn.messages, request.dialect))
        url = f"{self.base}/chat/completions"
        return self.post(url, body, request, TextReader(request), is_openai_chat=True)


def openai_fields(request: DraftRequest, model: str, *, integer_logprobs: bool) -> dict[str, Any]:
    """The fields of an OpenAI-style request, apart from its prompt."""
    dialect = request.dialect
    is_streamed = dialect.streams_logprobs or not request.ranks
    body = {
        "model": model,
        "stream": is_streamed,
        dialect.max_tokens_field: max(request.length, dialect.least_max_tokens),
        **dialect.sampler_fields(request.sampling, reads_logprobs=request.ranks > 0),
    }
    if is_streamed and dialect.stream_usage:
        body["stream_options"] = {"include_usage": True}
    if dialect.seed_field and (request.is_seeded or dialect.seeds_every_request):
        body[dialect.seed_field] = request.seed
    if request.n > 1:
        body["n"] = request.n
    if request.barred_ids:
        body["logit_bias"] = dict.fromkeys(map(str, request.barred_ids), _NEVER)
    if request.ranks and integer_logprobs:
        body["logprobs"] = request.ranks
    elif request.ranks:
        body.update(logprobs=True, top_logprobs=request.ranks)
    return body


class ChunkReader(Reader):
    """Reads the model's name and the usage of each chunk, and leaves its choice to `read_choice`."""

    _model: str | None = None

    def feed(self, payload: bytes) -> list[Event]:
        chunk = read_chunk(payload)
        events: list[Event] = []
        if chunk.model and chunk.model != self._model:
            self._model = chunk.model
            events.append(ModelName(chunk.model))
        if chunk.usage:
            events.append(chunk.usage.event())
        if chunk.forkpoint:
            events += chunk.forkpoint.fidelity.notes
        if chunk.choices:
            events += self.read_choice(chunk.choices[0])
        return events

    @abstractmethod
    def read_choice(self, choice: Choice) -> Sequence[Event]: ...


class TextReader(ChunkReader):
    """Reads a reply whose tokens are named by their text."""

    def __init__(self, request: DraftRequest) -> None:
        self._aligner = Aligner(request)
        self._names = TokenNames.of(request.dialect)
        self._calls = CallParts()
        self._finish: FinishReason | None = None
        self._has_refused = False

    def read_choice(self, choice: Choice) -> list[Event]:
        events: list[Event] = []
        text, reasoning = _texts(choice)
        delta = choice.delta or choice.message
        calls = delta.tool_calls if delta else None
        if delta and delta.refusal:
            self._has_refused = True
        if delta and (any(_attachments_of(delta)) or isinstance(delta.content, list)):
            events.append(Attachment(_attachments(delta)))
        if text or reasoning or not calls:
            events += self._aligner.feed(text, self._entries(choice, text or reasoning), reasoning)
        if calls:
            events.append(self._aligner.feed_calls(self._calls.read(calls)))
        self.drafted = self._aligner.drafted
        if choice.finish_reason:
            self._finish, notes = (
                ("content_filter", []) if self._has_refused else read_finish(choice.finish_reason)
            )
            events += [*notes, Finish(self._finish)]
        return events

    def close(self) -> Sequence[Event]:
        events = self._aligner.close(self._finish)
        self.drafted = self._aligner.drafted
        return events

    def _entries(self, choice: Choice, text: str) -> list[Entry]:
        logprobs = choice.logprobs
        if isinstance(logprobs, float):  # Together's chat stream: one bare number for the chunk's token
            tops = [choice.top_logprobs]
            logprobs = Logprobs(tokens=[text], token_logprobs=[logprobs], top_logprobs=tops) if text else None
        if logprobs is None:
            return []
        if logprobs.reasoning_content:
            return listed_entries([*logprobs.reasoning_content, *(logprobs.content or ())], self._names)
        if logprobs.content:
            return listed_entries(logprobs.content, self._names)
        return keyed_entries(logprobs, lambda name: read_token(name, self._names))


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
    """The entries of chat's logprobs, in which each token has a list of alternatives."""
    known = _known_tokens(names)
    entries = []
    for drafted in content:
        token = known.get(drafted.token) or _read_listed(drafted, names)
        listing = functools.partial(_listing, drafted, names) if is_listed(drafted.top_logprobs) else None
        entries.append(Entry(token, drafted.logprob, listing))
    return entries


def keyed_entries(logprobs: Logprobs, token_of: Callable[[str], Token]) -> list[Entry]:
    """The entries of the completions route's logprobs, in which the alternatives are keyed by name."""

    def listing(top: Mapping[str, float]) -> Listing:
        ranked = sorted(top, key=top.__getitem__, reverse=True)
        return [token_of(name) for name in ranked], [top[name] for name in ranked]

    names = logprobs.tokens or ()
    tops = [logprobs.top_logprobs] if isinstance(logprobs.top_logprobs, dict) else logprobs.top_logprobs or []
    entries = []
    for index, (name, logprob) in enumerate(zip(names, logprobs.token_logprobs or (), strict=False)):
        top = tops[index] if len(tops) == len(names) else None
        entries.append(Entry(token_of(name), logprob, functools.partial(listing, top) if top else None))
    return entries


def _listing(drafted: Drafted, names: TokenNames) -> Listing:
    known = _known_tokens(names)
    top = top_logprobs(drafted)
    tokens = [known.get(listed.token) or _read_listed(listed, names) for listed in top]
    return tokens, [IMPOSSIBLE if listed.logprob is None else listed.logprob for listed in top]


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
