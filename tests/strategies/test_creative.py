"""The six steps, in the order of docs/strategies.md."""

import pytest

import forkpoint as fp
from forkpoint.strategies import Creative
from forkpoint.testing import END, ToyBackend, ToyModel, outcomes, text_distribution
from tests.support.helpers import RewindOnce, constant, table, toy

FLAT = {f"{i:02}": 1 for i in range(20)}
OPENING = {"a": 0.5, "b": 0.3, "c": 0.2}


async def texts(model, rule, max_tokens=1):
    backend = ToyBackend(model, draft=fp.Sampling(temperature=0))
    return {text: p for (text,), p in (await text_distribution(backend, rule, max_tokens=max_tokens)).items()}


@pytest.mark.parametrize(
    ("restore", "expected"), [("second", {"b": 1}), ("top", {"b": 1 / 19, "a": 18 / 19})]
)
async def test_1_the_checkpoint_token_is_forced_after_a_rewind(restore, expected):
    # The step is flat, so each of the 18 gambles is taken back at once. A forced token starts no new rewind.
    model = constant({"a": 5, "b": 1, **{f"{i:02}": 1 for i in range(18)}})
    assert await texts(model, Creative(restore=restore)) == pytest.approx(expected)


async def test_2_the_likeliest_goes_before_temperature_and_top_k():
    model = constant({"a": 0.4, "b": 0.3, "c": 0.2, "d": 0.1})
    assert await texts(model, Creative(temperature=0.5, top_k=2)) == pytest.approx({"b": 9 / 13, "c": 4 / 13})


async def test_2_end_of_text_is_not_removed():
    assert await texts(constant({END: 0.6, "a": 0.4}), Creative(eos_penalty=1)) == pytest.approx(
        {"": 0.6, "a": 0.4}
    )


@pytest.mark.parametrize(("remaining", "outcomes_left"), [(12, 12), (13, 1)])
async def test_3_flat_means_nine_tokens_to_reach_the_mass(remaining, outcomes_left):
    # 8/12 reaches 0.65 and 8/13 does not. A flat step always ends on its likeliest token.
    model = constant({"top": 5, **{f"{i:02}": 1 for i in range(remaining)}})
    assert len(await texts(model, Creative())) == outcomes_left


@pytest.mark.parametrize(("penalty", "ends"), [(1, 0.5), (0.8, 4 / 9), (0, 0)])
async def test_4_end_of_text_is_penalised(penalty, ends):
    got = await texts(constant({"a": 0.5, "b": 0.25, END: 0.25}), Creative(eos_penalty=penalty))
    assert got.get("", 0) == pytest.approx(ends)


async def test_5_only_a_gamble_sets_the_checkpoint():
    # After "b", the likeliest that was left, a flat step can only go back to itself.
    model = table({"": OPENING, "b": FLAT, "c": {"x": 0.9, "y": 0.1}})
    assert await texts(model, Creative(), max_tokens=2) == pytest.approx({"b01": 0.6, "cy": 0.4})


async def test_6_a_flat_step_rewinds_to_the_checkpoint():
    # From "c", 1 draw in 19 is the likeliest and keeps the old checkpoint. The rest move it here.
    model = table({"": OPENING, "b": {"x": 0.9, "y": 0.1}, "c": FLAT})
    expected = {"by": 0.6 + 0.4 / 19, "c01": 0.4 * 18 / 19}
    assert await texts(model, Creative(), max_tokens=2) == pytest.approx(expected)


async def test_a_rewound_end_of_text_does_not_end_the_generation():
    model = table({"": {"top": 9, "b": 2, END: 1.5, **FLAT}})
    assert await texts(model, Creative(), max_tokens=3) == pytest.approx({"b": 1})


async def test_with_nothing_left_it_takes_the_likeliest():
    assert (await toy(ToyModel.script("a", "b")).generate("x", strategy=Creative(eos_penalty=0))).text == "ab"


async def test_another_rules_rewind_forces_nothing():
    runs = outcomes(ToyBackend(constant(OPENING)), [RewindOnce(2, to=0), "creative"], max_tokens=2)
    assert {token.origin async for _, result in runs for token in result.samples[0].tokens} == {"sampled"}


async def test_flatness_is_found_through_a_narrow_window():
    model = constant({f"{rank:03}": rank**-0.8 for rank in range(1, 200)})
    result = await toy(model, window=5).generate("x", strategy="creative", max_tokens=20, seed=0)
    assert result.usage.rewinds > 0
    assert "lost_mass" in result.fidelity.codes
