"""Which server is this, and which model does it serve?"""

import logging
from dataclasses import dataclass, field
from typing import Any

import msgspec

from forkpoint.backends.remote.dialects import DIALECTS, Dialect
from forkpoint.backends.remote.endpoint import Endpoint
from forkpoint.core.errors import BackendError, ConfigError


class _Sizes(msgspec.Struct):
    n_vocab: int | None = None
    n_ctx: int | None = None


class _Model(msgspec.Struct):
    id: str
    owned_by: str | None = None
    meta: _Sizes | None = None  # llama.cpp


class _Models(msgspec.Struct):
    data: list[_Model] | None = None


@dataclass(frozen=True, slots=True)
class Identity:
    dialect: Dialect
    model: str
    fields: dict[str, Any] = field(default_factory=dict)
    """Of the dialect, where the server stated them."""


async def detect(endpoint: Endpoint, named: Dialect | None, model: str | None) -> Identity:
    dialect = named or endpoint.address.vendor
    if dialect and model and dialect.name != "llamacpp":
        return Identity(dialect, model)

    models = await _list_models(endpoint, required=model is None)
    if model is None:
        if len(models) != 1:
            names = ", ".join(it.id for it in models[:10]) + ", ..." * (len(models) > 10)
            raise ConfigError(
                f"{endpoint.address.base} serves {len(models)} models. Set model, or --model. {names}".strip()
            )
        model = models[0].id
    entry = next((it for it in models if it.id == model), models[0] if models else _Model(model))

    if dialect is None and entry.owned_by in ("llamacpp", "vllm", "sglang", "koboldcpp"):
        dialect = DIALECTS[entry.owned_by]
    dialect = dialect or DIALECTS["ollama" if await _is_ollama(endpoint) else "generic"]
    if dialect.name == "llamacpp" and len(models) == 1 and entry.id != model:
        # It answers to any name, which records would then give for its weights.
        logging.getLogger("forkpoint").warning(
            "The server has only %s, which stands in for %s.", entry.id, model
        )
        model = entry.id
    sizes = {"vocabulary": entry.meta.n_vocab, "context": entry.meta.n_ctx} if entry.meta else {}
    return Identity(dialect, model, {name: size for name, size in sizes.items() if size})


async def _list_models(endpoint: Endpoint, required: bool) -> list[_Model]:
    address, failure = endpoint.address, None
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
