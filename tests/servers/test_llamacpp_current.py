"""Replies and limits recorded from llama.cpp build 11549 by tests/support/record_llamacpp.py.

Unlike the build that the other tests run, it checks the ranges of a request's fields.
"""

import json
import re

import pytest

import forkpoint as fp
from forkpoint.client import specs
from tests.support.record_llamacpp import CALLS, RECORDING
from tests.support.recording import forward, replayer
from tests.support.simulated import error

pytestmark = pytest.mark.slow

STATED = re.findall(r"Field '(\w+)': Value must be between (\S+) <= value <= (\d+)", RECORDING.read_text())
RANGES = {field: (float(lowest), float(highest)) for field, lowest, highest in STATED}


@pytest.fixture
async def llm(serve):
    return (await serve(replayer(RECORDING)))[1]


async def test_greedy_with_ids(llm):
    result = await llm.generate(seed=0, strict=True, **CALLS["greedy"])
    (record,) = result.to_experiences()
    assert result.text.startswith("The capital of France is Paris.")
    assert record.logprob_mask.all()


async def test_a_ban_rewinds(llm):
    result = await llm.generate(seed=0, strict=True, **CALLS["ban"])
    assert result.text.startswith("The capital of France is ")
    assert "Paris" not in result.text


async def test_rejected_drafts_go_on_from_ids(llm):
    result = await llm.generate(seed=0, **CALLS["rejections"])
    assert result.usage.requests > 2
    assert result.text == "The capital of France is Paris."


async def test_a_penalty_looks_at_the_whole_context(llm):
    assert (await llm.generate(seed=0, strict=True, **CALLS["penalty"])).text != " Paris"


async def test_typed_output(llm):
    assert json.loads((await llm.generate(seed=0, **CALLS["typed"])).text).keys() == {"city"}


@pytest.fixture
async def within_limits(serve, llama_url):
    """A client of the older build, behind the newer one's refusals."""

    def check_ranges(request):
        for field, (lowest, highest) in RANGES.items():
            if not lowest <= (request.body or {}).get(field, lowest) <= highest:
                return error(400, f"Field '{field}': Value must be between {lowest} and {highest}")
        return forward(llama_url, request)

    return (await serve(check_ranges))[1]


async def test_the_recorded_limits_refuse_a_window_of_minus_one(within_limits):
    with pytest.raises(fp.BackendError, match="repeat_last_n"):
        await within_limits.generate("Hi", max_tokens=1, extra_body={"repeat_last_n": -1})


async def test_every_strategy_keeps_within_the_recorded_limits(within_limits):
    for name in specs.names():
        strategy = {"name": name, **specs.lookup(name).example}
        result = await within_limits.generate("Hi", strategy=strategy, n=1, max_tokens=2, seed=0)
        assert result.usage.kept_tokens > 0, name
    penalty = {"name": "sample", "repetition_penalty": 1.3}
    penalized = await within_limits.generate("Hi", strategy=penalty, max_tokens=2, strict=True)
    assert penalized.usage.kept_tokens > 0
