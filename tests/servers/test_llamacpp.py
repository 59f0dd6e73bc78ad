"""A real llama-server with SmolLM2-135M."""

import asyncio
import math

import httpx
import pytest

import forkpoint as fp
from forkpoint.testing import check_backend
from tests.support.helpers import Avoid, Insert, RewindOnce, read
from tests.support.real_servers import MODEL, llama_server

pytestmark = pytest.mark.slow

STORY = "Tell me a story about a lighthouse."
MIXED = " café 你好 🐉"


@pytest.fixture
async def llm(llama_url):
    async with fp.connect(llama_url) as llm:
        yield llm


async def post(url, path, **body):
    async with httpx.AsyncClient(base_url=url.removesuffix("/v1"), timeout=60) as client:
        return (await client.post(path, json=body)).json()


@pytest.mark.parametrize("dialect", [None, "generic"])
async def test_conformance(llama_url, dialect):
    async with fp.connect(llama_url, dialect=dialect) as llm:
        await check_backend(llm.backend)
        assert (await llm.backend.describe())["dialect"].startswith(dialect or "llamacpp")


async def test_greedy_is_the_servers_own(llm, llama_url):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    own = await post(llama_url, "/v1/chat/completions", messages=messages, temperature=0, max_tokens=7)
    result = await llm.generate(messages, strategy="greedy", max_tokens=7, strict=True)
    assert result.text == own["choices"][0]["message"]["content"] == "The capital of France is Paris."
    assert (result.usage.requests, result.usage.prompt_tokens) == (1, own["usage"]["prompt_tokens"])


@pytest.mark.parametrize("prefill", ["", "Once upon a"])
async def test_diverse_gives_eight_first_tokens_none_doubled_or_lost(llm, llama_url, prefill):
    result = await llm.generate(STORY, strategy="diverse", prefill=prefill, max_tokens=6, seed=0, strict=True)
    assert len({sample.tokens[0].id for sample in result.samples}) == 8
    assert result.prompt_text.endswith("<|im_start|>assistant\n" + prefill)
    for sample in result.samples:
        ids = [token.id for token in sample.tokens if token.bytes]
        assert (await post(llama_url, "/detokenize", tokens=ids))["content"] == sample.text
        assert ids[0] != ids[1]


async def test_creative_streams_and_never_takes_text_back(llm):
    chunks, result = await read(llm.stream(STORY, strategy="creative", max_tokens=40, seed=0))
    assert "".join(chunks) == result.text
    assert len(chunks) > 5
    assert result.usage.rewinds > 0


@pytest.mark.parametrize("dialect", [None, "generic"])
@pytest.mark.parametrize("strategy", ["greedy", ["entropy", "greedy"], [RewindOnce(7, to=3), "greedy"]])
async def test_emoji_chinese_and_accents_come_through_whole(llama_url, dialect, strategy):
    async with fp.connect(llama_url, dialect=dialect, draft_length=3) as llm:
        chunks, _ = await read(
            llm.stream("Repeat.", prefill=(MIXED * 6).strip(), strategy=strategy, max_tokens=20)
        )
    assert "".join(chunks).startswith(MIXED * 2)


async def test_records_hold_the_ids_that_the_stream_hides(llm, llama_url):
    own = await post(
        llama_url, "/completion", prompt=MIXED * 6, n_predict=18, temperature=0, return_tokens=True
    )
    result = await llm.generate(raw=MIXED * 6, strategy="greedy", max_tokens=18)
    (record,) = result.to_experiences()
    sampled = record.tokens[record.prompt_length :].tolist()
    assert sampled == own["tokens"][: len(sampled)]
    assert len(sampled) > 15
    assert 0 < record.logprob_mask.sum() < len(sampled)
    assert (record.action_mask == record.logprob_mask).all()
    assert result.usage.requests == 1


async def test_a_hidden_window_is_fetched_when_a_rule_needs_it(llm):
    result = await llm.generate(raw=" 🐉" * 6, strategy=[Avoid("🐉"), "greedy"], max_tokens=4)
    assert "🐉" not in result.text
    assert result.usage.rewinds > 0


async def test_inserted_text_is_tokenized_by_the_server(llm):
    result = await llm.generate(STORY, strategy=[Insert("Wait 🐉"), "greedy"], max_tokens=8)
    assert result.text.startswith("Wait 🐉")
    assert [token.origin for token in result.samples[0].tokens[:5]] == ["inserted"] * 4 + ["sampled"]


async def test_both_end_of_text_tokens_are_known(llm):
    await llm.generate("Hi", max_tokens=1)
    route = (await llm.backend._server()).route
    assert {0, 2} <= set(route._vocabulary.end_ids)


