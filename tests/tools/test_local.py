"""Tools on a local model. A model with random weights shows that the grammar alone keeps output valid."""

import asyncio
import json
from typing import Literal

import pydantic
import pytest

import forkpoint as fp
from forkpoint.backends.formats.families import HERMES
from forkpoint.backends.local import LocalBackend
from forkpoint.core.formats.calls import CallFormat
from tests.support.agents import CITY, CITY_FORMAT, CLOCK, QUESTION, TOOL_TEMPLATE, WEATHER, after_call
from tests.support.tiny_models import assert_teacher_forced, byte_tokenizer, tiny_model

pytestmark = pytest.mark.slow

CITIES = [{"city": "Paris"}, {"city": "Oslo"}]


def template(call, joint="", opening="", closing="", prose="{{ m.content }}", prompt=""):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]{% if m.tool_calls %}"
        f"{opening}{{% for it in m.tool_calls %}}{{% set c = it.function %}}{call}"
        f"{{{{ '{joint}' if not loop.last }}}}{{% endfor %}}{closing}"
        f"{{% else %}}{prose}{{% endif %}}<end>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}[assistant]{prompt}{{% endif %}}"
    )


JSON_CALL = '{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}'
SINGLE = "{{ raise_exception('one call') if not loop.first }}"
FORMATS = {
    "tagged": (TOOL_TEMPLATE.read_text(), HERMES),
    "bare and single": (
        template(SINGLE + JSON_CALL.replace("parameters", "input")),
        CallFormat('{"name": "', '", "input": ', "}"),
    ),
    "control tokens": (
        template("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}"),
        CallFormat("[TOOL_CALLS]", "[ARGS]", "", "[TOOL_CALLS]"),
    ),
    "a list after a tag like the prose's": (
        template(JSON_CALL, ", ", "<tc>[", "]", prose="<text>{{ m.content }}"),
        CallFormat('<tc>[{"name": "', '", "parameters": ', "}]", '}, {"name": "'),
    ),
    "xml": (
        template("<f={{ c.name }}>{% for k, v in c.arguments.items() %}<{{ k }}>{{ v }}{% endfor %}"),
        None,
    ),
    "no tools": ("{% for m in messages %}{{ m.content }}{% endfor %}", None),
}


def local(chat_template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = chat_template
    control = [token for token in ("[TOOL_CALLS]", "[ARGS]") if token in chat_template]
    tokenizer.add_special_tokens({"additional_special_tokens": control})
    model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=2048)
    return model, tokenizer, fp.connect(LocalBackend(model, tokenizer))


@pytest.mark.parametrize("name", FORMATS)
async def test_a_required_call_is_valid_in_the_templates_own_form(name):
    chat_template, expected = FORMATS[name]
    model, _, llm = local(chat_template)
    stream = llm.stream(
        after_call(), strategy="creative", tools=[WEATHER, CLOCK], tool_choice="get_weather", n=2, seed=1
    )
    parts = [part async for chunk in stream if chunk.index == 0 for part in chunk.tool_calls]
    result = stream.result
    for sample in result.samples:
        (call,) = sample.tool_calls
        assert (sample.text, sample.finish_reason, call.name) == ("", "tool_calls", "get_weather")
        assert json.loads(call.arguments) in CITIES
        written = b"".join(token.bytes for token in sample.tokens).decode()
        calls = expected or HERMES
        assert "".join(calls.write((call.name, json.loads(call.arguments))).split()) in "".join(
            written.split()
        )
    assert len(parts) > 2
    assert "".join(part.arguments for part in parts) == result.samples[0].tool_calls[0].arguments
    assert all(text in result.prompt_text for text in ("get_time", '"Paris"}', "sunny"))
    assert result.fidelity.codes == (() if expected else ("emulated_tools",))
    assert_teacher_forced(model, result)


async def test_bound_and_free_generations_share_a_batch():
    *_, llm = local(TOOL_TEMPLATE.read_text())
    alone = await llm.generate("x", max_tokens=20, seed=3)
    free, typed = await asyncio.gather(
        llm.generate("x", max_tokens=20, seed=3), llm.generate("x", response_format=CITY_FORMAT, n=8, seed=3)
    )
    assert free.text == alone.text
    assert {sample.text for sample in typed.samples} == {json.dumps(city) for city in CITIES}
    forced = typed.samples[0].tokens[0]
    assert (forced.behavior_logprob, forced.logprob < -1) == (0, True)


async def test_beside_tools_an_answer_that_is_no_call_keeps_to_the_schema():
    *_, llm = local(TOOL_TEMPLATE.read_text())
    result = await llm.generate(QUESTION, tools=[WEATHER], response_format=CITY_FORMAT, n=4, seed=0)
    assert all(json.loads(sample.text) in CITIES for sample in result.samples)


async def test_parameters_that_stand_behind_a_reference():
    *_, llm = local(TOOL_TEMPLATE.read_text())
    function = {"name": "go", "parameters": {"$ref": "#/$defs/City", "$defs": {"City": CITY}}}
    result = await llm.generate(
        "x", tools=[{"type": "function", "function": function}], tool_choice="go", seed=0
    )
    assert json.loads(result.samples[0].tool_calls[0].arguments) in CITIES


async def test_a_pydantic_model_with_nested_definitions():
    class Stop(pydantic.BaseModel, extra="forbid"):
        city: Literal["Oslo", "北京"]

    class Trip(pydantic.BaseModel, extra="forbid"):
        stops: list[Stop] = pydantic.Field(min_length=1, max_length=2)
        paid: bool

    *_, llm = local(TOOL_TEMPLATE.read_text())
    result = await llm.generate("x", response_format=Trip, n=4, seed=0)
    assert all(Trip.model_validate_json(sample.text).stops for sample in result.samples)


async def test_a_thinking_block_that_the_template_opens_comes_before_the_call():
    *_, llm = local(template(JSON_CALL, prompt="<think>"))
    (sample,) = (
        await llm.generate("x", tools=[WEATHER], tool_choice="required", max_tokens=12, seed=0)
    ).samples
    assert (bool(sample.reasoning), sample.text, sample.tool_calls) == (True, "", ())


async def test_what_cannot_be_enforced_is_noted_or_refused():
    def format_of(schema):
        return {"type": "json_schema", "json_schema": {"schema": schema}}

    *_, llm = local(TOOL_TEMPLATE.read_text())
    odd = {"type": "string", "format": "postcode", "maxLength": 2}
    result = await llm.generate("x", response_format=format_of(odd), seed=0)
    assert "postcode" in result.fidelity.notes[0].message
    with pytest.raises(fp.ConfigError, match="schema cannot be enforced"):
        await llm.generate("x", response_format=format_of({"$ref": "#/$defs/missing"}))
