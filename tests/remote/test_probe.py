import asyncio

import pytest

import forkpoint as fp
from forkpoint.testing import ToyModel
from tests.support.http_server import Reply
from tests.support.simulated import Simulated, error

MODEL = ToyModel.random(pieces="abc")


def probes(server):
    return [body for body in server.bodies if "week" in body["messages"][0]["content"]]


@pytest.mark.parametrize(
    ("quirks", "facts"),
    [
        ({}, {"logprob values": "raw", "prefill echoed": "no", "trailing whitespace": "kept"}),
        ({"echoes": True}, {"prefill echoed": "yes"}),
        ({"trims": True}, {"trailing whitespace": "trimmed"}),
        ({"tempered": True}, {"logprob values": "processed"}),
    ],
)
async def test_findings(serve, quirks, facts):
    _, llm = await serve(Simulated(MODEL, **quirks))
    assert facts.items() <= (await llm.backend.describe()).items()


@pytest.mark.parametrize(
    ("cap", "over"), [(20, "refuse"), (11, "refuse"), (5, "refuse"), (8, "cut"), (0, "refuse"), (0, "cut")]
)
async def test_the_number_of_logprobs(serve, cap, over):
    _, llm = await serve(Simulated(MODEL, max_logprobs=cap, over_the_cap=over))
    assert (await llm.backend.capabilities(fp.Needs(ranks=1))).ranks == cap


async def test_it_runs_once_and_only_for_what_is_needed(serve):
    server, llm = await serve(Simulated(MODEL))
    await llm.generate("x", max_tokens=2)
    assert probes(server) == []
    await llm.generate("x", top_logprobs=2, max_tokens=2)
    assert [body["messages"][-1]["role"] for body in probes(server)] == ["user", "user"]
    await asyncio.gather(*(llm.generate("x", strategy="entropy", max_tokens=2) for _ in range(5)))
    assert [body["max_tokens"] for body in probes(server)] == [3] * 4


async def test_it_can_be_switched_off(serve):
    server, llm = await serve(Simulated(MODEL), probe=False)
    await llm.generate("x", strategy="entropy", max_tokens=2)
    assert probes(server) == []


async def test_a_declared_field_beats_the_probe(serve):
    _, llm = await serve(Simulated(MODEL), dialect={"max_logprobs": 3, "logprobs": "tempered"})
    assert (await llm.backend.describe())["logprob values"] == "tempered"
    assert (await llm.backend.capabilities(fp.Needs(ranks=1))).ranks == 3


async def test_a_gateway_that_needs_vllms_flags(serve):
    def handler(request):
        flagged = request.body and request.body.get("continue_final_message")
        return Simulated(ToyModel.script("a", "b"), prefill="continue" if flagged else "ignore")(request)

    _, llm = await serve(handler)
    assert (await llm.generate("x", prefill="a")).text == "b"


async def test_a_gateway_that_hides_the_native_routes(serve):
    def handler(request):
        if request.path.endswith("/models"):
            return Reply({"data": [{"id": "toy", "owned_by": "vllm"}]})
        return Simulated(MODEL)(request)

    _, llm = await serve(handler, draft_length=1)
    assert "text_prefill" in (await llm.generate("x", strategy="entropy", max_tokens=3)).fidelity.codes


async def test_a_failed_probe_is_not_taken_for_a_finding(serve):
    down = True
    _, llm = await serve(
        lambda it: error(503, "busy") if down else Simulated(MODEL)(it), model="m", dialect="generic"
    )
    with pytest.raises(fp.BackendError, match="busy"):
        await llm.generate("x", strategy="entropy", max_tokens=2)
    down = False
    assert len((await llm.generate("x", strategy="entropy", max_tokens=2)).text) == 2


async def test_one_of_several_models_must_be_named(serve):
    _, llm = await serve(lambda _: Reply({"data": [{"id": "small"}, {"id": "large"}]}))
    with pytest.raises(fp.ConfigError, match=r"serves 2 models. Set model.*small, large"):
        await llm.generate("x")


@pytest.mark.parametrize("ending", ["", "/", "/v1/", "/v1/chat/completions", "/api", "/api/v1 "])
async def test_urls_as_people_write_them(serve, ending):
    prefix = "/api/v1/" if "api" in ending else "/v1/"
    server, _ = await serve(
        lambda it: Simulated(MODEL)(it) if it.path.startswith(prefix) else error(404, "no")
    )
    async with fp.connect(server.url.removesuffix("/v1") + ending) as llm:
        assert len((await llm.generate("x", max_tokens=2)).text) == 2
