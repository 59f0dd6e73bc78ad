"""Holding a draft to a grammar that the service does not know."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forkpoint.core.contracts.backend import Ask
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.sampling.distribution import NEUTRAL, Distribution
from forkpoint.core.sampling.masks import mask_of_ids, mask_of_target
from forkpoint.core.sampling.rng import Floats
from forkpoint.core.sampling.step import Draft, Step
from forkpoint.core.sampling.tokens import Token


def within_grammar(
    step: Step, allowed: NDArray[np.bool_], vocabulary: Sequence[Token], ask: Ask, ledger: Ledger
) -> Draft:
    """The step's draft if the grammar allows it, and else a draw from the listed tokens that it does allow.

    Were all of those listed, the two cases together would give the model's distribution under the grammar.
    """

    def is_allowed(token: Token) -> bool:
        return token.id is not None and token.id < len(allowed) and bool(allowed[token.id])

    assert step.draft is not None
    sampling = ask.sampling or NEUTRAL
    listed = np.array([is_allowed(token) for token in step.tokens], dtype=np.bool_)
    choices = np.flatnonzero(allowed).tolist()

    def constrained(draft: Draft) -> Draft:
        """Return the draft with its logprob under the grammar, if that is known."""
        if len(choices) == 1:
            return draft._replace(behavior_logprob=0.0, is_forced=True, sampling_mask=mask_of_ids(choices))
        # A cut such as top-k would fall elsewhere in the two cases.
        if len(choices) > listed.sum() or draft.rank is None or not sampling.changed() <= {"temperature"}:
            return draft._replace(behavior_logprob=None)
        return draft._replace(
            behavior_logprob=math.log(weights()[draft.rank]), sampling_mask=mask_of_target(weights(), step)
        )

    def weights() -> Floats:
        return sampling.apply(Distribution(step.tokens, step.probabilities * listed)).probabilities

    if is_allowed(step.draft.token):
        return constrained(step.draft)

    has_likeliest = sampling.temperature == 0 and listed.any()
    if len(choices) > max(1, listed.sum()) and not has_likeliest:
        ledger.note(
            "partial_window", "The model strayed from the grammar, which allows tokens that were not listed."
        )
    if not listed.any():
        # Nothing is known of the model's wishes, so head for the end.
        return constrained(Draft(min((vocabulary[id] for id in choices), key=_distance_from_end)))
    rank = ask.rng.pick(weights())
    return constrained(Draft(step.tokens[rank], float(step.logprobs[rank]), rank))


def _distance_from_end(token: Token) -> int:
    if token.is_end or token.bytes in (b'"', b"]", b"}"):
        return 0
    return 2 if token.bytes.isspace() else 1
