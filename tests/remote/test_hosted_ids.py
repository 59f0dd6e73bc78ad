"""Fireworks and Cerebras by token ids. The mocks take and give the fields of their SDKs' types."""

import math
import random

import pytest

import forkpoint as fp
from forkpoint.backends.templates import load_tokenizer
from tests.support.http_server import streamed
from tests.support.real_servers import MODEL
from tests.support.simulated import error

pytestmark = pytest.mark.slow

_BOTH = """model prompt logit_bias logprobs max_tokens n prompt_cache_key seed stream stream_options
temperature top_p"""
FIELDS = {
    "fireworks": {*_BOTH.split(), "min_p", "repetition_penalty", "top_k", "top_logprobs"},
    "cerebras": {*_BOTH.split(), "return_raw_tokens"},
}
ROWS = {"\n": {"A": 1.0}, "A": {" cat": 0.75, " dog": 0.25}}
"""What follows each token. After any other, the turn ends."""
END = "<|im_end|>"


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(MODEL)


def api(name, tokenizer, lists_end=True, shift=0):
    """`shift` makes it a server of another vocabulary."""

    def id_of(piece):
        (id,) = tokenizer.encode(piece, add_special_tokens=False)
        return id + shift

    def choice(piece, top, body):
        if name == "cerebras":
            listed = dict(list(top.items())[: body.get("logprobs")])
            logprobs = {"tokens": [piece], "token_logprobs": [top[piece]], "top_logprobs": [listed]}
            return {"tokens": [id_of(piece)], "logprobs": logprobs if "logprobs" in body else None}
        listed = [{"token": text, "logprob": value, "token_id": id_of(text)} for text, value in top.items()]
        drafted = {
            "token": piece,
            "logprob": top[piece],
            "token_id": id_of(piece),
            "bytes": list(piece.encode()),
        }
        content = [{**drafted, "top_logprobs": listed[: body["top_logprobs"]]}]
        return {"text": "" if piece == END else piece, "logprobs": {"content": content}}

    def handler(request):
        body = request.body
        if request.path != "/v1/completions" or body.keys() - FIELDS[name]:
            return error(400, f"Extra inputs are not permitted: {body.keys() - FIELDS[name]}")
        rng = random.Random(body["seed"])
        events = []
        for index in range(body.get("n", 1)):
            piece = tokenizer.decode(body["prompt"][-1:])
            while piece != END:
                row = ROWS.get(piece, {END: 1.0})
                (piece,) = rng.choices(list(row), list(row.values()))
                if piece != END or lists_end:
                    top = {text: math.log(probability) for text, probability in row.items()}
                    events.append({"choices": [{"index": index, **choice(piece, top, body)}]})
            events.append({"choices": [{"index": index, "text": "", "finish_reason": "stop"}]})
        return streamed(*events)

    return handler


@pytest.mark.parametrize("name", FIELDS)
async def test_it_resumes_by_ids_and_gives_records(serve, tokenizer, name):
    server, llm = await serve(api(name, tokenizer), model="m", dialect=name, tokenizer=MODEL, probe=False)
    result = await llm.generate("Q", strategy={"name": "ban", "phrases": "cat"}, n=4, seed=0)
    messages = [{"role": "user", "content": "Q"}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert result.usage.rewinds > 0
    assert server.bodies[-1]["prompt"] == tokenizer.encode(f"{text}A dog")
    # Cerebras does not say which samplers it applies.
    assert result.fidelity.codes == (() if name == "fireworks" else ("unknown_sampler",))
    for record in result.to_experiences():
        assert record.tokens.tolist() == tokenizer.encode(f"{text}A dog{END}")
        assert record.logprobs.tolist() == pytest.approx([0, math.log(0.25), 0])


@pytest.mark.parametrize("name", FIELDS)
async def test_plain_samples_share_a_request_and_an_unlisted_end_is_not_trained_on(serve, tokenizer, name):
    handler = api(name, tokenizer, lists_end=False)
    _, llm = await serve(handler, model="m", dialect=name, tokenizer=MODEL, probe=False)
    result = await llm.generate(token_ids=tokenizer.encode("Q\n"), n=3)
    assert result.usage.requests == 1
    assert [record.action_mask.tolist() for record in result.to_experiences()] == [[True, True, False]] * 3


async def test_cerebras_logprobs_under_a_temperature_do_not_pass_for_raw(serve, tokenizer):
    _, llm = await serve(
        api("cerebras", tokenizer), model="m", dialect="cerebras", tokenizer=MODEL, probe=False
    )
    result = await llm.generate("Q", temperature=0.5)
    assert {token.logprob for token in result.samples[0].tokens} == {None}


@pytest.mark.parametrize("name", FIELDS)
async def test_another_models_tokenizer_is_found_out(serve, tokenizer, name):
    _, llm = await serve(api(name, tokenizer, shift=1), model="m", dialect=name, tokenizer=MODEL)
    with pytest.raises(fp.ConfigError, match="Set tokenizer to that of the model"):
        await llm.generate("Q")
