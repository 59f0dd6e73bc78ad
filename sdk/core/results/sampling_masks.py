"""The sampling masks of one record, stored end to end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forkpoint.core.sampling.kept import SamplingMask


@dataclass(frozen=True, slots=True, eq=False)
class AllExcept:
    """A mask that is the whole vocabulary less a few ids, as after a ban."""

    ids: NDArray[np.int32]

    def __contains__(self, id: int) -> bool:
        return id not in self.ids


@dataclass(frozen=True, slots=True, eq=False)
class SamplingMasks:
    """For each response token, the ids that it could have been drawn from.

    An item is an array of ids, None for the whole vocabulary, or an `AllExcept`. A mask that is not known is
    an empty array, and is false in `known`.
    """

    ids: NDArray[np.int32]
    offsets: NDArray[np.int64]
    """The ids of token t lie between `offsets[t]` and `offsets[t + 1]`."""
    excludes: NDArray[np.bool_]
    """Whether the ids of a token are those that it could not have been."""

    @classmethod
    def of(cls, masks: Sequence[SamplingMask | None]) -> SamplingMasks:
        given = [mask or SamplingMask(b"") for mask in masks]
        return cls(
            ids=np.frombuffer(b"".join(mask.packed_ids for mask in given), dtype="<i4"),
            offsets=np.cumsum([0, *(len(mask.packed_ids) // 4 for mask in given)]),
            excludes=np.array([mask.excludes for mask in given], dtype=np.bool_),
        )

    @property
    def known(self) -> NDArray[np.bool_]:
        return self.excludes | (np.diff(self.offsets) > 0)

    def listed(self, position: int) -> NDArray[np.int32]:
        """The stored ids of a token, whether they are allowed or excluded."""
        return self.ids[self.offsets[position] : self.offsets[position + 1]]

    def __len__(self) -> int:
        return len(self.excludes)

    def __getitem__(self, position: int) -> NDArray[np.int32] | AllExcept | None:
        position = range(len(self))[position]
        ids = self.listed(position)
        if not self.excludes[position]:
            return ids
        return AllExcept(ids) if len(ids) else None

    def __iter__(self) -> Iterator[NDArray[np.int32] | AllExcept | None]:
        return map(self.__getitem__, range(len(self)))

    def __add__(self, later: SamplingMasks) -> SamplingMasks:
        return SamplingMasks(
            np.concatenate([self.ids, later.ids]),
            np.concatenate([self.offsets, later.offsets[1:] + len(self.ids)]),
            np.concatenate([self.excludes, later.excludes]),
        )

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> SamplingMasks:
        return cls(
            np.array(data["ids"], np.int32),
            np.array(data["offsets"], np.int64),
            np.array(data["excludes"], np.bool_),
        )
