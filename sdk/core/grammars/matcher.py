"""Following text through a grammar, byte by byte, with llguidance. It needs no model's tokenizer."""

from __future__ import annotations

import codecs
import copy
import functools
import json
import re
from collections.abc import Mapping
from typing import Any, Self

import llguidance
import numpy as np
import regex
from numpy.typing import NDArray

from forkpoint.core.errors import ConfigError
from forkpoint.core.formats.patterns import without_anchors
from forkpoint.core.grammars.vocabulary import END, Vocabulary, only_bytes
from forkpoint.core.json_schema import ASSERTIONS, Schema, is_well_formed, map_subschemas
from forkpoint.core.sampling.tokens import Token

_CACHED_GRAMMARS = 16
_LOOK_BACK = 128  # bytes, which hold the start of a key
_RARE_SPELLING = re.compile(rb"\\[u/]|(?<=\d)[eE]([-+\d]|$)")
_KEY = re.compile(rb'[{,]\s*("[^"]*"?)')
_TOWARDS_THE_END = b'"}],0'  # the bytes to prefer where the model's wishes are not known
# Escapes and character classes are skipped, so that a bracket in them is not taken for a group's.
_LOOK_AROUND = regex.compile(
    r"(?P<atom>\\.|\[(?:\\.|[^]\\])*+\])(*SKIP)(*FAIL)"
    r"|\(\?<?[=!](?P<inside>(?:(?&atom)|[^()]|\((?&inside)\))*+)\)"
)


def regex_lark(pattern: str) -> str:
    r"""A grammar for text that matches from end to end. \d, \w and \s are ASCII."""
    return f"start: /{llguidance.regex_to_lark(without_anchors(pattern), 'dws')}/"


def schema_lark(schema: Schema) -> str:
    """A grammar for JSON on one line. Given free whitespace, a small model can write it for ever."""
    options = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    return f"start: {json_lark(enforceable(schema), options)}"


def server_schema_lark(schema: Schema) -> str:
    """A grammar for JSON as any server's grammar lets it come: indented, or with the required keys first."""

    def required_first(subschema: dict[str, Any], _: str) -> dict[str, Any]:
        properties = subschema.get("properties")
        required = subschema.get("required")
        if isinstance(properties, Mapping) and isinstance(required, list):
            ordered = sorted(properties, key=lambda key: key not in required)
            subschema["properties"] = {key: properties[key] for key in ordered}
        return subschema

    schema = enforceable(schema)
    options = {"json_allow_general_unicode_escapes": True}
    orders = dict.fromkeys(
        json_lark(each, options) for each in (schema, map_subschemas(schema, required_first))
    )
    return f"start: SPACE? ({' | '.join(orders)}) SPACE?\nSPACE: /[ \\t\\n]{{1,32}}/"


def constraint_grammars(constraint: str | Schema) -> list[str]:
    """The grammars that text under a regex or a schema may have been begun under.

    The strictest comes first.
    """
    if isinstance(constraint, str):
        return [regex_lark(constraint)]
    return [schema_lark(constraint), server_schema_lark(constraint)]


def may_be_other_spelling(written: bytes, refused: bytes, schema: Schema) -> bool:
    """Whether text that a schema's grammar refuses may be valid JSON all the same.

    llguidance has fewer escapes than JSON, no exponent in a bounded number, and one order of the keys.
    """
    text = written[-_LOOK_BACK:] + refused
    if _RARE_SPELLING.search(text, max(0, len(text) - len(refused) - len(rb"\u000"))):
        return True
    keys = [match for match in _KEY.finditer(text) if match.end() >= len(text) - len(refused)]
    names = json.dumps(schema, ensure_ascii=False).encode()
    return any(match[1] in names for match in keys if len(match[1]) > 1)


def json_lark(schema: Schema, options: Mapping[str, Any]) -> str:
    """The expression for a value of the schema. A `oneOf` is read as an `anyOf`."""
    return "%json " + json.dumps({**schema, "x-guidance": {"coerce_one_of": True, **options}})


def enforceable(schema: Schema, dropped: set[str] | None = None) -> Schema:
    """The schema without what llguidance lacks, such as a look-ahead. A reply must be checked for that.

    Args:
        dropped: Receives each keyword that is left out, with its value.

    Raises:
        ConfigError: If such a keyword has a value that no schema may have.
    """

    def loosen(subschema: dict[str, Any], path: str) -> dict[str, Any]:
        for keyword in sorted(ASSERTIONS & subschema.keys()):
            alone = {keyword: subschema[keyword]}
            if _compiles(alone):
                continue
            if not is_well_formed(alone):
                raise ConfigError(
                    f"The schema's {keyword} at {path} is not valid: {alone!r:.200}. Correct it."
                )
            value = subschema.pop(keyword)
            if dropped is not None:
                dropped.add(f"{keyword} {value!r:.60}")
            if keyword == "pattern" and _compiles({"pattern": _LOOK_AROUND.sub("", value)}):
                subschema["pattern"] = _LOOK_AROUND.sub("", value)
        return subschema

    loosened: Schema = schema if _compiles(schema) else map_subschemas(schema, loosen)
    return loosened


