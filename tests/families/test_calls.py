"""The parser and the grammars, against calls as the families' real templates write them."""

import json

import llguidance
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from forkpoint.backends.formats.families import FAMILIES, HERMES
from forkpoint.core.formats.call_parser import ToolCallParser
from forkpoint.core.grammars.calls import call_grammar
from forkpoint.core.grammars.notations import Gbnf, Lark
from forkpoint.core.request.tools import ReplyFormat
from forkpoint.core.sampling.calls import join_calls
from tests.families.table import TABLE
from tests.support.real_templates import real_template

EDIT = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "code": {"type": "string"},
        "line": {"type": "integer"},
        "dry": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "where": {"$ref": "#/$defs/Where"},
    },
    "required": ["path", "line"],
    "$defs": {
        "Where": {
            "type": "object",
            "properties": {
                "tags": {"type": "array", "items": {"type": "string"}},
                "ratio": {"type": "number"},
            },
        }
    },
}
TOOLS = [
    {"type": "function", "function": {"name": "edit-file", "description": "Edits.", "parameters": EDIT}},
    {
        "type": "function",
        "function": {"name": "edit", "description": "Opens.", "parameters": {"properties": {}}},
    },
]
REPLY = ReplyFormat.parse(TOOLS, None, None, None)
ARGUMENTS = {
    "path": "007",  # text, however it looks
    "code": '    if a < b: print("}é{", x[0])\n\n',
    "line": -12,
    "dry": True,
    "where": {"tags": ["a:b", "{c,d:"], "ratio": 0.5},
}
CALLS = [("edit-file", ARGUMENTS), ("edit", {})]


def parse(format, text, size):
    parser = ToolCallParser(format, REPLY.parameters)
    data = text.encode()
    calls = join_calls(part for at in range(0, len(data), size) for part in parser.feed(data[at : at + size]))
    return [(call.name, json.loads(call.arguments)) for call in calls], parser.unread


def accepts(format, text, reply=REPLY):
    """By both notations, which must agree."""
    vocabulary = llguidance.LLTokenizer("byte")
    grammars = [
        llguidance.grammar_from("gbnf", call_grammar(Gbnf(), format, reply)),
        llguidance.grammar_from("lark", call_grammar(Lark(), format, reply)),
    ]
    verdicts = set()
    for grammar in grammars:
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        verdicts.add(matcher.consume_tokens(list(text.encode())) and matcher.is_accepting())
    (verdict,) = verdicts
    return verdict


def as_the_template_writes(row, calls):
    as_text = row.family.startswith("deepseek")
    functions = [
        {"name": name, "arguments": json.dumps(values, ensure_ascii=False) if as_text else values}
        for name, values in calls
    ]
    turn = {
        "role": "assistant",
        "content": None if as_text else "",
        "tool_calls": [
            {"id": "a1b2c3d4e", "type": "function", "function": function} for function in functions
        ],
    }
    messages = [{"role": "user", "content": "QUESTION"}, turn]
    (text,), _ = render_jinja_template(
        [messages], tools=TOOLS, chat_template=real_template(row.template), bos_token="", eos_token="</s>"
    )
    turn_text = text.partition("QUESTION")[2]
    start = turn_text.index(" to=" if row.family == "gpt-oss" else row.call[0])
    return turn_text[start:].partition(row.call[-1])[0].partition(row.end_token)[0]


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.family)
@pytest.mark.slow
def test_what_a_template_writes_is_read_back_and_allowed(row):
    format = FAMILIES[row.family].calls
    # DeepSeek R1's template closes a list of calls only if it has several.
    calls = CALLS if format.joint else CALLS[:1]
    text = as_the_template_writes(row, calls)
    for size in (1, 7, 10_000):
        assert parse(format, text, size) == (calls, "")
    assert accepts(format, text)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_grammar_refuses_what_the_schema_does(family):
    format = FAMILIES[family].calls

    def call(name="edit-file", **arguments):
        return format.write((name, arguments))

    assert accepts(format, call(path="a", line=1))
    assert not accepts(format, call(path="a"))
    assert not accepts(format, call(path="a", line="one"))
    assert not accepts(format, call(path="a", line=1, colour="red"))
    assert not accepts(format, call("delete"))
    assert not accepts(format, call("edit") + "Done.")


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("gpt-oss", " to=functions.edit <|constrain|>json<|message|>{}"),
        ("gpt-oss", "to=functions.edit<|channel|>commentary<|message|>{}"),
        ("llama3", '<|python_tag|>{"type": "function", "name": "edit", "parameters": {}}'),
        ("mistral-small", "[TOOL_CALLS]edit[CALL_ID]a1b2c3d4e[ARGS]{}"),
        ("mistral-small", "[TOOL_CALLS]edit[ARGS]{}"),
        ("mistral-nemo", '[TOOL_CALLS][{"name": "edit", "arguments": {}, "id": "a1b2c3d4e"}]'),
        ("mistral-nemo", '[TOOL_CALLS] [{"name": "edit", "arguments": {}}]'),
        ("glm", "<tool_call>edit\n</tool_call>"),
        ("qwen3", '<tool_call>{"name":"edit","arguments":{}}</tool_call>'),
    ],
)
def test_forms_that_models_write_and_templates_do_not(family, text):
    format = FAMILIES[family].calls
    assert parse(format, text, 1) == ([("edit", {})], "")
    assert accepts(format, text)
    assert any(opener in text.encode() for opener in format.openers(["edit"]))


