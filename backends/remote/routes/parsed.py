"""Tool calls and typed output. The server's chat route writes, enforces and parses them."""

import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from forkpoint.backends.calls import HERMES, ToolCallParser
from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.routes.entries import call_step
from forkpoint.backends.remote.routes.route import ChatTurn, Exchange, Route, template_fields
from forkpoint.core.errors import CapabilityError
from forkpoint.core.request.prompt import THINK_CLOSE, Message, Prompt
from forkpoint.core.request.tools import Json, ReplyFormat
from forkpoint.core.sampling.step import Step


async def stream(route: Route, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
    prompt = exchange.context.prompt
    required = exchange.form == "call"
    by_schema = required and (prompt.tools_in_messages or exchange.dialect.tool_choice == "ignored")
    reader = ToolCallParser(prompt.format.parameters, HERMES.between)
    text = bytearray()
    called = list[str]()
    async with aclosing(route.chat(_request(exchange, by_schema), exchange)) as groups:
        async for group in groups:
            draft = group[-1].draft
            data = b"".join(step.draft.token.bytes for step in group if step.draft)
            if draft and draft.token.is_end:
                _check_constraint_applied(route, exchange, called, text)
            elif group[0].channel == "answer" and by_schema:
                group = [call_step(data, reader.feed(data))]
            elif group[0].channel == "answer":
                text += data
            called += [part.name for part in group[0].tool_calls if part.name]
            yield group


def choice_fields(prompt: Prompt, dialect: Dialect, required: bool) -> dict[str, Any]:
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
    fields = template_fields(prompt) | choice_fields(prompt, dialect, required and not by_schema)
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
    if not (prose := written.rpartition(THINK_CLOSE)[2].strip()):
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
        try:
            json.loads(text.rpartition(THINK_CLOSE.encode())[2])
        except (ValueError, RecursionError):
            raise CapabilityError(
                f"{route.base} ignored response_format: its reply is not JSON. Ask for a tool call instead."
            ) from None
