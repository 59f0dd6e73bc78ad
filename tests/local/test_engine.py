import asyncio
import gc
import threading
import time
import tracemalloc

import pytest
import torch

import forkpoint as fp
from forkpoint.backends.local import LocalBackend, kernels
from forkpoint.backends.local.job import Job, Seat
from forkpoint.backends.local.signals import StepReader
from forkpoint.testing import check_backend, distance
from tests.support.helpers import Insert, RewindOnce
from tests.support.tiny_models import assert_teacher_forced, byte_tokenizer, fresh_logprobs, tiny_model


@pytest.fixture
async def local(device, tmp_path):
    """A client on a tiny model, its engine, and the ids of each forward pass."""
    clients = []

    async def start(**settings):
        tiny_model().save_pretrained(tmp_path)
        byte_tokenizer().save_pretrained(tmp_path)
        settings["cuda_graphs"] = False  # a graph is replayed without calling the hook
        clients.append(llm := fp.connect(f"local:{tmp_path}", device=device, dtype="float32", **settings))
        engine, passes = (await llm.backend._scheduler()).engine, []
        hook = engine.model.network.register_forward_pre_hook
        hook(lambda _, args, kwargs: passes.append(kwargs["input_ids"][0].tolist()), with_kwargs=True)
        return llm, engine, passes

    yield start
    for llm in clients:
        await llm.aclose()


def before_each_pass(engine, action):
    engine.model.network.register_forward_pre_hook(
        lambda _, args, kw: action(kw["input_ids"][0].tolist()), with_kwargs=True
    )


NO_END = fp.strategies.Creative(eos_penalty=0, top_k_threshold_flat=99)


async def test_conformance(local):
    llm, _, _ = await local()
    await check_backend(llm.backend)


async def test_calls_with_different_strategies_share_passes(local):
    llm, _, passes = await local()
    strategies = ["sample", "greedy", "entropy", NO_END] * 2
    calls = [llm.generate(raw=f"{i}", strategy=it, max_tokens=40, seed=0) for i, it in enumerate(strategies)]
    kept = sum(result.usage.kept_tokens for result in await asyncio.gather(*calls))
    assert max(map(len, passes)) == 8
    assert len(passes) < kept / 3


async def test_forks_and_later_calls_compute_a_prefix_once_and_hold_it_once(local):
    llm, engine, passes = await local()
    first = await llm.generate(raw="p" * 200, strategy=NO_END, n=8, max_tokens=5, seed=0)
    assert sum(map(len, passes)) <= 200 + 8 * 4
    assert sum(arena.used for arena in engine.cache.arenas) <= 200 + 8 * 4
    passes.clear()
    second = await llm.generate(raw="p" * 200 + "q", max_tokens=1)
    assert ([len(ids) for ids in passes], first.usage.cached_tokens, second.usage.cached_tokens) == (
        [1],
        0,
        200,
    )


async def test_a_rewind_cuts_the_cache_back(local):
    llm, _, passes = await local()
    result = await llm.generate(raw="prompt", strategy=[RewindOnce(6, to=2), NO_END], max_tokens=10, seed=0)
    assert result.usage.rewinds == 1
    assert {len(ids) for ids in passes[1:]} == {1}
    assert_teacher_forced(tiny_model(), result)


async def test_a_long_prompt_goes_in_chunks_beside_running_generations(local):
    llm, _, passes = await local(batch_tokens=50)
    stream = llm.stream(raw="a", strategy=NO_END, max_tokens=400, seed=0)
    await anext(stream)
    await llm.generate(raw="p" * 300, max_tokens=1)
    await stream.aclose()
    assert [len(ids) for ids in passes if len(ids) > 1] == [51] * 6


async def test_the_model_never_runs_on_the_event_loop(local):
    llm, engine, _ = await local()
    loop, answered = asyncio.get_running_loop(), []

    def ask_the_loop(ids):
        reply = threading.Event()
        loop.call_soon_threadsafe(reply.set)
        answered.append(reply.wait(5))

    before_each_pass(engine, ask_the_loop)
    await llm.generate(raw="p" * 300, strategy=NO_END, max_tokens=3)
    assert answered == [True] * 3


