"""A mock of KoboldCpp, after its source: logprobs come only in a whole reply, and after the samplers."""

import pytest

from forkpoint.testing import ToyModel
from tests.support.helpers import Avoid, constant, table
from tests.support.http_server import Reply
from tests.support.simulated import Simulated


def koboldcpp(model, owner="koboldcpp"):
    simulated = Simulated(model, streams_logprobs=False, tempered=True, max_logprobs=10, over_the_cap="cut")

    def handler(request):
        if request.path.endswith("/models"):
            return Reply({"data": [{"id": "koboldcpp/toy", "owned_by": owner}]})
        return simulated(request)

    return handler


def drafts(server):
    return [body for body in server.bodies if body["messages"][0]["content"] == "x"]


@pytest.mark.parametrize("owner", ["koboldcpp", "a gateway"])
async def test_rules_run_on_whole_replies(serve, owner):
    server, llm = await serve(koboldcpp(table({"": {"a": 0.9, "b": 0.1}, "b": {"c": 1}}), owner))
    result = await llm.generate("x", strategy={"name": "xtc", "threshold": 0.05, "probability": 1})
    assert result.text == "bc"
    assert "unknown_sampler" in result.fidelity.codes
    assert {(body["stream"], body["top_logprobs"]) for body in drafts(server)} == {(False, 10)}


async def test_plain_sampling_still_streams(serve):
    server, llm = await serve(koboldcpp(ToyModel.script("a", "b")))
    assert (await llm.generate("x")).text == "ab"
    (body,) = server.bodies
    assert (body["stream"], body["top_k"], "logprobs" in body) == (True, 0, False)


async def test_a_reply_that_a_rule_may_cut_is_asked_for_in_parts(serve):
    server, llm = await serve(koboldcpp(constant({"a": 1})))
    assert (await llm.generate("x", strategy=Avoid("z"), max_tokens=200)).text == "a" * 200
    assert [body["max_tokens"] for body in drafts(server)] == [64, 64, 72]
