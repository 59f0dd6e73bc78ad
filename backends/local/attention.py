"""Attention over the cache, as a function that transformers' models call in place of their own.

A pass packs the new tokens of every sequence into one row. The model's other layers treat tokens
one by one and never notice; this function sorts them back into their arenas.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from forkpoint.backends.local.cache import Arena, Layout

NAME = "forkpoint"
_OBSERVER = "forkpoint_layout"


class Span(NamedTuple):
    """The end of a path, from position `start` on, whose tokens go through the model."""

    slots: Sequence[int]
    start: int


class Layer(NamedTuple):
    plane: int
    """The index of its keys among an arena's planes. Its values come next."""
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None
    """For each head, a score that takes its share of the attention and stands for no token."""

    @property
    def can_fuse(self) -> bool:
        """Whether torch's fused attention can run this layer. No fused kernel caps scores or has sinks."""
        return self.softcap is None and self.sinks is None


class Rows(ABC):
    """Tokens of one pass that share an arena, and one call of attention. They lie side by side."""

    def __init__(self, arena: Arena, write: Tensor, offset: int) -> None:
        self.arena = arena
        self.write = write
        """The slot of each."""
        self.rows = slice(offset, offset + len(write))
        self.watched: list[int] = []
        """The rows whose attention statistics are wanted."""

    def watch(self, rows: list[int]) -> None:
        self.watched = rows

    @abstractmethod
    def attend(self, query: Tensor, layer: Layer) -> Tensor:
        """Attend with queries of the shape [1, head, token, size], and return the same shape."""

    @abstractmethod
    def statistics(self, query: Tensor, layer: Layer) -> Tensor:
        """[watched token, 4]"""


class Group(Rows):
    """Reads the whole of a small arena in place, with a mask for each path."""

    def __init__(self, arena: Arena, spans: Sequence[Span], offset: int) -> None:
        written = np.array([slot for slots, start in spans for slot in slots[start:]])
        super().__init__(arena, torch.from_numpy(written).to(arena.device), offset)
        self._planes = [plane.narrow(2, 0, arena.used) for plane in arena.planes]
        on_path = np.zeros((len(spans), arena.used), dtype=np.bool_)
        for row, span in zip(on_path, spans, strict=True):
            row[span.slots] = True
        self._on_path = on_path.repeat([len(slots) - start for slots, start in spans], axis=0)
        self._distance = arena.positions[written, None] - arena.positions[: arena.used]
        self._masks: dict[tuple[int | None, int], Tensor | None] = {}

    def attend(self, query: Tensor, layer: Layer) -> Tensor:
        keys, values = self._planes[layer.plane : layer.plane + 2]
        _, heads, _, size = query.shape
        key_heads = keys.shape[1]
        # Heads that share a key head become extra rows, so its keys are read once and never repeated.
        stacked = query.reshape(1, key_heads, -1, size)
        mask = self._mask(layer.window, heads // key_heads)
        return masked_attention(stacked, keys, values, mask, layer).reshape(1, heads, -1, size)

    def statistics(self, query: Tensor, layer: Layer) -> Tensor:
        keys = self._planes[layer.plane]
        _, heads, _, size = query.shape
        watched = query[:, :, self.watched].reshape(1, keys.shape[1], -1, size)
        scores = scores_of(watched, keys, layer).view(heads, len(self.watched), -1)
        return statistics_of(scores, self.visible(layer.window)[self.watched].to(scores.device), layer)

    def visible(self, window: int | None) -> Tensor:
        """[token, slot]: on the token's path, not after it, and within a sliding window."""
        visible = self._on_path & (self._distance >= 0)
        return torch.from_numpy(visible & (self._distance < window) if window else visible)

    def _mask(self, window: int | None, repeats: int) -> Tensor | None:
        """`visible` as an additive mask, once for each query head that shares a key head."""
        if (window, repeats) not in self._masks:
            visible = self.visible(window)
            like = self._planes[0]
            mask = None if visible.all() else additive(visible.to(like.device), like).repeat(repeats, 1)
            self._masks[window, repeats] = mask
        return self._masks[window, repeats]


@dataclass(slots=True)
class Packing:
    groups: Sequence[Rows]
    layout: Layout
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
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    owners = packing.layout.owners
    owner = owners[module.layer_idx]
    layer = Layer(2 * owner, scaling or query.shape[-1] ** -0.5, sliding_window, softcap, sinks=s_aux)
    is_alone = len(packing.groups) == 1

    def own(packed: Tensor, group: Rows) -> Tensor:
        return packed if is_alone else packed[:, :, group.rows]

    if owners.index(owner) == module.layer_idx:
        for group in packing.groups:  # all of them first, since one path may hang from another's new tokens
            keys, values = group.arena.planes[layer.plane : layer.plane + 2]
            keys.index_copy_(2, group.write, own(key, group))
            values.index_copy_(2, group.write, own(value, group))
    outputs = [group.attend(own(query, group), layer) for group in packing.groups]
    if module.layer_idx == len(owners) - 1:
        watching = [group for group in packing.groups if group.watched]
        packing.statistics += [group.statistics(own(query, group), layer) for group in watching]
    return (outputs[0] if is_alone else torch.cat(outputs, dim=2)).transpose(1, 2), None


def masked_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, layer: Layer
) -> Tensor:
    """The query is [path, key head, row, size], with the heads that share a key head as extra rows."""
    if layer.can_fuse:
        return scaled_dot_product_attention(query, keys, values, mask, scale=layer.scale)
    scores = scores_of(query, keys, layer)
    if mask is not None:
        scores += mask
    paths, _, _, key_count = scores.shape
    by_head = scores if layer.sinks is None else scores.view(paths, len(layer.sinks), -1, key_count)
    return _weights_of(by_head, layer).view(scores.shape).to(values.dtype) @ values


