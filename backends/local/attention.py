"""Attention over the cache, as a function that transformers' models call in place of their own.

A pass packs the new tokens of every sequence into one row. The model's other layers treat tokens
one by one and never notice; this function sorts them back into their arenas.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from forkpoint.backends.local.cache import Arena

NAME = "forkpoint"


class Span(NamedTuple):
    """The end of a path, from position `start` on, whose tokens go through the model."""

    slots: Sequence[int]
    start: int


class Group:
    """The tokens of one pass that share an arena. They lie side by side in the packed row."""

    def __init__(self, arena: Arena, spans: Sequence[Span], offset: int) -> None:
        self.arena = arena
        written = np.array([slot for slots, start in spans for slot in slots[start:]])
        self.rows = slice(offset, offset + len(written))
        self.write = torch.from_numpy(written).to(arena.block.device)
        self.planes = arena.block[:, :, :, : arena.used].unbind()
        self.watched: list[int] = []
        """Rows within the group whose attention statistics are wanted."""

        on_path = np.zeros((len(spans), arena.used), dtype=np.bool_)
        for row, span in zip(on_path, spans, strict=True):
            row[span.slots] = True
        self._on_path = on_path.repeat([len(slots) - start for slots, start in spans], axis=0)
        self._distance = arena.positions[written, None] - arena.positions[: arena.used]
        self._masks: dict[int | None, Tensor | None] = {}

    def visible(self, window: int | None) -> Tensor:
        """[token, slot]: on the token's path, not after it, and within a sliding window."""
        visible = self._on_path & (self._distance >= 0)
        return torch.from_numpy(visible & (self._distance < window) if window else visible)

    def mask(self, window: int | None, repeats: int) -> Tensor | None:
        """`visible` as an additive mask, once for each query head that shares a key head."""
        if window not in self._masks:
            visible, block = self.visible(window), self.arena.block
            mask = None
            if not visible.all():
                hidden = ~visible.to(block.device)
                mask = block.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf).repeat(repeats, 1)
            self._masks[window] = mask
        return self._masks[window]


@dataclass(slots=True)
class Packing:
    groups: list[Group]
    last_layer: int
    statistics: list[Tensor] = field(default_factory=list)
    """[watched row, 4] for each group that has such rows."""


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packing: Packing,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer, (_batch, heads, _tokens, size) = module.layer_idx, query.shape
    key_heads, scale = key.shape[1], scaling or size**-0.5
    outputs = []
    for group in packing.groups:
        keys, values = group.planes[2 * layer : 2 * layer + 2]
        alone = len(packing.groups) == 1
        q, k, v = (query, key, value) if alone else (it[:, :, group.rows] for it in (query, key, value))
        keys.index_copy_(2, group.write, k)
        values.index_copy_(2, group.write, v)

        # Heads that share a key head become extra rows, so its keys are read once and never repeated.
        stacked = q.reshape(1, key_heads, -1, size)
        mask = group.mask(sliding_window, heads // key_heads)
        if softcap is None:
            output = scaled_dot_product_attention(stacked, keys, values, mask, scale=scale)
        else:  # no fused kernel in torch caps scores
            scores = _scores(stacked, keys, scale, softcap)
            output = (scores if mask is None else scores + mask).softmax(-1).to(values.dtype) @ values
        outputs.append(output.reshape(1, heads, -1, size))

        if group.watched and layer == packing.last_layer:
            watched = q[:, :, group.watched].reshape(1, key_heads, -1, size)
            scores = _scores(watched, keys, scale, softcap).view(heads, len(group.watched), -1)
            visible = group.visible(sliding_window)[group.watched].to(scores.device)
            packing.statistics.append(_statistics(scores, visible))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)).transpose(1, 2), None


def _scores(query: Tensor, keys: Tensor, scale: float, softcap: float | None) -> Tensor:
    scores = (query @ keys.transpose(-1, -2)).float() * scale
    return scores if softcap is None else torch.tanh(scores / softcap) * softcap


def _statistics(scores: Tensor, visible: Tensor) -> Tensor:
    """The fields of `Attention` for each row, from scores [head, row, slot], over visible slots only."""
    weights = scores.masked_fill(~visible, -math.inf).softmax(-1)
    logs = weights.clamp_min(1e-10).log() * visible
    entropies = -(weights * logs).sum(-1) / math.log(2)
    cells = visible.sum(-1) * len(scores)
    agreement = (weights - weights.mean(0)).abs().sum((0, 2)) / cells
    return torch.stack(
        [entropies.mean(0), entropies.var(0, correction=0), agreement, -logs.sum((0, 2)) / cells], 1
    )


AttentionInterface.register(NAME, attend)
