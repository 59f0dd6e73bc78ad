"""How tool calls and typed output are asked for: by a grammar on a raw route, or else from the chat route."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from forkpoint.backends.formats.families import HERMES
from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.http.errors import RetryableError
from forkpoint.backends.remote.wire.request import ChatTurn, DraftRequest, RenderedPrompt
from forkpoint.backends.remote.wire.route import Route, chat_fields
from forkpoint.core.contracts.backend import Form
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import BackendError
from forkpoint.core.formats.patterns import regex_gbnf
from forkpoint.core.grammars.calls import call_grammar, call_schema
from forkpoint.core.grammars.notations import Gbnf
from forkpoint.core.json_schema import without_assertions
from forkpoint.core.request.prompt import Message
from forkpoint.core.request.tools import Json, ReplyFormat

_ABOUT_GRAMMAR = re.compile(r"schema|grammar|pattern|regex", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Constraint:
    """What one part of a reply is held to."""

    reply: ReplyFormat
    form: Form
    grammar: str | None = None
    """The constraint as a grammar in GBNF."""
    schema: Json | None = None
    """The schema of typed output, or of a call in the form of `JSON_CALL`."""

    @classmethod
    def of(
        cls, reply: ReplyFormat, form: Form, rendered: RenderedPrompt, route: Route, dialect: Dialect
    ) -> Constraint:
        if form == "typed" and reply.regex:
            return cls(reply, form, grammar=regex_gbnf(reply.regex))
        if form == "typed":
            return cls(reply, form, schema=reply.schema)
        if rendered.is_raw:
            grammar = _own_form_grammar(rendered, route)
            return cls(reply, form, grammar, call_schema(reply) if grammar is None else None)
        ignores_choice = rendered.prompt.tools_in_messages or dialect.tool_choice == "ignored"
        return cls(reply, form, schema=call_schema(reply) if form == "call" and ignores_choice else None)

    @property
    def is_call_by_schema(self) -> bool:
        return self.form == "call" and self.schema is not None


class SentSchema:
    """What a request has of a constraint's schema. It is less once the server has failed to compile it."""

    def __init__(self, constraint: Constraint) -> None:
        self.constraint = constraint
        self.schema = constraint.schema
        self._bare_failures = 0

    @property
    def is_loosened(self) -> bool:
        return self.schema is not self.constraint.schema

    def loosen(self, request: DraftRequest, error: BackendError) -> bool:
        """Leave more of the schema to the client, if `error` refuses it. Says whether to ask again."""
        refused = request.chat_turn.schema if request.chat_turn else request.schema
        names_schema = _ABOUT_GRAMMAR.search(str(error).partition(": ")[2]) is not None
        is_bare = type(error) is RetryableError and error.status == 500 and error.wait is None
        self._bare_failures += 1 if is_bare else 0
        # vLLM answers a bad pattern with a bare 500, which only comes again and again.
        may_hide_cause = is_bare and self._bare_failures > 1 and request.rendered.is_raw
        if refused is None or not (names_schema or may_hide_cause):
            return False
        if refused is not self.schema:
            return True  # another branch has loosened it meanwhile
        structure = without_assertions(refused)
        can_verify = request.rendered.is_raw and request.dialect.max_logprobs > 0
        if structure != refused:
            self.schema = structure
        elif names_schema and can_verify and structure.keys() - {"type"}:  # any server compiles a bare type
            self.schema = None
        return self.schema is not refused

    def put_in(self, request: DraftRequest, ledger: Ledger) -> DraftRequest:
        if request.rendered.is_raw:
            return replace(request, grammar=self.constraint.grammar, schema=self.schema)
        turn = ChatTurn(_messages(request, ledger), self._chat_fields(request), self.schema)
        return replace(request, chat_turn=turn)

    def _chat_fields(self, request: DraftRequest) -> dict[str, Any]:
        constraint = self.constraint
        requires_call = constraint.form == "call" and not constraint.is_call_by_schema
        fields = chat_fields(request.prompt, request.dialect, requires_call)
        if self.schema is None:
            return fields
        given = (constraint.form == "typed" and constraint.reply.response_format) or {}
        is_understood = "json_schema" in given or request.dialect.json_object
        if given and is_understood and not self.is_loosened:
            return {**fields, "response_format": given}
        described = {"name": "reply", **given.get("json_schema", {}), "schema": self.schema}
        return {**fields, "response_format": {"type": "json_schema", "json_schema": described}}


def _own_form_grammar(rendered: RenderedPrompt, route: Route) -> str | None:
    """The grammar of calls in the model's own form. None where only a schema can bind a required call."""
    format = rendered.format.calls
    reply = rendered.prompt.format
    if route.constraints != "grammar" or format is None:
        return None
    if format == HERMES and rendered.prompt.tools_in_messages and reply.parallel is None:
        reply = replace(reply, parallel=False)  # a model that was not trained on tools goes on calling
    notation = Gbnf()
    grammar = call_grammar(notation, format, reply)
    return None if notation.unenforced and reply.choice == "required" else grammar


def _messages(request: DraftRequest, ledger: Ledger) -> Sequence[Message]:
    """The messages to send. Prose goes back as a turn, since no server parses a call after a prefill."""
    messages = request.prompt.messages or ()
    written = request.prompt.prefill + request.output_text("answer")
    if written.strip():
        ledger.note("resumed_call")
    prose = written.rpartition(request.rendered.format.thinking.closer)[2].strip()
    if not prose:
        return messages
    nudge = {"role": "user", "content": "Go on: make that tool call."}
    return [*messages, {"role": "assistant", "content": prose}, nudge]
