"""Runs a rule inside the strings of a tool call or of typed output.

The rule sees each string as a small reply of its own, with a fresh state and with escapes decoded. It does
not see the schema's constants, nor the lines of a call that are quotes.
"""

from __future__ import annotations

import bisect
import functools
import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import STEP_HOOKS, Rule
from forkpoint.core.contracts.run import Force, Rewind, Run, Stop, Wait
from forkpoint.core.contracts.where import covers, reaches_into
from forkpoint.core.formats.calls import CallFormat
from forkpoint.core.formats.free_strings import FreeString, Piece, StringReader
from forkpoint.core.formats.model_format import ModelFormat
from forkpoint.core.json_schema import Schema
from forkpoint.core.plan.declarations import Declaration
from forkpoint.core.sampling.distribution import Distribution, Sampling
from forkpoint.core.sampling.kept import Kept, PieceLength
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.text.transcript import Transcript
from forkpoint.core.turn.quotes import Quotes

_SPARE_QUOTES = 20  # copies of a quoted line beyond those in the messages, after which it may be a loop


class _Written(NamedTuple):
    """What one token has added to a string."""

    position: int
    start: int
    """The offset in the output at which this text is spelled."""
    span: range
    """The offsets of this text in the decoded string."""


class _JudgedString:
    """One string, and how much of it the rule has been shown."""

    def __init__(self, string: FreeString, opened_at: int, run: Run[Any], rule: StringRule) -> None:
        self.string = string
        self.opened_at = opened_at
        self.transcript = Transcript((), run.prompt_ids, ModelFormat(), "answer")
        self.run = run.within(string.path, self.transcript, rule.state_for(string.path))
        self.written: list[_Written] = []
        self.closed_at: int | None = None
        self.has_ended = False
        """Whether the rule has agreed to the string's end."""
        self._text = b""
        self._hidden: list[range] = []
        self._line_start = 0
        self._quoted = Counter[bytes]()
        # A rule that steers must see each token at once, so nothing is held back from it.
        self._holds_back = rule.declaration.hooks.isdisjoint(STEP_HOOKS)
        skips_quotes = self._holds_back and rule.inner.skips_quotes and string.path.startswith("calls")
        self._quotes = rule.quotes if skips_quotes else None

    @property
    def may_be_constant(self) -> bool:
        return any(constant.startswith(self._text.strip()) for constant in self.string.constants)

    def add(self, piece: Piece, position: int) -> None:
        if piece.text:
            span = range(len(self._text), len(self._text) + len(piece.text))
            self.written.append(_Written(position, piece.start, span))
            self._text += piece.text
        while (end := self._text.find(b"\n", self._line_start)) >= 0:
            self._end_line(end)
        if piece.is_last:
            self.closed_at = position
            self._end_line(len(self._text))
            if self._text.strip() in self.string.constants:
                self._hidden = [range(len(self._text))]

    def next_token(self, tokens: Sequence[Kept]) -> Kept | None:
        """Add the next token to the rule's transcript, unless it may yet turn out to be hidden."""
        shown = len(self.transcript.kept)
        if shown == len(self.written) or self.written[shown].span.stop > self._decided_length():
            return None
        position, _, span = self.written[shown]
        hidden = [each for each in self._hidden if each.start < span.stop and span.start < each.stop]
        text = bytes(self._text[offset] for offset in span if not any(offset in each for each in hidden))
        kept = tokens[position]
        if text != kept.token.bytes:
            kept = msgspec.structs.replace(kept, token=Token(text, kept.token.id))
        self.transcript.append(kept)
        return kept

    def truncate(self, position: int) -> None:
        """Forget what the tokens from `position` on have added."""
        self.closed_at = None
        self.has_ended = False
        self.written = [each for each in self.written if each.position < position]
        self._text = self._text[: self.written[-1].span.stop if self.written else 0]
        self._line_start = self._text.rfind(b"\n") + 1
        reopened = [each for each in self._hidden if each.stop >= len(self._text)]
        self._hidden = [each for each in self._hidden if each not in reopened]
        # A hidden line that is open again may now go on otherwise, and must then be shown after all.
        seen_to = min([len(self._text), *(each.start for each in reopened)])
        shown = bisect.bisect_right(self.written, seen_to, key=lambda each: each.span.stop)
        shown = min(shown, len(self.transcript.kept))
        self.transcript.final = min(self.transcript.final, shown)
        self.transcript.truncate(shown)

    def start_of(self, shown: int, run: Run[Any]) -> int:
        """The position in the output of the token that the rule knows by the position `shown`."""
        return run.position_of(self.written[shown].start) if shown < len(self.written) else run.position

    def _end_line(self, end: int) -> None:
        line = self._text[self._line_start : end]
        if self._quotes and line.strip() and self._quotes.has(line):
            self._quoted[line] += 1
            if self._quoted[line] <= _SPARE_QUOTES or self._quoted[line] <= self._quotes.count(line):
                self._hidden.append(range(self._line_start, end))
        self._line_start = end + 1

    def _decided_length(self) -> int:
        if self.closed_at is not None or not self._holds_back:
            return len(self._text)
        if self.may_be_constant:
            return 0
        is_quoting = self._quotes is not None and self._quotes.has(self._text[self._line_start :])
        return self._line_start if is_quoting else len(self._text)


