"""The Responses API through the official client, in process and over a socket."""

import functools
import json
import math
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from forkpoint.openai_api import Limits
from forkpoint.openai_api.errors import Refusal
from forkpoint.openai_api.store import Store
from forkpoint.testing import END, ToyModel
from tests.support.agents import CITY, ToolServer, call_chunks, served
from tests.support.helpers import constant, table, toy
from tests.support.http_server import streamed
from tests.support.simulated import UNPROBED, Simulated, chunk

WEATHER = {"type": "function", "name": "get_weather", "parameters": CITY, "strict": True}
BAN = {"name": "ban", "phrases": "sunny"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


async def events_of(client, **fields):
    """Each is checked against the openai package's types, as its client does not."""
    async with client.responses.with_streaming_response.create(model="any", stream=True, **fields) as reply:
        lines = [line async for line in reply.iter_lines() if line]
    events = [EVENT.validate_json(line.removeprefix("data: ")) for line in lines[1::2]]
    assert lines[::2] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


async def both_ways(client, **fields):
    """The response, which must be the same whole, from valid events, and through `responses.stream`."""
    whole = Response.model_validate((await client.responses.create(model="any", **fields)).to_dict())
    last = (await events_of(client, **fields))[-1].response
    async with client.responses.stream(model="any", **fields) as stream:
        deltas = [event.delta async for event in stream if event.type == "response.output_text.delta"]
    for response in (whole, last):
        assert response.output_text == "".join(deltas)
    shapes = [[item.model_dump(exclude={"id"}) for item in response.output] for response in (whole, last)]
    assert shapes[0] == shapes[1]
    assert (whole.status, whole.usage) == (last.status, last.usage)
    return whole


async def test_text_with_instructions_and_usage(face, serve):
    server, llm = await serve(Simulated(ToyModel.script("Hi", " there")), **UNPROBED)
    response = await both_ways(await face(llm), instructions="Be brief.", input="Hello", metadata={"a": "b"})
    assert (response.output_text, response.status, response.metadata) == ("Hi there", "completed", {"a": "b"})
    assert (response.usage.input_tokens, response.usage.output_tokens, response.usage.total_tokens) == (
        10,
        3,
        13,
    )
    assert response.forkpoint["fidelity"]["exact"]
    assert server.bodies[0]["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello"},
    ]


async def test_the_order_of_the_events(face):
    client = await face(toy(ToyModel.script("<think>", "Hm", "</think>", "Yes")))
    kinds = [event.type.removeprefix("response.") for event in await events_of(client, input="x")]
    each = "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done"
    expected = f"created in_progress {each.format('reasoning_text')} {each.format('output_text')} completed"
    assert kinds == expected.split()


async def test_reasoning_is_an_item_of_its_own(face):
    response = await both_ways(
        await face(toy(ToyModel.script("<think>", "Hm", "</think>", "Yes"))), input="x"
    )
    reasoning, message = response.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Hm", "Yes")
    assert response.usage.output_tokens_details.reasoning_tokens == 3


async def test_logprobs(face):
    client = await face(toy(table({"": {"a": 0.7, END: 0.3}})))
    response = await both_ways(client, input="x", temperature=0, top_logprobs=2)
    (entry,) = response.output[0].content[0].logprobs
    assert (entry.token, entry.logprob) == ("a", pytest.approx(math.log(0.7)))
    assert [listed.token for listed in entry.top_logprobs] == ["a", "<|endoftext|>"]


@pytest.mark.parametrize(
    ("model", "status"), [(constant({"a": 1}), "incomplete"), (ToyModel.script(), "completed")]
)
async def test_a_reply_that_is_cut_off_or_empty(face, model, status):
    response = await both_ways(await face(toy(model)), input="x", max_output_tokens=2)
    assert (response.status, response.output[0].status) == (status, status)
    assert (response.incomplete_details is None) == (status == "completed")


