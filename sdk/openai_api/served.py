"""What the API needs of a client. `llm.openai()` imports the API, so the API cannot import the client."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol, Unpack

from forkpoint.client.config import Profile
from forkpoint.client.keywords import Keywords, PromptArgument
from forkpoint.client.specs import Part
from forkpoint.client.stream import Stream
from forkpoint.core.contracts.backend import Backend
from forkpoint.core.results.result import Result


class ServedClient(Protocol):
    """`forkpoint.Client` is one."""

    backend: Backend
    _defaults: Mapping[str, Any]
    _parts: list[Part]
    _api: Any

    @property
    def _profiles(self) -> Mapping[str, Profile]: ...

    def profile(self, name: str) -> ServedClient: ...

    async def generate(self, prompt: PromptArgument = None, **keywords: Unpack[Keywords]) -> Result: ...

    def stream(self, prompt: PromptArgument = None, **keywords: Unpack[Keywords]) -> Stream: ...

    async def _count_tokens(self, prompt: PromptArgument = None, **keywords: Unpack[Keywords]) -> int: ...

    async def aclose(self) -> None: ...
