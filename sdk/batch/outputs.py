"""A run's output, in either format, as a journal of lines."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from forkpoint.batch import lines, parquet
from forkpoint.batch.journal import Journal, open_journal
from forkpoint.core.errors import ConfigError


def journal_path(output: Path) -> Path:
    is_table = output.suffix.lower() in parquet.SUFFIXES
    return output.with_name(f"{output.name}.jsonl") if is_table else output


@contextmanager
def open_output(output: Path, rows: int) -> Iterator[Journal]:
    """A Parquet output is written when the block ends without an error."""
    path = journal_path(output)
    if path == output:
        with open_journal(path, rows) as journal:
            yield journal
        return

    parquet.load_pyarrow()  # before a token is paid for
    if output.exists() and not _is_ours(output):
        raise ConfigError(f"{output} is not the output of a batch run. Choose another file.")
    with open_journal(path, rows) as journal:
        is_copy = output.exists() and journal.earlier_run() is None
        try:
            if is_copy:
                journal.restore(_lines_of(output))
                journal.name = output
            yield journal
        except BaseException:
            if (is_copy and not journal.has_new_rows) or not path.stat().st_size:
                journal.remove()
            raise
        parquet.write(path, output)
        if not journal.has_failures:
            journal.remove()


def _is_ours(output: Path) -> bool:
    """Earlier releases wrote JSON lines under any name."""
    if not output.is_file():
        return False
    if parquet.is_parquet(output):
        return parquet.is_output(output)
    with output.open("rb") as file:
        return lines.OPENING.startswith(file.read(len(lines.OPENING)))


def _lines_of(output: Path) -> Iterator[bytes]:
    if parquet.is_parquet(output):
        yield from map(lines.line_of, parquet.read_rows(output))
        return
    with output.open("rb") as file:
        yield from file
