"""Decoding with CUDA graphs, since a small model's step is mostly the launching of short kernels.

A graph is recorded for each arena and bucket when it is first needed, and checked against the eager pass
before it is used. If one cannot be recorded or gives other logits, decoding is eager from then on.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forkpoint.backends.local.attention import Packing, Span
from forkpoint.backends.local.cache import Arena
from forkpoint.backends.local.gathering import Gathered, bucket, path_table
from forkpoint.backends.local.model import Model

Outputs = tuple[Tensor, Tensor]
"""The logits and the attention statistics of each row."""

_MOST_GRAPHS = 48
_TOLERANCE = 0.02  # of the largest value; the kernels are the same, so only bfloat16's rounding may differ


class CudaGraph:
    """Replays the kernels that `run` launched, on whatever its input tensors now hold."""

    def __init__(self, run: Callable[[], Outputs], device: torch.device, sibling: CudaGraph | None) -> None:
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            # Libraries set themselves up on a stream's first use, which cannot be recorded.
            self._stream: torch.cuda.Stream = sibling._stream if sibling else torch.cuda.Stream()
            self._stream.wait_stream(torch.cuda.current_stream())
            # The outer context puts the current stream back even if the recording fails.
            with torch.cuda.stream(self._stream):
                run()
                pool = sibling._graph.pool() if sibling else None  # graphs never run at once
                with torch.cuda.graph(self._graph, pool, self._stream, capture_error_mode="thread_local"):
                    self._outputs = run()
            torch.cuda.current_stream().wait_stream(self._stream)

    def __call__(self) -> Outputs:
        self._graph.replay()
        return self._outputs


class _Shape(NamedTuple):
    arena: Arena
    size: tuple[int, ...]
    is_watched: bool


class _Recording(NamedTuple):
    inputs: Tensor
    replay: CudaGraph


class Graphs:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._recordings: dict[_Shape, _Recording] = {}
        """The one that was used last comes last."""
        self.is_on = True
        # A recording that fails can leave CUDA's generator unusable, so known failures are not tried.
        config = model.network.config.get_text_config()
        rope = str(getattr(config, "rope_parameters", None))
        if getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None):
            self._turn_off("a mixture of experts picks its kernels on the host.")
        elif "dynamic" in rope or "longrope" in rope:
            self._turn_off("this model's rotary embedding reads positions on the host.")

    def decode(self, arena: Arena, spans: Sequence[Span], ids: list[int], is_watched: bool) -> Outputs | None:
        """Decode a token for each span, or return None to run eagerly. The next call reuses the outputs."""
        if not self.is_on:
            return None
        rows = bucket(len(spans))
        padded_ids = ids + ids[:1] * (rows - len(ids))
        inputs = torch.from_numpy(np.column_stack((padded_ids, path_table(spans, rows))))
        shape = _Shape(arena, tuple(inputs.shape), is_watched)
        recording = self._recordings.pop(shape, None) or self._try_to_record(shape, inputs)
        if recording is None:
            return None
        self._recordings[shape] = recording
        recording.inputs.copy_(inputs, non_blocking=True)
        logits, statistics = recording.replay()
        return logits[: len(spans)], statistics[: len(spans)]

    def _try_to_record(self, shape: _Shape, inputs: Tensor) -> _Recording | None:
        alive = [(shape, kept) for shape, kept in self._recordings.items() if shape.arena.capacity]
        self._recordings = dict(alive[-_MOST_GRAPHS:])
        try:
            return self._record(shape, inputs)
        except torch.OutOfMemoryError:
            self._recordings.clear()
            raise  # the engine makes room, and the step comes again
        except RuntimeError as error:
            self._turn_off(str(error).partition("\n")[0])
            return None

    def _turn_off(self, cause: str) -> None:
        logging.getLogger("forkpoint").warning("CUDA graphs are off, so decoding is slower: %s", cause)
        self.is_on = False
        self._recordings.clear()

    def _record(self, shape: _Shape, inputs: Tensor) -> _Recording:
        """Record a CUDA graph. It runs on other tokens, which exposes a graph that ignores its inputs.

        Whatever that writes to the cache, the real pass writes over.
        """
        device = self._model.device
        fixed = inputs.to(device, copy=True)
        fixed[:, 0] = fixed[:, 0] == 0
        sibling = next((recording.replay for recording in self._recordings.values()), None)
        replay = CudaGraph(lambda: self._forward(shape, fixed), device, sibling)
        fixed.copy_(inputs)
        replayed = [output.clone() for output in replay()]
        for found, expected in zip(replayed, self._forward(shape, fixed), strict=True):
            if not (found - expected).abs().max() <= _TOLERANCE * expected.abs().max():
                raise RuntimeError("a graph gave other values than the eager pass.")
        return _Recording(fixed, replay)

    def _forward(self, shape: _Shape, inputs: Tensor) -> Outputs:
        assert self._model.layout is not None
        group = Gathered(shape.arena, inputs[:, 1:], offset=0)
        group.watch([0] if shape.is_watched else [])
        packing = Packing([group], self._model.layout)
        logits = self._model.network(
            input_ids=inputs[None, :, 0].contiguous(),
            position_ids=group.positions.view(1, -1),
            use_cache=False,
            packing=packing,
        ).logits[0]
        return logits, packing.statistics[0] if shape.is_watched else logits.new_zeros(len(logits), 4).float()
