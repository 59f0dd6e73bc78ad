"""The reshaping rules, against values worked out by hand."""

import math

import numpy as np
import pytest
import torch
from transformers import TypicalLogitsWarper

import forkpoint as fp
from forkpoint.backends.local import LocalBackend
from forkpoint.strategies import AdaptiveTemperature, Dry, DynamicTemperature, Typical, Xtc
from forkpoint.testing import END, ToyBackend, ToyModel, text_distribution
from tests.support.helpers import constant, toy
from tests.support.simulated import UNPROBED, Simulated
from tests.support.tiny_models import byte_tokenizer, fresh_logprobs, tiny_model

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


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
@pytest.mark.parametrize("mass", [0.25, 0.5, 0.9])
async def test_typical_after_a_temperature_equals_transformers(temperature, mass):
    probabilities = {"a": 0.5, "b": 0.2, "c": 0.125, "d": 0.125, "e": 0.05}
    logits = torch.tensor([list(probabilities.values())]).log() / temperature
    expected = TypicalLogitsWarper(mass)(None, logits).softmax(-1)[0].tolist()
    strategy = [{"name": "sample", "temperature": temperature}, {"name": "typical", "mass": mass}]
    exact = await text_distribution(ToyBackend(constant(probabilities)), strategy, max_tokens=1)
    assert [exact.get((letter,), 0) for letter in probabilities] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("spread", [0.01, 1, 4, 12])
@pytest.mark.parametrize("mass", [0.05, 0.5, 0.9, 0.999])
def test_typical_on_a_whole_vocabulary_equals_transformers(spread, mass):
    logits = torch.from_numpy(-np.sort(np.random.default_rng(0).normal(scale=spread, size=5000)))
    step = fp.Step([fp.Token(b"x", id) for id in range(5000)], logits.log_softmax(-1).numpy())
    expected = TypicalLogitsWarper(mass)(None, logits[None]).softmax(-1)[0].numpy()
    reshaped = Typical(mass=mass).reshape(step.distribution(5000), step, None)
    assert reshaped.probabilities == pytest.approx(expected)


async def test_p_less():
    model = constant({"a": 0.4, "b": 0.35, "c": 0.15, "d": 0.1})
    exact = await text_distribution(ToyBackend(model), "p_less", max_tokens=1)
    assert exact == pytest.approx({("a",): 0.4 / 0.75, ("b",): 0.35 / 0.75})


async def test_top_n_sigma_reads_every_logit_or_is_refused():
    weights = np.exp([10, 8, 5, *[0] * 97])
    model = constant({f"{rank} ": weight / weights.sum() for rank, weight in enumerate(weights)})
    for n, kept in ((1, 1), (1.5, 2), (4, 3)):
        assert (
            len(
                await text_distribution(
                    ToyBackend(model, window=fp.ALL), {"name": "top_n_sigma", "n": n}, max_tokens=1
                )
            )
            == kept
        )
    with pytest.raises(fp.CapabilityError, match="needs full logits"):
        await toy(model, window=20).generate("x", strategy="top_n_sigma")


async def test_presence_and_frequency_penalties_count_the_output():
    def model(text):
        return {"a": 1} if len(text) < 3 else {"a": 1 / (1 + np.exp(-0.5)), "b": 1 / (1 + np.exp(0.5))}

    penalties = {"presence_penalty": 0.4, "frequency_penalty": 0.5}
    exact = await text_distribution(ToyBackend(ToyModel(model)), "sample", max_tokens=4, **penalties)
    assert exact["aaaa",] == pytest.approx(0.198, abs=1e-3)
    assert (
        await toy(ToyModel(model)).generate("x", strategy="greedy", max_tokens=4, **penalties)
    ).text == "aaab"


async def test_the_local_model_applies_them_on_the_device_as_the_rule_does():
    model = tiny_model()
    async with fp.connect(LocalBackend(model, byte_tokenizer())) as llm:
        for strategy in ("sample", ["sample", {"name": "typical", "mass": 1}]):
            result = await llm.generate(
                "x", strategy=strategy, max_tokens=24, presence_penalty=-2, frequency_penalty=0.5, seed=0
            )
            (record,) = result.to_experiences()
            *ids, last = record.tokens.tolist()
            counts = torch.tensor(ids[record.prompt_length :]).bincount(minlength=257)
            expected = (fresh_logprobs(model, ids)[-1] - 0.5 * counts + 2 * counts.sign()).log_softmax(-1)[
                last
            ]
            assert (record.behavior_logprobs[-1], result.fidelity.exact) == (
                pytest.approx(float(expected), abs=1e-3),
                True,
            )


async def test_a_server_gets_them_only_where_it_would_count_the_whole_reply(serve):
    dialect = {**UNPROBED["dialect"], "body": {"presence_penalty": 0, "frequency_penalty": 0}}  # as vLLM's
    server, llm = await serve(Simulated(ToyModel.script("a", "b")), **{**UNPROBED, "dialect": dialect})
    await llm.generate("x", frequency_penalty=0.5)
    assert server.bodies[0]["frequency_penalty"] == 0.5
    server.requests.clear()
    await llm.generate("x", frequency_penalty=0.5, strategy={"name": "ban", "phrases": ["z"]})
    assert not any(body["frequency_penalty"] for body in server.bodies)
