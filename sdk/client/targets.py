"""From what a user passes to `connect` to a backend. Arguments beat variables, which beat the file."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from forkpoint.backends.redaction import without_keys
from forkpoint.client import config, specs
from forkpoint.client.config import Config, Profile, variable
from forkpoint.core.contracts.backend import Backend
from forkpoint.core.errors import ConfigError, unknown_name_error

if TYPE_CHECKING:
    from openai import AsyncOpenAI

_FORMS = "A backend is a URL such as http://localhost:8000/v1, local:MODEL, tinker:MODEL, or a profile."
_NO_PROFILE = Profile("")


class SamplingClient(Protocol):
    """Tinker's, whose package need not be installed."""

    def get_base_model(self) -> str: ...


Target: TypeAlias = "str | AsyncOpenAI | Backend | SamplingClient | None"


@dataclass(frozen=True, slots=True)
class Recipe:
    """Everything that is needed to build a backend, in this process or in another."""

    backend: str
    settings: Mapping[str, Any] = field(repr=False)
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, profile: Profile, api_key: str | None = None, **overrides: Any) -> Recipe:
        settings = {**profile.settings, **_named_model(profile), **overrides}
        is_local = _scheme(profile.backend) == "local"
        return cls(profile.backend, settings, None if is_local else api_key or _profile_key(profile))

    @property
    def is_local(self) -> bool:
        return _scheme(self.backend) == "local"

    def for_one_of(self, workers: int) -> Recipe:
        """Return this recipe with an equal share of the backend's limits, for one of several processes."""
        if workers == 1:
            return self
        if self.is_local:
            raise ConfigError(
                "Each worker would load its own copy of the local model, and batch less. Use one worker, or "
                "serve the model with vLLM or llama.cpp."
            )
        settings = getattr(self.build(), "settings", None)
        shares: dict[str, float] = {}
        for name in ("requests_per_minute", "tokens_per_minute"):
            if rate := getattr(settings, name, None):
                shares[name] = rate / workers
        if concurrency := getattr(settings, "max_concurrency", None):
            if concurrency < workers:
                raise ConfigError(
                    f"{workers} workers cannot share a max_concurrency of {concurrency}. Raise it."
                )
            shares["max_concurrency"] = concurrency // workers
        return replace(self, settings={**self.settings, **shares})

    def build(self) -> Backend:
        scheme = _scheme(self.backend)
        settings = self.settings
        key = self.api_key
        if scheme == "local":
            from forkpoint.backends.local import LocalBackend

            return LocalBackend(**settings)
        if scheme == "tinker":
            from forkpoint.backends.tinker import TinkerBackend

            return TinkerBackend(**{"model": "", **settings}, api_key=key)
        if scheme in ("http", "https"):
            from forkpoint.backends.remote import RemoteBackend

            return RemoteBackend(self.backend, api_key=key, **settings)
        if scheme in specs.plugins("forkpoint.backends"):
            make = specs.load_plugin("forkpoint.backends", scheme)
            backend: Backend = make(self.backend.partition(":")[2], api_key=key, **settings)
            return backend
        # What follows the colon is not repeated: it may be a password.
        shown = f"{scheme}:" if ":" in self.backend else self.backend
        hint = without_keys(_hint(self.backend))
        raise ConfigError(f"Unknown kind of backend {without_keys(shown)!r:.60}.{hint} {_FORMS}")


@dataclass(frozen=True, slots=True)
class Resolved:
    backend: Backend
    profile: Profile = _NO_PROFILE
    recipe: Recipe | None = None
    """How to build the backend again. It is None if the backend was passed in as an object."""


