import asyncio
import json
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import forkpoint as fp
from forkpoint.backends.local import LocalBackend
from forkpoint.testing import ToyBackend, ToyModel, outcomes
from tests.support.helpers import Insert, toy
from tests.support.real_servers import MODEL
from tests.support.simulated import UNPROBED, Simulated
from tests.support.tiny_models import (
    assert_masks_give_behavior_logprobs,
    assert_teacher_forced,
    byte_tokenizer,
    fresh_logprobs,
    tiny_model,
)

pytestmark = pytest.mark.slow

SCRIPT = ToyModel.script("a", "b")


@dataclass(frozen=True)
class Tilt(fp.Rule):
    def reshape(self, distribution, step, run):
        return distribution.temperature(1 + step.entropy).scale(lambda token: token.text == "a", 5)


@pytest.mark.parametrize("strategy", [Tilt(), [Tilt(), Tilt()]])
async def test_importance_weights_recover_the_models_own_expectation(strategy):
    async def mean_count_of_a(strategy, weighted):
        total = 0
        async for p, result in outcomes(ToyBackend(ToyModel.random()), strategy, max_tokens=3):
            (record,) = result.to_experiences()
            weight = math.exp((record.logprobs - record.behavior_logprobs).sum()) if weighted else 1
            total += p * weight * result.text.count("a")
        return total

    own = await mean_count_of_a("sample", False)
    assert await mean_count_of_a(strategy, True) == pytest.approx(own, rel=1e-5)
    assert await mean_count_of_a(strategy, False) > 1.5 * own


async def test_local_records_match_a_teacher_forced_pass():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    async with fp.connect(f"local:{MODEL}", device="cpu") as llm:
        for strategy in ("sample", "diverse", "entropy", "creative", "tree"):
            result = await llm.generate("Describe rain 😊", strategy=strategy, n=3, max_tokens=10, seed=0)
            assert_teacher_forced(model, result)
        record = result.to_experiences()[-1]
        assert (await llm.score(record.tokens))[record.prompt_length - 1 :] == pytest.approx(
            record.logprobs, abs=1e-3
        )
    assert record.weights == MODEL


@pytest.mark.parametrize("architecture", ["gemma3_text", "opt"])  # one with the cache, and one without
async def test_scores_come_in_chunks_beside_running_generations(architecture):
    model = tiny_model(
        architecture, **({"word_embed_proj_dim": 32, "ffn_dim": 48} if architecture == "opt" else {})
    )
    llm = fp.connect(LocalBackend(model, byte_tokenizer(), batch_tokens=7))
    ids = np.random.default_rng(0).integers(0, 256, 30).tolist()
    *scores, _ = await asyncio.gather(
        llm.score(ids), llm.score(torch.tensor(ids)), llm.generate("x", max_tokens=9)
    )
    for it in scores:
        assert it == pytest.approx(fresh_logprobs(model, ids)[range(29), ids[1:]].numpy(), abs=1e-4)
    assert len(await llm.score(ids[:1])) == 0
    with pytest.raises(fp.ConfigError, match="ids end at 256"):
        await llm.score([1, 257])


async def test_a_backend_that_cannot_score_or_count_says_so(serve):
    _, llm = await serve(Simulated(SCRIPT), **UNPROBED)
    with pytest.raises(fp.CapabilityError, match="cannot score"):
        await llm.score([1, 2])
    with pytest.raises(fp.CapabilityError, match="needs token ids"):
        await llm.generate("x", max_prompt_tokens=5)


async def test_a_long_prompt_raises_or_gives_placeholders():
    llm, ids = (
        fp.connect(LocalBackend(tiny_model(), byte_tokenizer())),
        list(range(200)) * 3,
    )  # over its context too
    with pytest.raises(fp.ContextLengthError, match="max_prompt_tokens is 4"):
        await llm.generate(token_ids=ids, max_prompt_tokens=4)
    options = {
        "strategy": "diverse",
        "n": 3,
        "max_prompt_tokens": 4,
        "truncate_prompt": True,
        "max_tokens": 2,
    }
    result = await llm.generate(token_ids=ids, **options)
    assert (len(result.samples), result.usage.kept_tokens) == (3, 0)
    for record in result.to_experiences():
        assert (record.tokens.tolist(), record.prompt_length) == ([0, 1, 2, 3, 4], 4)
        assert (record.logprobs.tolist(), record.action_mask.tolist()) == ([0], [False])
    assert record.to_trinity().items() >= {"truncate_status": "prompt_truncated", "reward": 0}.items()
    assert (await llm.generate(token_ids=ids[:4], **options)).samples[0].finish_reason == "length"


