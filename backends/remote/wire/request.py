"""What to draft. A route turns these frozen values into the request that its server takes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from forkpoint.backends.remote.dialects import Dialect
from forkpoint.core.formats.model_format import ModelFormat
from forkpoint.core.request.prompt import Message, Prompt
from forkpoint.core.request.tools import Json
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling
from forkpoint.core.sampling.samplers import Sampler
from forkpoint.core.sampling.tokens import Channel, Token, ids_of


@dataclass(frozen=True, slots=True)
class RenderedPrompt:
    """A prompt as the server will see it."""

    prompt: Prompt
    text: str | None = None
    ids: tuple[int, ...] | None = None
    format: ModelFormat = field(default_factory=ModelFormat)
    is_raw: bool = False
    """Whether calls and typed output come from the raw route too, and not from the server's chat route."""
    cache_key: str = ""


@dataclass(frozen=True, slots=True)
class ChatTurn:
    """A turn of tool calls or typed output, for the server's chat route to write and parse by itself."""

    messages: Sequence[Message]
    fields: Mapping[str, Any]
    """The rest of the request, in OpenAI's terms."""
    schema: Json | None = None
    """The schema in `fields`, if there is one."""


@dataclass(frozen=True)
class DraftRequest:
    dialect: Dialect
    rendered: RenderedPrompt
    length: int
    sampling: Sampling = NEUTRAL
    ranks: int = 0
    seed: int = 0
    is_seeded: bool = False
    """Whether the call has a seed. If not, `seed` is random, and a route may leave it out."""
    prompt_tokens: int = 0
    """The length of the prompt without the output. It may be an estimate."""
    output: Sequence[Token] = ()
    channels: Sequence[Channel] = ()
    window_only: bool = False
    """Whether only the first window is wanted. The drafted token is then thrown away."""
    defers_windows: bool = False
    grammar: str | None = None
    """A grammar in GBNF, which a raw route holds the draft to."""
    schema: Json | None = None
    """A JSON schema, for a raw route to hold the draft to."""
    chat_turn: ChatTurn | None = None
    slot: int | None = None
    barred_ids: tuple[int, ...] = ()
    """Tokens to keep out of the draft by a logit bias."""
    samplers: Sequence[Sampler] = ()
    """A chain of the server's own samplers, to draft under in place of `sampling`."""
    n: int = 1

    @property
    def prompt(self) -> Prompt:
        return self.rendered.prompt

    @property
    def is_constrained(self) -> bool:
        return self.grammar is not None or self.schema is not None

    @functools.cached_property
    def known_sampling(self) -> Sampling | None:
        """The settings, if nothing else can have shaped the draft."""
        is_shaped = self.prompt.extra_body or self.barred_ids or self.samplers
        if is_shaped or not self.dialect.known_sampler or self.dialect.may_reorder(self.sampling):
            return None
        return self.sampling

    @property
    def whole_context(self) -> int:
        """A length for a penalty to look back over, so that it sees every token."""
        # Current llama.cpp refuses -1 for "all", and every build allocates as many entries as are asked for.
        sequence_length = self.prompt_tokens + len(self.output) + self.length
        return self.dialect.context or 2 * sequence_length  # the prompt's length may be a guess

    def ids(self) -> list[int]:
        """The ids of the prompt and the output."""
        return [*(self.rendered.ids or ()), *ids_of(self.output)]

    def text(self) -> str:
        """The prompt and the output, for a raw route that goes on from text."""
        return f"{self.rendered.text}{self.output_text()}"

    def output_text(self, channel: Channel | None = None) -> str:
        """The output on one channel, or all of it."""
        pairs = zip(self.output, self.channels, strict=True)
        return b"".join(token.bytes for token, on in pairs if channel in (on, None)).decode(errors="ignore")
