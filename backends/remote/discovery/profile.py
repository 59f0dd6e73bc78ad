"""What is known about a server at one moment."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Literal

from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.wire.route import Route
from forkpoint.core.contracts.backend import Capabilities, Enforces


@dataclass(frozen=True)
class ServerProfile:
    route: Route
    dialect: Dialect
    reasons: tuple[str, ...] = ()
    """Why a probe found a feature missing."""

    @functools.cached_property
    def capabilities(self) -> Capabilities:
        dialect = self.dialect
        return Capabilities(
            ranks=dialect.max_logprobs,
            prefill=self._prefill(),
            settings=dialect.settings,
            tools=True,
            extra_body=True,
            advice=" ".join(filter(None, [*self.reasons, dialect.advice])),
            media=dialect.route == "chat",
            biases_tokens=dialect.max_logit_bias > 0,
            enforces=self._enforces(),
            runs_samplers=self.route.runs_samplers if dialect.own_samplers else None,
        )

    def _prefill(self) -> Literal["ids", "text", "emulated", "none"]:
        if self.dialect.continues:
            return self.route.prefill
        return "emulated" if self.route.endpoint.settings.emulate_prefill else "none"

    def _enforces(self) -> Enforces:
        if self.route.constraints == "grammar" and not self.route.hidden_markers:
            return "regex"
        # A chat route may take a schema and ignore it, so it is trusted only if nothing else can be done.
        can_steer = self.dialect.continues and self.dialect.max_logprobs > 0
        return "none" if can_steer and self.route.constraints == "none" else "schema"
