"""Anthropic's Messages API, through the official client."""

import json
from contextlib import AsyncExitStack

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

import forkpoint as fp
from forkpoint.testing import END, ToyBackend, ToyModel
from tests.support.agents import CITY, QUESTION, ToolServer, call_chunks, served
from tests.support.helpers import constant, table, toy
from tests.support.http_server import streamed
from tests.support.simulated import UNPROBED, chunk, error

WEATHER = {"name": "get_weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
USUAL = {"model": "any", "max_tokens": 50, "messages": QUESTION}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture
async def client_of():
    async with AsyncExitStack() as stack:

        async def open_client(llm, api_key="sesame-open"):
            url = await stack.enter_async_context(served(llm, key="sesame-open"))
            client = anthropic.AsyncAnthropic(
                base_url=url.removesuffix("/v1"), api_key=api_key, max_retries=0
            )
            return await stack.enter_async_context(client)

        yield open_client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client_of):
    """The message. It and its events are checked against the package's types, as its client does not."""

    async def create(llm, **fields):
        client = await client_of(llm)
        if request.param == "whole":
            reply = await client.messages.with_raw_response.create(**USUAL | fields)
            return Message.model_validate(await reply.json())
        async with client.messages.stream(**USUAL | fields) as stream:
            async for event in stream:
                if event.type in (
                    "message_start",
                    "message_delta",
                    "content_block_start",
                    "content_block_delta",
                ):
                    EVENT.validate_python(event.to_dict())
            return await stream.get_final_message()

    return create


def blocks(message):
    return [block.to_dict(exclude_none=True) for block in message.content]


async def test_text_is_steered_and_counted(ask):
    llm = fp.connect(
        ToyBackend(table({"": {"Sun": 0.9, "Rain": 0.1}})), strategy={"name": "ban", "phrases": "sun"}
    )
    message = await ask(llm)
    assert (message.content[0].text, message.stop_reason) == ("Rain", "end_turn")
    assert (message.usage.input_tokens, message.usage.output_tokens) == (6, 2)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop_sequences": ["x", "b"]}, ("a", "stop_sequence", "b")),
        ({"max_tokens": 2}, ("ab", "max_tokens", None)),
        ({"messages": [*QUESTION, {"role": "assistant", "content": "a"}]}, ("bc", "end_turn", None)),
    ],
)
async def test_how_a_message_ends(ask, fields, expected):
    message = await ask(toy(ToyModel.script("a", "b", "c")), **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


async def test_a_tool_loop(ask, serve):
    server, llm = await serve(ToolServer(), **UNPROBED)
    system = [
        {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in ("One.", "Two.")
    ]
    first = await ask(llm, system=system, tools=[WEATHER, SEARCH])
    (call,) = first.content
    assert (call.name, call.input, first.stop_reason) == ("get_weather", {"city": "Paris"}, "tool_use")
    assert server.bodies[0]["tools"] == [
        {"type": "function", "function": {"name": "get_weather", "parameters": CITY}}
    ]
    assert server.bodies[0]["messages"][0] == {"role": "system", "content": "One.\n\nTwo."}

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "sunny"}]}
    answer = {"role": "user", "content": [result, {"type": "text", "text": "Go on."}]}
    second = await ask(
        llm, messages=[*QUESTION, {"role": "assistant", "content": blocks(first)}, answer], tools=[WEATHER]
    )
    assert second.content[0].text == "It is sunny in Paris."
    _, called, answered, asked = server.bodies[-1]["messages"]
    assert json.loads(called["tool_calls"][0]["function"]["arguments"]) == {"city": "Paris"}
    assert answered == {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    assert asked == {"role": "user", "content": "Go on."}


@pytest.mark.parametrize(
    ("choice", "sent"),
    [
        (
            {"type": "any", "disable_parallel_tool_use": True},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"type": "tool", "name": "get_weather"},
            {"tool_choice": {"type": "function", "function": {"name": "get_weather"}}},
        ),
    ],
)
async def test_tool_choice(ask, serve, choice, sent):
    server, llm = await serve(ToolServer(), **UNPROBED)
    await ask(llm, tools=[WEATHER], tool_choice=choice)
    assert {name: server.bodies[0][name] for name in sent} == sent


