"""A deadline or a budget bounds the whole call."""

import asyncio
from dataclasses import dataclass, field

import pytest

import forkpoint as fp
from forkpoint.testing import ToyBackend, ToyModel
from tests.support.helpers import constant, search, toy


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


async def test_a_counted_choice_meets_the_deadline_and_counts_only_the_samples_that_it_drew():
    with pytest.raises(fp.BackendError, match="deadline"):
        await toy(constant({" um": 1}), window=0, token_seconds=0.05).choose(
            "x", ["Yes", "No"], deadline=0.12
        )
    result = await toy(ToyModel.script("Yes"), window=0).choose("x", ["Yes", "No"], max_requests=2)
    assert (result.coverage, result.usage.requests) == (1, 2)


async def token_by_token(root):
    accepted = root
    while not accepted.finish_reason:
        trial = await accepted.fork().extend(1)
        accepted = accepted if "b" in trial.text else trial
    return [accepted]


@pytest.mark.parametrize(
    ("rule", "limit"), [("typical", {"deadline": 0.05}), ("greedy", {"max_requests": 20})]
)
async def test_a_search_that_rejects_everything_ends_at_the_limit_with_a_note(rule, limit):
    strategy = [search(token_by_token, fp.Needs(prefill=True)), rule]
    result = await toy(constant({"b": 0.95, "a": 0.05})).generate("x", strategy=strategy, **limit)
    assert (result.text, result.fidelity.codes) == ("", ("cut_short",))
