"""forkpoint batch"""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from forkpoint.batch import job
from forkpoint.batch.outputs import journal_path
from forkpoint.batch.rows import Format, Source
from forkpoint.cli import arguments, running
from forkpoint.cli.groups import Connection, Generation, Shortcuts, with_groups
from forkpoint.client.fanout import DEFAULT_CONCURRENCY
from forkpoint.client.tables import PROMPT_COLUMNS
from forkpoint.core.errors import ConfigError
from forkpoint.core.escapes import printable

SOME_ROWS_FAILED = 3
_LIMIT_FLAGS = {"length": "--max-tokens", "budget": "--max-requests or --max-billed-tokens"}


class Command(typer.core.TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """typer has no option whose value can be left out."""
        following = [*args[1:], ""]
        has_address = [it in ("auto", "local") or (":" in it and it[0] != "-") for it in following]
        filled = [
            "--ray=local" if it == "--ray" and not has else it
            for it, has in zip(args, has_address, strict=False)
        ]
        return super().parse_args(ctx, filled)


@with_groups
def batch(
    input: Annotated[Path, typer.Argument(help="JSON lines, CSV, Parquet, or a prompt on each line.")],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="JSON lines, or Parquet by its name. If it exists, the run resumes."
        ),
    ],
    connection: Connection,
    generation: Generation,
    shortcuts: Shortcuts,
    strategy: arguments.Strategy = None,
    experiences: Annotated[bool, typer.Option("--experiences", help="Write training records too.")] = False,
    sampling_mask: Annotated[
        bool,
        typer.Option("--sampling-mask", help="Write records, with the ids that each token was drawn from."),
    ] = False,
    concurrency: arguments.Concurrency = DEFAULT_CONCURRENCY,
    column: arguments.Column = None,
    template: arguments.Template = None,
    redo_cut: Annotated[
        bool,
        typer.Option(
            "--redo-cut", help="Do the rows again that met a length or a budget, which may now be raised."
        ),
    ] = False,
    format: Annotated[Format | None, typer.Option(help="By default, from the file's name and start.")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="[ADDRESS]", help="Run on Ray; without an address, on this machine.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="On Ray; by default one a GPU, or 2.")] = None,
) -> None:
    source = Source(
        input,
        arguments.columns(column, PROMPT_COLUMNS),
        format,
        template=arguments.template(template, column),
    )
    keywords = generation.keywords
    keywords["sampling_mask"] = sampling_mask
    where: job.Workers = job.in_this_process
    if ray:
        from forkpoint.batch.cluster import OnRay

        where = OnRay(ray, workers)
    elif workers:
        raise ConfigError("--workers is for Ray. Add --ray, or set --concurrency.")

    async def run() -> job.Summary:
        async with shortcuts.added_to(connection.connect(arguments.strategy_spec(strategy))) as llm:
            return await job.run(
                llm,
                source,
                output,
                keywords,
                experiences=experiences or sampling_mask,
                concurrency=concurrency,
                workers=where,
                redo_cut=redo_cut,
            )

    try:
        summary = running.run(run())
    except KeyboardInterrupt:
        kept_in = journal_path(output)
        print(f"Stopped. {kept_in} keeps the finished rows; run the same command to go on.", file=sys.stderr)
        raise
    earlier = f" ({summary.earlier:,} from before)" if summary.earlier else ""
    print(
        f"{summary.rows - summary.failed:,} of {summary.rows:,} rows are in {output}{earlier}.",
        file=sys.stderr,
    )
    if summary.cut:
        can_redo = summary.cut.keys() & _LIMIT_FLAGS.keys()
        flags = " and ".join(_LIMIT_FLAGS[reason] for reason in sorted(can_redo))
        advice = f" To do them again, raise {flags}, and add --redo-cut." if can_redo else ""
        print(job.describe_cuts(summary.cut) + advice, file=sys.stderr)
    if summary.failed:
        first = printable(summary.first_error or "")
        print(f"{summary.failed:,} failed, and a new run tries them again. One was {first}", file=sys.stderr)
        raise typer.Exit(SOME_ROWS_FAILED)