async def test_a_call_that_was_cut_off_is_not_delivered(ask, serve):
    chunks = [*call_chunks("get_weather", '{"city": "Par'), chunk(finish="length")]
    _, llm = await serve(lambda _: streamed(*chunks), **UNPROBED)
    message = await ask(llm, tools=[WEATHER], max_tokens=3)
    assert (message.content, message.stop_reason) == ([], "max_tokens")


async def test_thinking_keeps_to_its_budget(ask):
    def thinker(text):
        if b"</think>" in text:
            return {END: 1} if text.endswith(b"Yes") else {"Yes": 1}
        return {"Hm": 1} if text else {"<think>": 1}

    message = await ask(toy(ToyModel(thinker)), thinking={"type": "enabled", "budget_tokens": 3})
    thought, answer = message.content
    assert (thought.thinking.strip(), bool(thought.signature), answer.text) == ("HmHm", True, "Yes")


async def test_thinking_and_what_the_provider_attached_go_back(ask, serve):
    chunks = [chunk(reasoning_content="Hm", reasoning_opaque="sealed"), chunk("Yes"), chunk(finish="stop")]
    server, llm = await serve(lambda _: streamed(*chunks), **UNPROBED)
    first = await ask(llm)
    await ask(
        llm,
        messages=[*QUESTION, {"role": "assistant", "content": blocks(first)}, *QUESTION],
        thinking={"type": "disabled"},
    )
    turn = server.bodies[-1]["messages"][1]
    assert (turn["content"], turn["reasoning_content"], turn["reasoning_opaque"]) == ("Yes", "Hm", "sealed")
    assert server.bodies[-1]["chat_template_kwargs"] == {"enable_thinking": False}


async def test_an_image_and_typed_output(ask, serve):
    server, llm = await serve(ToolServer(), **UNPROBED)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    typed = {"format": {"type": "json_schema", "schema": CITY}}
    message = await ask(llm, messages=[{"role": "user", "content": [image]}], output_config=typed)
    assert json.loads(message.content[0].text) == {"city": "Paris"}
    assert server.bodies[0]["messages"][0]["content"] == [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    ]


async def test_counting_tokens_generates_none(client_of):
    llm = toy(constant({"a": 1}), token_seconds=60)
    count = await (await client_of(llm)).messages.count_tokens(
        model="any", system="Be brief.", messages=QUESTION
    )
    assert count.input_tokens == 8


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "requires 'web_search'"),
        (
            {
                "messages": [
                    {
                        "role": "user",
                        "content": [{"type": "image", "source": {"type": "url", "url": "http://a.invalid"}}],
                    }
                ]
            },
            "only inline",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "container_upload"}]}]}, "container_upload"),
    ],
)
async def test_what_cannot_be_done_is_refused_in_anthropics_shape(ask, fields, message):
    with pytest.raises(anthropic.BadRequestError, match=message) as caught:
        await ask(toy(constant({"a": 1})), **fields)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )


async def test_a_wrong_key(client_of):
    client = await client_of(toy(constant({"a": 1})), api_key="wrong")
    with pytest.raises(anthropic.AuthenticationError) as caught:
        await client.messages.create(**USUAL)
    assert caught.value.body["error"]["type"] == "authentication_error"


async def test_a_full_context_has_the_words_that_agents_look_for(ask, serve):
    _, llm = await serve(lambda _: error(400, "The maximum context length is 8."), **UNPROBED)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        await ask(llm)


async def test_a_failure_midway_is_raised_by_the_client(ask, serve):
    _, llm = await serve(
        lambda _: streamed(chunk("Hi"), {"error": {"message": "Gone", "code": 400}}), **UNPROBED
    )
    with pytest.raises(anthropic.APIStatusError, match="Gone"):
        await ask(llm)


async def test_the_stop_sequence_can_stay_in_the_text(ask):
    llm = toy(ToyModel.script(*"abcd"))
    message = await ask(llm, stop_sequences=["c"], extra_body={"include_stop_str_in_output": True})
    assert [block.text for block in message.content] == ["abc"]
