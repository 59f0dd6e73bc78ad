"""One reply: as it streams, and when it is done."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.calls import ToolCall
from forkpoint.core.sampling.distribution import Sampling
from forkpoint.core.sampling.kept import Origin, SamplingMask
from forkpoint.core.sampling.tokens import Channel, Token


@dataclass(frozen=True, slots=True)
class Chunk:
    """Final text of sample `index`. Reasoning and tool calls come in chunks of their own, without text."""

    index: int
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tokens: tuple[SampleToken, ...] = ()
    """The tokens that `text` completes, if the call asked for `top_logprobs`."""
    token_ids: tuple[int, ...] = field(default=(), repr=False, compare=False)
    """The ids that have become final since the previous chunk. A reply's last ids may come in no chunk."""
    prompt_ids: Sequence[int] | None = field(default=None, repr=False, compare=False)
    """The prompt's ids. They come on a sample's first chunk, if the backend has ids."""


@dataclass(frozen=True, slots=True)
class SampleToken:
    text: str
    """The token's share of the sample's text. End-of-text, stop text and part of a character have none."""
    bytes: builtins.bytes
    id: int | None
    logprob: float | None
    """The model's raw value, or None if the backend did not give it."""
    behavior_logprob: float | None
    """The logprob under the distribution that the token was really drawn from. None if it is not known."""
    origin: Origin
    channel: Channel
    labels: Mapping[str, str]
    top_logprobs: tuple[tuple[Token, float], ...]
    is_end: bool = False
    """Whether this is the model's end-of-text token. Other special tokens have no bytes either."""
    sampling: Sampling | None = field(default=None, repr=False, compare=False)
    """The plain settings under which the backend drew the token, if nothing else had a say in the draw."""
    sampling_mask: SamplingMask | None = field(default=None, repr=False)
    """The ids that it could have been drawn from, if the call asked for them and they are known."""


@dataclass(frozen=True, slots=True)
class Pair:
    """A rejected text and the text that took its place, from the point at which they begin."""

    offset: int
    """The offset of that point, in characters of the sample's `sampled_text`."""
    chosen: str
    rejected: str
    before_token: str
    """The start of `rejected`, up to the token that was at fault."""
    rejected_token: str
    chosen_tokens: tuple[str, ...]
    """The tokens that may stand in place of that one, if any are known."""


@dataclass(frozen=True, slots=True)
class Rejection:
    """Text that a rule took back."""

    rule: str
    reason: str
    position: int
    """How many tokens were kept before the text."""
    text: str
    pair: Pair | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Sample:
    text: str
    """The answer, without the prefill, the reasoning or a stop string."""
    finish_reason: FinishReason
    tokens: tuple[SampleToken, ...] = field(repr=False)
    reasoning: str = ""
    rewinds: int = 0
    parent: int | None = None
    """The index of the sample that this one branched from, if that is in the result."""
    fork_position: int = 0
    """How many tokens it had when it branched off."""
    answer: str | None = None
    """The answer that the sample voted for, under a search that votes."""
    score: float | None = None
    """What a search ranked or weighed it by."""
    selected: bool = False
    """Whether a search picked it, or its start, by looking at what had been written."""
    tool_calls: tuple[ToolCall, ...] = ()
    attachments: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)
    """Fields that the provider put on the turn and wants back, such as signed `reasoning_details`."""
    rejections: tuple[Rejection, ...] = field(default=(), repr=False)
    """What the rules took back on the way, in order."""
    stop_string: str | None = field(default=None, repr=False)
    """The stop string that ended the sample, if one did."""
    sampled_text: str = field(default="", repr=False)
    """The whole sampled text, with thinking and markup. It is kept only for the pairs of `rejections`."""
    could_rewind: bool = field(default=False, repr=False, compare=False)
    """Whether a rule could have taken text back. If so, the text is likelier than its tokens' odds say."""

    def to_message(self) -> dict[str, Any]:
        """The assistant message, to send back in the next turn."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text, **self.attachments}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message.update(
                content=self.text or None, tool_calls=[call.to_openai() for call in self.tool_calls]
            )
        return message


def answer_tokens(tokens: Iterable[SampleToken]) -> list[SampleToken]:
    """The tokens that spell the answer: no reasoning, calls, stop text or end-of-text."""
    shown = [token for token in tokens if token.channel == "answer"]
    while shown and not shown[-1].text:
        shown.pop()
    return shown
