"""One run: check that it continues the output's own, then do the rows that are missing."""

from __future__ import annotations

import hashlib
import itertools
import logging
import secrets
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from forkpoint import specs
from forkpoint.batch import lines
from forkpoint.batch.journal import Journal, open_journal
from forkpoint.batch.rows import Row, Source
from forkpoint.batching import DEFAULT_CONCURRENCY, bounded
from forkpoint.client import Client, Keywords
from forkpoint.core.backend import Needs
from forkpoint.core.errors import CapabilityError, ConfigError
from forkpoint.core.options import Options

_FINGERPRINT_BYTES = 8
_SHAPING_SETTINGS = ("dialect", "draft_length", "dtype", "emulate_prefill", "max_logprobs", "tokenizer")
_LONGEST_SHOWN = 100  # bytes of a setting; a longer one is stored as its digest


@dataclass(frozen=True, slots=True)
class Done:
    row: int
    line: bytes
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Task:
    """What is done with each row, here or on a worker."""

    keywords: Keywords
    run: Mapping[str, Any]

    async def do(self, llm: Client, row: Row) -> Done:
        if row.problem:
            return self.failed(row, "ConfigError", row.problem)
        outcome = await llm._attempt(row.number, row.prompt, self.keywords)
        if outcome.result is None:
            return self.failed(row, type(outcome.error).__name__, str(outcome.error))
        if any(sample.finish_reason == "deadline" for sample in outcome.result.samples):
            return self.failed(
                row, "BackendError", "The deadline passed before it was finished. Allow more time."
            )
        try:
            return Done(
                row.number, lines.result_line(row, self.run, outcome.result, "experiences" in self.run)
            )
        except CapabilityError as error:
            if outcome.result.prompt_ids is None:  # no row will have records
                raise
            return self.failed(row, "CapabilityError", str(error))

    def failed(self, row: Row, kind: str, message: str) -> Done:
        return Done(row.number, lines.error_line(row, self.run, kind, message), f"line {row.line}: {message}")


Doer = Callable[[Row], Awaitable[Done]]
Workers = Callable[[Client, Task, int], AbstractAsyncContextManager[Doer]]
"""Given the concurrency, sets up whatever does the rows."""


@asynccontextmanager
async def in_this_process(llm: Client, task: Task, concurrency: int) -> AsyncIterator[Doer]:
    await llm.backend.capabilities(Needs())  # a model that cannot load is no fault of any row
    yield lambda row: task.do(llm, row)


@dataclass(slots=True)
class Summary:
    rows: int
    earlier: int
    """Rows that an earlier run had finished."""
    failed: int = 0
    first_error: str | None = None


async def run(
    llm: Client,
    source: Source,
    output: Path,
    keywords: Keywords,
    *,
    experiences: bool = False,
    concurrency: int = DEFAULT_CONCURRENCY,
    workers: Workers = in_this_process,
) -> Summary:
    from tqdm import tqdm

    if output.exists() and source.path.exists() and output.samefile(source.path):
        raise ConfigError("The output is the input file. Choose another.")
    fingerprints = _survey(source)
    total, digest = (
        len(fingerprints) // _FINGERPRINT_BYTES,
        hashlib.blake2b(fingerprints, digest_size=8).hexdigest(),
    )
    settings = {
        "input": digest,
        **await _settings(llm, keywords),
        **({"experiences": True} if experiences else {}),
    }
    with open_journal(output, total) as journal:
        task = _continue(journal, settings, llm._with_strategy(keywords))
        summary = Summary(total, len(journal))
        if summary.earlier < total:
            async with workers(llm, task, concurrency) as do:

                async def attempt(row: Row) -> Done:
                    return await do(row)

                pause = 0.2 if sys.stderr.isatty() else 30
                finished = bounded(
                    (attempt(row) for row in _unchanged(source, fingerprints) if row.number not in journal),
                    concurrency,
                )
                with tqdm(
                    total=total, initial=summary.earlier, unit="row", smoothing=0, mininterval=pause
                ) as bar:
                    async with aclosing(finished):
                        async for done in finished:
                            journal.append(done.row, done.line)
                            if done.error:
                                summary.failed += 1
                                summary.first_error = summary.first_error or done.error
                                bar.set_postfix(failed=summary.failed, refresh=False)
                            bar.update()
        journal.sort()
    return summary


