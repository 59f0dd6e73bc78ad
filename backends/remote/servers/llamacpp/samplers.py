"""A chain of samplers as llama.cpp's own, where its definitions are Forkpoint's (src/llama-sampler.cpp)."""

from collections.abc import Sequence
from typing import Any

from forkpoint.backends.remote.wire.request import DraftRequest
from forkpoint.core.sampling.samplers import Sampler

_NO_SEED = 0xFFFFFFFF
_STAGES = {
    "repetition_penalty": "penalties",
    "temperature": "temperature",
    "dynamic_temperature": "temperature",
    "min_p": "min_p",
    "top_k": "top_k",
    "top_p": "top_p",
    "typical": "typ_p",
    "top_n_sigma": "top_n_sigma",
    "xtc": "xtc",
    "dry": "dry",
}
# After another stage a probability may be 0 in float32, which makes an entropy or a deviation NaN.
_ONLY_FIRST = {"typical", "top_n_sigma"}
# It matches a longer breaker across tokens, and any breaker within the name of a control token.
_BREAKERS = frozenset("\n\t!\"#$%&'()*+,.:;=?@\\^`{}~")


def runs(chain: Sequence[Sampler]) -> bool:
    names = [sampler.name for sampler in chain]
    stages = [_STAGES.get(name) for name in names]
    if None in stages or len(set(stages)) < len(stages):  # each stage has one set of fields
        return False
    if _ONLY_FIRST & set(names[1:]):
        return False
    if {"top_n_sigma", "dynamic_temperature"} <= set(names):  # it would count the tokens that were cut
        return False
    for name, settings in chain:
        if name == "dry":
            breakers = set(settings["breakers"])
            return bool(breakers) and breakers <= _BREAKERS and settings.get("include_prompt", True)
    return True


def fields(chain: Sequence[Sampler], context_length: int) -> dict[str, Any]:
    """The request's fields for a chain of samplers. A stage that `samplers` does not list is off."""
    body: dict[str, Any] = {"samplers": [_STAGES[sampler.name] for sampler in chain], "min_keep": 0}
    for sampler in chain:
        body |= _fields_of(sampler, context_length)
    return body


def tosses_coin(chain: Sequence[Sampler]) -> bool:
    """Whether the chain has a random xtc. A seed gives llama.cpp's xtc and its draw the same numbers."""
    return any(name == "xtc" and 0 < settings["probability"] < 1 for name, settings in chain)


def seed_for(request: DraftRequest) -> int:
    return _NO_SEED if tosses_coin(request.samplers) and not request.is_seeded else request.seed


def _fields_of(sampler: Sampler, context_length: int) -> dict[str, Any]:
    settings = sampler.settings
    match sampler.name:
        case "repetition_penalty":
            return {"repeat_penalty": settings["repetition_penalty"], "repeat_last_n": context_length}
        case "typical":
            return {"typical_p": settings["mass"]}
        case "top_n_sigma":
            return {"top_n_sigma": settings["n"]}
        case "xtc":
            return {"xtc_threshold": settings["threshold"], "xtc_probability": settings["probability"]}
        case "dynamic_temperature":
            return {
                "temperature": (settings["high"] + settings["low"]) / 2,
                "dynatemp_range": (settings["high"] - settings["low"]) / 2,
                "dynatemp_exponent": settings["exponent"],
            }
        case "dry":
            return {
                "dry_multiplier": settings["multiplier"],
                "dry_base": settings["base"],
                "dry_allowed_length": settings["allowed_length"],
                "dry_sequence_breakers": settings["breakers"],
                "dry_penalty_last_n": context_length,
            }
    return dict(settings)
