"""The sampler fields that front ends add to OpenAI's, as rules."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from forkpoint.client.specs import Part
from forkpoint.core.contracts.rule import Rule
from forkpoint.core.settings import NonNegative, Positive, Probability
from forkpoint.openai_api.foreign_fields import any_of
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
    "banned_tokens": "banned_strings",
    "thinking_budget_tokens": "thinking_token_budget",
    "reasoning_budget_tokens": "thinking_token_budget",
}

# Fields that are not applied here, with the values at which they would do nothing.
_OFF: dict[tuple[Any, ...], str] = {
    (0, -1): """top_a mirostat mirostat_mode smoothing_factor epsilon_cutoff eta_cutoff
    penalty_alpha no_repeat_ngram_size min_tokens min_length
    ignore_eos ban_eos_token use_beam_search early_stopping temperature_last background echo
    min_keep n_indent n_keep adaptive_target t_max_predict_ms bypass_eos render_special add_special_tokens
    grammar_lazy grammar_retain_state post_sampling_probs return_tokens_as_token_ids""",
    (1,): """tfs tfs_z encoder_repetition_penalty length_penalty num_beams best_of guidance_scale do_sample
    skip_special_tokens add_bos_token rep_pen_slope
    separate_reasoning stream_reasoning include_reasoning spaces_between_special_tokens""",
}
_NEUTRAL = {name: values for values, names in _OFF.items() for name in names.split()}
# These only tune a sampler that another field turns on.
_TUNING = ("mirostat_tau", "mirostat_eta", "smoothing_curve", "adaptive_decay")
_BEFORE_THE_CUTS = ("dry", "top_n_sigma")
_BESIDE_THEIR_KIND = ("ban", "constrain", "loop_guard")  # a request adds to these, and does not lift them
_PROSE = ["thinking", "answer"]  # a front end's list is for prose, and would damage a call
_PENALTY_RANGES = ("repeat_last_n", "rep_pen_range", "repetition_penalty_range")


class SamplerFields(msgspec.Struct):
    """The sampler fields. Each default is neutral, or is the usual value once another field turns it on."""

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
    banned_strings: list[str] = []
    bad_words: list[str] = []
    regex: str = ""
    choice: list[str] = []
    thinking_token_budget: int = -1
    repetition_detection: dict[str, int] = {}

    @classmethod
    def split(cls, fields: Mapping[str, Any]) -> tuple[SamplerFields, list[str]]:
        """Return the sampler fields, and the names of the unknown fields that could change the reply."""
        known = {}
        unknown = []
        for given, value in fields.items():
            name = _SPELLINGS.get(given, given)
            if name in cls.__struct_fields__:
                known[name] = value
            elif name not in _TUNING + _PENALTY_RANGES and value not in ("", [], {}, *_NEUTRAL.get(name, ())):
                unknown.append(given)
        samplers = msgspec.convert(known, cls, strict=False)
        if fields.get("repeat_last_n") == 0:  # which turns llama.cpp's penalty off
            samplers.repetition_penalty = 1.0
        # Both penalties look at the whole context.
        if samplers.dry_multiplier and samplers.dry_penalty_last_n > 0:
            unknown.append("dry_penalty_last_n")
        if samplers.has_penalty:
            unknown += [name for name in _PENALTY_RANGES if fields.get(name, 0) not in (0, -1)]
        return samplers, unknown

    @property
    def has_penalty(self) -> bool:
        return self.repetition_penalty not in (0, 1)

    def rules(self, temperature: float | None) -> dict[str, dict[str, Any]]:
        """The spec of each rule that a field turns on, by that field, in the order of front ends."""
        return self._samplers(temperature) | self._text_rules()

    def _samplers(self, temperature: float | None) -> dict[str, dict[str, Any]]:
        rules: dict[str, dict[str, Any]] = {}
        if self.dry_multiplier:
            dry = {"multiplier": self.dry_multiplier, "base": self.dry_base, **self._breakers}
            rules["dry_multiplier"] = {"name": "dry", "allowed_length": self.dry_allowed_length, **dry}
        if self.top_n_sigma > 0:
            rules["top_n_sigma"] = {"name": "top_n_sigma", "n": self.top_n_sigma}
        if 0 < self.typical_p < 1:
            rules["typical_p"] = {"name": "typical", "mass": self.typical_p}
        if self.xtc_probability and 0 < self.xtc_threshold <= 0.5:  # no two tokens are over a higher one
            xtc = {"probability": self.xtc_probability, "threshold": self.xtc_threshold}
            rules["xtc_probability"] = {"name": "xtc", **xtc}

        middle = 1.0 if temperature is None else temperature
        low = max(0.0, middle - self.dynatemp_range) if self.dynatemp_low is None else self.dynatemp_low
        high = middle + self.dynatemp_range if self.dynatemp_high is None else self.dynatemp_high
        if low != high and self.dynamic_temperature is not False:
            span = {"min_temperature": low, "max_temperature": high, "exponent": self.dynatemp_exponent}
            rules["dynamic_temperature"] = {"name": "dynamic_temperature", **span}
        return rules

    def _text_rules(self) -> dict[str, dict[str, Any]]:
        rules: dict[str, dict[str, Any]] = {}
        # KoboldCpp finds a string anywhere and in any case. vLLM finds a word as it is spelled.
        ban = {"name": "ban", "literal": True, "where": _PROSE}
        if strings := [text for text in self.banned_strings if text.strip(" ")]:
            rules["banned_strings"] = {**ban, "phrases": strings, "whole_words": False}
        if words := [word for text in self.bad_words if (word := text.strip(" "))]:
            rules["bad_words"] = {**ban, "phrases": words, "ignore_case": False}
        if self.regex:
            rules["regex"] = {"name": "constrain", "regex": self.regex}
        if self.choice:
            rules["choice"] = {"name": "constrain", "regex": any_of(self.choice)}
        if self.thinking_token_budget >= 0:
            rules["thinking_token_budget"] = {"name": "think", "max_tokens": self.thinking_token_budget}
        if self.repetition_detection.get("max_pattern_size"):  # vLLM ends the reply at the first loop
            copies = min(max(self.repetition_detection.get("min_count", 0), 2), 64)
            rules["repetition_detection"] = {"name": "loop_guard", "copies": copies, "max_escapes": 0}
        return rules

    def joined(self, own: Sequence[Part], added: Collection[Part]) -> list[Part]:
        """A strategy's own parts with the `added` rules. A sampler replaces the one of its name."""
        replaced = {rule.name for rule in added if rule.name not in _BESIDE_THEIR_KIND}
        parts = [part for part in own if part.name not in replaced]
        reshapes = self.has_penalty or any(isinstance(it, Rule) and it.uses("reshape") for it in added)
        # The request's temperature and cuts go to the first part that has them, and must precede the others.
        if reshapes and not any("repetition_penalty" in part.fields() for part in parts):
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