def _fingerprint(row: Row) -> bytes:
    """Of what it says, however the file was saved."""
    data = msgspec.json.encode([row.prompt, row.fields], order="sorted")
    return hashlib.blake2b(data, digest_size=_FINGERPRINT_BYTES).digest()


def _unchanged(source: Source, fingerprints: bytes) -> Iterator[Row]:
    expected = (
        fingerprints[at : at + _FINGERPRINT_BYTES] for at in range(0, len(fingerprints), _FINGERPRINT_BYTES)
    )
    for row, fingerprint in itertools.zip_longest(source, expected):
        if row is None or _fingerprint(row) != fingerprint:
            raise ConfigError(
                f"{source.path} changed during the run. Restore it and run again, or start a new output."
            )
        yield row


def _survey(source: Source) -> bytes:
    """Each row's fingerprint, end to end."""
    fingerprints, total, bad, first = bytearray(), 0, 0, ""
    for row in source:
        fingerprints += _fingerprint(row)
        total, bad = total + 1, bad + bool(row.problem)
        first = first or (f"Line {row.line}: {row.problem}" if row.problem else "")
    if bad == total:
        raise ConfigError(f"{source.path} has no usable rows. {first}".strip())
    if bad:
        logging.getLogger("forkpoint").warning(
            "%s: %d of %d rows cannot be used. %s", source.path, bad, total, first
        )
    return bytes(fingerprints)


async def _settings(llm: Client, keywords: Keywords) -> dict[str, Any]:
    """All that shapes a row's result. Where the model is served, and how fast, may change between runs."""
    given: dict[str, Any] = {name: it for name, it in llm._with_strategy(keywords).items() if it is not None}
    strategy = specs.parse(given.pop("strategy", None))
    options = Options.parse(given)
    options.prompt("A mistake in the options would otherwise fail every row.")
    if not llm.backend.model:
        await llm.backend.capabilities(Needs())
    settings = {"model": llm.backend.model, "strategy": specs.describe(strategy), **options.changed()}
    settings |= {
        name: it
        for name, it in (llm._recipe.settings if llm._recipe else {}).items()
        if name in _SHAPING_SETTINGS
    }
    settings.pop("deadline", None)  # a row that meets it counts as failed
    return {name: _shortened(value) for name, value in settings.items()}


def _shortened(value: Any) -> Any:
    data = msgspec.json.encode(value, enc_hook=lambda it: getattr(it, "__qualname__", type(it).__qualname__))
    return (
        msgspec.json.decode(data)
        if len(data) <= _LONGEST_SHOWN
        else hashlib.blake2b(data, digest_size=8).hexdigest()
    )


def _continue(journal: Journal, settings: Mapping[str, Any], keywords: Keywords) -> Task:
    earlier = journal.earlier_run()
    run = {"seed": earlier.get("seed") if earlier else secrets.randbits(31), **settings}
    if earlier and earlier.get("input") != run["input"]:
        raise ConfigError(
            f"{journal.path} was made from another input. Restore that, or choose another output."
        )
    if earlier and (names := sorted(it for it in {*run, *earlier} if run.get(it) != earlier.get(it))):
        changes = "; ".join(
            f"{it} was {earlier.get(it, 'unset')}, and is now {run.get(it, 'unset')}" for it in names
        )
        raise ConfigError(
            f"{journal.path} was made with other settings: {changes}. Restore them, or choose another output."
        )
    journal.resume(run)
    return Task({**keywords, "seed": run["seed"]}, run)
