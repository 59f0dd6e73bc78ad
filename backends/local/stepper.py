"""Calling a model with its own transformers cache, for one sequence or for several at once.

Several sequences share a cache as they do in `generate`: each has a row, and shorter ones are padded on
the left. What a model supports is found by trial, against a pass without any cache.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from forkpoint.backends.local.attention import statistics_of_weights
from forkpoint.backends.local.samplers import sent

_KEYWORDS = ("cache", "past_key_values", "cache_params")  # under which models take a cache and return it
_TRIAL_LENGTH = 12


class Output(NamedTuple):
    logits: Tensor
    """[row, vocabulary], after each row's last token."""
    attention: Tensor | None
    """[row, 4], if it was asked for."""
    past: Any


@dataclass(frozen=True, slots=True)
class Stepper:
    network: Any
    keyword: str
    accepted: frozenset[str]
    """The keywords of the network's `forward`."""
    takes_chunks: bool = True
    """Whether a cache can take several tokens at once. Some recurrent layers would then start afresh."""
    takes_batches: bool = False
    shows_attention: bool = False

    def forward(
        self, ids: Sequence[Sequence[int]], past: Any, lengths: Sequence[int], is_watched: bool = False
    ) -> Output:
        """Add a row of `ids` to each row of `past`, which is changed, and is None at the start.

        `lengths` are those of the rows so far. Attention can be watched only for one token a row.
        """
        device = next(self.network.parameters()).device
        inputs = {"input_ids": sent(ids, device), "use_cache": True, self.keyword: past}
        if "logits_to_keep" in self.accepted:
            inputs["logits_to_keep"] = 1
        starts = np.array(lengths)[:, None]
        is_real = sent(np.arange(max(lengths) + 1) >= max(lengths) - starts, device)
        if min(lengths) < max(lengths):
            if any(has_positions for _, has_positions in _tensors(past)):
                inputs["attention_mask"] = is_real.long()
            if "position_ids" in self.accepted:
                inputs["position_ids"] = sent(starts, device)

        with _eager_attention(self.network) if is_watched else nullcontext():
            output = self.network(**inputs, **({"output_attentions": True} if is_watched else {}))
        attention = None
        if is_watched:
            weights = [layer for layer in output.attentions if layer is not None][-1][:, :, -1].float()
            visible = is_real[:, -weights.shape[-1] :]  # a sliding layer has only the latest keys
            attention = statistics_of_weights(weights.transpose(0, 1), visible)
        caches = (getattr(output, keyword, None) for keyword in _KEYWORDS)
        return Output(output.logits[:, -1].clone(), attention, next(it for it in caches if it is not None))


def joined(pasts: Sequence[Any], lengths: Sequence[int]) -> Any:
    """Join several caches into one, with a row for each."""
    longest = max(lengths)

    def padded(tensor: Tensor, has_positions: bool) -> Tensor:
        return pad(tensor, (0, 0, longest - tensor.shape[2], 0)) if has_positions else tensor

    rows = [[padded(*entry) for entry in _tensors(past)] for past in pasts]
    return _with_tensors(pasts[0], [torch.cat(column) for column in zip(*rows, strict=True)], longest)


def row_of(past: Any, row: int, length: int) -> Any:
    """A copy of one row of a joined cache, without its padding."""
    tensors = [
        (tensor[row : row + 1, :, -length:] if has_positions else tensor[row : row + 1]).clone()
        for tensor, has_positions in _tensors(past)
    ]
    return _with_tensors(past, tensors, length)


def _tensors(past: Any) -> Iterator[tuple[Tensor, bool]]:
    """Yield each tensor that has rows, and whether its third dimension runs over the positions."""
    for layer in past.layers:
        if type(layer) is DynamicLayer:
            yield from ((tensor, True) for tensor in (layer.keys, layer.values) if tensor is not None)
        elif type(layer) is LinearAttentionLayer:
            states = [*layer.conv_states.values(), *layer.recurrent_states.values()]
            yield from ((tensor, False) for tensor in states if tensor is not None)
        else:
            raise TypeError(f"The rows of a {type(layer).__name__} cannot be joined.")


