"""Completions through the official client, in process and over a socket."""

import math

import openai
import pytest
from openai.types import Completion

import forkpoint as fp
from forkpoint.backends.local import LocalBackend
from forkpoint.testing import END, ToyModel
from tests.support.helpers import table, toy
from tests.support.http_server import Reply, streamed
from tests.support.sglang import sglang
from tests.support.simulated import UNPROBED, Simulated
from tests.support.tiny_models import byte_tokenizer, fresh_logprobs, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

AB = table({"": {"a": 0.7, "b": 0.3}, "a": {"c": 0.6, END: 0.4}})


async def test_text_with_logprobs(face):
    reply = await (await face(toy(AB))).completions.create(
        model="any", prompt="x y", temperature=0, logprobs=2
    )
    (choice,) = Completion.model_validate(reply.to_dict()).choices
    assert (choice.text, choice.finish_reason, reply.usage.prompt_tokens) == ("ac", "stop", 2)
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (["a", "c"], [0, 1])
    assert choice.logprobs.top_logprobs[1] == pytest.approx(
        {"c": math.log(0.6), "<|endoftext|>": math.log(0.4)}
    )


@pytest.mark.parametrize("prompt", [["x", "y z"], [[1], [2, 3]]])
async def test_each_prompt_has_its_choices_streamed_or_not(face, prompt):
    client = await face(toy(AB))
    fields = {"model": "any", "prompt": prompt, "n": 2, "seed": 3, "stop": "c", "logprobs": 0}
    whole = await client.completions.create(**fields)
    assert ([choice.index for choice in whole.choices], whole.usage.prompt_tokens) == ([0, 1, 2, 3], 3)

    texts = [""] * 4
    stream = await client.completions.create(**fields, stream=True, stream_options={"include_usage": True})
    async for piece in stream:
        data = piece.to_dict()
        for choice in data["choices"]:
            texts[choice["index"]] += choice["text"]
            choice["finish_reason"] = choice["finish_reason"] or "stop"  # the type has no room for a null
        Completion.model_validate(data)
    assert (texts, piece.usage) == ([choice.text for choice in whole.choices], whole.usage)


@pytest.fixture(scope="module")
def network():
    return tiny_model(initializer_range=0.8)


@pytest.mark.parametrize("max_tokens", [0, 1])
async def test_echo_scores_the_prompt_as_an_evaluation_harness_reads_it(face, network, max_tokens):
    tokenizer = byte_tokenizer()
    prompts = [tokenizer.encode("Hé, you"), tokenizer.encode("A")]
    async with fp.connect(LocalBackend(network, tokenizer=tokenizer)) as llm:
        fields = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
        reply = await (await face(llm)).completions.create(model="any", prompt=prompts, **fields)
        await llm.backend.aclose()
    for ids, choice in zip(prompts, reply.choices, strict=True):
        expected = fresh_logprobs(network, ids)
        logprobs = choice.logprobs
        assert choice.text.startswith(tokenizer.decode(ids))
        assert len(logprobs.tokens) == len(logprobs.top_logprobs) == len(ids) + max_tokens
        assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
        for position in range(1, len(ids) + max_tokens):
            best = float(expected[position - 1].max())
            own = float(expected[position - 1, ids[position]]) if position < len(ids) else best
            assert logprobs.token_logprobs[position] == pytest.approx(own, abs=1e-3)
            assert max(logprobs.top_logprobs[position].values()) == pytest.approx(best, abs=1e-3)
        if max_tokens:  # a greedy token is told by the very same float
            assert logprobs.token_logprobs[-1] == max(logprobs.top_logprobs[-1].values())


async def test_echo_on_sglang(serve):
    listed = [None, [[-0.25, 7, None], [-0.5, 4, None]]]
    scores = {"input_token_logprobs": [[None, 1, None], [-0.5, 4, None]], "input_top_logprobs": listed}
    ended = {
        "completion_tokens": 1,
        "output_token_logprobs": [[-1.0, 0, None]],
        "finish_reason": {"type": "stop"},
    }
    replies = iter([streamed({"text": "", "meta_info": ended}), Reply({"meta_info": scores})])
    server, llm = await serve(sglang(generate=lambda: next(replies)), probe=False)
    fields = {"echo": True, "logprobs": 2, "max_tokens": 1}
    (choice,) = (await llm.openai().completions.create(model="any", prompt=[1, 4], **fields)).choices
    assert server.bodies[-1]["top_logprobs_num"] == 2
    assert choice.logprobs.token_logprobs == [None, -0.5, -1.0]  # the last is end-of-text
    assert choice.logprobs.top_logprobs[1] == {"!": -0.25, "Hi": -0.5}


async def test_a_suffix_becomes_the_models_own_prompt(face):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], special_tokens=True)
    network = tiny_model()
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    async with fp.connect(LocalBackend(network, tokenizer=tokenizer)) as llm:
        options = {"max_tokens": 6, "temperature": 0}
        expected = await llm.generate(raw="<|fim_prefix|>a{b}<|fim_suffix|>z<|fim_middle|>", **options)
        client = await face(llm)
        fields = {"model": "any", "prompt": "a{b}", "suffix": "z", **options}
        reply = await client.completions.create(**fields)
        as_chat = await client.post("/fim/completions", body=fields, cast_to=object)
        await llm.backend.aclose()
    assert reply.choices[0].text == as_chat["choices"][0]["message"]["content"] == expected.text
    assert reply.usage.prompt_tokens == len(expected.prompt_ids) == 8


async def test_a_suffix_is_refused_for_a_model_without_such_tokens(llama_url):
    async with fp.connect(llama_url) as llm:
        with pytest.raises(openai.BadRequestError, match="tokens to fill in the middle"):
            await llm.openai().completions.create(model="any", prompt="def f():", suffix="\n")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"echo": True, "logprobs": 1}, "cannot score given tokens"),
        ({"suffix": "z"}, "tokens to fill in the middle"),
        ({"max_tokens": 0}, "nothing to return"),
        ({"prompt": []}, "length >= 1"),
    ],
)
async def test_what_cannot_be_done_says_why(face, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        await (await face(toy(AB))).completions.create(**{"model": "any", "prompt": "x", **fields})


async def test_a_chat_route_takes_no_raw_text(serve):
    _, llm = await serve(Simulated(ToyModel.script("Hi")), **UNPROBED)
    with pytest.raises(openai.BadRequestError, match="takes no raw text"):
        await llm.openai().completions.create(model="any", prompt="x")


@pytest.mark.parametrize(
    ("prompt", "adds", "ignored"),
    [("x", True, None), ("x", False, ["add_special_tokens"]), ([1], False, None)],
)
async def test_text_without_special_tokens_is_reported_as_not_applied(prompt, adds, ignored):
    fields = {"prompt": prompt, "extra_body": {"add_special_tokens": adds}}
    reply = await toy(AB).openai().completions.create(model="any", **fields)
    assert reply.forkpoint.get("ignored_fields") == ignored


async def test_an_empty_reply_streams_the_logprob_of_its_one_token():
    stream = (
        await toy(table({})).openai().completions.create(model="any", prompt="x", logprobs=1, stream=True)
    )
    listed = [chunk.choices[0].logprobs async for chunk in stream]
    assert [logprobs.token_logprobs for logprobs in listed if logprobs] == [[0.0]]
