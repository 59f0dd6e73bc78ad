"""Where the rules have a say in a reply that may hold tool calls. They steer prose, and nothing else.

Whether to call is the model's own decision. So the backend opens the answer unsteered: a call goes
through as it is written, while prose is taken back and written again, under the rules or to the
schema. If that prose comes to a marker that opens a call, the backend takes over from there.
"""

from __future__ import annotations

from dataclasses import dataclass

from forkpoint.core.contracts.backend import Cursor, Form
from forkpoint.core.request.prompt import THINK_CLOSE, Prompt
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.text.transcript import Transcript

# A second try may open with a call, and taking it would count the chance of one twice. It is turned
# down this often; a backend that still insists disagrees with its own first answer.
_REFUSALS = 8
_RANKS = 64  # within which to look for a marker


@dataclass(slots=True)
class Turn:
    form: Form
    openers: tuple[bytes, ...] = ()
    instead: Form | None = None
    """While it is open whether the answer is a call: the form to write it in if it is not."""
    calling: bool = False
    lead: str = ""
    """Prose that shared a token with a call's marker, and was taken back with it."""
    _opening: int = 0
    """The position from which that question was last put."""
    _refusals: int = 0

    @classmethod
    def begin(cls, prompt: Prompt, cursor: Cursor, steered: bool) -> Turn:
        reply, openers = prompt.format, cursor.call_openers
        if reply.choice == "required":
            return cls("call")
        if reply.schema is not None:
            at_once = reply.choice == "none" or cursor.calls_beside_schema
            return cls("typed") if at_once else cls("any", openers, instead="typed")
        return cls("prose", openers) if prompt.prefill else cls("any", openers, "prose" if steered else None)

    @property
    def is_steered(self) -> bool:
        return self.form == "prose" and not self.calling and not self.instead

    def after_token(self, transcript: Transcript, is_draft: bool) -> int | None:
        """Look at the token just added. Returns the position to go back to, if the form has changed.

        `is_draft` says that the backend drew it under settings that were only a hint.
        """
        if self.calling or self.form in ("call", "typed"):
            return None
        is_parsed = transcript.kept[-1].channel == "tool"
        at = len(transcript.text) if is_parsed else self._find_opener(transcript)
        if at is None:
            return self._settle_on_no_call(transcript)

        start = len(transcript.kept) - 1 if is_parsed else max(transcript.position_of(at), transcript.final)
        if self._refusals and not self._since_opening(transcript, at):
            self._refusals -= 1
            return max(min(self._opening, start), transcript.final)
        self.instead, self.calling = None, True
        if is_parsed and not is_draft:
            return None
        self.form, self.lead = "call", transcript.text[transcript.offsets[start] : at].decode(errors="ignore")
        return start

    def after_review(self, transcript: Transcript) -> None:
        """Thinking is prose, but the answer after it opens anew."""
        if self.is_steered and transcript.text[-24:].rstrip().endswith(THINK_CLOSE.encode()):
            is_new = not self._refusals or self._since_opening(transcript, len(transcript.text))
            if is_new and transcript.answer_start:
                self.instead, self._opening, self._refusals = "prose", len(transcript.kept), 0

    def return_to_prose(self) -> None:
        self.form, self.instead, self.calling, self.lead = "prose", None, False, ""

    def towards_call(self, transcript: Transcript, step: Step) -> list[Token]:
        """The listed tokens that begin a marker, or go on with one."""
        text, answer_from = transcript.text, transcript.answer_start
        if not self.openers or transcript.is_thinking:
            return []
        rests = []
        for opener in self.openers:
            begun = transcript.partial_match_length(opener, range(answer_from, len(text)))
            if not (opener.startswith(b"{") and text[answer_from : len(text) - begun].strip()):
                rests.append((opener[begun:], bool(begun)))
        return [
            it for it in step.tokens[:_RANKS] if any(_goes_into(it, rest, begun) for rest, begun in rests)
        ]

    def may_call(self, transcript: Transcript) -> bool:
        """False at the opening of an answer that is known to open as prose."""
        return not self._refusals or bool(self._since_opening(transcript, len(transcript.text)))

    def reach(self, transcript: Transcript, position: int) -> int:
        """How far back from `position` a change of form might go."""
        if self.instead or (self.is_steered and not self.may_call(transcript)):
            return transcript.final
        if self.calling or self.form == "typed" or not self.openers:
            return position
        end = transcript.offsets[position]
        held = max(transcript.partial_match_length(opener, range(end)) for opener in self.openers)
        return transcript.position_of(end - held) if held else position

    def _settle_on_no_call(self, transcript: Transcript) -> int | None:
        if not self.instead:
            return None
        written, is_over = self._since_opening(transcript, len(transcript.text)), False
        if self.instead == "typed":  # its thinking would be thrown away either way, so let it finish
            answer = bytes(transcript.text[transcript.answer_start :].lstrip())
            written, is_over = b"" if transcript.is_thinking else answer, transcript.kept[-1].token.is_end
        if not is_over and any(it.startswith(written) for it in (b"", *self.openers)):
            return None
        self.form, self.instead, self._refusals = self.instead, None, _REFUSALS
        return self._opening

    def _since_opening(self, transcript: Transcript, end: int) -> bytes:
        start = transcript.offsets[self._opening] if self._opening < len(transcript.offsets) else 0
        return bytes(transcript.text[start:end].lstrip())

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


def _goes_into(token: Token, rest: bytes, begun: bool) -> bool:
    data = token.bytes if begun else token.bytes.lstrip()
    return bool(data) and token.resumable and data[: len(rest)] == rest[: len(data)]
