"""Where the rules have a say in a reply that may hold more than prose. They steer prose, and nothing else.

Whether to call is the model's own decision. So the backend opens the answer unsteered, in a *first try*.
A call goes through as it is written. Prose is taken back and written again, under the rules or to the
schema. Should that *second try* open with a call, it is drawn again, or the chance of a call would count
twice. If the prose later comes to a marker that opens a call, the backend takes over from there.

Two kinds of first try stand, since they hold no prose: the header of a message, and the opening of
thinking before an answer that a schema or a required call will *bind*.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from forkpoint.core.contracts.backend import Cursor, Form
from forkpoint.core.decoding.openers import Openers
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.text.transcript import Transcript

REDRAWS = 8
"""Of a second try. After these, whatever could begin a call is excluded from its opening."""

_LONGEST_OPENING = 1024  # bytes; looking no further keeps the cost of a token constant
_WHITESPACE_AFTER_THINKING = 16  # bytes that may share a token with the closing marker


class Phase(Enum):
    FIRST_TRY = auto()
    PROSE = auto()
    PROSE_ENDING = auto()
    """A call or typed output comes next, unless a rule objects to the prose ending here."""
    CALL = auto()
    TYPED = auto()
    PLAIN = auto()
    """There is nothing to steer, so prose and calls alike are taken as they come."""


class Switch(NamedTuple):
    """The gate's next state, and the tokens that it takes back."""

    gate: ToolGate
    position: int | None = None
    """How many tokens to keep, if not all."""
    then: str = ""
    """Text to put there, such as prose that shared a token with a call's marker."""
    is_in_place: bool = False
    """Whether the tokens from `position` on stay after all, as the start of a call."""
    is_second_chance: bool = False
    """Whether a call stands where a first try had shown that none comes."""


