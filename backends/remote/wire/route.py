"""A route is one way to reach a model: how to render a prompt, ask for a draft, and read the reply."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from forkpoint.backends.formats.derive import ChatFormat, FormatChoice
from forkpoint.backends.remote.dialects import Dialect, merged
from forkpoint.backends.remote.http.endpoint import Endpoint
from forkpoint.backends.remote.wire.events import Reader, Steps
from forkpoint.backends.remote.wire.extra_body import ExtraFields, for_chat_route
from forkpoint.backends.remote.wire.request import ChatTurn, DraftRequest, RenderedPrompt
from forkpoint.core.contracts.backend import Ask
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import CapabilityError, ConfigError
from forkpoint.core.fidelity import NOTES, Note
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.samplers import Sampler
from forkpoint.core.sampling.tokens import Token

_SET_BY_RULES = {"presence_penalty", "frequency_penalty", "samplers", "dynatemp_range"}


@dataclass(frozen=True, slots=True)
class Post:
    """One HTTP request, and how to read its reply."""

    url: str
    body: Mapping[str, Any]
    headers: Mapping[str, str]
    reader: Reader
    notes: Sequence[Note] = ()
    """How the request falls short of what was asked for."""
    strip: Callable[[Steps], Steps] | None = None
    """Takes off the start of the reply what the output already has."""


class Placement:
    """Chooses where on the server the drafts of one cursor run. By default the server chooses."""

    async def place(self, request: DraftRequest, ask: Ask) -> DraftRequest:
        return request

    def on_first_token(self, request: DraftRequest) -> None:
        """The server has begun to answer the request."""

    def on_finish(self, slot: int | None) -> None:
        """A reply has ended, and has named this slot."""

    def release(self, ids: Sequence[int]) -> None:
        """The cursor pauses or ends, and the server has these ids in its cache."""


class Route(ABC):
    prefill: ClassVar[Literal["ids", "text"]] = "text"
    stream_headers: ClassVar[Mapping[str, str]] = {}
    extra_fields: ClassVar[ExtraFields | None] = None
    """The fields of `extra_body` that its drafts apply. None for a chat route, whose dialect says that."""
    drafts_greedily: ClassVar[bool] = False
    """Whether the route gives windows only beside a greedy draft."""
    drafts_inside_character: ClassVar[bool] = True
    """Whether a prompt that ends inside a character can get a draft, and not just a window."""
    takes_n: ClassVar[bool] = False
    """Whether its drafts can be the choices of one request."""
    constraints: ClassVar[Literal["none", "schema", "grammar"]] = "none"
    """The most that `draft` can hold a reply to. With none, the server's chat route makes the calls."""
    grammar_shapes_logprobs: ClassVar[bool] = False
    """Whether a constrained draft's logprobs are those after the mask, and so not the model's own."""

    def __init__(self, endpoint: Endpoint, model: str, adapter: str = "") -> None:
        self.endpoint = endpoint
        self.model = model
        self.adapter = adapter
        """The LoRA adapter in `model`, for a route that takes it as a field of its own."""
        self.base = endpoint.address.base
        self.root = endpoint.address.root
        self.format_choice = FormatChoice.of(endpoint.settings.format)
        self.chat_format: ChatFormat | None = None
        """Found by `setup`, on a route that sees the model's own text."""
        self.hidden_markers = ""
        """Advice for the user, if the server may leave the format's markers out of that text."""

    async def setup(self, dialect: Dialect) -> dict[str, Any]:
        """Ask the server about itself, once. Returns the dialect fields that this settles."""
        return {}

    @abstractmethod
    async def prepare(self, prompt: Prompt, dialect: Dialect, ledger: Ledger) -> RenderedPrompt: ...

    @abstractmethod
    def draft(self, request: DraftRequest) -> Post:
        """The request for a draft that goes on from the output."""

    @abstractmethod
    def chat(self, turn: ChatTurn, request: DraftRequest) -> Post:
        """The request for a reply that the server parses into prose, reasoning and tool calls."""

    def write(self, request: DraftRequest) -> Post:
        return self.chat(request.chat_turn, request) if request.chat_turn else self.draft(request)

    async def tokenize(self, text: str) -> list[Token]:
        """Split inserted text into tokens. Without token ids, the text is a single piece."""
        return [Token(text.encode())]

    async def score(self, ids: Sequence[int], ranks: int) -> Sequence[Kept] | None:
        """Make one attempt at `Backend.score_tokens`. None if the server cannot score given tokens."""
        return None

    scores_singly = False
    """Whether the route can score only one token in a request, by `score_next`."""

    async def score_next(self, ids: Sequence[int], id: int) -> Kept:
        """The token with its logprob after `ids`, and the likeliest in its place."""
        raise NotImplementedError

    def placement(self) -> Placement:
        """A new placement, for one cursor."""
        return Placement()

    def runs_samplers(self, chain: Sequence[Sampler]) -> bool:
        """Whether the server has these samplers itself."""
        return False

    def resumes_reasoning(self, rendered: RenderedPrompt) -> bool:
        """Whether a prefill can end inside reasoning that the server keeps apart from the answer."""
        return True

    def post(
        self,
        url: str,
        body: Mapping[str, Any],
        request: DraftRequest,
        reader: Reader,
        notes: Sequence[Note] = (),
        is_openai_chat: bool = False,
    ) -> Post:
        """Add to `body` the dialect's fields, the user's, and the key that keeps forks on one replica."""
        dialect = request.dialect
        if is_openai_chat or self.extra_fields is None:
            given, unapplied = for_chat_route(request)
        else:
            given, unapplied = self.extra_fields.place(request)
        own = body.keys() & _SET_BY_RULES  # the dialect switches off what this request does not set
        extra = merged({name: value for name, value in dialect.body.items() if name not in own}, given)
        _refuse_overlap(body, extra)
        self.endpoint.address.secrets.add_body(extra)

        defaults = {**dialect.thinking_off, **dialect.neutral_body, **_penalty_window(request)}
        headers = dict(self.stream_headers)
        if dialect.cache_key_field:
            defaults[dialect.cache_key_field] = request.rendered.cache_key
        if dialect.cache_key_header:
            headers[dialect.cache_key_header] = request.rendered.cache_key
        notes = [*notes, *unapplied]
        if request.output and self.prefill == "text" and dialect.continues and not request.chat_turn:
            notes.insert(0, NOTES["text_prefill"])
        return Post(url, merged({**defaults, **extra}, body), headers, reader, notes)