@pytest.mark.parametrize("by_id", [True, False])
async def test_a_tool_loop_with_a_ban(face, serve, by_id):
    server, llm = await serve(ToolServer(), strategy=BAN, **UNPROBED)
    client = await face(llm)
    question = [{"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}]
    first = await both_ways(client, input=question, instructions="Be brief.", tools=[WEATHER])
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "20 degrees"}
    earlier = {"previous_response_id": first.id} if by_id else {}
    items = [result] if by_id else [*question, call, result]
    second = await client.responses.create(model="any", input=items, tools=[WEATHER], **earlier)
    assert second.output_text == "It is warm in Paris."
    asked, called, answered = server.bodies[-1]["messages"][:3]  # instructions are not carried over
    assert (asked["content"], called["tool_calls"][0]["id"]) == ("Weather?", call.call_id)
    assert answered == {"role": "tool", "tool_call_id": call.call_id, "content": "20 degrees"}


async def test_calls_whose_parts_alternate_after_text(face, serve):
    calls = [call_chunks("get_weather", index=index, id=f"call_{index}") for index in (0, 1)]
    reply = [
        chunk("Wait."),
        *(part for pair in zip(*calls, strict=True) for part in pair),
        chunk(finish="tool_calls"),
    ]
    _, llm = await serve(lambda _: streamed(*reply), **UNPROBED)
    response = await both_ways(await face(llm), input="x", tools=[WEATHER])
    assert [item.type for item in response.output] == ["message", "function_call", "function_call"]
    assert {item.arguments for item in response.output[1:]} == {'{"city": "Paris"}'}


async def test_what_a_provider_wants_back_comes_back(face, serve):
    details = [{"type": "reasoning.encrypted", "data": "signed"}]
    reply = [chunk(reasoning="Hm", reasoning_details=details), chunk("Hi"), chunk(finish="stop")]
    server, llm = await serve(lambda _: streamed(*reply), model="m", dialect="openrouter", probe=False)
    client = await face(llm)
    first = await both_ways(client, input="x")
    items = [{"role": "user", "content": "x"}, *first.output, {"role": "user", "content": "y"}]
    await client.responses.create(model="any", input=items)
    turn = {"role": "assistant", "content": "Hi", "reasoning": "Hm", "reasoning_details": details}
    assert server.bodies[-1]["messages"][1] == turn


async def test_typed_output(face, serve):
    class Place(pydantic.BaseModel):
        city: Literal["Paris", "Oslo"]

    _, llm = await serve(ToolServer(), **UNPROBED)
    response = await (await face(llm)).responses.parse(model="any", input="Where?", text_format=Place)
    assert response.output_parsed == Place(city="Paris")


async def test_an_image_reaches_a_chat_route(face, serve):
    server, llm = await serve(Simulated(ToyModel.script("A dot")), **UNPROBED)
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "low"}
    await (await face(llm)).responses.create(model="any", input=[{"role": "user", "content": [image]}])
    sent = {"type": "image_url", "image_url": {"url": image["image_url"], "detail": "low"}}
    assert server.bodies[0]["messages"][0]["content"] == [sent]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "requires the tool 'web_search'"),
        ({"tool_choice": {"type": "file_search"}}, "requires the tool 'file_search'"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "item 'x' is not stored"),
        ({"input": [{"type": "compaction"}]}, "compaction.*takes message"),
        ({"background": True}, "does not have background"),
        ({"previous_response_id": "resp_1"}, "'resp_1' is not stored.*Send the whole conversation"),
        ({"input": []}, "empty"),
    ],
)
async def test_what_cannot_be_done_is_refused_by_name(face, fields, message):
    client = await face(toy(ToyModel.script("Hi")))
    with pytest.raises(openai.BadRequestError, match=message):
        await client.responses.create(**{"model": "any", "input": "x", **fields})


@pytest.mark.parametrize("limits", [Limits(stored_responses=2), Limits(stored_bytes=1000)])
async def test_the_store_is_bounded(limits):
    async with (
        served(toy(ToyModel.script("Hi")), limits=limits) as url,
        openai.AsyncOpenAI(base_url=url, api_key="x") as client,
    ):

        async def is_stored(id):
            try:
                await client.responses.create(model="any", input="y", previous_response_id=id, store=False)
            except openai.BadRequestError as error:
                return error.code != "previous_response_not_found"
            return True

        stores = (True, True, True, False)
        ids = [(await client.responses.create(model="any", input="x", store=store)).id for store in stores]
        assert [await is_stored(id) for id in ids] == [False, True, True, False]


