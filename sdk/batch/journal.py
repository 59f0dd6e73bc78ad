"""The output file. At any moment it holds whole lines, and at most the torn start of one more.

Lines are appended as rows finish. Whatever else changes goes through a copy that replaces the file
in one step, so a crash or a full disk loses nothing that was written.
"""

from __future__ import annotations

import functools
import logging
import os
import shutil
import time
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from forkpoint.batch import lines
from forkpoint.core.errors import ConfigError, ForkpointError

_SYNC_SECONDS = 1.0
_ABSENT = -1


@contextmanager
def open_journal(path: Path, rows: int) -> Iterator[Journal]:
    path = path.resolve()  # so that a link to the file meets the same lock
    if path.exists() and not path.is_file():
        raise ConfigError(f"{path} is not a regular file, and a run must be able to read its output again.")
    with ExitStack() as stack:
        try:
            # Beside the file, which gets replaced. The system releases it however this process ends.
            lock = path.with_name(f".{path.name}.lock")
            stack.enter_context(filelock.FileLock(lock, timeout=0))
            stack.callback(_remove_if_possible, lock)
            journal = Journal(path, rows)
        except filelock.Timeout:
            raise ConfigError(
                f"Another run is writing {path}. Wait for it, or choose another file."
            ) from None
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}. Check the path.") from None
        stack.callback(journal.close)
        yield journal


def _remove_if_possible(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


@functools.cache
def _interned(reasons: frozenset[str]) -> frozenset[str]:
    """The one copy of this set, which millions of rows may share."""
    return reasons


class Journal:
    def __init__(self, path: Path, rows: int) -> None:
        self.path = path
        self.name = path
        """The file that the user knows its rows by."""
        self._offsets = array("q", [_ABSENT]) * rows
        self._file = path.open("ab", buffering=0)
        self._synced = time.monotonic()
        self.has_new_rows = False
        self.has_failures = False
        self._cut = [frozenset[str]()] * rows
        """For each row, the finish reasons that left its replies unfinished."""
        self._to_redo: set[int] = set()
        """Rows whose line stands only until a better one has been written."""
        self._has_replaced = False

    def __contains__(self, row: int) -> bool:
        return self._offsets[row] != _ABSENT and row not in self._to_redo

    def __len__(self) -> int:
        return len(self._offsets) - self._offsets.count(_ABSENT) - len(self._to_redo)

    @property
    def cut(self) -> Counter[str]:
        """For each finish reason that leaves a reply unfinished, how many rows have it."""
        return Counter(reason for reasons in self._cut for reason in reasons)

    def finished(self) -> Iterator[lines.Stamp]:
        """The lines that hold a result."""
        return (stamp for _, _, stamp in self._scan() if stamp and not stamp.error)

    def earlier_run(self) -> Mapping[str, Any] | None:
        """The settings of the run that wrote the journal. None if that run finished no row."""
        return next((stamp.run for stamp in self.finished()), None)

    def resume(self, redo_cut: bool) -> None:
        """Keep each finished row once. Rows that failed are dropped, to be tried again."""
        kept_until, is_mixed, line = 0, False, b"\n"
        for offset, line, stamp in self._scan():
            if stamp is None or stamp.error or stamp.row >= len(self._offsets):
                continue
            is_first = self._offsets[stamp.row] == _ABSENT
            if is_first or self._cut[stamp.row]:  # a later line is then one that was done again
                is_mixed |= not is_first or offset != kept_until or not line.endswith(b"\n")
                kept_until = offset + len(line)
                self._keep(stamp, offset)
                if redo_cut and stamp.met_limit:
                    self._to_redo.add(stamp.row)
        with self._writing():
            self._rewrite() if is_mixed else self._file.truncate(kept_until)

    def _keep(self, stamp: lines.Stamp, offset: int) -> None:
        self._offsets[stamp.row] = offset
        self._to_redo.discard(stamp.row)
        self._cut[stamp.row] = _interned(frozenset(stamp.cut_by))

    def restore(self, earlier: Iterable[bytes]) -> None:
        """Take the lines of an earlier output, in one step, since half of them would pass for all."""
        with self._writing(), self._replacement() as copy:
            copy.writelines(earlier)

    def remove(self) -> None:
        """Delete the journal, once its rows are safe in the output file."""
        self._file.close()
        self.path.unlink()

    def append(self, line: bytes) -> None:
        stamp = lines.read_stamp(line, "A new line")
        self.has_new_rows = True
        self.has_failures |= stamp.error is not None
        if stamp.row in self._to_redo:
            if stamp.error:
                return  # a cut reply is better than none
            self._has_replaced = True
        with self._writing():
            offset, rest = self._file.seek(0, os.SEEK_END), memoryview(line)
            try:
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError:
                self._file.truncate(offset)
                raise
            self._keep(stamp, offset)
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    def sort(self) -> None:
        """Into the order of the input, where there is room for a copy."""
        try:
            if self._has_replaced or any(first > second for first, second in pairwise(self._offsets)):
                self._rewrite()
        except OSError as error:
            logging.getLogger("forkpoint").warning(
                "%s is whole, but not sorted: %s.", self.path, error.strerror
            )

    def close(self) -> None:
        if self._file.closed:
            return
        with self._writing(), self._file:
            os.fsync(self._file.fileno())

    def _scan(self) -> Iterator[tuple[int, bytes, lines.Stamp | None]]:
        offset = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                is_void = not line.strip() or lines.is_torn(line)
                yield (
                    offset,
                    line,
                    None if is_void else lines.read_stamp(line, f"{self.path}, line {number},"),
                )
                offset += len(line)

    def _rewrite(self) -> None:
        offsets = self._offsets[:]
        with self._replacement() as copy, self.path.open("rb") as file:
            for row, offset in enumerate(self._offsets):
                if offset != _ABSENT:
                    file.seek(offset)
                    offsets[row] = copy.tell()
                    copy.write(file.readline().rstrip() + b"\n")
        self._offsets = offsets

    @contextmanager
    def _replacement(self) -> Iterator[BinaryIO]:
        """A new file, which takes this one's place once it is whole."""
        copy_path = self.path.with_name(f".{self.path.name}.copy")
        try:
            with copy_path.open("wb") as copy:
                yield copy
                copy.flush()
                os.fsync(copy.fileno())
            shutil.copymode(self.path, copy_path)
            self._file.close()  # Windows replaces no open file
            try:
                copy_path.replace(self.path)
            finally:
                self._file = self.path.open("ab", buffering=0)
        finally:
            _remove_if_possible(copy_path)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ForkpointError(
                f"Cannot write {self.path}: {error.strerror}. Its {len(self):,} rows are safe. "
                "Make room, and run the same command again."
            ) from None
