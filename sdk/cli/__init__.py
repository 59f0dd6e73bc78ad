"""The `forkpoint` command."""

import gc
import os
import sys

import typer

from forkpoint.cli import batch, compare, doctor, generate, serve, strategies
from forkpoint.cli.terminal import printable
from forkpoint.core.errors import ConfigError, ForkpointError

app = typer.Typer(
    help="Token-level sampling strategies for models you don't host.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, and so keys
    rich_markup_mode=None,
)
app.command()(generate.generate)
app.command(cls=batch.Command)(batch.batch)
app.command()(compare.compare)
app.command()(serve.serve)
app.command()(strategies.strategies)
app.command()(doctor.doctor)


def main() -> None:
    """Exits with 2 for a mistake in the input, 1 for any other failure, and 130 on Ctrl-C."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    gc.freeze()  # a full collection would otherwise walk every module, and stall all requests meanwhile
    try:
        app()
    except ForkpointError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
