"""Samples as training records, after Trinity-RFT's `Experience`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from forkpoint.core.errors import CapabilityError, missing_extra
from forkpoint.core.results.sample import Sample, SampleToken
from forkpoint.core.results.usage import FinishReason

PER_TOKEN: Mapping[str, type[np.generic]] = {
    "logprobs": np.float32,
    "logprob_mask": np.bool_,
    "behavior_logprobs": np.float32,
    "behavior_mask": np.bool_,
    "action_mask": np.bool_,
    "chosen_mask": np.bool_,
}
"""The arrays that cover the response."""

_ARRAYS: Mapping[str, type[np.generic]] = {"tokens": np.int32, **PER_TOKEN}
_PLACEHOLDER = SampleToken(
    text="",
    bytes=b"",
    id=None,
    logprob=None,
    behavior_logprob=None,
    origin="inserted",
    channel="answer",
    labels={},
    top_logprobs=(),
)

TruncateStatus = Literal["prompt_truncated", "response_truncated"]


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
    """What to train on: false for inserted or forced text, and where the server withheld the logprob."""
    chosen_mask: NDArray[np.bool_]
    """Tokens that a search or a rule picked. A group that has any is not on-policy."""
    factorizes: bool
    """Whether the behaviour logprobs sum to the sequence's: all known, none rewound or selected."""
    prompt_text: str | None
    response_text: str
    finish_reason: FinishReason
    truncate_status: TruncateStatus | None
    parent: int | None
    fork_position: int
    weights: str
    """The name of the weights that wrote it."""

    def to_tensors(self) -> dict[str, Any]:
        """Every field, with torch tensors for the arrays."""
        return as_tensors(self._fields())

    def to_trinity(self, *, behavior_logprobs: bool = False) -> dict[str, Any]:
        """The keyword arguments of Trinity-RFT's `Experience`. What it has no field for goes in `info`.

        Trinity-RFT divides by `logprobs` in its PPO ratio. With `behavior_logprobs` they are those that the
        tokens were drawn with, and a token whose own is not known is left out of `action_mask`.

        Raises:
            CapabilityError: If behaviour logprobs are asked for, and no trainable token has one.
        """
        if behavior_logprobs:
            return self._as_behavior().to_trinity()
        info = self.to_json()
        names = ("tokens", "logprobs", "prompt_length", "prompt_text", "response_text", "truncate_status")
        keywords = {name: info.pop(name) for name in names}
        mask = info.pop("action_mask")
        if self.truncate_status == "prompt_truncated":
            keywords["reward"] = 0.0
        elif not (mask and all(mask)):  # given a mask, it takes the record for a multi-turn one
            keywords["action_mask"] = mask
        if mask and self.action_mask.any() and not self.logprob_mask.any():
            keywords["logprobs"] = []  # they were switched off, and zeros would pass for certainty
        return {**keywords, "info": info}

    def to_json(self) -> dict[str, Any]:
        return {name: value.tolist() if name in _ARRAYS else value for name, value in self._fields().items()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Experience:
        arrays = {name: np.array(data[name], dtype=dtype) for name, dtype in _ARRAYS.items()}
        return cls(**{**data, **arrays})

    def _as_behavior(self) -> Experience:
        trainable = self.action_mask & self.behavior_mask
        if self.action_mask.any() and not trainable.any():
            raise CapabilityError(
                "No token of this record has a behaviour logprob. A backend gives none with logprobs off, "
                "and "
                "an endpoint none under top_p, min_p or a temperature without top_k. Sample without "
                "those, or "
                "leave behavior_logprobs off, to train as if on-policy."
            )
        return replace(
            self, logprobs=self.behavior_logprobs, logprob_mask=self.behavior_mask, action_mask=trainable
        )

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def as_tensors(values: Mapping[str, Any]) -> dict[str, Any]:
    try:
        import torch
    except ImportError as error:
        raise missing_extra("local", "Converting to tensors", error) from None
    return {
        name: torch.tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in values.items()
    }


@dataclass(frozen=True, slots=True)
class Source:
    """What the records of one call share."""

    prompt_ids: Sequence[int] | None
    prompt_text: str | None
    weights: str
    has_logprobs: bool


def to_experiences(samples: Sequence[Sample], source: Source) -> list[Experience]:
    records = [_record(sample, source) for sample in samples]
    drawn = [token for sample in samples for token in sample.tokens if token.origin == "sampled"]
    if source.has_logprobs and drawn and all(token.logprob is None for token in drawn):
        raise CapabilityError(
            "The server gave none of the model's own logprobs, so there is nothing to train on. If it "
            "reports them after temperature, sample at temperature 1 without a repetition penalty. For a "
            "call or typed output on vLLM or SGLang, use llm.episode, which scores them."
        )
    return records


def join_turns(turns: Sequence[Experience]) -> list[Experience]:
    """One record for each run of turns in which every prompt goes on from all the ids before it."""
    joined = list(turns[:1])
    for turn in turns[1:]:
        if _goes_on(joined[-1], turn):
            joined[-1] = _joined(joined[-1], turn)
        else:
            joined.append(turn)
    return joined


def _goes_on(earlier: Experience, turn: Experience) -> bool:
    if (
        "prompt_truncated" in (earlier.truncate_status, turn.truncate_status)
        or earlier.weights != turn.weights
    ):
        return False
    return np.array_equal(turn.tokens[: turn.prompt_length][: len(earlier.tokens)], earlier.tokens)


def _joined(earlier: Experience, turn: Experience) -> Experience:
    """What lies between the two responses is false in every mask."""
    between = turn.prompt_length - len(earlier.tokens)
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(earlier, name), np.zeros(between, dtype), getattr(turn, name)])
        for name, dtype in PER_TOKEN.items()
    }
    text_before = earlier.response_text
    if earlier.prompt_text and turn.prompt_text and turn.prompt_text.startswith(earlier.prompt_text):
        text_before = turn.prompt_text.removeprefix(earlier.prompt_text)
    return replace(
        earlier,
        tokens=turn.tokens,
        factorizes=earlier.factorizes and turn.factorizes,
        response_text=text_before + turn.response_text,
        finish_reason=turn.finish_reason,
        truncate_status=earlier.truncate_status or turn.truncate_status,
        **arrays,
    )


