"""The markers that part a reply into thinking and answer."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

State = Literal[
    "start",  # nothing but whitespace so far, so thinking may still open
    "reasoning",
    "answer",
    "header",  # between messages, where some models name the channel of the next one
]


class Marker(NamedTuple):
    """A text that switches the reply from the state `after` to `enters`. It is hidden from the result."""

    text: str
    after: State
    enters: State


@dataclass(frozen=True)
class ThinkingFormat:
    opener: str
    closer: str

    # For a model that writes its turn as several messages, each with a header.
    next_message: str = ""
    """Follows `closer`, up to where the model chooses between an answer and a call."""
    answer_header: str = ""
    """Goes on from there into the answer."""
    header_markers: tuple[Marker, ...] = ()
    recipient: str = ""
    """The text in a message's header which says that the message is for a tool."""

    @property
    def has_headers(self) -> bool:
        return len(self.header_markers) > 0

    @property
    def end_reasoning(self) -> str:
        """What to insert to end thinking, and leave the model its choice of what comes next."""
        return self.closer + self.next_message

    @functools.cached_property
    def markers(self) -> tuple[Marker, ...]:
        return self.header_markers or (
            Marker(self.opener, "start", "reasoning"),
            Marker(self.closer, "reasoning", "answer"),
            Marker(self.closer, "start", "answer"),  # a model may close a block that nothing opened
        )

    @property
    def markup(self) -> str:
        own = (self.opener, self.closer, self.next_message, self.answer_header)
        return "".join([*own, *(marker.text for marker in self.markers)])

    def is_opened_by(self, prompt_text: str) -> bool:
        return prompt_text.rstrip().endswith(self.opener)

    def is_closed_by(self, prompt_text: str) -> bool:
        """Whether the prompt has already gone on to the answer, as a template does with thinking off."""
        return prompt_text.rstrip().endswith(self.answer_header or self.closer)

    def join(self, rendered: str, prefill: str) -> tuple[str, str]:
        r"""The start of a rendered prompt to keep, and the text to add for a prefill.

        The prefill lands in the answer, unless it opens thinking or closes the template's.

        Example:
            >>> THINK_TAGS.join("Hi<think>", "Yes,")
            ('Hi<think>', '</think>Yes,')
            >>> THINK_TAGS.join("Hi<think>", "<think>First,")
            ('Hi', '<think>First,')
        """
        if not prefill:
            return rendered, ""
        if prefill.lstrip().startswith(self.opener):
            return self._without_block(rendered), prefill
        if self.has_headers and prefill.lstrip().startswith(self.answer_header):
            return rendered, prefill
        if self.is_opened_by(rendered) and self.closer not in prefill:
            # Templates that put a newline after the opener write an empty block in this way.
            closing = f"\n{self.end_reasoning}\n\n" if rendered.endswith("\n") else self.end_reasoning
            return rendered, closing + self.answer_header + prefill
        return rendered, self.answer_header + prefill

    def _without_block(self, rendered: str) -> str:
        """`rendered` less the open or empty thinking block that it ends with, if any."""
        for marker in (self.closer, self.opener):
            if rendered.rstrip().endswith(marker):
                rendered = rendered.rstrip().removesuffix(marker)
        return rendered


THINK_TAGS = ThinkingFormat("<think>", "</think>")
