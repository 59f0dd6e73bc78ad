"""All that a program can lean on, a line for each name.

python -m tests.support.surface > tests/released/surface.txt
"""

import dataclasses
import importlib
import inspect
import json
from typing import get_args

import typer

from forkpoint import ForkpointError, cli
from forkpoint.backends.local.settings import LocalSettings
from forkpoint.backends.remote.dialects import DIALECTS, Dialect
from forkpoint.backends.remote.settings import RemoteSettings
from forkpoint.backends.tinker.backend import TinkerSettings
from forkpoint.client import keywords, specs
from forkpoint.core.fidelity import Code
from forkpoint.core.results import plain
from forkpoint.core.results.usage import FinishReason
from forkpoint.openai_api.request import ChatRequest
from forkpoint.report.scores import Scores

PACKAGES = [
    "forkpoint",
    "forkpoint.backends",
    "forkpoint.backends.local",
    "forkpoint.backends.remote",
    "forkpoint.backends.tinker",
    "forkpoint.batch",
    "forkpoint.openai_api",
    "forkpoint.report",
    "forkpoint.testing",
    "forkpoint.trl",
]

# Users are handed these, and never build one.
_HANDED_OUT = """Client BlockingClient Stream BlockingStream Result Sample SampleToken Chunk ToolCall Outcome
Usage Fidelity Note Experience Run Kept Rng Branch Ask Ledger Prompt Page Choice Episode BlockingEpisode"""

# Shared between the package's own modules, and so without an underscore.
_INTERNAL = {
    "Rule": "changed fields intervenes parse ranks_read reads_logprobs title",
    "Search": "changed fields parse reads_logprobs title",
    "Limits": "changed example fields name parse plain_text require title",
    "Result": "has_logprobs",
    "ContextLengthError": "over",
    "Rng": "split",
    "Step": "estimated lacks with_draft with_lumped_tail",
    "Sampling": "changed has_penalty",
    "Cursor": """attachments binds_calls can_reuse drawn_notes forget forget_between format ids is_raw
    min_window node remembered""",
    "DraftCursor": """attachments binds_calls can_reuse drawn_notes forget forget_between format ids is_live
    is_raw min_window node remembered""",
    "Prompt": "format involves_tools tools_in_messages",
    "Ledger": """billed_tokens cached_tokens deadline estimated fidelity last_fault lost_mass
    max_billed_tokens max_requests model outages produced_tokens prompt_length prompt_tokens record
    requests rewinds seeded steered_steps strict unseen_tokens usage""",
}

# Set in __init__, where no class shows them.
_ATTRIBUTES = {
    "Client": "backend",
    "Branch": "answer fork_position parent rng rules score selected",
    "Cursor": "channels prompt_ids prompt_text tokens",
    "DraftCursor": "channels ledger prompt_ids prompt_text tokens",
    "Halt": "reason",
    "BackendError": "status",
}

# Optional fields that follow a constructor's first release. Each has its own line, and the old one stays.
_ADDED_FIELDS = {
    "Limits": "media_urls total_tokens stored_responses stored_bytes",
    "make_app": "only_known_models",
    "Needs": "fallback tries all_logits window_is_optional",
    "Rewind": "exclude rest gives_up",
    "Capabilities": "media biases_tokens enforces runs_samplers",
    "ToyBackend": "prefill",
    "Draft": "is_forced",
    "Sampling": "presence_penalty frequency_penalty",
    "batch": "column",
    "to_trinity": "behavior_logprobs",
}


def lines():
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in sorted(module.__all__):
            yield from _object(f"{package}.{name}", getattr(module, name))
    for name in specs.names():
        part = specs.lookup(name)
        yield f"strategy {name}: forkpoint.strategies.{part.__name__}"
        for setting, field in part.fields().items():
            default = "" if field.default is dataclasses.MISSING else f" = {json.dumps(field.default)}"
            yield f"strategy {name}.{setting}{default}"
    yield from ("forkpoint.__version__", "command --version")
    for command in cli.COMMANDS:
        yield from (f"command {command} {flag}" for flag in flags(command))
    tables = {
        "option": keywords.Keywords.__annotations__,
        "profile": ["backend", "strategy", "api_key_env", *keywords.DEFAULTS],
        "endpoint setting": RemoteSettings.fields(),
        "local setting": LocalSettings.fields(),
        "tinker setting": TinkerSettings.fields(),
        "dialect": DIALECTS,
        "dialect field": [field.name for field in dataclasses.fields(Dialect)],
        "request field": ChatRequest.__struct_fields__,
        "generate --json": plain._RESULT,
        "generate --json sample": plain._SAMPLE,
        "generate --json token": plain._TOKEN,
        "compare --json": [field.name for field in dataclasses.fields(Scores) if field.repr],
        "fidelity code": get_args(Code),
        "finish reason": get_args(FinishReason),
    }
    for kind, names in tables.items():
        yield from (f"{kind} {name}" for name in sorted(names))


def flags(command):
    for parameter in typer.main.get_command(cli.build_app(command)).commands[command].params:
        names = [*parameter.opts, *parameter.secondary_opts]
        yield from (name if name.startswith("-") else name.upper() for name in names)


def _object(path, it):
    if not (inspect.isclass(it) and it.__module__.startswith("forkpoint")):
        yield path + (_signature(it) if inspect.isfunction(it) else "")
        return
    name = it.__name__
    is_built = name not in _HANDED_OUT.split() and not issubclass(it, ForkpointError)
    yield path + (_signature(it) if is_built else "")
    ours = [base for base in it.__mro__ if base.__module__.startswith("forkpoint")]
    members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
    members = members.union(_ATTRIBUTES.get(name, "").split()).difference(_INTERNAL.get(name, "").split())
    for member in sorted(member for member in members if not member.startswith("_")):
        value = getattr(it, member, None)
        yield f"{path}.{member}" + (_signature(value) if inspect.isroutine(value) else "")


def _signature(function):
    """Names, order and which may be left out; types and the defaults' values are not part of it."""
    parameters = [
        it.replace(annotation=it.empty, default=it.empty if it.default is it.empty else ...)
        for it in inspect.signature(function).parameters.values()
        if it.name != "self" and not it.name.startswith("_")
    ]
    added = _ADDED_FIELDS.get(function.__name__, "").split()
    parameters = [
        it for it in parameters if not (it.name in added and it.kind is it.KEYWORD_ONLY and it.default is ...)
    ]
    while parameters and parameters[-1].name in added and parameters[-1].default is ...:
        parameters.pop()
    kind = " async" if inspect.iscoroutinefunction(function) else ""
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...") + kind


if __name__ == "__main__":
    print(*lines(), sep="\n")
