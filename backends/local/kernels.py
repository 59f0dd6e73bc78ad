"""Faster stand-ins for a model's layers, where this build of torch has them."""

from typing import Any

import torch
from torch import Tensor, nn


class PackedLinear(nn.Module):
    """A linear layer whose weight is laid out once for oneDNN, instead of at every product."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 16)
        self.bias = None if bias is None else bias.detach()

    def forward(self, hidden: Tensor) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(hidden, self.packed, self.bias, "none", [], "")
        return result


def speed_up(network: Any) -> None:
    parameter = next(network.parameters())
    if parameter.device.type != "cpu" or not _packing_works(parameter.dtype):
        return
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, PackedLinear(child.weight, child.bias))


def _packing_works(dtype: torch.dtype) -> bool:
    """The operators are private to torch, and absent from some builds, so try them first."""
    weight, hidden = torch.arange(12.0, dtype=dtype).view(3, 4), torch.ones(1, 2, 4, dtype=dtype)
    try:
        return torch.equal(PackedLinear(weight, None)(hidden), hidden @ weight.T)
    except (AttributeError, RuntimeError, TypeError):
        return False
