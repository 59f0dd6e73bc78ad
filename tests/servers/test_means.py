"""Each means on real llama.cpp, whose logprobs, prefill or both are hidden by the dialect."""

import re

import pytest

import forkpoint as fp
from forkpoint.strategies import Ban, Replace
from tests.support.helpers import LOOPING_PROMPTS, most_in_a_row, read

HIDDEN = {
    "nothing": ({}, None),
    "logprobs": ({"max_logprobs": 0}, "redrawn"),
    "logprobs, on the chat route": ({"max_logprobs": 0, "route": "chat"}, "redrawn"),
    "prefill": ({"prefill": False}, "whole_reply"),
    "both": ({"max_logprobs": 0, "prefill": False}, "whole_reply"),
}


@pytest.mark.parametrize("hidden", HIDDEN)
async def test_a_ban_gives_whole_clean_replies(llama_url, hidden):
    dialect, code = HIDDEN[hidden]
    options = {
        "strategy": Ban(phrases=["is a", "the sea is"], tries=48),
        "max_tokens": 16,
        "temperature": 0.8,
    }
    async with fp.connect(llama_url, dialect=dialect) as llm:
        result = await llm.generate("Describe the sea.", n=4, seed=0, **options)
        chunks, streamed = await read(llm.stream("Describe the sea.", seed=1, **options))
    assert "".join(chunks) == streamed.text
    for sample in (*result.samples, *streamed.samples):
        assert not re.search(r"\b(is a|the sea is)\b", sample.text, re.IGNORECASE)
        assert sample.finish_reason in ("stop", "length")
    assert result.usage.rewinds > 0
    assert {"redrawn", "whole_reply"} & {*result.fidelity.codes} == {code} - {None}


async def test_without_prefill_replace_edits_and_diverse_draws_more(llama_url):
    async with fp.connect(llama_url, dialect=HIDDEN["both"][0], max_tokens=10) as llm:
        question = "What is the capital of France?"
        edited = await llm.generate(question, strategy=["greedy", Replace(find="France", text="Italy")])
        diverse = await llm.generate("Write a line of a poem.", strategy="diverse", n=3, seed=0)
    assert ("Italy is Paris" in edited.text, edited.usage.requests) == (True, 1)
    assert len({sample.tokens[0].text for sample in diverse.samples}) == 3


async def test_as_an_unknown_server_it_gives_several_samples_in_one_request(llama_url):
    async with fp.connect(llama_url, dialect="generic") as llm:
        result = await llm.generate("Write a line of a poem.", n=4, max_tokens=12, seed=0)
    assert len({sample.text for sample in result.samples}) == 4
    # Not by `requests`, which counts the retry when llama.cpp drops the probe's connection unannounced.
    assert result.usage.prompt_tokens == result.prompt_length


async def test_a_greedy_reply_that_loops_does_not_with_loop_guard(llama_url):
    async with fp.connect(llama_url, max_tokens=120) as llm:
        for prompt in LOOPING_PROMPTS:  # which of them loop this soon depends on the machine's arithmetic
            if most_in_a_row((await llm.generate(prompt, strategy="greedy")).text) >= 5:
                break
        else:
            pytest.fail("No greedy reply looped.")
    for hidden in ("nothing", "logprobs", "both"):
        async with fp.connect(llama_url, dialect=HIDDEN[hidden][0], max_tokens=120) as llm:
            result = await llm.generate(prompt, strategy=["greedy", "loop_guard"], seed=0)
        assert most_in_a_row(result.text) < 4
        assert result.usage.rewinds > 0
        assert result.text
