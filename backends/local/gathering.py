"""Attention for a GPU: each sequence gathers its own keys out of a large arena, in a few fixed shapes.

Sequences that decode share a call, padded to a bucket, so that a CUDA graph can be used again. A chunk of
a prompt has a call to itself, on a causal kernel. The host sends only each path's slots.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from forkpoint.backends.local.attention import (
    Layer,
    Rows,
    Span,
    additive,
    masked_attention,
    scores_of,
    statistics_of,
)
from forkpoint.backends.local.cache import Arena

_FEWEST_KEYS = 64
_ALIGNMENT = 16  # the memory-efficient kernel copies a mask whose rows are not aligned
# Both count sequences times keys.
_FREE_PADDING = 1 << 14  # up to here a second call would cost more than the padding
_LARGEST_CALL = 1 << 18  # bounds the gathered copy


def bucket(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    step = 1 << max(0, (size - 1).bit_length() - 2)
    return -(-size // step) * step


def is_decoding(span: Span) -> bool:
    return span.start == len(span.slots) - 1


def calls_for(spans: Sequence[Span]) -> list[list[int]]:
    """The indices of the spans that share each call. Padding at most doubles the work of a large one."""
    prompts = [[index] for index, span in enumerate(spans) if not is_decoding(span)]
    decoding = [index for index, span in enumerate(spans) if is_decoding(span)]
    decoding.sort(key=lambda index: -spans[index].start)
    calls = []
    while decoding:
        keys = _key_count(spans[decoding[0]])
        needed = np.cumsum([len(spans[index].slots) for index in decoding]).tolist()
        fitting = [
            count
            for count, work in enumerate(needed, 1)
            if bucket(count) * keys <= min(max(2 * work, _FREE_PADDING), _LARGEST_CALL)
        ]
        count = max(fitting, default=1)
        calls.append(decoding[:count])
        del decoding[:count]
    return prompts + calls


def path_table(spans: Sequence[Span], rows: int) -> NDArray[np.int64]:
    """[row, 1 + key]: the position of a span's first token, and then the slots of its path.

    Padding repeats a path's first slot, and the first row, so that all that is read has been written.
    """
    table = np.empty((rows, 1 + max(map(_key_count, spans))), dtype=np.int64)
    for row, (slots, start) in zip(table, spans, strict=False):
        row[0] = start
        row[1 : 1 + len(slots)] = slots
        row[1 + len(slots) :] = slots[0]
    table[len(spans) :] = table[0]
    return table


def _key_count(span: Span) -> int:
    length = len(span.slots)
    return bucket(max(length, _FEWEST_KEYS)) if is_decoding(span) else -(-length // _ALIGNMENT) * _ALIGNMENT


class Gathered(Rows):
    """Rows of one token from each of several paths, or of several from one. Nothing waits for the device."""

    def __init__(self, arena: Arena, table: Tensor, offset: int, chunk: Span | None = None) -> None:
        self._chunk = chunk
        self._tokens = len(chunk.slots) - chunk.start if chunk else 1
        self._slots = table[:, 1:]
        self.positions = table[:, :1] + torch.arange(self._tokens, device=table.device)
        """[path, token]"""
        super().__init__(arena, self._slots.gather(1, self.positions).flatten(), offset)
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    @classmethod
    def of(cls, arena: Arena, spans: Sequence[Span], offset: int) -> Gathered:
        table = torch.from_numpy(path_table(spans, len(spans))).to(arena.device, non_blocking=True)
        return cls(arena, table, offset, None if is_decoding(spans[0]) else spans[0])

    def watch(self, rows: list[int]) -> None:
        """Paths that decode are watched all or none, which keeps the shapes fixed."""
        self.watched = rows if self._chunk or not rows else list(range(len(self._slots)))

    def attend(self, query: Tensor, layer: Layer) -> Tensor:
        keys = self._gather(layer.plane)
        values = self._gather(layer.plane + 1)
        paths, key_heads, _, size = keys.shape
        heads = query.shape[1]
        if self._chunk and layer.can_fuse:
            length = len(self._chunk.slots)
            if length <= (layer.window or length):
                return _causal_attention(query, keys[:, :, :length], values[:, :, :length], layer)

        if (layer.window, key_heads) not in self._masks:
            mask = additive(self._visible(self.positions, layer.window), keys)
            self._masks[layer.window, key_heads] = mask.repeat(1, heads // key_heads, 1)[:, None]
        # As in `Group`, heads that share a key head become extra rows.
        stacked = query.reshape(heads, paths, -1, size).transpose(0, 1).reshape(paths, key_heads, -1, size)
        output = masked_attention(stacked, keys, values, self._masks[layer.window, key_heads], layer)
        return output.reshape(paths, heads, -1, size).transpose(0, 1).reshape(1, heads, -1, size)

    def statistics(self, query: Tensor, layer: Layer) -> Tensor:
        keys = self._gather(layer.plane)
        paths, key_heads, key_count, size = keys.shape
        heads = query.shape[1]
        positions = self.positions
        if self._chunk:
            query = query[:, :, self.watched]
            positions = positions[:, self.watched]
        stacked = query.reshape(heads, paths, -1, size).transpose(0, 1).reshape(paths, key_heads, -1, size)
        scores = scores_of(stacked, keys, layer).reshape(paths, heads, -1, key_count).transpose(0, 1)
        visible = self._visible(positions, layer.window).flatten(0, 1)
        return statistics_of(scores.flatten(1, 2), visible, layer)

    def _gather(self, plane: int) -> Tensor:
        """[path, key head, key, size]"""
        return self.arena.planes[plane][0][:, self._slots].transpose(0, 1)

    def _visible(self, positions: Tensor, window: int | None) -> Tensor:
        """[path, token, key]"""
        distance = positions[:, :, None].int() - torch.arange(
            self._slots.shape[1], dtype=torch.int32, device=positions.device
        )
        return (distance >= 0) & (distance < window) if window else distance >= 0


def _causal_attention(query: Tensor, keys: Tensor, values: Tensor, layer: Layer) -> Tensor:
    """Attend for the last tokens of one path. Key heads are repeated, as most causal kernels need that."""
    repeats = query.shape[1] // keys.shape[1]
    keys = keys.repeat_interleave(repeats, 1)
    values = values.repeat_interleave(repeats, 1)
    causal = causal_lower_right(query.shape[2], keys.shape[2])
    return scaled_dot_product_attention(query, keys, values, causal, scale=layer.scale)
