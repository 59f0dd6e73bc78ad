"""What every route does: prepare a prompt, and stream one draft."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from forkpoint.backends.formats.derive import ChatFormat, FormatChoice
from forkpoint.backends.remote.dialects import Dialect, merged
from forkpoint.backends.remote.endpoint import Endpoint
from forkpoint.backends.remote.faults import RetryableError
from forkpoint.backends.remote.routes.chunks import Chunk
from forkpoint.backends.remote.slots import Slots
from forkpoint.core.contracts.backend import Form
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import CapabilityError, ConfigError
from forkpoint.core.formats.model_format import ModelFormat
from forkpoint.core.request.prompt import Message, Prompt
from forkpoint.core.request.tools import Json
from forkpoint.core.sampling.distribution import Sampling
from forkpoint.core.sampling.samplers import Sampler
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Channel, Token, ids_of

Finish = Literal[
    "stop",
    "length",
    "content_filter",
    "repetition",
    "paused",  # the route could use only the start of the reply; another request goes on from there
]

_SET_BY_RULES = {"presence_penalty", "frequency_penalty", "samplers", "dynatemp_range"}

SharedChunks = Callable[[str, Mapping[str, Any]], AsyncGenerator[Chunk, None]]


@dataclass(slots=True)
class RenderedPrompt:
    """A prompt as the server will see it. A cursor and its forks share one."""

    prompt: Prompt
    text: str | None = None
    ids: tuple[int, ...] | None = None
    tokens: int = 0
    """The prompt's length; an estimate until `counted`."""
    counted: bool = False
    estimated_requests: int = 0
    """How many are on the books with that estimate."""
    cache_key: str = ""
    format: ModelFormat = field(default_factory=ModelFormat)
    is_raw: bool = False
    """Whether calls and typed output come from the raw route too, and not from the server's chat route."""


@dataclass
class Exchange:
    """One draft request, and what its reply has said so far."""

    dialect: Dialect
    context: RenderedPrompt
    ledger: Ledger
    sampling: Sampling
    ranks: int
    length: int
    seed: int = 0
    output: Sequence[Token] = ()
    channels: Sequence[Channel] = ()
    window_only: bool = False
    form: Form = "prose"
    grammar: str | None = None
    """In GBNF, for a raw route to hold the draft to."""
    schema: Json | None = None
    """A JSON schema, for the same."""
    slot: int | None = None
    """The server's slot to ask for, and then the one that it named."""
    barred_ids: tuple[int, ...] = ()
    """Tokens to keep out of the draft by a logit bias."""
    samplers: Sequence[Sampler] = ()
    """A chain of the server's own, to draft under in place of `sampling`."""
    shared: SharedChunks | None = None
    """If other drafts share its request: given the URL and the body, the chunks of its own choice."""

    model: str | None = None
    """As the reply names it."""
    drafted: int = 0
    billed: int = 0
    """The reply's tokens, by the server's count."""
    finish: Finish | None = None
    prompt_tokens: int | None = None
    cached_tokens: int = 0
    attachments: list[Json] = field(default_factory=list)
    """Parts of what the provider attaches to the turn, until the cursor takes them."""

    @functools.cached_property
    def known_sampling(self) -> Sampling | None:
        """The settings, if nothing else can have shaped the draft."""
        is_shaped = self.context.prompt.extra_body or self.barred_ids or self.samplers
        sure = self.dialect.known_sampler and not is_shaped
        return self.sampling if sure and not self.dialect.may_reorder(self.sampling) else None

    @property
    def whole_context(self) -> int:
        """A length for a penalty to look back over, so that it sees every token."""
        # Current llama.cpp refuses -1 for "all", and every build allocates as many entries as are asked for.
        sequence_length = self.context.tokens + len(self.output) + self.length
        return self.dialect.context or 2 * sequence_length  # the prompt's length may be a guess

    @property
    def unseen(self) -> int:
        """Billed, but not shown one by one."""
        return max(0, self.billed - self.drafted)

    def require_finish(self, url: str) -> None:
        if self.finish is None:
            raise RetryableError(f"The stream from {url} ended before its finish reason.")

    def output_ids(self) -> list[int]:
        return [*(self.context.ids or ()), *ids_of(self.output)]

    def written(self) -> str:
        """All of the output, for a raw route that goes on from text."""
        return b"".join(token.bytes for token in self.output).decode(errors="ignore")

    def output_text(self, channel: Channel = "answer") -> str:
        pieces = (token.bytes for token, on in zip(self.output, self.channels, strict=True) if on == channel)
        return b"".join(pieces).decode(errors="ignore")


@dataclass(frozen=True, slots=True)
class ChatTurn:
    """A turn for the server to write and parse by itself."""

    messages: Sequence[Message]
    fields: Mapping[str, Any]
    """The rest, in OpenAI's terms."""
    schema: Json | None = None
    """The one in `fields`, if any."""


