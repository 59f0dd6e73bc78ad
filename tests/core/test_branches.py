"""What a search may do with a branch: publish it, fork it at a position, and return it."""

import asyncio

import pytest

import forkpoint as fp
from forkpoint.testing import ToyModel
from tests.support.helpers import constant, read, search, table, toy

COIN = constant({"a": 0.5, "b": 0.5})
PREFILL = fp.Needs(prefill=True)


async def test_each_accepted_fork_goes_on_with_the_stream():
    async def token_by_token(root):
        accepted = root
        while not accepted.finish_reason:
            trial = await accepted.fork().extend(1)
            if "b" not in trial.text:
                accepted = trial
                accepted.publish(0)
        return [accepted]

    chunks, result = await read(toy(COIN).stream("x", strategy=search(token_by_token, PREFILL), max_tokens=4))
    assert (chunks, result.text) == (["a"] * 4, "aaaa")


@pytest.mark.parametrize("publishes_again", [True, False])
async def test_a_branch_that_lacks_the_streamed_text_is_refused(publishes_again):
    async def changes_its_mind(root):
        first = root.fork()
        first.publish(0)
        await first.extend(2)
        second = await root.fork().extend()
        if publishes_again:
            second.publish(0)
        return [second]

    llm = toy(ToyModel.random("abcdefgh"))
    options = {"strategy": search(changes_its_mind, PREFILL), "max_tokens": 4, "seed": 0}
    assert len((await llm.generate("x", **options)).text) == 4  # nobody has seen the first branch
    with pytest.raises(fp.ConfigError, match="does not go on from it"):
        await read(llm.stream("x", **options))


async def test_a_branch_that_is_returned_twice_streams_as_both_samples():
    async def twice(root):
        return [await root.extend()] * 2

    stream = toy(ToyModel.script("a", "b")).stream("x", strategy=search(twice), n=2)
    assert [(chunk.index, chunk.text) async for chunk in stream] == [(0, "ab"), (1, "ab")]


async def test_a_streamed_sample_must_be_returned():
    async def drops_one(root):
        return (await fp.finish_all([root.fork(), root.fork()]))[:1]

    with pytest.raises(fp.ConfigError, match="did not return"):
        await read(toy(COIN).stream("x", strategy=search(drops_one), n=2, max_tokens=1))


async def test_too_few_branches_are_noted_and_none_is_an_error():
    async def only_one(root):
        return [await root.extend()]

    async def none(root):
        return []

    result = await toy(COIN).generate("x", strategy=search(only_one), n=3, max_tokens=1)
    assert result.fidelity.notes == (fp.Note("fallback", "Mine returned 1 of 3 samples."),)
    with pytest.raises(fp.ConfigError, match="returned no branch"):
        await toy(COIN).generate("x", strategy=search(none))


async def test_the_positions_that_a_branch_can_be_forked_at():
    async def looks(root):
        await root.extend(2)
        root.details["paused"] = [at for at in range(-1, 5) if root.can_fork_at(at)]
        await root.extend()
        root.details["ended"] = [at for at in range(-1, 5) if root.can_fork_at(at)]
        for at in (-1, 4):
            with pytest.raises(fp.ConfigError, match="Give a position from 0 to 3"):
                root.fork(at=at)
        return [await root.fork(at=2).extend()]

    result = await toy(ToyModel.script("a", "b")).generate("x", strategy=search(looks, PREFILL))
    assert (result.text, result.details) == ("ab", {"paused": [0, 1, 2], "ended": [0, 1, 2]})


async def test_a_rejected_attempt_does_not_show_while_the_branch_is_extended():
    async def watches(root):
        async with asyncio.TaskGroup() as group:
            extending = group.create_task(root.extend())
            while root.finish_reason is None:
                if root.sample().rewinds:
                    root.publish(0)
                await asyncio.sleep(0)
            assert root.finish_reason == "stop"
        return [await extending]

    model = table({"": {"x": 0.9, "y": 0.1}, "x": {" cat": 1}})
    strategy = [search(watches), fp.strategies.Ban(phrases="cat", tries=99)]
    chunks, result = await read(toy(model, window=0, prefill=False).stream("x", strategy=strategy, seed=0))
    assert ("".join(chunks), result.text, result.usage.rewinds > 0) == ("y", "y", True)
