"""forkpoint doctor"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import typer

from forkpoint.cli import running
from forkpoint.cli.groups import Connection, with_groups
from forkpoint.cli.terminal import table, write
from forkpoint.client import specs
from forkpoint.client.client import Client
from forkpoint.core.contracts.backend import Capabilities, Needs
from forkpoint.core.errors import ConfigError, ForkpointError
from forkpoint.core.fidelity import NOTES, Code, Note
from forkpoint.core.plan.declarations import Declaration
from forkpoint.core.plan.rules import RewindMethod, plan_rules, rewind_method
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.step import ALL
from forkpoint.core.search.search import Independent, Strategy

_TRIAL: dict[str, Any] = {"n": 2, "max_tokens": 6, "seed": 0, "deadline": 60}
_PREFILL = {"ids": "yes, as token ids", "text": "yes, as text", "emulated": "emulated", "none": "no"}
_CACHED_PROMPT = "Count on from here: " + "one, two, three, four, five, six, seven, " * 5
_FEW_MISSES = 32
_CACHE_FIXES = {
    "vllm": "Start vLLM with --enable-prefix-caching --enable-prompt-tokens-details, and with "
    "--block-size 32 or less: only whole blocks are cached, and on a CPU they have 128 tokens.",
    "sglang": "Start SGLang without --disable-radix-cache, and with a small --page-size.",
    "llamacpp": "For a model with a sliding window, start llama-server with --swa-full.",
    "ollama": "Ollama caches prompts without reporting it, so nothing needs to change.",
}
_HEADING = ("strategy", "runs", "why", "requests", "means, and their cost in requests")
_FALLBACKS = {
    "redraw": "rewind and draw again: 1, and 1 a try",
    "whole_reply": "the whole reply again: 1 a try",
    "auto": "the whole reply again, unless it has streamed: 1 a try",
    "edit": "edit the text: 1",
    "cut": "end the reply: 1",
}
# The note that each method gives once a rule rewinds, which it may not do in a short trial.
_FORESEEN: dict[RewindMethod, Code] = {"redraw": "redrawn", "edit": "edited_text", "cut": "cut_short"}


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
        switches: dict[str, Any] = {
            name: llm._defaults.get(name) or {} for name in ("chat_template_kwargs", "extra_body")
        }
        offered = await llm.backend.capabilities_for(Prompt(**switches), Needs(ranks=1, prefill=True))
        facts = {
            "model": llm.backend.model,
            "prefill": _PREFILL[offered.prefill],
            "logprobs": {ALL: "all", 0: "no"}.get(offered.ranks, f"top {offered.ranks}"),
            "attention": "yes" if offered.attention else "no",
            **await llm.backend.describe(),
        }
        # Under the profile's budgets or stop strings, a trial that wrote nothing would pass for exact.
        bare = Client(llm.backend)
        if offered.resumes:
            facts["prefix cache"] = await _cache_hits(bare, facts.get("dialect", ""), switches)
        write(table(list(facts.items())) + "\n")

        rows: list[Sequence[str]] = [_HEADING]
        notes = list[Note]()
        for name in specs.names():
            try:
                row = await _try(bare, name, offered, _TRIAL | switches, notes)
            except ForkpointError as error:
                row = (name, "not at all", str(error))
            except Exception as error:
                row = (name, "not at all", f"its code raised {error!r}")  # as a plugin's may
            rows.append(row)
        write(table(rows))
        write(
            f"\nThe requests are those of a trial: {_TRIAL['n']} samples of {_TRIAL['max_tokens']} tokens.\n"
        )

        if notes:
            write("\n" + table([(note.code, note.message) for note in dict.fromkeys(notes)]))
        if offered.advice and offered.lacks(Needs(ranks=1, prefill=True)):
            write(f"\n{offered.advice}\n")


async def _cache_hits(llm: Client, dialect: str, switches: dict[str, Any]) -> str:
    """How much of a prompt that comes again is cached. After a rejected draft, the rest is read anew."""
    try:
        for _ in range(2):
            usage = (await llm.generate(_CACHED_PROMPT, max_tokens=1, deadline=60, **switches)).usage
    except ForkpointError as error:
        return f"not measured: {error}"
    found = f"{usage.cached_tokens} of {usage.prompt_tokens} tokens of a repeated prompt"
    if usage.prompt_tokens - usage.cached_tokens <= _FEW_MISSES:
        return found
    fix = _CACHE_FIXES.get(dialect.partition(",")[0], "Turn the server's prefix cache on, if it has one.")
    return f"{found} were reported as cached, so each rejected draft may cost the rest again. {fix}"


async def _try(
    llm: Client, name: str, offered: Capabilities, options: dict[str, Any], notes: list[Note]
) -> Sequence[str]:
    """The strategy's row. Its notes are added to `notes`."""
    try:
        strategy = specs.parse(specs.example(name))
    except ConfigError as error:  # a plugin that is broken, or has a setting without a default
        return (name, "not tried", str(error))
    if not strategy.runs_on(offered):
        return (name, "not at all", f"no {', no '.join(offered.lacks(strategy.needs))}")
    result = await llm.generate("Tell a story.", strategy=specs.example(name), **options)
    methods = plan_rules(strategy.rules, offered).rewind_methods
    found = [*result.fidelity.notes, *(NOTES[_FORESEEN[method]] for method in methods & _FORESEEN.keys())]
    notes += found
    codes = ", ".join(dict.fromkeys(note.code for note in found))
    how = "approximately" if found else "exactly"
    return (name, how, codes, str(result.usage.requests), _means(strategy, offered))


def _means(strategy: Strategy, offered: Capabilities) -> str:
    search = strategy.search
    if not search.runs_on(offered):
        return "draw more and pick: 1 a draw"
    if search.needs.prefill:
        return "fork and resume: 1 for each stretch of a branch"
    if not isinstance(search, Independent):
        return "compare whole samples: up to 1 a sample"
    plan = plan_rules(strategy.rules, offered)
    if plan.samplers and offered.ranks < ALL:
        return "the server's own sampler: 1, and 1 a correction"
    if plan.samplers:
        return "the engine's own sampler"
    if not plan.trusts_drafts:
        return "draft and verify: 1 a rejected draft"
    return "; ".join(_means_of_rule(rule, offered) for rule in plan.declarations)


def _means_of_rule(rule: Declaration, offered: Capabilities) -> str:
    method = rewind_method(rule, offered)
    if method != "resume":
        return _FALLBACKS[method]
    if not rule.needs.prefill:
        return "the backend's own draws: up to 1 a sample"
    excludes = rule.needs.fallback in ("whole_reply", "cut")
    return "rewind and exclude: 1, and 1 a rewind" if excludes else "step in and resume: 1, and 1 each time"
