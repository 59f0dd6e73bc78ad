"""A server's own xtc and dry, corrected, give exactly what the rules give on full logits.

The server is a toy backend whose drafts follow llama.cpp's definitions, so that every outcome can be walked.
"""

import math
from dataclasses import replace

import numpy as np
import pytest

import forkpoint as fp
from forkpoint.backends.remote.servers.llamacpp import samplers as llamacpp_samplers
from forkpoint.core.sampling.step import Draft
from forkpoint.strategies import Ban, Dry, Sample, Xtc
from forkpoint.testing import END, ToyBackend, ToyModel, distance, outcomes, text_distribution
from tests.support.helpers import constant


def servers_xtc(weights, context, tokens, rng, threshold, probability):
    over = [rank for rank in np.argsort(-weights) if weights[rank] / weights.sum() >= threshold]
    if rng.chance(probability):
        weights[over[:-1]] = 0


def servers_dry(weights, context, tokens, rng, multiplier, base, allowed_length, breakers):
    for rank, token in enumerate(tokens):
        ends = [end for end in range(len(context)) if context[end] == token.text]
        repeats = [
            n for end in ends for n in range(end + 1) if context[end - n : end] == context[len(context) - n :]
        ]
        longest = max((n for n in repeats if not set(context[len(context) - n :]) & set(breakers)), default=0)
        if longest >= allowed_length and token.text not in breakers:
            weights[rank] *= math.exp(-multiplier * base ** (longest - allowed_length))


def servers_temperature(weights, context, tokens, rng, temperature):
    weights **= 1 / temperature


STAGES = {"xtc": servers_xtc, "dry": servers_dry, "temperature": servers_temperature}


class WithSamplers(ToyBackend):
    async def capabilities(self, needs):
        return replace(await super().capabilities(needs), runs_samplers=llamacpp_samplers.runs)

    async def open(self, prompt, ledger):
        cursor = await super().open(prompt, ledger)

        class Sampled(type(cursor)):
            def _step(self, text, ask):
                self.context_now = [*self.prompt_text.split(), *text.decode()]
                return super()._step(text, ask)

            def _draft_token(self, whole, ranks, ask):
                weights = whole.probabilities.copy()
                for name, settings in ask.samplers:
                    STAGES[name](weights, self.context_now, whole.tokens, ask.rng, **settings)
                rank = ask.rng.pick(weights)
                return Draft(whole.tokens[rank], float(whole.logprobs[rank]), rank if rank < ranks else None)

        cursor.__class__ = Sampled
        return cursor


@pytest.mark.parametrize(
    "strategy",
    [
        Xtc(),
        Xtc(probability=1, threshold=0.2),
        [Sample(temperature=0.7), Xtc()],
        [Xtc(), Sample(temperature=0.7)],
        Dry(allowed_length=1),
        [Dry(allowed_length=1), Xtc(probability=1)],
        [Xtc(probability=1), Ban(phrases="ab", whole_words=False)],
    ],
    ids=repr,
)
@pytest.mark.parametrize("seed", range(2))
async def test_the_distribution_is_the_rules_own(strategy, seed):
    model = ToyModel.random(["a", "b", "\n"], seed)
    options = {"prompt": "a b a b", "max_tokens": 2, "logprobs": False}
    expected = await text_distribution(ToyBackend(model), strategy, **options)
    assert distance(await text_distribution(WithSamplers(model), strategy, **options), expected) < 1e-9


async def test_a_narrow_window_is_enough_for_xtc_even_where_it_corrects():
    tail = dict.fromkeys("cdefg", 0.05)
    model = constant({END: 0.4, "a": 0.2, "b": 0.15, **tail})
    expected = await text_distribution(ToyBackend(model), Xtc(), max_tokens=1)
    narrow = WithSamplers(model, window=4)
    assert distance(await text_distribution(narrow, Xtc(), max_tokens=1, strict=True), expected) < 1e-9


async def test_a_window_that_may_hide_a_top_choice_is_noted():
    narrow = WithSamplers(constant({"a": 0.4, "b": 0.3, "c": 0.3}), window=2)
    assert {result.fidelity.codes async for _, result in outcomes(narrow, Xtc(), max_tokens=1)} == {
        ("partial_window",)
    }


async def test_where_the_two_agree_one_request_writes_the_reply():
    llm = fp.connect(WithSamplers(ToyModel.random("abc")))
    result = await llm.generate("a b :", strategy=[Dry(), Xtc()], max_tokens=40, seed=0)
    assert result.usage.requests == 1


@pytest.mark.parametrize("seed", range(3))
async def test_drys_index_survives_rewinds_and_a_growing_context(seed):
    """Each behaviour logprob against a search of the whole context."""
    model = constant({"a": 0.5, "b": 0.3, "c": 0.2})
    rules = [Dry(multiplier=0.1, base=1.1), Ban(phrases="cbc", whole_words=False)]
    result = await fp.connect(ToyBackend(model)).generate(":", strategy=rules, max_tokens=300, seed=seed)
    assert result.usage.rewinds > 0
    for position in (40, 270, 299):
        step = model.step()
        weights = step.probabilities.copy()
        servers_dry(weights, [":", *result.text[:position]], step.tokens, None, 0.1, 1.1, 2, (":",))
        token = result.samples[0].tokens[position]
        rank = "abc".index(token.text)
        with_and_without_c = [weights[rank] / weights.sum(), weights[rank] / weights[:2].sum()]
        assert any(math.exp(token.behavior_logprob) == pytest.approx(p) for p in with_and_without_c)