def resolve(
    target: object,
    api_key: str | None,
    config_path: str | os.PathLike[str] | None,
    settings: Mapping[str, Any],
    has_strategy: bool,
) -> Resolved:
    if api_key is not None and not isinstance(api_key, str):
        raise ConfigError(f"api_key must be a string, not {type(api_key).__name__}.")
    if isinstance(target, Backend):
        if settings or api_key:
            raise ConfigError("A backend object is already set up. Give the settings to its constructor.")
        return Resolved(target)
    if "openai" in sys.modules and isinstance(target, sys.modules["openai"].AsyncOpenAI):
        from forkpoint.backends.remote import RemoteBackend

        return Resolved(RemoteBackend(target, api_key=api_key, **{**_model_variable(), **settings}))
    if "tinker" in sys.modules and isinstance(target, sys.modules["tinker"].SamplingClient):
        from forkpoint.backends.tinker import TinkerBackend

        return Resolved(TinkerBackend(target, api_key=api_key, **settings))
    if not isinstance(target, str | None):
        raise ConfigError(f"Cannot connect to a {type(target).__name__}. {_FORMS} An AsyncOpenAI works too.")

    name = (target or "").strip() or variable("FORKPOINT_BACKEND")
    # A URL needs no file, so a broken one that merely lies in the folder must not get in its way.
    file = config.load(config_path) if config_path or not name or ":" not in name else Config()
    profile = _profile(name or file.default, file)
    if profile not in file.profiles.values() and not has_strategy and (config_path or not target):
        _warn_if_a_strategy_is_lost(config_path)
    # A model in the target is an argument, unless the target came from the file.
    if profile in file.profiles.values() or not _named_model(profile):
        settings = {**_model_variable(), **settings}
    recipe = Recipe.of(profile, api_key or _key_variable(profile.backend), **settings)
    return Resolved(recipe.build(), profile, recipe)


def _warn_if_a_strategy_is_lost(config_path: str | os.PathLike[str] | None) -> None:
    """A backend that stands in for the default profile replaces all of it, which is easy to miss."""
    with suppress(ConfigError):
        file = config.load(config_path)
        if file.default and file.profiles[file.default].strategy:
            logging.getLogger("forkpoint").warning(
                "The backend replaces the whole profile %r, so its strategy is not used. To keep that, "
                "change the profile's backend instead.",
                file.default,
            )


def _profile(name: str | None, file: Config) -> Profile:
    if name is None:
        if file.profiles:
            choices = ", ".join(file.profiles)
            raise ConfigError(f'The config has no default = "...". Add it, or name a profile: {choices}.')
        return Profile("local:")
    if name in file.profiles:
        return file.profiles[name]
    if ":" in name:
        return Profile(name)
    raise ConfigError(
        without_keys(f"{unknown_name_error('profile', name, file.profiles)}{_hint(name)} {_FORMS}")
    )


def _hint(name: str) -> str:
    if re.fullmatch(r"[\w.-]+:\d+(/[\w/]*)?", name):
        return f" For a server, write http://{name}."
    return f" For a Hugging Face model, write local:{name}." if re.fullmatch(r"[\w-]+/[\w.-]+", name) else ""


def _scheme(backend: str) -> str:
    return backend.partition(":")[0].lower()


def _named_model(profile: Profile) -> dict[str, str]:
    scheme = _scheme(profile.backend)
    name = profile.backend.partition(":")[2].strip()
    if scheme == "tinker" and name.startswith("//"):  # the target is itself a path of weights
        name = f"tinker:{name}"
    return {"model": name} if scheme in ("local", "tinker") and name else {}


def _model_variable() -> dict[str, str]:
    return {"model": model} if (model := variable("FORKPOINT_MODEL")) else {}


def _key_variable(url: str) -> str | None:
    """The key in FORKPOINT_API_KEY, unless FORKPOINT_BACKEND shows that it is meant for another server."""
    meant_for = variable("FORKPOINT_BACKEND") or ""
    elsewhere = "://" in meant_for and meant_for.lower().split("/")[:3] != url.lower().split("/")[:3]
    return None if elsewhere else variable("FORKPOINT_API_KEY")


def _profile_key(profile: Profile) -> str | None:
    name = profile.api_key_env
    if name and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ConfigError("api_key_env takes the name of an environment variable, not the key itself.")
    if name and not variable(name):
        shown = name if name.isupper() else "that it names"
        raise ConfigError(f"The profile has api_key_env, but the variable {shown} is not set. Export it.")
    return variable(name) if name else None
