"""Faults cannot be had from a real server on demand, so these run on a simulated one."""

import asyncio
import collections
import email.utils
import itertools
import random
import time
from contextlib import aclosing
from pathlib import Path

import openai
import pytest

import forkpoint as fp
from forkpoint.backends.remote.http import errors, retry
from forkpoint.batch import job
from forkpoint.batch.rows import Source
from forkpoint.testing import ToyModel
from tests.support.agents import QUESTION, WEATHER
from tests.support.helpers import constant
from tests.support.http_server import HangUp, HttpServer, Reply, event, eventually, streamed
from tests.support.real_servers import free_port
from tests.support.simulated import FAITHFUL, UNPROBED, Simulated, chunk, entry, error

WORDS = ToyModel.script("One", " two", " three", " four")


def midway(action, after):
    """Pass on `after` events of the true reply, and then misbehave."""

    async def body(true_body):
        async with aclosing(true_body):
            for _ in range(after):
                yield (data := await anext(true_body, b""))
                if not data:
                    return
        if action == "stall":
            await asyncio.sleep(60)
        if action == "error":
            yield event({"error": {"message": "worker died", "code": 500}})
        if action == "half an event":
            yield b'data: {"choices": [{"del'
        if action != "end early":
            raise HangUp

    return lambda reply: Reply(body(reply.body))


def hang_up(reply):
    raise HangUp


FAULTS = {
    **{
        status: lambda _, status=status: error(status, "later")
        for status in (408, 409, 429, 500, 502, 503, 529)
    },
    "retry-after": lambda _: error(429, "later", {"retry-after": "0.01"}),
    "retry-after-ms": lambda _: error(429, "later", {"retry-after-ms": "10"}),
    "stale connection": hang_up,
    "error in a 200": lambda _: Reply({"error": {"message": "provider down", "code": 502}}),
    **{
        f"{action} after {after}": midway(action, after)
        for action in ("break", "stall", "error", "half an event", "end early")
        for after in (1, 4)
    },
}


async def test_a_fifth_of_requests_failing_changes_nothing():
    simulated = Simulated(ToyModel.random(["a", " b", "c\n", "é"]))
    rng, met = random.Random(0), collections.Counter()

    def relay(request):
        if rng.random() >= 0.2:
            return simulated(request)
        met[name := list(FAULTS)[met.total() % len(FAULTS)]] += 1
        return FAULTS[name](simulated(request))

    async def run(handler):
        settings = {"timeout": 0.5, "retry_wait": 0.001, "max_concurrency": 8, "dialect": FAITHFUL}
        async with HttpServer(handler) as server:
            async with fp.connect(server.url, model="m", **settings) as llm:
                calls = [
                    llm.generate("x", prefill=f"{seed}:", strategy="greedy", max_tokens=10, seed=seed)
                    for seed in range(200)
                ]
                results = await asyncio.gather(*calls)
            await eventually(lambda: not server.connections)
        return [result.samples for result in results]

    tasks = asyncio.all_tasks()
    assert await run(relay) == await run(simulated)
    assert set(met) == set(FAULTS)
    assert asyncio.all_tasks() == tasks


async def test_a_broken_stream_resumes_under_a_rule_without_repeating_text(serve):
    simulated = Simulated(WORDS)
    _, llm = await serve(lambda request: midway("break", 3)(simulated(request)), **UNPROBED)
    stream = llm.stream("x", strategy="entropy")
    assert [chunk.text async for chunk in stream] == ["One", " two", " three", " four"]
    assert stream.result.usage.requests == 3


async def test_a_broken_stream_is_not_resumed_where_a_prefill_would_be_ignored(serve):
    simulated = Simulated(WORDS, prefill="ignore")

    def handler(request):
        ours = request.body and request.body["messages"][0]["content"] == "x"
        return midway("break", 3)(simulated(request)) if ours else simulated(request)

    _, llm = await serve(handler)
    with pytest.raises(fp.BackendError, match="cannot resume") as caught:
        await llm.generate("x")
    sample = caught.value.partial.samples[0]
    assert (sample.text, sample.finish_reason) == ("One two", "error")


