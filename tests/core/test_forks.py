"""What a search or a fork could lose on the way, each with its right result or its note."""

from collections import defaultdict
from dataclasses import dataclass

import pytest

import forkpoint as fp
from forkpoint.core.turn import parts
from forkpoint.strategies import BestOf, DeepConf, Greedy, Replace, Sample, Tree
from forkpoint.testing import END, ToyBackend, ToyModel, outcomes, text_distribution
from tests.support.agents import CITY_FORMAT, WEATHER
from tests.support.helpers import constant, search, table, toy
from tests.support.quirky import QuirkyBackend

COIN = constant({"a": 0.6, "b": 0.4})
PREFILL = fp.Needs(ranks=1, prefill=True)


@dataclass(frozen=True)
class Idle(fp.Rule):
    pass


@pytest.fixture(autouse=True)
def _one_redraw(monkeypatch):
    monkeypatch.setattr(parts, "REDRAWS", 1)  # each more multiplies the outcomes


async def replies(model, strategy, **options):
    """The exact distribution of the last sample beside tools, where "!" stands for a call."""
    found = defaultdict(float)
    walk = outcomes(QuirkyBackend(model), strategy, tools=[WEATHER], strict=True, **options)
    async for probability, result in walk:
        sample = result.samples[-1]
        found[sample.text + ("!" if sample.tool_calls else "")] += probability
    return found


@pytest.mark.parametrize("strategy", ["best_of", "vote"])
async def test_a_search_that_a_budget_has_narrowed_says_so(strategy):
    result = await toy(constant({"1": 0.6, "2": 0.4})).generate(
        "x", strategy=strategy, max_tokens=1, max_requests=1
    )
    assert (result.samples[0].finish_reason, result.fidelity.codes) == ("length", ("fallback",))


async def test_samples_that_show_the_budget_need_no_note():
    result = await toy(COIN).generate("x", n=2, max_tokens=1, max_requests=1)
    assert ([sample.finish_reason for sample in result.samples], result.fidelity.exact) == (
        ["length", "budget"],
        True,
    )


@pytest.mark.parametrize(("window", "codes"), [(fp.ALL, ()), (2, ("partial_window",))])
async def test_the_window_that_a_search_watches_in_typed_output(window, codes):
    llm = fp.connect(QuirkyBackend(ToyModel.random("abcd"), window=window))
    strategy = [DeepConf(width=2, warmup=2, ranks=4), Sample(top_k=2)]
    result = await llm.generate("x", strategy=strategy, response_format=CITY_FORMAT, max_tokens=2)
    assert result.fidelity.codes == codes


@pytest.mark.parametrize(("window", "codes"), [(fp.ALL, ()), (20, ("partial_window",))])
async def test_a_search_that_scores_inserted_tokens(window, codes):
    llm = fp.connect(
        QuirkyBackend(table({"": {"a": 0.9, "X": 0.1}, "X": {END: 0.9, "Y": 0.1}}), window=window)
    )
    result = await llm.generate("x", strategy=[BestOf(width=2), Replace(find="a", text="XY"), Greedy()])
    assert (result.text, result.fidelity.codes) == ("XY", codes)


async def test_a_searchs_own_sampler_holds_beside_tools():
    class OwnSampler(fp.Search):
        def rules_for(self, rules):
            return self.unless_reshaped(rules, Greedy())

        async def run(self, root, n):
            return [await root.extend()]

    forks_greedy = search(lambda root: fp.finish_all([root.fork([Greedy()])]))
    for strategy in (OwnSampler(), forks_greedy):
        assert await replies(COIN, strategy, max_tokens=1) == pytest.approx({"a": 1})
    typed = await fp.connect(QuirkyBackend(COIN)).generate(
        "x", strategy=forks_greedy, response_format=CITY_FORMAT, max_tokens=1
    )
    assert typed.fidelity.codes == ("unsteered_output",)


async def test_a_search_can_pause_prose_beside_tools():
    async def pause(root):
        await root.extend(1)
        root.details["paused_at"] = len(root.tokens)
        return [await root.extend()]

    result = await fp.connect(QuirkyBackend(COIN)).generate(
        "x", strategy=search(pause), tools=[WEATHER], max_tokens=3
    )
    assert result.details == {"paused_at": 1}


@pytest.mark.parametrize("thought", [(), ("<think>", "</think>")])
async def test_a_fork_where_the_answer_opens_may_call_as_often_as_the_model(thought):
    rows = {"".join(thought[:index]): {piece: 1} for index, piece in enumerate(thought)}
    rows["".join(thought)] = {"<tool_call>": 0.3, "a": 0.7}

    async def again(root):
        await root.extend()
        return [await root.fork(at=len(thought)).extend()]

    assert await replies(table(rows), search(again, PREFILL)) == pytest.approx({"!": 0.3, "a": 0.7})


async def test_tree_does_not_fork_inside_a_calls_marker():
    model = table({"": {"a": 1}, "a": {"<": 1}, "a<": {"b": 0.5, "tool_call>": 0.5}})
    assert await replies(model, Tree(roots=1), n=2) == pytest.approx({"a<b": 0.5, "a!": 0.5})


async def test_tree_says_that_it_cannot_fork_in_reasoning_that_comes_apart():
    llm = fp.connect(QuirkyBackend(COIN, reasoning_tokens=3))
    assert (await llm.generate("x", strategy="tree", n=5, max_tokens=3)).fidelity.codes == (
        "unsteered_reasoning",
    )


async def test_a_match_that_a_fork_has_made_final_is_noted():
    backend = ToyBackend(table({"": {"a": 1}, "a": {"c": 0.5, "b": 0.5}}))
    seen = set()
    async for _, result in outcomes(backend, [Tree(roots=1), Replace(find="ab", text="X")], n=2):
        seen.add((result.samples[1].text, result.fidelity.codes))
    assert {codes for text, codes in seen if text == "ab"} == {("dead_end",)}


async def test_a_fork_with_more_rules_does_not_ask_a_rule_again():
    @dataclass(frozen=True)
    class StopsByChance(fp.Rule):
        def force(self, step, run):
            return fp.Stop() if run.rng.chance(0.5) else None

    async def look_then_fork(root):
        await root.peek(1)
        return [await root.fork([*root.rules, Idle()]).extend()]

    strategy = [search(look_then_fork, PREFILL), StopsByChance()]
    found = await text_distribution(ToyBackend(constant({"a": 1})), strategy, max_tokens=1)
    assert found == pytest.approx({("",): 0.5, ("a",): 0.5})


async def test_creative_does_not_go_back_past_where_it_was_forked():
    flat = dict.fromkeys("abcdefghijklmnopqrstuvwxyz", 1)
    model = table({"": {"a": 0.6, "b": 0.3, "c": 0.1}, "c": {"x": 0.6, "y": 0.4}, "cy": flat})

    async def fork_after_the_gamble(root):
        await root.extend(2)
        return [await root.fork(at=1).extend()]

    found = await text_distribution(ToyBackend(model), [search(fork_after_the_gamble, PREFILL), "creative"])
    assert sum(chance for (text,), chance in found.items() if text.startswith("c")) == pytest.approx(0.25)
