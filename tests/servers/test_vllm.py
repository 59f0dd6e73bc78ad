"""Replies recorded from a real vLLM 0.32.0 by tests/support/record_vllm.py.

Only the very requests that it was sent are answered.
"""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import forkpoint as fp
from tests.support.http_server import Reply
from tests.support.real_servers import MODEL
from tests.support.record_vllm import CALLS, RECORDING, SCORED, is_vocabulary_page
from tests.support.recording import replayer
from tests.support.tiny_models import fresh_logprobs

pytestmark = pytest.mark.slow


@pytest.fixture
async def llm(serve):
    recorded = replayer(RECORDING)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def replay(request):
        if is_vocabulary_page(request):
            return Reply({"prompt": tokenizer.decode(request.body["tokens"])})
        return recorded(request)

    return (await serve(replay))[1]


async def test_greedy_with_ids(llm):
    result = await llm.generate(seed=0, strict=True, **CALLS["greedy"])
    (record,) = result.to_experiences()
    assert result.text.startswith("The capital of France is Paris.")
    assert (
        AutoTokenizer.from_pretrained(MODEL).decode(record.tokens[: record.prompt_length])
        == result.prompt_text
    )
    assert record.logprob_mask.all()
    assert (await llm.backend.describe())["logprob values"] == "raw"


async def test_split_characters_keep_every_id_and_logprob(llm):
    result = await llm.generate(seed=0, **CALLS["characters"])
    (record,) = result.to_experiences()
    assert result.text.startswith(" café 你好 🐉")
    assert AutoTokenizer.from_pretrained(MODEL).decode(record.tokens[record.prompt_length :]) == result.text
    assert record.logprob_mask.all()


async def test_diverse_continues_the_prefill(llm):
    result = await llm.generate(seed=0, strict=True, **CALLS["diverse"])
    assert result.prompt_text.endswith("assistant\nOnce upon a")
    assert result.samples[0].tokens[0].id != result.samples[1].tokens[0].id
    assert " time" in [sample.tokens[0].text for sample in result.samples]


async def test_rejected_drafts_go_on_from_ids(llm):
    result = await llm.generate(seed=0, **CALLS["rejections"])
    assert result.usage.requests > 1
    assert result.text == "The capital of France is Paris."


async def test_its_error_shape(llm):
    with pytest.raises(fp.BackendError, match=r"midway: .*out of vocabulary"):
        await llm.generate(token_ids=[60_000])


@pytest.mark.parametrize("name", ["call", "required", "named"])
async def test_tool_calls(llm, name):
    call = (await llm.generate(seed=0, **CALLS[name])).samples[0].tool_calls[0]
    assert (call.name, json.loads(call.arguments)["city"]) == ("get_weather", "Paris")


async def test_beside_tools_prose_is_steered_and_typed_output_is_not(llm):
    prose, typed = [await llm.generate(seed=0, **CALLS[name]) for name in ("prose", "typed")]
    assert ("Paris" in prose.text, "get_weather" in prose.prompt_text) == (False, True)
    assert json.loads(typed.text) == {"city": "Paris"}


async def test_scores(llm):
    expected = fresh_logprobs(AutoModelForCausalLM.from_pretrained(MODEL).float(), SCORED)[
        range(5), SCORED[1:]
    ]
    assert await llm.score(SCORED) == pytest.approx(expected.numpy(), abs=1e-3)