@dataclass(frozen=True, slots=True)
class ToolGate:
    phase: Phase
    form: Form
    """What to ask the backend for while the rules have no say."""

    # For the whole reply.
    openers: Openers = Openers()  # noqa: RUF009
    form_if_no_call: Form = "prose"
    is_raw: bool = False
    binds_calls: bool = True
    resumes: bool = True
    """Whether the backend can go on from thinking, as a new first try after it would have it do."""
    thinks_first: bool = False
    """Whether the model is free to think before `form_if_no_call` binds its answer."""

    opening: int = 0
    """Where the latest first try began: at the start, or after thinking."""
    prose_openings: tuple[int, ...] = ()
    """The positions at which a first try has shown that no call comes."""
    redraws_left: int = 0
    marker_length: int = 0
    """How many bytes of a call were taken back with its marker, and are now certain to come again."""
    call_start: int = 0
    is_second_call: bool = False
    """Whether the call stands in for one that could not be read."""
    opener_in_thinking: int | None = None
    """The offset of the first. It is only a thought, unless the turn ends before the thinking does."""

    @classmethod
    def begin(
        cls,
        prompt: Prompt,
        cursor: Cursor,
        is_thinking: bool,
        is_steered: bool,
        resumes: bool,
        is_only_read: bool,
    ) -> ToolGate | None:
        """None where the whole reply is the rules' to steer.

        `is_only_read` says that the rules take or drop the backend's reply, so that one try serves.
        """
        reply = prompt.format
        has_headers = cursor.is_raw and cursor.format.thinking.has_headers
        if reply.is_prose and not (has_headers and is_steered):
            return None
        is_required = reply.choice == "required"
        gate = cls(
            phase=Phase.FIRST_TRY if is_steered else Phase.PLAIN,
            form="any",
            openers=Openers.of(() if reply.choice == "none" else cursor.call_openers, has_headers),
            form_if_no_call="call" if is_required else "typed" if reply.is_typed else "prose",
            is_raw=cursor.is_raw,
            resumes=resumes,
            binds_calls=cursor.binds_calls or is_required,
            thinks_first=reply.is_constrained and may_think_first(cursor),
        )
        if reply.is_constrained and not gate.thinks_first:
            if is_required:
                return replace(gate, phase=Phase.CALL, form="call")
            if reply.choice == "none" or cursor.calls_beside_schema:
                return replace(gate, phase=Phase.TYPED, form="typed")
            return replace(gate, phase=Phase.FIRST_TRY)
        if prompt.prefill or (is_steered and (is_only_read or (is_thinking and cursor.is_raw))):
            return replace(gate, phase=Phase.PROSE, form="prose")
        return gate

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
        offset = len(transcript.text) if is_parsed else self.openers.completed(transcript)
        if newest.token.is_end and transcript.is_thinking and offset is None:
            offset = self.opener_in_thinking
        if offset is None:
            return self._watching_thinking(transcript)._without_call(transcript)

        is_second_chance = newest.origin == "sampled" and self._is_at_prose_opening(transcript, offset)
        if is_second_chance and self.redraws_left and not transcript.is_thinking:
            position = max(self.prose_openings[-1], transcript.final)
            return Switch(replace(self, redraws_left=self.redraws_left - 1), position)
        switch = self._to_call(transcript, offset, stands=is_parsed and not was_hint)
        return switch._replace(is_second_chance=is_second_chance and not transcript.is_thinking)

    def _to_call(self, transcript: Transcript, offset: int, stands: bool) -> Switch:
        """A call begins at `offset`. If it is to keep to a grammar, it is taken back and asked for anew."""
        follows_prose = self.phase is Phase.PROSE or self.opening > 0
        gate = replace(self, phase=Phase.PROSE_ENDING if follows_prose else Phase.CALL)
        if stands:
            return Switch(gate)
        start = _token_at(transcript, offset)
        before = _start_of_token(transcript, start, offset)
        was_steered = self.phase is Phase.PROSE and transcript.kept[-1].token.is_end
        if not (self.binds_calls or before or was_steered):
            return Switch(replace(gate, call_start=start), start, is_in_place=True)
        marker_length = max(1, len(transcript.text) - offset)
        gate = replace(gate, form="call", marker_length=marker_length, call_start=start)
        return Switch(replace(gate, phase=Phase.PROSE_ENDING) if before else gate, start, before)

    def _without_call(self, transcript: Transcript) -> Switch:
        is_first_try = self.phase is Phase.FIRST_TRY
        has_ended = transcript.kept[-1].token.is_end
        if self.thinks_first:
            is_open = transcript.state != "answer" or self._answer_may_open_call(transcript)
            if has_ended or not is_open:
                return self._bind(transcript)
            stands = transcript.is_thinking
        elif is_first_try and self.openers.in_headers and transcript.state in ("start", "header"):
            return Switch(self)
        else:
            stands = self.openers.in_headers and transcript.follows_marker
            if is_first_try and not stands and self._rules_out_call(transcript):
                return self.second_try()
        return Switch(replace(self, phase=Phase.PROSE) if is_first_try and stands else self)

    def _bind(self, transcript: Transcript) -> Switch:
        """The model is done thinking. Take back what it began next, and have that keep to its grammar."""
        thinking = transcript.format.thinking
        is_typed = self.form_if_no_call == "typed"
        into_answer = thinking.answer_header if is_typed else ""
        is_past_header = transcript.state == "answer" and transcript.follows_marker
        if transcript.is_thinking:
            offset = len(transcript.text)
            markers = thinking.end_reasoning + into_answer
        elif thinking.has_headers and not (is_typed and is_past_header):
            offset = transcript.thinking_end
            markers = (thinking.next_message if offset else "") + into_answer
        else:
            offset = len(transcript.text) - len(transcript.text[transcript.answer_start :].lstrip())
            markers = ""

        position = _token_at(transcript, offset)
        gate = replace(self, form=self.form_if_no_call, prose_openings=(position,), marker_length=1)
        if self.phase is Phase.PLAIN:
            gate = gate.after_prose(position)
        else:
            gate = replace(gate, phase=Phase.PROSE_ENDING)
        return Switch(gate, position, _start_of_token(transcript, position, offset) + markers)

    def _watching_thinking(self, transcript: Transcript) -> ToolGate:
        """Models sometimes go from thinking straight into a call, and never close the block."""
        if self.opener_in_thinking is not None:
            return self if transcript.is_thinking else replace(self, opener_in_thinking=None)
        offset = self.openers.completed_in_thinking(transcript) if self.is_raw else None
        return self if offset is None else replace(self, opener_in_thinking=offset)

    def after_review(self, transcript: Transcript) -> ToolGate:
        """Thinking is prose, but what follows it opens anew, and so does each message with a header."""
        if self.phase is not Phase.PROSE or not self.resumes:
            return self
        if self.openers.in_headers:
            opens_anew = transcript.state == "header"
        else:
            opens_anew = _has_just_thought(transcript)
            opens_anew = opens_anew and not self._is_at_prose_opening(transcript, len(transcript.text))
        return replace(self, phase=Phase.FIRST_TRY, opening=len(transcript.kept)) if opens_anew else self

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
        if self.phase is not Phase.FIRST_TRY or self.thinks_first or transcript.state == "header":
            return False
        if not transcript.kept or transcript.kept[-1].token.is_end:
            return True
        is_reasoning = transcript.kept[-1].channel == "reasoning" or transcript.is_thinking
        return not is_reasoning

    def ends_as_prose(self, transcript: Transcript) -> bool:
        """Whether an end here is one that the rules may object to."""
        return self.is_steered or (self.phase is Phase.FIRST_TRY and transcript.state == "header")

    def after_prose(self, position: int) -> ToolGate:
        if self.form == "typed":
            return replace(self, phase=Phase.TYPED)
        return replace(
            self, phase=Phase.CALL, call_start=position if self.form == "call" else self.call_start
        )

    def with_grammar(self) -> ToolGate:
        """The gate for another attempt at a call that could not be read."""
        return replace(self, phase=Phase.CALL, form="call", marker_length=1, is_second_call=True)

    def rewound(self, transcript: Transcript, position: int) -> ToolGate:
        """The gate once a rule or a search has gone back into the prose."""
        if self.phase is Phase.TYPED:
            return self
        opener = self.opener_in_thinking
        # A rewind into the marker may leave part of it, which is then only a thought.
        keeps_opener = opener is not None and transcript.position_of(opener) < position
        return replace(
            self,
            phase=Phase.PROSE,
            form="prose",
            opening=0,
            prose_openings=tuple(opening for opening in self.prose_openings if opening <= position),
            marker_length=0,
            is_second_call=False,
            opener_in_thinking=opener if keeps_opener else None,
        )

    def forked(self, transcript: Transcript) -> ToolGate:
        """The gate of a fork from an earlier position, with which `transcript` now ends.

        Unlike a rewind, a fork is a new draw. So where the answer has not begun, a call may come again.
        """
        position = len(transcript.kept)
        gate = self.rewound(transcript, position)
        if transcript.state == "header":
            return gate.after_review(transcript)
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
        if self.phase in (Phase.CALL, Phase.TYPED):
            return position
        awaits_binding = self.thinks_first and not transcript.is_thinking
        if self.phase is Phase.FIRST_TRY or awaits_binding or self._is_second_try(transcript):
            return transcript.final
        if self.opener_in_thinking is not None:
            position = min(position, transcript.position_of(self.opener_in_thinking))
        return self.openers.start_before(transcript, position)

    # What bears on the next token.

    def opens_as_prose(self, position: int) -> bool:
        """Whether a second try begins at this very position."""
        return position in self.prose_openings[-1:]

    def is_out_of_redraws(self, transcript: Transcript) -> bool:
        return not self.redraws_left and self._is_second_try(transcript)

    def repeats_marker(self, transcript: Transcript) -> bool:
        """Whether the next token is part of a call's marker that was taken back, to come under a grammar."""
        if self.phase is not Phase.CALL:
            return False
        written = transcript.kept[self.call_start : self.call_start + self.marker_length]
        return sum(len(kept.token.bytes) for kept in written) < self.marker_length

    def hides_odds(self, transcript: Transcript) -> bool:
        """Whether the next token's probability also rests on tokens that were taken back."""
        if self.phase is Phase.CALL:
            return self.is_second_call or self.repeats_marker(transcript)
        if self.phase is Phase.PROSE_ENDING:
            return True  # text that shared a token with the marker is being put back
        if self.phase is Phase.TYPED:
            return self.opens_as_prose(len(transcript.kept))
        return self._is_second_try(transcript)

    # Reading the text.

    def _is_second_try(self, transcript: Transcript) -> bool:
        """Whether the text since a prose opening could still turn out to be a call."""
        if self.phase is not Phase.PROSE or not self.prose_openings or self.thinks_first:
            return False
        start = transcript.offsets[self.prose_openings[-1]]
        return self.openers.may_begin(transcript.text[start : start + _LONGEST_OPENING])

    def _is_at_prose_opening(self, transcript: Transcript, offset: int) -> bool:
        """Whether only whitespace lies between a prose opening and `offset`."""
        if self.phase is not Phase.PROSE or not self.prose_openings or self.thinks_first:
            return False
        return not transcript.text[transcript.offsets[self.prose_openings[-1]] : offset].strip()

    def _rules_out_call(self, transcript: Transcript) -> bool:
        if self.form_if_no_call == "typed":
            # Its thinking would be thrown away either way, so the first try may finish it.
            return not self._answer_may_open_call(transcript)
        return not self.openers.may_begin(transcript.text[transcript.offsets[self.opening] :])

    def _answer_may_open_call(self, transcript: Transcript) -> bool:
        return self.openers.may_begin(transcript.text[transcript.answer_start :])


def may_think_first(cursor: Cursor) -> bool:
    """Whether the reply may open with thinking that a grammar can take over from."""
    is_off = cursor.format.thinking.is_closed_by(cursor.prompt_text or "")
    return cursor.is_raw and cursor.format.thinks and not is_off


def _has_just_thought(transcript: Transcript) -> bool:
    closer = transcript.format.thinking.closer.encode()
    if not transcript.text[-len(closer) - _WHITESPACE_AFTER_THINKING :].rstrip().endswith(closer):
        return False
    return not transcript.text[transcript.answer_start :].strip()


def _token_at(transcript: Transcript, offset: int) -> int:
    """The position to go back to, to take back the text from `offset` on and the newest token."""
    return min(max(transcript.position_of(offset), transcript.final), len(transcript.kept) - 1)


def _start_of_token(transcript: Transcript, position: int, offset: int) -> str:
    """What the token at `position` holds before `offset`, unless that is only whitespace."""
    text = transcript.text[transcript.offsets[position] : offset].decode(errors="ignore")
    return text if text.strip() else ""
