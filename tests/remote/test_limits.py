import asyncio
import logging
import threading
from types import SimpleNamespace

import pytest
import tiktoken

import forkpoint as fp
from forkpoint.backends import limits
from forkpoint.backends.remote import token_counts
from forkpoint.testing import ToyModel
from tests.support.helpers import constant
from tests.support.http_server import HttpServer
from tests.support.simulated import UNPROBED, Simulated, error

MODEL = ToyModel.random(pieces="abcdefghij")


async def test_concurrency(serve):
    server, llm = await serve(Simulated(MODEL, token_seconds=0.002), max_concurrency=3, **UNPROBED)
    result = await llm.generate("x", n=12, max_tokens=8)
    assert (server.most_streams, result.usage.kept_tokens) == (3, 96)


async def test_a_capped_search_returns_its_best_so_far(serve):
    server, llm = await serve(Simulated(MODEL), **UNPROBED)
    result = await llm.generate("x", strategy=["diverse", "creative"], n=4, max_requests=20, seed=0)
    assert len(server.requests) <= result.usage.requests == 20
    assert [sample.finish_reason for sample in result.samples] == ["budget"] * 4
    assert all(sample.text for sample in result.samples)
    assert result.usage.discarded_tokens >= 15


@pytest.mark.parametrize("strategy", ["sample", "creative"])
async def test_billed_tokens(serve, strategy):
    _, llm = await serve(Simulated(MODEL), **UNPROBED)
    await llm.generate("x", max_tokens=1)
    result = await llm.generate("x" * 24, strategy=strategy, max_billed_tokens=200, seed=0)
    assert 150 < result.usage.prompt_tokens + result.usage.kept_tokens <= 200
    assert result.samples[0].finish_reason == "budget"


async def test_deadline(serve):
    server, llm = await serve(Simulated(MODEL, token_seconds=0.01), **UNPROBED)
    stream = llm.stream("x", deadline=0.5, max_tokens=10_000)
    text = "".join([chunk.text async for chunk in stream])
    assert (stream.result.samples[0].finish_reason, stream.result.text) == ("deadline", text)
    assert text
    assert len(server.requests) == 1


async def test_the_default_budget_stops_a_rule_that_never_settles(serve):
    class Restless(fp.Rule):
        def force(self, step, run):
            return fp.Force(str(run.rng.seed())) if run.position == 0 else None

        def review(self, kept, run):
            return fp.Rewind(0) if run.position == 2 else None

        def reach(self, position, run):
            return 0

    _, llm = await serve(Simulated(constant({"a": 1})), **UNPROBED)
    result = await llm.generate("x", strategy=Restless(), max_tokens=4)
    assert (result.samples[0].finish_reason, result.usage.requests) == ("budget", 28)


@pytest.fixture
def waits(monkeypatch):
    """What the rate limits would have slept for, on a clock that stands still."""
    asked = []

    async def record(rate, waiter):
        asked.append(max(0, waiter.due - 1000))

    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: 1000.0))
    monkeypatch.setattr(limits.RateLimiter, "_wait", record)
    return asked


async def test_requests_a_minute(serve, waits):
    _, llm = await serve(Simulated(MODEL), requests_per_minute=120, **UNPROBED)
    await llm.generate("x", n=6, max_tokens=1)
    assert waits == [0, 0, 0, 0.5, 1, 1.5]


async def test_a_request_that_its_budget_refuses_uses_up_no_rate(serve, waits):
    server, llm = await serve(Simulated(MODEL), requests_per_minute=6, tokens_per_minute=600, **UNPROBED)
    refused = await llm.generate("x", max_tokens=1000, max_billed_tokens=1)
    await llm.generate("x", max_tokens=4)
    assert (refused.samples[0].finish_reason, len(server.requests), waits) == ("budget", 1, [0] * 4)


async def test_a_request_that_the_server_refuses_uses_up_no_tokens(serve, waits):
    replies = [error(503, "busy")] * 3
    simulated = Simulated(MODEL)
    _, llm = await serve(
        lambda request: replies.pop() if replies else simulated(request), tokens_per_minute=600, **UNPROBED
    )
    await llm.generate("word " * 800, max_tokens=1)
    assert waits == [0] * 4


async def test_one_who_gives_up_moves_up_only_those_behind(monkeypatch):
    waiters = []

    async def wait_for_ever(rate, waiter):
        waiters.append(waiter)
        await asyncio.Event().wait()

    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: 1.0))
    monkeypatch.setattr(limits.RateLimiter, "_wait", wait_for_ever)
    rate = limits.RateLimiter(per_minute=6)
    tasks = [asyncio.create_task(rate.acquire(1)) for _ in range(4)]
    await asyncio.sleep(0)
    tasks[2].cancel()
    await asyncio.sleep(0)
    assert [waiters[index].due for index in (0, 1, 3)] == [0, 10, 20]
    for task in tasks:
        task.cancel()


async def test_a_connection_that_is_refused_is_not_billed():
    async with HttpServer(Simulated(MODEL)) as server:
        llm = fp.connect(server.url, retry_wait=0.001, max_retries=3, **UNPROBED)
        await llm.generate("x", max_tokens=1)
    with pytest.raises(fp.BackendError, match="Cannot reach") as caught:
        await llm.generate("x")
    await llm.aclose()
    assert caught.value.partial.usage.prompt_tokens == 0


async def test_tokens_a_minute_are_counted_with_tiktoken_for_openai(serve, waits, monkeypatch):
    by_byte = tiktoken.Encoding(
        "toy", pat_str=".", mergeable_ranks={bytes([i]): i for i in range(256)}, special_tokens={}
    )
    monkeypatch.setattr(tiktoken, "encoding_for_model", lambda model: by_byte)
    _, llm = await serve(Simulated(MODEL), model="gpt", dialect="openai", tokens_per_minute=600)
    await asyncio.gather(*(llm.generate("x" * 80, max_tokens=16) for _ in range(3)))
    assert waits == pytest.approx([0, 9, 19])  # 80 + 4 + 16 tokens each, at 10 a second


async def test_a_tiktoken_download_that_hangs_is_left_behind(monkeypatch, caplog):
    release = threading.Event()
    monkeypatch.setattr(tiktoken, "encoding_for_model", lambda model: release.wait())
    monkeypatch.setattr(token_counts, "_TIKTOKEN_SECONDS", 0.05)
    with caplog.at_level(logging.WARNING, "forkpoint"):
        count = (await token_counts.load_tiktoken("gpt")).count
    release.set()
    assert count("12345678") == 2
    assert "tiktoken did not load" in caplog.text


async def test_a_budget_is_not_spent_by_tokens_that_were_only_booked(serve):
    _, llm = await serve(Simulated(ToyModel.script("Hi")), **UNPROBED)
    assert [it.text for it in (await llm.generate("x", n=4, max_billed_tokens=1000)).samples] == ["Hi"] * 4


async def test_tokens_that_were_booked_and_not_used_hold_nobody_up(serve):
    # Each request books more than a minute's worth.
    _, llm = await serve(Simulated(ToyModel.script("Hi")), tokens_per_minute=900, **UNPROBED)
    assert [it.text for it in (await llm.generate("x", n=3, deadline=30)).samples] == ["Hi"] * 3
