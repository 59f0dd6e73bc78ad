"""The prompt of an episode's next turn: the ids so far, and then the template's ids for what has been added.

No family is named here. The backend renders the conversation with a placeholder in the model's last turn,
and what follows the placeholder is the *bridge*: the turn's closing, the new messages and the next opening.
"""

from __future__ import annotations

import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace

from forkpoint.core.contracts.backend import Backend, Cursor
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.formats.calls import TAG, markup_pattern
from forkpoint.core.formats.model_format import ModelFormat
from forkpoint.core.request.prompt import Message, Prompt
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Sample
from forkpoint.core.search.search import together

_PLACEHOLDER = f"Q{uuid.uuid4().hex}Q"  # which no message holds by chance
_ANCHOR = "Q"  # the bridge is tokenized after it, since a tokenizer may add BOS or a space before a text


@dataclass(frozen=True, slots=True)
class EarlierTurn:
    prompt: Prompt
    """The turn's prompt, with the tools that its rendered ids list."""
    result: Result
    index: int = 0
    """The index of the sample that the episode continues from."""

    @property
    def sample(self) -> Sample:
        return self.result.samples[self.index]

    @property
    def ids(self) -> tuple[int, ...] | None:
        """The ids of the prompt and the sample, if the backend gave all of them."""
        sampled = [token.id for token in self.sample.tokens if token.id is not None]
        if self.result.prompt_ids is None or len(sampled) < len(self.sample.tokens):
            return None
        return (*self.result.prompt_ids, *sampled)


def with_earlier_tools(prompt: Prompt, earlier: EarlierTurn) -> Prompt:
    """A turn that may not call leaves the tools where the model has already seen them."""
    listed = earlier.prompt.format
    is_only_barred = prompt.format.choice == "none" and prompt.format.tools == listed.tools
    return replace(prompt, format=listed) if is_only_barred else prompt


async def continued(backend: Backend, prompt: Prompt, earlier: EarlierTurn) -> Prompt:
    """The prompt with ids that go on from the earlier turn's. As it is, where the template would not."""
    so_far = earlier.ids
    before = list(earlier.prompt.messages or ())
    messages = list(prompt.messages or ())
    if so_far is None or messages[: len(before)] != before or _is_unfinished(earlier.sample):
        return prompt

    messages[len(before)] = _with_placeholder(messages[len(before)])
    marked = replace(with_earlier_tools(prompt, earlier), messages=messages)
    then, now = await _rendered(backend, replace(earlier.prompt, prefill=""), marked)
    if backend.model != earlier.result.model or not _keeps_history(then, now, earlier.sample.reasoning):
        return prompt
    text = _bridge_text(now.prompt_text or "", now.format, has_calls=bool(earlier.sample.tool_calls))
    bridge = await _bridge_ids(backend, text, now) if text else None
    if not (text and bridge):
        return prompt
    has_ended = bool(earlier.sample.tokens) and earlier.sample.tokens[-1].is_end
    if has_ended and (so_far[-1] == bridge[0] or _opens_with_closer(text, then, before)):
        bridge = bridge[1:]  # the model has closed its turn itself
    return replace(prompt, rendered_ids=so_far + bridge)


def _opens_with_closer(bridge: str, then: Cursor, messages: Sequence[Message]) -> bool:
    """Whether its first token only ends a turn, as it does a user's. In some families it opens the next."""
    tag = TAG.match(bridge)
    asked = (message["content"].strip() for message in messages if message["role"] == "user")
    return tag is not None and any(text + tag[0] in (then.prompt_text or "") for text in asked)


def _is_unfinished(sample: Sample) -> bool:
    """Thinking that was cut off has no closing marker, which the template would write."""
    is_in_thinking = bool(sample.tokens) and sample.tokens[-1].channel == "reasoning"
    return is_in_thinking or sample.finish_reason == "prompt_truncated"


def _with_placeholder(turn: Message) -> Message:
    """Put a placeholder where the turn ends, which is in its calls or else in its text."""
    if not turn.get("tool_calls"):
        return {**turn, "content": _PLACEHOLDER}
    arguments = f'{{"key": "{_PLACEHOLDER}"}}'
    calls = [
        {**call, "function": {**call["function"], "arguments": arguments}} for call in turn["tool_calls"]
    ]
    return {**turn, "content": "", "tool_calls": calls}


async def _rendered(backend: Backend, *prompts: Prompt) -> list[Cursor]:
    """A cursor knows its prompt's text and ids before it has cost a token."""
    cursors = await together(backend.open(prompt, Ledger()) for prompt in prompts)
    for cursor in cursors:
        await cursor.release()
    return list(cursors)


def _keeps_history(then: Cursor, now: Cursor, reasoning: str) -> bool:
    """Whether the template still shows all that it showed then, and the thinking that came next.

    Templates add and drop empty thinking blocks, which hold nothing that the model could miss.
    """
    thinking = now.format.thinking

    def plain(text: str | None) -> str:
        squeezed = "".join((text or "").split())
        for marker in (thinking.opener, thinking.closer):
            squeezed = squeezed.replace("".join(marker.split()), "")
        return squeezed

    history = plain(then.prompt_text)
    shown, placeholder, _ = plain(now.prompt_text).partition(_PLACEHOLDER)
    return bool(placeholder) and shown.startswith(history) and plain(reasoning) in shown[len(history) :]


def _bridge_text(text: str, format: ModelFormat, has_calls: bool) -> str | None:
    """What follows the model's own part of its turn."""
    turn, _, bridge = text[text.find(_PLACEHOLDER) :].rpartition(_PLACEHOLDER)
    if any(end in turn for end in format.end_tokens):
        return None  # the template has given each call a turn of its own, with its result between them
    if has_calls:
        calls = format.calls
        if calls is None:
            return None
        after_value = calls.arguments.write({"key": _PLACEHOLDER}).partition(_PLACEHOLDER)[2]
        closings = (
            re.match(markup_pattern(after_value + after), bridge) for after in calls.spellings(calls.after)
        )
        ends = [closing.end() for closing in closings if closing]
        if not ends:
            return None
        bridge = bridge[max(ends) :]
    return bridge.lstrip() if bridge.lstrip().startswith(format.end_tokens) else bridge


async def _bridge_ids(backend: Backend, text: str, whole: Cursor) -> tuple[int, ...] | None:
    """The ids of the text between two turns. None unless the whole conversation ends with those ids."""
    anchor, anchored = await _rendered(backend, Prompt(raw=_ANCHOR), Prompt(raw=_ANCHOR + text))
    start = anchor.prompt_ids or ()
    ids = anchored.prompt_ids or ()
    bridge = ids[len(start) :]
    is_same = ids[: len(start)] == start and (whole.prompt_ids or ())[-len(bridge) :] == bridge
    return bridge if is_same else None
