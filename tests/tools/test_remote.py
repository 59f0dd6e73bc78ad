"""Tools on an endpoint. The simulated server stands in for hosted APIs."""

import json

import pytest

import forkpoint as fp
from forkpoint.testing import ToyModel
from tests.support.agents import CITY_FORMAT, CLOCK, QUESTION, WEATHER, ToolServer, after_call, call_chunks
from tests.support.helpers import Avoid
from tests.support.http_server import HangUp, Reply, event, streamed
from tests.support.simulated import UNPROBED, Simulated, chunk, entry


async def test_a_call_goes_through_whole_and_the_answer_is_steered(serve):
    server, llm = await serve(ToolServer(), **UNPROBED)
    strategy = ["creative", Avoid("Paris")]
    (first,) = (await llm.generate(QUESTION, strategy=strategy, tools=[WEATHER])).samples
    assert first.finish_reason == "tool_calls"
    assert first.tool_calls == (fp.ToolCall(0, "call_1", "get_weather", '{"city": "Paris"}'),)
    (asked,) = server.bodies
    assert (asked["temperature"], asked["tools"], "logprobs" in asked) == (1, [WEATHER], False)

    messages = [*QUESTION, first.to_message(), {"role": "tool", "tool_call_id": "call_1", "content": "sunny"}]
    second = await llm.generate(messages, strategy=Avoid("sunny"), tools=[WEATHER])
    assert second.text == "It is warm in Paris."
    assert all(body["tools"] == [WEATHER] for body in server.bodies)


async def test_plain_sampling_takes_one_request_whatever_the_turn_holds(serve):
    _, llm = await serve(ToolServer(), **UNPROBED)
    for messages in (QUESTION, after_call()):
        assert (await llm.generate(messages, tools=[WEATHER], temperature=0.5)).usage.requests == 1


async def test_typed_output_needs_neither_logprobs_nor_prefill(serve):
    dialect = {"name": "generic", "max_logprobs": 0, "prefill": False}
    server, llm = await serve(ToolServer(), model="m", dialect=dialect)
    result = await llm.generate(
        QUESTION, strategy=Avoid("Paris"), response_format=CITY_FORMAT, temperature=0.2
    )
    assert json.loads(result.text) == {"city": "Paris"}
    assert (server.bodies[0]["response_format"], server.bodies[0]["temperature"]) == (CITY_FORMAT, 0.2)


@pytest.mark.parametrize("options", [{"response_format": CITY_FORMAT}, {"tool_choice": "required"}])
@pytest.mark.parametrize(
    ("strategy", "is_applied"),
    [("sample", True), ("greedy", True), ("vote", True), ("entropy", True), (Avoid("Paris"), False)],
)
async def test_a_rule_that_cannot_be_applied_is_noted_before_any_request(
    serve, options, strategy, is_applied
):
    server, llm = await serve(ToolServer(), **UNPROBED)
    call = {"strategy": strategy, "tools": [WEATHER], **options}
    codes = (await llm.generate(QUESTION, **call)).fidelity.codes
    assert codes == (() if is_applied else ("unsteered_output",))
    if not is_applied:
        server.requests.clear()
        with pytest.raises(fp.CapabilityError, match="unsteered_output"):
            await llm.generate(QUESTION, strict=True, **call)
        assert server.requests == []


async def test_a_grammar_makes_a_servers_logprob_no_behaviour_logprob(serve):
    city = '{"city": "Oslo"}'
    _, llm = await serve(lambda _: streamed(chunk(city, [entry(city, -2)]), chunk(finish="stop")), **UNPROBED)
    token = (await llm.generate(QUESTION, response_format=CITY_FORMAT, top_logprobs=1)).samples[0].tokens[0]
    assert (token.logprob, token.behavior_logprob) == (-2, None)


@pytest.mark.parametrize(
    ("events", "code"),
    [
        ([chunk(reasoning_content="delve"), *call_chunks("get_weather")], "unsteered_reasoning"),
        ([*call_chunks("get_weather"), chunk("delve")], "unsteered_output"),
    ],
    ids=["reasoning before it", "prose after it"],
)
async def test_text_that_comes_with_a_call_is_noted(serve, events, code):
    _, llm = await serve(lambda _: streamed(*events, chunk(finish="tool_calls")), **UNPROBED)
    assert (await llm.generate(QUESTION, tools=[WEATHER])).fidelity.exact
    assert (await llm.generate(QUESTION, strategy=Avoid("delve"), tools=[WEATHER])).fidelity.codes == (code,)


@pytest.mark.parametrize(
    ("obeys", "choice", "tools"),
    [
        ("named", {"type": "function", "function": {"name": "get_time"}}, [CLOCK, WEATHER]),
        ("required", "required", [CLOCK]),
    ],
)
async def test_a_named_tool_is_asked_for_in_the_way_that_the_server_obeys(serve, obeys, choice, tools):
    server, llm = await serve(ToolServer(), model="m", dialect={"name": "generic", "tool_choice": obeys})
    await llm.generate(QUESTION, tools=[CLOCK, WEATHER], tool_choice="get_time", parallel_tool_calls=False)
    assert [server.bodies[0][key] for key in ("tool_choice", "tools", "parallel_tool_calls")] == [
        choice,
        tools,
        False,
    ]


