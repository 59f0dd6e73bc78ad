"""Finding tokens in a window, which for a local model may be the whole vocabulary."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from forkpoint.core.sampling.tokens import Token


class WideWindow(Sequence[Token]):
    """Tokens in rank order, held as their ids. To list 50,000 would cost more than a small model's step."""

    __slots__ = ("ids", "vocabulary")

    def __init__(self, vocabulary: Sequence[Token], ids: NDArray[np.integer[Any]]) -> None:
        self.vocabulary = vocabulary
        self.ids = ids

    def __len__(self) -> int:
        return len(self.ids)

    @overload
    def __getitem__(self, rank: int) -> Token: ...

    @overload
    def __getitem__(self, rank: slice) -> list[Token]: ...

    def __getitem__(self, rank: int | slice) -> Token | list[Token]:
        if isinstance(rank, slice):
            return [self.vocabulary[id] for id in self.ids[rank].tolist()]
        return self.vocabulary[self.ids.item(rank)]

    def __iter__(self) -> Iterator[Token]:
        return map(self.vocabulary.__getitem__, self.ids.tolist())

    def __contains__(self, token: object) -> bool:
        return isinstance(token, Token) and bool(ranks_of(self, [token]))

    def __deepcopy__(self, memo: object) -> WideWindow:
        return self  # a fork copies a rule's state, which may hold a step

    def index(self, token: Any, start: int = 0, stop: int | None = None) -> int:
        for rank in ranks_of(self, [token]):
            if rank in range(len(self))[start:stop]:
                return rank
        raise ValueError(f"{token!r} is not in the window")


def ranks_of(window: Sequence[Token], tokens: Collection[Token]) -> list[int]:
    """The ranks at which the window has any of these tokens."""
    wanted = frozenset(tokens)
    if not isinstance(window, WideWindow):
        return [rank for rank, token in enumerate(window) if token in wanted]
    ids = {token.id for token in wanted if token.id is not None}
    return [rank for rank in ranks_of_ids(window, ids) if window[rank] in wanted]


def unflagged(window: Sequence[Token], flags: NDArray[np.bool_]) -> Iterable[Token]:
    """The tokens of the window whose ids have no flag."""
    if isinstance(window, WideWindow):
        return WideWindow(window.vocabulary, window.ids[~flags[window.ids]])
    return [token for token in window if token.id is None or not flags[token.id]]


def ranks_of_ids(window: Sequence[Token], ids: Collection[int]) -> list[int]:
    """The ranks at which the window has a token with one of these ids."""
    if not isinstance(window, WideWindow):
        return [rank for rank, token in enumerate(window) if token.id in ids]
    ranks: list[int] = np.flatnonzero(np.isin(window.ids, list(ids))).tolist()
    return ranks
