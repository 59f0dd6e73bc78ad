"""The sampler fields that front ends add to OpenAI's, as rules."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from forkpoint.client.specs import Part
from forkpoint.core.settings import NonNegative, Positive, Probability
from forkpoint.strategies import Sample

_SPELLINGS = {
    "repeat_penalty": "repetition_penalty",
    "rep_pen": "repetition_penalty",
    "typical": "typical_p",
    "typ_p": "typical_p",
    "nsigma": "top_n_sigma",
    "dynatemp": "dynamic_temperature",
    "dynatemp_min": "dynatemp_low",
    "min_temp": "dynatemp_low",
    "dynatemp_max": "dynatemp_high",
    "max_temp": "dynatemp_high",
    "dry_range": "dry_penalty_last_n",
}

# Fields that are not applied here, with the values at which they would do nothing.
_OFF: dict[tuple[Any, ...], str] = {
    (0, -1): """top_a mirostat mirostat_mode smoothing_factor epsilon_cutoff eta_cutoff
    penalty_alpha no_repeat_ngram_size min_tokens min_length
    ignore_eos ban_eos_token use_beam_search early_stopping temperature_last include_stop_str_in_output
    background echo""",
    (1,): """tfs tfs_z encoder_repetition_penalty length_penalty num_beams best_of guidance_scale do_sample
    skip_special_tokens add_bos_token""",
}
_NEUTRAL = {name: values for values, names in _OFF.items() for name in names.split()}
# These only tune a sampler that another field turns on.
_TUNING = ("mirostat_tau", "mirostat_eta", "smoothing_curve")
_BEFORE_THE_CUTS = ("dry", "top_n_sigma")
_PENALTY_RANGES = ("repeat_last_n", "rep_pen_range", "repetition_penalty_range")


class SamplerFields(msgspec.Struct):
    """Each is at a value that does nothing, or at the usual one of a sampler that another field turns on."""

    repetition_penalty: NonNegative = 1.0
    typical_p: Probability = 1.0
    top_n_sigma: float = 0.0
    dry_multiplier: NonNegative = 0.0
    dry_base: NonNegative = 1.75
    dry_allowed_length: int = 2
    dry_sequence_breakers: list[str] | str | None = None
    dry_penalty_last_n: int = 0
    xtc_probability: Probability = 0.0
    xtc_threshold: NonNegative = 0.1
    dynamic_temperature: bool | None = None
    dynatemp_range: NonNegative = 0.0
    dynatemp_low: NonNegative | None = None
    dynatemp_high: NonNegative | None = None
    dynatemp_exponent: Positive = 1.0

    @classmethod
    def split(cls, fields: Mapping[str, Any]) -> tuple[SamplerFields, list[str]]:
        """These fields, and the names of the others that could change the reply."""
        known = {}
        unknown = []
        for given, value in fields.items():
            name = _SPELLINGS.get(given, given)
            if name in cls.__struct_fields__:
                known[name] = value
            elif name not in _TUNING + _PENALTY_RANGES and value not in ("", [], {}, *_NEUTRAL.get(name, ())):
                unknown.append(given)
        samplers = msgspec.convert(known, cls, strict=False)
        # Both penalties look at the whole context.
        if samplers.dry_multiplier and samplers.dry_penalty_last_n > 0:
            unknown.append("dry_penalty_last_n")
        if samplers.has_penalty:
            unknown += [name for name in _PENALTY_RANGES if fields.get(name, 0) not in (0, -1)]
        return samplers, unknown

    @property
    def has_penalty(self) -> bool:
        return self.repetition_penalty not in (0, 1)

    def rules(self, temperature: float | None) -> list[dict[str, Any]]:
        """The specs of the rules that the fields turn on, in the order in which front ends apply them."""
        rules: list[dict[str, Any]] = []
        if self.dry_multiplier:
            dry = {"multiplier": self.dry_multiplier, "base": self.dry_base}
            rules.append({"name": "dry", **dry, "allowed_length": self.dry_allowed_length, **self._breakers})
        if self.top_n_sigma > 0:
            rules.append({"name": "top_n_sigma", "n": self.top_n_sigma})
        if 0 < self.typical_p < 1:
            rules.append({"name": "typical", "mass": self.typical_p})
        if self.xtc_probability and 0 < self.xtc_threshold <= 0.5:  # no two tokens are over a higher one
            rules.append(
                {"name": "xtc", "probability": self.xtc_probability, "threshold": self.xtc_threshold}
            )

        middle = 1.0 if temperature is None else temperature
        low = max(0.0, middle - self.dynatemp_range) if self.dynatemp_low is None else self.dynatemp_low
        high = middle + self.dynatemp_range if self.dynatemp_high is None else self.dynatemp_high
        if low != high and self.dynamic_temperature is not False:
            span = {"min_temperature": low, "max_temperature": high, "exponent": self.dynatemp_exponent}
            rules.append({"name": "dynamic_temperature", **span})
        return rules

    def joined(self, own: Sequence[Part], added: Sequence[Part]) -> list[Part]:
        """A strategy's own parts with the `added` rules, each of which replaces one of its name."""
        parts = [part for part in own if part.name not in {rule.name for rule in added}]
        if not (added or self.has_penalty):
            return parts
        # The request's temperature and cuts go to the first part that has them, and must precede the others.
        if not any("repetition_penalty" in part.fields() for part in parts):
            parts.append(Sample())
        if self.has_penalty:
            index = next(index for index, part in enumerate(parts) if "repetition_penalty" in part.fields())
            penalised: Any = parts[index]
            parts[index] = dataclasses.replace(penalised, repetition_penalty=self.repetition_penalty)
        before = [rule for rule in added if rule.name in _BEFORE_THE_CUTS]
        return [*before, *parts, *(rule for rule in added if rule.name not in _BEFORE_THE_CUTS)]

    @property
    def _breakers(self) -> dict[str, list[str]]:
        """Some front ends send the list as JSON text, with or without its brackets."""
        breakers = self.dry_sequence_breakers
        if isinstance(breakers, str):
            breakers = msgspec.json.decode(f"[{breakers.strip().strip('[]')}]", type=list[str])
        return {} if breakers is None else {"breakers": breakers}
