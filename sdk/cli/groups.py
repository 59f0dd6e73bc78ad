"""The options that choose a backend, and those of a generation, for the commands that share them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from forkpoint.cli import arguments
from forkpoint.client import specs
from forkpoint.client.client import Client, connect
from forkpoint.client.keywords import Keywords, merge_options
from forkpoint.core.errors import ConfigError

_Structured = Annotated[str | None, typer.Option(metavar="JSON", help="In JSON or inline TOML.")]


@dataclass(frozen=True)
class Connection:
    backend: Annotated[str | None, typer.Option(help=arguments.TARGET_HELP)] = None
    model: Annotated[str | None, typer.Option(help="The model's name, if the server has several.")] = None
    dialect: Annotated[str | None, typer.Option(help="A name, or a JSON or TOML table of its fields.")] = None
    emulate_prefill: Annotated[
        bool | None, typer.Option("--emulate-prefill", help="Ask for an opening where there is no prefill.")
    ] = None
    set: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Any other setting of a profile. May be repeated."),
    ] = None
    config: Annotated[Path | None, typer.Option(help="The config file, instead of ./forkpoint.toml.")] = None

    def connect(self, strategy: specs.StrategySpec | None = None) -> Client:
        settings = arguments.assignments(self.set, "--set")
        if settings.keys() & {"api_key", "api_key_env"}:
            raise ConfigError("Others can read a command line. Put the key in FORKPOINT_API_KEY.")
        if own := settings.keys() & {"backend", "target", "strategy", "config"}:
            raise ConfigError(f"--set cannot give {own.pop()}. Use --backend, --strategy or --config.")
        dialect = arguments.structured(self.dialect, "--dialect")
        flags = {"model": self.model, "dialect": dialect, "emulate_prefill": self.emulate_prefill}
        return connect(self.backend, strategy=strategy, config=self.config, **merge_options(settings, flags))


@dataclass(frozen=True)
class Shortcuts:
    """The common jobs. Each adds to the strategy, whether that comes from --strategy or from a profile."""

    ban: Annotated[
        list[str] | None, typer.Option(metavar="PHRASE", help="Never write this. May be repeated.")
    ] = None
    ban_file: Annotated[
        list[Path] | None, typer.Option(help="A list of phrases to ban. May be repeated.")
    ] = None
    skip_stop_words: Annotated[
        bool,
        typer.Option("--skip-stop-words", help="Match banned phrases across words such as 'a' and 'of'."),
    ] = False
    no_loops: Annotated[bool, typer.Option("--no-loops", help="Step out of a reply that repeats itself.")] = (
        False
    )
    regex: Annotated[str | None, typer.Option(help="Hold the answer to this regular expression.")] = None
    vote: Annotated[
        int | None, typer.Option(metavar="WIDTH", help="Vote among up to so many samples, until 95% sure.")
    ] = None

    def added_to(self, llm: Client) -> Client:
        lists: list[dict[str, Any]] = [{"phrases": self.ban}] if self.ban else []
        lists += [{"file": file} for file in self.ban_file or ()]
        if self.skip_stop_words and not lists:
            raise ConfigError("--skip-stop-words is for a ban. Add --ban or --ban-file.")
        added = [{"name": "ban", **entries, "skip_stop_words": self.skip_stop_words} for entries in lists]
        if self.no_loops:
            added.append({"name": "loop_guard"})
        if self.regex is not None:
            added.append({"name": "constrain", "regex": self.regex})
        if self.vote is not None:
            added.append({"name": "vote", "width": self.vote, "confidence": 0.95})
        if added:
            llm.strategy = specs.build([*llm._parts, *added])
        return llm


@dataclass(frozen=True)
class Generation:
    n: Annotated[int | None, typer.Option("-n", help="How many samples.")] = None
    max_tokens: Annotated[int | None, typer.Option(help="For each sample; 1024 by default.")] = None
    seed: int | None = None
    system: Annotated[str | None, typer.Option(help="A system message.")] = None
    prefill: Annotated[str | None, typer.Option(help="The start of the answer.")] = None
    stop: Annotated[list[str] | None, typer.Option(help="End before this text. May be repeated.")] = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    strict: Annotated[bool | None, typer.Option(help="Fail rather than approximate.")] = None
    logprobs: Annotated[bool, typer.Option(help="Record each token's logprob.")] = True
    max_prompt_tokens: Annotated[int | None, typer.Option(help="A longer prompt is an error.")] = None
    truncate_prompt: Annotated[
        bool, typer.Option("--truncate-prompt", help="Give placeholders for such a prompt instead.")
    ] = False
    chat_template_kwargs: _Structured = None
    extra_body: _Structured = None
    tools: _Structured = None
    tool_choice: Annotated[str | None, typer.Option(help="auto, none, required, or a tool's name.")] = None
    parallel_tool_calls: bool | None = None
    response_format: _Structured = None
    max_requests: Annotated[int | None, typer.Option(help="A budget, for each prompt.")] = None
    max_billed_tokens: Annotated[int | None, typer.Option(help="A budget, for each prompt.")] = None
    deadline: Annotated[float | None, typer.Option(help="In seconds.")] = None

    @property
    def keywords(self) -> Keywords:
        values = dataclasses.asdict(self)
        for name in ("chat_template_kwargs", "extra_body", "tools", "tool_choice", "response_format"):
            values[name] = arguments.structured(values[name], f"--{name.replace('_', '-')}")
        return cast(Keywords, values)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter as options, and hand the command the dataclass."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: it.annotation for name, it in parameters.items() if dataclasses.is_dataclass(it.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def grouped(**values: Any) -> None:
        built = {
            name: groups[name](**{it: values.pop(it) for it in fields}) for name, fields in members.items()
        }
        command(**values, **built)

    flat = [inner for name, it in parameters.items() for inner in members.get(name, {name: it}).values()]
    grouped.__annotations__ = {it.name: it.annotation for it in flat}
    cast(Any, grouped).__signature__ = inspect.Signature([it.replace(kind=it.KEYWORD_ONLY) for it in flat])
    return grouped
