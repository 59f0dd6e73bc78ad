"""What is known about the server behind an endpoint. It grows as calls need more."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from forkpoint.backends.remote.detect import ListedModel, detect, still_serves
from forkpoint.backends.remote.dialects import DIALECTS, Choice, Dialect
from forkpoint.backends.remote.dialects.refusals import without_refused
from forkpoint.backends.remote.endpoint import Endpoint
from forkpoint.backends.remote.gateway import Gateway
from forkpoint.backends.remote.probe import Findings, Probe
from forkpoint.backends.remote.routes import ROUTES, Route
from forkpoint.backends.remote.samplers import SHAPING_FIELDS
from forkpoint.backends.remote.settings import RemoteSettings
from forkpoint.backends.remote.turns import without_refused_history
from forkpoint.core.contracts.backend import Capabilities, Enforces, Needs
from forkpoint.core.errors import BackendError
from forkpoint.core.once import Once
from forkpoint.core.request.prompt import Message, Prompt
from forkpoint.core.sampling.distribution import Sampling

# MLX does not name itself anywhere, but no other server refuses a number of logprobs in these words.
_MLX_REFUSAL = "logprobs must be of type bool"
# Fields of extra_body that differ from call to call, and change nothing about what a model can do.
_LABEL = re.compile(r"(^|_)(id|identifier|user|metadata|trace|tags|key|store)$")
_MOST_VARIANTS = 32


class Server:
    def __init__(
        self, route: Route, dialect: Dialect, choice: Choice, listed: ListedModel | None, switches: Prompt
    ) -> None:
        """`switches` has the fields of a prompt under which all of this holds."""
        self.route = route
        self.dialect = dialect
        self.endpoint = route.endpoint
        self._choice = choice
        self.listed_model = listed
        self.gateway: Gateway | None = None
        self.reported_model: str | None = None
        """The name that its first reply gave, which may be longer than the one that was asked for."""
        self.is_outdated = False
        """Whether it may have another model, so that the next call must find out about it anew."""
        self.is_swapped = False
        """Whether it no longer lists the model, so that no call under way may go on."""
        self._checked_after = self._interruptions
        self._logprobs = Once(lambda: self._probe(Probe.logprobs))
        self._prefill = Once(lambda: self._probe(Probe.prefill))
        self._choices = Once(lambda: self._probe(Probe.choices))
        self._switches = switches
        self._claimed_dialect = dialect
        self._variants: dict[str, Server] = {}

    @classmethod
    async def connect(cls, endpoint: Endpoint, choice: Choice) -> Server:
        identity = await detect(endpoint, choice.named, endpoint.settings.model)
        dialect = _with_route(identity.dialect, choice, endpoint.settings, identity.fields)
        route = ROUTES[dialect.route](endpoint, identity.model)
        try:
            dialect = choice.over(dialect, **await route.setup(dialect))
        except BackendError as error:
            if error.status not in (404, 405) or route.prefill != "ids" or "route" in choice.overrides:
                raise
            # A gateway that passes on only /v1. Results will note the text prefill.
            dialect = replace(dialect, route="chat", logprobs_certain=False)
            route = ROUTES["chat"](endpoint, identity.model)
        endpoint.quota_is_rate = dialect.quota_is_rate
        server = cls(route, dialect, choice, identity.listed, Prompt())
        server.gateway = Gateway(endpoint, identity.model) if identity.is_gateway else None
        return server

    def for_prompt(self, prompt: Prompt) -> Server:
        """What a chat route can do may rest on a call's own fields, such as a reasoning effort.

        So each set of those has its own probes, and learns from its own refusals.
        """
        dialect = self._claimed_dialect
        extra_body = {
            name: value
            for name, value in prompt.extra_body.items()
            if name not in SHAPING_FIELDS and not _LABEL.search(name)
        }
        loses_prefill = bool(prompt.shown_tools) and not dialect.prefill_beside_tools
        if dialect.route != "chat" or not (extra_body or prompt.chat_template_kwargs or loses_prefill):
            return self

        key = repr((sorted(extra_body.items()), sorted(prompt.chat_template_kwargs.items()), loses_prefill))
        if key not in self._variants:
            if len(self._variants) == _MOST_VARIANTS:
                del self._variants[next(iter(self._variants))]
            if loses_prefill:
                dialect = replace(dialect, prefill=False, advice="This API takes no prefill beside tools.")
            switches = Prompt(chat_template_kwargs=prompt.chat_template_kwargs, extra_body=extra_body)
            self._variants[key] = Server(self.route, dialect, self._choice, self.listed_model, switches)
        return self._variants[key]

    @property
    def must_reconnect(self) -> bool:
        return self.is_outdated or any(variant.is_outdated for variant in self._variants.values())

    async def verify(self, needs: Needs) -> None:
        """Probe, once, whatever `needs` leans on and the dialect merely claims."""
        if not self.endpoint.settings.probe:
            return
        if needs.ranks and self.dialect.max_logprobs and not self.dialect.logprobs_certain:
            await self._logprobs()
        if needs.prefill and self.dialect.prefill and self.dialect.route == "chat":
            await self._prefill()

    async def verify_n(self) -> None:
        """Probe `n` where the dialect does not know of it. After a fault, the next call tries again."""
        if self.dialect.max_n is None and self.route.takes_n and self.endpoint.settings.probe:
            with suppress(BackendError):
                await self._choices()

    @property
    def takes_ids(self) -> bool:
        """Such a server's replies do not name their model, and another would read its ids differently."""
        return self.route.prefill == "ids"

    @property
    def may_have_restarted(self) -> bool:
        """Whether there has been a fault, or a pause that could hide one, since its model was checked."""
        return self.listed_model is not None and self._checked_after != self._interruptions

    async def check_model(self) -> None:
        """Ask whether it still lists the same model."""
        interruptions = self._interruptions
        if self.listed_model and not await still_serves(self.endpoint, self.listed_model):
            self.is_swapped = True
            self.is_outdated = True
        self._checked_after = interruptions

    @property
    def _interruptions(self) -> int:
        self.endpoint.count_pause()
        return self.endpoint.faults + (self.endpoint.pauses if self.takes_ids else 0)

    def drop_refused_fields(
        self, refusal: BackendError, sampling: Sampling, messages: Sequence[Message]
    ) -> None:
        """Leave out of later requests what the server has just refused, if they can do without it."""
        dialect = without_refused(self.dialect, str(refusal), sampling)
        self.dialect = without_refused_history(dialect, str(refusal), messages)

    @property
    def continues(self) -> bool:
        return self.dialect.prefill or self.dialect.route != "chat"

    @property
    def capabilities(self) -> Capabilities:
        reasons = [findings.reason for findings in (self._logprobs.value, self._prefill.value) if findings]
        offered = Capabilities(
            ranks=self.dialect.max_logprobs,
            prefill=self.route.prefill,
            settings=self.dialect.settings,
            tools=True,
            extra_body=True,
            advice=" ".join(filter(None, [*reasons, self.dialect.advice])),
            media=self.dialect.route == "chat",
            biases_tokens=self.dialect.max_logit_bias > 0,
            enforces=self._enforces,
            runs_samplers=self.route.runs_samplers if self.dialect.own_samplers else None,
        )
        if self.continues:
            return offered
        return replace(offered, prefill="emulated" if self.endpoint.settings.emulate_prefill else "none")

    @property
    def _enforces(self) -> Enforces:
        if self.route.constraints == "grammar" and not self.route.hidden_markers:
            return "regex"
        # A chat route may take a schema and ignore it, which matters only if nothing else can be done.
        can_steer = self.continues and self.dialect.max_logprobs > 0
        return "none" if can_steer and self.route.constraints == "none" else "schema"

    async def _probe(self, question: Callable[[Probe], Awaitable[Findings]]) -> Findings:
        findings = await question(Probe(self.route, self.dialect, self._switches))
        if self.dialect.route == "completions" and _MLX_REFUSAL in findings.reason:
            await self._become_mlx()
            return Findings({})
        self.dialect = self._choice.updated(self.dialect, findings.fields)
        return findings

    async def _become_mlx(self) -> None:
        dialect = _with_route(DIALECTS["mlx"], self._choice, self.endpoint.settings, {})
        route = ROUTES[dialect.route](self.endpoint, self.route.model)
        self.dialect = self._choice.updated(dialect, await route.setup(dialect))
        self.route = route


def _with_route(
    dialect: Dialect, choice: Choice, settings: RemoteSettings, found: Mapping[str, Any]
) -> Dialect:
    """The dialect under the user's choice, on the route that suits it and the settings."""
    if settings.tokenizer:
        found = {**found, "route": choice.over(dialect).tokenizer_route}
    elif choice.overrides.get("prefill") is False and dialect.route != "mlx":
        found = {**found, "route": "chat"}  # any other goes on from given output
    elif dialect.route == "mlx":
        found = {**found, "route": "chat", "max_logprobs": 0}  # it names tokens only as a vocabulary does
    dialect = choice.over(dialect, **found)
    if dialect.name == "ollama" and dialect.route != "ollama":
        # Its OpenAI routes ignore most samplers, and keep a top-k of 40.
        return choice.over(dialect, samplers=Dialect().samplers, known_sampler=False)
    return dialect
