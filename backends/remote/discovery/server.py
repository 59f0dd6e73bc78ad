"""The profile that all calls on one endpoint share. It is replaced whole, and never changed in place."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from forkpoint.backends.remote.dialects import Dialect, DialectOverrides
from forkpoint.backends.remote.discovery.detect import Identity
from forkpoint.backends.remote.discovery.probe import Findings, Probe
from forkpoint.backends.remote.discovery.profile import ServerProfile
from forkpoint.backends.remote.discovery.watch import ModelWatch
from forkpoint.backends.remote.http.endpoint import Endpoint
from forkpoint.backends.remote.servers import route_named
from forkpoint.backends.remote.wire.extra_body import SHAPING_FIELDS, is_label
from forkpoint.core.contracts.backend import Needs
from forkpoint.core.errors import BackendError
from forkpoint.core.once import Once
from forkpoint.core.request.prompt import Prompt

_MOST_VARIANTS = 32


class Server:
    def __init__(
        self, profile: ServerProfile, overrides: DialectOverrides, watch: ModelWatch, switches: Prompt
    ) -> None:
        """`switches` has the fields of a prompt under which the profile holds."""
        self.profile = profile
        self.route = profile.route
        self.endpoint = profile.route.endpoint
        self.watch = watch
        self._unprobed = profile
        self._overrides = overrides
        self._switches = switches
        self._logprobs = Once(lambda: self._probe(Probe.logprobs))
        self._prefill = Once(lambda: self._probe(Probe.prefill))
        self._choices = Once(lambda: self._probe(Probe.choices))
        self._variants: dict[str, Server] = {}

    @classmethod
    async def set_up(cls, endpoint: Endpoint, identity: Identity, overrides: DialectOverrides) -> Server:
        dialect = overrides.over(identity.dialect, **identity.fields)
        dialect = _on_route(dialect, _suited_route(dialect, overrides, endpoint), overrides)
        route = route_named(dialect.route)(endpoint, identity.model, identity.adapter)
        try:
            dialect = overrides.updated(dialect, await route.setup(dialect))
        except BackendError as error:
            if error.status not in (404, 405) or route.prefill != "ids" or "route" in overrides.fields:
                raise
            # A gateway passes on only /v1. Results will note the text prefill.
            dialect = replace(dialect, route="chat", logprobs_certain=False)
            route = route_named("chat")(endpoint, identity.model)
        endpoint.quota_is_rate = dialect.quota_is_rate
        return cls(ServerProfile(route, dialect), overrides, ModelWatch(route, identity.listed), Prompt())

    def for_prompt(self, prompt: Prompt) -> Server:
        """What a chat route can do may rest on a call's own fields, such as a reasoning effort.

        So each set of such fields has a profile of its own.
        """
        dialect = self._unprobed.dialect
        extra_body = {
            name: value
            for name, value in prompt.extra_body.items()
            if name not in SHAPING_FIELDS and not is_label(name)
        }
        for_gateway: dict[str, Any] = {}
        if prompt.own_values is not None and "strategy" in dialect.body:
            # The gateway's own strategy applies. Only a value that the caller gave may replace one of its.
            left_out = tuple(name for name in dialect.refused_neutral if name not in prompt.own_values)
            for_gateway = {"body": {**dialect.body, "strategy": None}, "refused_neutral": left_out}
        loses_prefill = bool(prompt.shown_tools) and not dialect.prefill_beside_tools
        fields = (extra_body, prompt.chat_template_kwargs, for_gateway)
        if dialect.route != "chat" or not (any(fields) or loses_prefill):
            return self

        key = repr(([sorted(each.items()) for each in fields], loses_prefill))
        if key not in self._variants:
            if len(self._variants) == _MOST_VARIANTS:
                del self._variants[next(iter(self._variants))]
            if loses_prefill:
                dialect = replace(dialect, prefill=False, advice="This API takes no prefill beside tools.")
            if dialect.thinking_off and extra_body.get("reasoning_effort", "none") != "none":
                dialect = replace(dialect, thinking_off={}, known_sampler=False)
            dialect = replace(dialect, **for_gateway)
            switches = Prompt(chat_template_kwargs=prompt.chat_template_kwargs, extra_body=extra_body)
            profile = ServerProfile(self.route, dialect)
            self._variants[key] = Server(profile, self._overrides, self.watch, switches)
        return self._variants[key]

    async def verify(self, needs: Needs) -> None:
        """Probe, once, whatever `needs` leans on and the dialect merely claims."""
        dialect = self.profile.dialect
        if not self.endpoint.settings.probe:
            return
        if needs.ranks and dialect.max_logprobs and not dialect.logprobs_certain:
            await self._logprobs()
        if needs.prefill and dialect.prefill and dialect.route == "chat":
            await self._prefill()

    async def verify_n(self) -> None:
        """Probe `n` where the dialect does not know of it. After a fault, the next call tries again."""
        if self.profile.dialect.max_n is None and self.route.takes_n and self.endpoint.settings.probe:
            with suppress(BackendError):
                await self._choices()

    def adopt(self, fields: Mapping[str, Any]) -> None:
        """Give later requests these fields of the dialect, which the server's own replies have proved."""
        self.profile = replace(self.profile, dialect=replace(self.profile.dialect, **fields))

    async def _probe(self, question: Callable[[Probe], Awaitable[Findings]]) -> None:
        findings = await question(Probe(self.route, self.profile.dialect, self._switches))
        dialect = self._overrides.updated(self.profile.dialect, findings.fields)
        self.profile = ServerProfile(self.route, dialect, (*self.profile.reasons, findings.reason))


def _suited_route(dialect: Dialect, overrides: DialectOverrides, endpoint: Endpoint) -> str:
    if "route" in overrides.fields:
        return dialect.route
    if endpoint.settings.tokenizer:
        return dialect.tokenizer_route
    needs_tokenizer = dialect.route == dialect.tokenizer_route
    if needs_tokenizer or overrides.fields.get("prefill") is False:
        return "chat"  # the one route that can do without a template and without prefill
    return dialect.route


def _on_route(dialect: Dialect, route: str, overrides: DialectOverrides) -> Dialect:
    differences = dialect.on_openai_routes if route in ("chat", "completions") else {}
    return overrides.over(dialect, route=route, **differences)
