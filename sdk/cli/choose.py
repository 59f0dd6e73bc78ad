"""forkpoint choose"""

import sys
from typing import Annotated

import msgspec
import typer

from forkpoint.cli import arguments, running
from forkpoint.cli.groups import Connection, with_groups
from forkpoint.cli.terminal import table, write
from forkpoint.core.choice.choose import Choice


@with_groups
def choose(
    connection: Connection,
    prompt: Annotated[str, typer.Argument(help="It should name the options. '-' reads standard input.")],
    options: Annotated[list[str], typer.Argument(help="Two or more.")],
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    prefill: Annotated[str | None, typer.Option(help="The start of the answer.")] = None,
    strict: Annotated[bool | None, typer.Option(help="Fail rather than approximate.")] = None,
    seed: Annotated[int | None, typer.Option(help="For a backend on which samples are counted.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")] = False,
) -> None:
    text = arguments.prompt(prompt)

    async def run() -> Choice:
        async with connection.connect() as llm:
            return await llm.choose(text, options, system=system, prefill=prefill, strict=strict, seed=seed)

    result = running.run(run())
    if as_json:
        write(msgspec.json.encode(result).decode() + "\n")
        return
    ranked = sorted(result.probabilities.items(), key=lambda pair: -pair[1])
    write(table([(option, f"{probability:.3f}") for option, probability in ranked]))
    print(f"coverage {result.coverage:.3f}; {result.usage}; {result.fidelity}", file=sys.stderr)
