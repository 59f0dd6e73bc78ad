"""From a group of records to what a training step takes."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forkpoint.core.errors import ConfigError
from forkpoint.core.results.experience import PER_TOKEN, Experience, as_tensors
from forkpoint.core.results.sampling_masks import SamplingMasks


def collate(
    records: Sequence[Experience], *, pad_id: int = 0, tensors: bool = False, **extra: Sequence[Any]
) -> dict[str, Any]:
    """Arrays of [record, position], padded on the right. Index t of each is about `tokens[:, t]`.

    Each `extra` has, for each record, a number or a value for each response token.

    Example:
        >>> import forkpoint as fp
        >>> from forkpoint.testing import ToyBackend, ToyModel
        >>> with fp.connect_blocking(ToyBackend(ToyModel.script("Hi", "!"))) as llm:
        ...     records = llm.generate("Greet me", n=2).to_experiences()
        >>> batch = fp.collate(records, reward=[1.0, 0.0])
        >>> batch["tokens"].shape, batch["reward"].shape
        ((2, 5), (2, 5))
    """
    for name, values in extra.items():
        if len(values) != len(records):
            raise ConfigError(f"{name} has {len(values)} values for {len(records)} records. Give one each.")
    shape = len(records), max((len(record.tokens) for record in records), default=0)
    columns = {name: [getattr(record, name) for record in records] for name in PER_TOKEN} | dict(extra)
    batch: dict[str, Any] = {
        "tokens": np.full(shape, pad_id, dtype=np.int64),
        "attention_mask": np.zeros(shape, dtype=np.bool_),
        **{name: np.zeros(shape, dtype=PER_TOKEN.get(name, np.float32)) for name in columns},
    }
    for row, record in enumerate(records):
        end = len(record.tokens)
        batch["tokens"][row, :end] = record.tokens
        batch["attention_mask"][row, :end] = True
        for name, values in columns.items():
            batch[name][row, record.prompt_length : end] = values[row]
    batch["factorizes"] = np.array([record.factorizes for record in records], dtype=np.bool_)
    if any(record.sampling_mask is not None for record in records):
        batch |= _padded_masks(records, shape)
    return as_tensors(batch) if tensors else batch


def _padded_masks(records: Sequence[Experience], shape: tuple[int, int]) -> dict[str, NDArray[Any]]:
    """Pad the sampling masks. An unknown mask is the whole vocabulary, so that no logprob becomes NaN."""
    masks = [record.sampling_mask or SamplingMasks.of([]) for record in records]
    widest = max(int(np.diff(each.offsets).max(initial=1)) for each in masks)
    ids = np.full((*shape, widest), -1, dtype=np.int32)
    known = np.zeros(shape, dtype=np.bool_)
    excludes = np.ones(shape, dtype=np.bool_)
    for row, (record, each) in enumerate(zip(records, masks, strict=True)):
        response = slice(record.prompt_length, record.prompt_length + len(each))
        known[row, response] = each.known
        excludes[row, response] = each.excludes | ~each.known
        ids[row, response][np.arange(widest) < np.diff(each.offsets)[:, None]] = each.ids
    return {"sampling_mask": ids, "sampling_mask_excludes": excludes, "sampling_mask_known": known}


def tree_advantages(records: Sequence[Experience], rewards: Sequence[float]) -> list[NDArray[np.float32]]:
    """An advantage for each response token of one result's records, as in TreeRL (Hou et al. 2025).

    A segment's value R is the mean reward of the leaves under it. Its tokens get
    ((R − R_root) + (R − R_parent)) / √leaves, since a shared segment recurs in each of its leaves.
    """
    if len(rewards) != len(records) or not all(map(math.isfinite, rewards)):
        raise ConfigError(f"tree_advantages needs a finite reward for each of the {len(records)} records.")
    paths = [_path(records, index) for index in range(len(records))]
    under: dict[tuple[int, int], list[float]] = defaultdict(list)
    for path, reward in zip(paths, rewards, strict=True):
        for node in enumerate(path):
            under[node].append(reward)

    root = sum(rewards) / max(len(rewards), 1)
    advantages = []
    for path in paths:
        value = root
        parent = root
        leaves = 0
        row = []
        for node in enumerate(path):
            if len(under[node]) != leaves:  # a new segment
                parent = value
                value = statistics.fmean(under[node])
                leaves = len(under[node])
            row.append((2 * value - root - parent) / math.sqrt(leaves))
        advantages.append(np.array(row, dtype=np.float32))
    return advantages


def _path(records: Sequence[Experience], index: int) -> list[int]:
    """For each response token, the index of the record that first wrote it."""
    record = records[index]
    if record.parent is None:
        return [index] * len(record.action_mask)
    end = record.prompt_length + record.fork_position
    if record.parent >= len(records) or not np.array_equal(
        records[record.parent].tokens[:end], record.tokens[:end]
    ):
        raise ConfigError("A record's parent is missing. Pass all the records of one result, in their order.")
    shared = _path(records, record.parent)[: record.fork_position]
    return shared + [index] * (len(record.action_mask) - len(shared))