def _with_tensors(past: Any, tensors: Sequence[Tensor], length: int) -> Any:
    """A copy of the cache that has these tensors in place of its own."""
    replacements = {id(old): new for (old, _), new in zip(_tensors(past), tensors, strict=True)}
    past = copy.deepcopy(past, replacements)
    for layer in past.layers:
        if isinstance(layer, LinearAttentionLayer):
            layer.cumulative_length_linear.fill_(length)
    return past


@contextmanager
def _eager_attention(network: Any) -> Iterator[None]:
    """A fused kernel does not show its weights. For one token a row, the plain one costs little more."""
    config = network.config.get_text_config()
    own = config._attn_implementation
    config._attn_implementation = "eager"
    try:
        yield
    finally:
        config._attn_implementation = own


@torch.no_grad()
def find_stepper(network: Any, vocabulary: int) -> Stepper | None:
    """The way to use the model's cache that gives the logits of an uncached pass, if any does."""
    trial = _Trial(network, vocabulary)
    accepted = frozenset(inspect.signature(network.forward).parameters)
    for keyword in sorted(_KEYWORDS, key=lambda keyword: keyword not in accepted):
        stepper = Stepper(network, keyword, accepted)
        one_by_one = trial.error(trial.in_chunks, stepper, 1)
        if one_by_one <= trial.tolerance:
            # In 16 bits the tolerance is wide, so the rest is held to the rounding that was just seen.
            rounding = max(3 * one_by_one, trial.tolerance / 50, 1e-5)
            return replace(
                stepper,
                takes_chunks=trial.error(trial.in_chunks, stepper, 4) <= rounding,
                takes_batches=trial.error(trial.in_batch, stepper) <= rounding,
                shows_attention=trial.error(trial.watched, stepper) <= trial.tolerance,
            )
    return None


class _Trial:
    """Several ways to reach the logits after the same tokens."""

    def __init__(self, network: Any, vocabulary: int) -> None:
        ids = torch.randint(vocabulary, (1, _TRIAL_LENGTH), generator=torch.Generator().manual_seed(0))
        parameter = next(network.parameters())
        self._ids: list[int] = ids[0].tolist()
        self._expected = network(input_ids=ids.to(parameter.device), use_cache=False).logits[0, -1]
        spread = float(self._expected.float().std())
        self.tolerance = spread * (1e-3 if parameter.dtype == torch.float32 else 0.25)

    def error(self, way: Callable[..., Output], *arguments: Any) -> float:
        try:
            return float((way(*arguments).logits[0] - self._expected).abs().max())
        except Exception:  # a model refuses what it does not know with any error it likes
            return torch.inf

    def in_chunks(self, stepper: Stepper, size: int) -> Output:
        output = stepper.forward([self._ids[:4]], None, [0])
        for start in range(4, len(self._ids), size):
            output = stepper.forward([self._ids[start : start + size]], copy.deepcopy(output.past), [start])
        return output

    def in_batch(self, stepper: Stepper) -> Output:
        """The last token but one goes through beside a longer sequence, and the last one alone again."""
        *start, shared, last = self._ids
        sequences = [3 * start[::-1], start]
        lengths = [len(ids) for ids in sequences]
        past = joined([stepper.forward([ids], None, [0]).past for ids in sequences], lengths)
        together = stepper.forward([[last], [shared]], past, lengths)
        alone = stepper.forward([[shared]], stepper.forward([start], None, [0]).past, [len(start)])
        output = stepper.forward([[last]], row_of(together.past, 1, len(start) + 1), [len(start) + 1])
        # A fault in the shared step might leave no trace in the cache, so its own error is added in.
        return output._replace(logits=output.logits + (together.logits[1] - alone.logits[0]))

    def watched(self, stepper: Stepper) -> Output:
        *start, last = self._ids
        return stepper.forward([[last]], stepper.forward([start], None, [0]).past, [len(start)], True)
