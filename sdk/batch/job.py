"""One run: check that it continues the output's own, then do the rows that are missing."""

from __future__ import annotations

import re
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack, cast

from forkpoint.batch import identity, lines
from forkpoint.batch.journal import Journal
from forkpoint.batch.outputs import journal_path, open_output
from forkpoint.batch.rows import FINGERPRINT_BYTES, Row, Source
from forkpoint.client.client import Client
from forkpoint.client.fanout import DEFAULT_CONCURRENCY, attempt, run_concurrently
from forkpoint.client.keywords import DefaultSeed, Keywords, PromptArgument, merge_options
from forkpoint.client.scoring import with_all_logprobs
from forkpoint.core.contracts.backend import Needs
from forkpoint.core.errors import (
    BackendError,
    CapabilityError,
    ConfigError,
    ContextLengthError,
    ForkpointError,
)
from forkpoint.core.escapes import printable
from forkpoint.core.results.result import Result

_NAMES_ACCESS = re.compile(r"api.?key|model|quota|credit|balance", re.IGNORECASE)
_REFUSED = re.compile(r"answered 40[1-4]")  # by the server, or by the one behind a gateway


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
    redo_cut: bool = False

    async def do(self, llm: Client, row: Row) -> Done:
        if row.problem:
            return self.failed(row, "ConfigError", row.problem)
        keywords = cast(Keywords, merge_options(self.keywords, row.options))
        if self.redo_cut and isinstance(row.options.get("max_tokens"), int):
            keywords["max_tokens"] = max(row.options["max_tokens"], self.keywords.get("max_tokens") or 0)

        async def generate(prompt: PromptArgument = None, **keywords: Unpack[Keywords]) -> Result:
            result = await llm.generate(prompt, **keywords)
            return await with_all_logprobs(result, llm.backend) if self.run.get("experiences") else result

        outcome = await attempt(generate, row.number, row.prompt, keywords)
        if isinstance(outcome.error, BackendError) and await _bars_every_row(outcome.error, llm):
            message = (
                f"{outcome.error} The run has stopped. Once that is mended, the same command resumes it."
            )
            raise BackendError(message, outcome.error.status)
        if outcome.result is None:
            return self.failed(row, type(outcome.error).__name__, str(outcome.error))
        if any(sample.finish_reason == "deadline" for sample in outcome.result.samples):
            return self.failed(
                row, "BackendError", "The deadline passed before it was finished. Allow more time."
            )
        try:
            return Done(row.number, lines.result_line(row, self.run, outcome.result))
        except CapabilityError as error:
            if outcome.result.prompt_ids is None:  # no row will have records
                raise
            return self.failed(row, "CapabilityError", str(error))

    def failed(self, row: Row, kind: str, message: str) -> Done:
        return Done(row.number, lines.error_line(row, self.run, kind, message), f"line {row.line}: {message}")


async def _bars_every_row(error: BackendError, llm: Client) -> bool:
    """Whether the server refuses the key, the account or the model, and not just this row."""
    if error.status in (401, 402):
        return True
    may_be_access = error.status in (400, 422, 429) and _NAMES_ACCESS.search(str(error))
    if isinstance(error, ContextLengthError) or not (may_be_access or _REFUSED.search(str(error))):
        return False
    try:  # a filter or a template refuses one row in the same words, so a harmless prompt settles it
        await llm.generate("Hello", max_tokens=1, logprobs=False, strict=False)
    except ForkpointError as again:
        return isinstance(again, BackendError) and again.status == error.status
    return False


Doer = Callable[[Row], Coroutine[Any, Any, Done]]
Workers = Callable[[Client, Task, int], AbstractAsyncContextManager[Doer]]
"""A function that sets up whatever runs the rows. Its last argument is the concurrency."""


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
    cut: Mapping[str, int] = field(default_factory=dict)
    """For each finish reason that leaves a reply unfinished, how many rows of the output have it."""


def describe_cuts(cut: Mapping[str, int]) -> str:
    counts = ", ".join(f"{count:,} by {reason}" for reason, count in sorted(cut.items()))
    return f"Rows with a reply that was cut: {counts}."


async def run(
    llm: Client,
    source: Source,
    output: Path,
    keywords: Keywords,
    *,
    experiences: bool = False,
    concurrency: int = DEFAULT_CONCURRENCY,
    workers: Workers = in_this_process,
    redo_cut: bool = False,
) -> Summary:
    for written in (output, journal_path(output)):
        if written.exists() and source.path.exists() and written.samefile(source.path):
            raise ConfigError(f"The output {written} is the input file. Choose another.")
    fingerprints, keywords = identity.survey(source), llm._completed(keywords)
    settings = await identity.settings_of(llm, keywords, fingerprints, experiences)
    total = len(fingerprints) // FINGERPRINT_BYTES
    with open_output(output, total) as journal:
        stamp = identity.continuing(journal, settings, fingerprints, redo_cut)
        journal.resume(redo_cut)
        summary = Summary(total, earlier=len(journal))
        if summary.earlier < total:
            missing = (row for row in identity.unchanged(source, fingerprints) if row.number not in journal)
            seed = DefaultSeed(stamp["seed"]) if keywords.get("seed") is None else keywords["seed"]
            task = Task({**keywords, "seed": seed}, stamp, redo_cut)
            async with workers(llm, task, concurrency) as do:
                await _record(run_concurrently(map(do, missing), concurrency), journal, summary)
        journal.sort()
        summary.cut = journal.cut
    return summary


async def _record(finished: AsyncGenerator[Done, None], journal: Journal, summary: Summary) -> None:
    from tqdm import tqdm

    pause = 0.2 if sys.stderr.isatty() else 30
    with tqdm(total=summary.rows, initial=summary.earlier, unit="row", smoothing=0, mininterval=pause) as bar:
        async with aclosing(finished):
            async for done in finished:
                journal.append(done.line)
                if done.error:
                    summary.failed += 1
                    if not summary.first_error:  # at once, since all the others may fail alike
                        summary.first_error = done.error
                        bar.write(f"A row failed, at {printable(done.error)}", file=sys.stderr)
                    bar.set_postfix(failed=summary.failed, refresh=False)
                bar.update()