async def test_one_calls_failure_or_cancellation_leaves_the_rest_running(local):
    llm, engine, _ = await local()
    alone = await llm.generate(raw="ok", strategy=NO_END, max_tokens=30, seed=0)

    def poison(ids):
        if ids.count(7) >= 5:
            raise RuntimeError("bad kernel")

    before_each_pass(engine, poison)
    cancelled = asyncio.ensure_future(llm.generate(raw="gone", strategy=NO_END, max_tokens=400))
    good = asyncio.ensure_future(llm.generate(raw="ok", strategy=NO_END, max_tokens=30, seed=0))
    with pytest.raises(fp.BackendError, match="bad kernel"):
        await llm.generate(token_ids=[7] * 5)
    cancelled.cancel()
    assert (await good).text == alone.text


async def test_out_of_memory_shrinks_the_batch_and_goes_on(local):
    llm, engine, _ = await local()

    def scarce(ids):
        if len(ids) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")

    before_each_pass(engine, scarce)
    result = await llm.generate(raw="p" * 40, strategy=NO_END, n=12, max_tokens=6, seed=0)
    assert result.usage.kept_tokens == 72
    assert_teacher_forced(tiny_model(), result)

    before_each_pass(engine, lambda ids: scarce([0] * 6))
    with pytest.raises(fp.BackendError, match="Use a smaller model"):
        await llm.generate(raw="q")


async def test_past_the_memory_bound_work_queues(local):
    llm, engine, passes = await local(cache_tokens=300)
    held = []
    before_each_pass(
        engine, lambda ids: held.append(sum(it.planes[0].shape[2] for it in engine.cache.arenas))
    )
    prompts = [chr(97 + i) * 80 for i in range(10)]
    results = await asyncio.gather(*(llm.generate(raw=it, strategy=NO_END, max_tokens=20) for it in prompts))
    assert [result.usage.kept_tokens for result in results] == [20] * 10
    assert max(held) <= 300
    assert sum(map(len, passes)) == 10 * (80 + 19), "nothing was pushed out and computed again"


async def test_memory_is_flat_over_a_thousand_generations(local):
    llm, engine, passes = await local()

    async def footprint_after(start, stop):
        for batch in range(start, stop, 20):
            await asyncio.gather(
                *(llm.generate(raw=f"{i} " * 20, max_tokens=3) for i in range(batch, batch + 20))
            )
        passes.clear()
        gc.collect()
        return engine.cache.held, tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = await footprint_after(0, 400), await footprint_after(400, 1000)
    finally:
        tracemalloc.stop()
    assert late[0] <= 1.2 * early[0]
    assert late[1] <= 1.2 * early[1]


@pytest.mark.parametrize("strategy", ["sample", "entropy", "creative", "diverse"])
async def test_a_seeded_sample_is_the_same_alone_and_in_a_batch(local, strategy):
    llm, _, _ = await local()
    calls = [
        {"raw": f"prompt {seed}", "strategy": strategy, "n": 2, "seed": seed, "max_tokens": 12}
        for seed in range(6)
    ]

    def ids(result):
        return [[token.id for token in sample.tokens] for sample in result.samples]

    together = await asyncio.gather(*(llm.generate(**call) for call in calls))
    assert [ids(result) for result in together] == [ids(await llm.generate(**call)) for call in calls]


@pytest.mark.parametrize(
    "sampling",
    [
        fp.Sampling(),
        fp.Sampling(temperature=0.5, min_p=0.1),
        fp.Sampling(top_k=4, top_p=0.8),
        fp.Sampling(top_p=0.6),
        fp.Sampling(2.0),
    ],
)
def test_drafts_on_the_device_follow_the_settings(sampling, device):
    logits, tokens = (
        torch.tensor([0.5, 2.0, -1.0, 1.0, 1.5, 0.0, -9.0]),
        [fp.Token(b"x", id) for id in range(7)],
    )
    jobs = [Job(Seat(-1), [1, 2], ranks=1, sampling=sampling, seed=seed) for seed in range(6000)]
    steps = StepReader(tokens, torch.device(device)).read(
        logits.to(device).expand(6000, -1), torch.zeros(6000, 4, device=device), jobs
    )
    drafts = [step.draft for step in steps]

    penalised = (
        torch.tensor([0.5, 1.0, -2.0, 1.0, 1.5, 0.0, -9.0]) if sampling.repetition_penalty == 2 else logits
    )
    expected = sampling.apply(fp.Distribution(tokens, penalised.double().exp().numpy())).probabilities
    ids = [draft.token.id for draft in drafts]
    assert distance({id: ids.count(id) / len(ids) for id in set(ids)}, dict(enumerate(expected))) < 0.025
    for draft in drafts[:50]:
        assert torch.e**draft.behavior_logprob == pytest.approx(expected[draft.token.id], rel=1e-4)
        assert draft.logprob == pytest.approx(float(logits.log_softmax(-1)[draft.token.id]), abs=1e-5)