async def test_the_servers_draws_follow_the_q_that_verification_assumes(llm):
    sampling = {"temperature": 2.0, "top_k": 3}
    result = await llm.generate(raw="The", n=300, max_tokens=1, top_logprobs=3, seed=0, **sampling)
    tokens = [sample.tokens[0] for sample in result.samples]
    q = {token.id: math.exp(token.behavior_logprob) for token in tokens}
    assert sum(q.values()) == pytest.approx(1, abs=0.05)
    assert all(sum(it.id == id for it in tokens) / 300 == pytest.approx(p, abs=0.09) for id, p in q.items())


async def test_drafts_stay_in_the_slot_that_has_their_cache(llm):
    result = await llm.generate("Describe a harbour at dawn.", strategy="creative", max_tokens=20, seed=0)
    uncached = result.usage.prompt_tokens - result.usage.cached_tokens
    assert result.usage.requests > 5
    assert uncached <= len(result.prompt_ids) + 3 * result.usage.requests


async def test_more_sequences_than_slots_do_not_evict_each_other(llm):
    prompts = [f"{number} is my number. Tell me a long story about it, please." for number in range(14)]
    results = await asyncio.gather(
        *(
            llm.generate(text, strategy="creative", max_tokens=10, seed=len(text) + index)
            for index, text in enumerate(prompts)
        )
    )
    uncached = sum(result.usage.prompt_tokens - result.usage.cached_tokens for result in results)
    once_each = sum(len(result.prompt_ids) + 2 * result.usage.requests for result in results)
    assert uncached <= once_each


@pytest.mark.parametrize("text", ["Name a tree.", " Name a tree. ", "user"])
async def test_a_guessed_prompt_has_the_servers_own_ids(llm, llama_url, text):
    for prompt in ("Hello", text, text):
        result = await llm.generate(prompt, prefill="An", max_tokens=1)
    rendered = await post(llama_url, "/apply-template", messages=[{"role": "user", "content": text}])
    encoded = await post(llama_url, "/tokenize", content=rendered["prompt"] + "An")
    assert list(result.prompt_ids) == encoded["tokens"]


async def test_a_prompt_that_is_too_long(llm):
    with pytest.raises(fp.ContextLengthError, match="context of 2048") as caught:
        await llm.generate("word " * 3000)
    assert caught.value.partial is None


async def test_a_key(llama_url):
    with llama_server("--api-key", "right-key") as url:
        async with fp.connect(url, api_key="right-key") as llm:
            assert (await llm.generate("Hi", max_tokens=2)).usage.kept_tokens == 2
        async with fp.connect(url, api_key="wrong-key") as llm:
            with pytest.raises(fp.BackendError, match=r"401.*Check the key"):
                await llm.generate("Hi")


async def test_a_name_that_it_does_not_have_is_not_recorded(llama_url, caplog):
    async with fp.connect(llama_url, model="typo") as llm:
        (record,) = (await llm.generate("Hi", max_tokens=2)).to_experiences()
    assert (record.weights.endswith("q8.gguf"), "stands in for typo" in caplog.text) == (True, True)


async def test_a_penalty_looks_at_the_whole_context(llm):
    # The server's own default looks back 64 tokens, which is not as far as "Paris".
    raw = "The capital of France is Paris." + " 1 2 3 4 5" * 10 + " The capital of France is"
    texts = []
    for penalty in (1, 5):
        strategy = {"name": "sample", "temperature": 0, "repetition_penalty": penalty}
        texts.append((await llm.generate(raw=raw, strategy=strategy, max_tokens=1)).text)
    assert [text == " Paris" for text in texts] == [True, False]


async def test_a_steered_reply_may_open_with_part_of_a_character(llm):
    # The first draft is a single token, for which the server then sends nothing.
    strategy = ["greedy", {"name": "sample", "temperature": 0}]
    result = await llm.generate(raw=" café 你好 🐉" * 6 + " café 你好", strategy=strategy, max_tokens=6)
    assert result.text.startswith(" 🐉")


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "top_k": 5}])
async def test_an_episode_fetches_the_logprobs_inside_a_character(llm, options):
    shown = [{"role": "user", "content": "Repeat: 暴雪😱"}, {"role": "assistant", "content": "暴雪😱"}] * 2
    options = {"max_tokens": 6, "seed": 1, "sampling_mask": True, **options}
    (plain,) = (await llm.generate(shown[:3], **options)).to_experiences()
    assert (plain.action_mask.all(), plain.fidelity.codes) == (False, ("incomplete_record",))

    episode = llm.episode(shown[:3], **options)
    await episode.generate()
    (record,) = episode.to_experiences()
    assert (record.action_mask & record.behavior_mask & record.sampling_mask.known).all()
    assert record.fidelity.exact
    async with fp.connect(f"local:{MODEL}") as local:
        expected = (await local.score(record.tokens))[record.prompt_length - 1 :]
    assert record.logprobs == pytest.approx(expected, abs=0.35)  # the server's weights have 8 bits