@dataclass(slots=True)
class _Reading:
    reader: StringReader
    position: int = 0
    """How many tokens the reader has had."""


class StringRule(Rule[None]):
    """Stands for a rule in the sequence of one part, whose text is the part as it is written."""

    def __init__(
        self,
        declaration: Declaration,
        format: CallFormat | None,
        schemas: Mapping[str, Schema],
        quotes: Quotes,
    ) -> None:
        self.declaration = declaration
        self.inner = declaration.rule
        self.quotes = quotes
        self._new_reader = functools.partial(StringReader, format, schemas)
        self._reading = _Reading(self._new_reader())
        self._strings: list[_JudgedString] = []
        self._retried_states: dict[str, Any] = {}
        """For each path, the rule's state for a string that it took back whole. The state counts tries."""

    @property
    def stands_for(self) -> Rule[Any]:
        return self.inner

    @property
    def needs(self) -> Needs:
        return self.declaration.needs

    def state_for(self, path: str) -> Any:
        return self._retried_states.pop(path) if path in self._retried_states else self.inner.start()

    def review(self, kept: Kept, run: Run[None]) -> Rewind | Wait | None:
        reading = self._reading
        for position in range(reading.position, run.position):
            for piece in reading.reader.feed(run.tokens[position].token.bytes):
                self._take(piece, position, run)
        reading.position = run.position
        return self._judge(run)

    def ending(self, run: Run[None]) -> Rewind | Wait | None:
        """The output may have been cut off inside a string."""
        if open_string := self._open_string():
            open_string.add(Piece(open_string.string, len(run.text), b"", is_last=True), run.position)
        return self._judge(run)

    def rewound(self, position: int, own: bool, run: Run[None]) -> None:
        self._reading = _Reading(self._new_reader(), position)
        self._reading.reader.feed(run.text)
        while self._strings and self._strings[-1].opened_at >= position:
            dropped = self._strings.pop()
            if own and not dropped.has_ended:
                dropped.truncate(0)
                self.inner.rewound(0, own, dropped.run)
                self._retried_states[dropped.string.path] = dropped.run.state
        last = self._strings[-1] if self._strings else None
        if last and (last.closed_at is None or last.closed_at >= position):
            last.truncate(position)
            self.inner.rewound(last.run.position, own, last.run)

    def reach(self, position: int, run: Run[None]) -> int:
        judged = self._open_string()
        if judged is None:
            return position
        end = judged.written[-1].position + 1 if judged.written else judged.opened_at
        if self._reading.reader.offset < len(run.text):  # the next piece begins with half an escape
            end = min(end, run.position_of(self._reading.reader.offset))
        return min(position, end, judged.start_of(judged.transcript.final, run))

    def _open_string(self) -> _JudgedString | None:
        return self._strings[-1] if self._strings and self._strings[-1].closed_at is None else None

    def _take(self, piece: Piece, position: int, run: Run[None]) -> None:
        fields = self.declaration.fields
        path = piece.string.path
        # A string without a key stands for arguments that cannot be read, and so may hold any of them.
        if not (reaches_into(fields, path[:-1]) if path.endswith(".") else covers(fields, path)):
            return
        if not self._strings or self._strings[-1].string.start != piece.string.start:
            self._strings.append(_JudgedString(piece.string, position, run, self))
        self._strings[-1].add(piece, position)

    def _judge(self, run: Run[None]) -> Rewind | Wait | None:
        """Show the rule what it has not seen, up to its first objection."""
        unfinished = bisect.bisect_left(self._strings, True, key=lambda each: not each.has_ended)
        for judged in self._strings[unfinished:]:
            while kept := judged.next_token(run.tokens):
                if action := self.inner.review(kept, judged.run):
                    return self._translated(action, judged, run)
                judged.transcript.commit(self.inner.reach(judged.run.position, judged.run))
            if judged.closed_at is not None:
                if action := self.inner.ending(judged.run):
                    return self._translated(action, judged, run)
                judged.has_ended = True
        return None

    def _translated(
        self, action: Rewind | Stop | Wait, judged: _JudgedString, run: Run[None]
    ) -> Rewind | Wait:
        if not isinstance(action, Wait):
            return self._in_output(action, judged, run)

        async def verdict() -> Rewind | None:
            if rewind := await action.verdict():
                return self._in_output(rewind, judged, run)
            rest = self._judge(run)
            return await rest.verdict() if isinstance(rest, Wait) else rest

        return Wait(verdict, self._in_output(action.otherwise, judged, run))

    def _in_output(self, action: Rewind | Stop, judged: _JudgedString, run: Run[None]) -> Rewind:
        """Translate a rewind within a string to the positions and the spelling of the output."""
        if isinstance(action, Stop):  # half of a call is of no use
            return Rewind(run.position - 1, gives_up=True)
        position = max(judged.start_of(action.position, run), run.final)
        then = ""
        if action.then:
            _, lead = run.text_between(run.offset_of(position), judged.written[action.position].start)
            then = lead + _spelled(action.then, judged.string)
        until = None if action.until is None else judged.written[action.until - 1].position + 1
        length = None
        if action.piece_length:
            before = run.text[: run.offset_of(position)]
            length = functools.partial(
                self._length_in_string, action.piece_length, before, judged.string.start
            )
        return replace(action, position=position, then=then, rest=b"", until=until, piece_length=length)

    def _length_in_string(
        self, piece_length: PieceLength, before: bytes, string_start: int, tokens: Sequence[Kept]
    ) -> int:
        """Apply a rule's `piece_length` to what the tokens add to one string, with escapes decoded."""
        reader = self._new_reader()
        reader.feed(before)
        decoded = []
        for kept in tokens:
            pieces = [each for each in reader.feed(kept.token.bytes) if each.string.start >= string_start]
            text = b"".join(each.text for each in pieces if each.string is pieces[0].string)
            decoded.append(Kept(Token(text), kept.origin, None, None))
            if any(each.is_last for each in pieces):
                break
        return piece_length(decoded)


class SteeringStringRule(StringRule):
    """Runs a rule that also decides tokens. That rule acts only while a string that it covers is open."""

    @property
    def draft_hint(self) -> Sampling | None:
        return self.inner.draft_hint

    def exclude(self, step: Step, run: Run[None]) -> Collection[Token]:
        judged = self._steered_string()
        return self.inner.exclude(step, judged.run) if judged else ()

    def force(self, step: Step, run: Run[None]) -> Force | None:
        judged = self._steered_string()
        action = self.inner.force(step, judged.run) if judged else None
        if judged is None or not isinstance(action, Force):
            return None
        return Force(_spelled(action.what, judged.string)) if isinstance(action.what, str) else action

    def reshape(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        judged = self._steered_string()
        return self.inner.reshape(distribution, step, judged.run) if judged else distribution

    def _steered_string(self) -> _JudgedString | None:
        judged = self._open_string()
        return None if judged is None or judged.may_be_constant else judged


def _spelled(text: str, string: FreeString) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1] if string.is_escaped else text
