"""Each regime, on a distribution whose entropy and varentropy can be worked out by hand."""

from dataclasses import astuple

import pytest

import forkpoint as fp
from forkpoint.core.sampling.step import Attention
from forkpoint.strategies import Entropy
from forkpoint.testing import ToyBackend, distance, text_distribution
from tests.support.helpers import constant, toy

ATTENTION = Attention(entropy=1.0, varentropy=2.0, agreement=0.1, interaction=2.0)


def peak_and_floor(peak, count):
    return constant({"top": peak, **{f"t{i}": (1 - peak) / count for i in range(count)}})


async def first_token(model, regime, **settings):
    result = await toy(model, **settings).generate("x", strategy="entropy", max_tokens=1)
    assert result.samples[0].tokens[0].labels == {"regime": regime}
    backend = ToyBackend(model, draft=fp.Sampling(temperature=0), **settings)
    return {text: p for (text,), p in (await text_distribution(backend, "entropy", max_tokens=1)).items()}


async def test_confident_takes_the_likeliest():
    # H = 0.0114, V = 0.0992
    assert await first_token(constant({"a": 0.999, "b": 0.001}), "confident") == {"a": 1}


async def test_clarify_inserts_text_and_then_samples():
    model = constant({f"{i:x}": 1 / 16 for i in range(16)})  # H = 4, V = 0
    tokens = (await toy(model).generate("x", strategy="entropy", max_tokens=4, seed=0)).samples[0].tokens
    assert [token.origin for token in tokens] == ["inserted", "sampled", "inserted", "sampled"]
    assert {token.labels["regime"] for token in tokens} == {"clarify"}
    assert tokens[0].text == " ..."
    assert tokens[1].behavior_logprob == pytest.approx(-2.70805)  # top-p 0.9 keeps 15 of 16


async def test_explore():
    # H = 4, V = 9. At T = 0.666 · 1.2 a floor token has (1/64)^1.251 = 0.0055 of the peak, under min-p.
    assert await first_token(peak_and_floor(0.5, 64), "explore") == {"top": 1}


async def test_uncertain():
    # H = 6, V = 25. At T = 2 a floor token has 1/32 of the peak, over min-p. Top-k leaves 26 of
    # them, 58/32 in all, and top-p 0.9 of that takes 21.
    got = await first_token(peak_and_floor(0.5, 1024), "uncertain")
    assert len(got) == 22
    assert got["top"] == pytest.approx(32 / 53)


async def test_adaptive():
    # H = 1.5, V = 0.25, so T = 0.666 · 1.525 = 1.01565, and p^(1/T) gives (0.49733, 0.25133, 0.25133).
    got = await first_token(constant({"a": 0.5, "b": 0.25, "c": 0.25}), "adaptive")
    assert distance(got, {"a": 1 - 0.50267**5, "b": 0.50267**5 - 0.25133**5, "c": 0.25133**5}) < 1e-5


@pytest.mark.parametrize(
    ("regime", "temperature", "min_p", "top_k", "top_p"),
    [
        ("confident", 0, 0.03, 27, 0.9),
        ("clarify", 0.666 * 1.5, 0.03, 27, 0.9),
        ("explore", 0.666 * 1.8, 0.03, 39, 0.9),
        ("uncertain", 2, 0.03, 27, 0.7),
        ("adaptive", 0.666 * (1 + 0.3 + 0.6 - 0.02), 0.015, 43, 1),
    ],
)
def test_attention_tunes_each_regime(regime, temperature, min_p, top_k, top_p):
    settings = Entropy().sampling(regime, uncertainty=1.0, a=ATTENTION)
    assert astuple(settings) == pytest.approx((1, temperature, min_p, top_k, top_p, 0, 0))


async def test_attention_reaches_the_draw_unless_switched_off():
    backend = ToyBackend(constant({"a": 0.5, "b": 0.25, "c": 0.25}), attention=ATTENTION)
    plain = await text_distribution(ToyBackend(backend.toy), "entropy", max_tokens=1)
    assert distance(await text_distribution(backend, Entropy(attention=False), max_tokens=1), plain) < 1e-12
    assert distance(await text_distribution(backend, "entropy", max_tokens=1), plain) > 0.01
    assert (await fp.connect(backend).generate("x", strategy="entropy", max_tokens=1)).fidelity.exact


def test_thresholds_are_settings():
    assert Entropy().regime(0.5, 0.05) == "adaptive"
    assert Entropy(low_entropy=1).regime(0.5, 0.05) == "confident"
