import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import forkpoint as fp
from forkpoint.core.sampling.rng import Rng


def distribution(*weights):
    return fp.Distribution([fp.Token(bytes([97 + i])) for i in range(len(weights))], np.array(weights))


def window(probabilities, listed):
    tokens = [fp.Token(b"x", id) for id in range(listed)]
    return fp.Step(tokens, np.log(probabilities[:listed]), vocabulary=len(probabilities))


@pytest.mark.parametrize(
    ("reshape", "expected"),
    [
        (lambda d: d.temperature(0.5), np.array([1, 16, 4, 9]) / 30),
        (lambda d: d.temperature(0), [0, 1, 0, 0]),
        (lambda d: d.temperature(1e-9), [0, 1, 0, 0]),
        (lambda d: d.min_p(0.5), np.array([0, 4, 2, 3]) / 9),
        (lambda d: d.top_k(2), np.array([0, 4, 0, 3]) / 7),
        (lambda d: d.top_p(0.7), np.array([0, 4, 0, 3]) / 7),
        (lambda d: d.top_p(0.71), np.array([0, 4, 2, 3]) / 9),
        (lambda d: d.without(d.likeliest).top_k(1), [0, 0, 0, 1]),
        # Top-p sees what top-k left, renormalised: 4/7 is over 0.5 though 0.4 is not.
        (fp.Sampling(top_k=2, top_p=0.5).apply, [0, 1, 0, 0]),
        # Min-p sees the tempered weights: 9/16 stays and 4/16 goes.
        (fp.Sampling(temperature=0.5, min_p=0.5).apply, np.array([0, 16, 0, 9]) / 25),
    ],
)
def test_reshaping(reshape, expected):
    assert reshape(distribution(0.1, 0.4, 0.2, 0.3)).probabilities == pytest.approx(expected)


def test_best_of_five():
    assert distribution(0.5, 0.3, 0.2).best_of(5).probabilities == pytest.approx([0.96875, 0.03093, 0.00032])


def test_entropy_of_a_whole_window_is_exact():
    step = window(np.array([0.5, 0.25, 0.25]), listed=3)
    assert (step.entropy, step.varentropy) == pytest.approx((1.5, 0.25))
    assert not step.estimated


@pytest.mark.parametrize("exponent", [0.0, 0.7, 1.0, 1.3, 2.0, 4.0])
def test_the_tail_recovers_a_power_law(exponent):
    p = np.arange(1.0, 50_001) ** -exponent
    p /= p.sum()
    entropy = -(p * np.log2(p)).sum()
    step = window(p, listed=20)
    assert step.entropy == pytest.approx(entropy, abs=0.01)
    assert step.varentropy == pytest.approx((p * (np.log2(p) + entropy) ** 2).sum(), abs=0.05)
    assert step.distribution(100).weights == pytest.approx(p[:100], rel=0.02)
    assert step.estimated


@given(st.lists(st.floats(-80, 0), min_size=2, max_size=40), st.integers(1, 39), st.integers(41, 10**6))
def test_the_tail_is_finite_and_never_rises(logits, listed, vocabulary):
    p = np.sort(np.exp(logits))[::-1]
    step = window(p / p.sum(), min(listed, len(p) - 1))
    step.vocabulary = vocabulary
    assert np.isfinite([step.entropy, step.varentropy]).all()
    assert (np.diff(step.distribution(60).weights) <= 1e-15).all()


@given(
    weights=st.lists(st.sampled_from([1.0, 0.5, 0.3, 0.1, 0.01, 1e-9]), min_size=1, max_size=8),
    listed=st.integers(1, 8),
    ranks=st.integers(0, 12),
    settings=st.lists(
        st.builds(
            fp.Sampling,
            temperature=st.sampled_from([0, 0.01, 0.5, 1, 3]),
            min_p=st.sampled_from([0, 0.1, 0.5, 1]),
            top_k=st.integers(0, 10),
            top_p=st.sampled_from([0.1, 0.5, 0.8, 1]),
        ),
        max_size=2,
    ),
    draws=st.sampled_from([None, 1, 5]),
)
def test_the_fast_path_for_short_windows_gives_what_the_arrays_give(weights, listed, ranks, settings, draws):
    logprobs = np.log(sorted(weights, reverse=True) / np.sum(weights))[:listed]
    fast = fp.Step([fp.Token(b"", id) for id in range(len(logprobs))], logprobs).distribution(ranks)
    plain = fp.Distribution(fast.tokens, fast.weights.copy(), np.arange(len(fast.weights)))
    assert type(fast) is not type(plain)
    for sampling in settings:
        fast, plain = sampling.apply(fast), sampling.apply(plain)
    if draws:
        fast, plain = fast.best_of(draws), plain.best_of(draws)
    assert fast.probabilities == pytest.approx(plain.probabilities, abs=1e-12)
    assert fast._probability(0) == pytest.approx(plain._probability(0))
    assert fast._listed().lost_mass == pytest.approx(plain._listed().lost_mass, abs=1e-12)
    assert fast._listed().probabilities == pytest.approx(plain._listed().probabilities, abs=1e-12)


def test_a_pick_from_a_whole_vocabulary_is_that_from_its_possible_tokens():
    ranks = [0, 7, 1023, 1024, 1025, 4999]
    possible = np.array([3.0, 1, 2, 2, 1, 3])
    whole = np.zeros(5000)
    whole[ranks] = possible
    picks = [Rng(seed).pick(whole) for seed in range(200)]
    assert picks == [ranks[Rng(seed).pick(possible)] for seed in range(200)]
    assert set(picks) == set(ranks)
