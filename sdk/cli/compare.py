"""forkpoint compare"""

import asyncio
import hashlib
import json
import re
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from forkpoint.batch import job
from forkpoint.batch.rows import PROMPT_COLUMNS, Source
from forkpoint.cli import arguments
from forkpoint.cli.batch import SOME_ROWS_FAILED
from forkpoint.cli.groups import Connection, Generation, with_groups
from forkpoint.cli.terminal import printable, table, write
from forkpoint.client import specs
from forkpoint.client.client import Client, Keywords
from forkpoint.client.fanout import DEFAULT_CONCURRENCY
from forkpoint.core.errors import CapabilityError, ConfigError
from forkpoint.report.scores import Scores, as_table, comparison_page

_SAMPLES_FOR_DIVERSITY = 4


@with_groups
def compare(
    data: Annotated[Path, typer.Argument(help="As for batch, with a question and perhaps an answer column.")],
    strategy: Annotated[list[str], typer.Option(help="One contender, written as for generate. Repeat it.")],
    connection: Connection,
    generation: Generation,
    page: Annotated[Path | None, typer.Option(help="Write a page that plots quality against cost.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A folder to keep the samples in, and resume from.")
    ] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Take only the first so many.")] = None,
    concurrency: arguments.Concurrency = DEFAULT_CONCURRENCY,
    column: arguments.Column = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Run strategies on the same rows and seeds, and print the quality and the cost of each."""
    source = Source(data, (column.strip().lower(),) if column else ("question", *PROMPT_COLUMNS), limit=rows)
    contenders = {
        _label(spec): spec for spec in (arguments.strategy_spec([it]) or ["sample"] for it in strategy)
    }
    keywords = generation.keywords
    keywords["seed"] = generation.seed or 0
    if generation.n is None and not any(name.lower() == "answer" for row in source for name in row.fields):
        keywords["n"] = _SAMPLES_FOR_DIVERSITY
    if page:
        arguments.require_folder_of(page)

    async def run(folder: Path) -> list[Scores]:
        async with connection.connect() as llm:
            await _require_runnable(llm, contenders)
            return [
                await _score(llm, label, source, folder, {**keywords, "strategy": spec}, concurrency)
                for label, spec in contenders.items()
            ]

    with tempfile.TemporaryDirectory() as scratch:
        results = asyncio.run(run(output or Path(scratch)))
    write(msgspec.json.encode(results).decode() + "\n" if as_json else table(as_table(results)))
    if page:
        comparison_page(data.name, results).save(page)
    if any(it.failed for it in results):
        raise typer.Exit(SOME_ROWS_FAILED)


async def _require_runnable(llm: Client, contenders: Mapping[str, Any]) -> None:
    """Before the first is paid for. This also loads a model, which must not count as the first one's time."""
    for label, spec in contenders.items():
        strategy = specs.parse(spec)
        offered = await llm.backend.capabilities(strategy.needs)
        if not strategy.runs_on(offered):
            raise CapabilityError(
                f"{label} cannot run on this backend; forkpoint doctor says why. Leave it out."
            )


async def _score(
    llm: Client, label: str, source: Source, folder: Path, keywords: Keywords, concurrency: int
) -> Scores:
    print(printable(label), file=sys.stderr)
    stem = (
        re.sub(r"\W+", "-", label)[:40].strip("-")
        + "-"
        + hashlib.blake2b(label.encode(), digest_size=3).hexdigest()
    )
    samples, clock = folder / f"{stem}.jsonl", folder / f"{stem}.seconds"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        seconds = float(clock.read_text()) if samples.exists() and clock.exists() else 0.0
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot use the folder {folder}: {error}. Choose another.") from None
    started = time.monotonic()
    try:
        summary = await job.run(llm, source, samples, keywords, concurrency=concurrency)
    finally:
        seconds += time.monotonic() - started
        clock.write_text(f"{seconds:.1f}")
    if summary.first_error:
        print(f"{summary.failed} rows failed. One was {printable(summary.first_error)}", file=sys.stderr)
    with samples.open("rb") as lines:
        return Scores.of(label, map(json.loads, lines), seconds)


def _label(spec: list[Any]) -> str:
    specs.parse(spec)

    def part(given: Any) -> str:
        if isinstance(given, str):
            return given.strip()
        settings = ", ".join(
            f"{name}={json.dumps(value, ensure_ascii=False)}"
            for name, value in given.items()
            if name != "name"
        )
        return f"{given['name']}({settings})" if settings else str(given["name"])

    return " + ".join(map(part, spec))