@pytest.mark.parametrize("resends", [False, True])
async def test_a_turn_is_stored_once(resends):
    """Copies of the whole conversation would take 1 MB."""
    limits = Limits(stored_bytes=100_000)
    async with (
        served(toy(ToyModel.script("Hi")), limits=limits) as url,
        openai.AsyncOpenAI(base_url=url, api_key="x") as client,
    ):
        create = functools.partial(client.responses.create, model="any")
        other = await create(input="Remember me.")
        history, last = [], None
        for _ in range(30):
            history.append({"role": "user", "content": "x" * 2000})
            last = await create(
                **(
                    {"input": history}
                    if resends
                    else {"input": history[-1:], "previous_response_id": last and last.id}
                )
            )
            history += [item.model_dump() for item in last.output]
        assert (await create(input="Go on.", previous_response_id=other.id)).status == "completed"


def test_dropping_a_response_keeps_the_turns_that_a_later_one_needs():
    store = Store(Limits(stored_responses=1))
    turns = [{"role": "user", "content": text} for text in "abc"]
    for length in (1, 2, 3):
        store.keep(f"r{length}", turns[:length], [{"id": f"item{length}"}])
    assert (store.conversation("r3"), store.item("item3")) == (turns, {"id": "item3"})
    with pytest.raises(Refusal):
        store.item("item2")


async def sent_for(serve, **fields):
    """The response, and the body that the server behind got."""
    server, llm = await serve(ToolServer(), **UNPROBED)
    return await llm.openai().responses.create(model="any", **fields), server.bodies[-1]


async def test_a_reference_stands_for_an_earlier_item(serve):
    server, llm = await serve(ToolServer(), **UNPROBED)
    create = functools.partial(llm.openai().responses.create, model="any")
    first = await create(input="x")
    question = {"role": "user", "content": "x"}
    await create(input=[question, {"type": "item_reference", "id": first.output[0].id}, question])
    assert server.bodies[-1]["messages"][1] == {"role": "assistant", "content": first.output_text}


@pytest.mark.parametrize(
    ("fields", "is_prefill"),
    [({}, True), ({"status": "incomplete"}, True), ({"status": "completed"}, False), ({"id": "m"}, False)],
)
async def test_a_finished_item_starts_a_new_turn(fields, is_prefill):
    client = toy(table({"": {"New": 1}, "Once": {" more": 1}})).openai()
    items = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "Once", **fields}]
    response = await client.responses.create(model="any", input=items)
    assert response.output_text == (" more" if is_prefill else "New")


async def test_a_prefill_and_its_reply_are_stored_as_one_turn(serve):
    server, llm = await serve(Simulated(table({"": {"Yes.": 1}, "The Ni": {"le.": 1}})), **UNPROBED)
    create = functools.partial(llm.openai().responses.create, model="any")
    first = await create(input=[{"role": "user", "content": "x"}, {"role": "assistant", "content": "The Ni"}])
    await create(input="Sure?", previous_response_id=first.id)
    assert [message["content"] for message in server.bodies[-1]["messages"]] == ["x", "The Nile.", "Sure?"]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"max_tokens": 2}, "ab"),
        ({"stop": "c", "include_stop_str_in_output": True}, "abc"),
    ],
)
async def test_a_field_of_chat_completions_is_applied(fields, text):
    response = await both_ways(toy(ToyModel.script(*"abcd")).openai(), input="x", extra_body=fields)
    assert response.output_text == text


async def test_text_that_might_begin_a_stop_string_is_streamed_before_the_call():
    call = '\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n'
    llm = toy(ToyModel.script("Let me check", ".", "<tool_call>", call, "</tool_call>"))
    events = await events_of(llm.openai(), input="x", tools=[WEATHER], extra_body={"stop": ".\n"})
    message, called = events[-1].response.output
    assert (message.content[0].text, called.name) == ("Let me check.", "get_weather")


