"""A server that comes back with another model."""

import pytest

import forkpoint as fp
from forkpoint.testing import ToyModel
from tests.support.helpers import constant
from tests.support.http_server import Reply, streamed
from tests.support.sglang import sglang
from tests.support.simulated import FAITHFUL, Simulated, chunk, error

SETTINGS = {"dialect": {"name": "generic", **FAITHFUL}, "probe": False}


def restarting(fault):
    """It answers one draft with `fault`, and has the new model from then on."""
    simulated = Simulated(ToyModel.script("a", "b"), name="old")

    def handler(request):
        if request.method == "POST" and simulated.name == "old":
            simulated.name = "new"
            return fault
        return simulated(request)

    return handler


@pytest.mark.parametrize("model", [None, "old"])
async def test_a_reply_is_not_spliced_and_the_next_has_the_new_name(serve, model):
    broken = streamed({**chunk("a"), "model": "old"}, done=False)
    _, llm = await serve(restarting(broken), model=model, **SETTINGS)
    with pytest.raises(fp.BackendError, match="no longer old") as caught:
        await llm.generate("x")
    assert caught.value.partial.text == "a"
    result = await llm.generate("x")
    assert (result.text, result.model) == ("ab", "new")


async def test_nor_is_it_spliced_between_drafts_that_met_no_fault(serve):
    simulated = Simulated(constant({"a": 1}))

    def handler(request):
        simulated.name += "'"
        return simulated(request)

    _, llm = await serve(handler, model="m", draft_length=2, **SETTINGS)
    with pytest.raises(fp.BackendError, match="no longer toy'"):
        await llm.generate("x", strategy="entropy", max_tokens=6)


async def test_a_longer_name_for_an_alias_is_no_change(serve):
    _, llm = await serve(Simulated(constant({"a": 1}), name="m-2026"), model="m", draft_length=1, **SETTINGS)
    result = await llm.generate("x", strategy="entropy", max_tokens=3)
    assert (result.text, result.model) == ("aaa", "m")


class Swappable:
    """A server of token ids, whose replies do not name their model."""

    def __init__(self):
        self.name = "old"
        self.restarts_at_next_draft = False

    def __call__(self, request):
        if request.path == "/v1/models":
            return Reply({"data": [{"id": self.name, "owned_by": "sglang"}]})
        if request.path == "/generate" and self.restarts_at_next_draft:
            self.name, self.restarts_at_next_draft = "new", False
            return error(503, "loading")
        return sglang()(request)


def vocabulary_reads(server):
    return sum(
        request.path == "/detokenize" and len(request.body["tokens"]) > 10_000 for request in server.requests
    )


async def test_the_old_models_ids_are_not_sent_to_the_new_one(serve):
    server, llm = await serve(swappable := Swappable(), probe=False)
    swappable.restarts_at_next_draft = True
    with pytest.raises(fp.BackendError, match="no longer old"):
        await llm.generate("Q")
    assert [request.path for request in server.requests].count("/generate") == 1
    assert (await llm.generate("Q")).model == "new"


async def test_a_swap_between_calls_is_seen_and_the_vocabulary_read_again(serve):
    server, llm = await serve(swappable := Swappable(), probe=False)
    models = [(await llm.generate("Q")).model for _ in range(2)]
    swappable.name = "new"
    models.append((await llm.generate("Q")).model)
    assert (models, vocabulary_reads(server)) == (["old", "old", "new"], 2)
