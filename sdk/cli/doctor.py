"""forkpoint doctor"""

import asyncio
import logging
from typing import Annotated

import typer

from forkpoint.cli import arguments
from forkpoint.cli.terminal import table, write
from forkpoint.client import specs
from forkpoint.client.client import Client, connect
from forkpoint.core.contracts.backend import ALL, Needs
from forkpoint.core.errors import CapabilityError
from forkpoint.core.results.fidelity import Note

_TRIAL_TOKENS = 6
_PREFILL = {"ids": "yes, as token ids", "text": "yes, as text", "emulated": "emulated", "none": "no"}


def doctor(
    target: Annotated[str | None, typer.Argument(help=arguments.TARGET_HELP)] = None,
    model: arguments.Model = None,
    dialect: arguments.Dialect = None,
    config: arguments.ConfigFile = None,
) -> None:
    """Probe a backend, and try each strategy on it for a few tokens."""
    logging.getLogger("forkpoint").setLevel(logging.ERROR)  # the table says it
    asyncio.run(
        _examine(
            connect(target, model=model, dialect=arguments.structured(dialect, "--dialect"), config=config)
        )
    )


async def _examine(llm: Client) -> None:
    async with llm:
        offered = await llm.backend.capabilities(Needs(ranks=1, prefill=True))
        facts = {
            "model": llm.backend.model,
            "prefill": _PREFILL[offered.prefill],
            "logprobs": "all" if offered.ranks == ALL else f"top {offered.ranks}" if offered.ranks else "no",
            "attention": "yes" if offered.attention else "no",
            **await llm.backend.describe(),
        }
        write(table(list(facts.items())) + "\n")

        rows, notes = [("strategy", "runs", "why")], list[Note]()
        for name, strategy in specs.with_defaults():
            if not strategy.runs_on(offered):
                missing = offered.lacks(strategy.needs)
                rows.append((name, "not at all", f"no {', no '.join(missing)}"))
                continue
            try:
                result = await llm.generate(
                    "Tell a story.", strategy=specs.example(name), n=2, max_tokens=_TRIAL_TOKENS, seed=0
                )
            except CapabilityError as error:
                rows.append((name, "not at all", str(error)))
                continue
            fidelity = result.fidelity
            rows.append((name, "exactly" if fidelity.exact else "approximately", ", ".join(fidelity.codes)))
            notes += fidelity.notes
        write(table(rows))

        if notes:
            write("\n" + table([(note.code, note.message) for note in dict.fromkeys(notes)]))
        if offered.advice and offered.lacks(Needs(ranks=1, prefill=True)):
            write(f"\n{offered.advice}\n")
