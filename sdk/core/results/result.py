"""What a call returns."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from forkpoint.core.contracts.backend import ALL
from forkpoint.core.contracts.ledger import FinishReason, Usage
from forkpoint.core.request.tools import ToolCall
from forkpoint.core.results.fidelity import Fidelity
from forkpoint.core.results.trace import Trace
from forkpoint.core.sampling.tokens import Channel, Origin, Token

if TYPE_CHECKING:
    from openai.types.chat import ChatCompletion

    from forkpoint.core.results.experience import Experience


@dataclass(frozen=True, slots=True)
class Chunk:
    """Final text of sample `index`. Reasoning and tool calls come in chunks of their own, without text."""

    index: int
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tokens: tuple[SampleToken, ...] = ()
    """Those that `text` completes, if the call asked for `top_logprobs`."""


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
    answer: str | None = None
    """What it voted for, under a search that votes."""
    score: float | None = None
    """What a search ranked or weighed it by."""
    selected: bool = False
    """Whether a search picked it, or its start, by looking at what had been written."""
    tool_calls: tuple[ToolCall, ...] = ()

    def to_message(self) -> dict[str, Any]:
        """The assistant message, to send back in the next turn."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message.update(content=self.text or None, tool_calls=[it.to_openai() for it in self.tool_calls])
        return message


@dataclass(frozen=True, slots=True)
class Result:
    samples: tuple[Sample, ...]
    usage: Usage
    fidelity: Fidelity
    model: str
    prompt_text: str | None = field(default=None, repr=False)
    """With the chat template and the prefill, where the backend knows it."""
    prompt_ids: tuple[int, ...] | None = field(default=None, repr=False)
    prompt_length: int = field(default=0, repr=False)
    weights: str | None = None
    """Their name, where a backend's weights can change."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """What the search found on the way, such as the count of a vote."""
    trace: Trace | None = field(default=None, repr=False, compare=False)
    has_logprobs: bool = field(default=True, repr=False)
    """False if the call switched them off."""

    @property
    def text(self) -> str:
        """Of the first sample, which is the best where a search ranks them."""
        return self.samples[0].text

    def to_chat_completion(self, *, token_ids: bool = False) -> ChatCompletion:
        """One choice per sample. `token_ids` adds `prompt_token_ids` and each choice's `token_ids`."""
        from openai.types.chat import ChatCompletion

        from forkpoint.core.results.completion import completion

        return ChatCompletion.model_validate(completion(self, ALL, token_ids))

    def to_experiences(self) -> list[Experience]:
        """One training record per sample. Raises `CapabilityError` without token ids or logprobs."""
        from forkpoint.core.results.experience import to_experiences

        return to_experiences(self)


def spelling(tokens: Iterable[SampleToken]) -> list[SampleToken]:
    """The tokens that spell the answer: no reasoning, calls, stop text or end-of-text."""
    shown = [token for token in tokens if token.channel == "answer"]
    while shown and not shown[-1].text:
        shown.pop()
    return shown
