"""forkpoint compare"""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from forkpoint import report
from forkpoint.cli import arguments, running
from forkpoint.cli.batch import SOME_ROWS_FAILED
from forkpoint.cli.groups import Connection, Generation, with_groups
from forkpoint.cli.terminal import table, write
from forkpoint.client.fanout import DEFAULT_CONCURRENCY
from forkpoint.report.comparison import as_table, comparison_page
from forkpoint.report.problems import Problems
from forkpoint.report.running import QUESTION_COLUMNS
from forkpoint.report.scores import Scores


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
    columns = arguments.columns(column, QUESTION_COLUMNS)
    source = Problems(data, columns, limit=rows, template=arguments.template(template, column))
    contenders = [arguments.strategy_spec([written]) or ["sample"] for written in strategy]
    if page:
        arguments.require_folder_of(page)

    async def run() -> list[Scores]:
        async with connection.connect() as llm:
            return await report.compare(
                llm, source, contenders, output=output, concurrency=concurrency, **generation.keywords
            )

    results = running.run(run())
    write(msgspec.json.encode(results).decode() + "\n" if as_json else table(as_table(results)))
    if page:
        comparison_page(data.name, results).save(page)
    if any(it.failed for it in results):
        raise typer.Exit(SOME_ROWS_FAILED)
