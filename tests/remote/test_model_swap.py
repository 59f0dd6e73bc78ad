"""A server that comes back with another model."""

import asyncio
import json

import pytest

import forkpoint as fp
from forkpoint.backends.remote.http import endpoint
from forkpoint.batch.lines import result_line
from forkpoint.batch.rows import Row
from forkpoint.testing import ToyModel
from tests.support.helpers import Insert, constant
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


async def test_a_call_that_begins_during_a_restart_has_the_new_name(serve):
    swappable = Swappable()
    refusals = []
    _, llm = await serve(lambda request: refusals.pop() if refusals else swappable(request), probe=False)
    await llm.generate("Q")
    swappable.name = "new"
    refusals += [error(503, "loading")] * 3
    assert (await llm.generate("Q")).model == "new"


async def test_a_restart_that_only_tokenizing_meets_is_not_spliced(serve):
    swappable = Swappable()

    def handler(request):
        if request.body and request.body.get("prompt", "").endswith("!") and swappable.name == "old":
            swappable.name = "new"
            return error(503, "loading")
        return swappable(request)

    _, llm = await serve(handler, probe=False)
    with pytest.raises(fp.BackendError, match="no longer old"):
        await llm.generate("Q", strategy=[Insert("!")])


async def test_nor_is_a_restart_while_no_request_is_open(serve, monkeypatch):
    class Pauses(fp.Search):
        async def run(self, root, n):
            await root.extend(1)
            swappable.name = "new"
            await asyncio.sleep(0.02)
            return [await root.extend()]

    monkeypatch.setattr(endpoint, "_QUICKEST_RESTART", 0.01)
    _, llm = await serve(swappable := Swappable(), probe=False)
    with pytest.raises(fp.BackendError, match="no longer old"):
        await llm.generate("Q", strategy=Pauses())


@pytest.mark.parametrize(
    ("later", "is_same"),
    [
        ({"root": "/disk2/run/step-100", "meta": {"n_vocab": 7}}, True),  # a replica
        ({"root": "/disk1/run/step-100", "meta": None}, True),  # llama.cpp has unloaded it for now
        ({"root": "/disk1/run/step-200", "meta": {"n_vocab": 7}}, False),
        ({"root": "/disk1/run/step-100", "meta": {"n_vocab": 8}}, False),
    ],
)
async def test_what_counts_as_another_model_under_the_same_name(serve, later, is_same):
    listings = [{"root": "/disk1/run/step-100", "meta": {"n_vocab": 7}}]

    def handler(request):
        if request.path == "/v1/models":
            return Reply({"data": [{"id": "m", "owned_by": "sglang", **listings[-1]}]})
        return sglang()(request)

    server, llm = await serve(handler, probe=False)
    await llm.generate("Q")
    listings.append(later)
    await llm.generate("Q")
    assert vocabulary_reads(server) == (1 if is_same else 2)


@pytest.mark.parametrize("fault", [error(503, "loading"), error(404, "The model old does not exist")])
async def test_a_model_that_was_not_named_is_looked_up_again_after_a_fault(serve, fault):
    _, llm = await serve(restarting(fault), **SETTINGS)
    with pytest.raises(fp.BackendError, match="no longer old"):
        await llm.generate("x")
    assert (await llm.generate("x")).model == "new"


async def test_samples_of_two_models_are_noted_and_a_batch_row_names_its_own(serve):
    names = ["third", "second", "first"]

    def router(request):
        return Simulated(ToyModel.script("a"), name=names.pop() if request.body else "m")(request)

    _, llm = await serve(router, model="m", **SETTINGS)
    assert (await llm.generate("x", n=2)).fidelity.codes == ("mixed_models",)
    result = await llm.generate("x")
    line = json.loads(result_line(Row(number=0, line=1), {"model": "m"}, result))
    assert (line["model"], result.fidelity.exact) == ("third", True)
