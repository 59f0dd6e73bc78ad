import math
import statistics

import pytest

import forkpoint as fp
from forkpoint.strategies import Power, Smc
from forkpoint.testing import END, ToyBackend, ToyModel, outcomes, text_distribution
from tests.support.helpers import constant, table, toy

CASE = table({"": {"a": 0.4, "b": 0.6}, "b": {"x": 0.5, "y": 0.5}})


async def unnormalised(backend, strategy, **options):
    """E[Ẑ · 1(text)], which is the target's own weight for any number of particles."""
    weights = {}
    async for p, result in outcomes(backend, strategy, **options):
        if (log_z := result.details["log_normalizer"]) is not None:
            weights[result.text] = weights.get(result.text, 0) + p * math.exp(log_z)
    return weights


@pytest.mark.parametrize("resample_below", [0, 1])
@pytest.mark.parametrize("rules", [[], [{"name": "sample", "temperature": 2}]])
async def test_power_is_unbiased(resample_below, rules):
    weights = await unnormalised(
        ToyBackend(CASE), [Power(width=2, block=1, resample_below=resample_below), *rules]
    )
    assert weights == pytest.approx({"a": 0.4**4, "bx": 0.3**4, "by": 0.3**4})


async def test_power_gets_its_weights_from_the_window_where_the_draw_is_the_servers():
    weights = await unnormalised(ToyBackend(CASE, reveals_sampling=False), Power(width=2))
    assert weights == pytest.approx({"a": 0.4**4, "bx": 0.3**4, "by": 0.3**4})


@pytest.mark.slow
async def test_with_256_particles_power_is_near_its_target_and_a_low_temperature_is_not():
    results = [
        await toy(CASE).generate("x", strategy=Power(width=256, block=2), n=128, seed=it) for it in range(30)
    ]
    share = statistics.fmean(sample.text == "a" for result in results for sample in result.samples)
    assert share == pytest.approx(0.6124, abs=0.02)
    assert (await text_distribution(ToyBackend(CASE), "sample", temperature=0.25))["a",] == pytest.approx(
        0.1649, abs=1e-4
    )
    assert not results[0].to_experiences()[0].factorizes


@pytest.mark.parametrize("candidates", [1, 2, 1024])
async def test_a_mask_weighs_what_it_leaves_however_few_tokens_it_tests(candidates):
    search = Smc(constraint=lambda text, _: text in ("b", "d"), width=1, candidates=candidates)
    weights = await unnormalised(
        ToyBackend(constant({"a": 0.5, "b": 0.2, "c": 0.2, "d": 0.1})), search, max_tokens=1
    )
    assert weights == pytest.approx({"b": 0.2, "d": 0.1})


async def test_smc_undoes_the_bias_of_masking_and_takes_a_score():
    async def score(text):
        return math.log(3) * text.count("b")

    def ends_in_x(text, complete):
        return text.endswith("x") if complete else "y" not in text

    model = table({"": {"a": 0.9, "b": 0.1}, "a": {"x": 0.1, "y": 0.8, END: 0.1}, "b": {"x": 1}})
    search = Smc(constraint=ends_in_x, score=score, width=2, block=1, resample_below=1)
    assert await unnormalised(ToyBackend(model), search) == pytest.approx({"ax": 0.09, "bx": 0.3})


async def test_when_no_particle_survives_it_says_so():
    result = await toy(ToyModel.random()).generate("x", strategy=Smc(constraint=lambda *_: False), n=2)
    assert (len(result.samples), result.fidelity.codes) == (2, ("dead_end",))
    with pytest.raises(fp.ConfigError, match="only in Python"):
        Smc(score="len")


async def test_what_an_endpoint_does_not_list_carries_no_weight():
    model = constant({"a": 0.4, "b": 0.2, **{f"t{it}": 0.04 for it in range(10)}})
    search = Smc(constraint=lambda text, _: text == "b", width=1)
    assert await unnormalised(ToyBackend(model, window=3), search, max_tokens=1) == pytest.approx(
        {"b": 0.2}, rel=0.02
    )


async def test_a_stop_string_completes_the_text():
    search = Smc(constraint=lambda text, complete: text == "1" if complete else text in ("", "1"), width=1)
    assert await unnormalised(
        ToyBackend(ToyModel.script("1", "E", "ND")), search, stop="END"
    ) == pytest.approx({"1": 1})