async def test_a_namespaces_description_reaches_the_model(serve):
    tools = [{"type": "namespace", "name": "sky", "description": "In Celsius.", "tools": [WEATHER]}]
    _, body = await sent_for(serve, input="x", tools=tools)
    assert body["tools"][0]["function"]["description"] == "About the sky tools: In Celsius."


async def test_an_unknown_allowed_tool_is_refused(serve):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "get_wether"}]}
    with pytest.raises(openai.BadRequestError, match="Did you mean 'get_weather'"):
        await sent_for(serve, input="x", tools=[WEATHER], tool_choice=choice)


async def test_an_assistants_items_do_not_run_together(serve):
    items = [{"role": role, "content": "Hi."} for role in ("user", "assistant", "assistant", "user")]
    _, body = await sent_for(serve, input=items)
    assert body["messages"][1]["content"] == "Hi.\n\nHi."


async def test_a_namespace_is_flattened_and_restored(serve):
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]}]
    response, body = await sent_for(serve, input="x", tools=tools)
    (call,) = response.output
    assert (body["tools"][0]["function"]["name"], call.namespace, call.name) == (
        "sky__get_weather",
        "sky",
        "get_weather",
    )

    answer = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    _, body = await sent_for(serve, input=[{"role": "user", "content": "x"}, call, answer], tools=tools)
    assert body["messages"][1]["tool_calls"][0]["function"]["name"] == "sky__get_weather"


async def test_a_custom_tool_takes_free_text(face, serve):
    patch = '*** Begin "x"\n'
    chunks = [*call_chunks("apply_patch", json.dumps({"input": patch})), chunk(finish="tool_calls")]
    server, llm = await serve(lambda _: streamed(*chunks), **UNPROBED)
    client = await face(llm)
    tools = [
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
        }
    ]
    events = await events_of(client, input="x", tools=tools)
    (call,) = events[-1].response.output
    assert (call.type, call.input) == ("custom_tool_call", patch)
    assert [it.delta for it in events if it.type == "response.custom_tool_call_input.delta"] == [patch]
    assert "start: X" in server.bodies[0]["tools"][0]["function"]["description"]
    assert events[-1].response.forkpoint["ignored_fields"] == ["tools.apply_patch.format"]

    answer = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    await client.responses.create(
        model="any", input=[{"role": "user", "content": "x"}, call, answer], tools=tools
    )
    _, called, answered = server.bodies[-1]["messages"]
    assert json.loads(called["tool_calls"][0]["function"]["arguments"]) == {"input": patch}
    assert (answered["role"], answered["content"]) == ("tool", "Done")


async def test_a_hosted_tool_that_is_only_offered_is_left_out_with_a_note(serve):
    response, body = await sent_for(serve, input="x", tools=[{"type": "web_search"}, WEATHER])
    assert [tool["function"]["name"] for tool in body["tools"]] == ["get_weather"]
    assert response.forkpoint["ignored_fields"] == ["tools.web_search"]
    assert not response.forkpoint["fidelity"]["exact"]


async def test_each_openai_client_of_one_llm_finds_its_responses():
    llm = toy(ToyModel.script("Hi"))
    first = await llm.openai().responses.create(model="any", input="x")
    second = await llm.openai().responses.create(model="any", input="y", previous_response_id=first.id)
    assert second.previous_response_id == first.id


async def test_a_failure_midway_is_an_event_that_the_client_raises(face, serve):
    reply = [chunk("Hi"), {"error": {"message": "Gone", "code": 400}}]
    _, llm = await serve(lambda _: streamed(*reply), **UNPROBED)
    client = await face(llm)
    assert [event.type for event in await events_of(client, input="x")][-2:] == ["error", "response.failed"]
    with pytest.raises(openai.APIError, match="Gone"):
        async for _ in await client.responses.create(model="any", input="x", stream=True):
            pass
