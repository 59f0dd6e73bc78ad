"""Where the rules have a say in a reply that may hold tool calls. They steer prose, and nothing else.

Whether to call is the model's own decision. So the backend opens the answer unsteered, in a *first try*.
A call goes through as it is written. Prose is taken back and written again, under the rules or to the
schema. Should that *second try* open with a call, it is drawn again, or the chance of a call would count
twice. If the prose later comes to a marker that opens a call, the backend takes over from there.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from forkpoint.core.contracts.backend import Cursor, Form
from forkpoint.core.request.prompt import THINK_CLOSE, Prompt
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.text.stops import partial_match_length
from forkpoint.core.text.transcript import Transcript

MARKER_RANKS = 64
"""Among this many likeliest tokens, one that could begin a marker keeps the model's own probability."""

REDRAWS = 8
"""Of a second try. After these, whatever could begin a call is excluded from its opening."""

_THINK_CLOSE = THINK_CLOSE.encode()
_LONGEST_OPENING = 1024  # bytes; looking no further keeps the cost of a token constant

Markers = dict[Token, bool]
"""Tokens that lead towards a call, each with whether it completes the marker."""


class Phase(Enum):
    FIRST_TRY = auto()
    PROSE = auto()
    PROSE_ENDING = auto()
    """A call comes next, unless a rule objects to the prose ending here."""
    CALL = auto()
    TYPED = auto()
    PLAIN = auto()
    """There is nothing to steer, so prose and calls alike are taken as they come."""


class Switch(NamedTuple):
    """The gate's next state, and the tokens that it takes back."""

    gate: ToolGate
    position: int | None = None
    """How many tokens to keep, if not all."""
    text_before_call: str = ""
    """Prose that shared a token with a call's marker, to be put back."""
    is_second_chance: bool = False
    """Whether a call stands where a first try had shown that none comes."""


