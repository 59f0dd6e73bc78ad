"""The `forkpoint` command. Each subcommand is the function of its name, in the module of its name."""

import gc
import importlib
import logging
import os
import sys
from typing import Annotated

import typer

from forkpoint import __version__
from forkpoint.core.errors import ConfigError, ForkpointError
from forkpoint.core.escapes import printable

COMMANDS = {
    "generate": "Generate text for one prompt.",
    "choose": "Pick one of several options, with the probability of each.",
    "batch": "Generate for each row of a file, in a run that can be resumed.",
    "compare": "Measure the quality and the cost of several strategies.",
    "serve": "Serve OpenAI's API, with a strategy applied.",
    "strategies": "List the strategies, with their settings and needs.",
    "doctor": "Probe a backend, and try each strategy on it.",
}


def main() -> None:
    """Exits with 2 for a mistake in the input, 1 for any other failure, and 130 on Ctrl-C."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    app = build_app(next((word for word in sys.argv[1:] if word in COMMANDS), None))
    files_log = logging.getLogger("forkpoint.files")  # what was read from a user's file
    files_log.addHandler(logging.StreamHandler())
    files_log.setLevel(logging.INFO)
    files_log.propagate = False
    gc.freeze()  # a full collection would otherwise walk every module, and stall all requests meanwhile
    try:
        app(prog_name="forkpoint")
    except ForkpointError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)


def build_app(chosen: str | None) -> typer.Typer:
    """Build the CLI. Only the chosen command is imported, so that `--help` loads no numpy and is fast."""
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # they print local variables, and so keys
        rich_markup_mode=None,
    )
    app.callback()(_forkpoint)
    for name, summary in COMMANDS.items():
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            app.command(name, cls=getattr(module, "Command", None), help=summary)(getattr(module, name))
        else:
            app.command(name, help=summary)(lambda: None)
    return app


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(__version__)
        raise typer.Exit


def _forkpoint(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Token-level sampling strategies for models you don't host."""
