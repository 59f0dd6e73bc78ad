"""forkpoint generate"""

import sys
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from forkpoint.cli import arguments, running
from forkpoint.cli.groups import Connection, Generation, Shortcuts, with_groups
from forkpoint.cli.terminal import write
from forkpoint.client import specs
from forkpoint.client.client import Client
from forkpoint.client.keywords import Keywords
from forkpoint.core.results.plain import result_fields
from forkpoint.core.results.result import Result
from forkpoint.report import trace_page


@with_groups
def generate(
    connection: Connection,
    generation: Generation,
    shortcuts: Shortcuts,
    prompt: Annotated[
        str | None, typer.Argument(help="Read from standard input if left out, or '-'.")
    ] = None,
    strategy: arguments.Strategy = None,
    trace: Annotated[Path | None, typer.Option(help="Write a page that shows each step.")] = None,
    top_logprobs: Annotated[int | None, typer.Option(help="Alternatives for each token, in --json.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")] = False,
) -> None:
    llm = shortcuts.added_to(connection.connect(arguments.strategy_spec(strategy)))
    keywords = generation.keywords
    keywords["top_logprobs"] = top_logprobs
    if generation.n is None:
        keywords["n"] = specs.parse(llm._parts).search.default_n
    if trace:
        arguments.require_folder_of(trace)
        keywords["trace"] = True
    result = running.run(_run(llm, arguments.prompt(prompt), keywords, as_json))
    if trace:
        names = " + ".join(part.title() for part in llm._parts or specs.build("sample"))
        trace_page(result, f"{names} on {result.model}").save(trace)
    cut_short = {sample.finish_reason for sample in result.samples} - {"stop"}
    ended = f"; ended by {', '.join(sorted(cut_short))}" if cut_short else ""
    print(f"{result.usage}; {result.fidelity}{ended}", file=sys.stderr)


async def _run(llm: Client, prompt: str, keywords: Keywords, as_json: bool) -> Result:
    async with llm:
        if as_json:
            result = await llm.generate(prompt, **keywords)
            write(msgspec.json.encode(result_fields(result)).decode() + "\n")
            return result
        return await _show(llm, prompt, keywords)


async def _show(llm: Client, prompt: str, keywords: Keywords) -> Result:
    """The first sample streams. The others are written meanwhile, and follow it whole."""
    n, texts = keywords["n"] or 1, defaultdict[int, str](str)

    def heading(index: int) -> str:
        return f"--- {index + 1} of {n} ---\n" if n > 1 else ""

    stream = llm.stream(prompt, **keywords)
    try:
        async for chunk in stream:
            if chunk.index == 0 and chunk.text:
                write(chunk.text if texts[0] else heading(0) + chunk.text)
            texts[chunk.index] += chunk.text
    finally:  # after an error too, so that nothing already paid for is lost
        if texts:
            write("\n" if texts[0] else heading(0) + "\n")
            write("".join(f"\n{heading(index)}{texts[index]}\n" for index in range(1, n)))
    return stream.result