async def test_logprobs_can_be_switched_off(serve):
    server, llm = await serve(Simulated(SCRIPT), **UNPROBED)
    assert (await llm.generate("x", logprobs=False)).text == "ab"
    assert "logprobs" not in server.bodies[0]
    (record,) = (await toy(SCRIPT).generate("x", strategy="entropy", logprobs=False)).to_experiences()
    assert (record.action_mask.all(), record.logprob_mask.any(), record.to_trinity()["logprobs"]) == (
        True,
        False,
        [],
    )


async def test_trinity_gets_a_mask_only_where_its_own_would_be_wrong():
    (plain,) = (await toy(SCRIPT).generate("x")).to_experiences()
    (mixed,) = (await toy(SCRIPT).generate("x", strategy=Insert("a"))).to_experiences()
    names = {"tokens", "logprobs", "prompt_length", "prompt_text", "response_text", "truncate_status", "info"}
    assert set(plain.to_trinity()) == names
    assert mixed.to_trinity()["action_mask"] == [False, True, True]


async def test_tensors_json_and_padding():
    llm = toy(ToyModel.random("ab"))
    records = [
        (await llm.generate(it, max_tokens=length)).to_experiences()[0]
        for it, length in (("x y z", 1), ("x", 2))
    ]
    tensors = records[0].to_tensors()
    assert [tensors[name].dtype for name in ("tokens", "logprobs", "action_mask")] == [
        torch.int32,
        torch.float32,
        torch.bool,
    ]
    assert (
        fp.Experience.from_json(json.loads(json.dumps(records[1].to_json()))).to_json()
        == records[1].to_json()
    )

    batch = fp.collate(records, pad_id=99, advantages=[2.0, [3.0, 4.0]])
    assert batch["tokens"].tolist() == [records[0].tokens.tolist(), [*records[1].tokens.tolist(), 99]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 1, 0]]
    assert batch["action_mask"].tolist() == [[0, 0, 0, 1], [0, 1, 1, 0]]
    assert batch["advantages"].tolist() == [[0, 0, 0, 2], [0, 3, 4, 0]]
    assert batch["logprobs"][1, 1:3].tolist() == records[1].logprobs.tolist()
    assert fp.collate(records, tensors=True)["tokens"].dtype == torch.int64


async def test_trinity_can_have_the_behaviour_logprobs_to_divide_by():
    llm = fp.connect(ToyBackend(ToyModel(lambda text: {"a": 0.8, "b": 0.2})))
    strategy = ["diverse", {"name": "sample", "temperature": 0.5}]
    (record, _) = (await llm.generate("x", strategy=strategy, n=2, max_tokens=3, seed=0)).to_experiences()
    keywords = record.to_trinity(behavior_logprobs=True)
    tempered = {"a": 16 / 17, "b": 1 / 17}
    assert np.exp(keywords["logprobs"][1:]) == pytest.approx(
        [tempered[letter] for letter in record.response_text[1:]]
    )
    assert keywords["action_mask"] == [False, True, True]  # the first token was picked, and not drawn
    (record,) = (await llm.generate("x", max_tokens=3, logprobs=False)).to_experiences()
    with pytest.raises(fp.CapabilityError, match="behaviour logprob"):
        record.to_trinity(behavior_logprobs=True)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"temperature": 0.7, "top_k": 5},
        {"temperature": 1.5, "top_p": 0.9, "min_p": 0.01},
        {"strategy": {"name": "ban", "patterns": "[a-z]"}},
        {"response_format": {"type": "json_object"}, "temperature": 2},
    ],
    ids=str,
)
async def test_masks_and_behaviour_logprobs_agree_with_a_forward_pass(options):
    model = tiny_model()
    async with fp.connect(LocalBackend(model, byte_tokenizer())) as llm:
        result = await llm.generate("Hi", n=4, max_tokens=12, seed=0, sampling_mask=True, **options)
    assert_masks_give_behavior_logprobs(model, result)


async def test_a_mask_that_excludes_a_few_ids_is_stored_as_those(local_backend):
    result = await fp.connect(local_backend).generate(
        raw="One, two, three, four,",
        strategy={"name": "ban", "phrases": "five"},
        max_tokens=2,
        seed=0,
        sampling_mask=True,
    )
    first, second = result.to_experiences()[0].sampling_mask
    (five,) = (await fp.connect(local_backend).generate(raw=" five", max_tokens=1)).prompt_ids
    assert (first.ids.tolist(), five in first, second) == ([five], False, None)
