"""What a backend knows about the next token."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec
import numpy as np

from forkpoint.core.fidelity import Code
from forkpoint.core.sampling.calls import ToolCall
from forkpoint.core.sampling.distribution import Distribution, Sampling, dot, in_rank_order, read_only
from forkpoint.core.sampling.kept import SamplingMask
from forkpoint.core.sampling.ranked import LONGEST, RankedDistribution
from forkpoint.core.sampling.rng import Floats
from forkpoint.core.sampling.tail import Tail
from forkpoint.core.sampling.tokens import Channel, Token

ALL = 2**31
"""The number of ranks that stands for the whole vocabulary."""

TYPICAL_VOCABULARY = 128_000
"""The vocabulary size to assume if a server states none. The tail depends on it only logarithmically."""

ESTIMATED_RANKS = 256
"""How far the tail is spelled out for a rule that reads the whole vocabulary."""

_NO_LOGPROBS: Floats = read_only(np.empty(0))
_ROUNDING_MASS = 1e-7  # servers sum in float32
_LN2 = math.log(2)


class Attention(NamedTuple):
    """Statistics of the last layer's attention from the newest token, A[head, position]."""

    entropy: float = 0.0
    """Mean over heads of each head's entropy, in bits."""
    varentropy: float = 0.0
    """Population variance of those entropies."""
    agreement: float = 0.0
    """Mean of |A − its mean over heads|."""
    interaction: float = 0.0
    """Mean of |ln max(A, 1e-10)|."""


class Draft(NamedTuple):
    """A token that the backend has already drawn."""

    token: Token
    logprob: float | None = None
    rank: int | None = None
    """The drafted token's index in the window, if the window lists it."""
    sampling: Sampling | None = None
    """The settings that it was drawn with, if all of them are known."""
    behavior_logprob: float | None = None
    """ln q(token), if the backend computed it."""
    is_forced: bool = False
    """Whether a grammar left no choice about it."""
    is_constrained: bool = False
    """Whether the backend drew it under the grammar of `Ask.constraint`."""
    sampling_mask: SamplingMask | None = None
    """The ids that it was drawn from, if the backend knows them and `Ledger.sampling_masks` asks for them."""
    is_exact: bool = False
    """Whether the backend's samplers are the built-in rules to the letter, and so need no correction."""


