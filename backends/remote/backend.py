"""A model behind an OpenAI-style endpoint."""

from __future__ import annotations

import asyncio
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec

from forkpoint.backends.formats.derive import FormatChoice
from forkpoint.backends.remote.booking import Account
from forkpoint.backends.remote.cursor import RemoteCursor
from forkpoint.backends.remote.dialects import DialectOverrides
from forkpoint.backends.remote.discovery.detect import detect
from forkpoint.backends.remote.discovery.server import Server
from forkpoint.backends.remote.drafting import Drafter
from forkpoint.backends.remote.gateway import Gateway
from forkpoint.backends.remote.http.address import Address
from forkpoint.backends.remote.http.endpoint import Endpoint
from forkpoint.backends.remote.settings import RemoteSettings
from forkpoint.backends.remote.token_counts import estimate_tokens, load_tiktoken
from forkpoint.core.contracts.backend import Backend, Capabilities, Cursor, Needs
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import BackendError, ConfigError
from forkpoint.core.once import Once
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Chunk
from forkpoint.core.results.usage import Usage
from forkpoint.core.sampling.kept import Kept

if TYPE_CHECKING:
    from openai import AsyncOpenAI

_KEY_LIKE = re.compile(r"(sk-|gsk_|hf_|xai-)[\w-]*[^\W_]{20}[\w-]*")
_TEMPLATE_TOKENS = 4  # a typical template's cost for each message


