"""Whole-sequence distributions under draft and verify, against targets worked out here in plain Python."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pytest

import forkpoint as fp
from forkpoint.core.sampling import verify
from forkpoint.core.sampling.step import Draft, Step
from forkpoint.testing import END, ToyBackend, ToyModel, distance, outcomes, text_distribution
from tests.support.helpers import constant

MODEL = ToyModel.random(seed=3)
LENGTH = 3
CREATIVE = {"name": "creative", "top_k_threshold_flat": 2, "top_p_flat": 0.55}

SERVERS = {
    "hinted": {},
    "greedy drafts": {"draft": fp.Sampling(temperature=0)},
    "neutral, one token": {"draft": fp.Sampling(), "draft_length": 1},
    "hot top 2, two tokens": {"draft": fp.Sampling(temperature=3, top_k=2), "draft_length": 2},
    "unknown q": {"draft": fp.Sampling(temperature=0.7, top_k=2), "reveals_sampling": False},
}


@dataclass(frozen=True)
class Contrary(fp.Rule):
    """Prefers what the model does not."""

    def reshape(self, distribution, step, run):
        return fp.Distribution(distribution.tokens, 1 / distribution.weights)


def raw(text):
    step = MODEL.step(text)
    return dict(zip((token.text for token in step.tokens), step.probabilities.tolist(), strict=True))


def normalised(weights):
    return {piece: weight / sum(weights.values()) for piece, weight in weights.items()}


def contrary_target(text):
    return normalised({piece: 1 / p for piece, p in raw(text).items()})


def entropy_target(text):
    p = raw(text)
    entropy = -sum(it * math.log2(it) for it in p.values())
    u = entropy + sum(it * (math.log2(it) + entropy) ** 2 for it in p.values())
    assert 0.2 < u < 5, "this model stays in the adaptive regime"
    hot = {piece: it ** (1 / (0.666 * (1 + 0.3 * u))) for piece, it in p.items()}
    floor = max(0.01, 0.03 * (1 - 0.5 * u)) * max(hot.values())
    nucleus = {}
    for piece, it in normalised({piece: it for piece, it in hot.items() if it >= floor}).items():
        if sum(nucleus.values()) < 0.9:
            nucleus[piece] = it
    best, below = {}, 0.0
    for piece, it in reversed(normalised(nucleus).items()):
        best[piece], below = (below + it) ** 5 - below**5, below + it
    return best


def sequences(target, length=LENGTH, text=""):
    if len(text) == length:
        return {(text,): 1.0}
    totals = defaultdict(float)
    for piece, p in target(text).items():
        for key, rest in (
            {(text,): 1.0} if piece == END else sequences(target, length, text + piece)
        ).items():
            totals[key] += p * rest
    return totals


def creative_sequences(text="", checkpoint=None, ended=False):
    if ended or len(text) == LENGTH:
        return {(text,): 1.0}
    p = raw(text)
    if (top := next(iter(p))) != END:
        del p[top]
    flat = next(iter(normalised(p).values())) < 0.55
    p = normalised({piece: it * (0.8 if piece == END else 1) for piece, it in p.items()})
    likeliest, totals = max(p, key=p.get), defaultdict(float)
    for piece, chance in p.items():
        mark = checkpoint if piece == likeliest else (text, likeliest)
        before, taken, mark = (*mark, None) if flat and mark else (text, piece, mark)
        for key, rest in creative_sequences(before + taken, mark, taken == END).items():
            totals[key] += chance * rest
    return totals


TARGETS = {
    "entropy": ("entropy", lambda: sequences(entropy_target)),
    "creative": (CREATIVE, creative_sequences),
    "own rule": (Contrary(), lambda: sequences(contrary_target)),
}


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize("rule", TARGETS)
async def test_sequences_follow_the_target(rule, server):
    strategy, target = TARGETS[rule]
    backend = ToyBackend(MODEL, **SERVERS[server])
    if (rule, server) == ("creative", "unknown q"):
        backend.draft = fp.Sampling(temperature=0)  # with its rewinds, random drafts have too many outcomes
    got = await text_distribution(backend, strategy, max_tokens=LENGTH)
    assert distance(got, target()) < 1e-9


@pytest.mark.slow
async def test_the_creative_case_does_rewind():
    runs = outcomes(ToyBackend(MODEL), CREATIVE, max_tokens=LENGTH)
    assert 0.1 < sum([p async for p, result in runs if result.usage.rewinds]) < 0.9


@pytest.mark.parametrize("server", ["greedy drafts", "hot top 2, two tokens"])
@pytest.mark.parametrize(("strategy", "target"), [("entropy", entropy_target), (Contrary(), contrary_target)])
async def test_two_forks_are_independent(strategy, target, server):
    got = await text_distribution(ToyBackend(MODEL, **SERVERS[server]), strategy, n=2, max_tokens=2)
    single = sequences(target, length=2)
    assert distance(got, {a + b: p * q for a, p in single.items() for b, q in single.items()}) < 1e-9


@pytest.mark.parametrize("strategy", ["sample", Contrary()])
async def test_forks_of_a_seen_position_are_not_copies(strategy):
    @dataclass(frozen=True)
    class LookThenFork(fp.Search):
        async def run(self, root, n):
            first = await root.fork().extend()
            return [first, await root.fork().extend()]

    got = await text_distribution(ToyBackend(MODEL), [LookThenFork(), strategy], max_tokens=1)
    single = sequences(raw if strategy == "sample" else contrary_target, length=1)
    assert distance(got, {a + b: p * q for a, p in single.items() for b, q in single.items()}) < 1e-9


@pytest.mark.parametrize("rule", TARGETS)
async def test_a_broken_acceptance_step_is_caught(rule, monkeypatch):
    monkeypatch.setattr(verify, "accepts", lambda target, draft, rng: target > 0)
    strategy, target = TARGETS[rule]
    backend = ToyBackend(MODEL, draft=fp.Sampling())
    assert distance(await text_distribution(backend, strategy, max_tokens=LENGTH), target()) > 1e-3


async def test_a_draft_from_outside_the_window_is_rejected_and_the_lost_mass_reported():
    backend = ToyBackend(constant({"a": 0.5, "b": 0.25, "c": 0.15, "d": 0.1}), window=3, draft=fp.Sampling())
    strategy = [{"name": "sample", "top_k": 4}, "sample"]
    got = await text_distribution(backend, strategy, max_tokens=1)
    assert distance(got, {("a",): 5 / 9, ("b",): 2.5 / 9, ("c",): 1.5 / 9}) < 1e-9

    fidelity = (await fp.connect(backend).generate("x", strategy=strategy, max_tokens=3)).fidelity
    assert fidelity.codes == ("lost_mass",)
    assert fidelity.lost_mass == pytest.approx(0.1, abs=0.01)


def test_acceptance_rate_and_residual():
    class Recorder:
        def chance(self, probability):
            self.asked = probability
            return False

        def pick(self, weights):
            self.residual = weights / weights.sum()
            return 1

    tokens, rng = [fp.Token(bytes([it])) for it in b"abc"], Recorder()
    step = Step(tokens, np.log([0.5, 0.25, 0.15]), Draft(tokens[0], rank=0, sampling=fp.Sampling()))
    verify.draw(np.array([0.2, 0.5, 0.3]), step, rng)
    assert rng.asked == pytest.approx(0.4)
    assert rng.residual == pytest.approx([0, 0.625, 0.375])


async def test_the_real_generator_follows_the_target_too():
    result = await fp.connect(ToyBackend(MODEL)).generate(
        "x", strategy=Contrary(), n=3000, max_tokens=1, seed=0
    )
    texts = [sample.text for sample in result.samples]
    seen = {(text,): texts.count(text) / len(texts) for text in set(texts)}
    assert distance(seen, sequences(contrary_target, length=1)) < 0.03
