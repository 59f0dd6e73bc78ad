"""Several samples from one request."""

import asyncio
import json
import math
from collections import Counter

import pytest

import forkpoint as fp
from forkpoint.strategies import Ban, BestOf, Vote
from forkpoint.testing import END, ToyModel
from tests.support.agents import WEATHER, call_chunks
from tests.support.helpers import constant, table
from tests.support.http_server import HangUp, Reply, event, eventually, streamed
from tests.support.simulated import Simulated, chunk, error

OPENAI = {"model": "m", "dialect": "openai", "probe": False}
WORDS = constant({" a": 0.4, " b": 0.4, END: 0.2})


def of_choice(index, data):
    return {**data, "choices": [{**data["choices"][0], "index": index}]}


async def test_eight_samples_are_one_request_and_one_prompt(serve):
    simulated = Simulated(WORDS, n="honour")
    server, llm = await serve(simulated, **OPENAI)
    stream = llm.stream("x", n=8, seed=0, max_tokens=20)
    texts = [""] * 8
    async for piece in stream:
        texts[piece.index] += piece.text
    result = stream.result
    assert [body["n"] for body in server.bodies] == [8]
    assert texts == [sample.text for sample in result.samples]
    assert len(set(texts)) > 4
    assert result.fidelity.exact
    assert (result.usage.requests, result.usage.prompt_tokens, result.usage.discarded_tokens) == (1, 10, 0)
    assert result.usage.billed_tokens == 10 + simulated.drafted
    for sample in result.samples:
        assert [token.logprob for token in sample.tokens] == pytest.approx(
            [math.log(0.4 if token.text else 0.2) for token in sample.tokens]
        )
    assert (await llm.generate("x", n=8, seed=0, max_tokens=20)).samples == result.samples


async def test_the_samples_follow_the_model(serve):
    server, llm = await serve(Simulated(table({"": {"a": 0.7, "b": 0.3}}), n="honour"), **OPENAI)
    counts = Counter(sample.text for sample in (await llm.generate("x", n=1000, seed=0)).samples)
    assert counts["a"] / 1000 == pytest.approx(0.7, abs=0.045)
    assert sorted(body["n"] for body in server.bodies) == [104, *[128] * 7]


@pytest.mark.parametrize(("search", "sizes"), [(BestOf(width=8), [8]), (Vote(width=9), [5])])
async def test_searches_share_too(serve, search, sizes):
    server, llm = await serve(Simulated(ToyModel.script("42"), n="honour"), **OPENAI)
    assert (await llm.generate("x", strategy=search)).text == "42"
    assert [body["n"] for body in server.bodies] == sizes


@pytest.mark.parametrize(("n", "first", "later"), [("honour", 1, 1), ("ignore", 4, 4), ("refuse", 5, 4)])
async def test_it_falls_back_and_remembers(serve, n, first, later):
    server, llm = await serve(Simulated(ToyModel.script("Hi"), n=n), **OPENAI)
    for requests in (first, later):
        result = await llm.generate("x", n=4)
        assert ([sample.text for sample in result.samples], result.usage.requests) == (["Hi"] * 4, requests)
    assert sum("n" in body for body in server.bodies) == (2 if n == "honour" else 1)


@pytest.mark.parametrize(("n", "requests"), [("honour", 1), ("ignore", 4), ("refuse", 4)])
async def test_an_unknown_server_is_probed_once(serve, n, requests):
    server, llm = await serve(Simulated(ToyModel.script("Hi"), n=n))
    for _ in range(2):
        assert (await llm.generate("x", n=4)).usage.requests == requests
    assert len(server.bodies) == 1 + 2 * requests


def all_numbered_zero(request):
    twice = [chunk(word) for word in ("One", " two") for _ in range(request.body.get("n", 1))]
    return streamed(*twice, *[chunk(finish="stop")] * request.body.get("n", 1))


def always_finishing(request):
    indices = range(request.body.get("n", 1))
    return streamed(
        *(of_choice(index, chunk(word, finish="stop")) for word in ("One", " two") for index in indices)
    )


@pytest.mark.parametrize("handler", [all_numbered_zero, always_finishing])
async def test_choices_that_cannot_be_told_apart_are_not_shared(serve, handler):
    _, llm = await serve(handler, model="m", dialect="generic")
    assert [sample.text for sample in (await llm.generate("x", n=2)).samples] == ["One two"] * 2


@pytest.mark.parametrize("handler", [all_numbered_zero, always_finishing])
async def test_under_a_dialect_that_has_n_they_are_noted(serve, handler):
    _, llm = await serve(handler, **OPENAI)
    assert "unverified_end" in (await llm.generate("x", n=2)).fidelity.codes
    assert [sample.text for sample in (await llm.generate("x", n=2)).samples] == ["One two"] * 2


