"""Finding a cycle of tool calls at the end of a conversation."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from forkpoint.core.request.prompt import PARTS, Message
from forkpoint.core.sampling.calls import arguments_value

_LONGEST_CYCLE = 4  # calls


class AnsweredCall(NamedTuple):
    name: str
    arguments: Any
    result: Any


def cycle_at_end(messages: Sequence[Message], copies: int) -> list[AnsweredCall]:
    """The shortest run of calls that the conversation ends with `copies` times, with the same results."""
    calls = _latest_calls(messages)
    for length in range(1, _LONGEST_CYCLE + 1):
        if calls[-length * copies :] == calls[-length:] * copies:
            return calls[-length:]
    return []


def _latest_calls(messages: Sequence[Message]) -> list[AnsweredCall]:
    """The calls since the user last spoke. Some servers give every call the same id, so ids count by turn."""
    calls: list[AnsweredCall] = []
    results: list[Message] = []
    for message in reversed(messages):
        if message["role"] == "tool":
            results.insert(0, message)
        elif message.get("tool_calls"):
            calls[:0] = _with_results(message["tool_calls"], results)
            results = []
        elif message["role"] == "user":
            break
    return calls


def _with_results(calls: Sequence[Any], results: Sequence[Message]) -> list[AnsweredCall]:
    answered = []
    for call in calls:
        own = [result for result in results if result.get("tool_call_id") in (None, call.get("id"))]
        given = call["function"].get("arguments") or "{}"
        arguments = arguments_value(given if isinstance(given, str) else json.dumps(given))
        said = [(arguments_value(result["content"]), result.get(PARTS)) for result in own]
        answered.append(AnsweredCall(call["function"]["name"], arguments, said))
    return answered
