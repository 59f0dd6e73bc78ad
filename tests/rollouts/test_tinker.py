"""The real Tinker SDK, against a stand-in for its service."""

import asyncio
import copy

import numpy as np
import pytest
import tinker
import torch
from transformers import AutoModelForCausalLM

import forkpoint as fp
from forkpoint.client import specs
from forkpoint.testing import check_backend
from tests.support.helpers import Avoid
from tests.support.http_server import eventually
from tests.support.real_servers import MODEL
from tests.support.tinker_server import KEY, TinkerService, tinker_server
from tests.support.tiny_models import assert_teacher_forced, byte_tokenizer, fresh_logprobs, tiny_model

pytestmark = pytest.mark.slow

TRAINED = "tinker://run/sampler_weights/1"


@pytest.fixture
def service(tmp_path):
    model = tiny_model(initializer_range=0.8)
    trained = copy.deepcopy(model)
    with torch.no_grad():
        trained.lm_head.weight.mul_(0.5)
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    return TinkerService({"tiny": model, TRAINED: trained})


@pytest.fixture
def url(service):
    with tinker_server(service) as url:
        yield url


@pytest.fixture
async def llm(url):
    async with fp.connect("tinker:tiny", api_key=KEY, base_url=url, tokenizer="tokenizer") as llm:
        yield llm


async def test_records_of_the_test_model_match_a_teacher_forced_pass():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with tinker_server(TinkerService({MODEL: model})) as url:
        async with fp.connect(f"tinker:{MODEL}", api_key=KEY, base_url=url, draft_length=2) as llm:
            for strategy in ("sample", "diverse", "entropy", "creative", "tree"):
                result = await llm.generate("Describe rain.", strategy=strategy, n=2, max_tokens=5, seed=0)
                assert_teacher_forced(model, result)
    assert result.prompt_text.endswith("assistant\n")


async def test_it_keeps_the_laws(llm):
    await check_backend(llm.backend)


async def test_every_strategy_runs_with_raw_logprobs(llm, service):
    for name in (name for name, strategy in specs.with_defaults() if not strategy.needs.all_logits):
        result = await llm.generate("x", strategy=specs.example(name), n=2, max_tokens=6, seed=0)
        assert_teacher_forced(service.models["tiny"], result)


@pytest.mark.parametrize(
    "settings", [{"temperature": 0.5}, {"temperature": 2, "top_k": 3}, {"temperature": 0}]
)
async def test_under_a_temperature_it_scores_afterwards(llm, service, settings):
    model = service.models["tiny"]
    result = await llm.generate("x", max_tokens=8, seed=0, **settings)
    assert_teacher_forced(model, result)
    (record,) = result.to_experiences()
    rows = fresh_logprobs(model, record.tokens)[record.prompt_length - 1 : -1] / (
        settings["temperature"] or 1e-4
    )
    rows[rows < rows.topk(settings.get("top_k", rows.shape[1])).values[:, -1:]] = -np.inf
    expected = rows.log_softmax(-1)[range(len(rows)), record.tokens[record.prompt_length :].tolist()]
    assert record.behavior_logprobs == pytest.approx(expected.numpy(), abs=1e-3)
    assert (result.usage.requests, record.factorizes) == (2, True)
    assert (await llm.generate("x", max_tokens=8, logprobs=False, **settings)).usage.requests == 1


async def test_a_draft_is_whole_unless_something_may_cut_it_short(llm, service):
    await llm.generate("x", max_tokens=100, seed=0)
    await llm.generate("x", max_tokens=100, seed=0, strategy=Avoid("never"))
    assert [it["sampling_params"]["max_tokens"] for it in service.asked[:2]] == [100, 64]


async def test_running_generations_finish_on_the_old_weights(llm, service):
    await llm.generate("x", max_tokens=1)
    service.gate.clear()
    running = asyncio.create_task(llm.generate("x", strategy="creative", max_tokens=8, seed=0))
    await eventually(lambda: len(service.asked) == 2)
    await llm.backend.swap(TRAINED)
    service.gate.set()
    new, old = await llm.generate("x", max_tokens=8, seed=0), await running
    assert old.usage.requests > 1
    for result, weights in ((old, "tiny"), (new, TRAINED)):
        assert result.to_experiences()[0].weights == weights
        assert_teacher_forced(service.models[weights], result)


async def test_a_users_own_sampling_client(url, service):
    session = tinker.ServiceClient(base_url=url, api_key=KEY)
    first, second = [
        await session.create_sampling_client(**it) for it in ({"base_model": "tiny"}, {"model_path": TRAINED})
    ]
    async with fp.connect(first, tokenizer="tokenizer") as llm:
        names = [(await llm.generate("x", max_tokens=1)).weights]
        for name in (None, "step 7"):
            await llm.backend.swap(second, name)
            names.append((await llm.generate("x", max_tokens=1)).weights)
        ids = [5, 9, 200, 3]
        expected = fresh_logprobs(service.models[TRAINED], ids)[range(3), ids[1:]]
        assert await llm.score(ids) == pytest.approx(expected.numpy(), abs=1e-4)
    assert names == ["tiny@0", "tiny@1", "step 7"]
    await session.close("success")


@pytest.mark.parametrize("states_context", [True, False])
async def test_it_fills_the_context_and_keeps_what_it_had_no_room_to_score(llm, service, states_context):
    service.context = 30
    service.states_context = states_context
    (record,) = (await llm.generate(token_ids=[1] * 10, max_tokens=200, temperature=0)).to_experiences()
    assert (len(record.tokens), record.finish_reason) == (30, "length")
    assert record.logprob_mask.tolist() == [True] * 19 + [False]
    assert (service.asked[0]["sampling_params"]["max_tokens"] == 20) == states_context
    result = await llm.generate(token_ids=[1] * 10, max_tokens=5, temperature=0, max_requests=1)
    assert (len(result.samples[0].tokens), result.fidelity.codes) == (5, ("no_logprobs",))


async def test_scored_tokens_have_their_windows(llm, service):
    ids = [5, 6, 7]
    expected = fresh_logprobs(service.models["tiny"], ids)
    _, *scored = await llm.backend.score_tokens(ids, ranks=2)
    assert [kept.logprob for kept in scored] == pytest.approx(expected[[0, 1], [6, 7]].tolist(), abs=1e-3)
    assert [[token.id for token, _ in kept.top_logprobs] for kept in scored] == expected[:2].topk(
        2
    ).indices.tolist()


async def test_errors(llm, url):
    with pytest.raises(fp.ContextLengthError, match="no room in a context of 512"):
        await llm.generate("x" * 600)
    with pytest.raises(fp.ConfigError, match="needs a model"):
        fp.connect("tinker:")
    async with fp.connect("tinker://run/missing", api_key=KEY, base_url=url) as other:
        with pytest.raises(fp.BackendError, match="no such model"):
            await other.generate("x")


async def test_the_parts_of_a_character_are_steered_like_any_token(llm):
    strategy = [{"name": "constrain", "regex": "[你他😀]{2}"}, {"name": "ban", "phrases": "你"}]
    result = await llm.generate("x", strategy=strategy, seed=0)
    assert (len(result.text), set(result.text) <= set("他😀")) == (2, True)
    assert "split_character" not in result.fidelity.codes
