import asyncio
from dataclasses import dataclass
from pathlib import Path

import pytest

import forkpoint as fp
from forkpoint.report.trace import trace_page
from forkpoint.strategies import Check
from forkpoint.testing import END, ToyModel
from tests.support.helpers import read, table, toy
from tests.support.writing import FORMS, document, writing


def lines(count, end="\n"):
    """Each line is likelier to be bad than good."""

    def table(data):
        text = data.decode()
        if text.count(end) == count:
            return {END: 1}
        return {"bad": 0.6, "good": 0.4} if not text or text.endswith(end) else {end: 1}

    return ToyModel(table)


def judge_after(seconds):
    async def judge(piece):
        await asyncio.sleep(seconds)
        return "It is bad." if "bad" in piece.text else None

    return judge


@pytest.mark.parametrize(("each", "end"), [("line", "\n"), ("sentence", ". ")])
@pytest.mark.parametrize("seed", [None, 0])
async def test_under_greedy_a_piece_comes_out_differently_and_nothing_unjudged_is_streamed(each, end, seed):
    strategy = [Check(judge=judge_after(0.001), each=each), "greedy"]
    chunks, result = await read(toy(lines(3, end)).stream("x", strategy=strategy, seed=seed))
    assert "".join(chunks) == result.text == f"good{end}" * 3
    assert [(it.rule, it.reason, it.text.strip(" .\n")) for it in result.samples[0].rejections] == [
        ("check", "It is bad.", "bad")
    ] * 3


async def test_the_judge_gets_each_piece_once_with_the_text_before_it():
    seen = []
    model = ToyModel.script("1. One", " thing.", " Two!\n\n", "Three")
    await toy(model).generate("x", strategy=Check(judge=seen.append, each="sentence"))
    assert [(it.before, it.text) for it in seen] == [
        ("", "1. One thing."),
        ("1. One thing.", "Two!"),
        ("1. One thing. Two!\n\n", "Three"),
    ]


async def test_thinking_is_judged_only_if_where_names_it():
    model = ToyModel.script("<think>", "Hm.\n", "</think>", "Yes.")
    for where, texts in [(None, ["Yes."]), ("thinking", ["Hm."]), (["thinking", "answer"], ["Hm.", "Yes."])]:
        seen = []
        await toy(model).generate("x", strategy=Check(judge=seen.append, where=where))
        assert [piece.text for piece in seen] == texts


async def test_the_draft_runs_on_while_the_judge_works():
    both_asked = asyncio.Barrier(2)

    async def judge(piece):
        await both_asked.wait()

    result = await toy(ToyModel.script("a\n", "b\n")).generate("x", strategy=Check(judge=judge), deadline=5)
    assert (result.text, result.usage.requests) == ("a\nb\n", 1)


async def test_a_seeded_call_does_not_depend_on_the_judges_speed():
    strategies = [Check(judge=judge_after(seconds), tries=30) for seconds in (0, 0.003)]
    fast, slow = [await toy(lines(4)).generate("x", strategy=check, seed=3) for check in strategies]
    assert fast == slow


async def test_a_call_is_judged_whole():
    seen = []

    def judge(piece):
        seen.append(piece.call.name)
        return "No eval." if "eval" in piece.call.arguments else None

    llm = toy(writing("chosen", lambda text: {END: 1} if text else {"eval": 0.9, "int": 0.1}))
    result = await llm.generate("x", strategy=[Check(judge=judge, each="call"), "greedy"], **FORMS["chosen"])
    assert (document(result.samples[0])["content"], seen) == ("int", ["write_file"] * 2)


@pytest.mark.parametrize("prefill", [True, False])
async def test_when_the_tries_run_out_the_reply_ends_before_the_piece(prefill):
    asked = []
    check = Check(judge=lambda piece: asked.append(piece) or ("No." if piece.text == "b" else None))
    result = await toy(ToyModel.script("a\n", "b\n", "c"), prefill=prefill).generate("x", strategy=check)
    assert (result.text, result.samples[0].finish_reason) == ("a\n", "rejected")
    assert [piece.text for piece in asked].count("b") == 3


@pytest.mark.parametrize("verdict", [True, False, 0, ""])
async def test_any_other_verdict_is_an_error(verdict):
    with pytest.raises(fp.ConfigError, match="must return None"):
        await toy(ToyModel.script("a")).generate("x", strategy=Check(judge=lambda piece: verdict))