@pytest.mark.parametrize(
    ("reply", "kind", "message"),
    [
        (error(401, "bad key"), fp.BackendError, "Check the key"),
        (error(402, "no credit"), fp.BackendError, "out of quota"),
        (error(429, "slow", code="insufficient_quota"), fp.BackendError, "out of quota"),
        (
            error(429, "You exceeded your current quota.", quotaId="RequestsPerDay", retryDelay="1s"),
            fp.BackendError,
            "out of quota",
        ),
        (error(400, "unknown field"), fp.BackendError, "unknown field"),
        (error(404, "no model"), fp.BackendError, "Check the URL and the model"),
        (error(400, "too long", code="context_length_exceeded"), fp.ContextLengthError, "Shorten the prompt"),
        (error(503, "down", {"x-should-retry": "false"}), fp.BackendError, "down"),
        (error(429, "slow", {"retry-after": "3600"}), fp.BackendError, "asks to wait 3600 s"),
        (error(307, "moved", {"location": "/elsewhere"}), fp.BackendError, "Redirects are not followed"),
        (Reply({"error": {"message": "flagged", "code": 400}}), fp.BackendError, "flagged"),
        (
            Reply(b"<html>Welcome</html>\n", headers={"content-type": "text/html"}),
            fp.BackendError,
            "not in its API's",
        ),
    ],
)
async def test_what_is_not_retried(serve, reply, kind, message):
    server, llm = await serve(lambda _: reply, **UNPROBED)
    with pytest.raises(kind, match=message):
        await llm.generate("x")
    assert len(server.requests) == 1


async def test_retries_are_bounded(serve):
    server, llm = await serve(lambda _: error(503, "busy"), max_retries=2, **UNPROBED)
    with pytest.raises(fp.BackendError, match=r"busy. Gave up after 3 attempts") as caught:
        await llm.generate("x")
    assert (len(server.requests), caught.value.status, caught.value.partial.usage.prompt_tokens) == (
        3,
        503,
        0,
    )


@pytest.mark.parametrize(
    ("headers", "least", "most"),
    [
        ({"retry-after": "7"}, 7, 7),
        ({"retry-after": "7", "retry-after-ms": "1500"}, 1.5, 1.5),
        ({"retry-after": "date"}, 25, 30),
        ({"retry-after": "soon"}, 0, 1),
    ],
)
async def test_the_wait_is_the_servers_or_a_jittered_backoff(monkeypatch, headers, least, most):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    headers = {
        k: email.utils.formatdate(time.time() + 30, usegmt=True) if v == "date" else v
        for k, v in headers.items()
    }

    refusals = [errors.error_from_response("here", 429, "", headers)] * 3

    async def attempt():
        if refusals:
            raise refusals.pop()

    await retry.Retries(max_retries=3, first_wait=0.25, on_fault=lambda fault: None).run(attempt)
    assert [least <= wait <= most for wait in waits] == [True] * 3
    assert least > 0 or len(set(waits)) == 3


@pytest.mark.parametrize(
    "limit",
    [
        error(429, "You exceeded your current quota.", {"retry-after": "0.01"}),
        error(429, "You exceeded your current quota.", {"retry-after-ms": "5"}, code="insufficient_quota"),
        error(429, "You exceeded your current quota.", details=[{"retryDelay": "0.01s"}]),
        error(429, "You exceeded your current quota. Please retry in 0.01s."),
    ],
)
async def test_a_limit_that_says_when_to_come_back_is_waited_out_whatever_its_words(serve, limit):
    replies = [limit]
    _, llm = await serve(lambda request: replies.pop() if replies else Simulated(WORDS)(request), **UNPROBED)
    assert (await llm.generate("x")).text == "One two three four"


@pytest.fixture
def backoffs(monkeypatch):
    """The longest that each backoff could have lasted."""
    longest = []
    monkeypatch.setattr(random, "uniform", lambda low, high: longest.append(high) or 0)
    return longest


@pytest.mark.parametrize("strategy", ["sample", "entropy"])
@pytest.mark.parametrize("action", ["break", "error", "half an event", "end early"])
async def test_a_failure_inside_a_stream_backs_off_within_the_same_bound(serve, backoffs, action, strategy):
    simulated = Simulated(constant({"a": 1}))
    faulty = itertools.cycle([midway(action, 2), FAULTS[503]])
    settings = {"max_retries": 2, "retry_wait": 5, **UNPROBED}
    server, llm = await serve(lambda request: next(faulty)(simulated(request)), **settings)
    with pytest.raises(fp.BackendError, match="Gave up after 3 attempts") as caught:
        await llm.generate("x", strategy=strategy)
    assert (len(server.requests), backoffs, caught.value.partial.text) == (3, [5, 10], "aa")


async def test_a_proxy_that_cuts_every_long_stream_is_no_outage(serve):
    simulated = Simulated(constant({"a": 1}))
    _, llm = await serve(lambda request: midway("break", 301)(simulated(request)), max_retries=1, **UNPROBED)
    assert (await llm.generate("x", max_tokens=1000)).text == "a" * 1000


