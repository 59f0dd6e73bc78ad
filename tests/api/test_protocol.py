"""Chat Completions through the official client, in process and over a socket."""

import asyncio
import json
import math
from pathlib import Path

import openai
import pytest

import forkpoint as fp
from forkpoint.testing import END, ToyBackend, ToyModel
from tests.support.agents import QUESTION, WEATHER, ToolServer, events_of
from tests.support.helpers import Avoid, RewindOnce, constant, table, toy
from tests.support.http_server import HttpServer, Reply, event, eventually, streamed
from tests.support.simulated import UNPROBED, Simulated, chunk, error

ENDLESS = constant({"a": 0.6, "b": 0.4})


def ask(client, **fields):
    return client.chat.completions.create(**{"model": "any", "messages": QUESTION, **fields})


async def text_of(stream):
    return "".join([it.choices[0].delta.content or "" async for it in stream if it.choices])


async def test_a_plain_reply(face):
    client = await face(toy(ToyModel.script("Hel", "lo", " there", "!")))
    reply = await ask(client, n=2, stop=[" there"], user="u", logit_bias={}, presence_penalty=0, seed=None)
    assert [(it.message.content, it.finish_reason, it.logprobs) for it in reply.choices] == [
        ("Hello", "stop", None)
    ] * 2
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (6, 12)
    assert reply.forkpoint["usage"]["prompt_tokens"] == 12
    assert reply.forkpoint["fidelity"] == {"exact": True, "notes": [], "lost_mass": 0}


async def test_lengths_seeds_and_the_strategy_field(face):
    client = await face(fp.connect(ToyBackend(ENDLESS), strategy="greedy"))
    assert (await ask(client, max_tokens=3)).choices[0].message.content == "aaa"
    assert (await ask(client, max_completion_tokens=2)).choices[0].finish_reason == "length"
    sampled = [
        await ask(client, max_tokens=40, seed=it, extra_body={"strategy": "sample"}) for it in (1, 1, 2)
    ]
    first, again, other = (reply.choices[0].message.content for reply in sampled)
    assert first == again != other
    creative = await ask(
        client, max_tokens=3, extra_body={"strategy": [{"name": "creative", "restore": "top"}]}
    )
    assert creative.choices[0].message.content == "bbb"


async def test_messages_in_every_form(face, serve):
    server, llm = await serve(Simulated(table({"Once": {" more": 1}})), **UNPROBED)
    parts = [{"type": "text", "text": "Go "}, {"type": "text", "text": "on"}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts, "images": ["file.png"]},
        {"role": "assistant", "content": "Once"},
    ]
    reply = await ask(await face(llm), messages=messages, frequency_penalty=0.5)
    assert reply.choices[0].message.content == " more"
    assert server.bodies[0]["frequency_penalty"] == 0.5
    assert server.bodies[0]["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Go on"},
        {"role": "assistant", "content": "Once"},
    ]


async def test_reasoning_comes_apart(face):
    client = await face(toy(ToyModel.script("<think>", "Hm", "</think>", "Yes")))
    message = (await ask(client)).choices[0].message
    deltas = [it.choices[0].delta.to_dict() async for it in await ask(client, stream=True)]
    assert (message.reasoning_content, message.content) == ("Hm", "Yes")
    assert deltas[1:3] == [{"reasoning_content": "Hm"}, {"content": "Yes"}]


@pytest.mark.parametrize("top", [None, 2])
async def test_logprobs_are_the_same_streamed_or_not(face, top):
    smile = "😊".encode()
    rows = {b"": {"a": 0.7, END: 0.2, "b": 0.1}, b"a": {smile[:2]: 1}, b"a" + smile[:2]: {smile[2:]: 1}}
    client = await face(
        toy(ToyModel(lambda text: rows.get(text, {"E": 1} if text[-1:] != b"E" else {"ND": 1})))
    )
    fields = {"logprobs": True, "top_logprobs": top, "temperature": 0, "stop": "END"}
    whole = (await ask(client, **fields)).choices[0].logprobs.content
    chunks = [it.choices[0] async for it in await ask(client, stream=True, **fields)]
    assert [entry for it in chunks if it.logprobs for entry in it.logprobs.content] == whole
    assert b"".join(bytes(entry.bytes) for entry in whole) == b"a" + smile
    assert whole[0].logprob == pytest.approx(math.log(0.7))
    assert [it.token for it in whole[0].top_logprobs] == ["a", "<|endoftext|>"][: top or 0]


