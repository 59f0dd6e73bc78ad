"""An answer that matches a regular expression or a JSON schema, whatever other rules do to it.

Each step excludes the listed tokens whose bytes the grammar refuses. Alone, it is left to a backend that can
enforce it. Thinking is free, and the grammar begins with the answer.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from forkpoint.core.contracts.rule import Rule
from forkpoint.core.contracts.run import Force, Rewind, Run, Stop, Wait
from forkpoint.core.errors import CapabilityError, ConfigError
from forkpoint.core.grammars.matcher import Masker, Matcher, regex_lark, schema_lark, server_schema_lark
from forkpoint.core.grammars.vocabulary import Vocabulary
from forkpoint.core.json_schema import violation
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.masks import PendingMask
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token, ends_inside_character
from forkpoint.core.settings import Text

_TRIES = 32


@dataclass(slots=True)
class ConstrainState:
    matcher: Matcher
    masker: Masker
    """Follows the grammar too, for a backend that masks tokens."""
    tries: Counter[bytes] = field(default_factory=Counter)
    """How often text has been put in after each start of an answer. Another rule may take it back."""
    ends_after: bytes | None = None
    """A whole answer, after which a token that broke the constraint was taken back."""
    checked: bytes | None = None
    """The answer that has been found to keep to the schema."""


@dataclass(frozen=True, kw_only=True)
class Constrain(Rule[ConstrainState]):
    r"""Hold the answer to a regular expression or a JSON schema.

    Example:
        >>> import forkpoint as fp
        >>> from forkpoint.testing import ToyBackend, ToyModel
        >>> with fp.connect_blocking(ToyBackend(ToyModel(lambda text: {"a": 0.9, "7": 0.1}))) as llm:
        ...     llm.generate("x", strategy={"name": "constrain", "regex": r"\d{3}"}).text
        '777'
    """

    name = "constrain"
    reads_logprobs = False
    example: ClassVar[Mapping[str, Any]] = {"regex": "[A-Za-z ]+"}

    regex: Text | None = None
    schema: Any = None
    """A JSON schema as a mapping, or a pydantic model."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if hasattr(self.schema, "model_json_schema"):
            object.__setattr__(self, "schema", self.schema.model_json_schema())
        if (self.regex is None) == (self.schema is None):
            raise ConfigError("constrain needs either a regex or a schema. Give one of the two.")
        if not isinstance(self.schema, Mapping | None):
            raise ConfigError("constrain's schema must be a JSON schema as a mapping, or a pydantic model.")
        if self.where and "answer" not in self.where:
            raise ConfigError("constrain holds only the answer as a whole. Leave where out.")
        self.start()  # a mistake shows now

    @property
    def native_constraint(self) -> str | Mapping[str, Any] | None:
        return self.schema if self.regex is None else self.regex

    @functools.cached_property
    def _lark(self) -> str:
        try:
            return regex_lark(self.regex) if self.regex else schema_lark(self.schema)
        except TypeError as error:
            raise ConfigError(f"constrain's schema must be plain JSON data. {error}.") from None

    def start(self) -> ConstrainState:
        return ConstrainState(Matcher(self._lark), Masker(self._lark))

    def exclude(self, step: Step, run: Run[ConstrainState]) -> Collection[Token]:
        if step.channel != "answer":
            return ()
        if run.is_thinking:
            return [token for token in step.tokens if token.is_end]
        fits = _fitting(run)
        return [token for token in step.tokens if not fits(token)]

    def allowed(self, vocabulary: Vocabulary, run: Run[ConstrainState]) -> PendingMask:
        answer = _answer(run)
        if run.is_thinking or run.state.ends_after == answer:
            flags = np.full(len(vocabulary.tokens), run.is_thinking)
            flags[vocabulary.end_ids] = not run.is_thinking
            return lambda: flags

        # The grammar knows nothing of what may come before the answer.
        verdicts: dict[int, bool] = {}
        for first_byte in _bytes_before_answer(answer, run):
            fits = _fitting(run)
            verdicts |= {id: fits(vocabulary.tokens[id]) for id in vocabulary.ids_by_first_byte[first_byte]}
        masker = run.state.masker

        def mask() -> NDArray[np.bool_]:
            flags = masker.allowed_after(answer, vocabulary)
            flags[list(verdicts)] = list(verdicts.values())
            return flags

        return mask

    def force(self, step: Step, run: Run[ConstrainState]) -> Force | Stop | None:
        """Insert text or stop, if no listed token fits the constraint."""
        if run.state.ends_after is not None and run.state.ends_after == _answer(run):
            return Stop()
        if step.channel != "answer" or run.is_thinking or not step.tokens or _is_inside_character(run):
            return None
        fits = _fitting(run)
        if any(fits(token) for token in step.tokens if token.resumable):
            return None
        if step.draft and step.draft.rank is not None and fits(step.draft.token):
            return None
        if run.state.tries[_answer(run)] >= _TRIES:
            return None  # `review` gives up at whatever comes
        text = _completion(run, _answer(run))
        return Force(text) if text else Stop()

    def review(self, kept: Kept, run: Run[ConstrainState]) -> Rewind | None:
        """A token gets past the exclusions where a server withholds its window, or nothing else is left."""
        answer = _answer(run)
        if kept.channel != "answer" or (run.is_thinking and not kept.token.is_end):
            return None
        if run.is_thinking:
            return Rewind(run.position - 1, then=run.format.thinking.end_reasoning)
        is_valid = run.state.matcher.move_to(answer) or self._accept_servers_layout(answer, run.state)
        if kept.token.is_end and is_valid and run.state.matcher.may_end:
            return None
        if not kept.token.is_end and (is_valid or _may_open_thinking(answer, run)):
            return None

        position = run.position - 1
        if ends_inside_character(bytes(run.text[: run.offset_of(position)][-3:])):
            position = run.position_of(run.offset_of(position) - 1)
        position = max(position, run.final)
        before = bytes(run.text[_answer_start(run) : run.offset_of(position)])
        if not run.state.matcher.move_to(before):  # the start of a marker that came to nothing
            position = max(run.position_of(_answer_start(run)), run.final)
            before = b""
        if run.state.tries[before] >= _TRIES:
            return Rewind(position, gives_up=True)
        text = _completion(run, before)
        if text:
            return Rewind(position, then=text)
        run.state.ends_after = before
        return Rewind(position)

    def _accept_servers_layout(self, answer: bytes, state: ConstrainState) -> bool:
        """A server's grammar lets a model indent its JSON. If nothing else is amiss, go on in that layout."""
        if self.schema is None:
            return False
        lark = server_schema_lark(self.schema)
        matcher = Matcher(lark)
        if not matcher.move_to(answer):
            return False
        state.matcher = matcher
        state.masker = Masker(lark)
        return True

    def ending(self, run: Run[ConstrainState]) -> Wait | None:
        answer = bytes(run.text[_answer_start(run) : run.end])
        is_whole = run.state.matcher.accepts(answer)
        if not is_whole and run.end < len(run.text):
            run.note("cut_short", "A stop string ended the answer before it kept to the constraint.")
        if not is_whole or self.schema is None or run.state.checked == answer:
            return None

        async def verdict() -> None:
            """A grammar cannot express every keyword."""
            if fault := await violation(answer.decode(), self.schema):
                raise CapabilityError.invalid_reply(fault)
            run.state.checked = answer

        return Wait(verdict, otherwise=Rewind(run.position))

    def reach(self, position: int, run: Run[ConstrainState]) -> int:
        start = _answer_start(run)
        answer = bytes(run.text[start : run.offset_of(position)])
        if answer and _may_open_thinking(answer, run):
            return min(position, run.position_of(start))
        if ends_inside_character(answer):
            return min(position, run.position_of(run.offset_of(position) - 1))
        return position


