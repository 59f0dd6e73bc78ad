"""SGLang needs a GPU, so this is a mock of its routes, after the source of version 1.0.1."""

import math

import pytest

import forkpoint as fp
from tests.support.http_server import Reply, streamed

PIECES = [b"<|im_end|>", b"Q", b"~", b"\n", b"Hi", b" \xf0\x9f", b"\x98\x8a", b"!"]
OUTPUT, TEXTS = [4, 5, 6, 0], ["Hi", "", " 😊", ""]


# It rejects any other key in sampling_params, and ignores an unknown one beside it.
SAMPLING_PARAMS = {
    *("max_new_tokens", "sampling_seed", "temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"),
}


def refusal(message):
    return Reply({"object": "error", "message": message, "type": "BadRequestError", "code": 400}, 400)


def sglang(disjoint=False, generate=None, vocab_size=64, enforces_watermark=False):
    def events():
        for count in range(1, len(OUTPUT) + 1):
            shown = slice(count - 1 if disjoint else 0, count)
            meta = {
                "completion_tokens": count,
                "cached_tokens": 1,
                "finish_reason": {"type": "stop", "matched": 0} if count == len(OUTPUT) else None,
                "output_token_logprobs": [[-0.25, id, None] for id in OUTPUT[shown]],
                "output_top_logprobs": [[[-0.25, id, None], [-2.0, 7, None]] for id in OUTPUT[shown]],
            }
            yield {"text": "".join(TEXTS[shown]), "meta_info": meta}

    def handler(request):
        body = request.body
        match request.path:
            case "/v1/models":
                return Reply({"data": [{"id": "m", "owned_by": "sglang"}]})
            case "/tokenize":
                ids = [1, 3] if "messages" in body else [PIECES.index(it.encode()) for it in body["prompt"]]
                return Reply({"tokens": ids, "count": len(ids), "max_model_len": 64})
            case "/detokenize":
                assert body["skip_special_tokens"] is False
                if unknown := [id for id in body["tokens"] if id >= vocab_size]:
                    valid = f"valid range is [0, {vocab_size})."
                    return refusal(f"Invalid input: token id {unknown[0]} is out of vocabulary; {valid}")
                data = b"".join(PIECES[id] for id in body["tokens"] if id < len(PIECES))
                return Reply({"text": data.decode(errors="replace")})
        if unknown := body["sampling_params"].keys() - SAMPLING_PARAMS:
            return refusal(f"unknown field `{unknown.pop()}`")
        if enforces_watermark and body.get("watermark") == {"enabled": False}:
            return refusal(
                "request watermark enabled=false is not allowed when the server sets watermark enforce_all"
            )
        return generate() if generate else streamed(*events())

    return handler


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