def _compiles(schema: Schema) -> bool:
    return _is_valid(f"start: {json_lark(schema, {})}")


@functools.lru_cache(maxsize=_CACHED_GRAMMARS)
def _is_valid(lark: str) -> bool:
    grammar = llguidance.LLMatcher.grammar_from_lark(lark)
    return not llguidance.LLMatcher.validate_grammar_with_warnings(grammar)[0]


@functools.lru_cache(maxsize=_CACHED_GRAMMARS)
def _compiled(lark: str) -> llguidance.LLMatcher:
    """A matcher over bytes to copy from, since every sample of a call needs the same one."""
    return _new_matcher(lark, only_bytes())


def _new_matcher(lark: str, vocabulary: Vocabulary) -> llguidance.LLMatcher:
    return llguidance.LLMatcher(
        vocabulary.compiled, llguidance.LLMatcher.grammar_from_lark(lark), log_level=0
    )


class Matcher:
    """Follows a text through a grammar, and says what may come next.

    Raises:
        ConfigError: If the grammar cannot be enforced.
    """

    def __init__(self, lark: str, vocabulary: Vocabulary | None = None) -> None:
        self._vocabulary = vocabulary or only_bytes()
        self._matcher = _new_matcher(lark, vocabulary) if vocabulary else _compiled(lark).deep_copy()
        self._text = b""
        self._require_no_error()

    def __deepcopy__(self, memo: object) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def move_to(self, text: bytes) -> bool:
        """Stand after `text`, and say whether the grammar allows it. If not, stand after a start of it."""
        if not text.startswith(self._text):
            pairs = enumerate(zip(text, self._text, strict=False))
            shared = text[: next((offset for offset, (new, old) in pairs if new != old), len(text))]
            self._matcher.rollback(len(self._text) - len(shared))
            self._text = shared
        added = text[len(self._text) :]
        if not self.allows(added):
            return False
        self._matcher.consume_tokens(list(added))
        self._require_no_error()
        self._text = text
        return True

    def accepts(self, text: bytes) -> bool:
        """Whether `text` is a whole reply under the grammar."""
        return self.move_to(text) and self.may_end

    def allows(self, data: bytes) -> bool:
        return not data or self._matcher.validate_tokens(list(data)) == len(data)

    def fits(self, token: Token) -> bool:
        """Whether the token may come next."""
        data = token.rest_of_character or token.bytes
        return self.may_end if token.is_end else bool(data) and self.allows(data)

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def next_bytes(self) -> bytes:
        """The bytes that may come next."""
        mask = self._matcher.compute_logit_bias()
        self._require_no_error()
        return bytes(byte for byte in range(END) if mask[byte])

    def next_tokens(self) -> NDArray[np.bool_]:
        """For each id of the matcher's vocabulary, whether the token's bytes may come next."""
        packed = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        self._require_no_error()
        flags = np.unpackbits(packed, count=END + 1 + len(self._vocabulary.tokens), bitorder="little")
        return flags[END + 1 :].view(np.bool_)

    def forced_bytes(self) -> bytes:
        """The text that must come next, which may be none."""
        return b"" if self._matcher.is_stopped() else self._matcher.compute_ff_bytes()

    def completion(self, attempt: int = 0) -> str:
        """Whole characters that must or may come next, and head for the end. Each attempt gives others."""
        ahead = copy.deepcopy(self)
        text = ahead.forced_bytes()
        while not text or codecs.utf_8_decode(text, "ignore")[1] < len(text):  # it ends inside a character
            ahead.move_to(self._text + text)
            allowed = sorted(ahead.next_bytes(), key=_preference)
            text += bytes([allowed[attempt % len(allowed)]])
        return text.decode()

    def _require_no_error(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().partition("<state>")[0].split())[:300]
            raise ConfigError(f"The constraint cannot be enforced: {cause}. Correct or simplify it.")


class Masker:
    """Finds all tokens of a vocabulary that a grammar allows. It may work on another thread."""

    def __init__(self, lark: str) -> None:
        # Where only one text can follow, llguidance would otherwise allow only one token for it.
        self._lark = '%llguidance {"no_forcing": true}\n' + lark
        self._matcher: Matcher | None = None

    def __deepcopy__(self, memo: object) -> Self:
        twin = copy.copy(self)
        twin._matcher = None  # the other thread may be using it
        return twin

    def allowed_after(self, text: bytes, vocabulary: Vocabulary) -> NDArray[np.bool_]:
        """For each id, whether the token may follow `text`."""
        matcher = self._matcher = self._matcher or Matcher(self._lark, vocabulary)
        if not matcher.move_to(text):
            return np.zeros(len(vocabulary.tokens), dtype=np.bool_)
        is_allowed = matcher.next_tokens()
        is_allowed[vocabulary.end_ids] = matcher.may_end
        return is_allowed


def _preference(byte: int) -> tuple[int, bool]:
    rank = _TOWARDS_THE_END.find(byte)
    return len(_TOWARDS_THE_END) if rank < 0 else rank, byte <= 0x20
