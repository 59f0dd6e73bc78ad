"""What a gateway streams back for a call that it runs: chunks, and then the result or the failure."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from forkpoint.core.errors import (
    BackendError,
    CapabilityError,
    ConfigError,
    ContextLengthError,
    ForkpointError,
)
from forkpoint.core.fidelity import Fidelity
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Chunk, Sample
from forkpoint.core.results.usage import Usage
from forkpoint.core.sampling.distribution import Sampling

ROUTE = "/forkpoint/generate"
PROTOCOL = 1
"""A client delegates only to a gateway that lists this number. Raise it if either side would misread."""

_ERRORS = (ContextLengthError, BackendError, CapabilityError, ConfigError)  # a subclass before its base


class SentResult(msgspec.Struct):
    """A `Result` less its trace."""

    samples: tuple[Sample, ...]
    usage: Usage
    fidelity: Fidelity
    model: str
    prompt_text: str | None
    prompt_ids: tuple[int, ...] | None
    prompt_length: int
    weights: str | None
    details: Mapping[str, Any]
    has_logprobs: bool
    has_sampling_masks: bool = False
    sampling: Sampling | None = None
    weight_versions: tuple[str, ...] = ()

    @classmethod
    def of(cls, result: Result) -> SentResult:
        return cls(*(getattr(result, name) for name in cls.__struct_fields__))

    def received(self) -> Result:
        return Result(**msgspec.structs.asdict(self))


class Failure(msgspec.Struct):
    kind: str
    message: str
    status: int
    partial: SentResult | None

    @classmethod
    def of(cls, error: ForkpointError, status: int) -> Failure:
        kind = next((kind for kind in _ERRORS if isinstance(error, kind)), BackendError)
        return cls(kind.__name__, str(error), status, error.partial and SentResult.of(error.partial))

    def received(self) -> ForkpointError:
        kind = next((kind for kind in _ERRORS if kind.__name__ == self.kind), BackendError)
        error = kind(self.message)
        if isinstance(error, BackendError):
            error.status = self.status
        error.partial = self.partial and self.partial.received()
        return error


class Event(msgspec.Struct, omit_defaults=True):
    """One event of a delegated call. An event with no field set only says that the call is still running."""

    chunk: Chunk | None = None
    result: SentResult | None = None
    failure: Failure | None = None
    error: Any = None
    """An error in OpenAI's shape, if the gateway itself has failed."""
