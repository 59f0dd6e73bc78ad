"""Tool calls and typed output: held to a grammar on a raw route, or else left to the server's chat route."""

import json
import re
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from forkpoint.backends.formats.families import HERMES
from forkpoint.backends.formats.forced import ForcedText
from forkpoint.backends.formats.grammar import call_grammar
from forkpoint.backends.formats.notations import Gbnf
from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.routes.entries import call_step
from forkpoint.backends.remote.routes.route import ChatTurn, Exchange, Route, template_fields
from forkpoint.core.errors import CapabilityError
from forkpoint.core.formats.call_parser import ToolCallParser
from forkpoint.core.formats.calls import CallFormat
from forkpoint.core.formats.patterns import regex_gbnf
from forkpoint.core.request.prompt import Message, Prompt
from forkpoint.core.request.tools import Json, ReplyFormat
from forkpoint.core.sampling.step import Step

_JSON_CALL = CallFormat('{"name": "', '", "arguments": ', "}")
"""What `_call_schema` has a model write."""


async def stream(route: Route, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
    prompt = exchange.context.prompt
    is_call = exchange.form == "call"
    if exchange.context.is_raw:
        if is_call:
            exchange.grammar = _grammar(route, exchange)
        elif prompt.format.regex:
            exchange.grammar = regex_gbnf(prompt.format.regex)
        if is_call and exchange.grammar is not None:
            async with aclosing(_with_forced_marked(route, exchange)) as groups:
                async for group in groups:
                    yield group  # the core parses the model's own form
            return
        by_schema = is_call
        exchange.schema = _call_schema(prompt.format) if is_call else prompt.format.schema
        reply = _with_forced_marked(route, exchange)
    else:
        by_schema = is_call and (prompt.tools_in_messages or exchange.dialect.tool_choice == "ignored")
        reply = route.chat(_request(exchange, by_schema), exchange)

    reader = ToolCallParser(_JSON_CALL, prompt.format.parameters)
    text = bytearray()
    called = list[str]()
    async with aclosing(reply) as groups:
        async for group in groups:
            draft = group[-1].draft
            data = b"".join(step.draft.token.bytes for step in group if step.draft)
            if draft and draft.token.is_end:
                _check_constraint_applied(route, exchange, called, text)
                group = [replace(step, channel="tool") for step in group] if by_schema else group
            elif by_schema and exchange.context.is_raw:  # each token stays, with its id
                group = [_as_call(step, reader) for step in group]
            elif group[0].channel == "answer" and by_schema:
                group = [call_step(data, reader.feed(data))]
            elif group[0].channel == "answer":
                text += data
            called += [part.name for step in group for part in step.tool_calls if part.name]
            yield group


async def _with_forced_marked(route: Route, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
    """A draft under the server's grammar. Only a training record needs to know what that forced."""
    context = exchange.context
    forced = None
    if context.ids is not None:
        if exchange.schema is None:
            forced = ForcedText(
                context.prompt.format, context.format.calls if exchange.form == "call" else None
            )
        else:
            typed = {"type": "json_schema", "json_schema": {"schema": exchange.schema}}
            forced = ForcedText(ReplyFormat(response_format=typed), None)

    def marked(step: Step) -> Step:
        if forced and step.draft and forced.take(step.draft.token):
            return replace(step, draft=step.draft._replace(is_forced=True))
        return step

    async with aclosing(route.stream(exchange)) as groups:
        async for group in groups:
            yield [marked(step) for step in group]


def _as_call(step: Step, reader: ToolCallParser) -> Step:
    assert step.draft is not None
    return replace(step, channel="tool", tool_calls=tuple(reader.feed(step.draft.token.bytes)))


def _grammar(route: Route, exchange: Exchange) -> str | None:
    """For calls in the model's own form. None where only a JSON schema can bind a required one."""
    format = exchange.context.format.calls
    reply = exchange.context.prompt.format
    if route.constraints != "grammar" or format is None:
        return None
    if format == HERMES and exchange.context.prompt.tools_in_messages and reply.parallel is None:
        reply = replace(reply, parallel=False)  # a model that was not trained on tools goes on calling
    notation = Gbnf()
    grammar = call_grammar(notation, format, reply)
    return None if notation.unenforced and reply.choice == "required" else grammar


def chat_fields(exchange: Exchange, requires_call: bool) -> dict[str, Any]:
    """What a chat route takes of a prompt besides its messages."""
    prompt = exchange.context.prompt
    fields = template_fields(prompt) | _choice_fields(prompt, exchange.dialect, requires_call)
    if not exchange.dialect.template_kwargs and fields.pop("chat_template_kwargs", None):
        message = (
            "This API takes no chat_template_kwargs, so they were left out. Use its own extra_body fields."
        )
        exchange.ledger.note("ignored_setting", message)
    return fields


def _choice_fields(prompt: Prompt, dialect: Dialect, required: bool) -> dict[str, Any]:
    reply = prompt.format
    fields = dict[str, Any]()
    if not prompt.shown_tools:
        return fields
    if reply.parallel is not None:
        fields["parallel_tool_calls"] = reply.parallel
    if required and reply.named and dialect.tool_choice == "named":
        fields["tool_choice"] = {"type": "function", "function": {"name": reply.named}}
    elif required:
        fields.update(tool_choice="required", tools=reply.callable)
    return fields


def _request(exchange: Exchange, by_schema: bool) -> ChatTurn:
    prompt = exchange.context.prompt
    dialect = exchange.dialect
    required = exchange.form == "call"
    fields = chat_fields(exchange, required and not by_schema)
    typed = prompt.format.schema if exchange.form == "typed" else None
    schema = _call_schema(prompt.format) if by_schema else typed
    if schema is not None:
        has_schema = "json_schema" in (prompt.format.response_format or ())
        as_given = not by_schema and (dialect.json_object or has_schema)
        spelled = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        fields["response_format"] = prompt.format.response_format if as_given else spelled
    return ChatTurn(_messages(exchange), fields, schema)


def _messages(exchange: Exchange) -> Sequence[Message]:
    """No server parses a call that follows a prefill, so prose before one goes back as a turn of its own."""
    prompt = exchange.context.prompt
    messages = prompt.messages or ()
    written = prompt.prefill + exchange.output_text()
    if written.strip():
        exchange.ledger.note("resumed_call")
    prose = written.rpartition(exchange.context.format.thinking.closer)[2].strip()
    if not prose:
        return messages
    nudge = {"role": "user", "content": "Go on: make that tool call."}
    return [*messages, {"role": "assistant", "content": prose}, nudge]


def _call_schema(reply: ReplyFormat) -> Json:
    """One call to any callable tool. Each schema lies under $defs, with its references moved along."""
    calls = []
    definitions = {}
    for index, (name, parameters) in enumerate(reply.parameters.items()):
        home = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = _moved(parameters, home)
        properties = {"name": {"const": name}, "arguments": {"$ref": home}}
        calls.append(
            {
                "type": "object",
                "properties": properties,
                "required": [*properties],
                "additionalProperties": False,
            }
        )
    return {"anyOf": calls, "$defs": definitions}


def _moved(schema: Any, home: str) -> Any:
    if isinstance(schema, list):
        return [_moved(part, home) for part in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: _moved(value, home) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = home + target[1:]
    return moved


def _check_constraint_applied(
    route: Route, exchange: Exchange, called: Sequence[str], text: bytearray
) -> None:
    """Some servers take these fields and then ignore them."""
    named = exchange.context.prompt.format.named
    if exchange.form == "call" and (not called or (named and named not in called)):
        raise CapabilityError(
            f"{route.base} made no tool call of the kind that was required. If it can enforce a JSON schema, "
            "set dialect={'tool_choice': 'ignored'}."
        )
    if exchange.form == "typed" and not called:
        is_inline = not exchange.context.is_raw  # a raw route's draft begins after the thinking
        answer = text.rpartition(exchange.context.format.thinking.closer.encode())[2] if is_inline else text
        _check_typed(answer.decode(errors="replace"), exchange.context.prompt.format, route.base)


def _check_typed(answer: str, reply: ReplyFormat, url: str) -> None:
    if reply.regex:
        if not re.fullmatch(reply.regex, answer, re.ASCII):
            raise CapabilityError(
                f"{url} ignored the grammar: its reply does not match the regex. Upgrade it."
            )
        return
    try:
        document = json.loads(answer)
    except (ValueError, RecursionError):
        raise CapabilityError(
            f"{url} ignored response_format: its reply is not JSON. Ask for a tool call instead."
        ) from None
    fault = _schema_fault(document, reply.schema or {})
    if fault:
        raise CapabilityError(
            f"{url} did not keep to the schema: {fault}. The error's `partial` has the reply. Where the "
            "endpoint has logprobs and prefill, the rule `constrain` enforces it."
        )


def _schema_fault(document: Any, schema: Json) -> str | None:
    """None too for a schema that cannot be checked here, such as one with a pattern that Python lacks."""
    import jsonschema  # it takes a tenth of a second to load
    import referencing.exceptions

    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        kind.check_schema(dict(schema))
        # With an empty registry, no $ref is fetched.
        error = jsonschema.exceptions.best_match(
            kind(schema, registry=referencing.Registry()).iter_errors(document)
        )
    except (jsonschema.SchemaError, referencing.exceptions.Unresolvable, re.error, RecursionError):
        return None
    return None if error is None else f"at {error.json_path}, {error.message:.200}"
