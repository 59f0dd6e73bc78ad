"""The two languages of a grammar. Sequences, `|`, `?`, `*` and `{m,n}` are written alike in both."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from forkpoint.core.grammars.matcher import enforceable, json_lark
from forkpoint.core.json_schema import Schema


class Notation(ABC):
    """Collects the rules of one grammar. Each method returns an expression to use in another rule."""

    def __init__(self) -> None:
        self._bodies: list[str] = []
        self._until: dict[str, str] = {}
        self.unenforced: set[str] = set()
        """The keywords of a schema that the grammar does not hold the model to."""

    def rule(self, body: str = "") -> str:
        """A new rule. One that refers to itself is given its body later, by `define`."""
        self._bodies.append(body)
        return f"r{len(self._bodies) - 1}"

    def define(self, name: str, body: str) -> None:
        self._bodies[int(name[1:])] = body

    def literal(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False) if text else ""

    def any_of(self, options: Iterable[str]) -> str:
        unique = list(dict.fromkeys(options))
        group = " | ".join(filter(None, unique))
        if not group:
            return ""
        return f"({group})?" if "" in unique else f"({group})"

    def until(self, delimiter: str) -> str:
        """The rule for any text up to and including the first delimiter."""
        if delimiter not in self._until:
            self._until[delimiter] = self._rule_until(delimiter)
        return self._until[delimiter]

    def json(self, schema: Any, root: Schema) -> str | None:
        """The notation's own expression for a JSON schema. None if the notation has no such thing."""
        return None

    @abstractmethod
    def one_of(self, characters: str) -> str:
        """The expression for one character of a class, such as `[0-9]`."""

    @abstractmethod
    def _rule_until(self, delimiter: str) -> str: ...

    @abstractmethod
    def finish(self, start: str) -> str:
        """The text of the whole grammar."""


class Gbnf(Notation):
    """llama.cpp's, which vLLM and SGLang take too."""

    def one_of(self, characters: str) -> str:
        return characters

    def _rule_until(self, delimiter: str) -> str:
        # A rule for each count of the delimiter's characters that has been matched. Its first never recurs.
        states = [self.rule() for _ in delimiter]
        first = delimiter[0]
        for state, following, character in zip(states, [*states[1:], ""], delimiter, strict=True):
            others = "".join(f"\\x{ord(listed):02x}" for listed in {first: 0, character: 0})
            options = [f"{self.literal(character)} {following}", f"[^{others}] {states[0]}"]
            if character != first:
                options.append(f"{self.literal(first)} {states[1]}")
            self.define(state, " | ".join(options))
        return states[0]

    def finish(self, start: str) -> str:
        rules = [f"r{index} ::= {body}" for index, body in enumerate(self._bodies)]
        return "\n".join([f"root ::= {start}", *rules, ""])


class Lark(Notation):
    """llguidance's. It leaves out the keywords that llguidance lacks."""

    def __init__(self, spacing: tuple[str, str] = (", ?", ": ?")) -> None:
        """`spacing` has the patterns of JSON's comma and colon."""
        super().__init__()
        self._lazy: set[str] = set()
        # Given free whitespace, a small model can write it for ever.
        self._options = {
            "whitespace_flexible": False,
            "item_separator": spacing[0],
            "key_separator": spacing[1],
            "lenient": True,
        }

    def one_of(self, characters: str) -> str:
        return f"/{characters}/"

    def json(self, schema: Any, root: Schema) -> str:
        definitions = {name: root[name] for name in ("$defs", "definitions") if name in root}
        return self.rule(json_lark(enforceable({**definitions, **schema}, self.unenforced), self._options))

    def _rule_until(self, delimiter: str) -> str:
        name = self.rule(f"/(.|\\n)*/ {self.literal(delimiter)}")
        self._lazy.add(name)
        return name

    def finish(self, start: str) -> str:
        names = [
            f"r{index}[lazy]" if f"r{index}" in self._lazy else f"r{index}"
            for index in range(len(self._bodies))
        ]
        rules = [f"{name}: {body}" for name, body in zip(names, self._bodies, strict=True)]
        return "\n".join([f"start: {start}", *rules])
