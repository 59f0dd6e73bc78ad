"""A client whose endpoint is `forkpoint serve` sends it the whole call."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

import forkpoint as fp
from forkpoint.openai_api import delegated
from forkpoint.strategies import Ban, BestOf, Entropy
from forkpoint.testing import ToyBackend, ToyModel
from tests.support.agents import WEATHER, ToolServer, served
from tests.support.helpers import Avoid, read
from tests.support.http_server import HttpServer, Reply, eventually, streamed
from tests.support.recording import forward
from tests.support.simulated import error

MODEL = ToyModel.random(["a", " b", "c", "é"], spread=2)
GENERATE = "/v1/forkpoint/generate"


@asynccontextmanager
async def through_gateway(direct, **settings):
    """A client, and the paths that it has asked for."""
    paths = []

    async def relay(request):
        paths.append(request.path)
        return await asyncio.to_thread(forward, url, request)

    async with served(direct) as url, HttpServer(relay) as proxy, fp.connect(proxy.url, **settings) as llm:
        yield llm, paths


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "entropy", "top_logprobs": 2},
        {"strategy": ["diverse", "xtc"], "n": 3, "temperature": 0.8},
        {"strategy": Ban(phrases=["a b"]), "stop": "cc", "system": "Be brief.", "prefill": "a"},
        {"strategy": {"name": "vote", "width": 3}, "logprobs": False},
        {"strategy": "dry", "prompt": None, "token_ids": [0, 1, 0]},
        {"strategy": "sample", "max_requests": 1, "n": 2},
        {"prompt": [{"role": role, "content": "a"} for role in ("user", "assistant", "assistant")]},
    ],
)
async def test_one_request_gives_what_a_direct_call_gives(options):
    direct = fp.connect(ToyBackend(MODEL, window=3))
    options = {"prompt": "x", "max_tokens": 12, "seed": 3, **options}
    expected = await direct.generate(**options)
    async with through_gateway(direct) as (llm, paths):
        assert await llm.generate(**options) == expected
        assert await llm.generate(**options) == expected
    assert paths == ["/v1/models", GENERATE, GENERATE]


async def test_a_stream_and_its_records_are_the_same():
    direct = fp.connect(ToyBackend(MODEL))
    options = {"strategy": "entropy", "max_tokens": 8, "seed": 1, "top_logprobs": 1}
    expected = direct.stream("x", **options)
    async with through_gateway(direct) as (llm, _):
        stream = llm.stream("x", **options)
        assert [chunk async for chunk in stream] == [chunk async for chunk in expected]
    (record,), (same,) = stream.result.to_experiences(), expected.result.to_experiences()
    assert (record.tokens.tolist(), record.logprobs.tolist()) == (
        same.tokens.tolist(),
        same.logprobs.tolist(),
    )


async def test_a_tool_call(serve):
    _, direct = await serve(ToolServer())
    async with through_gateway(direct) as (llm, _):
        (call,) = (await llm.generate("Weather?", tools=[WEATHER])).samples[0].tool_calls
    assert (call.name, call.arguments) == ("get_weather", '{"city": "Paris"}')


async def test_without_a_strategy_the_gateways_own_applies():
    direct = fp.connect(ToyBackend(MODEL), strategy=Ban(phrases="a", whole_words=False))
    async with through_gateway(direct) as (llm, _):
        assert "a" not in (await llm.generate("x", max_tokens=30, seed=0)).text


class Mine(Entropy):
    pass


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"strategy": Avoid("a")}, {}),
        ({"strategy": Mine()}, {}),
        ({"strategy": BestOf(width=2, score=len)}, {}),
        ({"trace": True}, {}),
        ({"strategy": "entropy"}, {"delegate": False}),
    ],
)
async def test_what_cannot_be_sent_is_steered_in_the_client(options, settings):
    direct = fp.connect(ToyBackend(MODEL))
    async with through_gateway(direct, probe=False, **settings) as (llm, paths):
        assert (await llm.generate("x", max_tokens=3, **options)).text
    assert set(paths) == {"/v1/models", "/v1/chat/completions"}


async def test_what_the_guard_refuses_is_steered_in_the_client_and_offered_once():
    async with through_gateway(fp.connect(ToyBackend(MODEL)), probe=False) as (llm, paths):
        for seed in range(2):
            assert (
                "c" not in (await llm.generate("x", strategy=Ban(patterns="c"), max_tokens=6, seed=seed)).text
            )
    assert paths.count(GENERATE) == 1


async def test_an_error_keeps_its_class_and_its_partial():
    direct = fp.connect(ToyBackend(MODEL, window=2))
    options = {"strategy": "typical", "strict": True, "max_tokens": 5}
    with pytest.raises(fp.CapabilityError) as expected:
        await direct.generate("x", seed=0, **options)
    async with through_gateway(direct) as (llm, paths):
        with pytest.raises(fp.CapabilityError) as caught:
            await llm.generate("x", seed=0, **options)
    assert (str(caught.value), caught.value.partial) == (str(expected.value), expected.value.partial)
    assert paths.count(GENERATE) == 1


async def test_the_models_own_401_is_not_taken_for_the_callers(serve):
    _, direct = await serve(lambda _: error(401, "no"), model="m", dialect="generic", probe=False)
    async with through_gateway(direct) as (llm, _):
        with pytest.raises(fp.BackendError) as caught:
            await llm.generate("x")
    assert caught.value.status == 502


async def test_a_silent_search_is_no_stall_and_leaving_stops_it(monkeypatch):
    monkeypatch.setattr(delegated, "_HEARTBEAT", 0.02)
    direct = fp.connect(ToyBackend(MODEL, token_seconds=0.05))
    async with served(direct) as url, fp.connect(url, timeout=1, max_retries=0) as llm:
        assert (await llm.generate("x", max_tokens=30)).usage.kept_tokens == 30
        async with llm.stream("x", max_tokens=10_000) as stream:
            await anext(stream)
        async with asyncio.timeout(10):
            while direct._running:
                await asyncio.sleep(0.01)


async def test_the_callers_name_for_the_weights_stands():
    direct = fp.connect(ToyBackend(MODEL))
    expected = replace(await direct.generate("x", max_tokens=2, seed=0), weights="step-7")
    async with through_gateway(direct) as (llm, _):
        llm.name_weights("step-7")
        assert await llm.generate("x", max_tokens=2, seed=0) == expected


async def test_the_gateways_own_stop_holds():
    async with through_gateway(fp.connect(ToyBackend(ToyModel.script("a", "c", "a")), stop="c")) as (llm, _):
        assert (await llm.generate("x")).text == "a"


async def test_a_refused_image_does_not_end_delegation():
    image = {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}
    async with through_gateway(fp.connect(ToyBackend(MODEL)), probe=False) as (llm, paths):
        with pytest.raises(fp.BackendError, match="inline"):
            await llm.generate([{"role": "user", "content": [image]}], max_tokens=2)
        await llm.generate("x", max_tokens=2)
    assert paths[-1] == GENERATE


ODDS = ToyModel(lambda text: {" a": 0.6, " b": 0.4})


@pytest.mark.parametrize("in_client", [{"trace": True}, {"extra_body": {"user": "u"}}])
@pytest.mark.parametrize(
    ("own", "options", "texts"),
    [
        ("greedy", {"strategy": "sample"}, {" a", " b"}),
        (Ban(phrases="a"), {"strategy": "greedy"}, {" a"}),
        (Ban(phrases="a"), {}, {" b"}),
        ({"name": "sample", "temperature": 0}, {}, {" a"}),
        ({"name": "sample", "temperature": 0}, {"temperature": 1}, {" a", " b"}),
    ],
)
async def test_a_call_has_one_strategy_wherever_it_is_steered(own, options, texts, in_client):
    async with served(fp.connect(ToyBackend(ODDS), strategy=own)) as url, fp.connect(url) as llm:
        for where in ({}, in_client):
            result = await llm.generate("x", n=24, max_tokens=1, seed=0, **options, **where)
            assert {sample.text for sample in result.samples} == texts


async def test_the_gateways_notes_reach_a_client_that_steers():
    async with (
        served(fp.connect(ToyBackend(ODDS, window=1), strategy="entropy")) as url,
        fp.connect(url, delegate=False) as llm,
    ):
        assert "no_attention" in (await llm.generate("x", max_tokens=2)).fidelity.codes


@pytest.mark.parametrize(("own", "length"), [({"max_tokens": 3}, 3), ({}, 1024)])
async def test_a_call_without_a_length_gets_the_gateways(own, length):
    async with served(fp.connect(ToyBackend(ODDS), **own)) as url, fp.connect(url) as llm:
        assert (await llm.generate("x")).usage.kept_tokens == length


async def test_clients_that_leave_together_all_stop_their_calls():
    async def leave(llm):
        async with llm.stream("x", n=4, max_tokens=20_000) as stream:
            await anext(stream)

    direct = fp.connect(ToyBackend(ODDS, token_seconds=0.005))
    async with served(direct) as url, fp.connect(url) as llm:
        await asyncio.gather(*(leave(llm) for _ in range(10)))
        await eventually(lambda: not direct._running)


async def test_a_gateway_that_dies_leaves_the_streamed_text(serve):
    def handler(request):
        if request.method == "GET":
            return Reply({"data": [{"id": "forkpoint", "forkpoint_protocol": 1}]})
        return streamed({"chunk": {"index": 0, "text": "Once"}}, {"chunk": {"index": 0, "text": " upon"}})

    _, llm = await serve(handler)
    with pytest.raises(fp.BackendError) as caught:
        await read(llm.stream("x"))
    assert (caught.value.partial.text, caught.value.partial.fidelity.exact) == ("Once upon", False)
