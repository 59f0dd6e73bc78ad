"""forkpoint compare"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from forkpoint.batch import contenders
from forkpoint.cli import arguments, running
from forkpoint.cli.batch import SOME_ROWS_FAILED, describe_cuts
from forkpoint.cli.groups import Connection, Generation, with_groups
from forkpoint.cli.terminal import table, write
from forkpoint.client.client import Client
from forkpoint.client.fanout import DEFAULT_CONCURRENCY
from forkpoint.client.keywords import Keywords
from forkpoint.client.tables import PROMPT_COLUMNS
from forkpoint.core.escapes import printable
from forkpoint.report.comparison import as_table, comparison_page
from forkpoint.report.problems import Problem, Problems
from forkpoint.report.scores import Scores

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
    template: arguments.Template = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    columns = arguments.columns(column, ("question", *PROMPT_COLUMNS))
    source = Problems(data, columns, limit=rows, template=arguments.template(template, column))
    listed = (arguments.strategy_spec([it]) or ["sample"] for it in strategy)
    by_label = {contenders.label(spec): spec for spec in listed}
    keywords = generation.keywords
    keywords["seed"] = generation.seed or 0
    if generation.n is None and not any(
        Problem.of(row.fields).has_answer for row in source if not row.problem
    ):
        keywords["n"] = _SAMPLES_FOR_DIVERSITY
    if page:
        arguments.require_folder_of(page)

    async def score(llm: Client, label: str, samples: Path) -> Scores:
        print(printable(label), file=sys.stderr)
        own: Keywords = {**keywords, "strategy": by_label[label]}
        summary, seconds = await contenders.run_timed(llm, source, samples, own, concurrency)
        if summary.first_error:
            print(f"{summary.failed} rows failed. One was {printable(summary.first_error)}", file=sys.stderr)
        if summary.cut:
            print(describe_cuts(summary.cut), file=sys.stderr)
        with samples.open("rb") as lines:
            return await asyncio.to_thread(Scores.of, label, map(json.loads, lines), seconds)

    async def run(folder: Path) -> list[Scores]:
        async with connection.connect() as llm:
            await contenders.require_runnable(llm, by_label)
            return [await score(llm, label, contenders.output_of(label, folder)) for label in by_label]

    with tempfile.TemporaryDirectory() as scratch:
        baseline, *others = running.run(run(output or Path(scratch)))
    results = [baseline, *(scores.against(baseline) for scores in others)]
    write(msgspec.json.encode(results).decode() + "\n" if as_json else table(as_table(results)))
    if page:
        comparison_page(data.name, results).save(page)
    if any(it.failed for it in results):
        raise typer.Exit(SOME_ROWS_FAILED)