@dataclass(slots=True)
class Step:
    """A window of the likeliest next tokens, with raw logprobs in falling order, and perhaps a draft.

    A step without a window is just its draft: a piece of text that cannot be steered.
    """

    tokens: Sequence[Token] = ()
    logprobs: Floats = field(default_factory=lambda: _NO_LOGPROBS)
    draft: Draft | None = None
    channel: Channel = "answer"
    vocabulary: int = TYPICAL_VOCABULARY
    moments: tuple[float, float] | None = None
    """Entropy and varentropy. A backend sets them if it has them exactly."""
    attention: Attention | None = None
    logit_offset: float | None = None
    """logit − logprob, if the backend sees logits."""
    withheld: Code = "no_logprobs"
    """Why there is no window, if there is none."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The parts of calls that the draft spells."""
    decode: Callable[[], Step] | None = None
    """Returns this step with its window, if the backend has left that undecoded. See `Ask.reads_windows`."""

    estimated: bool = field(default=False, init=False)
    """Whether someone has read an entropy that rests on the tail."""
    unlisted_mass: float = field(init=False)
    _probabilities: Floats | None = field(default=None, init=False, repr=False)
    _short: list[float] | None = field(default=None, init=False, repr=False)
    """The probabilities of a short window. On so few values, a list is faster than numpy."""
    _tail: Tail | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.logprobs is _NO_LOGPROBS:
            self._short = []
            self.unlisted_mass = 1.0
            return
        self.logprobs = read_only(self.logprobs)
        if len(self.logprobs) <= LONGEST:
            self._short = list(map(math.exp, self.logprobs.tolist()))
            rest = 1.0 - sum(self._short)
        else:
            rest = 1.0 - float(self.probabilities.sum())
        self.unlisted_mass = rest if rest > _ROUNDING_MASS and len(self.tokens) < self.vocabulary else 0.0

    @property
    def probabilities(self) -> Floats:
        if self._probabilities is None:
            self._probabilities = read_only(np.exp(self.logprobs))
        return self._probabilities

    @property
    def entropy(self) -> float:
        """H = Σ p·s with s = −log2 p, over the whole vocabulary."""
        return (self.moments or self._estimate_moments())[0]

    @property
    def varentropy(self) -> float:
        """V = Σ p·(s − H)²."""
        return (self.moments or self._estimate_moments())[1]

    def distribution(self, ranks: int = 0) -> Distribution:
        """The model's distribution over `ranks` ranks, estimating those that are not listed.

        At least one estimate follows a partial window, so that a rule which reaches past the
        window always puts weight there, and is found out.
        """
        listed = len(self.tokens)
        size = max(min(ranks, self.vocabulary), listed + 1) if self.unlisted_mass else listed
        if self._short is not None:
            estimate_rest = self._estimate_ranks if self.unlisted_mass else None
            return RankedDistribution(self.tokens, self._short, size, estimate_rest)
        weights = self.probabilities
        if self.unlisted_mass:
            weights = np.concatenate((weights, self._estimate_ranks(size)))
        return Distribution(self.tokens, weights, in_rank_order(size))

    def with_lumped_tail(self) -> Distribution:
        """The model's distribution without any estimate: one last weight stands for all unlisted tokens."""
        return Distribution(self.tokens, np.append(self.probabilities, self.unlisted_mass))

    def logprob_of(self, token: Token) -> float | None:
        return float(self.logprobs[self.tokens.index(token)]) if token in self.tokens else None

    def lacks(self, ranks: int) -> bool:
        """Whether some of the `ranks` likeliest tokens are not listed."""
        return self.unlisted_mass > 0 and len(self.tokens) < ranks

    def decoded(self) -> Step:
        """Return this step with its window decoded, if the window was left undecoded."""
        return self.decode() if self.decode else self

    def with_draft(self, draft: Draft | None) -> Step:
        """Return this window with the draft of another step at the same position."""
        if draft is not None:
            listed = msgspec.structs.replace(draft.token, rest_of_character=b"")
            draft = draft._replace(rank=self.tokens.index(listed) if listed in self.tokens else None)
        return replace(self, draft=draft, moments=None if self.estimated else self.moments)

    def with_candidate(self, token: Token) -> Step:
        """Return this step with an unlisted token at the end of its window, so that a rule can exclude it."""
        if self.draft and self.draft.token == token and self.draft.logprob is not None:
            logprob = self.draft.logprob
        else:
            logprob = self.logprobs[-1] if self.tokens else 0.0  # the most that it can be
        longer = replace(self, tokens=[*self.tokens, token], logprobs=np.append(self.logprobs, logprob))
        # The added logprob may be a guess, so an entropy must not look more certain for it.
        longer.unlisted_mass = self.unlisted_mass
        longer.estimated = self.estimated
        if not self.unlisted_mass:
            longer.moments = (self.entropy, self.varentropy)
        return longer

    def without_draft(self) -> Step:
        return self.decoded().with_draft(None)

    def _estimate_ranks(self, last_rank: int) -> Floats:
        return self._fit_tail().probabilities(last_rank)

    def _fit_tail(self) -> Tail:
        if self._tail is None:
            last = self.logprobs.item(-1)
            self._tail = Tail.fit(len(self.tokens), last, self.unlisted_mass, self.vocabulary)
        return self._tail

    def _estimate_moments(self) -> tuple[float, float]:
        if self._short is None:
            weighted = self.probabilities * self.logprobs
            first = -float(weighted.sum())
            second = dot(weighted, self.logprobs)
        else:
            first = second = 0.0
            for probability, logprob in zip(self._short, self.logprobs.tolist(), strict=True):
                first -= probability * logprob
                second += probability * logprob * logprob
        if self.unlisted_mass:
            tail = self._fit_tail()
            first += self.unlisted_mass * tail.surprisal_mean
            second += self.unlisted_mass * (tail.surprisal_variance + tail.surprisal_mean**2)
            self.estimated = True
        self.moments = first / _LN2, max(0.0, second - first**2) / _LN2**2
        return self.moments
