"""Episodes. The right logprobs are those of one forward pass over a record's ids."""

import asyncio
import math

import numpy as np
import pytest
import transformers

import forkpoint as fp
from forkpoint.backends.local import LocalBackend
from forkpoint.testing import ToyModel
from tests.support import real_servers
from tests.support.helpers import toy
from tests.support.tinker_server import KEY, TinkerService, tinker_server
from tests.support.tiny_models import fresh_logprobs, tiny_model

pytestmark = pytest.mark.slow

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Paris"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
QUESTION = [{"role": "user", "content": "Is it cold in Oslo?"}]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(real_servers.MODEL)


@pytest.fixture(scope="module")
def model(tokenizer):
    """Random, so that its tokens are seldom those that the tokenizer would cut their text into."""
    return tiny_model(vocab_size=len(tokenizer), eos_token_id=2, max_position_embeddings=2048)


@pytest.fixture
async def llm(model, tokenizer):
    backend = LocalBackend(model, tokenizer)
    yield fp.connect(backend, max_tokens=80)
    await backend.aclose()


async def play(episode, **options):
    """Two calls with their results, and an answer."""
    for degrees in ("-4 °C", "12 °C"):
        result = await episode.generate(tool_choice="get_weather", parallel_tool_calls=False)
        episode.add({"role": "tool", "tool_call_id": result.samples[0].tool_calls[0].id, "content": degrees})
    await episode.generate(tool_choice="none", max_tokens=6, **options)


def error_of(record, model):
    """The largest among the trained tokens' logprobs."""
    ids = record.tokens.tolist()
    start = record.prompt_length
    expected = fresh_logprobs(model, ids)[range(start - 1, len(ids) - 1), ids[start:]].numpy()
    return np.abs(expected - record.logprobs)[record.action_mask].max()


def trained(record):
    return record.tokens[record.prompt_length :][record.action_mask].tolist()


def drawn(episode):
    tokens = [token for result in episode.results for token in result.samples[0].tokens]
    return [token.id for token in tokens if token.origin in ("sampled", "chosen")]


@pytest.mark.parametrize("strategy", ["sample", "entropy", {"name": "ban", "phrases": ["the"]}, "diverse"])
async def test_three_turns_with_two_calls_are_one_record(llm, model, tokenizer, strategy):
    episode = llm.episode(QUESTION, tools=TOOLS, seed=1, strategy=strategy, n=1)
    await play(episode)
    (record,) = episode.to_experiences()
    assert error_of(record, model) < 1e-3
    assert trained(record) == drawn(episode)
    assert "°C" not in tokenizer.decode(trained(record))
    assert "-4 °C\n</tool_response><|im_end|>\n<|im_start|>assistant\n" in record.response_text
    assert [message["role"] for message in episode.messages] == [
        "user",
        *["assistant", "tool"] * 2,
        "assistant",
    ]


async def test_a_turn_that_was_cut_off_is_closed_by_masked_tokens(llm, model, tokenizer):
    episode = llm.episode("Hi", max_tokens=12, seed=0, system="Be brief.")
    first = await episode.generate()
    sampled = [token.id for token in first.samples[0].tokens]
    assert tokenizer.encode(first.text) != sampled
    episode.add("Go on.")
    await episode.generate(prefill="Well")
    (record,) = episode.to_experiences()
    response = record.tokens[record.prompt_length :]
    assert response[:12].tolist() == sampled
    seam = "<|im_end|>\n<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>assistant\nWell"
    assert response[~record.action_mask].tolist() == tokenizer.encode(seam)
    assert error_of(record, model) < 1e-3
    assert record.truncate_status == "response_truncated"
    assert episode.messages[-1]["content"].startswith("Well")


@pytest.mark.parametrize("change", [{"system": "Be rude."}, {"tools": TOOLS}])
async def test_a_turn_that_needs_another_opening_begins_a_new_record(llm, model, change):
    episode = llm.episode("Hi", max_tokens=4, seed=0)
    await episode.generate()
    episode.add("Again.")
    result = await episode.generate(**change)
    assert "rude" in result.prompt_text or "get_weather" in result.prompt_text
    first, second = episode.to_experiences()
    assert trained(first) + trained(second) == drawn(episode)
    assert max(error_of(first, model), error_of(second, model)) < 1e-3


async def test_tools_stay_listed_through_a_turn_that_may_not_call(llm):
    episode = llm.episode(QUESTION, tools=TOOLS, max_tokens=3, seed=0)
    for choice in ("auto", "none", "none", "auto"):
        assert "get_weather" in (await episode.generate(tool_choice=choice)).prompt_text
        episode.add("And now?")
    assert len(episode.to_experiences()) == 1


async def test_new_weights_begin_a_new_record_in_the_same_context(llm):
    episode = llm.episode("Hi", max_tokens=3)
    await episode.generate()
    llm.name_weights("later")
    episode.add("Again.")
    await episode.generate()
    first, second = episode.to_experiences()
    assert (first.weights, second.weights) == ("LlamaForCausalLM", "later")
    assert second.tokens[: len(first.tokens)].tolist() == first.tokens.tolist()


