"""The reshaping rules, against values worked out by hand."""

import math

import pytest

from forkpoint.strategies import AdaptiveTemperature, Dry, DynamicTemperature, Typical, Xtc
from forkpoint.testing import END, ToyBackend, ToyModel, text_distribution
from tests.support.helpers import constant, toy

P = {"a": 0.5, "b": 0.25, "c": 0.15, "d": 0.06, "e": 0.04}


async def first(rule, probabilities=P, **backend):
    exact = await text_distribution(ToyBackend(constant(probabilities), **backend), rule, max_tokens=1)
    return {text: p for (text,), p in exact.items() if p > 1e-15}


def powered(probabilities, beta):
    total = sum(p**beta for p in probabilities.values())
    return {piece: p**beta / total for piece, p in probabilities.items()}


@pytest.mark.parametrize("window", [2, 5])
async def test_dynamic_temperature(window):
    spread = -(2 / 3 * math.log(2 / 3) + 1 / 3 * math.log(1 / 3)) / math.log(2)
    rule = DynamicTemperature(min_temperature=0.2, max_temperature=2, exponent=2, top_k=2)
    assert await first(rule, window=window) == pytest.approx(
        powered({"a": 2, "b": 1}, 1 / (0.2 + 1.8 * spread**2))
    )
    assert await first(rule, {"a": 1}) == {"a": 1}


@pytest.mark.parametrize(
    ("entropy", "beta"), [(0.4, 1), (0.8, 1), (1, 1.270), (2, 2.099), (3, 2.250), (4, 2.389)]
)
async def test_adaptive_temperature(entropy, beta):
    def spread(top):
        return {"top": top, **{f"t{index}": (1 - top) / 60 for index in range(60)}}

    low, high = 1 / 61, 1
    for _ in range(50):  # bisect for the distribution with that entropy
        top = (low + high) / 2
        low, high = (
            (top, high) if -sum(p * math.log(p) for p in spread(top).values()) > entropy else (low, top)
        )
    assert (await first(AdaptiveTemperature(), spread(top)))["top"] == pytest.approx(
        powered(spread(top), beta)["top"], rel=2e-3
    )


async def test_xtc():
    cut = {"c": 0.6, "d": 0.24, "e": 0.16}
    assert await first(Xtc(probability=1)) == pytest.approx(cut)
    assert await first(Xtc(probability=0.2)) == pytest.approx(
        {it: 0.8 * p + 0.2 * cut.get(it, 0) for it, p in P.items()}
    )
    assert await first(Xtc(threshold=0.3, probability=1)) == pytest.approx(P)
    for spared in (END, ".\n"):
        assert await first(Xtc(probability=1), {spared: 0.6, "a": 0.4}) == pytest.approx(
            {spared: 0.6, "a": 0.4}
        )


async def test_a_rules_own_coin_leaves_the_behaviour_logprob_unknown():
    tokens = [
        (await toy(constant(P)).generate("x", strategy=Xtc(probability=it), max_tokens=1))
        .samples[0]
        .tokens[0]
        for it in (0.5, 1)
    ]
    assert [token.behavior_logprob is None for token in tokens] == [True, False]


async def test_typical_can_drop_the_likeliest_token():
    # H is 1.28 nats, and the surprisals are 0.69, 1.39, 1.90, 2.81 and 3.22.
    assert await first(Typical(mass=0.2)) == {"b": 1}
    assert await first(Typical(mass=0.8)) == pytest.approx(powered({"a": 0.5, "b": 0.25, "c": 0.15}, 1))


@pytest.mark.parametrize(
    ("prompt", "output", "settings", "penalty"),
    [
        ("x", "abcab", {}, 0.8),
        ("x", "xabcxab", {}, 0.8 * 1.75),
        ("x", "xabcxab", {"allowed_length": 4}, 0),
        ("x", "bcab", {}, 0),
        ("x", "x:bcx:b", {}, 0),
        ("x", "x:abcx:ab", {}, 0.8),
        ("a b c", "ab", {}, 0.8),
        ("a b c", "ab", {"include_prompt": False}, 0),
    ],
)
async def test_dry(prompt, output, settings, penalty):
    model = ToyModel(lambda text: {output[len(text)]: 1} if len(text) < len(output) else {"c": 0.5, "d": 0.5})
    exact = await text_distribution(
        ToyBackend(model), Dry(**settings), prompt=prompt, max_tokens=len(output) + 1
    )
    assert exact[output + "c",] == pytest.approx(1 / (1 + math.exp(penalty)))
