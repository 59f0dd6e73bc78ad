"""TGI needs a GPU, so this is a mock. It refuses what `router/src/validation.rs` refuses."""

import pytest

import forkpoint as fp
from forkpoint.testing import ToyModel
from tests.support.http_server import Reply, streamed
from tests.support.simulated import Simulated, chunk

WORDS = ToyModel.script("One", " two", " three")


def invalid(reason):
    return Reply({"error": f"Input validation error: {reason}", "error_type": "validation"}, 422)


def tgi(reply):
    def handler(request):
        body = request.body
        if request.method == "GET":
            return Simulated(WORDS)(request)
        if not 0 < body.get("top_p", 0.5) < 1:
            return invalid("`top_p` must be > 0.0 and < 1.0")
        if body.get("top_logprobs", 0) > 5:
            return invalid(f"`top_n_tokens` must be >= 0 and <= 5. Given: {body['top_logprobs']}")
        if body["max_tokens"] > 4096:
            return invalid("`inputs` tokens + `max_new_tokens` must be <= 4096.")
        return reply(request)

    return handler


@pytest.mark.parametrize("strategy", ["sample", "greedy", "entropy", "diverse"])
async def test_a_refused_neutral_field_is_left_out_from_then_on(serve, strategy):
    server, llm = await serve(tgi(Simulated(WORDS, tempered=True)))
    result = await llm.generate("x", strategy=strategy, n=2)
    assert [sample.text for sample in result.samples] == ["One two three"] * 2
    assert "unknown_sampler" in result.fidelity.codes

    server.requests.clear()
    await llm.generate("x", strategy=strategy, n=2)
    assert server.bodies
    assert 1 not in [body.get("top_p") for body in server.bodies]


async def test_a_value_that_the_caller_chose_is_still_sent(serve):
    server, llm = await serve(tgi(Simulated(WORDS)))
    await llm.generate("x")
    await llm.generate("x", top_p=0.5)
    drafts = [body for body in server.bodies if body["messages"][0]["content"] == "x"]
    assert [body.get("top_p") for body in drafts] == [1, None, 0.5]


async def test_a_refusal_of_such_a_value_is_an_error(serve):
    server, llm = await serve(lambda _: invalid("`top_p` is too low"), model="m", dialect="generic")
    with pytest.raises(fp.BackendError, match="too low"):
        await llm.generate("x", top_p=0.5, logprobs=False)
    assert {body["top_p"] for body in server.bodies if body["messages"][0]["content"] == "x"} == {0.5}


@pytest.mark.parametrize("reason", ["eos_token", "stop_sequence"])
async def test_its_finish_reasons(serve, reason):
    _, llm = await serve(tgi(lambda _: streamed(chunk("Hi"), chunk(finish=reason))))
    (sample,) = (await llm.generate("x")).samples
    assert (sample.text, sample.finish_reason) == ("Hi", "stop")


async def test_its_wording_of_a_full_context(serve):
    _, llm = await serve(tgi(Simulated(WORDS)))
    with pytest.raises(fp.ContextLengthError):
        await llm.generate("x", max_tokens=5000)
