"""The searches that pick among whole samples."""

import asyncio
import itertools
import math

import pytest

import forkpoint as fp
from forkpoint.client import specs
from forkpoint.core.plan.rules import plan_rules
from forkpoint.strategies import BestOf, Cot, DeepConf, Vote
from forkpoint.strategies.answers import find_answer
from forkpoint.testing import END, ToyBackend, ToyModel, outcomes, text_distribution
from tests.support.helpers import constant, read, table, toy
from tests.support.http_server import streamed
from tests.support.simulated import UNPROBED, Simulated, chunk, entry

COIN = table({"": {"1": 0.6, "2": 0.4}})


@pytest.mark.parametrize(
    ("text", "extractor", "answer"),
    [
        ("3 + 4 is $1,200.50.", "auto", "1200.5"),
        ("It is 10-3", "auto", "3"),
        ("It fell to -7.0 degrees", "number", "-7"),
        ("So \\boxed{\\frac{1}{2}}, by step 3", "auto", "\\frac{1}{2}"),
        ("\\boxed{\\$1{,}000 \\text{ dollars}}", "auto", "1000"),
        ("\\boxed{\\frac{\\sqrt{3}}{2}}", "auto", "\\frac{\\sqrt{3}}{2}"),
        ("It is −.50", "auto", "-0.5"),
        (" Paris.\n", "auto", "paris"),
        ('{"b": 1, "a": 2}', "auto", '{"a": 2, "b": 1}'),
        ("Well\nYes!\n\n", "last_line", "yes"),
        ("No idea", "number", None),
        ("Answer: B", lambda text: text[-1], "B"),
    ],
)
def test_answers(text, extractor, answer):
    found = find_answer(text, extractor)
    assert (found and found.value) == answer


async def test_vote_gives_the_full_majority_and_stops_once_that_is_settled():
    wins, requests = 0, 0
    async for p, result in outcomes(ToyBackend(COIN, window=0), Vote(width=5)):
        wins, requests = wins + p * (result.text == "1"), requests + p * result.usage.requests
        assert max(result.details["votes"].values()) == 3
    assert wins == pytest.approx(sum(math.comb(5, k) * 0.6**k * 0.4 ** (5 - k) for k in (3, 4, 5)))
    assert requests == pytest.approx(3 * 0.28 + 4 * 0.3744 + 5 * 0.3456)


async def test_vote_returns_n_with_the_winners_first_and_says_when_nothing_could_be_counted():
    chunks, result = await read(toy(COIN).stream("x", strategy=Vote(width=3), n=5, seed=1))
    answers = [sample.answer for sample in result.samples]
    assert (answers, chunks) == (sorted(answers, key=answers.count, reverse=True), answers)
    assert (await toy(COIN).generate("x", strategy=Vote(answer="boxed"))).fidelity.codes == ("fallback",)


async def test_a_sample_that_was_cut_short_has_no_vote():
    model = ToyModel(
        lambda text: {"7": 0.8, "42": 0.2} if not text else {END: 1} if text == b"42" else {" and": 1}
    )
    assert set(
        (await toy(model).generate("x", strategy=Vote(), n=9, max_tokens=4, seed=0)).details["votes"]
    ) == {"42"}


def test_base_values_amend_a_searchs_own_way_to_sample():
    strategies = [specs.parse(name, {"top_k": 5}) for name in ("cot", "power", "vote")]
    plans = [plan_rules(each.search.rules_for(each.rules)).sampling for each in strategies]
    assert [(it.temperature, it.top_k) for it in plans] == [(0, 0), (0.25, 5), (1, 5)]


async def test_best_of_exactly():
    async def slowly(text):
        await asyncio.sleep(0)
        return int(text)

    assert (await text_distribution(ToyBackend(COIN), BestOf(width=3), logprobs=False))[
        "1",
    ] == pytest.approx(1 - 0.4**3)
    for score in (int, slowly):
        exact = await text_distribution(ToyBackend(COIN, window=0), BestOf(width=3, score=score))
        assert exact["2",] == pytest.approx(1 - 0.6**3)
    lengths = table({"": {"a": 0.6, "b": 0.4}, "b": {"b": 1}, "bb": {"b": 1}})
    picks = [
        (await toy(lengths).generate("x", strategy=BestOf(per_token=it), seed=0)).text for it in (True, False)
    ]
    assert picks == ["bbb", "a"]
    with pytest.raises(fp.ConfigError, match="returned nan"):
        await toy(COIN).generate("x", strategy=BestOf(score=lambda _: math.nan))


@pytest.mark.parametrize("strategy", ["vote", BestOf(score=len), {"name": "deepconf", "width": 4}, "best_of"])
async def test_they_need_no_prefill(serve, strategy):
    _, llm = await serve(
        Simulated(COIN, prefill="refuse"), model="m", dialect={"name": "generic", "prefill": False}
    )
    assert (await llm.generate("x", strategy=strategy)).text in ("1", "2")


