"""forkpoint generate"""

import asyncio
import json
import sys
from collections import defaultdict
from typing import Annotated, Any

import msgspec
import typer

from forkpoint import specs
from forkpoint.cli import arguments
from forkpoint.cli.terminal import write
from forkpoint.client import Client, Keywords, connect
from forkpoint.core.errors import ConfigError
from forkpoint.core.result import Result


def generate(
    prompt: Annotated[
        str | None, typer.Argument(help="Read from standard input if left out, or '-'.")
    ] = None,
    backend: arguments.Target = None,
    strategy: arguments.Strategy = None,
    n: Annotated[int | None, typer.Option("-n", help="How many samples.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="For each sample; 1024 by default.")] = None,
    seed: int | None = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    prefill: Annotated[str | None, typer.Option(help="The start of the answer.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text. May be repeated.")] = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail rather than approximate.")] = False,
    max_requests: int | None = None,
    max_billed_tokens: int | None = None,
    deadline: Annotated[float | None, typer.Option(help="In seconds.")] = None,
    model: arguments.Model = None,
    dialect: arguments.Dialect = None,
    emulate_prefill: arguments.EmulatePrefill = False,
    config: arguments.ConfigFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")] = False,
) -> None:
    """Generate text. Usage and fidelity go to standard error."""
    llm = connect(
        backend,
        model=model,
        dialect=arguments.structured(dialect, "--dialect"),
        strategy=arguments.strategy_spec(strategy),
        config=config,
        emulate_prefill=emulate_prefill or None,
    )
    keywords = Keywords(
        n=specs.parse(llm.strategy).search.default_n if n is None else n,
        max_tokens=max_tokens,
        seed=seed,
        system=system,
        prefill=prefill,
        stop=stop,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        strict=strict,
        max_requests=max_requests,
        max_billed_tokens=max_billed_tokens,
        deadline=deadline,
    )
    result = asyncio.run(_run(llm, _read_prompt(prompt), keywords, as_json))
    cut_short = {sample.finish_reason for sample in result.samples} - {"stop"}
    ended = f"; ended by {', '.join(sorted(cut_short))}" if cut_short else ""
    print(f"{result.usage}; {result.fidelity}{ended}", file=sys.stderr)


def _read_prompt(argument: str | None) -> str:
    if argument not in (None, "-"):
        return str(argument)
    if argument is None and sys.stdin.isatty():
        raise ConfigError("There is no prompt. Give it as an argument, or pipe it in.")
    data = sys.stdin.buffer.read()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"Standard input is not UTF-8 (at byte {error.start}). Convert it first.") from None
    return text.replace("\r\n", "\n").rstrip("\n")


async def _run(llm: Client, prompt: str, keywords: Keywords, as_json: bool) -> Result:
    async with llm:
        if as_json:
            result = await llm.generate(prompt, **keywords)
            write(json.dumps(_to_json(result), ensure_ascii=False) + "\n")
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


def _to_json(result: Result) -> dict[str, Any]:
    document: dict[str, Any] = msgspec.to_builtins(result, builtin_types=[bytes])
    for sample in document["samples"]:
        for token in sample["tokens"]:
            token["bytes"] = list(token["bytes"])
            del token["top_logprobs"]
    return {"text": result.text, **document}
