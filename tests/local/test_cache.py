"""Whatever cursors do, and whoever shares their pass, each sees the logprobs of a fresh forward pass."""

import asyncio
import random

import pytest
import torch

import forkpoint as fp
from forkpoint.backends.local import LocalBackend, own_cache
from forkpoint.backends.local.model import PACKABLE
from forkpoint.core.contracts.backend import Ask
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.sampling.step import ALL
from tests.support.tiny_models import (
    ARCHITECTURES,
    UNPACKED,
    assert_teacher_forced,
    byte_tokenizer,
    eager_signals,
    fresh_logprobs,
    tiny_model,
)


async def wander(backend, model, seed, attention=True):
    """Several prompts that join at random moments, and then fork, rewind and get cancelled."""
    rng, checked, tasks = random.Random(seed), [], []

    async def walk(cursor, moves):
        for _ in range(moves):
            step = await cursor.fetch(Ask(ALL, 99, Rng(0), attention=attention and rng.random() < 0.5))
            checked.append(([*cursor.prompt_ids, *(token.id for token in cursor.tokens)], step))
            move = rng.random()
            if move < 0.15:
                cursor.rewind(rng.randint(0, cursor.position))
            elif move < 0.3:
                tasks.append(asyncio.ensure_future(walk(cursor.fork(), moves // 3)))
            elif move < 0.35:
                rng.choice(tasks).cancel()
            for _ in range(rng.choice([0, 1, 1, 1, 3])):
                cursor.advance(rng.choice(step.tokens[:3]))

    common = [rng.randrange(256) for _ in range(30)]
    for _ in range(8):
        ids = common[: rng.randint(0, 30)] + [rng.randrange(256) for _ in range(rng.randint(1, 8))]
        tasks.append(asyncio.ensure_future(walk(await backend.open(Prompt(token_ids=ids), Ledger()), 16)))
    while running := [task for task in tasks if not task.done()]:
        await asyncio.wait(running)
    assert [task.exception() for task in tasks if not task.cancelled() and task.exception()] == []

    assert len(checked) > 40
    for ids, step in checked:
        expected = fresh_logprobs(model, ids)[-1]
        assert (
            expected[[token.id for token in step.tokens]] - torch.tensor(step.logprobs)
        ).abs().max() < 1e-3
        assert step.entropy == pytest.approx(
            float(torch.special.entr(expected.exp()).sum()) / 0.693147, abs=1e-3
        )
        if step.attention:
            assert list(step.attention) == pytest.approx(eager_signals(model, ids), abs=1e-3)


def test_every_packable_architecture_is_tested():
    assert set(ARCHITECTURES) == PACKABLE


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_each_architecture(architecture, device, tmp_path):
    model = tiny_model(architecture)
    model.save_pretrained(tmp_path)
    # The small cache forces moves, evictions and queueing; the small chunks split every prompt.
    settings = {"device": device, "dtype": "float32", "cache_tokens": 256, "batch_tokens": 7, "max_batch": 6}
    backend = LocalBackend(tmp_path, byte_tokenizer(), **settings)
    await wander(backend, model, seed=architecture)
    await backend.aclose()


@pytest.mark.parametrize("cache_tokens", [90, 400, None])
@pytest.mark.parametrize("seed", range(3))
async def test_a_borrowed_model_under_any_memory_bound(seed, cache_tokens, device):
    model = tiny_model().to(device)
    backend = LocalBackend(model, byte_tokenizer(), cache_tokens=cache_tokens)
    await wander(backend, model, seed)
    await backend.aclose()


@pytest.mark.parametrize("architecture", UNPACKED)
async def test_an_architecture_with_its_own_cache(architecture, device, monkeypatch):
    monkeypatch.setattr(own_cache, "_CHECKPOINT_TOKENS", 4)
    model = tiny_model(architecture).to(device)
    backend = LocalBackend(model, byte_tokenizer(), cache_tokens=400, batch_tokens=7)
    assert (await backend.describe())["cache"] == "the model's own, batched"
    has_attention = architecture != "mamba"
    assert (await backend.capabilities(fp.Needs())).attention == has_attention
    await wander(backend, model, seed=architecture, attention=has_attention)
    await backend.aclose()


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "lfm2"])
async def test_samples_of_a_recurrent_model_share_their_passes(architecture, device, tmp_path):
    model = tiny_model(architecture)
    model.save_pretrained(tmp_path)
    async with fp.connect(LocalBackend(tmp_path, byte_tokenizer(), device=device, dtype="float32")) as llm:
        rows = []
        embeddings = (await llm.backend._scheduler()).engine.model.network.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, ids, __: rows.append(len(ids[0])))
        calls = [
            llm.generate(token_ids=[7] * length, strategy="entropy", n=4, max_tokens=40, seed=0, strict=True)
            for length in (3, 50)
        ]
        for result in await asyncio.gather(*calls):
            assert_teacher_forced(model, result)
    assert max(rows) == 8
    assert len(rows) < 60


async def test_its_own_cache_spares_a_model_the_prompt_and_most_of_a_rewind():
    model = tiny_model("qwen3_5_text")
    computed = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    backend = LocalBackend(model, byte_tokenizer())
    cursor = await backend.open(Prompt(token_ids=list(range(200))), Ledger())

    async def walk(cursor, steps):
        computed.clear()
        for _ in range(steps):
            cursor.advance((await cursor.fetch(Ask(1, 999, Rng(0)))).tokens[0])
        return sum(computed)

    late = cursor.fork()
    assert await walk(cursor, 150) == 200 + 149
    assert await walk(late, 5) == 4
    assert await walk(cursor.fork(), 1) == 1
    await walk(cursor, 5)
    computed.clear()
    await asyncio.gather(*(each.fetch(Ask(1, 999, Rng(0))) for each in (cursor, cursor.fork())))
    assert sum(computed) == 2  # the fork starts from its parent, which is in the same pass
    cursor.rewind(120)
    assert await walk(cursor, 1) <= 32


async def test_a_model_whose_cache_gives_other_logits_recomputes(caplog):
    model = tiny_model("bloom")
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {"input_ids": kwargs["input_ids"], "use_cache": True}),
        with_kwargs=True,
    )
    backend = LocalBackend(model, byte_tokenizer())
    result = await fp.connect(backend).generate(token_ids=[1, 2, 3], max_tokens=6, seed=0)
    assert_teacher_forced(tiny_model("bloom"), result)
    assert "recomputes" in caplog.text