def _record(sample: Sample, source: Source) -> Experience:
    prompt_ids, response_ids = sampled_ids(source.prompt_ids, sample)
    # A placeholder's response is the prompt's next token, as a trainer cannot take an empty one.
    is_placeholder = sample.finish_reason == "prompt_truncated"
    tokens = [_PLACEHOLDER] if is_placeholder else sample.tokens
    logprobs, logprob_mask = _masked([token.logprob for token in tokens])
    behavior_logprobs, behavior_mask = _masked([token.behavior_logprob for token in tokens])
    origins = np.array([token.origin for token in tokens], dtype=str)
    return Experience(
        tokens=np.array(prompt_ids + response_ids, dtype=np.int32),
        prompt_length=len(prompt_ids) - 1 if is_placeholder else len(prompt_ids),
        logprobs=logprobs,
        logprob_mask=logprob_mask,
        behavior_logprobs=behavior_logprobs,
        behavior_mask=behavior_mask,
        action_mask=np.isin(origins, ("sampled", "chosen")) & (logprob_mask | (not source.has_logprobs)),
        chosen_mask=origins == "chosen",
        factorizes=bool(behavior_mask.all()) and not sample.rewinds and not sample.selected,
        prompt_text=source.prompt_text,
        response_text=b"".join(token.bytes for token in sample.tokens).decode(errors="ignore"),
        finish_reason=sample.finish_reason,
        truncate_status=_truncate_status(sample.finish_reason),
        parent=sample.parent,
        fork_position=sample.fork_position,
        weights=source.weights,
    )


def _truncate_status(reason: FinishReason) -> TruncateStatus | None:
    if reason in ("stop", "tool_calls"):
        return None
    return "prompt_truncated" if reason == "prompt_truncated" else "response_truncated"


def sampled_ids(prompt_ids: Sequence[int] | None, sample: Sample) -> tuple[list[int], list[int]]:
    """The ids of the prompt and of the response."""
    response = [token.id for token in sample.tokens if token.id is not None]
    if prompt_ids is None or len(response) < len(sample.tokens):
        raise without_ids()
    return list(prompt_ids), response


def without_ids() -> CapabilityError:
    return CapabilityError(
        "This backend gave no token ids, and tokenizing the text again would not give the ones "
        "that were sampled. Use a local model, Tinker, llama.cpp, vLLM or SGLang."
    )


def _masked(values: Sequence[float | None]) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    known = np.array([value is not None for value in values], dtype=np.bool_)
    return np.array([value or 0.0 for value in values], dtype=np.float32), known