def _answer_start(run: Run[ConstrainState]) -> int:
    """Part of a marker may yet turn out to be the answer."""
    return 0 if run.may_begin_thinking else run.sections[-1].start


def _answer(run: Run[ConstrainState]) -> bytes:
    return bytes(run.text[_answer_start(run) :])


def _is_inside_character(run: Run[ConstrainState]) -> bool:
    return ends_inside_character(bytes(run.text[-3:]))


def _fitting(run: Run[ConstrainState]) -> Callable[[Token], bool]:
    """The test of whether a token may come next."""
    matcher = run.state.matcher
    answer = _answer(run)
    is_valid = matcher.move_to(answer)
    may_end = is_valid and matcher.may_end
    first_bytes = set(matcher.next_bytes()) if is_valid else set()
    hidden = b"" if answer else _hidden_opening(run)
    may_think = _may_open_thinking(answer, run)

    def fits(token: Token) -> bool:
        data = token.rest_of_character or token.bytes
        if not data:
            return token.is_end and may_end
        if may_think and _may_open_thinking(answer + data, run):
            return True
        if hidden and data.startswith(hidden):
            data = data.lstrip(hidden) if hidden == b"\n" else data[1:]
            if not data:
                return not run.text.endswith(hidden * 2)
        return data[0] in first_bytes and matcher.allows(data)

    return fits


def _hidden_opening(run: Run[ConstrainState]) -> bytes:
    """What may come before the answer and is not shown: newlines after thinking, or a tokenizer's space."""
    if _answer_start(run) > 1:
        return b"\n"
    return b" " if run.format.has_dummy_space and not run.text else b""


def _bytes_before_answer(answer: bytes, run: Run[ConstrainState]) -> set[bytes]:
    """The first bytes of the tokens that may come next and yet be no part of the answer."""
    hidden = b"" if answer else _hidden_opening(run)
    opener = run.format.thinking.opener.encode() if _may_open_thinking(answer, run) else b""
    return {hidden, opener[len(answer) : len(answer) + 1]} - {b""}


def _may_open_thinking(answer: bytes, run: Run[ConstrainState]) -> bool:
    if not run.may_begin_thinking:
        return False
    opener = run.format.thinking.opener.encode()
    return opener.startswith(answer) or answer.startswith(opener)


def _completion(run: Run[ConstrainState], answer: bytes) -> str:
    """Whole characters that go on from `answer`, and head for the end. Empty if it can end as it is."""
    matcher = run.state.matcher
    matcher.move_to(answer)
    if matcher.may_end:
        if matcher.next_bytes():
            run.note(
                "completed_text", "No listed token kept to the constraint, so the answer was ended there."
            )
        return ""
    run.note("completed_text")
    run.state.tries[answer] += 1
    return matcher.completion(attempt=run.state.tries[answer] - 1)