@pytest.mark.parametrize("form", ["prose", "required"])
async def test_a_judge_that_raises_fails_the_call_with_what_was_judged(form):
    def judge(piece):
        return None if piece.text == "a" else 1 / 0

    model = ToyModel.script("a\n", "b\n", "c") if form == "prose" else writing(form, lambda text: {END: 1})
    check = Check(judge=judge, each="line" if form == "prose" else "call")
    with pytest.raises(fp.ForkpointError, match="ZeroDivisionError") as caught:
        await toy(model).generate("x", strategy=check, **FORMS.get(form, {}))
    (sample,) = caught.value.partial.samples
    assert (sample.text, sample.tool_calls) == ("a\n" if form == "prose" else "", ())


async def test_a_judge_that_hangs_meets_the_deadline_and_is_cancelled():
    async def judge(piece):
        await asyncio.sleep(0 if piece.text == "a" else 60)

    before = asyncio.all_tasks()
    result = await toy(ToyModel.script("a\n", "b\n", "c")).generate(
        "x", strategy=Check(judge=judge), deadline=0.2
    )
    assert (result.text, result.samples[0].finish_reason) == ("a\n", "deadline")
    assert asyncio.all_tasks() == before


async def test_the_last_piece_is_judged_when_max_tokens_cuts_it():
    check = Check(judge=judge_after(0))
    result = await toy(lines(3)).generate("x", strategy=[check, "greedy"], max_tokens=3)
    assert result.text == "good\ngood"


async def test_it_goes_with_a_search_that_forks():
    strategy = ["diverse", Check(judge=judge_after(0.001), tries=30)]
    result = await toy(lines(2)).generate("x", strategy=strategy, n=2, seed=0)
    assert [sample.text for sample in result.samples] == ["good\ngood\n"] * 2


async def test_the_trace_page_shows_the_rule_and_the_reason():
    result = await toy(lines(1)).generate("x", strategy=[Check(judge=judge_after(0)), "greedy"], trace=True)
    assert "taken back by check. It is bad." in trace_page(result).html


def test_a_profile_names_its_judge():
    Path("own_judges.py").write_text("def no_bad(piece):\n    return 'No.'\n")
    profile = '[profiles.p]\nbackend = "http://127.0.0.1:1/v1"\n'
    profile += 'strategy = { name = "check", judge = "own_judges:%s" }'
    Path("forkpoint.toml").write_text(profile % "no_bad")
    assert fp.connect("p")._parts[0].judge(None) == "No."
    Path("forkpoint.toml").write_text(profile % "missing")
    with pytest.raises(fp.ConfigError, match="own_judges:missing"):
        fp.connect("p")


async def test_a_request_cannot_name_a_judge():
    with pytest.raises(fp.ConfigError, match="must be a function"):
        await toy(lines(1)).generate("x", strategy={"name": "check", "judge": "os:system"})


def thinker(*end_of_thinking):
    """The thinking is likelier to be bad than good, and the answer is always "bad"."""
    rows = {"": {"<think>": 1}, "<think>": {"bad": 0.8, "good": 0.2}}
    for thought in ("bad", "good"):
        text = f"<think>{thought}"
        for token in end_of_thinking:
            rows[text] = {token: 1}
            text += token
    return table(rows)


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("each", ["line", "sentence", "reply"])
@pytest.mark.parametrize("end", [("</think>", "bad"), ("\n", "</think>", "bad"), ("</think>bad",)])
async def test_the_last_piece_of_the_thinking_is_judged_and_the_answer_is_not(end, each, seed):
    check = Check(judge=judge_after(0.001), each=each, where="thinking", tries=500)
    result = await toy(thinker(*end)).generate("x", strategy=check, n=8, seed=seed)
    assert {(sample.reasoning.strip(), sample.text) for sample in result.samples} == {("good", "bad")}


async def test_any_rule_for_the_thinking_is_asked_to_end_when_that_closes():
    @dataclass(frozen=True)
    class NoBadEnd(fp.Rule[None]):
        def ending(self, run):
            return fp.Rewind(1, exclude=True) if b"<think>bad" in run.text else None

        def reach(self, position, run):
            return min(position, 1)

    llm = toy(thinker("</think>", "Yes"))
    (sample,) = (await llm.generate("x", strategy=[NoBadEnd(where="thinking"), "greedy"])).samples
    assert (sample.reasoning, sample.text) == ("good", "Yes")
