"""Joining the records of an episode's turns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from forkpoint.core.results.experience import PER_TOKEN, Experience, version_suffix
from forkpoint.core.results.sampling_masks import SamplingMasks


def join_turns(turns: Iterable[Experience]) -> list[Experience]:
    """Join turns into records. A turn joins the one before if its prompt continues all the earlier ids."""
    joined: list[Experience] = []
    for turn in turns:
        if joined and _goes_on(joined[-1], turn):
            joined[-1] = _joined(joined[-1], turn)
        else:
            joined.append(turn)
    return joined


def _goes_on(earlier: Experience, turn: Experience) -> bool:
    if "prompt_truncated" in (earlier.truncate_status, turn.truncate_status) or not _same_weights(
        earlier, turn
    ):
        return False
    return np.array_equal(turn.tokens[: turn.prompt_length][: len(earlier.tokens)], earlier.tokens)


def _same_weights(first: Experience, second: Experience) -> bool:
    """vLLM names its version only at the end of a reply, which a stop string may keep it from."""
    if first.weight_versions and second.weight_versions:
        return first.weights == second.weights
    names = {each.weights.removesuffix(version_suffix(each.weight_versions)) for each in (first, second)}
    return len(names) == 1


def _joined(earlier: Experience, turn: Experience) -> Experience:
    """What lies between the two responses is false in every mask."""
    between = turn.prompt_length - len(earlier.tokens)
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(earlier, name), np.zeros(between, dtype), getattr(turn, name)])
        for name, dtype in PER_TOKEN.items()
    }
    if earlier.sampling_mask is not None or turn.sampling_mask is not None:
        arrays["sampling_mask"] = _masks(earlier) + SamplingMasks.of([None] * between) + _masks(turn)
    text_before = earlier.response_text
    if earlier.prompt_text and turn.prompt_text and turn.prompt_text.startswith(earlier.prompt_text):
        text_before = turn.prompt_text.removeprefix(earlier.prompt_text)
    versioned = earlier if earlier.weight_versions else turn
    return replace(
        earlier,
        tokens=turn.tokens,
        factorizes=earlier.factorizes and turn.factorizes,
        response_text=text_before + turn.response_text,
        finish_reason=turn.finish_reason,
        truncate_status=earlier.truncate_status or turn.truncate_status,
        weights=versioned.weights,
        weight_versions=versioned.weight_versions,
        sampling=earlier.sampling if earlier.sampling == turn.sampling else None,
        fidelity=earlier.fidelity and turn.fidelity and earlier.fidelity.with_notes(turn.fidelity.notes),
        **arrays,
    )


def _masks(record: Experience) -> SamplingMasks:
    return record.sampling_mask or SamplingMasks.of([None] * len(record.action_mask))
