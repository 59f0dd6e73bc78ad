"""The guard for tool calls, typed output and `Check`.

A rule must do to a free string what it does to prose, which `test_guard` holds to a reference. So a string's
distribution is compared with that of the same model's prose.
"""

import functools
import random
from collections import Counter

import pytest

from forkpoint.strategies import Ban, Check, Greedy, Replace, Sample
from forkpoint.testing import END, ToyBackend, ToyModel, distance, outcomes
from tests.support.writing import FORMS, document, writing

EVERYWHERE = ["answer", "calls"]


def random_text(seed):
    @functools.cache
    def table(text):
        if len(text) >= 3 or text.endswith("c"):
            return {END: 1}
        rng = random.Random(f"{seed}:{text}")
        return {piece: rng.lognormvariate(0, 0.7) for piece in ["a", "b", "c"][len(text) // 2 :]}

    return table


RULES = {
    "ban": [Ban(phrases="ab", whole_words=False)],
    "two bans": [Ban(phrases="ab", whole_words=False), Ban(patterns="bbc")],
    "ban, cooler": [Ban(phrases="ba", whole_words=False), Sample(temperature=0.5)],
    "ban, top-k": [Ban(phrases="ab", whole_words=False), Sample(top_k=2)],
    "ban, greedy": [Ban(patterns="^.[ab]"), Greedy()],
    "replace": [Replace(find="bb", text="c", where=EVERYWHERE)],
}


async def shares(backend, rules, read, **options):
    found = Counter()
    async for probability, result in outcomes(backend, rules, **options):
        assert result.fidelity.exact, result.fidelity
        found[read(result.samples[0])] += probability
    return found


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", RULES)
async def test_a_string_has_the_distribution_that_prose_has(form, name):
    for seed in range(1):
        inside = random_text(seed)
        prose = ToyBackend(ToyModel(lambda text, inside=inside: inside(text.decode())))
        expected = await shares(prose, RULES[name], lambda sample: sample.text)
        backend = ToyBackend(writing(form, inside, path="x"))
        found = await shares(backend, RULES[name], lambda it: document(it)["content"], **FORMS[form])
        assert distance(found, expected) < 1e-9


@pytest.mark.parametrize("form", FORMS)
async def test_a_rule_reshapes_only_the_string_that_it_names(form):
    inside = random_text(0)
    prose = ToyBackend(ToyModel(lambda text: inside(text.decode())))
    expected = await shares(prose, [Sample(temperature=0.3)], lambda sample: sample.text)
    rule = Sample(temperature=0.3, where=["answer.content", "calls.write_file.content"])
    found = await shares(
        ToyBackend(writing(form, inside)), [rule], lambda it: document(it)["content"], **FORMS[form]
    )
    assert distance(found, expected) < 1e-9


@pytest.mark.parametrize(
    ("form", "each"), [("prose", "line"), ("prose", "reply"), ("typed", "line"), ("required", "call")]
)
async def test_check_is_rejection_sampling(form, each):
    def inside(text):
        return {END: 1} if text else {"bad": 0.5, "fine": 0.3, "good": 0.2}

    async def judge(piece):
        return "It is bad." if "bad" in piece.text else None

    model = ToyModel(lambda text: inside(text.decode())) if form == "prose" else writing(form, inside)
    found = Counter()
    walk = outcomes(ToyBackend(model), Check(judge=judge, each=each, tries=3), seed=0, **FORMS.get(form, {}))
    async for probability, result in walk:
        (sample,) = result.samples
        assert result.fidelity.exact == (sample.finish_reason != "rejected")
        if result.fidelity.exact:
            found[sample.text if form == "prose" else document(sample)["content"]] += probability
    assert found == pytest.approx({"fine": 0.6 * 0.875, "good": 0.4 * 0.875})
