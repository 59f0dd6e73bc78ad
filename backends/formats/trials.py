"""Trial conversations, whose words occur in no template, and what a template makes of them."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from forkpoint.backends.formats.families import FAMILIES
from forkpoint.backends.formats.history import HistoryStyle
from forkpoint.core.formats.calls import TAG
from forkpoint.core.formats.thinking import ThinkingFormat
from forkpoint.core.request.prompt import Message
from forkpoint.core.request.tools import Json

Render = Callable[[Sequence[Message], Sequence[Json]], Awaitable[str | None]]
"""Gives the prompt for the assistant's next turn, from messages and tools. None if the template refuses."""

NAME = "zqtrial"
ARGUMENTS = {"key": "value"}
ID_PATTERN = r"zqcall00\d"

_QUESTION = "zqquestion"
_THOUGHT = "zqthought"
_ANSWER = "zqanswer"
_RESULT = "zqresult"
_ASKED = {"role": "user", "content": _QUESTION}
_TOOL = {
    "type": "function",
    "function": {
        "name": NAME,
        "description": "Shows what a template does with tools.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}},
    },
}


@dataclass(frozen=True, slots=True)
class Trials:
    """What the template made of three trial conversations. A rendering is empty if it was refused."""

    two_turns: str
    with_tools: str
    tool_loop: str
    style: HistoryStyle
    """The one in which `tool_loop` was given."""

    @property
    def text(self) -> str:
        return "\n".join([self.two_turns, self.with_tools, self.tool_loop])

    @property
    def lists_tools(self) -> bool:
        return NAME in self.with_tools or self._show_nothing

    @property
    def writes_calls(self) -> bool:
        return _count_calls(self.tool_loop) > 0 or self._show_nothing

    @property
    def _show_nothing(self) -> bool:
        """Whether not even a plain conversation was rendered, so that the trials prove nothing."""
        return _ANSWER not in self.two_turns

    @property
    def writes_results(self) -> bool:
        return _RESULT in self.tool_loop

    @property
    def writes_parallel_calls(self) -> bool:
        return _count_calls(self.tool_loop) != 1

    @property
    def end_of_turn(self) -> list[str]:
        """The tag that follows an answer, if one does."""
        tag = TAG.match(self.two_turns.partition(_ANSWER)[2].lstrip())
        return [tag[0]] if tag and tag[0] not in self.around_thought else []

    @property
    def around_thought(self) -> tuple[str, ...]:
        """The tags before and after earlier reasoning, if the template shows that."""
        found = re.search(rf"({TAG.pattern})[^<\[]*{_THOUGHT}\s*({TAG.pattern})", self.text)
        return found.groups() if found else ()

    @property
    def calls(self) -> str:
        """The turn of calls as the model would write it, from its first call on."""
        if not _count_calls(self.tool_loop):
            return ""
        turn = _after_question(self.tool_loop)
        shared = os.path.commonprefix([turn, _after_question(self.with_tools)])  # noqa: RUF071
        # Two different tags can begin alike, so the shared part must not end inside one.
        turn = turn.removeprefix(re.sub(r"[<\[][^>\]\s]*\Z", "", shared))
        turn = turn.partition(_RESULT)[0]
        closers = [row.thinking.closer for row in FAMILIES.values() if row.thinking]
        for closer in [*self.around_thought[1:], *closers]:
            before, found, after = turn.partition(closer)
            if found and NAME not in before:
                turn = after
        return turn


async def run_trials(render: Render, styles: Sequence[HistoryStyle]) -> Trials:
    answered = {"role": "assistant", "content": _ANSWER, "reasoning_content": _THOUGHT}
    conversation = styles[0].apply([_ASKED, answered, {"role": "user", "content": "Go on."}])
    two_turns, with_tools, (tool_loop, style) = await asyncio.gather(
        render(conversation, ()), render([_ASKED], [_TOOL]), _first_tool_loop(render, styles)
    )
    return Trials(two_turns or "", with_tools or "", tool_loop, style)


async def style_with_reasoning(render: Render, trials: Trials, thinking: ThinkingFormat) -> HistoryStyle:
    """The style in which the template shows the reasoning that led to a call, if any does."""
    if _THOUGHT in trials.tool_loop or not _count_calls(trials.tool_loop):
        return trials.style
    style = replace(trials.style, reasoning_in="content" if thinking.has_headers else "chunks")
    rendered = await render(style.apply(_tool_loop(1)), [_TOOL])
    return style if thinking.opener + _THOUGHT in (rendered or "") else trials.style


async def _first_tool_loop(render: Render, styles: Sequence[HistoryStyle]) -> tuple[str, HistoryStyle]:
    """The first rendering that shows a call, or else the last that was not refused."""
    without_calls = ""
    for count in (2, 1):
        for style in styles:
            rendered = await render(style.apply(_tool_loop(count)), [_TOOL]) or ""
            if _count_calls(rendered):
                return rendered, style
            without_calls = rendered or without_calls
    return without_calls, styles[0]


def _tool_loop(count: int) -> list[Message]:
    ids = [f"zqcall00{index}" for index in range(count)]
    function = {"name": NAME, "arguments": '{"key": "value"}'}
    calls = [{"id": id, "type": "function", "function": function} for id in ids]
    turn = {"role": "assistant", "content": "", "reasoning_content": _THOUGHT, "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": id, "name": NAME, "content": _RESULT} for id in ids]
    return [_ASKED, turn, *results]


def _count_calls(rendered: str) -> int:
    """Count the calls that were rendered with their arguments, and without a second layer of escapes."""
    turn = _after_question(rendered).partition(_RESULT)[0]
    return len(re.findall(rf"{NAME}(?:(?!{NAME}|\\\").)*?\bkey\b.*?\bvalue\b", turn, re.DOTALL))


def _after_question(rendered: str) -> str:
    return rendered.partition(_QUESTION)[2]
