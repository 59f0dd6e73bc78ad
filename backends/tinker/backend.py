"""The Tinker backend's face to the decode loop."""

from __future__ import annotations

import asyncio
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from forkpoint.backends.codec import AsyncTokenizer
from forkpoint.backends.formats.derive import FormatChoice, FormatSetting
from forkpoint.backends.templates import cannot_load, load_tokenizer
from forkpoint.backends.tinker.cursor import Service, TinkerCursor
from forkpoint.backends.tinker.sampler import SECRETS, Sampler, stated_context, translated_errors
from forkpoint.backends.windows import scored_tokens
from forkpoint.core.contracts.backend import Backend, Capabilities, Cursor, Needs
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import ConfigError, missing_extra
from forkpoint.core.once import Once
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.settings import Count, Settings, Text

_PATH = "tinker://"


@dataclass(frozen=True, kw_only=True)
class TinkerSettings(Settings):
    name: ClassVar[str] = "tinker"

    base_url: Text | None = None
    tokenizer: Text | None = None
    """A Hugging Face name or folder, instead of the one that the SDK finds."""
    max_logprobs: Count = 20
    draft_length: Count | None = None
    max_concurrency: Count = 256
    format: FormatSetting = None
    """A model family's name, or a mapping that overrides part of the format that is found."""
    trust_remote_code: bool = False
    """Whether to run a `tokenizer`'s own code, which Kimi's needs."""


class TinkerBackend(Backend):
    """`model` is a base model's name, a tinker:// path of weights, or a `SamplingClient`.

    It connects on first use. The keywords are the fields of `TinkerSettings`.
    """

    def __init__(self, model: Any, *, api_key: str | None = None, **settings: Any) -> None:
        self.settings = TinkerSettings.parse(settings)
        self._format = FormatChoice.of(self.settings.format)
        if importlib.util.find_spec("tinker") is None:
            raise missing_extra("tinker", "A Tinker model", ImportError("tinker is not installed"))
        self._source, self._api_key = _checked(model), api_key
        SECRETS.add(api_key or "")
        self.model = model if isinstance(model, str) else model.get_base_model()
        self._session: Any = None
        self._sampler: Sampler | None = None
        self._swaps, self._swapping = 0, asyncio.Lock()
        self._service: Once[Service] = Once(self._connect)

    def __repr__(self) -> str:
        return f"TinkerBackend({self.model!r})"

    async def swap(self, weights: Any, name: str | None = None) -> None:
        """Give new generations these weights: a tinker:// path, or a `SamplingClient`.

        Records carry `name`. By default it is the path, or the base model and the count of swaps.
        """
        async with self._swapping:
            base = (await self._current()).client.get_base_model()
            client = await self._client(_checked(weights))
            if client.get_base_model() != base:
                raise ConfigError(
                    f"The new weights are of {client.get_base_model()}, not {base}. Connect anew."
                )
            self._swaps += 1
            self.weights_name = None
            self._sampler = Sampler(client, name or self._name(weights))

    async def capabilities(self, needs: Needs) -> Capabilities:
        await self._service()
        settings = frozenset({"temperature", "top_k", "top_p"})
        return Capabilities(self.settings.max_logprobs, settings=settings, tools=True, enforces="all")

    async def open(self, prompt: Prompt, ledger: Ledger) -> Cursor:
        sampler, service = await self._current(), await self._service()
        if prompt.extra_body:
            ledger.note("ignored_setting", "Tinker has no request for extra_body to go into.")
        weights = self.weights_name or sampler.weights
        cursor = TinkerCursor(service, sampler, await service.codec.encode(prompt, ledger), ledger)
        cursor.weights = weights
        return cursor

    async def score_tokens(self, token_ids: Sequence[int], ranks: int) -> Sequence[Kept]:
        sampler, service = await self._current(), await self._service()
        async with service.slots:
            scored = await sampler.score(token_ids[:1], token_ids[1:], ranks)
        return scored_tokens(token_ids, scored.logprobs, scored.windows, service.codec.token)

    async def describe(self) -> dict[str, str]:
        return {"weights": (await self._current()).weights, **(await self._service()).codec.chat.describe()}

    async def aclose(self) -> None:
        """A sampling client that was passed in stays open."""
        if service := self._service.value:
            service.codec.close()
        session, self._session, self._service = self._session, None, Once(self._connect)
        if session:
            with translated_errors():
                await session.close("success")

    async def _current(self) -> Sampler:
        await self._service()
        assert self._sampler is not None
        return self._sampler

    async def _connect(self) -> Service:
        client = await self._client(self._source)
        self._sampler = Sampler(client, self._name(self._source))
        codec = await asyncio.to_thread(self._load_codec, client)
        ends, settings = [id for id, token in enumerate(codec.tokens) if token.is_end], self.settings
        slots = asyncio.Semaphore(settings.max_concurrency)
        context = await stated_context(client)
        return Service(codec, ends, slots, settings.max_logprobs, settings.draft_length, context)

    async def _client(self, source: Any) -> Any:
        def create() -> Any:  # the handshake blocks
            from tinker import ServiceClient

            with translated_errors():
                self._session = self._session or ServiceClient(
                    base_url=self.settings.base_url, api_key=self._api_key
                )
                kind = "model_path" if source.startswith(_PATH) else "base_model"
                return self._session.create_sampling_client(**{kind: source}).result()

        return await asyncio.to_thread(create) if isinstance(source, str) else source

    def _load_codec(self, client: Any) -> AsyncTokenizer:
        name = self.settings.tokenizer
        try:
            tokenizer = (
                load_tokenizer(name, self.settings.trust_remote_code) if name else client.get_tokenizer()
            )
        except (OSError, RuntimeError) as error:
            raise ConfigError(f"{cannot_load(client.get_base_model(), error)} Or set tokenizer.") from error
        return AsyncTokenizer(tokenizer, None, len(tokenizer), self._format)

    def _name(self, source: Any) -> str:
        return source if isinstance(source, str) else f"{source.get_base_model()}@{self._swaps}"


def _checked(source: Any) -> Any:
    if not (source and (isinstance(source, str) or hasattr(source, "get_base_model"))):
        raise ConfigError(
            "Tinker needs a model, as in tinker:Qwen/Qwen3-8B, a tinker:// path, or a SamplingClient."
        )
    return source
