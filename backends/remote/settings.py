"""What `connect` and a profile can set for an endpoint."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from forkpoint.backends.formats.derive import FormatSetting
from forkpoint.core.settings import Count, Natural, NonNegative, Positive, Settings, Text


@dataclass(frozen=True, kw_only=True)
class RemoteSettings(Settings):
    name: ClassVar[str] = "endpoint"

    model: Text | None = None
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    dialect: Text | dict[str, Any] | None = None
    """A name, or a mapping of an optional `name` and the fields to override."""
    tokenizer: Text | None = None
    """A Hugging Face model or folder, whose chat template renders prompts for the completions route."""
    format: FormatSetting = None
    """A model family's name, or a mapping that overrides part of the format that is found."""
    probe: bool = True
    emulate_prefill: bool = False
    draft_length: Count | None = None
    delegate: bool = True
    """Whether to send whole calls to an endpoint that is itself `forkpoint serve`."""

    timeout: Positive = 300.0
    """Seconds without progress after which a request counts as stalled."""
    max_retries: Natural = 8
    retry_wait: NonNegative = 0.25
    """The first backoff in seconds. It doubles with each attempt, up to 32 times this."""

    max_concurrency: Count = 256
    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None