@pytest.mark.parametrize("strategy", ["sample", "entropy", "diverse", "vote", "best_of", "tree"])
@pytest.mark.parametrize("limit", [{"max_requests": 3}, {"max_billed_tokens": 40}, {"deadline": 0.4}])
async def test_a_limit_that_runs_out_during_an_outage_does_not_hide_it(serve, strategy, limit):
    # A stream that ends early has been billed for its prompt, so retries use up every kind of limit.
    _, llm = await serve(lambda _: streamed(), max_retries=10_000, **UNPROBED)
    with pytest.raises(fp.BackendError, match=r"before its finish reason.*(budget|deadline) ran out"):
        await llm.generate("x", strategy=strategy, n=2, max_tokens=4, **limit)


async def test_an_outage_after_some_text_is_an_error_that_has_the_text(serve):
    replies = [streamed(chunk("One"), done=False)]
    _, llm = await serve(lambda _: replies.pop() if replies else error(503, "busy"), **UNPROBED)
    with pytest.raises(fp.BackendError, match="503: busy") as caught:
        await llm.generate("x", max_requests=4)
    assert (caught.value.status, caught.value.partial.text) == (503, "One")


async def test_a_budget_that_runs_out_after_a_fault_has_passed_is_no_error(serve):
    replies, simulated = [error(503, "busy")], Simulated(constant({"a": 1}))
    _, llm = await serve(lambda it: replies.pop() if replies else simulated(it), draft_length=1, **UNPROBED)
    (sample,) = (await llm.generate("x", strategy="entropy", max_requests=3)).samples
    assert (sample.text, sample.finish_reason) == ("aa", "budget")


async def test_a_deadline_that_passes_without_a_token_is_an_error(serve):
    _, llm = await serve(Simulated(WORDS, first_token_seconds=60), **UNPROBED)
    with pytest.raises(fp.BackendError, match="deadline passed before the backend sent a token"):
        await llm.generate("x", deadline=0.1)


@pytest.mark.parametrize("strategy", ["vote", "best_of"])
async def test_a_search_that_loses_branches_to_an_outage_does_not_hide_it(serve, strategy):
    replies = [Simulated(WORDS)]
    _, llm = await serve(
        lambda request: replies.pop()(request) if replies else error(503, "busy"), **UNPROBED
    )
    with pytest.raises(fp.BackendError, match="503: busy"):
        await llm.generate("x", strategy=strategy, max_requests=12)


async def test_retries_that_leave_room_only_for_a_dropped_first_try_are_an_error(serve):
    replies = [error(503, "busy")] * 4
    _, llm = await serve(lambda request: replies.pop() if replies else Simulated(WORDS)(request), **UNPROBED)
    with pytest.raises(fp.BackendError, match="503: busy"):
        await llm.generate("x", strategy="entropy", tools=[WEATHER], max_requests=5)


async def test_a_call_that_waits_for_its_turn_during_an_outage_names_the_fault(serve):
    _, llm = await serve(lambda _: error(503, "busy"), requests_per_minute=1, max_retries=0, **UNPROBED)
    with pytest.raises(fp.BackendError, match="Gave up"):
        await llm.generate("x")
    with pytest.raises(fp.BackendError, match=r"deadline passed.*503: busy"):
        await llm.generate("x", deadline=0.05)


@pytest.mark.parametrize(
    "fault",
    [
        error(500, "Context size has been exceeded."),  # llama.cpp, while its shared cache is full
        error(503, "Too many tokens in flight"),
        Reply(b"", headers={"content-type": "application/json"}),
        Reply(
            b'data: {"choices": [{"delta": {"content": "x"}', headers={"content-type": "text/event-stream"}
        ),
    ],
    ids=["full cache", "busy", "empty body", "cut at a brace"],
)
async def test_a_passing_fault_that_looks_like_a_lasting_one_is_retried(serve, fault):
    replies = [fault, None]
    simulated = Simulated(WORDS)
    _, llm = await serve(
        lambda request: (replies and replies.pop()) or simulated(request), draft_length=1, **UNPROBED
    )
    (sample,) = (await llm.generate("x", strategy="entropy")).samples
    assert (sample.text, sample.finish_reason, replies) == ("One two three four", "stop", [])


@pytest.mark.parametrize(
    ("stated", "seconds"), [("800ms", 0.8), ("1m30.5s", 90.5), ("20 seconds", 20), ("2 minutes", 120)]
)
def test_a_wait_that_is_stated_in_the_body(stated, seconds):
    body = f"You exceeded your current quota. Please retry in {stated}."
    assert errors.error_from_response("url", 429, body, {}).wait == seconds


