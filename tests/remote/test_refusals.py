"""What a refusal teaches stays in its call until it is proved, and only a passing failure is retried."""

import asyncio
import ssl

import httpcore
import pytest

import forkpoint as fp
from forkpoint.backends.remote.http.concurrency import ConcurrencyLimit
from forkpoint.backends.remote.http.errors import ServerFullError
from forkpoint.testing import ToyModel
from tests.support.http_server import HangUp, Reply, event, streamed
from tests.support.id_server import IdServer
from tests.support.simulated import UNPROBED, chunk, entry, error

OPENAI = {"model": "m", "dialect": "openai", "probe": False}


def fine():
    return streamed(chunk("Fine."), chunk(finish="stop"))


async def test_an_error_about_a_tools_parameter_takes_no_setting_away(serve):
    message = (
        "Invalid schema for function 'heat': in ('properties', 'temperature'), 'oneOf' is not permitted."
    )
    server, llm = await serve(lambda it: error(400, message) if "tools" in it.body else fine(), **OPENAI)
    parameters = {"type": "object", "properties": {"temperature": {"type": "number"}}}
    with pytest.raises(fp.BackendError, match="Invalid schema"):
        await llm.generate(
            "x",
            strategy="greedy",
            tools=[{"type": "function", "function": {"name": "heat", "parameters": parameters}}],
        )
    await llm.generate("x", strategy="greedy")
    assert [body["temperature"] for body in server.bodies] == [0, 0]


async def test_a_correction_that_did_not_help_is_forgotten(serve):
    def handler(request):
        text = request.body["messages"][0]["content"]
        return fine() if text == "x" else error(400, f"This text is not allowed: {text}")

    server, llm = await serve(handler, **OPENAI)
    with pytest.raises(fp.BackendError, match="not allowed"):
        await llm.generate("What is the temperature?", strategy="greedy")
    assert "temperature" not in server.bodies[-1]
    assert (await llm.generate("x", strategy="greedy")).fidelity.exact
    assert server.bodies[-1]["temperature"] == 0


@pytest.mark.parametrize("refused", ["max_completion_tokens", "stream_options", "seed"])
async def test_a_correction_that_helped_serves_later_calls(serve, refused):
    def handler(request):
        fault = {"type": "extra_forbidden", "loc": ["body", refused], "input": "temperature"}
        return Reply({"detail": [fault]}, 422) if refused in request.body else fine()

    server, llm = await serve(handler, **{**OPENAI, "dialect": "azure"})
    assert [(await llm.generate("x", strategy="greedy")).usage.requests for _ in range(2)] == [2, 1]
    body = server.bodies[-1]
    assert (body["temperature"], len({"max_tokens", "max_completion_tokens"} & body.keys())) == (0, 1)


async def test_a_server_that_refuses_both_length_fields_is_asked_twice(serve):
    refusal = "Unsupported parameter: neither max_tokens nor max_completion_tokens"
    server, llm = await serve(lambda _: error(400, refusal), **OPENAI)
    with pytest.raises(fp.BackendError, match="neither"):
        await llm.generate("x")
    assert len(server.bodies) == 2


async def test_credit_that_is_held_for_open_requests_is_waited_for(serve):
    replies = iter([error(402, "in_flight_budget_exhausted", {"retry-after": "0.01"}), fine()])
    _, llm = await serve(lambda _: next(replies), **UNPROBED)
    assert (await llm.generate("x")).text == "Fine."


async def test_a_schedulers_refusal_in_a_stream_is_final_and_keeps_its_message(serve):
    reason = {"type": "abort", "status_code": 400, "message": "No such session"}
    refuse = lambda _: streamed({"meta_info": {"finish_reason": reason}})  # noqa: E731
    _, llm = await serve(IdServer(ToyModel.script("a"), "sglang", refuse=refuse), probe=False)
    with pytest.raises(fp.BackendError, match=r"No such session\.$"):
        await llm.generate("x")


