"""The output items of one response, and the events that build them up."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from typing import Any

from forkpoint.core.results import completion
from forkpoint.core.results.sample import Chunk
from forkpoint.core.sampling.calls import ToolCall
from forkpoint.openai_api.routes.responses.tools import Toolbox, custom_input

Event = dict[str, Any]
"""A streamed event. It shares objects with the items, so encode it before drawing the next event."""

_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}


class Output:
    """Text goes to one item until text of another kind comes. Calls stay open, as their parts may mix."""

    def __init__(self, top_logprobs: int | None, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self.items: list[dict[str, Any]] = []
        self._top_logprobs = top_logprobs
        self._open_text: int | None = None
        self._pieces: list[str] = []
        self._calls: dict[int, int] = {}
        """For each call's index, the index of its output item."""
        self._arguments: dict[int, str] = {}
        """For the index of each call's item, the call's arguments so far."""

    def add(self, chunk: Chunk) -> Iterator[Event]:
        if chunk.reasoning:
            yield from self._add_text("reasoning", chunk.reasoning, [])
        if chunk.text or (chunk.tokens and self._is_open("message")):
            yield from self._add_text("message", chunk.text, self._logprobs(chunk))
        for part in chunk.tool_calls:
            yield from self._add_call(part)

    def close(self, status: str, attachments: str | None) -> Iterator[Event]:
        if not any(item["type"] != "reasoning" for item in self.items) and status == "completed":
            yield from self._open("message")  # clients expect an answer, even an empty one
        yield from self._close_text(status)
        for index in self._calls.values():
            yield from self._close_call(index)
            yield self._done(index, status)
        if attachments:
            yield self._added({"type": "reasoning", "summary": [], "encrypted_content": attachments}, "rs")
            yield self._done(len(self.items) - 1, "completed")

    def _add_text(self, kind: str, text: str, logprobs: list[dict[str, Any]]) -> Iterator[Event]:
        if not self._is_open(kind):
            yield from self._open(kind)
        assert self._open_text is not None
        self._pieces.append(text)
        extra = {"logprobs": logprobs} if kind == "message" else {}
        if logprobs:
            self.items[self._open_text]["content"][0]["logprobs"] += logprobs
        yield self._event(f"{_PART_TYPES[kind]}.delta", self._open_text, content_index=0, delta=text, **extra)

    def _is_open(self, kind: str) -> bool:
        return self._open_text is not None and self.items[self._open_text]["type"] == kind

    def _open(self, kind: str) -> Iterator[Event]:
        yield from self._close_text("completed")
        part: dict[str, Any] = {"type": _PART_TYPES[kind], "text": ""}
        if kind == "message":
            part.update(annotations=[], logprobs=[])
            yield self._added({"type": kind, "role": "assistant", "content": []}, "msg")
        else:
            yield self._added({"type": kind, "summary": [], "content": []}, "rs")
        self._open_text = len(self.items) - 1
        self.items[-1]["content"].append(part)
        yield self._event("content_part.added", self._open_text, content_index=0, part=part)

    def _close_text(self, status: str) -> Iterator[Event]:
        index = self._open_text
        if index is None:
            return
        (part,) = self.items[index]["content"]
        part["text"] = "".join(self._pieces)
        self._open_text = None
        self._pieces = []
        whole = {name: part[name] for name in ("text", "logprobs") if name in part}
        yield self._event(f"{part['type']}.done", index, content_index=0, **whole)
        yield self._event("content_part.done", index, content_index=0, part=part)
        yield self._done(index, status)

    def _add_call(self, part: ToolCall) -> Iterator[Event]:
        if part.index not in self._calls:
            yield from self._close_text("completed")
            self._calls[part.index] = len(self.items)
            self._arguments[len(self.items)] = ""
            yield self._open_call(part)
        index = self._calls[part.index]
        self._arguments[index] += part.arguments
        if part.arguments and self.items[index]["type"] == "function_call":
            yield self._event("function_call_arguments.delta", index, delta=part.arguments)

    def _open_call(self, part: ToolCall) -> Event:
        origin = self._toolbox.origin(part.name)
        item = {"call_id": part.id, "name": origin.name}
        if origin.namespace:
            item["namespace"] = origin.namespace
        if origin.is_custom:
            return self._added({"type": "custom_tool_call", **item, "input": ""}, "ctc")
        return self._added({"type": "function_call", **item, "arguments": ""}, "fc")

    def _close_call(self, index: int) -> Iterator[Event]:
        item = self.items[index]
        if item["type"] == "function_call":
            item["arguments"] = self._arguments[index]
            yield self._event(
                "function_call_arguments.done", index, name=item["name"], arguments=item["arguments"]
            )
        else:
            item["input"] = custom_input(self._arguments[index])
            yield self._event("custom_tool_call_input.delta", index, delta=item["input"])
            yield self._event("custom_tool_call_input.done", index, input=item["input"])

    def _logprobs(self, chunk: Chunk) -> list[dict[str, Any]]:
        listed = None if self._top_logprobs is None else completion.entries(chunk.tokens, self._top_logprobs)
        entries: list[dict[str, Any]] = listed["content"] if listed else []
        for entry in entries:
            for alternative in entry["top_logprobs"]:
                alternative["bytes"] = alternative["bytes"] or []  # this API takes no null there
        return entries

    def _added(self, item: dict[str, Any], prefix: str) -> Event:
        self.items.append({"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **item})
        return {
            "type": "response.output_item.added",
            "output_index": len(self.items) - 1,
            "item": self.items[-1],
        }

    def _done(self, index: int, status: str) -> Event:
        self.items[index]["status"] = status
        return {"type": "response.output_item.done", "output_index": index, "item": self.items[index]}

    def _event(self, kind: str, index: int, **fields: Any) -> Event:
        return {
            "type": f"response.{kind}",
            "item_id": self.items[index]["id"],
            "output_index": index,
            **fields,
        }