@pytest.mark.parametrize("name", ["vote", "best_of", "deepconf", "cot", "power"])
async def test_a_search_capped_at_20_requests_returns_its_best_so_far(serve, name):
    model = ToyModel(lambda text: {END: 1} if text else {str(digit): 1 / (digit + 9) for digit in range(60)})
    server, llm = await serve(Simulated(model), **UNPROBED)
    result = await llm.generate("x", strategy={"name": name, "width": 50}, max_requests=20, seed=0)
    assert len(server.bodies) == result.usage.requests == 20
    assert (result.text.isdigit(), result.samples[0].finish_reason) == (True, "stop")
    assert result.usage.discarded_tokens >= 17


async def test_deepconf_weighs_by_confidence_exactly():
    model = table({"": {"1": 0.6, "2": 0.4}, "1": {END: 0.5, ".": 0.5}, "2": {END: 0.999999, ".": 0.000001}})
    search = DeepConf(width=3, keep=1, window=1, temperature=1, top_p=1)
    # The lowest confidence is ln 2 for a trace of 1, and −ln(0.24)/2 for one of 2. After a "." it is 0.
    async for _, result in outcomes(ToyBackend(model), search, n=3, max_tokens=2):
        ones, twos = (sum(sample.answer == it for sample in result.samples) for it in "12")
        assert result.details["majority"].get("2", 0) == twos
        assert result.details["votes"].get("2", 0) == pytest.approx(twos * -math.log(0.24) / 2)
        assert result.details["votes"].get("1", 0) == pytest.approx(ones * math.log(2))


async def test_deepconf_drops_weak_traces_midway_and_can_beat_the_majority(serve):
    def trace(answer, runner_up, length):
        tokens = [
            chunk(it, [entry(it, -0.01, {it: -0.01, "z": runner_up})])
            for it in [" w"] * length + [f" {answer}"]
        ]
        return streamed(*tokens, chunk(finish="stop"))

    script = [(1, -20, 3), (2, -5, 3), (2, -5, 3), (2, -5, 3), (2, -4.9, 500), (1, -20, 3)]
    replies = (trace(*it) for it in script)
    _, llm = await serve(lambda _: next(replies), **UNPROBED)
    result = await llm.generate("x", strategy=DeepConf(width=6, warmup=4, keep=1, window=3, ranks=2))
    assert (result.samples[0].answer, result.details["majority"]) == ("1", {"2": 3, "1": 2})
    assert (result.details["dropped"], result.details["threshold"]) == (1, pytest.approx(2.505))
    assert result.usage.billed_tokens - result.usage.prompt_tokens < 100


async def test_deepconf_stops_at_consensus():
    result = await toy(ToyModel.script("7")).generate("x", strategy=DeepConf(width=64, warmup=2))
    assert result.usage.requests == 4


@pytest.mark.parametrize(
    ("aggregate", "text", "votes"), [(True, "C 2", {"2": 1, "1": 0.8}), (False, "B 1", {"1": 0.8, "2": 0.6})]
)
async def test_cot_scores_the_answers_tokens_alone(aggregate, text, votes):
    rows = {
        "": {"A": 0.5, "B": 0.25, "C": 0.2, "D": 0.05},
        "A": {" 2": 0.7, " 1": 0.3},
        "B": {" 1": 0.9, " 2": 0.1},
        "C": {" 2": 0.8, " 1": 0.2},
    }
    result = await toy(table(rows)).generate("x", strategy=Cot(width=3, aggregate=aggregate))
    assert (result.text, result.details["votes"]) == (text, pytest.approx(votes))
    assert (result.usage.requests, result.samples[0].tokens[1].top_logprobs) == (4, ())


async def test_cot_gives_n_even_with_fewer_paths():
    result = await toy(constant({"1": 0.6, "2": 0.4})).generate("x", strategy="cot", n=3, max_tokens=1)
    assert [sample.text for sample in result.samples] == list(itertools.islice(itertools.cycle("12"), 3))


@pytest.mark.parametrize(
    ("replies", "votes", "confidence"),
    [
        ("1111", [4], 0.96875),
        ("1211111", [6, 1], 0.96484),
        ("1221111111", [8, 2], 0.96729),
        ("-1111", [4], 0.96875),
    ],
)
async def test_a_confident_vote_stops_where_the_beta_criterion_does(serve, replies, votes, confidence):
    script = iter(replies)
    _, llm = await serve(
        lambda _: streamed(chunk(next(script)), chunk(finish="stop")), **UNPROBED, max_concurrency=1
    )
    result = await llm.generate(
        "x", strategy=Vote(width=40, confidence=0.95, answer="number"), logprobs=False
    )
    assert list(result.details["votes"].values()) == votes
    assert result.details["confidence"] == pytest.approx(confidence, abs=1e-5)
    assert result.details["samples"] == result.usage.requests == len(replies)


async def test_a_fast_reply_has_no_advantage():
    """The wrong answer comes at once, and the right one after 20 tokens."""
    slow = {"." * count: {".": 1} for count in range(1, 20)} | {"." * 20: {"2": 1}}
    llm = toy(table({"": {"1": 0.3, ".": 0.7}, **slow}))
    strategy = Vote(width=40, confidence=0.95, answer="number")
    results = [await llm.generate("x", strategy=strategy, seed=seed) for seed in range(40)]
    assert sum(result.text == "1" for result in results) <= 3
