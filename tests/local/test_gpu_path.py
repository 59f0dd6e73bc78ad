"""What a GPU runs, on the CPU: gathered attention, buckets, and graphs. A trace stands in for a graph."""

import warnings

import pytest
import torch

import forkpoint as fp
from forkpoint.backends.local import LocalBackend, engine, gathering, graphs
from forkpoint.backends.local.attention import Span
from tests.local.test_cache import wander
from tests.support.tiny_models import ARCHITECTURES, assert_teacher_forced, byte_tokenizer, tiny_model

MIXTURES = ("gpt_oss", "mixtral", "qwen3_moe")
"""Mixtures of experts get no graphs."""


def rerun(run, device, sibling):
    return run


def traced(run, device, sibling):
    """Like a CUDA graph, a trace keeps the operations and their tensors, and none of the Python."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with warnings.catch_warnings(action="ignore"):
        return make_fx(run)()


@pytest.fixture
def as_on_gpu(monkeypatch, tmp_path):
    """Gives a model and a backend for it, with a stand-in for `CudaGraph`."""

    def load(stand_in, architecture="llama", **settings):
        monkeypatch.setattr(engine, "is_gpu", lambda device: True)
        monkeypatch.setattr(graphs, "CudaGraph", stand_in)
        model = tiny_model(architecture)
        model.save_pretrained(tmp_path)
        return model, LocalBackend(tmp_path, byte_tokenizer(), **{"cache_tokens": 4096, **settings})

    return load


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_each_architecture(as_on_gpu, architecture, caplog):
    model, backend = as_on_gpu(rerun, architecture, cache_tokens=400, batch_tokens=7, max_batch=6)
    await wander(backend, model, seed=architecture)
    assert ("graphs are off" in caplog.text) == (architecture in MIXTURES)
    await backend.aclose()


async def test_a_recording_serves_other_tokens_positions_and_batches(as_on_gpu, caplog):
    recorded = []
    model, backend = as_on_gpu(lambda *given: recorded.append(given) or traced(*given))
    llm = fp.connect(backend)
    for n, prompt in [(5, [1, 2, 3]), (6, [9] * 20)]:
        result = await llm.generate(token_ids=prompt, strategy="entropy", n=n, max_tokens=12, seed=0)
        assert_teacher_forced(model, result)
    assert 0 < len(recorded) <= 4
    assert "graphs are off" not in caplog.text


def stale(run, device, sibling):
    outputs = run()
    return lambda: outputs


def failing(run, device, sibling):
    run()
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("stand_in", "cause"), [(stale, "other values"), (failing, "not permitted")])
async def test_a_graph_that_is_wrong_or_fails_is_logged_and_changes_nothing(
    as_on_gpu, stand_in, cause, caplog
):
    model, backend = as_on_gpu(stand_in)
    assert_teacher_forced(
        model, await fp.connect(backend).generate(token_ids=[1, 2], n=3, max_tokens=6, seed=0)
    )
    (message,) = [message for message in caplog.messages if "CUDA graphs are off" in message]
    assert cause in message


async def test_scoring(as_on_gpu):
    model, backend = as_on_gpu(rerun, batch_tokens=4)
    ids = list(range(10))
    expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(9), ids[1:]]
    assert await backend.score(ids) == pytest.approx(expected.tolist(), abs=1e-4)


async def test_cudnn_attention_is_off_for_a_pass_and_no_longer():
    model = tiny_model()
    seen = []
    model.register_forward_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    await fp.connect(LocalBackend(model, byte_tokenizer())).generate(token_ids=[1], max_tokens=2, seed=0)
    assert (seen[-1], torch.backends.cuda.cudnn_sdp_enabled()) == (False, True)


def test_buckets():
    assert sorted({gathering.bucket(size) for size in range(1, 65)}) == [
        1,
        2,
        3,
        4,
        6,
        8,
        12,
        16,
        24,
        32,
        48,
        64,
    ]
    assert all(size <= gathering.bucket(size) < 1.5 * size for size in range(1, 5000))


@pytest.mark.parametrize(
    ("lengths", "calls"),
    [([200] * 64, 1), (range(300, 900, 10), 1), ([30_000, *[500] * 63], 2), ([9000] * 64, 4)],
)
def test_padding_at_most_doubles_the_work_and_keeps_masks_aligned(lengths, calls):
    spans = [Span(list(range(length)), length - 1) for length in lengths]
    shared = [[spans[index] for index in call] for call in gathering.calls_for(spans)]
    shapes = [gathering.path_table(call, gathering.bucket(len(call)))[:, 1:].shape for call in shared]
    assert (len(shapes), sum(map(len, shared))) == (calls, len(spans))
    assert sum(rows * keys for rows, keys in shapes) <= 2 * sum(lengths)
    assert all(keys % 16 == 0 for _, keys in shapes)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_real_graphs_stay_on_and_give_the_eager_logprobs(architecture, dtype, gpu, tmp_path):
    tiny_model(architecture).save_pretrained(tmp_path)
    settings = {"device": gpu, "dtype": dtype, "cache_tokens": 4096}
    backend = LocalBackend(tmp_path, byte_tokenizer(), **settings)
    result = await fp.connect(backend).generate(
        token_ids=[1, 2, 3], strategy="entropy", n=5, max_tokens=80, seed=0
    )
    assert ((await backend.describe())["CUDA graphs"] == "off") == (architecture in MIXTURES)
    eager = LocalBackend(tmp_path, byte_tokenizer(), cuda_graphs=False, **settings)
    tokens = result.samples[0].tokens
    scores = (await eager.score([1, 2, 3, *(token.id for token in tokens)]))[2:]
    assert scores == pytest.approx(
        [token.logprob for token in tokens], abs=1e-3 if dtype == "float32" else 0.3
    )
