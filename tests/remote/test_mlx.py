"""A mock of the server of mlx-lm 0.32.2, after its source. The real one is too slow on a CPU for CI."""

import math
import random

import pytest
from transformers import AutoTokenizer

import forkpoint as fp
from tests.support.helpers import Avoid
from tests.support.http_server import Reply, streamed
from tests.support.real_servers import MODEL

pytestmark = pytest.mark.slow

# After the last word of the text, each next token as the vocabulary writes it.
NEXT = {
    "is": {"ĠParis": 0.6, "ĠRome": 0.3, "Ġhere": 0.1},
    "Paris": {"Ġnow": 0.5, "Ġtoday": 0.5},
    "today": {"Ġtoo": 1.0},
    "assistant": {"ĠParis": 0.9, "ĠRome": 0.1},
}


@pytest.fixture(scope="module")
def mlx():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def listed(name, probability):
        return {"id": tokenizer.convert_tokens_to_ids(name), "token": name, "logprob": math.log(probability)}

    def generate(text, body):
        rng, entries, reply = random.Random(body.get("seed")), [], ""
        while len(entries) < body["max_tokens"]:
            row = NEXT.get((text + reply).split()[-1], {"<|im_end|>": 1.0})
            greedy = max(reversed(row), key=row.get)  # it breaks a tie by its own, finer, values
            name = rng.choices(list(row), row.values())[0] if body["temperature"] else greedy
            window = [listed(*pair) for pair in reversed(row.items())]  # in no particular order
            if body.get("top_logprobs", -1) > 0:
                entries.append({**window[0], "top_logprobs": window})
            else:
                entries.append({key: listed(name, row[name])[key] for key in ("id", "logprob")})
            if name == "<|im_end|>":
                return reply.lstrip(" "), entries, "stop"
            reply += name.replace("Ġ", " ")
        return reply.lstrip(" "), entries, "length"

    def handler(request):
        body = request.body
        if request.path == "/v1/models":
            return Reply({"data": [{"id": "m", "object": "model", "created": 1}]})
        if request.method == "GET":
            return Reply(b"Not Found", 404)
        if not isinstance(body.get("logprobs", False), bool):
            return Reply({"error": "logprobs must be of type bool"}, 400)
        if body.get("top_logprobs", -1) > 11:
            return Reply({"error": "top_logprobs must be at most 11"}, 400)
        text, entries, finish = generate(body.get("prompt", "assistant"), body)
        said = {"text": text} if "prompt" in body else {"message": {"content": text}}
        choice = {**said, "finish_reason": finish}
        if body.get("stream"):
            return streamed({"choices": [choice]})
        usage = {"prompt_tokens": 5, "completion_tokens": len(entries)}
        return Reply({"choices": [{**choice, "logprobs": {"content": entries}}], "usage": usage})

    return handler


@pytest.mark.parametrize("dialect", [None, "mlx"])
async def test_rules_run_on_whole_completions_with_11_ranks(serve, mlx, dialect):
    server, llm = await serve(mlx, tokenizer=MODEL, dialect=dialect)
    second_best = [{"name": "xtc", "threshold": 0.2, "probability": 1}, "greedy"]
    result = await llm.generate(raw="It is", strategy=second_best)
    assert result.text == " Rome"
    assert result.samples[0].tokens[0].logprob == pytest.approx(math.log(0.3))
    assert (server.bodies[-1]["top_logprobs"], "stream" in server.bodies[-1]) == (11, False)


async def test_a_sampled_token_is_read_by_its_id_and_keeps_its_space(serve, mlx):
    _, llm = await serve(mlx, tokenizer=MODEL)
    result = await llm.generate(raw="It is", n=20, max_tokens=1, seed=0)
    drawn = {(sample.text, round(math.exp(sample.tokens[0].logprob), 3)) for sample in result.samples}
    assert drawn == {(" Paris", 0.6), (" Rome", 0.3), (" here", 0.1)}


async def test_a_ban_fetches_the_window_that_a_sampled_reply_lacks(serve, mlx):
    _, llm = await serve(mlx, tokenizer=MODEL, dialect="mlx")
    result = await llm.generate(raw="It is", strategy=Avoid("Paris"), n=12, seed=0)
    assert {sample.text for sample in result.samples} == {" Rome", " here"}


async def test_no_window_is_trusted_after_a_tie(serve, mlx):
    _, llm = await serve(mlx, tokenizer=MODEL, dialect="mlx")
    result = await llm.generate(raw="It is", strategy="greedy", top_logprobs=2)
    assert (result.text, result.usage.requests) == (" Paris now", 2)


@pytest.mark.parametrize("dialect", [None, "mlx"])
async def test_without_a_tokenizer_it_samples_and_says_what_rules_need(serve, mlx, dialect):
    _, llm = await serve(mlx, dialect=dialect)
    assert (await llm.generate("x", max_tokens=1, temperature=0)).text == "Paris"
    with pytest.raises(fp.CapabilityError, match=r"needs logprobs and prefill.*[Ss]et tokenizer"):
        await llm.generate("x", strategy="entropy")