class RemoteBackend(Backend):
    """Nothing is sent until the first call. The keywords are the fields of `RemoteSettings`."""

    def __init__(self, target: str | AsyncOpenAI, *, api_key: str | None = None, **settings: Any) -> None:
        self.settings = RemoteSettings.parse(settings)
        self.model = self.settings.model or ""
        if _KEY_LIKE.fullmatch(self.model):  # results and logs show the model's name
            raise ConfigError("model looks like a key. Give that as api_key, or in FORKPOINT_API_KEY.")
        self._overrides = DialectOverrides.parse(self.settings.dialect)
        FormatChoice.of(self.settings.format)  # to refuse a wrong one now
        address = (
            Address.parse(target)
            if isinstance(target, str)
            else Address.of_client(target, self.settings.model)
        )
        address.authorize(api_key, self.settings.headers, self._overrides)
        self.url = address.base
        self._endpoint = Endpoint(address, self.settings)
        self._connection = Once(self._connect)
        self._gateway: Gateway | None = None
        self._tiktoken = Once(lambda: load_tiktoken(self.model))

    def __repr__(self) -> str:
        return f"RemoteBackend({self._endpoint.address.base!r}, model={self.model!r})"

    @property
    def fault(self) -> BackendError | None:
        return self._endpoint.fault

    async def capabilities(self, needs: Needs) -> Capabilities:
        return await self.capabilities_for(Prompt(), needs)

    async def capabilities_for(self, prompt: Prompt, needs: Needs) -> Capabilities:
        server = (await self._server()).for_prompt(prompt)
        await server.verify(needs)
        return server.profile.capabilities

    async def runs_calls(self) -> bool:
        if not self.settings.delegate:
            return False
        await self._server()
        return self._gateway is not None

    async def delegate(self, call: Mapping[str, Any], emit: Callable[[Chunk], None] | None) -> Result | None:
        await self._server()
        return await self._gateway.run(call, emit) if self._gateway else None

    async def open(self, prompt: Prompt, ledger: Ledger) -> Cursor:
        server = (await self._server()).for_prompt(prompt)
        if server.route.prefill != "ids":
            return await self._open(server, prompt, ledger)
        # Another model would read these ids differently. The check runs alongside, and costs no round trip.
        opened, _ = await asyncio.gather(
            self._open(server, prompt, ledger),
            self._endpoint.retrying(server.watch.check),
            return_exceptions=True,
        )
        if server.watch.is_outdated:
            await self.capabilities(Needs(ranks=1))
            return await self._open(await self._server(), prompt, ledger)
        if isinstance(opened, BaseException):
            raise opened
        return opened

    async def _open(self, server: Server, prompt: Prompt, ledger: Ledger) -> Cursor:
        ledger.model = server.route.model
        dialect = server.profile.dialect
        messages = prompt.messages or ()
        rendered = await server.route.prepare(prompt, dialect, ledger)
        text = rendered.text or "\n".join(message["content"] for message in messages) + prompt.prefill
        # The key comes from the prompt, so that calls which could share a prefix cache also share a replica.
        rendered = replace(rendered, cache_key=hashlib.blake2b(text.encode(), digest_size=16).hexdigest())

        if rendered.ids is None:
            must_be_exact = dialect.tiktoken and self.settings.tokens_per_minute
            count = (await self._tiktoken()).count if must_be_exact else estimate_tokens
            tools = str(prompt.shown_tools) if prompt.shown_tools and not rendered.text else ""
            prompt_tokens = count(text + tools) + _TEMPLATE_TOKENS * len(messages)
        else:
            prompt_tokens = len(rendered.ids)
        ledger.prompt_length = ledger.prompt_length or prompt_tokens
        account = Account(server, ledger, prompt_tokens, is_counted=rendered.ids is not None)
        return RemoteCursor(Drafter(server, rendered, account, self._tiktoken))

    async def score_tokens(self, token_ids: Sequence[int], ranks: int) -> Sequence[Kept]:
        endpoint = self._endpoint
        await endpoint.retrying((await self._server()).watch.check_after_interruption)
        route = (await self._server()).route

        async def attempt() -> Sequence[Kept] | None:
            async with endpoint.slot():
                await endpoint.rates.requests.acquire(1)
                await endpoint.rates.tokens.acquire(len(token_ids))
                return await route.score(token_ids, ranks)

        scored = await endpoint.retrying(attempt)
        return await super().score_tokens(token_ids, ranks) if scored is None else scored

    async def score_positions(
        self, token_ids: Sequence[int], positions: Sequence[int]
    ) -> tuple[list[Kept], Usage]:
        route = (await self._server()).route
        if not route.scores_singly:
            return await super().score_positions(token_ids, positions)
        scored = []
        for position in positions:  # in turn, so that each request finds the one before in the cache
            async with self._endpoint.slot():
                await self._endpoint.rates.requests.acquire(1)
                scored.append(await route.score_next(token_ids[:position], token_ids[position]))
        return scored, Usage(requests=len(positions), prompt_tokens=sum(positions))

    async def ping(self) -> None:
        await self._server()
        try:
            await self._endpoint.call_once(f"{self._endpoint.address.base}/models", msgspec.Raw)
        except BackendError as error:
            # The server is up, and lists no models. Some want another kind of key there than for a chat.
            if error.status not in (400, 401, 403, 404, 405):
                raise

    async def describe(self) -> dict[str, str]:
        await self.capabilities(Needs(ranks=1, prefill=True))
        server = await self._server()
        dialect = server.profile.dialect
        facts = {"endpoint": self._endpoint.address.base, "dialect": f"{dialect.name}, {dialect.route} route"}
        if await self.runs_calls():
            facts["gateway"] = "yes; built-in strategies run there, in one request a call"
        if dialect.max_logprobs:
            facts["logprob values"] = dialect.logprobs
        if dialect.route == "chat" and dialect.prefill:
            facts["prefill echoed"] = "yes" if dialect.echoes_prefill else "no"
            facts["trailing whitespace"] = "trimmed" if dialect.trims_prefill else "kept"
        chat = server.route.chat_format
        return facts | (chat.describe() if chat else {"format": "the server's chat route parts the reply"})

    async def aclose(self) -> None:
        await self._endpoint.aclose()

    async def _server(self) -> Server:
        """What is known about the server. It is all found out anew once the server has another model."""
        known = self._connection.value
        if known and known.watch.is_outdated:
            self._connection = Once(self._connect)
        return await self._connection()

    async def _connect(self) -> Server:
        identity = await detect(self._endpoint, self._overrides.named, self.settings.model)
        server = await Server.set_up(self._endpoint, identity, self._overrides)
        self._gateway = Gateway(self._endpoint, identity.model) if identity.is_gateway else None
        self.model = identity.model
        return server
