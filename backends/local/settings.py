"""What `connect` and a profile can set for a local model."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from forkpoint.backends.formats.derive import FormatSetting
from forkpoint.core.settings import Count, Settings, Text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True, kw_only=True)
class LocalSettings(Settings):
    name: ClassVar[str] = "local model"

    device: Text | None = None
    """The device. The default is CUDA if it is present, else MPS, else the CPU."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The dtype. The default is bfloat16 on a CUDA device that has it, and otherwise float32."""
    max_batch: Count = 64
    """Sequences in one forward pass."""
    batch_tokens: Count | None = None
    """Prompt tokens in one forward pass. By default 2,048 on CUDA, else 512."""
    cache_tokens: Count | None = None
    """The bound on the cache. By default what fits in half of a CUDA device's free memory, else in 4 GiB."""
    cuda_graphs: bool = True
    """Whether to decode with CUDA graphs. A model that is passed in as an object never does."""
    trust_remote_code: bool = False
    format: FormatSetting = None
    """A model family's name, or a mapping that overrides part of the format that is found."""
