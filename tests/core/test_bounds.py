"""A deadline or a budget bounds the whole call."""

import asyncio
from dataclasses import dataclass, field

import pytest

import forkpoint as fp
from forkpoint.testing import ToyBackend, ToyModel
from tests.support.helpers import constant, toy


@dataclass
class SlowToConnect(ToyBackend):
    is_gateway: bool = False
    seen: dict = field(default_factory=dict)

    async def runs_calls(self):
        self.seen["started"] = asyncio.get_running_loop().time()
        await asyncio.sleep(0.05)
        return self.is_gateway

    async def delegate(self, call, emit):
        self.seen["sent"] = call["deadline"]

    async def open(self, prompt, ledger):
        self.seen["deadline"] = ledger.deadline
        return await super().open(prompt, ledger)


@pytest.mark.parametrize("is_gateway", [False, True])
async def test_the_deadline_runs_from_the_start_of_the_call(is_gateway):
    backend = SlowToConnect(ToyModel.script("a"), is_gateway=is_gateway)
    await fp.connect(backend).generate("x", deadline=60)
    assert backend.seen["deadline"] <= backend.seen["started"] + 60
    assert not is_gateway or backend.seen["sent"] < 59.96


async def test_the_deadline_covers_looking_for_strategies_to_recommend():
    class HangsOnSecondProbe(ToyBackend):
        async def capabilities(self, needs):
            if needs == fp.Needs(ranks=1, prefill=True):
                await asyncio.Event().wait()
            return await super().capabilities(needs)

    llm = fp.connect(HangsOnSecondProbe(ToyModel.random(), window=0))
    async with asyncio.timeout(30):
        with pytest.raises(fp.CapabilityError, match="do run here"):
            await llm.generate("x", strategy="entropy", deadline=0.05)


OPTIONS = [f"label{index}x" for index in range(200)]


class Scoring(ToyBackend):
    scored = 0

    async def score(self, token_ids):
        self.scored += 1
        return [-12.0] * (len(token_ids) - 1)


@pytest.mark.parametrize("budget", [{"max_requests": 10}, {"max_billed_tokens": 2000}])
async def test_choose_scores_no_more_options_than_its_budget_allows(budget):
    model = ToyModel(lambda text: {"": 1.0} if text else {name: 0.8**at for at, name in enumerate(OPTIONS)})
    backend = Scoring(model, window=20)
    result = await fp.connect(backend).choose(" ".join(OPTIONS), OPTIONS, **budget)
    assert 0 < backend.scored < result.usage.requests <= 10
    assert result.usage.billed_tokens <= budget.get("max_billed_tokens", 10_000)
    assert (result.choice, result.fidelity.codes) == ("label0x", ("partial_window",))


async def test_the_rounds_of_a_counted_choice_share_one_budget():
    model = ToyModel(
        lambda text: {"": 1} if b"Yes" in text else {" Yes": 1} if len(text) > 60 else {" um": 1}
    )
    result = await toy(model, window=0).choose("x", ["Yes", "No"], max_requests=20)
    assert (result.choice, result.usage.requests) == ("Yes", 20)


async def test_a_budget_that_allows_no_choice_is_named():
    with pytest.raises(fp.CapabilityError, match="budget ran out"):
        await toy(constant({"Yes": 1})).choose("a long prompt", ["Yes", "No"], max_billed_tokens=2)
