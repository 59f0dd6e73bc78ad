"""The options that choose a backend, and those of a generation, for the commands that share them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, cast

import typer

from forkpoint.cli import arguments
from forkpoint.client import specs
from forkpoint.client.client import Client, Keywords, connect


@dataclass(frozen=True)
class Connection:
    backend: Annotated[str | None, typer.Option(help=arguments.TARGET_HELP)] = None
    model: arguments.Model = None
    dialect: arguments.Dialect = None
    emulate_prefill: Annotated[
        bool, typer.Option("--emulate-prefill", help="Ask for an opening where there is no prefill.")
    ] = False
    config: arguments.ConfigFile = None

    def connect(self, strategy: specs.Spec | None = None) -> Client:
        return connect(
            self.backend,
            model=self.model,
            dialect=arguments.structured(self.dialect, "--dialect"),
            strategy=strategy,
            config=self.config,
            emulate_prefill=self.emulate_prefill or None,
        )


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
    strict: Annotated[bool, typer.Option("--strict", help="Fail rather than approximate.")] = False
    logprobs: Annotated[bool, typer.Option(help="Record each token's logprob.")] = True
    max_prompt_tokens: Annotated[int | None, typer.Option(help="A longer prompt is an error.")] = None
    truncate_prompt: Annotated[
        bool, typer.Option("--truncate-prompt", help="Give placeholders for such a prompt instead.")
    ] = False
    max_requests: int | None = None
    max_billed_tokens: int | None = None
    deadline: Annotated[float | None, typer.Option(help="In seconds.")] = None

    @property
    def keywords(self) -> Keywords:
        return cast(Keywords, dataclasses.asdict(self))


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
