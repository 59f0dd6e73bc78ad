"""SGLang, on a mock."""

import math

import pytest

import forkpoint as fp
from tests.support.http_server import Reply, streamed
from tests.support.sglang import OUTPUT, PIECES, sglang


@pytest.mark.parametrize("vocab_size", [len(PIECES), 1000, 32768, 151936])
async def test_connecting_reads_the_vocabulary_up_to_its_last_id(serve, vocab_size):
    _, llm = await serve(sglang(vocab_size=vocab_size), probe=False)
    assert (await llm.generate("Q")).text == "Hi 😊"


async def test_scores(serve):
    meta = {"input_token_logprobs": [[None, 1, None], [-0.5, 4, None], [-2.0, 7, None]]}
    server, llm = await serve(sglang(generate=lambda: Reply({"meta_info": meta})), probe=False)
    assert (await llm.score([1, 4, 7])).tolist() == [-0.5, -2.0]
    assert server.bodies[-1]["logprob_start_len"] == 0
    with pytest.raises(fp.BackendError, match="scored 2 of 3"):
        await llm.score([1, 4, 7, 7])


@pytest.mark.parametrize("disjoint", [False, True])
async def test_request_and_reply(serve, disjoint):
    server, llm = await serve(sglang(disjoint), probe=False)
    result = await llm.generate("Q", prefill="!", max_tokens=8, top_logprobs=2)
    (record,) = result.to_experiences()
    assert (result.text, record.tokens.tolist(), result.usage.cached_tokens) == (
        "Hi 😊",
        [1, 3, 7, *OUTPUT],
        1,
    )
    assert record.logprobs.tolist() == [-0.25] * 4

    request = server.requests[-1]
    assert isinstance(request.body["sampling_params"].pop("sampling_seed"), int)
    samplers = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert request.body == {
        "input_ids": [1, 3, 7],
        "sampling_params": {**samplers, "max_new_tokens": 8},
        "return_logprob": True,
        "top_logprobs_num": 2,
        "stream": True,
        "watermark": {"enabled": False},
    }
    assert (request.path, len(request.headers["x-smg-routing-key"])) == ("/generate", 32)


@pytest.mark.parametrize(("enforced", "codes"), [(False, ()), (True, ("unknown_sampler",))])
async def test_a_watermark_is_switched_off_or_noted(serve, enforced, codes):
    _, llm = await serve(sglang(enforces_watermark=enforced), probe=False)
    result = await llm.generate("Q")
    assert (result.text, result.fidelity.codes) == ("Hi 😊", codes)


async def test_its_penalty_does_not_cover_the_prompt(serve):
    server, llm = await serve(sglang(), probe=False)
    result = await llm.generate("Q", strategy={"name": "sample", "repetition_penalty": 1.2})
    assert server.bodies[-1]["sampling_params"]["repetition_penalty"] == 1.2
    assert result.fidelity.codes == ("ignored_setting",)


async def test_its_logprobs_come_after_temperature(serve):
    server, llm = await serve(sglang(), probe=False)
    result = await llm.generate("Q", temperature=0.5)
    assert {(it.logprob, it.behavior_logprob) for it in result.samples[0].tokens} == {(None, -0.25)}
    with pytest.raises(fp.CapabilityError, match="sample at temperature 1"):
        result.to_experiences()

    steered = await llm.generate("Q", strategy="entropy", max_tokens=1)
    assert server.bodies[-1]["sampling_params"]["temperature"] == 1
    assert math.isfinite(steered.samples[0].tokens[0].logprob)


@pytest.mark.parametrize(
    ("generate", "kind", "message"),
    [
        (
            lambda: Reply({"object": "error", "message": "maximum context length", "code": 400}, 400),
            fp.ContextLengthError,
            "Shorten",
        ),
        (
            lambda: streamed({"error": {"message": "Bad ids", "code": 400}}),
            fp.BackendError,
            "midway: Bad ids",
        ),
        (
            lambda: streamed({"meta_info": {"finish_reason": {"type": "abort"}}}),
            fp.BackendError,
            "abort.*Gave up",
        ),
    ],
)
async def test_errors(serve, generate, kind, message):
    _, llm = await serve(sglang(generate=generate), probe=False, max_retries=0)
    with pytest.raises(kind, match=message):
        await llm.generate("Q")


@pytest.mark.parametrize(
    ("version", "weights"),
    [
        (lambda count: "default", "m"),
        (lambda count: "7", "m@7"),
        (lambda count: "7" if count < 3 else "8", "m@7+8"),
    ],
)
async def test_records_carry_the_version_of_the_weights(serve, version, weights):
    _, llm = await serve(sglang(version=version), probe=False)
    (record,) = (await llm.generate("Q")).to_experiences()
    assert (record.weights, "mixed_models" in record.fidelity.codes) == (weights, "+" in weights)
