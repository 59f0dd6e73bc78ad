"""What a call returns."""

from __future__ import annotations

import builtins
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from forkpoint.core.fidelity import Fidelity
from forkpoint.core.ledger import FinishReason, Usage
from forkpoint.core.tokens import Channel, Origin, Token

if TYPE_CHECKING:
    from openai.types.chat import ChatCompletion

    from forkpoint.core.experience import Experience


@dataclass(frozen=True, slots=True)
class Chunk:
    """Final text of sample `index`. Reasoning comes in chunks of its own, whose `text` is empty."""

    index: int
    text: str = ""
    reasoning: str = ""


@dataclass(frozen=True, slots=True)
class SampleToken:
    text: str
    """Its share of the sample's text: empty for end-of-text, stop text and a character's first part."""
    bytes: builtins.bytes
    id: int | None
    logprob: float | None
    """The model's raw value, or None if the backend did not give it."""
    behavior_logprob: float | None
    """Under the distribution it was really drawn from, or None if that is not known exactly."""
    origin: Origin
    channel: Channel
    labels: Mapping[str, str]
    top_logprobs: tuple[tuple[Token, float], ...]


@dataclass(frozen=True, slots=True)
class Sample:
    text: str
    """Without the prefill, the reasoning or a stop string."""
    finish_reason: FinishReason
    tokens: tuple[SampleToken, ...] = field(repr=False)
    reasoning: str = ""
    rewinds: int = 0
    parent: int | None = None
    """The index of the sample that this one branched from, if that is in the result."""
    fork_position: int = 0
    """How many tokens it had when it branched off."""


@dataclass(frozen=True, slots=True)
class Result:
    samples: tuple[Sample, ...]
    usage: Usage
    fidelity: Fidelity
    model: str
    prompt_text: str | None = field(default=None, repr=False)
    """With the chat template and the prefill, where the backend knows it."""
    prompt_ids: tuple[int, ...] | None = field(default=None, repr=False)

    @property
    def text(self) -> str:
        """Of the first sample, which is the best where a search ranks them."""
        return self.samples[0].text

    def to_chat_completion(self, *, token_ids: bool = False) -> ChatCompletion:
        """One choice per sample. `token_ids` adds `prompt_token_ids` and each choice's `token_ids`."""
        from forkpoint.core.completion import to_chat_completion

        return to_chat_completion(self, token_ids)

    def to_experiences(self) -> list[Experience]:
        """One training record per sample. Raises `CapabilityError` without token ids or logprobs."""
        from forkpoint.core.experience import to_experiences

        return to_experiences(self)