def template_fields(prompt: Prompt) -> dict[str, Any]:
    """What a server's chat template takes besides the messages."""
    fields = {"tools": prompt.shown_tools, "chat_template_kwargs": prompt.chat_template_kwargs}
    return {name: value for name, value in fields.items() if value}


def chat_fields(prompt: Prompt, dialect: Dialect, requires_call: bool) -> dict[str, Any]:
    """What a chat route takes of a prompt besides its messages."""
    reply = prompt.format
    fields = template_fields(prompt)
    if not dialect.template_kwargs:
        fields.pop("chat_template_kwargs", None)
    if not prompt.shown_tools:
        return fields
    if reply.parallel is not None:
        fields["parallel_tool_calls"] = reply.parallel
    if requires_call and reply.named and dialect.tool_choice == "named":
        fields["tool_choice"] = {"type": "function", "function": {"name": reply.named}}
    elif requires_call:
        fields.update(tool_choice="required", tools=reply.callable)
    return fields


def refuse_token_ids(prompt: Prompt) -> None:
    if prompt.token_ids is not None:
        raise CapabilityError(
            "This endpoint takes no token ids. Send text, or use a local model, llama.cpp, vLLM or SGLang."
        )


def _penalty_window(request: DraftRequest) -> dict[str, int]:
    """The field that makes a penalty look at the whole context. Without a penalty it is left out."""
    field = request.dialect.penalty_window_field
    extra_body = request.prompt.extra_body
    has_own_penalty = extra_body.get("presence_penalty") or extra_body.get("frequency_penalty")
    if field is None or not (has_own_penalty or request.sampling.repetition_penalty != 1):
        return {}
    return {field: request.whole_context}


def _refuse_overlap(ours: Mapping[str, Any], extra: Mapping[str, Any]) -> None:
    for name, value in extra.items():
        if isinstance(value, Mapping) and isinstance(ours.get(name), Mapping):
            _refuse_overlap(ours[name], value)
        elif name in ours or name in ("n", "stop", "tools"):
            raise ConfigError(f"extra_body cannot set {name!r}, which Forkpoint manages. Use its own option.")
