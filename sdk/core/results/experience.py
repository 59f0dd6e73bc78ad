"""Samples as training records, after Trinity-RFT's `Experience`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from forkpoint.core.errors import CapabilityError, missing_extra
from forkpoint.core.fidelity import Fidelity, Note
from forkpoint.core.results.sample import Sample, SampleToken
from forkpoint.core.results.sampling_masks import SamplingMasks
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.distribution import Sampling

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
    """The logprobs under the distribution that the strategy really drew from."""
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
    """The name of the weights that wrote it. Any versions that the server gave follow an @."""
    weight_versions: tuple[str, ...] = ()
    sampling: Sampling | None = None
    """The temperature, cuts and penalties. None if rules reshaped in other ways, or the turns differ."""
    fidelity: Fidelity | None = None
    """The result's, with a note on whatever this record lacks. A record of an earlier release has none."""
    sampling_mask: SamplingMasks | None = None
    """The ids that each token could have been drawn from, if the call asked for them."""

    @property
    def temperature(self) -> float | None:
        return self.sampling.temperature if self.sampling else None

    def to_tensors(self) -> dict[str, Any]:
        """Every field, with torch tensors for the arrays."""
        masks = self.sampling_mask and as_tensors(self.sampling_mask.arrays())
        return as_tensors(self._fields()) | {"sampling_mask": masks}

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
        masks = None if self.sampling_mask is None else self.sampling_mask.arrays()
        data: dict[str, Any] = msgspec.to_builtins(
            self._fields() | {"sampling_mask": masks}, enc_hook=np.ndarray.tolist
        )
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Experience:
        """The fields that an earlier release did not write may be missing or null."""
        read: dict[str, Any] = {name: np.array(data[name], dtype=dtype) for name, dtype in _ARRAYS.items()}
        read["weight_versions"] = tuple(data.get("weight_versions") or ())
        read["sampling"] = msgspec.convert(data.get("sampling"), Sampling | None)
        read["fidelity"] = msgspec.convert(data.get("fidelity"), Fidelity | None)
        if data.get("sampling_mask"):
            read["sampling_mask"] = SamplingMasks.from_json(data["sampling_mask"])
        return cls(**{**data, **read})

    def _as_behavior(self) -> Experience:
        trainable = self.action_mask & self.behavior_mask
        if self.action_mask.any() and not trainable.any():
            raise CapabilityError(
                "No token of this record has a behaviour logprob, and its fidelity says why. Sample with a "
                "top_k, or leave behavior_logprobs off to train as if on-policy."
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
    weight_versions: tuple[str, ...]
    has_logprobs: bool
    has_sampling_masks: bool
    sampling: Sampling | None
    fidelity: Fidelity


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
        factorizes=bool(behavior_mask.all())
        and not (sample.rewinds or sample.could_rewind or sample.selected),
        prompt_text=source.prompt_text,
        response_text=b"".join(token.bytes for token in sample.tokens).decode(errors="ignore"),
        finish_reason=sample.finish_reason,
        truncate_status=_truncate_status(sample.finish_reason),
        parent=sample.parent,
        fork_position=sample.fork_position,
        weights=source.weights + version_suffix(source.weight_versions),
        weight_versions=source.weight_versions,
        sampling=source.sampling,
        fidelity=source.fidelity.with_notes(_gaps(tokens, source)),
        sampling_mask=SamplingMasks.of([it.sampling_mask for it in tokens])
        if source.has_sampling_masks
        else None,
    )


def version_suffix(versions: Sequence[str]) -> str:
    """Weights that have never been replaced keep the model's name alone."""
    return "" if tuple(versions) in ((), ("default",)) else "@" + "+".join(versions)


def _gaps(tokens: Sequence[SampleToken], source: Source) -> Iterator[Note]:
    """Say what the sampled tokens lack, and why."""
    sampled = [token for token in tokens if token.origin == "sampled" and source.has_logprobs]
    if any(token.logprob is None for token in sampled):
        yield Note(
            "incomplete_record",
            "Some sampled tokens have no logprob, and are not in action_mask. A server withholds those "
            "inside a character or under a grammar, and an episode or `batch --experiences` fetches them. "
            "A token after a reminder has none.",
        )
    unknown = [token for token in sampled if token.behavior_logprob is None]
    if any(token.sampling and token.logprob is not None for token in unknown):
        yield Note(
            "incomplete_record",
            "Some tokens have no behaviour logprob, because the sampler reads tokens that the server does "
            "not list. Sample with a top_k that it can list, and without a penalty.",
        )
    if any(token.sampling is None for token in unknown):
        yield Note(
            "incomplete_record",
            "Some tokens have no behaviour logprob, because a grammar, a retry, a rule's own random draw or "
            "the server's defaults shaped them.",
        )
    if source.has_sampling_masks and any(token.sampling_mask is None for token in sampled):
        yield Note("incomplete_record", "Some sampling masks are not known. They are false in `known`.")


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
