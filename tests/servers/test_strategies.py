"""Every strategy on the real local model and on real llama.cpp."""

import re

import openai
import pytest

import forkpoint as fp
from forkpoint.client import specs
from forkpoint.strategies import Ban, Replace, Smc, Think
from tests.support.agents import served

pytestmark = pytest.mark.slow

CAPITAL = "What is the capital of France?"


@pytest.fixture(params=["llama_url", "local_backend"])
async def llm(request):
    async with fp.connect(request.getfixturevalue(request.param)) as client:
        yield client


@pytest.mark.parametrize("name", specs.names())
async def test_it_runs(llm, name):
    spec = {**specs.example(name), **({"width": 3} if "width" in specs.lookup(name).fields() else {})}
    stream = llm.stream("What is 2 + 3?", strategy=spec, n=2, max_tokens=6, seed=0)
    text = "".join([chunk.text async for chunk in stream if chunk.index == 0])
    assert text == stream.result.text != ""
    assert not {"fallback", "no_logprobs", "step_limit"} & set(stream.result.fidelity.codes)


async def test_ban_and_replace(llm):
    banned = await llm.generate(
        CAPITAL, strategy=["greedy", Ban(phrases=["paris", "capital of"])], max_tokens=20
    )
    assert not re.search("paris|capital of", banned.text, re.IGNORECASE)
    assert 0 < banned.usage.rewinds >= banned.usage.requests - 1
    replaced = await llm.generate(
        CAPITAL, strategy=["greedy", Replace(find="France", text="Italy")], max_tokens=10
    )
    assert "Italy is Rome" in replaced.text


async def test_think(llm):
    strategy = ["greedy", Think(min_tokens=12, max_tokens=16, conclusion="\nThe answer is")]
    (sample,) = (
        await llm.generate(CAPITAL, strategy=strategy, prefill="<think>\nFirst,", max_tokens=28)
    ).samples
    assert sample.text.startswith("The answer is")
    assert 12 <= sum(token.channel == "reasoning" for token in sample.tokens) <= 22
    assert "think>" not in sample.text + sample.reasoning


async def test_smc_keeps_a_constraint(llm):
    search = Smc(constraint=lambda text, _: all(len(word) < 5 for word in text.split()), width=8, block=4)
    result = await llm.generate("Describe the sea.", strategy=search, max_tokens=8, seed=0)
    assert max(map(len, result.text.split())) < 5


async def test_ban_through_the_server(llama_url):
    async with (
        fp.connect(llama_url) as llm,
        served(llm) as url,
        openai.AsyncOpenAI(base_url=url, api_key="x") as client,
    ):

        def ask(**ban):
            body = {"strategy": {"name": "ban", **ban}}
            messages = [{"role": "user", "content": CAPITAL}]
            return client.chat.completions.create(
                model="any", messages=messages, max_tokens=16, temperature=0, stream=True, extra_body=body
            )

        chunks = [chunk async for chunk in await ask(phrases=["Paris"])]
        assert "Paris" not in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert chunks[-1].forkpoint["usage"]["rewinds"] > 0
        for forbidden in ({"file": "phrases.txt"}, {"patterns": ["a+"]}):
            with pytest.raises(openai.BadRequestError, match="cannot set"):
                await ask(**forbidden)


@pytest.mark.parametrize("stop", ["<|im_start|>", "x<|im_start|>blue"])
async def test_a_stop_string_that_names_a_special_token(llm, stop):
    raw = "red fox<|im_start|>blue owl\n" * 5 + "red"
    (sample,) = (await llm.generate(raw=raw, strategy="greedy", max_tokens=12, stop=stop)).samples
    assert (sample.text, sample.finish_reason) == (" fo" if stop[0] == "x" else " fox", "stop")
