"""Tools and typed output on real servers, and on the real local model."""

import json

import pytest

import forkpoint as fp
from tests.support import real_servers
from tests.support.agents import CITY_FORMAT, PRIMED, QUESTION, TOOL_TEMPLATE, WEATHER, after_call
from tests.support.helpers import Avoid, Insert

pytestmark = pytest.mark.slow

CITIES = [{"city": "Paris"}, {"city": "Oslo"}]
NESTED = {
    "type": "function",
    "function": {
        "name": "book",
        "parameters": {
            "type": "object",
            "properties": {"to": {"$ref": "#/$defs/City"}},
            "required": ["to"],
            "$defs": {"City": WEATHER["function"]["parameters"]},
        },
    },
}


@pytest.fixture(scope="module")
def tool_llama_url(llama_program):
    with real_servers.llama_server("--chat-template-file", TOOL_TEMPLATE) as url:
        yield url


@pytest.fixture(params=["llama_url", "ollama_url", "local_backend"])
async def llm(request):
    """Each with a template that has no place for tools."""
    model = "closing" if request.param == "ollama_url" else None
    async with fp.connect(request.getfixturevalue(request.param), model=model) as client:
        yield client


async def test_a_required_call(llm):
    result = await llm.generate(
        QUESTION, strategy="creative", tools=[WEATHER, NESTED], tool_choice="book", temperature=0
    )
    (call,) = result.samples[0].tool_calls
    assert (call.name, result.text, result.samples[0].finish_reason) == ("book", "", "tool_calls")
    assert json.loads(call.arguments)["to"] in CITIES
    assert "emulated_tools" in result.fidelity.codes


async def test_typed_output(llm):
    result = await llm.generate(QUESTION, strategy=Avoid("city"), response_format=CITY_FORMAT, temperature=0)
    assert json.loads(result.text) in CITIES
    result = await llm.generate(
        QUESTION, response_format={"type": "json_object"}, max_tokens=4, temperature=0
    )
    assert result.text.startswith("{")


async def test_a_call_that_begins_in_steered_text_is_finished_by_the_backend(llm):
    options = {"tools": [WEATHER], "parallel_tool_calls": False, "prefill": "I will look", "temperature": 0}
    result = await llm.generate(QUESTION, strategy=Insert(" now.\n<tool_call>"), **options)
    assert result.text == " now.\n"
    assert json.loads(result.samples[0].tool_calls[0].arguments) in CITIES


async def test_a_rule_holds_in_the_answer_with_tools_attached(llm):
    options = {"tools": [WEATHER], "max_tokens": 16, "temperature": 0}
    plain = await llm.generate(after_call("It is sunny."), **options)
    word = max(plain.text.split(), key=len)
    assert word not in (await llm.generate(after_call("It is sunny."), strategy=Avoid(word), **options)).text


@pytest.mark.parametrize(
    ("messages", "options"),
    [(PRIMED, {}), (PRIMED, {"response_format": CITY_FORMAT}), (QUESTION, {"tool_choice": "required"})],
)
async def test_llamacpp_calls_under_a_template_with_tools(tool_llama_url, messages, options):
    async with fp.connect(tool_llama_url, strategy=["creative", Avoid("Paris")]) as llm:
        options = {"tools": [WEATHER], "parallel_tool_calls": False, "temperature": 0, **options}
        result = await llm.generate(messages, max_tokens=64, **options)
    (call,) = result.samples[0].tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    is_constrained = "response_format" in options or "tool_choice" in options
    assert (result.usage.requests, result.fidelity.codes) == (
        1
        if "tool_choice" in options
        else 2,  # a call that the model chose is asked for again, with its grammar
        ("unsteered_output",) if is_constrained else (),
    )


async def test_llamacpp_steers_prose_under_a_template_with_tools(tool_llama_url):
    async with fp.connect(tool_llama_url) as llm:
        options = {"tools": [WEATHER], "max_tokens": 24, "temperature": 0}
        assert "Paris" in (await llm.generate(QUESTION, **options)).text
        result = await llm.generate(QUESTION, strategy=Avoid("Paris"), **options)
    assert "Paris" not in result.text
    assert "You can call these tools" in result.prompt_text
    assert len(result.to_experiences()[0].logprobs) == len(result.samples[0].tokens) > 3
