"""What a rule sees of a generation, and the actions that it can answer with."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.fidelity import Code
from forkpoint.core.formats.model_format import ModelFormat
from forkpoint.core.sampling.kept import Kept, PieceLength
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.text.transcript import Transcript

State = TypeVar("State")
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Force:
    """Insert text, or take one given token, instead of drawing."""

    what: str | Token


@dataclass(frozen=True, slots=True)
class Rewind:
    """Keep the first `position` tokens, and go on from there, with the text `then` if there is any."""

    position: int
    then: str = ""
    exclude: bool = False
    """Whether the token that stood at `position` must not come there again."""
    rest: bytes = b""
    """Text that is taken back only since it shares a token with what `then` replaces. An edit keeps it."""
    gives_up: bool = False
    """Whether to end there, with the rule's `gives_up_as` for a finish reason."""
    reason: str = ""
    """Why the text is taken back, for `sample.rejections` and for any reminder to the model."""
    until: int | None = None
    """The position after the text at fault, if later tokens are taken back only because they follow it."""
    piece_length: PieceLength | None = field(default=None, repr=False, compare=False)
    """Finds the end of the piece that takes this text's place, for `result.to_preferences()`."""


@dataclass(frozen=True, slots=True)
class Wait:
    """The rule's answer to `review` or `ending` depends on work that is still under way."""

    verdict: Callable[[], Awaitable[Rewind | None]]
    otherwise: Rewind
    """What to cut off if there is no time to wait."""


@dataclass(frozen=True, slots=True)
class Stop:
    """End the generation here."""


@dataclass(slots=True)
class Marks:
    """What the rules have left on the token being decided."""

    labels: dict[str, str] = field(default_factory=dict)
    used_rng: bool = False


class Run(Generic[State]):
    """One rule's view of one generation. Only `state` is the rule's to change."""

    __slots__ = ("_hides_thinking", "_ledger", "_marks", "_rng", "_transcript", "path", "state")

    def __init__(
        self,
        state: State,
        rng: Rng,
        transcript: Transcript,
        ledger: Ledger,
        marks: Marks,
        hides_thinking: bool = False,
    ) -> None:
        self.state = state
        self.path = ""
        """Inside a string of a call or of typed output, its path, such as calls.write_file.content."""
        self._rng = rng
        self._transcript = transcript
        self._ledger = ledger
        self._marks = marks
        self._hides_thinking = hides_thinking

    def within(self, path: str, transcript: Transcript, state: T) -> Run[T]:
        """The view of one string of this generation, whose text is in `transcript`."""
        run = Run(state, self._rng, transcript, self._ledger, self._marks)
        run.path = path
        return run

    @property
    def is_seeded(self) -> bool:
        return self._ledger.seeded

    def start_task(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run work beside the generation. It is cancelled when the call ends."""
        task = asyncio.create_task(work)
        self._ledger.tasks.add(task)
        return task

    @property
    def rng(self) -> Rng:
        """A token that a rule has used it for gets no behaviour logprob, which would depend on that draw."""
        self._marks.used_rng = True
        return self._rng

    @property
    def tokens(self) -> Sequence[Kept]:
        return self._transcript.kept

    @property
    def position(self) -> int:
        """The number of tokens so far."""
        return len(self._transcript.kept)

    @property
    def text(self) -> bytes:
        """The output so far, as UTF-8 that may end inside a character.

        Thinking outside `where` is blanked.
        """
        transcript = self._transcript
        if self._hides_thinking and (start := transcript.answer_start):
            return b"\n" * start + transcript.text[start:]
        return transcript.text

    @property
    def format(self) -> ModelFormat:
        """How the model marks its thinking and its calls."""
        return self._transcript.format

    @property
    def sections(self) -> Sequence[range]:
        """The offsets of a thinking block, less its markers, and of the answer.

        A model that writes several messages in a turn, as gpt-oss may, has more sections between the two.
        """
        return self._transcript.sections

    @property
    def end(self) -> int:
        """The offset in `text` at which the output ends, which is before a stop string."""
        return len(self.text) if self._transcript.stopped_at is None else self._transcript.stopped_at

    @property
    def is_thinking(self) -> bool:
        return self._transcript.is_thinking

    @property
    def may_begin_thinking(self) -> bool:
        """Whether the model thinks, and nothing so far has ruled out that the reply opens with that."""
        return self.format.thinks and self._transcript.state == "start"

    @property
    def prompt_ids(self) -> Sequence[int] | None:
        return self._transcript.prompt_ids

    @property
    def prompt_text(self) -> str | None:
        """The prompt with the chat template and the prefill, if the backend knows that text."""
        return self._transcript.prompt_text

    @property
    def prefill(self) -> str:
        """The text that the caller began the reply with. It is not part of `text`."""
        return self._transcript.prefill

    @property
    def final(self) -> int:
        """The earliest position that can still be rewound to."""
        return self._transcript.final

    def answer_with(self, more: bytes = b"") -> tuple[str, bool]:
        """What the answer would show with `more` added, and whether a stop string would end it."""
        return self._transcript.answer_with(more)

    def offset_of(self, position: int) -> int:
        return self._transcript.offsets[position]

    def position_of(self, offset: int) -> int:
        """The position to rewind to, to take back that byte of `text` and the rest of its character."""
        return self._transcript.character_start(self._transcript.position_of(offset))

    def text_between(self, start: int, end: int) -> tuple[int, str]:
        """The whole characters between two offsets, and the offset of the first."""
        text = self.text
        start = max(0, start)
        while start < end and text[start] & 0xC0 == 0x80:  # a byte that goes on with a character
            start += 1
        return start, text[start:end].decode(errors="ignore")

    def start_of(self, text: str, position: int) -> int:
        """The earliest position from which the output up to `position` could still grow into `text`."""
        start = self._transcript.start_of([text.encode()], position)
        return self._transcript.character_start(start) if start < position else position

    def cut(self, offset: int, then: str = "") -> Rewind:
        """Take back `text` from `offset` on, even from within a token, and go on with `then`."""
        position = max(self.position_of(offset), self.final)
        _, start_of_token = self.text_between(self.offset_of(position), offset)
        return Rewind(position, start_of_token + then)

    def splice(self, start: int, end: int, text: str) -> Rewind:
        """Put `text` in place of what lies between two offsets."""
        return replace(self.cut(start, then=text), rest=self.text[end:])

    def label(self, name: str, value: str) -> None:
        """Record something about the token being decided, in its `labels`."""
        self._marks.labels[name] = value

    def note(self, code: Code, message: str | None = None) -> None:
        """Say in `fidelity` that the rule fell short."""
        self._ledger.note(code, message)
