"""forkpoint serve"""

import logging
from typing import Annotated

import typer

from forkpoint.cli import arguments
from forkpoint.cli.groups import Connection, Shortcuts, with_groups
from forkpoint.client.config import variable
from forkpoint.openai_api import Limits, make_app, server
from forkpoint.openai_api.asgi import is_loopback


@with_groups
def serve(
    connection: Connection,
    shortcuts: Shortcuts,
    strategy: arguments.Strategy = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs FORKPOINT_SERVE_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8400,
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
    llm = shortcuts.added_to(connection.connect(arguments.strategy_spec(strategy)))
    key = variable("FORKPOINT_SERVE_KEY")
    # On loopback, the caller is the user.
    limits = Limits.parse({"schema_patterns": is_loopback(host), **arguments.assignments(limit, "--limit")})
    app = make_app(llm, key=key, limits=limits, log_prompts=log_prompts, only_known_models=only_known_models)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("forkpoint").setLevel(logging.INFO)
    server.run(app, host, port, drain)
