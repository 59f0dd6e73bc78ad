"""Avoid the obvious word, and go back when lost. After `backtrack_sampler`'s creative writing strategy.

It disagrees with a server at about every second token, so its home is the local backend.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import Rule
from forkpoint.core.contracts.run import Force, Rewind, Run
from forkpoint.core.sampling.distribution import Distribution, Sampling
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.settings import Count, Mass, Natural, NonNegative, Probability


class Checkpoint(NamedTuple):
    position: int
    token: Token


class Offer(NamedTuple):
    """What one step put up for the draw."""

    likeliest: Token
    to_restore: Token
    flat: bool


@dataclass(slots=True)
class CreativeState:
    checkpoint: Checkpoint | None = None
    restoring: bool = False
    offer: Offer | None = None


@dataclass(frozen=True, kw_only=True)
class Creative(Rule[CreativeState]):
    """Never the likeliest token; back to the last gamble when the model loses its way."""

    name = "creative"

    top_p_flat: Mass = 0.65
    top_k_threshold_flat: Count = 9
    eos_penalty: Probability = 0.8
    temperature: NonNegative = 1.0
    top_k: Natural = 50
    restore: Literal["second", "top"] = "second"

    @property
    def needs(self) -> Needs:
        return Needs(ranks=self.top_k + 1 if self.top_k else ALL, prefill=True)

    @property
    def draft_hint(self) -> Sampling:
        # A server cannot be told to skip its favourite. A hot draft at least picks it less often.
        return Sampling(temperature=1.5 * self.temperature, top_k=self.top_k)

    def start(self) -> CreativeState:
        return CreativeState()

    def force(self, step: Step, run: Run[CreativeState]) -> Force | None:
        state = run.state
        return Force(state.checkpoint.token) if state.restoring and state.checkpoint else None

    def reshape(self, distribution: Distribution, step: Step, run: Run[CreativeState]) -> Distribution:
        top = distribution.likeliest
        rest = distribution if top.is_end else distribution.without(top)
        rest = rest.temperature(self.temperature).top_k(self.top_k)
        flat = rest.nucleus_size(self.top_p_flat) >= self.top_k_threshold_flat
        rest = rest.scale(lambda token: token.is_end, self.eos_penalty)
        if rest.is_empty:
            rest = distribution.top_k(1)
        run.state.offer = Offer(rest.likeliest, top if self.restore == "top" else rest.likeliest, flat)
        return rest

    def review(self, kept: Kept, run: Run[CreativeState]) -> Rewind | None:
        state = run.state
        offer = state.offer
        state.offer = None
        if state.restoring:
            state.restoring = False
            state.checkpoint = None
            return None
        if offer is None:  # another rule forced this token, or the backend gave no choice
            return None
        if kept.token != offer.likeliest:
            state.checkpoint = Checkpoint(run.position - 1, offer.to_restore)
        checkpoint = state.checkpoint
        if offer.flat and checkpoint and checkpoint.position >= run.final:  # a fork makes its start final
            return Rewind(checkpoint.position)
        return None

    def rewound(self, position: int, own: bool, run: Run[CreativeState]) -> None:
        state = run.state
        state.restoring = own
        state.offer = None
        if not own and state.checkpoint and state.checkpoint.position >= position:
            state.checkpoint = None

    def reach(self, position: int, run: Run[CreativeState]) -> int:
        checkpoint = run.state.checkpoint
        return min(position, checkpoint.position) if checkpoint else position
