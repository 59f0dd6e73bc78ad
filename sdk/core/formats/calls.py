"""The markup in which a model writes tool calls."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

TAG = re.compile(r"<[^<>\n]{1,48}>|\[/?[A-Z_]{2,24}\]")
"""What a model's control tokens look like."""

CALL_ID = "{id}"
"""Stands in markup for the nine letters or digits with which Mistral's models number a call."""


@dataclass(frozen=True, slots=True)
class JsonArguments:
    def write(self, arguments: Mapping[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)


@dataclass(frozen=True, slots=True)
class TaggedArguments:
    """Arguments in the form before_key KEY before_value VALUE after_value. A VALUE is bare text or JSON."""

    before_key: str
    before_value: str
    after_value: str

    def write(self, arguments: Mapping[str, Any]) -> str:
        written = ""
        for key, value in arguments.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            written += self.before_key + key + self.before_value + text + self.after_value
        return written


@dataclass(frozen=True, slots=True)
class QuotedArguments:
    """Like JSON, but keys are bare, and text stands unescaped between two of a `quote` token."""

    quote: str

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, str):
            return self.quote + arguments + self.quote
        if isinstance(arguments, Mapping):
            return "{" + ",".join(f"{key}:{self.write(value)}" for key, value in arguments.items()) + "}"
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write, arguments)) + "]"
        return json.dumps(arguments)


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls are written: before NAME between ARGUMENTS (joint NAME between ARGUMENTS)* after.

    A model may leave out any whitespace of the markup.
    """

    before: str
    between: str
    after: str
    joint: str | None = None
    """The markup between two calls. It is None if a turn holds at most one call."""
    arguments: JsonArguments | TaggedArguments | QuotedArguments = JsonArguments()
    variants: tuple[tuple[str, str], ...] = ()
    """Parts of the markup, each with something else that the model may write in its place."""

    def spellings(self, markup: str) -> list[str]:
        """The ways in which a model may write one of the four pieces of markup."""
        varied = [markup.replace(part, other) for part, other in self.variants]
        return list(dict.fromkeys([markup, *varied]))

    def openers(self, tool_names: Iterable[str]) -> tuple[bytes, ...]:
        """The texts that show a call to have begun."""
        openers: list[str] = []
        for before in self.spellings(self.before):
            tag = TAG.match(before.lstrip())
            if tag:
                openers.append(tag[0])
            elif before.startswith("{"):  # only a tool's name tells it from an answer in JSON
                openers += [f'{before}{name}"' for name in tool_names]
            else:
                openers.append(before.lstrip())
        return tuple(opener.encode() for opener in dict.fromkeys(openers))

    @property
    def markup(self) -> str:
        """Every tag that it uses, in no order."""
        pieces = [self.before, self.between, self.after, self.joint or "", self.arguments.write({"": ""})]
        return "".join([*pieces, *(other for _, other in self.variants)])

    def write(self, *calls: tuple[str, Mapping[str, Any]]) -> str:
        """Calls, each a name and its arguments, as a template would write them. Any id is left out."""
        joint = self.after + "\n" + self.before if self.joint is None else self.joint
        bodies = [name + self.between + self.arguments.write(arguments) for name, arguments in calls]
        written = self.before + joint.join(bodies) + self.after if calls else ""
        for part, other in self.variants:
            written = written.replace(part, other) if CALL_ID in part else written
        return written


def markup_pattern(markup: str) -> str:
    """A regular expression for a piece of markup, with whitespace allowed around every character."""
    parts = [r"\s*".join(map(re.escape, "".join(part.split()))) for part in markup.split(CALL_ID)]
    return r"\s*" + r"\w+".join(parts)
