"""Reading the strings of calls and typed output, in each syntax and wherever the bytes are cut."""

import json

import pytest

from forkpoint.backends.formats.families import HERMES
from forkpoint.core.formats.calls import CallFormat, QuotedArguments, TaggedArguments
from forkpoint.core.formats.free_strings import StringReader

TRICKY = 'a "b" \\ </par {c}: é😀\n\tend'
ARGUMENTS = {"text": TRICKY, "n": 3, "rows": [{"note": "x, y"}, {"note": ""}], "flag": None}
SCHEMA = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "n": {"type": "integer"}, "rows": {"type": "array"}},
}
TAGGED = CallFormat(
    "<function=",
    ">\n",
    "</function>",
    "</function>\n<function=",
    TaggedArguments("<parameter=", ">", "</parameter>"),
)
QUOTED = CallFormat("<call>", "", "</call>", "</call><call>", QuotedArguments("<|q|>"))


def strings(reader, output, size):
    found = {}
    data = output.encode()
    for start in range(0, len(data), size):
        for piece in reader.feed(data[start : start + size]):
            found[piece.string] = found.get(piece.string, b"") + piece.text
    return [
        (string.path, text.decode()) for string, text in found.items() if text not in (b"", b"3", b"null")
    ]


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize("format", [HERMES, TAGGED, QUOTED], ids=["json", "tagged", "quoted"])
def test_the_strings_of_two_calls(format, size):
    output = format.write(("f", ARGUMENTS), ("g.h", {"text": "more"}))
    assert strings(StringReader(format, {"f": SCHEMA, "g.h": SCHEMA}), output, size) == [
        ("calls.f.text", TRICKY),
        ("calls.f.rows.note", "x, y"),
        ("calls.g.h.text", "more"),
    ]


@pytest.mark.parametrize("size", [1, 5])
def test_every_escape_is_decoded(size):
    output = json.dumps({'k"é': [TRICKY, "/"]}, indent=2).replace('"/"', r'"\/"')
    expected = [('answer.k"é', TRICKY), ('answer.k"é', "/")]
    assert strings(StringReader(None, {"answer": {}}), output, size) == expected


def test_a_broken_escape_does_not_stall_the_reader():
    assert strings(StringReader(None, {"answer": {}}), r'["\uZZ \ud83d! \x", "next"]', 1)[-1] == (
        "answer",
        "next",
    )


def test_a_string_knows_the_constants_of_every_alternative():
    kinds = [{"properties": {"kind": {"const": name}}} for name in ("cat", "dog")]
    schema = {"properties": {"pets": {"items": {"$ref": "#/$defs/pet"}}}, "$defs": {"pet": {"anyOf": kinds}}}
    piece, *_ = StringReader(None, {"answer": schema}).feed(b'{"pets": [{"kind": "cat"}]}')
    assert piece.string.constants == (b"cat", b"dog")
