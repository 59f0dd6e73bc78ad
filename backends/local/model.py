"""Loading a model, and fitting it to the engine."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from forkpoint.backends.codec import AsyncTokenizer
from forkpoint.backends.formats.derive import FormatChoice
from forkpoint.backends.local import attention
from forkpoint.backends.local.cache import Layout
from forkpoint.backends.local.kernels import speed_up
from forkpoint.backends.local.settings import LocalSettings
from forkpoint.backends.local.stepper import Stepper, find_stepper
from forkpoint.backends.templates import cannot_load, load_tokenizer
from forkpoint.core.errors import ConfigError

PACKABLE = frozenset(
    {
        "gemma",
        "gemma2",
        "gemma3_text",
        "gemma4",
        "gemma4_text",
        "gpt2",
        "gpt_neox",
        "gpt_oss",
        "granite",
        "llama",
        "mistral",
        "mixtral",
        "olmo2",
        "phi",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "smollm3",
    }
)
"""Architectures in which tokens meet only in the attention function. The tests check each one."""

_RECURRENT = frozenset({"lfm2", "qwen3_5_text"})
"""Others that are known to use their linear layers only by calling them, so that those can be replaced."""


@dataclass(frozen=True, slots=True)
class Model:
    network: Any
    codec: AsyncTokenizer
    context: int
    device: torch.device
    layout: Layout | None
    """The layout of the packed cache. None if the architecture cannot use that cache."""
    stepper: Stepper | None
    """Runs a model on its own cache if it cannot use the packed one. None if that does not work either."""

    @property
    def has_attention(self) -> bool:
        """Whether its steps can have attention signals."""
        return self.layout is not None or (self.stepper is not None and self.stepper.shows_attention)


def load(name: str, tokenizer: Any, settings: LocalSettings, format: FormatChoice) -> Model:
    """`name` is a hub name or a folder."""
    if tokenizer is None or isinstance(tokenizer, str):
        tokenizer = load_tokenizer(tokenizer or name, settings.trust_remote_code)
    network = _from_pretrained(name, settings).eval()
    codec = AsyncTokenizer(tokenizer, network, vocabulary_size(network), format)
    model = packed(network, codec) if is_packable(network) else unpacked(network, codec)
    if model.layout or network.config.model_type in _RECURRENT:
        speed_up(network)
    return model


def packed(network: Any, codec: AsyncTokenizer) -> Model:
    """Switch the network to the attention function that reads the packed cache."""
    layout = attention.find_layout(network)
    return Model(network, codec, _context(network.config.get_text_config()), layout.device, layout, None)


def unpacked(network: Any, codec: AsyncTokenizer) -> Model:
    """The plain path, through the network's own cache if that works."""
    stepper = find_stepper(network, vocabulary_size(network))
    if stepper is None:
        logging.getLogger("forkpoint").warning(
            "This %s model has no cache that works here, so every step recomputes the whole sequence.",
            network.config.model_type,
        )
    context = _context(network.config.get_text_config())
    return Model(network, codec, context, next(network.parameters()).device, None, stepper)


def vocabulary_size(network: Any) -> int:
    return int(network.config.get_text_config().vocab_size)


def _from_pretrained(name: str, settings: LocalSettings) -> Any:
    device = _device(settings.device)
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = getattr(torch, settings.dtype or ("bfloat16" if has_bfloat16 else "float32"))
    try:
        network: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=settings.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise cannot_load(name, error) from error
    return network.to(device)


def _device(name: str | None) -> torch.device:
    if name is None and torch.cuda.is_available():
        name = "cuda"
    elif name is None:
        name = "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0][:120]
        raise ConfigError(
            f"The device {name!r} cannot be used ({cause}). Try 'cpu', 'cuda' or 'mps'."
        ) from None


def is_packable(network: Any) -> bool:
    config = network.config
    stock = any(type(module).__module__.startswith("transformers.models.") for module in network.modules())
    one_device = len({parameter.device for parameter in network.parameters()}) == 1
    causal = getattr(config.get_text_config(), "use_bidirectional_attention", None) in (None, False, "vision")
    return config.model_type in PACKABLE and stock and one_device and causal


def _context(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length the rotation of every earlier token changes, and cached keys would be wrong.
        return int(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)
    return int(getattr(config, "max_position_embeddings", None) or 2**31)
