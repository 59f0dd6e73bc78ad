import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

import forkpoint as fp
from forkpoint.testing import END, ToyModel
from tests.support.helpers import Avoid, Insert, RewindOnce, constant, read, toy

SMILE = [bytes([byte]) for byte in "😊".encode()]


async def test_stop_text_that_spans_tokens_is_never_streamed():
    chunks, result = await read(toy(ToyModel.script("E", "gg", " E", "ND", "!")).stream("x", stop="END"))
    assert chunks == ["Egg", " "]
    assert [token.text for token in result.samples[0].tokens] == ["E", "gg", " ", ""]
    assert result.samples[0].finish_reason == "stop"


async def test_text_held_for_a_stop_string_comes_out_at_the_end():
    chunks, result = await read(
        toy(ToyModel.script("a", "E", "N", "D")).stream("x", stop=["END"], max_tokens=3)
    )
    assert (chunks, result.samples[0].finish_reason) == (["a", "EN"], "length")


async def test_a_rewind_inside_a_character_leaves_it_whole():
    llm = toy(ToyModel.script("a", *SMILE, "b"))
    chunks, result = await read(llm.stream("x", strategy=RewindOnce(at=4, to=2)))
    assert (chunks, result.usage.rewinds) == (["a", "😊", "b"], 1)
    assert [token.text for token in result.samples[0].tokens] == ["a", "", "", "", "😊", "b", ""]


async def test_a_character_cut_by_max_tokens_is_left_out():
    sample = (await toy(ToyModel.script("a", *SMILE)).generate("x", max_tokens=3)).samples[0]
    assert (sample.text, b"".join(token.bytes for token in sample.tokens)) == ("a", b"a\xf0\x9f")


async def test_text_streams_long_before_the_end_despite_a_rewind():
    asked = []
    model = ToyModel(lambda text: asked.append(len(text)) or {"a": 1.0})
    stream = toy(model, token_seconds=0.005).stream("x", strategy=RewindOnce(at=10, to=5), max_tokens=100)
    seen_at = [asked[-1] async for _ in stream]
    assert (len(stream.result.text), stream.result.usage.rewinds) == (100, 1)
    assert seen_at[0] < 10


@pytest.mark.parametrize(
    ("pieces", "reasoning", "answer"),
    [
        (["<think>", "hm", "</think>", "\n\n", "4"], "hm", "4"),
        (["\n<th", "ink>h", "m</", "think>\n4"], "hm", "4"),
        (["<think>", "no END", "</think>", "4", "END"], "no END", "4"),
        (["<think>", "unfinished </th"], "unfinished </th", ""),
        (["<th", "is>"], "", "<this>"),
        (["a <think> tag"], "", "a <think> tag"),
    ],
)
async def test_inline_thinking_is_kept_apart(pieces, reasoning, answer):
    stream = toy(ToyModel.script(*pieces)).stream("x", stop="END")
    chunks = [chunk async for chunk in stream]
    sample = stream.result.samples[0]
    assert (sample.reasoning, sample.text) == (reasoning, answer)
    assert ("".join(it.reasoning for it in chunks), "".join(it.text for it in chunks)) == (reasoning, answer)
    assert "".join(token.text for token in sample.tokens if token.channel == "answer") == answer


async def test_a_prefill_can_open_the_thinking_block():
    llm = toy(ToyModel.script("<think>\nFirst,", "Wait", " no", "</think>", "4"))
    sample = (await llm.generate("x", prefill="<think>\nFirst,", strategy=Insert("Wait"))).samples[0]
    assert (sample.reasoning, sample.text) == ("Wait no", "4")


@given(
    st.integers(0, 10**6),
    st.lists(
        st.sampled_from(["entropy", "diverse", {"name": "creative", "top_k_threshold_flat": 2}, Avoid("ab")]),
        unique_by=repr,
    ),
    st.lists(st.sampled_from(["ba", "aé", "cc"]), max_size=2),
)
def test_chunks_and_tokens_always_join_to_the_text(seed, strategy, stop):
    async def run():
        model = ToyModel.random(["a", "b", "cab", b"\xc3", b"\xa9", END], seed)
        stream, texts = (
            toy(model, window=4).stream("x", strategy=strategy, n=2, stop=stop, seed=seed, max_tokens=12),
            ["", ""],
        )
        async for chunk in stream:
            texts[chunk.index] += chunk.text
        return texts, stream.result.samples

    texts, samples = asyncio.run(run())
    assert texts == [sample.text for sample in samples]
    assert texts == ["".join(token.text for token in sample.tokens) for sample in samples]


async def test_leaving_a_stream_stops_its_work():
    llm, before = toy(constant({"a": 1}), token_seconds=0.001), asyncio.all_tasks()
    async for _ in llm.stream("x", n=4):
        break
    for _ in range(20):
        await asyncio.sleep(0)
    assert asyncio.all_tasks() == before


async def test_the_result_comes_only_after_the_end():
    async with toy(constant({"a": 1})).stream("x") as stream:
        with pytest.raises(fp.ForkpointError, match="Read it to its end"):
            _ = stream.result


async def test_closing_the_client_fails_its_calls_clearly():
    llm = toy(constant({"a": 1}), token_seconds=0.01)
    call = asyncio.ensure_future(llm.generate("x"))
    await asyncio.sleep(0.02)
    await llm.aclose()
    for attempt in (call, llm.generate("x")):
        with pytest.raises(fp.ForkpointError, match="closed"):
            await attempt


@pytest.mark.parametrize(
    ("pieces", "answer"),
    [
        (["\n", "<think>", "x\n", "</think>", "\n\n", "A", "\n", "B"], "A"),
        (["\n", "A"], ""),
        ([" ", "\n"], " "),
    ],
)
async def test_a_stop_string_waits_to_see_whether_thinking_follows(pieces, answer):
    chunks, result = await read(toy(ToyModel.script(*pieces)).stream("x", stop="\n"))
    assert "".join(chunks) == result.text == answer


async def test_a_prefill_that_only_mentions_thinking():
    assert (
        await toy(constant({"a": 1})).generate("x", prefill="The tag <think> means", max_tokens=2)
    ).text == "aa"
