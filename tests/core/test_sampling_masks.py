"""Behaviour logprobs and sampling masks, against every outcome of a toy model."""

import json
import math
from collections import Counter, defaultdict

import numpy as np
import pytest

import forkpoint as fp
from forkpoint.strategies import Ban
from forkpoint.testing import ToyBackend, ToyModel, outcomes
from tests.support.agents import served
from tests.support.helpers import Insert, constant, toy
from tests.support.writing import FORMS, following, writing

ODDS = {"a": 0.4, "b": 0.3, "c": 0.15, "d": 0.1, "e": 0.04, "f": 0.01}
MODEL = constant(ODDS)


def sample(**settings):
    return {"name": "sample", **settings}


def allowed(mask, model=MODEL):
    return {piece for piece in ODDS if mask is None or model.token(piece).id in mask}


@pytest.mark.parametrize("window", [fp.ALL, 5])
@pytest.mark.parametrize(
    "strategy",
    [
        "greedy",
        "sample",
        sample(temperature=0.8, top_k=3),
        sample(top_p=0.8),
        sample(temperature=2, min_p=0.55),
        sample(temperature=0.5, min_p=0.1, top_k=50, top_p=0.9),
        [sample(top_k=2), sample(temperature=3)],
    ],
    ids=str,
)
async def test_they_are_those_of_the_draws(strategy, window):
    drawn = Counter()
    recorded = defaultdict(set)
    async for probability, result in outcomes(
        ToyBackend(MODEL, window=window), strategy, max_tokens=1, sampling_mask=True
    ):
        (record,) = result.to_experiences()
        assert (record.fidelity, record.behavior_mask[0], record.sampling_mask.known[0]) == (
            result.fidelity,
            True,
            True,
        )
        drawn[result.text] += probability
        recorded[result.text].add(
            (float(record.behavior_logprobs[0]), frozenset(allowed(record.sampling_mask[0])))
        )
    for text, ((logprob, mask),) in recorded.items():
        assert (math.exp(logprob), mask) == (pytest.approx(drawn[text], abs=1e-6), drawn.keys())


@pytest.mark.parametrize(
    ("strategy", "is_whole"),
    [(sample(temperature=0.7), True), (sample(top_p=0.999), False), (sample(top_k=6), False)],
)
async def test_a_record_says_what_lies_beyond_the_window(strategy, is_whole):
    result = await toy(MODEL, window=3).generate("x", strategy=strategy, max_tokens=1, sampling_mask=True)
    (record,) = result.to_experiences()
    assert (result.fidelity.exact, record.fidelity.codes) == (True, ("incomplete_record",))
    assert "top_k" in record.fidelity.notes[0].message
    assert (record.behavior_mask[0], record.sampling_mask.known[0]) == (False, is_whole)
    assert (record.sampling_mask[0] is None) == is_whole


async def test_after_a_ban_the_mask_lacks_the_banned_token():
    ban = Ban(phrases="a", whole_words=False)
    async for _, result in outcomes(
        ToyBackend(MODEL), [ban, sample(top_k=2)], max_tokens=1, sampling_mask=True
    ):
        expected = {"b", "c"} if result.samples[0].rewinds else {"a", "b"}
        assert allowed(result.to_experiences()[0].sampling_mask[0]) == expected


async def test_a_chosen_token_has_no_mask_and_an_inserted_one_has_itself():
    for strategy, expected in ((["diverse", "greedy"], set()), ([Insert("b"), "greedy"], {"b"})):
        result = await toy(MODEL).generate("x", strategy=strategy, n=1, max_tokens=2, sampling_mask=True)
        assert [allowed(mask) for mask in result.to_experiences()[0].sampling_mask] == [expected, {"a"}]


async def test_a_draft_that_a_grammar_has_checked_is_not_from_the_whole_vocabulary():
    model = writing("typed", following("tapestry", otherwise="rug"))
    result = await toy(model).generate(
        "x", strategy=Ban(phrases="tapestry"), seed=1, sampling_mask=True, **FORMS["typed"]
    )
    (sample,) = result.samples
    assert not result.to_experiences()[0].sampling_mask.known[sample.rejections[0].position :].any()


async def test_an_episode_joins_them_and_collate_pads_them():
    episode = toy(MODEL).episode("x", max_tokens=1, sampling_mask=True)
    await episode.generate(top_k=2)
    single = episode.to_experiences()[0]
    episode.add("y")
    await episode.generate()
    (record,) = episode.to_experiences()
    assert (single.temperature, single.sampling.top_k, record.sampling) == (1, 2, None)
    assert record.sampling_mask.known.tolist() == record.action_mask.tolist()
    assert (allowed(record.sampling_mask[0]), record.sampling_mask[-1]) == ({"a", "b"}, None)

    batch = fp.collate([single, record])
    last = len(record.tokens) - 1
    assert batch["sampling_mask"][:, record.prompt_length].tolist() == [record.sampling_mask[0].tolist()] * 2
    assert batch["sampling_mask"][1, last].tolist() == [-1, -1]
    assert np.argwhere(batch["sampling_mask_known"]).tolist() == [[0, 1], [1, 1], [1, last]]
    assert np.argwhere(~batch["sampling_mask_excludes"]).tolist() == [[0, 1], [1, 1]]
    assert batch["factorizes"].tolist() == [True, True]


async def test_they_survive_json_and_a_gateway():
    options = {"strategy": sample(top_k=2), "max_tokens": 3, "seed": 0, "sampling_mask": True}
    direct = toy(MODEL)
    (record,) = (await direct.generate("x", **options)).to_experiences()
    async with served(direct) as url, fp.connect(url) as llm:
        (received,) = (await llm.generate("x", **options)).to_experiences()
    read = fp.Experience.from_json(json.loads(json.dumps(received.to_json())))
    assert read.to_json() == record.to_json()
    assert (read.sampling, read.fidelity, allowed(read.sampling_mask[2])) == (
        record.sampling,
        record.fidelity,
        {"a", "b"},
    )


async def test_a_later_turn_draws_one_sample_and_keeps_only_what_its_prompt_adds():
    episode = toy(ToyModel.random("abcdefghij")).episode("x", strategy="diverse", max_tokens=2)
    results = []
    for turn in range(4):
        results.append(await episode.generate())
        episode.add(f"word {turn}")
    assert [len(result.samples) for result in results] == [8, 1, 1, 1]
    assert episode.results == results
    assert sum(len(turn.result.prompt_ids) for turn in episode._earlier) == len(results[-2].prompt_ids)
