"""Faster matrix products on the CPU, where this build of torch has them.

A decoding step is bound by reading the weights, so both layers here store them in a better form.
Neither changes the arithmetic, which stays in the model's dtype.
"""

from typing import Any

import torch
from torch import Tensor, nn

_HALF_ROUNDING = 2.0**-25  # of a float16 next to zero, and less than a float32's own rounding at 0.5


class PackedLinear(nn.Module):
    """The weight is laid out once for oneDNN, instead of at every product."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(weight, 16), bias

    def forward(self, hidden: Tensor) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(hidden, self.packed, self.bias, "none", [], "")
        return result


class NarrowLinear(nn.Module):
    """A float32 weight that came from a 16-bit checkpoint, held in 16 bits and widened as it is read."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)

    def forward(self, hidden: Tensor) -> Tensor:
        result: Tensor = torch.ops.quantized.linear_dynamic_fp16(hidden, self.packed)
        return result


def speed_up(network: Any) -> None:
    parameter = next(network.parameters())
    if parameter.device.type != "cpu":
        return
    narrow, packed = (_works(layer, parameter.dtype) for layer in (NarrowLinear, PackedLinear))
    for parent in [module for module in network.modules() if type(module) is not nn.Linear]:
        for name, child in parent.named_children():
            if type(child) is not nn.Linear:
                continue
            weight, bias = (
                child.weight.detach().contiguous(),
                None if child.bias is None else child.bias.detach(),
            )
            if narrow and (weight.half().float() - weight).abs_().max() <= _HALF_ROUNDING:
                setattr(parent, name, NarrowLinear(weight, bias))
            elif packed:
                setattr(parent, name, PackedLinear(weight, bias))


def _works(layer: type[NarrowLinear | PackedLinear], dtype: torch.dtype) -> bool:
    """The operators are private to torch, and absent from some builds, so try them first."""
    weight = torch.arange(12.0, dtype=dtype).view(3, 4)
    hidden = torch.full((1, 2, 4), 1 + 2.0**-14, dtype=dtype)  # which 16-bit arithmetic would round to 1
    try:
        return torch.equal(layer(weight, None)(hidden), hidden @ weight.T)
    except (AttributeError, RuntimeError, TypeError):
        return False
