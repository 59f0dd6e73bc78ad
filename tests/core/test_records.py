import math
from dataclasses import dataclass

import numpy as np
import pytest
from openai.types.chat import ChatCompletion

import forkpoint as fp
from forkpoint.testing import ToyBackend, ToyModel, outcomes, text_distribution
from tests.support.helpers import Insert, RewindOnce, constant, table, toy

ABC = constant({"a": 0.5, "b": 0.3, "c": 0.2})


async def test_ids_are_the_ones_sampled():
    model = ToyModel.script("hel", "lo")
    model.token("hello")
    (record,) = (await toy(model).generate("x", max_tokens=2)).to_experiences()
    assert record.tokens[record.prompt_length :].tolist() == [model.token("hel").id, model.token("lo").id]
    assert record.response_text == "hello"


async def test_inserted_text_is_masked():
    result = await toy(ABC).generate(
        token_ids=[7, 8, 9, 10, 11], strategy=[Insert("b"), "greedy"], max_tokens=4
    )
    (record,) = result.to_experiences()
    assert (len(record.tokens), record.prompt_length) == (9, 5)
    assert (record.tokens.dtype, record.logprobs.dtype) == (np.int32, np.float32)
    assert record.logprobs == pytest.approx(np.log([0.3, 0.5, 0.5, 0.5]))
    assert record.action_mask.tolist() == [False, True, True, True]
    assert (record.finish_reason, record.truncate_status) == ("length", "response_truncated")


async def test_end_of_text_is_trained_on():
    (record,) = (await toy(ToyModel.script("a")).generate("x")).to_experiences()
    assert (record.action_mask.tolist(), record.truncate_status) == ([True, True], None)


@pytest.mark.parametrize(
    "strategy", ["entropy", {"name": "sample", "temperature": 0.5, "top_k": 2}, "sample"]
)
async def test_behaviour_logprobs_give_the_probability_of_the_sequence(strategy):
    totals, claimed = {}, {}
    async for p, result in outcomes(ToyBackend(ToyModel.random()), strategy, max_tokens=2):
        (record,) = result.to_experiences()
        assert record.factorizes
        totals[result.text] = totals.get(result.text, 0) + p
        claimed[result.text] = math.exp(record.behavior_logprobs.sum())
    assert claimed == pytest.approx(totals, rel=1e-5)


async def test_a_behaviour_logprob_that_is_not_known_is_marked_absent():
    (record,) = (await toy(ABC, window=2).generate("x", temperature=0.7, max_tokens=3)).to_experiences()
    assert (record.logprob_mask.all(), record.behavior_mask.any(), record.factorizes) == (True, False, False)


async def test_a_chosen_token_is_trainable_and_marked():
    record = (await toy(ABC).generate("x", strategy="diverse", n=2, max_tokens=2)).to_experiences()[0]
    assert (record.chosen_mask.tolist(), record.action_mask.tolist()) == ([True, False], [True, True])
    assert not record.factorizes


async def test_a_rewound_sample_says_so():
    (record,) = (await toy(ABC).generate("x", strategy=RewindOnce(2, to=1), max_tokens=3)).to_experiences()
    assert record.behavior_mask.all()
    assert not record.factorizes


async def test_a_sample_that_a_rule_could_have_rewound_does_not_factorize():
    """The ban makes " dig" certain, although a sample that drew it at once records a probability of 0.1."""
    model = table({"": {" delve": 0.9, " dig": 0.1}})
    result = await toy(model).generate("x", strategy={"name": "ban", "phrases": ["delve"]}, n=40, seed=0)
    assert any(sample.rewinds == 0 for sample in result.samples)
    assert not any(record.factorizes for record in result.to_experiences())


async def test_a_sample_that_could_have_backed_out_of_a_dead_end_does_not_factorize():
    @dataclass(frozen=True)
    class NothingAfterA(fp.Rule[None]):
        def exclude(self, step, run):
            return step.tokens if run.text == b"a" else ()

        def reach(self, position, run):
            return 0

    result = await toy(ABC).generate("x", strategy=NothingAfterA(), max_tokens=2, n=8, seed=0)
    assert {sample.rewinds for sample in result.samples} == {0, 1}
    assert not any(record.factorizes for record in result.to_experiences())


async def first_token_odds(backend, strategy, **options):
    odds = await text_distribution(backend, strategy, max_tokens=1, **options)
    return {text: probability for (text,), probability in odds.items()}


@pytest.mark.parametrize("where", ["thinking", "calls"])
@pytest.mark.parametrize(
    ("options", "odds"),
    [
        ({"temperature": 0}, {"a": 1}),
        ({"top_k": 2}, {"a": 0.625, "b": 0.375}),
        ({"presence_penalty": 0.1}, {"a": 0.5, "b": 0.3, "c": 0.2}),
    ],
)
async def test_a_calls_options_apply_to_an_answer_that_greedy_leaves_alone(where, options, odds):
    totals = await first_token_odds(ToyBackend(ABC), {"name": "greedy", "where": where}, **options)
    assert totals == pytest.approx(odds)


@pytest.mark.parametrize("window", [{}, {"window": 20}], ids=["all logits", "a window"])
@pytest.mark.parametrize("cut", [{"name": "greedy"}, {"name": "sample", "top_k": 2}, {"name": "entropy"}])
async def test_a_cut_in_the_thinking_leaves_the_answer_the_whole_distribution(cut, window):
    size = window.get("window", 200)
    odds = {f"<{index}>": 2 * (size - index) / (size * (size + 1)) for index in range(size)}
    totals = await first_token_odds(ToyBackend(table({"": odds}), **window), {**cut, "where": "thinking"})
    assert totals == pytest.approx(odds)


async def test_a_branch_names_its_parent():
    class Pair(fp.Search):
        async def run(self, root, n):
            trunk = await root.fork().extend(2)
            twig = trunk.fork()
            return [await trunk.extend(), await twig.extend()]

    result = await toy(ABC).generate("x", strategy=Pair(), max_tokens=4)
    assert [(it.parent, it.fork_position) for it in result.to_experiences()] == [(None, 0), (0, 2)]
    assert (result.usage.kept_tokens, result.usage.discarded_tokens) == (8, 0)


async def test_chat_completion():
    model = ToyModel.script("a", "é")
    result = await toy(model).generate("one two", n=2, top_logprobs=1)
    completion = result.to_chat_completion(token_ids=True)
    assert isinstance(completion, ChatCompletion)
    assert [(it.index, it.message.content, it.finish_reason) for it in completion.choices] == [
        (0, "aé", "stop"),
        (1, "aé", "stop"),
    ]
    entries = completion.choices[0].logprobs.content
    assert [(it.token, it.bytes, it.logprob) for it in entries] == [("a", [97], 0), ("é", [195, 169], 0)]
    assert entries[0].top_logprobs[0].token == "a"
    assert completion.choices[0].token_ids == [model.token(piece).id for piece in ("a", "é", "")]
    assert completion.prompt_token_ids == list(result.prompt_ids)
    assert (completion.usage.completion_tokens, completion.forkpoint["fidelity"]["exact"]) == (6, True)
