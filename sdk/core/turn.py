"""Where the rules have a say in a reply that may hold tool calls. They steer prose, and nothing else.

Whether to call is the model's own decision. So the backend opens the turn unsteered: a call goes
through as it is written, while prose is taken back and written again under the rules. If that prose
comes to a marker that opens a call, the backend takes over from there.
"""

from __future__ import annotations

from dataclasses import dataclass

from forkpoint.core.backend import Form
from forkpoint.core.step import Step
from forkpoint.core.tokens import Token
from forkpoint.core.tools import ReplyFormat
from forkpoint.core.transcript import Transcript

# A second try may open with a call, and taking it would count the chance of one twice. It is turned
# down this often; a backend that still insists disagrees with its own first answer.
_REFUSALS = 8


@dataclass(slots=True)
class Turn:
    form: Form
    openers: tuple[bytes, ...] = ()
    undecided: bool = False
    calling: bool = False
    lead: str = ""
    """Prose that shared a token with a call's marker, and was taken back with it."""
    _refusals: int = 0

    @classmethod
    def begin(cls, format: ReplyFormat, openers: tuple[bytes, ...], steered: bool, prefilled: bool) -> Turn:
        if format.is_bound:
            return cls("call" if format.choice == "required" else "any")
        return cls("prose", openers) if prefilled else cls("any", openers, undecided=steered)

    @property
    def is_steered(self) -> bool:
        return self.form == "prose" and not self.calling

    def after_token(self, transcript: Transcript) -> int | None:
        """Look at the token just added. Returns the position to go back to, if the form has changed."""
        if self.calling or self.form == "call":
            return None
        is_parsed = transcript.kept[-1].channel == "tool"
        at = len(transcript.text) if is_parsed else self._find_opener(transcript)
        if at is None:
            if self.undecided and not any(
                it.startswith(transcript.text.lstrip()) for it in (b"", *self.openers)
            ):
                self.form, self.undecided, self._refusals = "prose", False, _REFUSALS
                return 0
            return None

        start = len(transcript.kept) - 1 if is_parsed else max(transcript.position_of(at), transcript.final)
        if self._refusals and not transcript.text[:at].strip():
            self._refusals -= 1
            return start
        self.undecided, self.calling = False, True
        if is_parsed:
            return None
        self.form, self.lead = "call", transcript.text[transcript.offsets[start] : at].decode(errors="ignore")
        return start

    def may_call(self, transcript: Transcript) -> bool:
        """False at the opening of a turn that is known to open as prose."""
        return not self._refusals or bool(transcript.text.strip())

    def listed_openers(self, step: Step) -> list[Token]:
        return [token for token in step.tokens if token.bytes in self.openers]

    def reach(self, transcript: Transcript, position: int) -> int:
        """How far back from `position` a change of form might go."""
        if self.undecided:
            return 0
        if self.calling or not self.openers:
            return position
        end = transcript.offsets[position]
        held = max(transcript.overlap(opener, range(end)) for opener in self.openers)
        return transcript.position_of(end - held) if held else position

    def _find_opener(self, transcript: Transcript) -> int | None:
        text, new_from = transcript.text, transcript.offsets[-2]
        for opener in self.openers:
            at = text.find(opener, max(0, new_from - len(opener) + 1))
            if at < 0 or at < (answer_from := transcript.answer_start):
                continue
            # Bare JSON is a call only where it is the whole answer.
            if not (opener.startswith(b"{") and text[answer_from:at].strip()):
                return at
        return None
