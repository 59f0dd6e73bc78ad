"""Which server is this, and which model does it serve?"""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import msgspec

from forkpoint.backends.remote.dialects import DIALECTS, Dialect
from forkpoint.backends.remote.http.endpoint import Endpoint
from forkpoint.core.errors import BackendError, ConfigError
from forkpoint.core.results.delegated import PROTOCOL

# MLX does not name itself anywhere, but no other server refuses a number of logprobs in these words.
_MLX_REFUSAL = "logprobs must be of type bool"
# A gateway must not steer drafts a second time. A neutral value would replace that of its own strategy.
_GATEWAY_FIELDS = {"body": {"strategy": "sample"}, "refused_neutral": ("temperature", "top_p")}
_NAME_THEMSELVES = ("llamacpp", "vllm", "sglang", "koboldcpp")  # as the owner of their models
_ANY_BASE_MODEL = "default"  # as SGLang's own examples name it


class _Sizes(msgspec.Struct):
    n_vocab: int | None = None
    n_ctx: int | None = None
    n_params: int | None = None
    size: int | None = None


class ListedModel(msgspec.Struct):
    id: str
    owned_by: str | None = None
    created: Any = None
    root: str | None = None  # vLLM: where the weights came from
    parent: str | None = None  # vLLM and SGLang: the base model, if this is an adapter
    max_model_len: int | None = None  # vLLM and SGLang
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
    """The fields of the dialect that the server has stated."""
    listed: ListedModel | None = None
    """The server's entry for the model, unless a change of model would show in its replies or its errors."""
    adapter: str = ""
    is_gateway: bool = False


async def detect(endpoint: Endpoint, named: Dialect | None, model: str | None) -> Identity:
    dialect = named or endpoint.address.vendor
    if dialect and (name := model or dialect.default_model) and not dialect.watches_model:
        return Identity(dialect, name)

    models = await _list_models(endpoint, required=model is None)
    if models and models[0].forkpoint_protocol == PROTOCOL:
        return Identity(
            dialect or DIALECTS["generic"], model or models[0].id, _GATEWAY_FIELDS, is_gateway=True
        )
    dialect = dialect or await _recognize(endpoint, models, model)
    name = model or dialect.default_model or _only_model(endpoint, models)
    if dialect.answers_any_name and models:
        name = _served_name(name, models, dialect)

    by_id = {listed.id: listed for listed in models}
    has_adapter = dialect.names_adapters and ":" in name and name not in by_id
    base, _, adapter = name.rpartition(":") if has_adapter else (name, "", "")
    entry = by_id.get(adapter or base)
    is_watched = dialect.watches_model or model is None
    return Identity(dialect, name, _sizes(by_id.get(base), dialect), entry if is_watched else None, adapter)


async def _recognize(endpoint: Endpoint, models: list[ListedModel], model: str | None) -> Dialect:
    entries = [listed for listed in models if listed.id == model] or models
    owner = entries[0].owned_by if entries else None
    if owner in _NAME_THEMSELVES:
        return DIALECTS[owner]
    if entries and entries[0].created and not owner and await _is_mlx(endpoint):
        return DIALECTS["mlx"]
    return DIALECTS["ollama" if await _is_ollama(endpoint) else "generic"]


def _only_model(endpoint: Endpoint, models: list[ListedModel]) -> str:
    if len(models) != 1:
        advice = f"Set model, or --model. {_names(models)}".strip()
        raise ConfigError(f"{endpoint.address.base} serves {len(models)} models. {advice}")
    return models[0].id


def _served_name(name: str, models: list[ListedModel], dialect: Dialect) -> str:
    """The name of what will really answer. The server takes any name, and records would carry a wrong one."""
    bases = [listed.id for listed in models if not listed.parent]
    if name in bases:
        return name
    if dialect.names_adapters:
        adapter = name.rpartition(":")[2]
        for listed in models:
            if listed.parent and listed.id == adapter:
                return f"{listed.parent}:{adapter}"
        if ":" in name or (len(models) > 1 and name != _ANY_BASE_MODEL):
            raise ConfigError(f"The server has no model or adapter {name!r:.200}. It has {_names(models)}.")
    if len(bases) != 1:
        return name
    logging.getLogger("forkpoint").warning("The server has only %s, which stands in for %s.", bases[0], name)
    return bases[0]


def _sizes(entry: ListedModel | None, dialect: Dialect) -> dict[str, Any]:
    sizes = {}
    if entry and entry.meta:
        sizes = {"vocabulary": entry.meta.n_vocab, "context": entry.meta.n_ctx}
    elif entry and dialect.watches_model:
        sizes = {"context": entry.max_model_len}
    return {name: size for name, size in sizes.items() if size}


def _names(models: list[ListedModel]) -> str:
    names = [listed.id for listed in models[:10]]
    return ", ".join([*names, "..."] if len(models) > 10 else names)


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


async def _is_mlx(endpoint: Endpoint) -> bool:
    """The request has no prompt, so every server refuses it."""
    try:
        await endpoint.call_once(f"{endpoint.address.base}/completions", dict[str, Any], {"logprobs": 1})
    except BackendError as error:
        return _MLX_REFUSAL in str(error)
    return False


async def _is_ollama(endpoint: Endpoint) -> bool:
    try:
        return "version" in await endpoint.call(f"{endpoint.address.root}/api/version", dict[str, Any])
    except BackendError:
        return False
