"""What a trainer behind the server reads: ids in vLLM's shape, and logprobs for calls."""

import openai
import pytest

import forkpoint as fp
from forkpoint.backends.local import LocalBackend
from forkpoint.testing import ToyModel
from tests.families.table import FORECAST, TABLE
from tests.support.simulated import UNPROBED, Simulated

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "Will it rain?"}]
IDS = {"return_token_ids": True}


@pytest.fixture
async def llm():
    """It thinks, and then answers or calls."""
    backend = LocalBackend(*TABLE[0].build())
    yield fp.connect(backend)
    await backend.aclose()


def entries(choices):
    return [entry for choice in choices for entry in (choice["logprobs"] or {"content": []})["content"]]


async def read(create, stream, **fields):
    """The first body, and the parts of each of two choices."""
    reply = await create(model="any", n=2, seed=0, stream=stream, **fields)
    bodies = [chunk.to_dict() async for chunk in reply] if stream else [reply.to_dict()]
    choices = [choice for body in bodies for choice in body["choices"]]
    return bodies[0], [[choice for choice in choices if choice["index"] == index] for index in range(2)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fields", [{"tools": [FORECAST], "tool_choice": "required"}, {"stop": "sir"}])
async def test_a_chat_has_every_sampled_id_with_its_logprob(llm, stream, fields):
    expected = await llm.generate(QUESTION, n=2, seed=0, top_logprobs=1, **fields)
    create = llm.openai().chat.completions.create
    first, choices = await read(create, stream, messages=QUESTION, logprobs=True, extra_body=IDS, **fields)
    assert first["prompt_token_ids"] == list(expected.prompt_ids)
    for parts, sample in zip(choices, expected.samples, strict=True):
        assert [id for part in parts for id in part.get("token_ids", ())] == [
            token.id for token in sample.tokens
        ]
        logprobs = [token.logprob for token in sample.tokens]
        assert [entry["logprob"] for entry in entries(parts)] == pytest.approx(logprobs, abs=1e-4)
        assert len([part for part in parts if part.get("token_ids")]) > stream


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_has_logprobs(llm, stream):
    fields = {"messages": QUESTION, "tools": [FORECAST], "tool_choice": "required", "logprobs": True}
    _, choices = await read(llm.openai().chat.completions.create, stream, **fields)
    written = "".join(entry["token"] for entry in entries(choices[0]))
    assert "Oslo" in written
    assert "PLAN" not in written


@pytest.mark.parametrize("stream", [False, True])
async def test_a_completion_has_them_on_each_choice(llm, stream):
    expected = await llm.generate(raw="Hi", n=2, seed=0)
    _, choices = await read(llm.openai().completions.create, stream, prompt="Hi", extra_body=IDS)
    for parts, sample in zip(choices, expected.samples, strict=True):
        assert parts[0]["prompt_token_ids"] == list(expected.prompt_ids)
        assert [id for part in parts for id in part["token_ids"]] == [token.id for token in sample.tokens]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_backend_without_ids_says_so(serve, stream):
    _, llm = await serve(Simulated(ToyModel.script("Hi")), **UNPROBED)
    with pytest.raises(openai.BadRequestError, match="no token ids"):
        await llm.openai().chat.completions.create(
            model="x", messages=QUESTION, stream=stream, extra_body=IDS
        )
