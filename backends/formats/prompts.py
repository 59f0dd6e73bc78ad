"""Fits a prompt to a model's template."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace

from forkpoint.backends.formats.derive import ChatFormat
from forkpoint.backends.formats.families import HERMES
from forkpoint.backends.formats.history import (
    arguments_of,
    one_call_a_turn,
    regular,
    results_in_order,
    spelled_out,
)
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import BackendError, ConfigError, ContextLengthError, ForkpointError
from forkpoint.core.formats.calls import CallFormat
from forkpoint.core.formats.model_format import ModelFormat
from forkpoint.core.request.prompt import Message, Prompt, reasoning_of


def with_usable_tools(
    prompt: Prompt, chat: ChatFormat, ledger: Ledger, has_parser: bool = False
) -> tuple[Prompt, ModelFormat]:
    """Write into the messages what the template would drop, or write in a form that cannot be read.

    `has_parser` says that a server can read the template's own form, even where this side cannot.
    """
    is_readable = chat.model.calls is not None
    if not prompt.involves_tools or (chat.lists_tools and has_parser and not is_readable):
        return prompt, chat.model
    if is_readable and chat.lists_tools and chat.writes_calls:
        return prompt, chat.model

    ledger.note("emulated_tools")
    calls = chat.model.calls or HERMES
    if prompt.messages is None:  # whoever made the ids has written the tools into them
        return replace(prompt, tools_in_messages=True), replace(chat.model, calls=calls)
    messages = results_in_order(prompt.messages)
    if not (is_readable and chat.writes_calls):
        messages = _calls_as_text(messages, calls, keeps_results=is_readable and chat.writes_results)
    if prompt.shown_tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in prompt.shown_tools)
        example = calls.write(("NAME", {"KEY": "VALUE"}))
        guide = f"You have these tools:\n{listing}\n\nTo use one, write:\n{example}"
        # Into the first message, since some templates have no system role.
        first = messages[0]
        texts = [first["content"], guide] if first["role"] == "system" else [guide, first["content"]]
        messages[0] = {**first, "content": "\n\n".join(texts)}
    return replace(prompt, messages=messages, tools_in_messages=True), replace(chat.model, calls=calls)


async def render_fitted(prompt: Prompt, chat: ChatFormat, render: Callable[[Prompt], Awaitable[str]]) -> str:
    """Render the messages as they are if the template takes them, and else in a more regular form."""
    messages = list(prompt.messages or ())
    if not chat.takes_comments:
        messages = [_comment_as_reasoning(message) for message in messages]
    messages = results_in_order(messages)
    if not chat.writes_parallel_calls:
        messages = one_call_a_turn(messages)
    at_risk = _system_texts_at_risk(messages)

    refusals = []
    text = None
    for fitted in _narrower_forms(replace(prompt, messages=messages)):
        try:
            text = await render(replace(fitted, messages=chat.style.apply(fitted.messages or ())))
        except ForkpointError as error:
            if not is_refusal(error):
                raise
            refusals.append(error)
            continue
        if all(system_text in text for system_text in at_risk):
            break
    if text is None:
        raise refusals[0]
    return text


def _narrower_forms(prompt: Prompt) -> Iterator[Prompt]:
    yield prompt
    reply = replace(prompt.format, tools=[spelled_out(tool) for tool in prompt.format.tools])
    for has_system in (True, False):
        yield replace(prompt, messages=regular(prompt.messages or (), has_system), format=reply)


def _system_texts_at_risk(messages: Sequence[Message]) -> list[str]:
    """Some templates drop a system message without a word: beside a second one, or after a tool's result."""
    has_later_system = any(message["role"] == "system" for message in messages[1:])
    if not (has_later_system or messages[-1]["role"] == "tool"):
        return []
    texts = [message["content"].strip() for message in messages if message["role"] == "system"]
    return [
        text.partition("/")[0].rstrip() for text in texts
    ]  # a template may take out a switch like /no_think


def is_refusal(error: ForkpointError) -> bool:
    """Whether a template, here or on a server, would not take the messages."""
    if isinstance(error, BackendError):
        is_about_access = error.status in (401, 402, 403, 404, 408, 409, 429)
        is_bad_request = error.status is not None and 400 <= error.status < 500 and not is_about_access
        return is_bad_request and not isinstance(error, ContextLengthError)
    return isinstance(error, ConfigError)


def _comment_as_reasoning(message: Message) -> Message:
    if not (message.get("tool_calls") and message["content"].strip()):
        return message
    reasoning = "\n\n".join(filter(None, [reasoning_of(message), message["content"]]))
    return {**message, "content": "", "reasoning_content": reasoning}


def _calls_as_text(messages: Sequence[Message], calls: CallFormat, keeps_results: bool) -> list[Message]:
    written: list[Message] = []
    for message in messages:
        if message["role"] == "tool" and keeps_results:
            written.append(message)
            continue
        role = message["role"]
        texts = [message["content"]]
        made = [(call["function"]["name"], arguments_of(call)) for call in message.get("tool_calls") or ()]
        texts.append(calls.write(*made))
        if role == "tool":
            role = "user"
            texts = ["<tool_response>", *texts, "</tool_response>"]
        if written and written[-1]["role"] == role:  # some templates insist that roles alternate
            texts.insert(0, written.pop()["content"])
        reasoning = {"reasoning_content": reasoning_of(message)} if reasoning_of(message) else {}
        written.append({"role": role, "content": "\n".join(filter(None, texts)), **reasoning})
    return written
