import math
from dataclasses import replace

import pytest

import forkpoint as fp
from forkpoint.testing import ToyBackend, ToyModel, distance, text_distribution
from tests.support.helpers import Avoid, table, toy


async def test_a_fork_is_at_the_most_surprising_token_and_draws_afresh():
    model = table({"": {"s": 1}, "s": {"a": 0.8, "b": 0.2}, "sa": {"x": 0.5, "y": 0.5}, "sb": {"x": 1}})
    own = {"sax": 0.4, "say": 0.4, "sbx": 0.2}
    # After a, the next token is the more surprising. After b, b itself is.
    expected = {(root, child): 0.4 * 0.5 for root in ("sax", "say") for child in ("sax", "say")}
    expected |= {("sbx", child): 0.2 * p for child, p in own.items()}
    assert distance(await text_distribution(ToyBackend(model), "tree", n=2), expected) < 1e-12


@pytest.mark.parametrize(
    ("n", "roots", "expected_roots"), [(30, None, 6), (7, None, 2), (1, None, 1), (12, 1, 1)]
)
async def test_leaves_share_their_parents_start_which_is_generated_once(n, roots, expected_roots):
    stream = toy(ToyModel.random("abc")).stream(
        "x", strategy={"name": "tree", "roots": roots}, n=n, max_tokens=8, seed=0
    )
    texts = [""] * n
    async for chunk in stream:
        texts[chunk.index] += chunk.text
    samples, usage = stream.result.samples, stream.result.usage
    assert texts == [sample.text for sample in samples]
    assert [sample.parent is None for sample in samples] == [index < expected_roots for index in range(n)]
    for sample, record in zip(
        samples[expected_roots:], stream.result.to_experiences()[expected_roots:], strict=True
    ):
        assert sample.fork_position > samples[sample.parent].fork_position
        assert sample.tokens[: sample.fork_position] == samples[sample.parent].tokens[: sample.fork_position]
        assert not record.factorizes
    assert (usage.requests, usage.discarded_tokens) == (n, 0)


async def test_outputs_too_short_to_fork_still_give_n_and_rules_hold_in_every_leaf():
    assert len((await toy(ToyModel.random()).generate("x", strategy="tree", n=9, max_tokens=1)).samples) == 9
    result = await toy(ToyModel.random("abc")).generate(
        "x", strategy=["tree", Avoid("c")], max_tokens=8, seed=0
    )
    assert not any("c" in sample.text for sample in result.samples)


async def test_it_forks_with_logprobs_switched_off_too():
    result = await toy(ToyModel.random("abc")).generate(
        "x", strategy="tree", n=5, max_tokens=4, logprobs=False
    )
    assert [sample.parent for sample in result.samples] == [None, 0, 0, 0, 0]


async def test_advantages_by_hand():
    (record,) = (await toy(ToyModel.script("a", "b")).generate("x")).to_experiences()  # three tokens
    records = [
        record,
        record,
        replace(record, parent=0, fork_position=1),
        replace(record, parent=2, fork_position=2),
    ]
    first, lone, middle, last = fp.tree_advantages(records, [1, 0, 0, 1])
    # The root's value is 1/2. Three leaves share a first token of value 2/3, and two a second of 1/2.
    shared, pair = (2 / 3 - 1 / 2) * 2 / math.sqrt(3), (0 + (1 / 2 - 2 / 3)) / math.sqrt(2)
    assert first == pytest.approx([shared, 1 / 2 + 1 / 3, 1 / 2 + 1 / 3])
    assert lone == pytest.approx([-1] * 3)
    assert (middle, last) == (pytest.approx([shared, pair, -1]), pytest.approx([shared, pair, 1]))
    with pytest.raises(fp.ConfigError, match="parent is missing"):
        fp.tree_advantages(records[3:], [1])
    with pytest.raises(fp.ConfigError, match="finite reward"):
        fp.tree_advantages(records, [1, 0, 0, math.nan])
