"""Sampling steered by uncertainty, after optillm's entropy decoding and entropix.

The entropy H and varentropy V of the model's raw distribution pick one of five regimes. The last
layer's attention tunes it, where the backend has attention; elsewhere those signals are 0.
"""

from dataclasses import dataclass, replace
from typing import Literal

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import Rule
from forkpoint.core.contracts.run import Force, Run
from forkpoint.core.sampling.distribution import Distribution, Sampling
from forkpoint.core.sampling.step import Attention, Step
from forkpoint.core.settings import Count, Mass, NonNegative, Probability, Text

Regime = Literal["confident", "clarify", "explore", "uncertain", "adaptive"]

_NO_ATTENTION = Attention()


@dataclass(frozen=True, kw_only=True)
class Entropy(Rule[None]):
    """Greedy when the model is sure, and hotter the more it is in doubt."""

    name = "entropy"
    plain_text = ("clarify",)

    temperature: NonNegative = 0.666
    top_p: Mass = 0.90
    top_k: Count = 27
    min_p: Probability = 0.03
    attention: bool = True
    clarify: Text = " ..."
    draws: Count = 5

    # Thresholds, in bits and bits squared.
    low_entropy: NonNegative = 0.1
    medium_entropy: NonNegative = 3.0
    high_entropy: NonNegative = 5.0
    low_varentropy: NonNegative = 0.1
    high_varentropy: NonNegative = 5.0

    # Coefficients, named regime_setting or regime_setting_signal.
    clarify_temperature: NonNegative = 1.3
    clarify_temperature_attention: NonNegative = 0.2
    explore_temperature: NonNegative = 1.2
    explore_temperature_interaction: NonNegative = 0.3
    explore_top_k_agreement: NonNegative = 0.5
    uncertain_temperature: NonNegative = 2.0
    uncertain_temperature_attention: NonNegative = 0.5
    uncertain_top_p_attention: NonNegative = 0.2
    adaptive_temperature_uncertainty: NonNegative = 0.3
    adaptive_temperature_attention: NonNegative = 0.2
    adaptive_temperature_agreement: Probability = 0.2
    adaptive_top_p_attention: NonNegative = 0.1
    adaptive_top_k_interaction: NonNegative = 0.3
    adaptive_top_k_agreement: NonNegative = 0.2
    adaptive_min_p_uncertainty: NonNegative = 0.5

    @property
    def needs(self) -> Needs:
        # Attention can raise top-k to 100, but a backend that has attention lists more than that anyway.
        widest = max(5, int(self.top_k * (1 + self.explore_top_k_agreement)))
        return Needs(ranks=widest, prefill=True, attention=self.attention)

    @property
    def draft_hint(self) -> Sampling:
        # Exact for about a third of all steps, and the best single compromise for the rest.
        return replace(self.sampling("explore", 0, _NO_ATTENTION), top_k=self.top_k)

    def regime(self, entropy: float, varentropy: float) -> Regime:
        if entropy < self.low_entropy and varentropy < self.low_varentropy:
            return "confident"
        if entropy > self.medium_entropy and varentropy < self.low_varentropy:
            return "clarify"
        if entropy < self.high_entropy and varentropy > self.high_varentropy:
            return "explore"
        if entropy > self.high_entropy and varentropy > self.high_varentropy:
            return "uncertain"
        return "adaptive"

    def sampling(self, regime: Regime, uncertainty: float, a: Attention) -> Sampling:
        """The settings of a regime. `uncertainty` is H + V."""
        temperature = self.temperature
        top_p = self.top_p
        top_k = self.top_k
        min_p = self.min_p
        match regime:
            case "confident":
                temperature = 0
            case "clarify":
                heat = self.clarify_temperature + self.clarify_temperature_attention * a.entropy
                temperature = min(1.5, temperature * heat)
            case "explore":
                heat = self.explore_temperature + self.explore_temperature_interaction * a.interaction
                temperature = min(1.5, temperature * heat)
                top_k = max(5, int(top_k * (1 + self.explore_top_k_agreement * (1 - a.agreement))))
            case "uncertain":
                heat = self.uncertain_temperature + self.uncertain_temperature_attention * a.varentropy
                temperature = max(2.0, temperature * heat)
                top_p = max(0.5, top_p - self.uncertain_top_p_attention * a.entropy)
            case "adaptive":
                temperature *= (
                    1
                    + self.adaptive_temperature_uncertainty * uncertainty
                    + self.adaptive_temperature_attention * (a.entropy + a.varentropy)
                    - self.adaptive_temperature_agreement * a.agreement
                )
                top_p = _clamp(top_p * (1 + self.adaptive_top_p_attention * a.varentropy), 0.1, 1)
                spread = self.adaptive_top_k_interaction * a.interaction
                spread -= self.adaptive_top_k_agreement * a.agreement
                top_k = round(_clamp(top_k * (1 + spread), 1, 100))
                min_p = _clamp(min_p * (1 - self.adaptive_min_p_uncertainty * uncertainty), 0.01, 0.5)
        return Sampling(temperature=temperature, min_p=min_p, top_k=top_k, top_p=top_p)

    def force(self, step: Step, run: Run[None]) -> Force | None:
        regime = self.regime(step.entropy, step.varentropy)
        run.label("regime", regime)
        return Force(self.clarify) if regime == "clarify" and not self._just_clarified(run) else None

    def reshape(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        entropy = step.entropy
        varentropy = step.varentropy
        regime = self.regime(entropy, varentropy)
        attention = step.attention if self.attention and step.attention else _NO_ATTENTION
        shaped = self.sampling(regime, entropy + varentropy, attention).apply(distribution)
        return shaped.best_of(self.draws) if regime == "adaptive" else shaped

    def _just_clarified(self, run: Run[None]) -> bool:
        return run.text.endswith(self.clarify.encode()) and run.tokens[-1].origin == "inserted"


def _clamp(value: float, low: float, high: float) -> float:
    return max(low, min(value, high))
