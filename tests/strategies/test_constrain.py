"""`constrain`: exact on the toy model, and valid on real backends."""

import itertools
import json
import re

import jsonschema
import pydantic
import pytest
from llguidance.gbnf_to_lark import gbnf_to_lark

import forkpoint as fp
from forkpoint.backends.local import LocalBackend
from forkpoint.core.formats.patterns import regex_gbnf, without_anchors
from forkpoint.core.grammars.matcher import Matcher
from forkpoint.strategies import Ban, Constrain
from forkpoint.testing import END, ToyBackend, ToyModel, text_distribution
from tests.families.table import TABLE
from tests.support.helpers import constant, read, table, toy
from tests.support.http_server import streamed
from tests.support.simulated import UNPROBED, Simulated, chunk
from tests.support.tiny_models import byte_tokenizer, tiny_model

PHONE = r"^\(\d{3}\) [a-cé]{2,3}(-x|\.y)?$"
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
NO_E = Ban(phrases=["e"], whole_words=False)


def is_valid(text, rule):
    if rule.regex:
        return re.fullmatch(rule.regex, text) is not None
    return jsonschema.Draft202012Validator(rule.schema).is_valid(json.loads(text))


@pytest.mark.parametrize("window", [fp.ALL, 5])
async def test_each_step_is_the_models_distribution_over_what_fits(window):
    model = constant({"1": 0.3, "12": 0.2, "a": 0.3, END: 0.2})
    exact = await text_distribution(ToyBackend(model, window=window), Constrain(regex=r"\d{2}a?"))
    assert exact == pytest.approx({("11",): 0.24, ("11a",): 0.36, ("12",): 0.16, ("12a",): 0.24})


async def test_a_ban_holds_inside_a_json_string():
    model = table(
        {"": {'"': 0.5, "No": 0.5}, '"': {"delve": 0.9, "dig": 0.1}, '"delve': {'"': 1}, '"dig': {'"': 1}}
    )
    rules = [Constrain(schema={"type": "string"}), Ban(phrases=["delve"])]
    assert await text_distribution(ToyBackend(model), rules) == {('"dig"',): pytest.approx(1)}


@pytest.mark.parametrize("rule", [Constrain(regex=PHONE), Constrain(schema=PERSON)], ids=["regex", "schema"])
@pytest.mark.parametrize("beside", [[], ["entropy"], ["diverse"], ["vote"], ["greedy"]], ids=str)
async def test_where_no_listed_token_fits_the_output_is_still_valid(rule, beside):
    llm = toy(ToyModel.random(["so", " ", "1", "{", "a", "é"]), window=3)
    chunks, result = await read(llm.stream("x", strategy=[rule, *beside], n=1, seed=0))
    assert (is_valid(result.text, rule), "".join(chunks)) == (True, result.text)
    assert "completed_text" in result.fidelity.codes


async def test_an_end_that_the_server_gives_no_window_for_is_taken_back(serve):
    _, llm = await serve(Simulated(ToyModel.script("1", "2")))
    assert re.fullmatch(r"12\d", (await llm.generate("x", strategy=Constrain(regex=r"\d{3}"))).text)


async def test_a_stop_string_within_the_constraint_is_noted():
    result = await toy(constant({"a": 1})).generate("x", strategy=Constrain(regex="a{5}"), stop="aa")
    assert result.fidelity.codes == ("cut_short",)


@pytest.mark.parametrize("beside", [[], [NO_E]], ids=["alone", "with a ban"])
@pytest.mark.parametrize("row", [row for row in TABLE if row.closing], ids=lambda row: row.family)
@pytest.mark.slow
async def test_thinking_is_free(row, beside):
    backend = LocalBackend(*row.build())
    strategy = [Constrain(regex=r"[A-Z]{2}\d"), *beside]
    result = await fp.connect(backend).generate(
        "Rain?", strategy=strategy, chat_template_kwargs=row.switches, seed=0
    )
    await backend.aclose()
    assert (result.samples[0].reasoning, is_valid(result.text, strategy[0])) == ("PLAN it", True)


@pytest.fixture(params=["local", "llama_url", "ollama_url"])
async def real(request):
    if request.param == "local":
        llm = fp.connect(LocalBackend(tiny_model(), byte_tokenizer()))
    else:
        llm = fp.connect(
            request.getfixturevalue(request.param), model="continuing" if "oll" in request.param else None
        )
    yield request.param, llm
    await llm.backend.aclose()


@pytest.mark.slow
async def test_on_real_backends(real):
    name, llm = real
    for rule in (Constrain(regex=PHONE), Constrain(schema=PERSON)):
        alone = await llm.generate("Invent a person.", strategy=rule, n=2, seed=0, max_tokens=100)
        banned = await llm.generate(
            "Invent a person.", strategy=[rule, Ban(phrases=["John"])], seed=0, max_tokens=100
        )
        assert [
            sample.text for sample in (*alone.samples, *banned.samples) if not is_valid(sample.text, rule)
        ] == []
        assert "John" not in banned.text
        if name == "llama_url" or rule.schema:
            assert alone.usage.requests <= 2
            assert set(alone.fidelity.codes) <= {"text_prefill", "unverified_end"}