async def test_forks_share_their_past_and_nothing_else(llm, model):
    episode = llm.episode("Hi", max_tokens=4, seed=0)
    result = await episode.generate(strategy="diverse", n=3)
    others = [episode.fork(sample=index) for index in range(3)]
    assert [other.messages[-1]["content"] for other in others] == [sample.text for sample in result.samples]

    others[2].add("More.")
    twins = [others[2].fork(), others[2].fork()]
    texts = [result.text for result in await asyncio.gather(*(twin.generate() for twin in twins))]
    assert texts[0] != texts[1]
    assert (len(episode.messages), len(others[2].messages)) == (2, 3)
    for twin in twins:
        (record,) = twin.to_experiences()
        assert trained(record)[:4] == [token.id for token in result.samples[2].tokens]
        assert error_of(record, model) < 1e-3


async def test_misuse_is_refused_and_loses_nothing():
    llm = toy(ToyModel.script("Yes"), token_seconds=0.01)
    with pytest.raises(fp.ConfigError, match="max_tokens"):
        llm.episode("Hi", max_tokens=0)
    episode = llm.episode("Hi")
    with pytest.raises(fp.CapabilityError):
        await episode.generate(strategy="entropy", strict=True)
    running = asyncio.ensure_future(episode.generate())
    await asyncio.sleep(0)
    with pytest.raises(fp.ConfigError, match="writing a turn"):
        episode.add("Hurry.")
    await running
    with pytest.raises(fp.ConfigError, match="Add a tool's or a user's"):
        await episode.generate()
    with pytest.raises(fp.ConfigError, match="role"):
        episode.add({"role": "usr", "content": "x"})
    with pytest.raises(fp.ConfigError, match="no sample 1"):
        episode.fork(sample=1)
    assert [message["content"] for message in episode.messages] == ["Hi", "Yes"]


async def test_a_constrained_token_has_the_constrained_logprob_and_a_forced_one_is_not_trained(llm, model):
    result = await llm.generate(QUESTION, tools=TOOLS, tool_choice="get_weather", n=8, seed=0)
    odds = {}
    for sample, record in zip(result.samples, result.to_experiences(), strict=True):
        is_forced = np.array([token.origin == "forced" for token in sample.tokens])
        assert is_forced.sum() > 10
        assert (record.action_mask == ~is_forced).all()
        assert record.behavior_mask.all()
        assert (record.behavior_logprobs[is_forced] == 0).all()
        # Renormalising over fewer tokens can only raise a probability, and here by far.
        assert (record.behavior_logprobs > record.logprobs + 1).all()
        odds[record.tokens.tobytes()] = math.exp(record.behavior_logprobs.sum())
    assert sum(odds.values()) <= 1 + 1e-6


async def test_token_ids_go_with_tools(llm):
    ids = (await llm.generate(QUESTION, tools=TOOLS, max_tokens=1)).prompt_ids
    result = await llm.generate(token_ids=ids, tools=TOOLS, tool_choice="required", seed=0)
    assert (result.prompt_ids, result.samples[0].tool_calls[0].name) == (ids, "get_weather")


async def test_on_tinker(model, tokenizer):
    tokenizer.save_pretrained("tokenizer")
    with tinker_server(TinkerService({"tiny": model}, context=2048)) as url:
        async with fp.connect("tinker:tiny", api_key=KEY, base_url=url, tokenizer="tokenizer") as llm:
            episode = llm.episode("Hi", max_tokens=4, seed=0)
            await episode.generate()
            episode.add("Again.")
            await episode.generate()
    (record,) = episode.to_experiences()
    assert error_of(record, model) < 1e-3


async def test_on_llamacpp(llama_url, tokenizer):
    async with fp.connect(llama_url, max_tokens=80) as llm:
        episode = llm.episode(QUESTION, tools=TOOLS, seed=0)
        await play(episode, strategy={"name": "ban", "phrases": ["The"]})
        patterned = {"type": "object", "properties": {"city": {"type": "string", "pattern": "^[A-Z]{3}$"}}}
        tool = {"type": "function", "function": {"name": "find", "parameters": patterned}}
        by_schema = await llm.generate(QUESTION, tools=[tool], tool_choice="find", seed=0)
    (record,) = episode.to_experiences()
    real = transformers.AutoModelForCausalLM.from_pretrained(real_servers.MODEL, dtype="float32")
    assert error_of(record, real) < 0.7  # the server's weights have 8 bits
    assert trained(record) == drawn(episode)
    assert "Os" in tokenizer.decode(trained(record))
    assert "weather" not in tokenizer.decode(trained(record)[:16])
    assert "find" not in tokenizer.decode(trained(by_schema.to_experiences()[0]))


async def test_without_ids_it_is_only_a_conversation(ollama_url):
    async with fp.connect(ollama_url, model="continuing", max_tokens=3) as llm:
        episode = llm.episode("Hi")
        await episode.generate()
        episode.add("Again.")
        await episode.generate()
    assert len(episode.messages) == 4
    with pytest.raises(fp.CapabilityError, match="no token ids"):
        episode.to_experiences()
