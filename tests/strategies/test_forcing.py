"""`replace` and `think`, which need prefill but no logprobs."""

import pytest

import forkpoint as fp
from forkpoint.strategies import Ban, Replace, Think
from forkpoint.testing import END, ToyBackend, ToyModel, distance, outcomes, text_distribution
from tests.support.helpers import constant, read, table, toy
from tests.support.http_server import streamed
from tests.support.simulated import UNPROBED, chunk


async def test_replace_exactly():
    model = table({"": {"a": 0.7, "b": 0.3}, "a": {"b": 0.4, "c": 0.6}, "X": {"1": 0.5, "2": 0.5}})
    expected = {("X1",): 0.14, ("X2",): 0.14, ("ac",): 0.42, ("b",): 0.3}
    exact = await text_distribution(ToyBackend(model, window=0), Replace(find="ab", text="X"))
    assert distance(exact, expected) < 1e-12


async def test_replace_keeps_the_rest_of_the_token_counts_and_does_not_search_its_own_text():
    llm = toy(constant({" a cat": 1}), window=0)
    chunks, result = await read(
        llm.stream("x", strategy=Replace(find="cat", text="big cat", count=2), max_tokens=3)
    )
    assert "".join(chunks) == result.text == " a big cat a big cat a cat"
    assert [token.origin for token in result.samples[0].tokens] == ["inserted", "inserted", "sampled"]
    assert result.usage.requests == 3


async def test_a_ban_beats_a_replacement():
    model = table({"": {"cat": 0.9, "cow": 0.1}})
    result = await toy(model).generate(
        "x", strategy=["greedy", Replace(find="cat", text="dog"), Ban(phrases="dog")]
    )
    assert (result.text, result.fidelity.codes) == ("cat", ("overruled",))


def thinker(text):
    """Thinks one "m" at a time, and closes in two tokens."""
    if b"</think>" in text:
        return {END: 1} if text.endswith(b"A") else {"A": 1}
    return (
        {"think>": 1}
        if text.endswith(b"</")
        else {"m": 1}
        if not text.endswith(b"m")
        else {"m": 0.5, ".</": 0.5}
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"max_tokens": 3}, {"m.": 0.5, "mm.": 0.25, "mmm": 0.25}),
        ({"min_tokens": 2, "max_tokens": 3}, {"m.Waitm": 0.5, "mm.": 0.25, "mmm": 0.25}),
        ({"max_tokens": 0}, {"": 1}),
    ],
)
async def test_think_exactly(settings, expected):
    thoughts = {}
    async for p, result in outcomes(
        ToyBackend(ToyModel(thinker), window=0), Think(**settings), prefill="<think>"
    ):
        assert result.text == "A"
        thoughts[result.samples[0].reasoning] = thoughts.get(result.samples[0].reasoning, 0) + p
    assert thoughts == pytest.approx(expected)


async def test_a_prefill_that_opens_thinking_and_one_wait_give_one_block():
    stream = toy(ToyModel(lambda it: thinker(it) if not it.endswith(b"m") else {".</": 1})).stream(
        "x", strategy=Think(min_tokens=99, max_nudges=1), prefill="<think>\nFirst,"
    )
    chunks = [it async for it in stream]
    (sample,) = stream.result.samples
    assert ("".join(it.reasoning for it in chunks), "".join(it.text for it in chunks)) == ("m.Waitm.", "A")
    assert b"".join(token.bytes for token in sample.tokens) == b"m.Waitm.</think>A"


async def test_a_banned_nudge_is_given_up():
    strategy = [Think(min_tokens=9), Ban(phrases="wait", whole_words=False)]
    result = await toy(ToyModel(thinker)).generate("x", strategy=strategy, prefill="<think>", seed=0)
    assert (result.text, result.fidelity.codes) == ("A", ("overruled",))


def apart(request):
    """A server that keeps reasoning apart from the answer."""
    thoughts = [] if "</think>" in request.body["messages"][-1]["content"] else ["a", "b", "c"]
    return streamed(*(chunk(reasoning_content=it) for it in thoughts), chunk("Yes"), chunk(finish="stop"))


@pytest.mark.parametrize(
    ("settings", "reasoning", "sent"),
    [({"min_tokens": 5}, "abcWaitabc", "<think>abcWait"), ({"max_tokens": 2}, "ab", "<think>ab</think>\n\n")],
)
async def test_think_where_the_server_keeps_reasoning_apart(serve, settings, reasoning, sent):
    server, llm = await serve(apart, **UNPROBED)
    (sample,) = (await llm.generate("x", strategy=Think(**settings), prefill="<think>")).samples
    assert (sample.reasoning, sample.text, server.bodies[-1]["messages"][-1]["content"]) == (
        reasoning,
        "Yes",
        sent,
    )


async def test_think_says_when_it_had_nothing_to_work_on(serve):
    _, llm = await serve(apart, **UNPROBED)
    assert "unsteered_reasoning" in (await llm.generate("x", strategy=Think(max_tokens=1))).fidelity.codes
    result = await toy(ToyModel.script("Hi")).generate("x", strategy=Think(min_tokens=5))
    assert (result.text, result.fidelity.codes) == ("Hi", ("ignored_setting",))
    with pytest.raises(fp.ConfigError, match="needs a budget"):
        Think()


@pytest.mark.parametrize("window", [fp.ALL, 0])
@pytest.mark.parametrize("marker", [["</think>"], ["</", "think", ">"], [".</think>"], ["<think>"]])
async def test_a_marker_after_think_has_closed_the_block_does_not_reach_the_answer(marker, window):
    closed = "<think>a</think>\n\n done"
    rows = {closed + "".join(marker[:index]): {piece: 1} for index, piece in enumerate(marker)}
    rows |= {"": {"<think>": 1}, "<think>": {"a": 1}, "<think>a": {"b": 1}, closed[:-5]: {" done": 1}}
    rows |= {f"{closed}\n\n": {"Yes.": 1}, f"{closed}.\n\n": {"Yes.": 1}}
    chunks, result = await read(toy(table(rows), window=window).stream("x", strategy=Think(max_tokens=2)))
    assert "".join(chunks) == result.text
    assert result.text.replace("done.", "done") == " done\n\nYes."


async def test_a_model_that_insists_on_the_marker_has_it_excluded():
    def model(text):
        if b"</think>" not in text:
            return {"a": 1}
        return {END: 1} if text.endswith(b"Yes.") else {"</think>": 0.9, "Yes.": 0.1}

    strategy = [Think(max_tokens=2), "greedy"]
    assert (await toy(ToyModel(model)).generate("x", strategy=strategy, prefill="<think>")).text == "Yes."


async def test_a_model_that_has_closed_its_own_block_may_quote_the_marker():
    llm = toy(ToyModel.script("<think>", "</think>", "Write ", "</think>"))
    assert (await llm.generate("x", strategy=Think(max_tokens=9))).text == "Write </think>"


async def test_a_fork_inside_a_marker_cannot_complete_it():
    def model(text):
        _, is_closed, answer = text.partition(b"</think>\n\n")
        if not is_closed:
            return {"a": 1}
        return {b"": {"</": 1}, b"</": {"b": 0.5, "think>": 0.5}}.get(answer, {END: 1})

    strategy = ["tree", Think(max_tokens=1)]
    result = await toy(ToyModel(model)).generate("x", strategy=strategy, prefill="<think>", n=30, seed=0)
    assert {sample.text for sample in result.samples} == {"", "</b"}