def _weights_of(scores: Tensor, layer: Layer) -> Tensor:
    """The attention weights for scores of the shape [..., head, row, key]."""
    if layer.sinks is None:
        return scores.softmax(-1)
    return (scores - scores.logsumexp(-1, keepdim=True).logaddexp(layer.sinks[:, None, None].float())).exp_()


def additive(visible: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(visible.shape).masked_fill_(~visible, -math.inf)


def scores_of(query: Tensor, keys: Tensor, layer: Layer) -> Tensor:
    scores = (query @ keys.transpose(-1, -2)).float() * layer.scale
    return scores if layer.softcap is None else torch.tanh(scores / layer.softcap) * layer.softcap


def statistics_of(scores: Tensor, visible: Tensor, layer: Layer) -> Tensor:
    """The fields of `Attention` for each row, from scores [head, row, slot], over visible slots only."""
    return statistics_of_weights(_weights_of(scores.masked_fill(~visible, -math.inf), layer), visible)


def statistics_of_weights(weights: Tensor, visible: Tensor) -> Tensor:
    logs = weights.clamp_min(1e-10).log() * visible
    entropies = -(weights * logs).sum(-1) / math.log(2)
    cells = visible.sum(-1) * len(weights)
    agreement = (weights - weights.mean(0)).abs().sum((0, 2)) / cells
    return torch.stack(
        [entropies.mean(0), entropies.var(0, correction=0), agreement, -logs.sum((0, 2)) / cells], 1
    )


@contextmanager
def without_cudnn() -> Iterator[None]:
    """cuDNN's attention builds a plan for each new shape, and a growing sequence keeps bringing those."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@torch.no_grad()
def find_layout(network: Any) -> Layout:
    """Switch the network to `attend`, and see in a pass of one token what keys each layer brings."""
    keys: list[Tensor] = []
    device = next(network.parameters()).device
    network.set_attn_implementation(_OBSERVER)
    network(input_ids=torch.zeros((1, 1), dtype=torch.long, device=device), use_cache=False, seen_keys=keys)
    network.set_attn_implementation(NAME)

    distinct = {id(key): key for key in keys}
    shapes = tuple((key.shape[1], key.shape[3]) for key in distinct.values())
    return Layout(shapes, tuple(list(distinct).index(id(key)) for key in keys), keys[0].dtype, device)


def _observe(
    module: Any, query: Tensor, key: Tensor, *_: Any, seen_keys: list[Tensor], **__: Any
) -> tuple[Tensor, None]:
    seen_keys.append(key)
    return query.transpose(1, 2), None


AttentionInterface.register(NAME, attend)
AttentionInterface.register(_OBSERVER, _observe)
