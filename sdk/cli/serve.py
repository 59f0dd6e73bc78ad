"""forkpoint serve"""

import functools
import logging
from typing import Annotated, Any

import typer

from forkpoint.cli import arguments
from forkpoint.cli.groups import Connection, Shortcuts, with_groups
from forkpoint.client.config import variable
from forkpoint.core.errors import missing_extra
from forkpoint.openai_api import Limits, make_app
from forkpoint.openai_api.asgi import App, is_loopback


@with_groups
def serve(
    connection: Connection,
    shortcuts: Shortcuts,
    strategy: arguments.Strategy = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs FORKPOINT_SERVE_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8400,
    workers: Annotated[int, typer.Option(min=1, help="Processes, each of which can use one core.")] = 1,
    limit: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Change a limit. May be repeated.")
    ] = None,
    drain: Annotated[int, typer.Option(min=0, help="Seconds for running requests after SIGTERM.")] = 60,
    log_prompts: Annotated[bool, typer.Option("--log-prompts", help="Log messages and error texts.")] = False,
    only_known_models: Annotated[
        bool,
        typer.Option("--only-known-models", help="Refuse a model that is no profile or the backend's own."),
    ] = False,
) -> None:
    try:
        from forkpoint.openai_api import server
    except ImportError as error:
        raise missing_extra("serve", "forkpoint serve", error) from None
    # On loopback, the caller is the user.
    limits = Limits.parse({"schema_patterns": is_loopback(host), **arguments.assignments(limit, "--limit")})
    options = {"limits": limits, "log_prompts": log_prompts, "only_known_models": only_known_models}
    build_app = functools.partial(_build_app, connection, shortcuts, strategy, workers, **options)
    server.run(build_app, host, port, drain, workers)


def _build_app(
    connection: Connection, shortcuts: Shortcuts, strategy: arguments.Strategy, workers: int, **options: Any
) -> App:
    """Build the server's app. Each worker runs this in its own process."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("forkpoint").setLevel(logging.INFO)
    llm = shortcuts.added_to(connection.connect(arguments.strategy_spec(strategy)))
    llm._share_backends(workers)
    return make_app(llm, key=variable("FORKPOINT_SERVE_KEY"), **options)
