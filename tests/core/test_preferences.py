"""Preference data from what the rules took back."""

from pathlib import Path

import pytest

import forkpoint as fp
from forkpoint.batch import job, read_experiences, read_preferences
from forkpoint.batch.rows import Source
from forkpoint.strategies import Ban, Check, Replace
from forkpoint.testing import END, ToyModel
from tests.support.helpers import table, toy
from tests.support.simulated import UNPROBED, Simulated
from tests.support.writing import FORMS, following, writing

WORDS = {" tapestry": 0.5, " mosaic": 0.3, " rug": 0.1, " blend": 0.0999, " odd": 0.0001}
RICH = table(
    {"": {"A rich": 1}, "A rich": WORDS}
    | {f"A rich{word}": {" of": 1} for word in WORDS}
    | {f"A rich{word} of": {" life.": 1} for word in WORDS}
)
BAN = Ban(phrases=["tapestry", "mosaic"])


def pairs(result):
    return [(row["prompt"], row["chosen"], row["rejected"]) for row in result.to_preferences()]


async def test_each_rejected_phrase_is_paired_with_as_many_tokens_that_passed():
    rows = (await toy(RICH).generate("Say:", strategy=[BAN, "greedy"])).to_preferences()
    assert [row["rejected"] for row in rows] == [" tapestry of", " mosaic of"]
    assert rows[0] == {
        "prompt": "Say:A rich",
        "chosen": " rug of",
        "rejected": " tapestry of",
        "context_with_chat_template": "Say:A rich",
        "rejected_decoded": " tapestry",
        "multi_chosen_decoded": [" rug"],
        "rule": "ban",
        "reason": 'It has "tapestry", which is banned.',
    }


async def test_the_chosen_tokens_are_the_likely_ones_that_no_rule_objects_to():
    results = [await toy(RICH).generate("x", strategy=BAN, seed=seed) for seed in range(4)]
    rows = [row for result in results for row in result.to_preferences()]
    assert {frozenset(row["multi_chosen_decoded"]) for row in rows} == {frozenset([" rug", " blend"])}


async def test_a_rejected_line_is_paired_with_a_whole_line():
    rows = {"": {"Sum:\n": 1}, "Sum:\n": {"2+2=": 1}, "Sum:\n2+2=": {"5\n": 0.9, "2": 0.1}}
    model = table(rows | {"Sum:\n2+2=2": {"*2\n": 1}, "Sum:\n2+2=2*2\n": {"Done.": 1}})
    check = Check(judge=lambda piece: "Wrong." if "5" in piece.text else None)
    result = await toy(model).generate("x", strategy=[check, "greedy"])
    assert pairs(result) == [("xSum:\n", "2+2=2*2\n", "2+2=5\n")]
    (row,) = result.to_preferences()
    assert (row["context_with_chat_template"], row["rejected_decoded"]) == ("xSum:\n2+2=", "5\n")


async def test_a_pair_in_a_call_has_the_markup_in_its_prompt():
    model = writing("required", following("A", " tapestry", ".", otherwise=" rug"))
    result = await toy(model).generate("x", strategy=[BAN, "greedy"], **FORMS["required"])
    ((prompt, chosen, rejected),) = pairs(result)
    assert prompt == 'x<tool_call>\n{"name": "write_file", "arguments": {"path": "a.md", "content": "A'
    assert (chosen, rejected) == (' rug"}', " tapestry.")


async def test_a_pair_begins_and_ends_on_whole_characters():
    first, second = "暴".encode(), "暖".encode()
    rows = {b"": {first[:2]: 1}, first[:2]: {first[2:]: 0.9, second[2:]: 0.1}}
    model = ToyModel(lambda text: rows.get(text, {END: 1}))
    result = await toy(model).generate("x", strategy=Ban(phrases="暴", whole_words=False), n=8, seed=0)
    assert set(pairs(result)) == {("x", "暖", "暴")}
    assert all(row["multi_chosen_decoded"] == [] for row in result.to_preferences())


async def test_a_reply_that_was_asked_for_again_is_paired_from_where_the_two_part():
    model = table({"": {"A": 0.9, "One": 0.1}, "A": {" tapestry": 1}, "One": {" rug": 1}})
    result = await toy(model, window=0, prefill=False).generate("x", strategy=BAN, n=4, seed=0)
    assert set(pairs(result)) == {("x", "One rug", "A tapestry")}
    assert all(row["multi_chosen_decoded"] == [] for row in result.to_preferences())


@pytest.mark.parametrize("rule", [Replace(find="tapestry", text="rug"), Check(judge=lambda piece: "No.")])
async def test_there_is_no_pair_for_an_edit_or_where_nothing_passed(rule):
    result = await toy(RICH).generate("x", strategy=[rule, "greedy"])
    assert (bool(result.samples[0].rejections), result.to_preferences()) == (True, [])


async def test_a_chat_route_has_no_rendered_prompt(serve):
    _, llm = await serve(Simulated(RICH), **UNPROBED)
    result = await llm.generate("x", strategy=[BAN, "greedy"])
    with pytest.raises(fp.CapabilityError, match="rendered prompt"):
        result.to_preferences()


@pytest.mark.parametrize("output", ["out.jsonl", pytest.param("out.parquet", marks=pytest.mark.slow)])
async def test_a_batch_keeps_them(output):
    Path("in.txt").write_text("One\nTwo\n")
    llm, options = toy(RICH), {"strategy": [BAN, "greedy"], "sampling_mask": True}
    await job.run(llm, Source(Path("in.txt")), Path(output), options, experiences=True)
    results = [await llm.generate(prompt, **options) for prompt in ("One", "Two")]
    assert list(read_preferences(output)) == [row for result in results for row in result.to_preferences()]
    read = [record.to_json() for _, (record,) in read_experiences(output)]
    assert read == [result.to_experiences()[0].to_json() for result in results]