async def test_the_penalty_matches_transformers_on_the_device_and_in_a_rule(local):
    llm, _, _ = await local()
    prompt, penalised = [5, 9, 40], {"name": "sample", "repetition_penalty": 1.7}
    expected = tiny_model().generate(
        torch.tensor([prompt]), max_new_tokens=25, do_sample=False, repetition_penalty=1.7
    )
    for strategy in ({**penalised, "temperature": 0}, [penalised, "greedy"]):
        result = await llm.generate(token_ids=prompt, strategy=strategy, max_tokens=25, strict=True)
        assert result.to_experiences()[0].tokens.tolist() == expected[0].tolist()


async def test_a_rule_that_asks_for_all_logits_gets_them(local):
    class Worst(fp.Rule):
        def reshape(self, distribution, step, run):
            return distribution.without(*step.tokens[:-1])

    llm, _, _ = await local()
    result = await llm.generate(token_ids=[1, 2], strategy=Worst(), max_tokens=1, strict=True)
    assert result.samples[0].tokens[0].id == fresh_logprobs(tiny_model(), [1, 2])[-1].argmin()


async def test_inserted_tokens_get_their_true_logprobs(local):
    llm, _, _ = await local()
    result = await llm.generate(raw="a", strategy=[Insert("hé", at=0), NO_END], max_tokens=6, seed=0)
    assert result.to_experiences()[0].action_mask.tolist() == [False] * 3 + [True] * 3
    assert_teacher_forced(tiny_model(), result)


async def test_without_packed_products_it_runs_plain(local, monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", None)
    llm, engine, _ = await local()
    assert not any(isinstance(module, kernels.PackedLinear) for module in engine.model.network.modules())
    assert_teacher_forced(tiny_model(), await llm.generate(raw="a", max_tokens=5))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_weights_are_narrowed_only_where_that_loses_nothing(stored):
    model = tiny_model("qwen2").to(stored).float()
    expected = fresh_logprobs(model, [1, 2, 3])
    kernels.speed_up(model)
    narrowed = isinstance(model.lm_head, kernels.NarrowLinear)
    assert narrowed == (stored == torch.bfloat16 and kernels._works(kernels.NarrowLinear, torch.float32))
    assert (fresh_logprobs(model, [1, 2, 3]) - expected).abs().max() < 5e-5


async def test_the_context_ends_a_sample_and_refuses_a_prompt(local):
    llm, _, _ = await local()
    sample = (await llm.generate(raw="p" * 508, strategy=NO_END)).samples[0]
    assert (len(sample.tokens), sample.finish_reason) == (4, "length")
    with pytest.raises(fp.ContextLengthError, match=r"600 tokens.*context of 512"):
        await llm.generate(raw="p" * 600)


async def test_a_deadline_holds_while_the_model_is_busy(local):
    llm, engine, _ = await local()
    before_each_pass(engine, lambda ids: time.sleep(0.01))
    assert (await llm.generate(raw="a", strategy=NO_END, deadline=0.5)).samples[0].finish_reason == "deadline"


async def test_a_borrowed_model_stays_fit_for_its_owner(device):
    model = tiny_model().to(device).train()
    backend = LocalBackend(model, byte_tokenizer())
    await fp.connect(backend).generate(raw="prompt", strategy="entropy", max_tokens=3)
    assert (model.training, model.config._attn_implementation) == (True, "eager")

    ids = torch.tensor([[1, 2, 3]], device=device)
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    assert_teacher_forced(model.eval(), await fp.connect(backend).generate(raw="prompt", max_tokens=3))
    await backend.aclose()


@pytest.mark.parametrize("beside", [[], ["sample"], [{"name": "sample", "temperature": 3}]])
async def test_an_exclusion_holds_beyond_the_ranks_that_it_names(local, beside):
    class EvenOnly(fp.Rule):
        needs = fp.Needs(ranks=1, prefill=True)

        def exclude(self, step, run):
            return [token for token in step.tokens if token.id % 2]

    llm, _, _ = await local()
    result = await llm.generate(raw="a", strategy=[EvenOnly(), *beside], n=8, max_tokens=10, seed=0)
    assert {token.id % 2 for sample in result.samples for token in sample.tokens} == {0}