async def test_with_tool_choice_none_the_reply_is_prose(serve):
    _, llm = await serve(ToolServer(), **UNPROBED)
    result = await llm.generate(QUESTION, strategy=Avoid("sunny"), tools=[WEATHER], tool_choice="none")
    assert result.text == "It is warm in Paris."


@pytest.mark.parametrize(
    "call", [call_chunks("get_weather", "{}"), [chunk("<tool_call>", [entry("<tool_call>", 0.0)])]]
)
async def test_a_call_after_steered_prose_is_drawn_with_the_callers_settings(serve, call):
    def handler(request):
        if request.body.get("tool_choice") == "required":
            return streamed(*call_chunks("get_weather"), chunk(finish="tool_calls"))
        return streamed(
            *(chunk(it, [entry(it, 0.0)]) for it in ("Let me", " look.")), *call, chunk(finish="stop")
        )

    server, llm = await serve(handler, **UNPROBED)
    result = await llm.generate(QUESTION, strategy="creative", tools=[WEATHER], temperature=0.8, top_p=1)
    assert (result.text, result.samples[0].tool_calls[0].arguments) == ("Let me look.", '{"city": "Paris"}')
    assert (server.bodies[-1]["temperature"], "resumed_call" in result.fidelity.codes) == (0.8, True)


@pytest.mark.parametrize(("at_once", "requests"), [(False, 3), (True, 2)])
async def test_a_schema_does_not_rule_out_a_call(serve, at_once, requests):
    server, llm = await serve(
        ToolServer(), model="m", dialect={"name": "generic", "calls_beside_schema": at_once}
    )
    first, second = [
        await llm.generate(it, tools=[WEATHER], response_format=CITY_FORMAT)
        for it in (QUESTION, after_call())
    ]
    assert (first.samples[0].finish_reason, second.text) == ("tool_calls", '{"city": "Paris"}')
    assert ("response_format" in server.bodies[0], len(server.bodies)) == (at_once, requests)


async def test_a_refusal_is_passed_on_and_another_tool_than_the_named_one_is_not(serve):
    server, llm = await serve(lambda _: streamed(chunk(refusal="No."), chunk(finish="stop")), **UNPROBED)
    (sample,) = (await llm.generate(QUESTION, response_format=CITY_FORMAT)).samples
    assert (sample.text, sample.finish_reason) == ("No.", "content_filter")
    server.handler = ToolServer()
    with pytest.raises(fp.CapabilityError, match="no tool call"):
        await llm.generate(QUESTION, tools=[WEATHER, CLOCK], tool_choice="get_time")


def _whole(name, **fields):
    return {"function": {"name": name, "arguments": "{}"}, **fields}


@pytest.mark.parametrize(
    "chunks",
    [
        [*call_chunks("a", "{}"), *call_chunks("b", "{}", 1, "call_2")],
        [chunk(tool_calls=[_whole("a"), _whole("b")])],
        [chunk(tool_calls=[_whole("a", index=0, id="1")]), chunk(tool_calls=[_whole("b", index=0, id="2")])],
        [
            *(
                chunk(tool_calls=[{"index": 0, "id": "1", "function": {"name": "a", "arguments": it}}])
                for it in "{}"
            ),
            chunk(tool_calls=[{"index": 1, "function": {"name": "b", "arguments": {}}}]),
        ],
    ],
    ids=["standard", "no index or id", "one index for all", "repeated name and parsed arguments"],
)
async def test_parallel_calls_come_apart(serve, chunks):
    _, llm = await serve(lambda _: streamed(*chunks, chunk(finish="stop")), **UNPROBED)
    (sample,) = (await llm.generate(QUESTION, tools=[WEATHER])).samples
    assert [(it.index, it.name, it.arguments) for it in sample.tool_calls] == [(0, "a", "{}"), (1, "b", "{}")]
    assert len({call.id for call in sample.tool_calls} - {""}) == 2


async def test_a_vendors_attachment_comes_back_with_the_call(serve):
    signed = _whole("a", extra_content={"google": {"thought_signature": "s"}})
    _, llm = await serve(lambda _: streamed(chunk(tool_calls=[signed]), chunk(finish="stop")), **UNPROBED)
    (sample,) = (await llm.generate(QUESTION, tools=[WEATHER])).samples
    assert sample.to_message()["tool_calls"][0]["extra_content"] == signed["extra_content"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [WEATHER], "tool_choice": "required"}, "no tool call"),
        ({"response_format": CITY_FORMAT}, "not JSON"),
    ],
)
async def test_a_server_that_ignores_the_request_is_found_out(serve, options, message):
    _, llm = await serve(Simulated(ToyModel.script("Sunny.")), **UNPROBED)
    with pytest.raises(fp.CapabilityError, match=message):
        await llm.generate(QUESTION, **options)


async def test_a_broken_call_is_not_resumed_and_a_long_one_ends_by_length(serve):
    async def broken():
        yield event(call_chunks("get_weather")[0])
        raise HangUp

    server, llm = await serve(lambda _: Reply(broken()), **UNPROBED)
    with pytest.raises(fp.BackendError, match="cannot resume"):
        await llm.generate(QUESTION, tools=[WEATHER])
    server.handler = lambda _: streamed(*call_chunks("get_weather")[:2], chunk(finish="length"))
    result = await llm.generate(QUESTION, tools=[WEATHER])
    assert (result.samples[0].finish_reason, len(server.bodies)) == ("length", 2)