async def test_each_choice_opens_with_a_role_and_ends_with_a_reason_then_usage_then_done(face):
    client = await face(toy(ENDLESS))
    fields = {"n": 2, "max_tokens": 3, "stream": True, "stream_options": {"include_usage": True}}
    raw = await client.chat.completions.with_raw_response.create(model="m", messages=QUESTION, **fields)
    *chunks, usage, done = events_of((await raw.http_response.aread()).decode())
    for index in (0, 1):
        first, *middle, last = (it["choices"][0] for it in chunks if it["choices"][0]["index"] == index)
        assert first["delta"]["role"] == "assistant"
        assert [it["finish_reason"] for it in (first, *middle, last)] == [None] * 4 + ["length"]
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 6, "[DONE]")
    assert usage["forkpoint"]["fidelity"]["exact"]
    assert len({it["id"] for it in (*chunks, usage)}) == 1


async def test_text_streams_before_the_end_and_is_never_taken_back(face, serve):
    upstream = Simulated(ENDLESS, token_seconds=0.01)
    _, llm = await serve(upstream, strategy=[RewindOnce(at=30, to=20), Avoid("bbb")], **UNPROBED)
    client, texts, drafted_by_then = await face(llm), [], []
    async for it in await ask(client, stream=True, max_tokens=100, seed=5):
        texts.append(it.choices[0].delta.content or "")
        drafted_by_then.append(upstream.drafted)
    assert drafted_by_then[1] < 50 < 100 < drafted_by_then[-1]
    assert it.forkpoint["usage"]["rewinds"] > 1
    upstream.token_seconds = 0
    assert "".join(texts) == (await ask(client, max_tokens=100, seed=5)).choices[0].message.content
    assert "bbb" not in "".join(texts)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_caller_that_leaves_closes_every_branch(face, serve, stream):
    server, llm = await serve(Simulated(ENDLESS, token_seconds=0.05), **UNPROBED)
    client = await face(llm)
    call = asyncio.create_task(ask(client, n=8, stream=stream))
    await eventually(lambda: server.open_streams == 8)
    await (await call).close() if stream else call.cancel()
    await eventually(lambda: not server.open_streams and not llm._running)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_server_that_stalls_midway_meets_the_callers_timeout(face, serve, stream):
    async def stall():
        yield event(chunk("Hello"))
        await asyncio.Event().wait()

    server, llm = await serve(lambda _: Reply(stall()), **UNPROBED)
    client = await face(llm)

    async def read():
        await text_of(await ask(client, stream=stream, timeout=0.3))

    with pytest.raises(Exception, match=r"imed out|No output|^$") as raised:
        await read()
    assert "Timeout" in type(raised.value).__name__
    await eventually(lambda: not server.open_streams and not llm._running)


async def test_twenty_calls_at_once_each_keep_their_own_settings(face):
    client = await face(toy(ENDLESS, token_seconds=0.001))
    replies = await asyncio.gather(
        *(
            ask(client, max_tokens=i + 1, extra_body={"strategy": ("greedy", "creative")[i % 2]})
            for i in range(20)
        )
    )
    assert [it.choices[0].message.content for it in replies] == ["ab"[i % 2] * (i + 1) for i in range(20)]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_two_turn_tool_call_while_a_rule_is_active(face, serve, stream):
    _, llm = await serve(ToolServer(), strategy=[Avoid("sunny"), Avoid("city")], **UNPROBED)
    client = await face(llm)

    async def turn(messages):
        if not stream:
            return (await ask(client, messages=messages, tools=[WEATHER])).choices[0]
        async with client.chat.completions.stream(model="m", messages=messages, tools=[WEATHER]) as events:
            return (await events.get_final_completion()).choices[0]

    first = await turn(QUESTION)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Paris"})
    second = await turn(
        [*QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    )
    assert (second.finish_reason, second.message.content) == ("stop", "It is warm in Paris.")


async def test_the_model_picks_a_profile(face, monkeypatch):
    monkeypatch.setenv("FORKPOINT_API_KEY", "for-the-default-only")
    async with HttpServer(Simulated(ENDLESS)) as near, HttpServer(Simulated(ToyModel.script("far"))) as far:
        Path("forkpoint.toml").write_text(
            f'[profiles.odd]\nbackend = "{far.url}"\nstrategy = "creative"\n'
            f'[profiles.far]\nbackend = "{far.url}"\n'
        )
        async with fp.connect(near.url, strategy="greedy") as llm:
            client = await face(llm)
            assert [model.id async for model in client.models.list()] == ["forkpoint", "odd", "far"]
            assert (await client.models.retrieve("far")).id == "far"
            replies = [
                await ask(client, model=name, max_tokens=2) for name in ("far", "gpt-4o", far.url, "local:x")
            ]
            assert [it.choices[0].message.content for it in replies] == ["far", "aa", "aa", "aa"]
            assert llm.profile("odd").backend is llm.profile("far").backend
        assert not any("authorization" in request.headers for request in far.requests)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
            "takes only text|only inline",
        ),
        ({"messages": []}, "empty"),
        ({"temperature": -1}, "temperature"),
        ({"n": 0}, r"\$\.n"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"logit_bias": {"1": 1}, "extra_body": {"strict": True}}, "cannot apply logit_bias"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "fly"}}}, "fly"),
        ({"extra_body": {"stratgy": "x", "strict": True}}, "Did you mean 'strategy'"),
        ({"extra_body": {"strategy": "entrpy"}}, "Did you mean 'entropy'"),
    ],
)
async def test_what_cannot_be_honoured_is_a_400_that_says_why(face, fields, message):
    with pytest.raises(openai.BadRequestError, match=message) as raised:
        await ask(await face(toy(ENDLESS)), stream=True, **fields)
    assert raised.value.type == "invalid_request_error"


