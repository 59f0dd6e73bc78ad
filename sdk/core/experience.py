"""Samples as training records, after Trinity-RFT's `Experience`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from forkpoint.core.errors import CapabilityError
from forkpoint.core.ledger import FinishReason
from forkpoint.core.result import Result, Sample


@dataclass(frozen=True, slots=True, eq=False)
class Experience:
    """Every array but `tokens` covers the response only.

    A logprob that is not known is stored as 0 with its mask false, since a NaN would survive
    multiplication by a mask.
    """

    tokens: NDArray[np.int32]
    """The prompt with its prefill, then the response as it was sampled, end-of-text included."""
    prompt_length: int
    logprobs: NDArray[np.float32]
    """The model's raw values."""
    logprob_mask: NDArray[np.bool_]
    behavior_logprobs: NDArray[np.float32]
    """Under the distribution that the strategy really drew from."""
    behavior_mask: NDArray[np.bool_]
    action_mask: NDArray[np.bool_]
    """What to train on: false for inserted text, and where the server withheld the logprob."""
    chosen_mask: NDArray[np.bool_]
    """Tokens that a search or a rule picked. A group that has any is not on-policy."""
    factorizes: bool
    """Whether the behaviour logprobs sum to the sequence's: all are known, and nothing was rewound."""
    prompt_text: str | None
    response_text: str
    finish_reason: FinishReason
    truncate_status: Literal["response_truncated"] | None
    parent: int | None
    fork_position: int


def to_experiences(result: Result) -> list[Experience]:
    records = [_record(result, sample) for sample in result.samples]
    drawn = [token for sample in result.samples for token in sample.tokens if token.origin == "sampled"]
    if drawn and all(token.logprob is None for token in drawn):
        raise CapabilityError(
            "The server gave none of the model's own logprobs, so there is nothing to train on. If it "
            "reports them after temperature, sample at temperature 1 without a repetition penalty."
        )
    return records


def _record(result: Result, sample: Sample) -> Experience:
    prompt_ids, response_ids = sampled_ids(result, sample)
    logprobs, logprob_mask = _masked([token.logprob for token in sample.tokens])
    behavior_logprobs, behavior_mask = _masked([token.behavior_logprob for token in sample.tokens])
    origins = np.array([token.origin for token in sample.tokens], dtype=str)
    return Experience(
        tokens=np.array(prompt_ids + response_ids, dtype=np.int32),
        prompt_length=len(prompt_ids),
        logprobs=logprobs,
        logprob_mask=logprob_mask,
        behavior_logprobs=behavior_logprobs,
        behavior_mask=behavior_mask,
        action_mask=(origins != "inserted") & logprob_mask,
        chosen_mask=origins == "chosen",
        factorizes=bool(behavior_mask.all()) and not sample.rewinds,
        prompt_text=result.prompt_text,
        response_text=b"".join(token.bytes for token in sample.tokens).decode(errors="ignore"),
        finish_reason=sample.finish_reason,
        truncate_status=None if sample.finish_reason in ("stop", "tool_calls") else "response_truncated",
        parent=sample.parent,
        fork_position=sample.fork_position,
    )


def sampled_ids(result: Result, sample: Sample) -> tuple[list[int], list[int]]:
    """The ids of the prompt and of the response."""
    response = [token.id for token in sample.tokens if token.id is not None]
    if result.prompt_ids is None or len(response) < len(sample.tokens):
        raise CapabilityError(
            "This backend gives no token ids, and tokenizing the text again would not give the ones "
            "that were sampled. Use a local model, llama.cpp, vLLM or SGLang."
        )
    return list(result.prompt_ids), response


def _masked(values: Sequence[float | None]) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    known = np.array([value is not None for value in values], dtype=np.bool_)
    return np.array([value or 0.0 for value in values], dtype=np.float32), known
