"""forkpoint doctor"""

import logging
from dataclasses import replace
from typing import Annotated, Any

import typer

from forkpoint.cli import running
from forkpoint.cli.groups import Connection, with_groups
from forkpoint.cli.terminal import table, write
from forkpoint.client import specs
from forkpoint.client.client import Client
from forkpoint.core.contracts.backend import Needs
from forkpoint.core.errors import BackendError, CapabilityError, ConfigError
from forkpoint.core.fidelity import Note
from forkpoint.core.sampling.step import ALL

_TRIAL: dict[str, Any] = {"n": 2, "max_tokens": 6, "seed": 0}
_PREFILL = {"ids": "yes, as token ids", "text": "yes, as text", "emulated": "emulated", "none": "no"}


@with_groups
def doctor(
    connection: Connection,
    target: Annotated[str | None, typer.Argument(help="Short for --backend.")] = None,
) -> None:
    if target and connection.backend:
        raise ConfigError("The backend is given twice. Leave out --backend.")
    logging.getLogger("forkpoint").setLevel(logging.ERROR)  # the table says it
    running.run(_examine(replace(connection, backend=target or connection.backend).connect()))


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

        # Under the profile's budgets or stop strings, a trial that wrote nothing would pass for exact.
        bare = Client(llm.backend)
        trial = _TRIAL | {name: llm._defaults.get(name) for name in ("chat_template_kwargs", "extra_body")}
        rows, notes = [("strategy", "runs", "why")], list[Note]()
        for name, strategy in specs.with_defaults():
            if not strategy.runs_on(offered):
                missing = offered.lacks(strategy.needs)
                rows.append((name, "not at all", f"no {', no '.join(missing)}"))
                continue
            try:
                result = await bare.generate("Tell a story.", strategy=specs.example(name), **trial)
            except CapabilityError as error:
                rows.append((name, "not at all", str(error)))
                continue
            except BackendError:
                raise
            except Exception as error:
                rows.append((name, "not at all", f"its code raised {error!r}"))  # as a plugin's may
                continue
            fidelity = result.fidelity
            rows.append((name, "exactly" if fidelity.exact else "approximately", ", ".join(fidelity.codes)))
            notes += fidelity.notes
        write(table(rows))

        if notes:
            write("\n" + table([(note.code, note.message) for note in dict.fromkeys(notes)]))
        if offered.advice and offered.lacks(Needs(ranks=1, prefill=True)):
            write(f"\n{offered.advice}\n")