async def test_another_route_is_told_what_is_served(face):
    client = await face(toy(ENDLESS))
    with pytest.raises(openai.NotFoundError, match=r"/v1/responses.*the model's own server"):
        await client.embeddings.create(model="m", input="x")


@pytest.mark.parametrize(
    ("upstream", "status", "code"),
    [
        (error(401, "bad key"), 502, "backend_error"),
        (error(429, "slow down"), 429, "backend_error"),
        (error(400, "maximum context length"), 400, "context_length_exceeded"),
    ],
)
async def test_the_backends_errors(face, serve, upstream, status, code):
    _, llm = await serve(lambda _: upstream, max_retries=0, **UNPROBED)
    with pytest.raises(openai.APIStatusError) as raised:
        await ask(await face(llm), stream=True)
    assert (raised.value.status_code, raised.value.code) == (status, code)


async def test_an_error_midway_has_the_same_shape(face, serve):
    _, llm = await serve(lambda _: streamed(chunk("Hi"), {"error": {"message": "gone wrong"}}), **UNPROBED)
    with pytest.raises(openai.APIError, match="gone wrong") as raised:
        await text_of(await ask(await face(llm), stream=True))
    assert raised.value.type == "server_error"


async def test_the_blocking_clients_work_inside_a_running_loop():
    backend = ToyBackend(ENDLESS, token_seconds=0.002)
    with fp.connect_blocking(backend, strategy="greedy") as llm:
        client = llm.openai()
        assert type(client) is openai.OpenAI
        assert ask(client, max_tokens=2).choices[0].message.content == "aa"
        assert await text_of(await ask(llm.async_openai(), max_tokens=3, stream=True)) == "aaa"
        with ask(client, stream=True) as stream:
            next(stream)
            assert llm._client._running
        await eventually(lambda: not llm._client._running)
        with pytest.raises(openai.APITimeoutError):
            ask(client, timeout=0.05)
        call = asyncio.create_task(ask(llm.async_openai()))
        await eventually(lambda: llm._client._running)
        call.cancel()
        await eventually(lambda: not llm._client._running)


async def test_closing_a_stream_from_another_task_stops_it():
    llm = toy(ENDLESS, token_seconds=0.01)
    stream = await ask(llm.openai(), stream=True, max_tokens=200)
    reading = asyncio.create_task(text_of(stream))
    await asyncio.sleep(0.05)
    await stream.close()
    assert len(await reading) < 200
    assert not llm._running


async def test_a_token_that_a_stop_string_cuts_is_among_the_streamed_logprobs():
    client = toy(ToyModel.script("Hello", " world.\n", "\n")).openai()
    chunks = [it.choices[0] async for it in await ask(client, stream=True, logprobs=True, stop="\n\n")]
    assert [entry.token for it in chunks if it.logprobs for entry in it.logprobs.content] == [
        "Hello",
        " world.",
    ]


async def test_other_servers_ways_to_say_off_and_a_broken_config_that_merely_lies_there(caplog):
    Path("forkpoint.toml").write_text("[")
    client = fp.connect(ToyBackend(ENDLESS), strategy="entropy").openai()
    reply = await ask(client, max_tokens=3, top_p=0, extra_body={"top_k": -1})
    assert (reply.usage.completion_tokens, "not valid TOML" in caplog.text) == (3, True)
