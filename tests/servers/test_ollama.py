"""A real Ollama with SmolLM2-135M, under a template that continues a prefill and one that does not."""

import pytest

import forkpoint as fp
from forkpoint.testing import check_backend
from tests.support.helpers import RewindOnce

MIXED = " café 你好 🐉"


@pytest.mark.parametrize(
    ("model", "dialect"), [("closing", None), ("continuing", None), ("continuing", "generic")]
)
async def test_conformance(ollama_url, model, dialect):
    async with fp.connect(ollama_url, model=model, dialect=dialect) as llm:
        await check_backend(llm.backend)
        assert (await llm.backend.describe())["dialect"].startswith(dialect or "ollama")


async def test_the_probe_sees_that_the_chat_route_drops_a_prefill(ollama_url):
    async with fp.connect(ollama_url, model="closing", dialect={"route": "chat"}) as llm:
        with pytest.raises(fp.CapabilityError, match=r"finished turn.*template that leaves"):
            await llm.generate("Hi", strategy="entropy")


async def test_n_samples_though_it_ignores_n(ollama_url):
    async with fp.connect(ollama_url, model="closing") as llm:
        result = await llm.generate("Tell a story.", n=4, max_tokens=8, seed=0)
    assert (len({sample.text for sample in result.samples}), result.usage.requests) == (4, 4)


async def test_its_default_top_k_and_penalty_are_switched_off(ollama_url):
    async with fp.connect(ollama_url, model="closing") as llm:
        greedy = await llm.generate(
            raw="1 + 1 = 2. 1 + 1 = 2. 1", strategy="greedy", max_tokens=12, top_logprobs=1
        )
        hot = await llm.generate(raw="The", temperature=50, n=60, max_tokens=1, seed=0)
    assert all(token.logprob == token.top_logprobs[0][1] for token in greedy.samples[0].tokens)
    assert len({sample.text for sample in hot.samples}) > 40


@pytest.mark.parametrize("strategy", ["greedy", ["entropy", "greedy"], [RewindOnce(7, to=3), "greedy"]])
async def test_split_characters_come_through_whole(ollama_url, strategy):
    async with fp.connect(ollama_url, model="closing", draft_length=3) as llm:
        result = await llm.generate(raw=MIXED * 6, strategy=strategy, max_tokens=20, seed=0)
    assert result.text.startswith(MIXED * 2)


async def test_a_long_prompt_is_refused_not_cut(ollama_url):
    async with fp.connect(ollama_url, model="closing") as llm:
        with pytest.raises(fp.ContextLengthError):
            await llm.generate("word " * 1500, max_tokens=2)


async def test_a_wrong_model_name(ollama_url):
    async with fp.connect(ollama_url, model="absent") as llm:
        with pytest.raises(fp.BackendError, match=r"absent.*model's name"):
            await llm.generate("Hi")


@pytest.mark.parametrize("path", ["", "/api", "/api/chat"])
async def test_the_url_of_its_own_routes_will_do(ollama_url, path):
    async with fp.connect(ollama_url.replace("/v1", path), model="closing") as llm:
        assert (await llm.backend.describe())["dialect"].startswith("ollama")
