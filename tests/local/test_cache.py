"""Whatever cursors do, and whoever shares their pass, each sees the logprobs of a fresh forward pass."""

import asyncio
import random

import pytest
import torch

from forkpoint.backends.local import LocalBackend
from forkpoint.backends.local.model import PACKABLE
from forkpoint.core.contracts.backend import Ask
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.sampling.step import ALL
from tests.support.tiny_models import ARCHITECTURES, byte_tokenizer, eager_signals, fresh_logprobs, tiny_model

needs_gpu = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_each_architecture(architecture, device, tmp_path):
    model = tiny_model(architecture)
    model.save_pretrained(tmp_path)
    # The small cache forces moves, evictions and queueing; the small chunks split every prompt.
    settings = {"device": device, "dtype": "float32", "cache_tokens": 256, "batch_tokens": 7, "max_batch": 6}
    backend = LocalBackend(tmp_path, byte_tokenizer(), **settings)
    await wander(backend, model, seed=architecture)
    await backend.aclose()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cache_tokens", [90, 400, None])
@pytest.mark.parametrize("seed", range(3))
async def test_a_borrowed_model_under_any_memory_bound(seed, cache_tokens, device):
    model = tiny_model().to(device)
    backend = LocalBackend(model, byte_tokenizer(), cache_tokens=cache_tokens)
    await wander(backend, model, seed)
    await backend.aclose()


@pytest.mark.parametrize("architecture", ["mamba", "bloom"])
async def test_an_architecture_that_cannot_use_the_cache_recomputes(architecture, caplog):
    model = tiny_model(architecture, state_size=4)
    backend = LocalBackend(model, byte_tokenizer())
    await wander(backend, model, seed=0, attention=False)
    assert "recomputes" in caplog.text
    await backend.aclose()
