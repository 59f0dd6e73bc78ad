"""Tool calls as text: how models mark them, how to read them, and what to do where a template has none."""

import codecs
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.request.prompt import Message, Prompt
from forkpoint.core.sampling.calls import ToolCall, new_call_id

OPENERS = tuple(
    marker.encode()
    for marker in (
        "<tool_call>",  # Hermes, Qwen, GLM, SmolLM
        "[TOOL_CALLS]",  # Mistral
        "<|python_tag|>",  # Llama 3
        "<function=",
        "<|tool_call|>",  # Granite, Phi-4
        "<|tool_call>",  # Gemma 4
        "<|tool_calls_section_begin|>",  # Kimi
        "<\uff5ctool\u2581calls\u2581begin\uff5c>",  # DeepSeek
        "to=functions.",  # gpt-oss
    )
)
"""How the common model families begin a call in the midst of other text."""

TRIAL_NAME = "zqtrial"
TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": TRIAL_NAME,
        "description": "Shows what a template does with tools.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}},
    },
}


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls are written: before NAME between ARGUMENTS (joint NAME between ARGUMENTS)* after."""

    before: str
    between: str
    after: str
    joint: str | None = None
    """None if a turn holds one call at most."""

    @property
    def opener(self) -> bytes:
        tag = re.match(r"<[^>]+>|\[[A-Z_]+\]", self.before)
        return (tag[0] if tag else self.before).encode()

    @property
    def markup(self) -> str:
        return self.before + self.between + self.after + (self.joint or "")

    def write(self, name: str, arguments: str) -> str:
        return self.before + name + self.between + arguments + self.after


HERMES = CallFormat(
    before='<tool_call>\n{"name": "',
    between='", "arguments": ',
    after="}\n</tool_call>",
    joint='}\n</tool_call>\n<tool_call>\n{"name": "',
)


class ToolCallParser:
    """Turns text that is known to hold valid calls into their parts, as it arrives."""

    def __init__(self, names: Iterable[str], between: str) -> None:
        spaced = r"\s*".join(map(re.escape, "".join(between.split())))
        self._head = re.compile(rf"({'|'.join(map(re.escape, names))})\s*{spaced}\s*\Z")
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self._markup, self._index = "", -1
        self._depth, self._in_string, self._escaped = 0, False, False

    def feed(self, data: bytes) -> list[ToolCall]:
        parts: list[ToolCall] = []
        for character in self._decoder.decode(data):
            if not self._depth:
                if character != "{" or not (head := self._head.search(self._markup)):
                    self._markup += character
                    continue
                self._markup, self._index = "", self._index + 1
                parts.append(ToolCall(self._index, new_call_id(), head[1]))
            last = parts.pop() if parts else ToolCall(self._index)
            parts.append(replace(last, arguments=last.arguments + character))
            self._scan(character)
        return parts

    def _scan(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped, self._in_string = character == "\\", character != '"'
        else:
            self._in_string = character == '"'
            self._depth += (character == "{") - (character == "}")


def with_parsed_arguments(messages: Sequence[Message]) -> list[Message]:
    """Chat templates take a call's arguments as a mapping, where the API has JSON text."""

    def parsed(call: Message) -> Message:
        try:
            arguments = json.loads(call["function"]["arguments"])
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):  # a model's own mistake, which the agent is telling it about
            arguments = {"arguments": call["function"]["arguments"]}
        return {**call, "function": {**call["function"], "arguments": arguments}}

    return [
        {**it, "tool_calls": [parsed(call) for call in it["tool_calls"]]} if it.get("tool_calls") else it
        for it in messages
    ]


def tools_into_messages(prompt: Prompt, ledger: Ledger) -> Prompt:
    """Write the tools, calls and results as plain text, for a template that would drop or refuse them."""
    ledger.note("emulated_tools")
    messages: list[dict[str, Any]] = []
    for message in prompt.messages or ():
        role, texts = message["role"], [message["content"]]
        texts += [HERMES.write(**_name_and_arguments(call)) for call in message.get("tool_calls") or ()]
        if role == "tool":
            role, texts = "user", ["<tool_response>", *texts, "</tool_response>"]
        if messages and messages[-1]["role"] == role:  # some templates insist that roles alternate
            texts.insert(0, messages.pop()["content"])
        messages.append({"role": role, "content": "\n".join(filter(None, texts))})

    if tools := prompt.shown_tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        guide = f"You have these tools:\n{listing}\n\nTo use one, write:\n{HERMES.write('NAME', '{...}')}"
        # Into the first message, since some templates have no system role.
        first = messages[0]["content"]
        messages[0]["content"] = (
            f"{first}\n\n{guide}" if messages[0]["role"] == "system" else f"{guide}\n\n{first}"
        )
    return replace(prompt, messages=messages, tools_in_messages=True)


def _name_and_arguments(call: Message) -> dict[str, str]:
    return {key: call["function"][key] for key in ("name", "arguments")}
