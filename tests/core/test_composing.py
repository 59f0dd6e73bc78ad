import asyncio
from dataclasses import dataclass

import pytest

import forkpoint as fp
from forkpoint.testing import END, ToyBackend, ToyModel, check_backend, distance, text_distribution
from tests.support.helpers import Avoid, Insert, RewindOnce, constant, read, table, toy

ABC = constant({"a": 0.5, "b": 0.3, "c": 0.2})


@dataclass(frozen=True)
class Never(fp.Rule):
    text: str

    def exclude(self, step, run):
        return [token for token in step.tokens if token.text == self.text]


@pytest.mark.parametrize("strategy", [["greedy", Never("a")], [Never("a"), "greedy"]])
async def test_exclusions_apply_first_wherever_they_are_listed(strategy):
    assert (await toy(ABC).generate("x", strategy=strategy, max_tokens=3)).text == "bbb"


async def test_reshaping_goes_in_list_order():
    cold, nucleus = {"name": "sample", "temperature": 0.5}, {"name": "sample", "top_p": 0.6}
    assert await text_distribution(ToyBackend(ABC), [cold, nucleus], max_tokens=1) == pytest.approx(
        {("a",): 1}
    )
    other_way = await text_distribution(ToyBackend(ABC), [nucleus, cold], max_tokens=1)
    assert distance(other_way, {("a",): 25 / 34, ("b",): 9 / 34}) < 1e-9


async def test_signals_come_from_the_raw_step():
    result = await toy(ABC).generate("x", strategy=["greedy", "entropy"], max_tokens=1)
    assert result.samples[0].tokens[0].labels == {"regime": "adaptive"}


async def test_the_first_rule_to_force_wins():
    result = await toy(ABC).generate("x", strategy=[Insert("1"), Insert("2"), "greedy"], max_tokens=2)
    assert result.text == "1a"


async def test_an_exclusion_beats_a_force():
    result = await toy(ABC).generate("x", strategy=[Insert("a"), Never("a"), "greedy"], max_tokens=1)
    assert result.text == "b"


async def test_every_rule_hears_of_a_rewind_and_whose_it_was():
    heard = []

    @dataclass(frozen=True)
    class Listening(RewindOnce):
        def rewound(self, position, own, run):
            heard.append((self.to, position, own))

    await toy(ABC).generate("x", strategy=[Listening(3, to=2), Listening(3, to=1)], max_tokens=4)
    assert heard == [(2, 2, True), (1, 2, False)]


async def test_a_rewind_by_one_rule_revives_the_partial_match_of_another():
    # At "abc" only "bcd" is under way. But undoing it leaves "a", where "ax" can still happen.
    rows = {"": {"a": 0.9, "z": 0.1}, "a": {"b": 0.9, "x": 0.1}, "ab": {"c": 1}, "abc": {"d": 1}}
    stream = toy(table(rows)).stream("x", strategy=[Avoid("ax"), Avoid("bcd"), "greedy"])
    chunks, result = await read(stream)
    assert chunks == ["z"]
    assert result.fidelity.exact


async def test_a_dead_end_rewinds_while_that_is_allowed():
    model = table({"": {"a": 0.9, "b": 0.1}, "a": {"x": 1}})
    result = await toy(model).generate("x", strategy=[Never("x"), RewindOnce(at=9, to=0), "greedy"])
    assert (result.text, result.usage.rewinds) == ("b", 1)
    assert result.fidelity.exact


async def test_a_dead_end_after_final_text_goes_on_with_a_note():
    result = await toy(ToyModel.script("a", "x")).generate("x", strategy=Never("x"))
    assert (result.text, result.fidelity.codes) == ("ax", ("dead_end",))


async def test_rules_that_never_settle_are_stopped():
    @dataclass(frozen=True)
    class Restless(fp.Rule):
        def review(self, kept, run):
            return fp.Rewind(0)

    result = await toy(ABC).generate("x", strategy=[Restless(), "entropy"], max_tokens=2)
    assert result.samples[0].finish_reason == "rejected"
    assert "cut_short" in result.fidelity.codes

    class Tireless(Restless):
        needs = fp.Needs(prefill=True, tries=10_000)

    result = await toy(ABC).generate("x", strategy=[Tireless(), "entropy"], max_tokens=2)
    assert result.samples[0].finish_reason == "budget"
    assert "step_limit" in result.fidelity.codes


async def test_a_rewind_into_final_text_is_refused():
    @dataclass(frozen=True)
    class Undeclared(fp.Rule):
        def review(self, kept, run):
            return fp.Rewind(0) if run.position == 2 else None

    with pytest.raises(fp.ConfigError, match=r"Undeclared rewound to position 0.*`reach`") as caught:
        await toy(ABC).generate("x", strategy=[Undeclared(), "greedy"])
    assert caught.value.partial.text == "aa"