async def test_an_ignored_n_does_not_wait_for_a_choice_that_nobody_reads(serve):
    simulated = Simulated(constant({"A\n": 1}), n="ignore", token_seconds=0.002)
    _, llm = await serve(simulated, **OPENAI)
    assert [sample.text for sample in (await llm.generate("x", n=3, stop="\n")).samples] == ["A"] * 3
    assert simulated.drafted < 200


async def test_a_server_that_gives_fewer_is_asked_for_that_many(serve):
    def two_at_most(request):
        indices = range(min(2, request.body.get("n", 1)))
        return streamed(*(of_choice(index, chunk("Hi", finish="stop")) for index in indices))

    server, llm = await serve(two_at_most, **OPENAI)
    assert len((await llm.generate("x", n=6)).samples) == 6
    assert [body["n"] for body in server.bodies] == [6, 2, 2]


@pytest.mark.parametrize(
    ("status", "message"),
    [(400, "Bad request"), (500, "Only one completion choice is allowed"), (429, "Request too large (TPM)")],
)
async def test_a_refusal_in_any_words(serve, status, message):
    def handler(request):
        return error(status, message) if "n" in request.body else streamed(chunk("Hi", finish="stop"))

    _, llm = await serve(handler, model="m", dialect="gemini")
    result = await llm.generate("x", n=3)
    assert ([sample.text for sample in result.samples], result.usage.requests) == (["Hi"] * 3, 4)


async def test_a_busy_server_is_asked_again_for_all_at_once(serve):
    faults = [error(429, "Slow down"), error(503, "Busy")]
    simulated = Simulated(WORDS, n="honour")
    server, llm = await serve(lambda request: faults.pop() if faults else simulated(request), **OPENAI)
    await llm.generate("x", n=8)
    assert [body["n"] for body in server.bodies] == [8, 8, 8]


@pytest.mark.parametrize("limit", [{}, {"max_requests": 2}, {"deadline": 0.2}])
async def test_an_outage_is_an_error(serve, limit):
    _, llm = await serve(lambda _: error(503, "Down"), **OPENAI, retry_wait=0.001 if not limit else 0.05)
    with pytest.raises(fp.BackendError, match="Down"):
        await llm.generate("x", n=4, **limit)


async def test_a_stream_that_breaks_keeps_the_finished_samples(serve):
    async def body():
        yield event(of_choice(0, chunk("Done", finish="stop")))
        yield event(of_choice(1, chunk("Half")))
        await asyncio.sleep(0.05)
        raise HangUp

    _, llm = await serve(lambda _: Reply(body()), **OPENAI)
    with pytest.raises(fp.BackendError, match="cannot resume") as caught:
        await llm.generate("x", n=2)
    ends = [(sample.text, sample.finish_reason) for sample in caught.value.partial.samples]
    assert ends == [("Done", "stop"), ("Half", "error")]


async def test_the_stream_closes_once_no_sample_reads_it(serve):
    simulated = Simulated(constant({" a": 0.8, ".": 0.2}), n="honour", token_seconds=0.001)
    server, llm = await serve(simulated, **OPENAI)
    result = await llm.generate("x", n=4, stop=".", seed=0)
    await eventually(lambda: server.open_streams == 0)
    assert simulated.drafted < 400
    assert (result.usage.requests, result.usage.discarded_tokens > 0) == (1, True)


async def test_cancelling_leaves_nothing_behind(serve):
    server, llm = await serve(Simulated(constant({" a": 1}), n="honour", token_seconds=0.01), **OPENAI)
    async with llm.stream("x", n=4) as stream:
        await anext(aiter(stream))
    await eventually(lambda: server.open_streams == 0)
    assert not [task for task in asyncio.all_tasks() if "SharedRequest" in repr(task)]


async def test_the_budget_is_shared_out(serve):
    _, llm = await serve(Simulated(constant({" a": 1}), n="honour"), **OPENAI)
    result = await llm.generate("x" * 24, n=4, max_billed_tokens=90)
    assert [(len(sample.tokens), sample.finish_reason) for sample in result.samples] == [(20, "budget")] * 4
    assert result.usage.billed_tokens == 90


async def test_each_choice_has_its_own_calls(serve):
    cities = ["Paris", "Oslo"]
    calls = [
        [*call_chunks("get_weather", json.dumps({"city": city})), chunk(finish="tool_calls")]
        for city in cities
    ]
    events = [of_choice(index, data) for turn in zip(*calls, strict=True) for index, data in enumerate(turn)]
    _, llm = await serve(lambda _: streamed(*events), **OPENAI)
    result = await llm.generate("x", n=2, tools=[WEATHER])
    assert [json.loads(sample.tool_calls[0].arguments)["city"] for sample in result.samples] == cities
    assert result.usage.requests == 1


async def test_replies_that_a_rule_may_drop_do_not_share(serve):
    server, llm = await serve(Simulated(WORDS, n="honour"), model="m", dialect="mistral", probe=False)
    await llm.generate("x", n=3, strategy=Ban(phrases="cat"))
    assert not any("n" in body for body in server.bodies)