@pytest.mark.parametrize(
    "pattern",
    [
        *("a|", "(|a)b", "(?:ab|a)*?b", "(?P<x>a){2,}", "^a{0,2}$", "()a", r"a\$", "a.", r"\\|\x61\u00e9"),
        *(r"[^a\-]+", "[a-]", "[-a]", "[$-a]", r"[\d\n]\D", r"[\]\\]", "[^^]", r"\w\s?", '"é?', r"\(\|\)|="),
        *("^a$|^b$", "^(a|b)$|^1", "a[$|]", "[]a]", "[^]]", "[]|^]"),
    ],
)
def test_a_servers_grammar_allows_what_the_regex_does(pattern):
    grammar = Matcher(gbnf_to_lark(regex_gbnf(pattern)))
    texts = [
        "".join(each) for size in range(4) for each in itertools.product('ab1-$]\\"é\n(|)=', repeat=size)
    ]
    allowed = [text for text in texts if grammar.accepts(text.encode())]
    assert allowed
    assert allowed == [text for text in texts if re.fullmatch(pattern, text, re.ASCII)]


@pytest.mark.parametrize(
    "pattern",
    ["(?i)a", r"[\D\s]", "[[:alpha:]]", "[a-c&&b]", r"\p{L}", r"\x{61}", "a+*", "(a$|b)1", r"a\|^b"],
)
def test_a_pattern_that_is_not_translated_is_kept_from_the_server(pattern):
    assert regex_gbnf(pattern) is None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "either"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"schema": "x.json"}, "as a mapping"),
        ({"schema": {"type": "array", "uniqueItems": "yes"}}, "uniqueItems at"),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_refused_at_once(settings, cause):
    with pytest.raises(fp.ConfigError, match=cause):
        Constrain(**settings)


async def test_an_api_that_cannot_steer_is_handed_the_schema_and_its_reply_is_checked(serve):
    class Person(pydantic.BaseModel):
        age: int

    replies = iter(['{"age": 3}', '{"age": "three"}'])
    dialect = {"name": "generic", "prefill": False, "max_logprobs": 0}
    server, llm = await serve(
        lambda _: streamed(chunk(next(replies)), chunk(finish="stop")), **{**UNPROBED, "dialect": dialect}
    )
    assert (await llm.generate("x", strategy=Constrain(schema=Person))).text == '{"age": 3}'
    assert server.bodies[0]["response_format"]["json_schema"]["schema"] == Person.model_json_schema()
    with pytest.raises(fp.CapabilityError, match=r"at \$\.age") as caught:
        await llm.generate("x", response_format=Person)
    assert caught.value.partial.text == '{"age": "three"}'
    with pytest.raises(fp.CapabilityError, match="needs logprobs and prefill"):
        await llm.generate("x", strategy=Constrain(regex="a"))


@pytest.mark.parametrize(("regex", "text", "reason"), [("cat|dog", "dog", "stop"), ("cat", "", "rejected")])
async def test_text_that_another_rule_takes_back_is_not_put_in_for_ever(regex, text, reason):
    result = await toy(constant({"x": 0.9, END: 0.1})).generate(
        "x", strategy=[Constrain(regex=regex), Ban(phrases=["cat"])]
    )
    assert (result.text, result.samples[0].finish_reason) == (text, reason)


async def test_an_end_within_a_character_takes_the_character_back():
    model = ToyModel(lambda text: {END: 1} if text else {b"\xf0": 1})
    assert len((await toy(model).generate("x", strategy=Constrain(regex=".{3}"))).text) == 3


@pytest.mark.parametrize("row", [row for row in TABLE if row.closing], ids=lambda row: row.family)
@pytest.mark.slow
async def test_after_a_prefill_no_thinking_opens(row):
    backend = LocalBackend(*row.build())
    options = {"chat_template_kwargs": row.switches, "prefill": "So", "max_tokens": 40, "seed": 1}
    result = await fp.connect(backend).generate("Rain?", strategy=Constrain(regex=r"Yes sir\."), **options)
    await backend.aclose()
    assert result.text == "Yes sir."


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "fault"),
    [
        ({"type": "array", "uniqueItems": True}, "[1,2]", "[1,1]", r"at \$, .*keyword uniqueItems"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "1.5", "1", "keyword oneOf"),
        (
            {"properties": {"price": {"type": "string", "pattern": r"^(?!0+$)\d+$"}}, "type": "object"},
            '{"price":"10"}',
            '{"price":"00"}',
            r"at \$.price, .*keyword pattern",
        ),
    ],
)
async def test_a_keyword_that_no_grammar_has_is_checked_afterwards(schema, valid, invalid, fault):
    def writing(text):
        return toy(table({text[:end]: {text[end]: 1} for end in range(len(text))}))

    assert (await writing(valid).generate("x", strategy=Constrain(schema=schema))).text == valid
    with pytest.raises(fp.CapabilityError, match=fault) as caught:
        await writing(invalid).generate("x", strategy=Constrain(schema=schema))
    assert caught.value.partial.text == invalid


def test_an_anchor_inside_a_nested_set_is_a_character():
    assert without_anchors("^[[:alpha:]$|^]$") == "[[:alpha:]$|^]"


def test_a_where_without_the_answer_is_refused():
    with pytest.raises(fp.ConfigError, match="Leave where out"):
        fp.strategies.Constrain(regex="a", where="thinking")