class Route(ABC):
    prefill: ClassVar[Literal["ids", "text"]] = "text"
    stream_headers: ClassVar[Mapping[str, str]] = {}
    drafts_greedily: ClassVar[bool] = False
    """Whether it has windows only beside a greedy draft."""
    takes_n: ClassVar[bool] = False
    """Whether its drafts can be the choices of one request."""
    constraints: ClassVar[Literal["none", "schema", "grammar"]] = "none"
    """The most that `stream` can hold a draft to. With none, the server's chat route makes the calls."""
    grammar_shapes_logprobs: ClassVar[bool] = False
    """Whether a constrained draft's logprobs are those after the mask, and so not the model's own."""

    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self.endpoint = endpoint
        self.model = model
        self.base = endpoint.address.base
        self.root = endpoint.address.root
        self.format_choice = FormatChoice.of(endpoint.settings.format)
        self.chat_format: ChatFormat | None = None
        """Found by `setup`, on a route that sees the model's own text."""
        self.hidden_markers = ""
        """If the server may leave the format's markers out of that text, what to do about it."""
        self.slots: Slots | None = None
        """Found by `setup`, where the server keeps a cache in each of its slots and lists them."""

    async def setup(self, dialect: Dialect) -> dict[str, Any]:
        """Ask the server about itself, once. Returns the dialect fields that this settles."""
        return {}

    @abstractmethod
    async def prepare(self, prompt: Prompt, dialect: Dialect, ledger: Ledger) -> RenderedPrompt: ...

    @abstractmethod
    def stream(self, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
        """The draft, in groups of steps that each end on a whole character."""

    @abstractmethod
    def chat(self, request: ChatTurn, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
        """A reply that the server parses into prose, reasoning and tool calls."""

    async def tokenize(self, text: str) -> list[Token]:
        """Without token ids, inserted text is a single piece."""
        return [Token(text.encode())]

    def runs_samplers(self, chain: Sequence[Sampler]) -> bool:
        """Whether the server has these samplers itself."""
        return False

    def resumes_reasoning(self, context: RenderedPrompt) -> bool:
        """Whether a prefill can end inside reasoning that the server keeps apart from the answer."""
        return True

    def events(self, url: str, body: Mapping[str, Any], exchange: Exchange) -> AsyncGenerator[bytes, None]:
        """Send `body` with the dialect's fields, the user's, and the key that keeps forks on one replica."""
        dialect = exchange.dialect
        context = exchange.context
        # The dialect switches off what this request does not set.
        own = body.keys() & _SET_BY_RULES
        fixed = {name: value for name, value in dialect.body.items() if name not in own}
        extra = merged(fixed, context.prompt.extra_body)
        _refuse_overlap(body, extra)
        self.endpoint.address.secrets.add_body(extra)
        keyed = {dialect.cache_key_field: context.cache_key} if dialect.cache_key_field else {}
        headers = dict(self.stream_headers)
        if dialect.cache_key_header:
            headers[dialect.cache_key_header] = context.cache_key
        whole = merged({**keyed, **dialect.neutral_body, **_penalty_window(exchange), **extra}, body)
        return self.endpoint.events(url, whole, headers, exchange)


def template_fields(prompt: Prompt) -> dict[str, Any]:
    """What a server's chat template takes besides the messages."""
    fields = {"tools": prompt.shown_tools, "chat_template_kwargs": prompt.chat_template_kwargs}
    return {name: value for name, value in fields.items() if value}


def refuse_token_ids(prompt: Prompt) -> None:
    if prompt.token_ids is not None:
        raise CapabilityError(
            "This endpoint takes no token ids. Send text, or use a local model, llama.cpp, vLLM or SGLang."
        )


def _penalty_window(exchange: Exchange) -> dict[str, int]:
    """The field that makes a penalty look at the whole context. Without a penalty it is left out."""
    field = exchange.dialect.penalty_window_field
    extra_body = exchange.context.prompt.extra_body
    has_own_penalty = extra_body.get("presence_penalty") or extra_body.get("frequency_penalty")
    if field is None or not (has_own_penalty or exchange.sampling.repetition_penalty != 1):
        return {}
    return {field: exchange.whole_context}


def _refuse_overlap(ours: Mapping[str, Any], extra: Mapping[str, Any]) -> None:
    for name, value in extra.items():
        if isinstance(value, Mapping) and isinstance(ours.get(name), Mapping):
            _refuse_overlap(ours[name], value)
        elif name in ours or name in ("n", "stop", "tools"):
            raise ConfigError(f"extra_body cannot set {name!r}, which Forkpoint manages. Use its own option.")
