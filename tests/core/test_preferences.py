"""Preference data from what the rules took back."""

from collections import Counter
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


def either(likely, other):
    """A model that writes one of two lists of tokens."""

    def next_tokens(text):
        row = Counter()
        for tokens, weight in ((likely, 0.9), (other, 0.1)):
            for index, token in enumerate([*tokens, END]):
                if "".join(tokens[:index]).encode() == text:
                    row[token] += weight
        return row or {END: 1}

    return ToyModel(next_tokens)


def rejecting(word, each, **settings):
    return Check(judge=lambda piece: "No." if word in piece.text else None, each=each, **settings)


@pytest.mark.parametrize(
    ("each", "other", "chosen"),
    [
        ("sentence", ["Pi", " is", " 3", ".", "14", ".", " Bye", "."], "Pi is 3.14."),
        ("sentence", ["天", "气", "好", "。", "再", "见", "。"], "天气好。"),
        ("sentence", ["1", ".", " Go", ".", " Stop", "."], "1. Go."),
        ("line", ["Use", " json", ".loads", "(x)"], "Use json.loads(x)"),
        ("line", ["\n", "One", ".", " Two", "\n", "Three"], "\nOne. Two\n"),
        ("line", ["<think>", "Hm\n", "</think>", "Good", "\n", "More"], "<think>Hm\n</think>Good\n"),
        ("line", ["Use ", "</think>", " to close"], "Use </think> to close"),
        ("reply", ["One", ":\n", "Two", ".", " Three"], "One:\nTwo. Three"),
    ],
)
async def test_the_chosen_piece_ends_where_the_judge_saw_it_end(each, other, chosen):
    result = await toy(either(["bad"], other)).generate("x", strategy=[rejecting("bad", each), "greedy"])
    assert pairs(result) == [("x", chosen, "bad")]


@pytest.mark.parametrize(
    ("pieces", "chosen"),
    [(["a", ".", "b", "\\n", "c"], "a.b\\n"), (["a", ".", "b"], "a.b")],
    ids=["at an escaped line break", "with the string"],
)
async def test_a_chosen_line_in_a_call_ends(pieces, chosen):
    rows = {"".join(pieces[:index]): {piece: 1} for index, piece in enumerate(pieces)}
    rows[""] = {"bad": 0.9, pieces[0]: 0.1}
    model = writing("required", lambda text: rows.get(text, {END: 1}))
    strategy = [rejecting("bad", "line", where="calls"), "greedy"]
    result = await toy(model).generate("x", strategy=strategy, **FORMS["required"])
    assert [row["chosen"] for row in result.to_preferences()] == [chosen]


async def test_a_rejected_call_is_paired_with_one_whole_call():
    def call(*path):
        head = '\n{"name": "write_file", "arguments": {"path": "'
        return ["<tool_call>", head, *path, '", "content": ""}}', "\n</tool_call>"]

    second = ["\n", *call("c")]
    model = either([*call("bad"), *second], [*call("b", ".", "md"), *second])
    result = await toy(model).generate("x", strategy=[rejecting("bad", "call"), "greedy"], **FORMS["chosen"])
    assert pairs(result) == [("x", "".join(call("b", ".", "md")[:-1]), "".join(call("bad")[:-1]))]


async def test_a_line_in_a_reply_that_was_asked_for_again_is_paired_with_the_rest_of_the_new_one():
    model = either(["A\n", "bad\n"], ["B", " b", " b\n", "Good\n"])
    llm = toy(model, window=0, prefill=False)
    result = await llm.generate("x", strategy=rejecting("bad", "line", tries=99), n=4, seed=0)
    assert set(pairs(result)) == {("x", "B b b\nGood\n", "A\nbad\n")}


async def test_a_reply_that_was_too_short_is_paired_with_the_one_that_went_on():
    check = Check(judge=lambda piece: None if "because" in piece.text else "Why?", each="reply", tries=99)
    result = await toy(either(["Yes"], ["Yes", ", because"])).generate("x", strategy=check, n=4, seed=0)
    assert set(pairs(result)) == {("x", "Yes, because", "Yes")}


async def test_there_is_no_pair_where_the_reply_ended_in_place_of_the_phrase():
    result = await toy(either(["A", " tapestry"], ["A"])).generate("x", strategy=[BAN, "greedy"])
    assert (len(result.samples[0].rejections), result.to_preferences()) == (1, [])


async def test_no_token_is_chosen_that_the_judge_has_not_seen():
    model = table({"": {"2+2=5": 0.4, "2+2=4": 0.3, "2+2=6": 0.2, "2+2=7": 0.1}})
    check = Check(judge=lambda piece: None if piece.text == "2+2=4" else "Wrong.", tries=50)
    result = await toy(model).generate("x", strategy=[check, "dynamic_temperature"], n=8, seed=0)
    assert {tuple(row["multi_chosen_decoded"]) for row in result.to_preferences()} == {("2+2=4",)}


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