async def test_groq_says_why_it_stopped_a_stream(serve):
    _, llm = await serve(
        lambda _: streamed({"x_groq": {"error": "over capacity"}}), max_retries=1, **UNPROBED
    )
    with pytest.raises(fp.BackendError, match=r"over capacity.*Gave up after 2"):
        await llm.generate("x")


async def test_an_error_of_ssl_that_httpcore_lets_through_is_retried(serve, monkeypatch):
    faults = [ssl.SSLError("bad record mac")]
    send = httpcore.AsyncConnectionPool.handle_async_request

    async def damaged(pool, request):
        if faults:
            raise faults.pop()
        return await send(pool, request)

    monkeypatch.setattr(httpcore.AsyncConnectionPool, "handle_async_request", damaged)
    _, llm = await serve(lambda _: fine(), **UNPROBED)
    assert ((await llm.generate("x")).text, faults) == ("Fine.", [])


async def test_concurrency_comes_down_until_the_server_has_room(serve):
    waiting = []

    async def handler(request):
        waiting.append(request)
        await asyncio.sleep(0.01)
        is_crowded = len(waiting) > 1
        await asyncio.sleep(0.01)
        waiting.remove(request)
        return error(500, "Context size has been exceeded.") if is_crowded else fine()

    _, llm = await serve(handler, retry_wait=0, max_retries=4, **UNPROBED)
    assert [sample.text for sample in (await llm.generate("x", n=4)).samples] == ["Fine."] * 4


async def test_concurrency_grows_back():
    concurrency = ConcurrencyLimit(4)
    with pytest.raises(ServerFullError):
        async with concurrency.slot():
            raise ServerFullError("full")
    assert concurrency.limit == 1
    for _ in range(64):
        async with concurrency.slot():
            pass
    assert concurrency.limit == 4


async def test_thinking_that_only_the_total_counts_is_billed(serve):
    usage = {"choices": [], "usage": {"prompt_tokens": 20, "completion_tokens": 2, "total_tokens": 622}}
    _, llm = await serve(lambda _: streamed(chunk("a"), chunk(finish="stop"), usage), **UNPROBED)
    assert (await llm.generate("x")).usage.billed_tokens == 622


async def test_a_logprob_that_speculative_decoding_made_up_is_not_recorded(serve):
    chunks = [chunk("a", [entry("a", -0.7)]), chunk("b", [entry("b", 0.0, top={})]), chunk(finish="length")]
    _, llm = await serve(lambda _: streamed(*chunks), **UNPROBED)
    assert [token.logprob for token in (await llm.generate("x", max_tokens=2)).samples[0].tokens] == [
        -0.7,
        None,
    ]


async def test_a_value_that_one_call_was_refused_does_not_take_the_setting_from_others(serve):
    def handler(request):
        is_too_hot = request.body.get("temperature", 1) > 1
        return error(400, "Unsupported value: 'temperature' must be <= 1, got 1.5") if is_too_hot else fine()

    server, llm = await serve(handler, **OPENAI)
    with pytest.raises(fp.BackendError, match="must be <= 1"):
        await llm.generate("x", temperature=1.5)
    await llm.generate("x", strategy="greedy")
    assert server.bodies[-1]["temperature"] == 0


async def test_a_broken_stream_does_not_lower_the_n_of_later_calls(serve):
    faults = [HangUp]

    async def choices(count):
        for index in range(count):
            if index == 1 and faults:
                raise faults.pop()
            for data in (chunk("a"), chunk(finish="stop")):
                yield event({**data, "choices": [{**data["choices"][0], "index": index}]})
        yield event(b"[DONE]")

    _, llm = await serve(lambda request: Reply(choices(request.body.get("n", 1))), **OPENAI)
    assert [(await llm.generate("x", n=8, logprobs=False)).usage.requests for _ in range(2)] == [2, 1]
