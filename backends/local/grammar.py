"""Tool calls and typed output that are valid whatever the model, by llguidance's token masks."""

import json
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from forkpoint.backends.calls import CallFormat, ToolCallParser
from forkpoint.core.contracts.backend import Form
from forkpoint.core.errors import BackendError, ConfigError
from forkpoint.core.request.prompt import THINK_CLOSE
from forkpoint.core.request.tools import Json, ReplyFormat
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token

# Fixed spacing, as in the models' training data. Given free whitespace, a small model can write it for ever.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}


class _Vocabulary(SimpleNamespace):
    def __call__(self, text: str) -> Any:
        return self.tokenizer.encode(text, add_special_tokens=False)


class Grammars:
    """One model's vocabulary, compiled for llguidance. It calls the tokenizer, so it lives on that thread."""

    def __init__(self, tokenizer: Any, tokens: Sequence[Token]) -> None:
        ends = [id for id, token in enumerate(tokens) if token.is_end]
        if not ends:
            raise ConfigError("This model has no end-of-text token, so it cannot end a call or a schema.")
        vocabulary = _Vocabulary(
            tokenizer=tokenizer,
            tokens=[token.bytes or f"<[{id}]>".encode() for id, token in enumerate(tokens)],
            special_token_ids=[id for id, token in enumerate(tokens) if not token.bytes],
            eos_token_id=ends[0],
            bos_token_id=None,
        )
        self._vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=ends)

    def constrain(self, reply: ReplyFormat, calls: CallFormat, form: Form, thinking: bool) -> "Constraint":
        """`thinking` says that the prompt has opened a thinking block, which comes first and is free."""
        complaint = ""
        for lenient in (False, True):
            grammar = llguidance.LLMatcher.grammar_from_lark(_lark(reply, calls, form, thinking, lenient))
            matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
            if not matcher.is_error():
                reader = ToolCallParser(reply.parameters, calls.between) if form == "call" else None
                return Constraint(matcher, self._vocabulary.vocab_size, reader, thinking, complaint)
            complaint = _first_line(matcher)
        raise ConfigError(f"The JSON schema cannot be enforced: {complaint}. Correct or simplify it.")


class Constraint:
    """Follows one reply: says which tokens may come next, and which of them spell a call."""

    def __init__(
        self,
        matcher: llguidance.LLMatcher,
        size: int,
        reader: ToolCallParser | None,
        thinking: bool,
        relaxed: str,
    ) -> None:
        self.relaxed = relaxed
        """What had to be left unenforced, if anything."""
        self._matcher, self._size, self._reader = matcher, size, reader
        self._thought = b"" if thinking else None
        self._taken: list[int] = []

    def allowed(self) -> NDArray[np.bool_]:
        self._matcher.consume_tokens(self._taken)
        self._taken = []
        packed = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        if self._matcher.is_error():
            raise BackendError(f"The schema is too complex to enforce: {_first_line(self._matcher)}.")
        return np.unpackbits(packed, count=self._size, bitorder="little").view(np.bool_)

    def take(self, step: Step) -> Step:
        assert step.draft is not None
        token = step.draft.token
        self._taken.append(token.id or 0)
        if self._thought is not None:
            self._thought = self._thought[-len(THINK_CLOSE) :] + token.bytes
            self._thought = None if THINK_CLOSE.encode() in self._thought else self._thought
            return step
        if self._reader:
            step.channel, step.tool_calls = "tool", tuple(self._reader.feed(token.bytes))
        return step


def _lark(reply: ReplyFormat, calls: CallFormat, form: Form, thinking: bool, lenient: bool) -> str:
    def schema(given: Json) -> str:
        return "%json " + json.dumps({**given, "x-guidance": {**_JSON_STYLE, "lenient": lenient}})

    if form == "call":
        tools, may_repeat = reply.parameters, reply.parallel is not False and not reply.named
        more = f"({_literal(calls.joint)} call)*" if calls.joint and may_repeat else ""
        rules = {
            "body": f"{_literal(calls.before)} call {more} {_literal(calls.after)}",
            "call": " | ".join(f"{_literal(name + calls.between)} args{i}" for i, name in enumerate(tools)),
            **{f"args{i}": schema(parameters) for i, parameters in enumerate(tools.values())},
        }
    else:
        rules = {"body": schema(reply.schema or {})}
    if thinking:
        rules["thought[lazy]"] = f"/(.|\\n)*/ {_literal(THINK_CLOSE)}"
    rules["start"] = 'thought "\\n\\n" body' if thinking else "body"
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _first_line(matcher: llguidance.LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0][:200]
