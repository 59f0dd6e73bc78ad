"""Two ways to run a model that someone else owns, without its training mode."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


def twin_of(network: Any) -> Any:
    """New modules over the same weights and hooks, in eval mode, with their own configs and no wrappers."""
    twins = {id(module): object.__new__(type(module)) for module in network.modules()}
    configs: dict[int, Any] = {}
    for module in network.modules():
        state = nn.Module.__getstate__(module)  # which leaves out the wrapper of torch.compile
        state.pop("forward", None)  # a trainer's wrapper would go on to call the owner's module
        state["training"] = False
        for name, value in state.items():
            if isinstance(value, PreTrainedConfig):
                state[name] = copy.deepcopy(value, configs)
            elif isinstance(value, dict):  # a table of weights, buffers, hooks or children
                state[name] = copy.copy(value)
                state[name].update(
                    {key: twins[id(child)] for key, child in value.items() if id(child) in twins}
                )
        vars(twins[id(module)]).update(state)
    return twins[id(network)]


class OwnForward:
    """Calls the owner's very modules, with every wrapper. For that moment they are in eval mode."""

    def __init__(self, network: Any, keeps_autocast: bool) -> None:
        self._network = network
        self._keeps_autocast = keeps_autocast
        self._modules = list(network.modules())
        inner = next((module for module in self._modules if isinstance(module, PreTrainedModel)), network)
        self.forward = type(inner).forward
        """The model's own `forward`, kept only for its signature, which a wrapper would hide."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def __call__(self, **inputs: Any) -> Any:
        training = [module for module in self._modules if module.training]
        for module in training:
            module.training = False
        try:
            if self._keeps_autocast:
                return self._network(**inputs)
            with _without_autocast(self._network.get_input_embeddings(), inputs["input_ids"].device):
                return self._network(**inputs)
        finally:
            for module in training:
                module.training = True


@contextmanager
def _without_autocast(first_layer: nn.Module, device: torch.device) -> Iterator[None]:
    """A wrapper turns autocast on inside the call, so it is turned off further inside, for this thread."""
    thread = threading.get_ident()

    def switch_off(*_: object) -> None:
        if threading.get_ident() == thread:
            torch.set_autocast_enabled(device.type, False)

    with first_layer.register_forward_pre_hook(switch_off):
        yield
