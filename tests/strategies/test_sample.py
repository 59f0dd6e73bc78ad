import pytest

from forkpoint.client import specs
from forkpoint.strategies import Creative, Diverse, Entropy, Greedy, Sample
from forkpoint.testing import ToyBackend, text_distribution
from tests.support.helpers import constant, toy

MODEL = constant({"a": 0.4, "b": 0.3, "c": 0.2, "d": 0.1})


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [4, 3, 2, 1]),
        ({"temperature": 0.5}, [16, 9, 4, 1]),
        ({"top_k": 2}, [4, 3]),
        ({"top_p": 0.8}, [4, 3, 2]),
        ({"min_p": 0.6}, [4, 3]),
        ({"temperature": 0}, [1]),
    ],
)
@pytest.mark.parametrize("strategy", [None, ["sample", "sample"]], ids=["by the backend", "verified"])
async def test_settings(options, weights, strategy):
    got = await text_distribution(ToyBackend(MODEL), strategy, max_tokens=1, **options)
    assert got == pytest.approx({(text,): w / sum(weights) for text, w in zip("abcd", weights, strict=False)})


@pytest.mark.parametrize("strategy", ["sample", "greedy"])
async def test_one_request_a_sample_and_no_window_limit(strategy):
    result = await toy(MODEL, window=1).generate("x", strategy=strategy, n=3, max_tokens=200)
    assert (result.usage.requests, result.usage.discarded_tokens, result.fidelity.exact) == (3, 0, True)


async def test_a_setting_that_cannot_be_applied_is_noted():
    result = await toy(MODEL).generate("x", strategy=Sample(repetition_penalty=1.2), max_tokens=2)
    assert result.fidelity.codes == ("ignored_setting",)


@pytest.mark.parametrize(
    ("spec", "rules"),
    [
        ("entropy", [Entropy(temperature=0.5, top_p=0.7)]),
        ("creative", [Creative(temperature=0.5), Sample(top_p=0.7)]),
        (["creative", "entropy"], [Creative(temperature=0.5), Entropy(top_p=0.7)]),
        ("greedy", [Greedy()]),
        ("diverse", []),
    ],
)
def test_a_calls_values_become_the_strategys_base_values(spec, rules):
    strategy = specs.parse(spec, {"temperature": 0.5, "top_p": 0.7})
    assert strategy.rules == rules
    assert spec != "diverse" or strategy.search == Diverse(temperature=0.5, top_p=0.7)