@dataclass(frozen=True, slots=True)
class ToolGate:
    phase: Phase
    form: Form
    """What to ask the backend for while the rules have no say."""
    openers: tuple[bytes, ...] = ()
    form_if_no_call: Form = "prose"
    opening: int = 0
    """Where the latest first try began: at the start, or after thinking."""
    prose_openings: tuple[int, ...] = ()
    """The positions at which a first try has shown that no call comes."""
    redraws_left: int = 0
    marker_length: int = 0
    """How many bytes of a call were taken back with its marker, and are now certain to come again."""
    call_start: int = 0

    @classmethod
    def begin(cls, prompt: Prompt, cursor: Cursor, is_steered: bool) -> ToolGate:
        reply = prompt.format
        openers = cursor.call_openers
        if reply.choice == "required":
            return cls(Phase.CALL, "call")
        if reply.schema is not None:
            if reply.choice == "none" or cursor.calls_beside_schema:
                return cls(Phase.TYPED, "typed")
            return cls(Phase.FIRST_TRY, "any", openers, form_if_no_call="typed")
        if prompt.prefill:
            return cls(Phase.PROSE, "prose", openers)
        return cls(Phase.FIRST_TRY if is_steered else Phase.PLAIN, "any", openers)

    @property
    def is_steered(self) -> bool:
        return self.phase in (Phase.PROSE, Phase.PROSE_ENDING)

    # What comes after a token.

    def after_token(self, transcript: Transcript, was_hint: bool) -> Switch:
        """Look at the newest token. `was_hint` says that it was drafted under settings that bind nothing."""
        if self.phase not in (Phase.FIRST_TRY, Phase.PROSE, Phase.PLAIN):
            return Switch(self)
        newest = transcript.kept[-1]
        is_parsed = newest.channel == "tool"
        offset = len(transcript.text) if is_parsed else self._find_opener(transcript)
        if offset is None:
            is_prose = self.phase is Phase.FIRST_TRY and self._rules_out_call(transcript)
            return self.second_try() if is_prose else Switch(self)

        is_second_chance = newest.origin == "sampled" and self._is_at_prose_opening(transcript, offset)
        if is_second_chance and self.redraws_left:
            position = max(self.prose_openings[-1], transcript.final)
            return Switch(replace(self, redraws_left=self.redraws_left - 1), position)
        switch = self._to_call(transcript, offset, stands=is_parsed and not was_hint)
        return switch._replace(is_second_chance=is_second_chance)

    def _to_call(self, transcript: Transcript, offset: int, stands: bool) -> Switch:
        """A call begins at `offset`. Unless it `stands`, it is taken back, to be asked for as a call."""
        follows_prose = self.phase is Phase.PROSE or self.opening > 0
        gate = replace(self, phase=Phase.PROSE_ENDING if follows_prose else Phase.CALL)
        if stands:
            return Switch(gate)
        start = min(max(transcript.position_of(offset), transcript.final), len(transcript.kept) - 1)
        marker_length = max(1, len(transcript.text) - offset)
        gate = replace(gate, form="call", marker_length=marker_length, call_start=start)
        before = transcript.text[transcript.offsets[start] : offset].decode(errors="ignore")
        if before.strip():
            return Switch(replace(gate, phase=Phase.PROSE_ENDING), start, before)
        return Switch(gate, start)

    def after_review(self, transcript: Transcript) -> ToolGate:
        """Thinking is prose, but the answer after it opens anew."""
        if self.phase is not Phase.PROSE or not transcript.text[-24:].rstrip().endswith(_THINK_CLOSE):
            return self
        answer_is_blank = not transcript.text[transcript.answer_start :].strip()
        if answer_is_blank and not self._is_at_prose_opening(transcript, len(transcript.text)):
            return replace(self, phase=Phase.FIRST_TRY, opening=len(transcript.kept))
        return self

    def second_try(self) -> Switch:
        gate = replace(
            self,
            phase=Phase.PROSE if self.form_if_no_call == "prose" else Phase.TYPED,
            form=self.form_if_no_call,
            prose_openings=(*self.prose_openings, self.opening),
            redraws_left=REDRAWS,
        )
        return Switch(gate, self.opening)

    def must_try_again(self, transcript: Transcript) -> bool:
        """Whether an end here would leave a first try standing, in which the rules have had no say.

        One that was cut off while it reasoned may stand. It has no answer, and another would be cut off too.
        """
        if self.phase is not Phase.FIRST_TRY:
            return False
        if not transcript.kept or transcript.kept[-1].token.is_end:
            return True
        is_reasoning = transcript.kept[-1].channel == "reasoning" or transcript.is_thinking
        return not is_reasoning

    def begin_call(self, position: int) -> ToolGate:
        return replace(self, phase=Phase.CALL, call_start=position)

    def rewound(self, position: int) -> ToolGate:
        """The gate once a rule or a search has gone back into the prose."""
        if self.phase is Phase.TYPED:
            return self
        openings = tuple(opening for opening in self.prose_openings if opening <= position)
        return ToolGate(
            Phase.PROSE, "prose", self.openers, prose_openings=openings, redraws_left=self.redraws_left
        )

    def forked(self, transcript: Transcript) -> ToolGate:
        """The gate of a fork from an earlier position, with which `transcript` now ends.

        Unlike a rewind, a fork is a new draw. So where the answer has not begun, a call may come again.
        """
        position = len(transcript.kept)
        gate = self.rewound(position)
        openings = [*self.prose_openings, self.opening] if self.opening else self.prose_openings
        latest = max((opening for opening in openings if opening <= position), default=None)
        if (
            gate.phase is Phase.TYPED
            or latest is None
            or transcript.text[transcript.offsets[latest] :].strip()
        ):
            return gate
        earlier = tuple(opening for opening in gate.prose_openings if opening < latest)
        return replace(gate, phase=Phase.FIRST_TRY, opening=position, prose_openings=earlier)

    def reach(self, transcript: Transcript, position: int) -> int:
        """How far back from `position` a switch might go."""
        if self.phase is Phase.FIRST_TRY or self._is_second_try(transcript):
            return transcript.final
        if self.phase in (Phase.CALL, Phase.TYPED):
            return position
        return transcript.start_of(self.openers, position)

    # What bears on the next token.

    def towards_call(self, transcript: Transcript, step: Step, with_draft: bool = False) -> Markers:
        """The likely tokens that begin a marker or go on with one."""
        if not self.openers or transcript.is_thinking:
            return {}
        text = transcript.text
        answer_start = transcript.answer_start
        candidates = list(step.tokens[:MARKER_RANKS])
        if with_draft and step.draft:
            candidates.append(step.draft.token)
        markers: Markers = {}
        for opener in self.openers:
            written = partial_match_length(text, opener, range(answer_start, len(text)))
            if _is_bare_json(opener) and text[answer_start : len(text) - written].strip():
                continue
            rest = opener[written:]
            for token in candidates:
                data = token.bytes if written else token.bytes.lstrip()
                if data and token.resumable and data[: len(rest)] == rest[: len(data)]:
                    markers[token] = markers.get(token, False) or len(data) >= len(rest)
        return markers

    def opens_as_prose(self, position: int) -> bool:
        """Whether a second try begins at this very position."""
        return position in self.prose_openings[-1:]

    def is_out_of_redraws(self, transcript: Transcript) -> bool:
        return not self.redraws_left and self._is_second_try(transcript)

    def hides_odds(self, transcript: Transcript) -> bool:
        """Whether the next token's probability also rests on tokens that were taken back."""
        if self.phase is Phase.CALL and self.marker_length:
            written = transcript.kept[self.call_start : self.call_start + self.marker_length]
            return sum(len(kept.token.bytes) for kept in written) < self.marker_length
        if self.phase is Phase.PROSE_ENDING:
            return True  # text that shared a token with the marker is being put back
        if self.phase is Phase.TYPED:
            return self.opens_as_prose(len(transcript.kept))
        return self._is_second_try(transcript)

    # Reading the text.

    def _is_second_try(self, transcript: Transcript) -> bool:
        """Whether the text since a prose opening could still turn out to be a call."""
        if self.phase is not Phase.PROSE or not self.prose_openings:
            return False
        start = transcript.offsets[self.prose_openings[-1]]
        return self._may_open_call(transcript.text[start : start + _LONGEST_OPENING])

    def _is_at_prose_opening(self, transcript: Transcript, offset: int) -> bool:
        """Whether only whitespace lies between a prose opening and `offset`."""
        if self.phase is not Phase.PROSE or not self.prose_openings:
            return False
        return not transcript.text[transcript.offsets[self.prose_openings[-1]] : offset].strip()

    def _rules_out_call(self, transcript: Transcript) -> bool:
        if self.form_if_no_call == "typed":
            # Its thinking would be thrown away either way, so the first try may finish it.
            return not self._may_open_call(transcript.text[transcript.answer_start :])
        return not self._may_open_call(transcript.text[transcript.offsets[self.opening] :])

    def _may_open_call(self, text: bytearray) -> bool:
        written = text.lstrip()
        return not written or any(opener.startswith(written) for opener in self.openers)

    def _find_opener(self, transcript: Transcript) -> int | None:
        """The offset of a marker that the newest token has completed."""
        text = transcript.text
        new_from = transcript.offsets[-2]
        for opener in self.openers:
            offset = text.find(opener, max(0, new_from - len(opener) + 1))
            if offset < 0 or offset < transcript.answer_start:
                continue
            if not (_is_bare_json(opener) and text[transcript.answer_start : offset].strip()):
                return offset
        return None


def _is_bare_json(opener: bytes) -> bool:
    """Such an opener makes a call only where it is the start of the answer."""
    return opener.startswith(b"{")
