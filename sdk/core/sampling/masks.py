"""The set of ids that a token could have been drawn from."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forkpoint.core.sampling.distribution import Target
from forkpoint.core.sampling.kept import SamplingMask
from forkpoint.core.sampling.step import Draft, Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.sampling.verify import draft_distribution
from forkpoint.core.sampling.window import WideWindow

PendingMask = Callable[[], NDArray[np.bool_]]
"""Works out, for each id, whether the token may come next. That takes a while, so any thread may call it."""

WHOLE_VOCABULARY = SamplingMask(b"", excludes=True)


def mask_of_ids(ids: Iterable[int] | NDArray[np.integer[Any]], excludes: bool = False) -> SamplingMask:
    given = ids if isinstance(ids, np.ndarray) else np.fromiter(ids, np.int32)
    return SamplingMask(np.sort(given).astype("<i4").tobytes(), excludes)


def mask_of_flags(is_allowed: NDArray[np.bool_]) -> SamplingMask:
    """The mask for a flag on each id of the vocabulary. It lists the smaller of the two sets."""
    excludes = 2 * np.count_nonzero(is_allowed) > len(is_allowed)
    return mask_of_ids(np.flatnonzero(is_allowed != excludes), bool(excludes))


def mask_of_tokens(tokens: Iterable[Token]) -> SamplingMask | None:
    """The sampling mask that holds just these tokens. None on a backend without token ids."""
    ids = [token.id for token in tokens]
    return None if None in ids else mask_of_ids(id for id in ids if id is not None)


def mask_of_target(target: Target, step: Step) -> SamplingMask | None:
    """The listed tokens to which `target` gives any weight."""
    has_weight = np.asarray(target)[: len(step.tokens)] > 0
    if not isinstance(step.tokens, WideWindow):
        if has_weight.all() and not step.unlisted_mass and len(step.tokens) >= step.vocabulary:
            return WHOLE_VOCABULARY
        return mask_of_tokens(token for token, kept in zip(step.tokens, has_weight, strict=True) if kept)
    is_allowed = np.zeros(step.vocabulary, dtype=np.bool_)
    is_allowed[step.tokens.ids[has_weight]] = True
    return mask_of_flags(is_allowed)


def mask_of_draft(step: Step, draft: Draft) -> SamplingMask | None:
    """The mask of a draft that only `draft.sampling` has shaped. None if its cut lies beyond the window."""
    sampling = draft.sampling
    if sampling is None:
        return None
    if sampling.temperature == 0:
        return mask_of_tokens([draft.token])
    if not sampling.has_cut:
        return WHOLE_VOCABULARY
    q = draft_distribution(step)
    if q is None or draft.rank is None or not q.weights[draft.rank]:  # the server has broken a tie otherwise
        return None
    return mask_of_target(q.weights, step)
