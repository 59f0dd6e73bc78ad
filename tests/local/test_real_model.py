"""SmolLM2-135M in float32, against transformers' own eager forward pass."""

import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM

import forkpoint as fp
from forkpoint.backends.local import LocalBackend, model
from forkpoint.testing import check_backend
from tests.support.real_servers import MODEL
from tests.support.tiny_models import assert_teacher_forced, eager_signals, fresh_logprobs

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real model")]  # so that its models load once

STORY = "Tell me a story about a lighthouse."


@pytest.fixture(scope="module")
def llm():
    backend = LocalBackend(MODEL, device="cpu", dtype="float32")
    yield fp.connect(backend)
    asyncio.run(backend.aclose())


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="eager")


async def test_conformance(llm):
    await check_backend(llm.backend)


@pytest.mark.parametrize(
    "strategy", ["sample", "greedy", "entropy", "creative", "diverse", ["diverse", "entropy"]]
)
async def test_every_kept_logprob_matches_a_fresh_pass(llm, reference, strategy):
    result = await llm.generate(STORY, strategy=strategy, n=2, max_tokens=20, seed=1, strict=True)
    assert_teacher_forced(reference, result)
    assert result.usage.rewinds or strategy != "creative"


async def test_signals_match_eager_attention_and_full_logits(llm, reference):
    seen = []

    class Watch(fp.Rule):
        needs = fp.Needs(ranks=1, attention=True)

        def force(self, step, run):
            seen.append(([*run.prompt_ids, *(kept.token.id for kept in run.tokens)], step))

    await llm.generate(STORY, strategy=[Watch(), "creative"], max_tokens=6, seed=1)
    for ids, step in seen:
        surprisal = -fresh_logprobs(reference, ids)[-1].double() / torch.log(torch.tensor(2.0))
        entropy = (2**-surprisal * surprisal).sum()
        varentropy = (2**-surprisal * (surprisal - entropy) ** 2).sum()
        assert (step.entropy, step.varentropy) == pytest.approx((float(entropy), float(varentropy)), abs=2e-3)
        assert list(step.attention) == pytest.approx(eager_signals(reference, ids), abs=1e-3)
    assert len(seen) >= 6


async def test_both_end_of_text_tokens_are_known(llm):
    tokens = (await llm.backend._scheduler()).engine.model.codec.tokens
    assert [token.id for token in tokens if token.is_end] == [0, 2]


async def test_split_characters_come_through_whole(llm):
    stream = llm.stream(raw="🐉 é 你好 " * 5 + "🐉", strategy="greedy", max_tokens=10)
    assert "".join([chunk.text async for chunk in stream]).startswith(" é 你好 🐉")


async def test_it_loads_once_however_many_calls_wait(monkeypatch):
    loads, load = [], model.load
    monkeypatch.setattr(model, "load", lambda *args: loads.append(args) or load(*args))
    async with fp.connect(f"local:{MODEL}") as llm:
        assert not loads
        await asyncio.gather(*(llm.generate("Hi", max_tokens=1) for _ in range(5)))
    assert len(loads) == 1
