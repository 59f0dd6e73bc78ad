"""Which server is this, and which model does it serve?"""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import msgspec

from forkpoint.backends.remote.dialects import DIALECTS, Dialect
from forkpoint.backends.remote.endpoint import Endpoint
from forkpoint.core.errors import BackendError, ConfigError
from forkpoint.core.results.delegated import PROTOCOL

_TOKEN_ID_SERVERS = ("llamacpp", "vllm", "sglang")
_ANY_NAME_SERVERS = ("llamacpp", "sglang")


class _Sizes(msgspec.Struct):
    n_vocab: int | None = None
    n_ctx: int | None = None
    n_params: int | None = None
    size: int | None = None


class ListedModel(msgspec.Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None  # vLLM: where the weights came from
    meta: _Sizes | None = None  # llama.cpp, while the model is loaded
    forkpoint_protocol: int | None = None  # `forkpoint serve`

    def is_same(self, other: ListedModel) -> bool:
        """Going by what both entries say. Replicas may keep one model's folder in different places."""
        if self.meta and other.meta and self.meta != other.meta:
            return False
        if self.root and other.root and PurePath(self.root).name != PurePath(other.root).name:
            return False
        return self.id == other.id


class _Models(msgspec.Struct):
    data: list[ListedModel] | None = None


@dataclass(frozen=True, slots=True)
class Identity:
    dialect: Dialect
    model: str
    fields: dict[str, Any] = field(default_factory=dict)
    """Of the dialect, where the server stated them."""
    listed: ListedModel | None = None
    """The server's entry for the model, unless a change of model would show in its replies or its errors."""
    is_gateway: bool = False


async def detect(endpoint: Endpoint, named: Dialect | None, model: str | None) -> Identity:
    dialect = named or endpoint.address.vendor
    if dialect and model and dialect.name not in _TOKEN_ID_SERVERS:
        return Identity(dialect, model)

    models = await _list_models(endpoint, required=model is None)
    is_named = model is not None
    if models and models[0].forkpoint_protocol == PROTOCOL:
        return Identity(dialect or DIALECTS["generic"], model or models[0].id, is_gateway=True)
    if model is None:
        if len(models) != 1:
            names = ", ".join(listed.id for listed in models[:10]) + ", ..." * (len(models) > 10)
            raise ConfigError(
                f"{endpoint.address.base} serves {len(models)} models. Set model, or --model. {names}".strip()
            )
        model = models[0].id
    entry = next(
        (listed for listed in models if listed.id == model), models[0] if models else ListedModel(model)
    )

    if dialect is None and entry.owned_by in (*_TOKEN_ID_SERVERS, "koboldcpp"):
        dialect = DIALECTS[entry.owned_by]
    dialect = dialect or DIALECTS["ollama" if await _is_ollama(endpoint) else "generic"]
    if dialect.name in _ANY_NAME_SERVERS and len(models) == 1 and entry.id != model:
        # It answers to any name, which records would then give for its weights.
        logging.getLogger("forkpoint").warning(
            "The server has only %s, which stands in for %s.", entry.id, model
        )
        model = entry.id
    sizes = {"vocabulary": entry.meta.n_vocab, "context": entry.meta.n_ctx} if entry.meta else {}
    fields = {name: size for name, size in sizes.items() if size}
    is_watched = entry in models and (dialect.name in _TOKEN_ID_SERVERS or not is_named)
    return Identity(dialect, model, fields, entry if is_watched else None)


async def still_serves(endpoint: Endpoint, model: ListedModel) -> bool:
    """Whether the server lists the model as it did. A fault is not retried."""
    listing = await endpoint.call_once(f"{endpoint.address.base}/models", _Models)
    return any(model.is_same(listed) for listed in listing.data or [])


async def _list_models(endpoint: Endpoint, required: bool) -> list[ListedModel]:
    address = endpoint.address
    failure = None
    # People leave /v1 off, or give the /api of Ollama's own routes.
    bare = address.base.removesuffix("/v1")
    for base in dict.fromkeys([address.base, f"{bare}/v1", f"{bare.removesuffix('/api')}/v1"]):
        try:
            models = (await endpoint.call(f"{base}/models", _Models)).data or []
        except BackendError as error:
            if not endpoint.reached or error.status not in (None, 400, 403, 404, 405):
                raise  # a server that is only busy must not be taken for a generic one
            failure = failure or error
        else:
            address.base = base
            return models
    if required:
        raise BackendError(f"{failure} If the URL is right, set model: the server does not list its own.")
    return []


async def _is_ollama(endpoint: Endpoint) -> bool:
    try:
        return "version" in await endpoint.call(f"{endpoint.address.root}/api/version", dict[str, Any])
    except BackendError:
        return False