async def test_a_rule_can_stop():
    @dataclass(frozen=True)
    class Brief(fp.Rule):
        def force(self, step, run):
            return fp.Stop() if run.position == 2 else None

    sample = (await toy(ABC).generate("x", strategy=[Brief(), "greedy"])).samples[0]
    assert (sample.text, sample.finish_reason) == ("aa", "stop")


async def test_a_rewind_asks_for_no_window_twice():
    result = await toy(ToyModel.script(*"abcdef")).generate("x", strategy=[RewindOnce(4, to=1), "entropy"])
    assert (result.text, result.usage.requests, result.usage.discarded_tokens) == ("abcdef", 1, 3)


async def test_a_watching_rule_runs_without_a_window():
    result = await toy(ToyModel.script("a", "b"), window=0).generate("x", strategy=Insert("b", at=1))
    assert [(token.text, token.logprob) for token in result.samples[0].tokens[:2]] == [
        ("a", None),
        ("b", None),
    ]


async def test_a_missing_capability_is_named_with_what_does_run():
    with pytest.raises(
        fp.CapabilityError,
        match=r"entropy needs logprobs.*do run here: ban, check, diverse, greedy, .*replace, ",
    ):
        await toy(ABC, window=0).generate("x", strategy="entropy")


async def test_strict_raises_before_the_first_token():
    with pytest.raises(fp.CapabilityError, match="no_attention") as caught:
        await toy(ABC).generate("x", strategy="entropy", strict=True)
    assert caught.value.partial is None


async def test_an_estimated_entropy_is_noted():
    strategy = {"name": "entropy", "attention": False, "top_k": 1}
    assert (await toy(ABC).generate("x", strategy=strategy, max_tokens=2)).fidelity.exact
    narrow = await toy(ABC, window=2).generate("x", strategy=strategy, max_tokens=2)
    assert narrow.fidelity.codes == ("estimated_entropy",)


async def test_concurrent_calls_keep_their_own_settings():
    llm = toy(ToyModel.random(pieces="abcd"), token_seconds=0.001)
    shared = fp.strategies.Creative(top_k_threshold_flat=2)
    calls = [
        {
            "strategy": [shared, "entropy", "sample"][i % 3],
            "temperature": 0.2 + i / 10,
            "seed": i,
            "max_tokens": 5 + i,
        }
        for i in range(20)
    ]
    at_once = await asyncio.gather(*(llm.generate("x", **call) for call in calls))
    assert [len(result.text) for result in at_once] == [5 + i for i in range(20)]
    assert at_once == [await llm.generate("x", **call) for call in calls]


async def test_seeds_repeat_and_differ():
    llm = toy(ToyModel.random(pieces="abcd"))
    texts = [(await llm.generate("x", seed=seed, max_tokens=30)).text for seed in (1, 1, -1, 2, None, None)]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 5


async def test_the_toy_backend_conforms():
    await check_backend(ToyBackend(ToyModel.random(pieces="abcdef")))


async def test_conformance_catches_a_backend_that_ignores_its_output():
    class Forgetful(ToyBackend):
        async def open(self, prompt, ledger):
            cursor = await super().open(prompt, ledger)
            draft = cursor.draft
            cursor.draft = lambda ask, length: (cursor.tokens.clear(), draft(ask, length))[1]
            return cursor

    with pytest.raises(AssertionError, match="going on from a token"):
        await check_backend(Forgetful(ToyModel.random(pieces=[*"abcdef", END], spread=2)))


def test_a_field_cannot_hide_a_hook():
    @dataclass(frozen=True)
    class Late(fp.Rule):
        start: int = 3

    with pytest.raises(fp.ConfigError, match="'start' hides the method"):
        Late()


def rule_with(**members):
    return type("Mine", (fp.Rule,), members)()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"reshap": lambda *_: None}, "no hook"),
        ({"exclude": lambda *_: ["a"]}, "exclude must return some of step.tokens, but gave 'a'"),
        ({"force": lambda *_: "b"}, r"force must return Force"),
        ({"review": lambda *_: True}, r"review must return Rewind"),
        ({"reshape": lambda _, it, step, run: fp.Distribution(it.tokens, step.logprobs)}, "negative"),
        ({"force": lambda *_: None, "needs": lambda _: fp.Needs()}, "@property"),
    ],
)
async def test_a_mistake_in_a_rule_is_named(members, message):
    with pytest.raises(fp.ConfigError, match=message):
        await toy(ABC).generate("x", strategy=rule_with(**members), max_tokens=2)


async def test_weights_cannot_be_changed_in_place():
    def reshape(_, distribution, step, run):
        distribution.weights[0] *= 0.01
        return distribution

    with pytest.raises(ValueError, match="Change a copy"):
        await toy(ABC).generate("x", strategy=rule_with(reshape=reshape), max_tokens=2)