@pytest.mark.parametrize("family", ["qwen3.5", "glm", "gemma4"])
def test_arguments_outside_json_may_come_in_any_order(family):
    format = FAMILIES[family].calls
    assert accepts(format, format.write(("edit-file", {"dry": None, "line": 1, "path": "a"})))


@pytest.mark.parametrize(
    ("written", "value"), [("{'ratio': 1}", {"ratio": 1}), ("None", None), ("not JSON", "not JSON")]
)
def test_a_tagged_value_may_be_written_as_python_prints_it(written, value):
    format = FAMILIES["qwen3.5"].calls
    assert parse(format, format.write(("edit-file", {"where": written})), 1)[0] == [
        ("edit-file", {"where": value})
    ]


def test_what_is_no_call_is_not_passed_over_in_silence():
    call = HERMES.write(("edit", {}))
    assert parse(HERMES, call + "\nThat is all.", 1) == ([("edit", {})], "That is all.")
    parser = ToolCallParser(HERMES, {})
    parser.feed(call.partition("}")[0].encode())
    assert parser.unread


def tool_with(parameters):
    return ReplyFormat.parse(
        [{"type": "function", "function": {"name": "f", "parameters": parameters}}], None, None, None
    )


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "gemma4"])
@pytest.mark.parametrize("count", [2, 9])
def test_no_argument_is_lost_for_coming_late(family, count):
    keys = [f"key{index}" for index in range(count)]
    reply = tool_with({"properties": {key: {"type": "integer"} for key in keys}, "required": ["key0"]})
    format = FAMILIES[family].calls
    assert accepts(format, format.write(("f", dict.fromkeys(reversed(keys), 1))), reply)
    assert not accepts(format, format.write(("f", dict.fromkeys(keys[1:], 1))), reply)


@pytest.mark.parametrize(("value", "is_valid"), [("auto", True), (3, True), (None, True), ("many", False)])
def test_a_tagged_value_keeps_to_its_alternatives(value, is_valid):
    reply = tool_with(
        {"properties": {"n": {"anyOf": [{"const": "auto"}, {"type": "integer"}, {"type": "null"}]}}}
    )
    format = FAMILIES["glm"].calls
    assert accepts(format, format.write(("f", {"n": value})), reply) == is_valid


@pytest.mark.parametrize(
    ("family", "parameters", "arguments"),
    [
        ("glm", {"additionalProperties": {"type": "string"}}, {"zip": "12345"}),
        ("glm", {"properties": {"a": {"allOf": [{"type": "string"}, {"minLength": 1}]}}}, {"a": "12"}),
        ("glm", {"properties": {"a": {"anyOf": [{"enum": ["None"]}, {"type": "null"}]}}}, {"a": "None"}),
        ("glm", {"properties": {"a": {"type": ["string", "integer"]}, "b": {}}}, {"a": "1_000", "b": "0x1F"}),
        ("gemma4", {}, {"dc:title": "a", "ids[]": [1, 2], "Content-Type": {"x:1": None}}),
    ],
)
def test_a_value_comes_back_as_it_was_meant(family, parameters, arguments):
    format = FAMILIES[family].calls
    (call,) = ToolCallParser(format, {"f": parameters}).feed(format.write(("f", arguments)).encode())
    assert json.loads(call.arguments) == arguments