async def test_a_deadline_that_passes_while_connecting_names_the_fault(serve):
    _, llm = await serve(lambda _: error(503, "loading"), max_retries=10_000)
    with pytest.raises(fp.BackendError, match=r"deadline passed.*503: loading"):
        await llm.generate("x", deadline=0.5)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_api_does_not_answer_200_to_an_outage(serve, stream):
    _, llm = await serve(lambda _: error(503, "busy"), max_requests=3, **UNPROBED)
    with pytest.raises(openai.APIStatusError, match="503: busy") as caught:
        await llm.openai().chat.completions.create(model="m", messages=QUESTION, stream=stream)
    assert caught.value.status_code == 502


async def test_a_batch_does_not_record_an_outage_as_a_finished_row(serve):
    _, llm = await serve(lambda _: error(503, "busy"), **UNPROBED)
    Path("prompts.txt").write_text("x\n")
    summary = await job.run(llm, Source(Path("prompts.txt")), Path("out.jsonl"), {"max_requests": 3})
    assert summary.failed == 1


@pytest.mark.parametrize(
    ("message", "codes"),
    [
        ("Failed to parse input at pos 0: One two \ufffd exceeded your quota", ("redrawn",)),
        ("The model produced output that does not match the expected Content-only format", ("redrawn",)),
        ("error parsing tool call: raw='{', err=unexpected end of JSON input", ("redrawn",)),
        ("out of memory", ()),
    ],
)
@pytest.mark.parametrize("is_midway", [False, True])
async def test_a_retry_is_noted_if_the_output_caused_the_fault(serve, message, codes, is_midway):
    simulated = Simulated(WORDS)
    broken = streamed(chunk("One", [entry("One", 0)]), {"error": {"message": message, "code": 500}})
    replies = [broken if is_midway else error(500, message)]
    _, llm = await serve(lambda request: replies.pop() if replies else simulated(request), **UNPROBED)
    result = await llm.generate("x")
    assert result.text == "One two three four"
    assert tuple(code for code in result.fidelity.codes if code != "text_prefill") == codes


async def test_an_error_midway_carries_the_text_so_far(serve):
    failing = {"error": {"message": "flagged", "code": 400}}
    _, llm = await serve(lambda _: streamed(chunk("One"), chunk(" two"), failing), **UNPROBED)
    with pytest.raises(fp.BackendError, match="failed midway: flagged") as caught:
        await llm.generate("x")
    assert caught.value.partial.text == "One two"


async def test_cancelling_closes_every_stream(serve):
    server, llm = await serve(Simulated(ToyModel.random(pieces="abcdefghij"), token_seconds=0.02), **UNPROBED)
    tasks = asyncio.all_tasks()
    call = asyncio.ensure_future(llm.generate("x", strategy=["diverse", "sample"], n=8))
    await eventually(lambda: server.open_streams == 8)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    await eventually(lambda: not server.connections)
    assert asyncio.all_tasks() == tasks


async def test_a_server_that_stalls_for_good_times_out(serve):
    simulated = Simulated(WORDS)

    def handler(request):
        return midway("stall", 3 if len(request.body["messages"]) == 1 else 0)(simulated(request))

    _, llm = await serve(handler, timeout=0.2, max_retries=1, **UNPROBED)
    with pytest.raises(fp.BackendError, match="timed out") as caught:
        await llm.generate("x")
    assert caught.value.partial.text == "One two"


async def test_keep_alives_do_not_hide_a_stall(serve):
    async def pings():
        for _ in range(1000):
            yield b": ping\n\n"
            await asyncio.sleep(0.01)

    _, llm = await serve(lambda _: Reply(pings()), timeout=0.1, max_retries=0, **UNPROBED)
    with pytest.raises(fp.BackendError, match="timed out"):
        await llm.generate("x")


async def test_an_unreachable_url_fails_at_once():
    with pytest.raises(fp.BackendError, match=r"Cannot reach http://127.0.0.1:\d+/v1.*server is up.$"):
        await fp.connect(f"http://127.0.0.1:{free_port()}").generate("x")


async def test_a_finished_reply_leaves_its_connection_for_the_next(serve):
    server, llm = await serve(Simulated(constant({"a": 1})), **UNPROBED)
    for _ in range(3):
        usage = (await llm.generate("x", max_tokens=4)).usage
    assert (server.accepted, usage.prompt_tokens, usage.estimated) == (1, 10, False)
