"""Where rules have a say in a reply that may call tools, against exact values."""

from collections import defaultdict
from dataclasses import dataclass, replace

import pytest

import forkpoint as fp
from forkpoint.core.sampling.step import Draft
from forkpoint.testing import END, ToyBackend, ToyModel, outcomes
from forkpoint.testing.toy import _ToyCursor
from tests.support.agents import CITY_FORMAT, WEATHER
from tests.support.helpers import Avoid, table, toy

CALL = "<tool_call>"


class CallingCursor(_ToyCursor):
    call_openers = (CALL.encode(),)

    async def fetch(self, ask):
        if ask.form != "call":
            return await super().fetch(ask)
        if self.channels[-1:] == ["tool"]:
            return fp.Step(draft=Draft(self._backend.toy.token(END)))
        call = fp.ToolCall(0, "id", "get_weather", "{}")
        return fp.Step(draft=Draft(fp.Token(b"{}")), channel="tool", tool_calls=(call,))


class Calling(ToyBackend):
    async def capabilities(self, needs):
        return replace(await super().capabilities(needs), tools=True)

    async def open(self, prompt, ledger):
        return CallingCursor(self, prompt, ledger)


@dataclass(frozen=True)
class Rarest(fp.Rule):
    def reshape(self, distribution, step, run):
        allowed = [token for token, weight in zip(step.tokens, distribution.weights, strict=False) if weight]
        return distribution.without(*allowed[:-1])


async def replies(model, strategy, **options):
    totals = defaultdict(float)
    async for probability, result in outcomes(Calling(model), strategy, tools=[WEATHER], **options):
        totals[result.text, result.samples[0].finish_reason] += probability
    return dict(totals)


@pytest.mark.parametrize("chance", [0.1, 0.7])
async def test_a_rule_steers_the_prose_and_not_the_chance_of_a_call(chance):
    model = table({"": {CALL: chance, "a": (1 - chance) * 0.8, "b": (1 - chance) * 0.2}})
    assert await replies(model, Rarest()) == pytest.approx(
        {("", "tool_calls"): chance, ("b", "stop"): 1 - chance}
    )


async def test_the_second_try_does_not_count_the_chance_of_a_call_again():
    model = table({"": {CALL: 0.3, "a": 0.7}})
    expected = {("", "tool_calls"): 0.3, ("a", "stop"): 0.7}
    assert await replies(model, Avoid("z")) == pytest.approx(expected, abs=1e-4)


async def test_a_call_after_prose_has_the_models_own_chance():
    model = table({"": {"Hm.": 1}, "Hm.": {CALL: 0.6, " a": 0.3, " b": 0.1}})
    assert await replies(model, Rarest()) == pytest.approx(
        {("Hm.", "tool_calls"): 0.6, ("Hm. b", "stop"): 0.4}
    )
    assert await replies(model, Rarest(), temperature=0) == pytest.approx({("Hm.", "tool_calls"): 1})


@pytest.mark.parametrize("strategy", [Rarest(), Avoid("z")])
async def test_the_answer_after_thinking_opens_unsteered(strategy):
    thought = "<think></think>"
    rows = {
        "": {"<think>": 1},
        "<think>": {"</think>": 1},
        thought: {"\n": 0.3, "a": 0.7},
        f"{thought}\n": {CALL: 1},
    }
    chances = await replies(table(rows), strategy)
    assert chances == pytest.approx({("", "tool_calls"): 0.3, ("a", "stop"): 0.7}, abs=1e-4)


async def test_a_marker_of_several_tokens_has_the_models_own_chance():
    rows = {"": {"Hm.": 1}, "Hm.": {"<": 0.8, " a": 0.2}, "Hm.<": {"tool_call>": 0.75, "b": 0.2, "i": 0.05}}
    expected = {("Hm.", "tool_calls"): 0.6, ("Hm.<i", "stop"): 0.2, ("Hm. a", "stop"): 0.2}
    assert await replies(table(rows), Rarest()) == pytest.approx(expected)


@pytest.mark.parametrize("strategy", ["sample", "entropy", Avoid("z")])
@pytest.mark.parametrize("prose", [[], ["Let me", " look. "]])
async def test_a_marker_of_several_tokens_never_reaches_the_stream(strategy, prose):
    llm = fp.connect(Calling(ToyModel.script(*prose, "<", "tool", "_call", ">")))
    chunks = [chunk async for chunk in llm.stream("x", strategy=strategy, tools=[WEATHER])]
    assert "".join(chunk.text for chunk in chunks) == "".join(prose)
    assert chunks[-1].tool_calls[0].name == "get_weather"


@pytest.mark.parametrize(
    ("pieces", "text"),
    [
        (["<", "tool", "s>"], "<tools>"),
        (["a ", "<", "tool"], "a <tool"),
        (["<think>", CALL, "</think>", "a"], "a"),
    ],
)
async def test_what_only_looks_like_a_call_is_prose(pieces, text):
    result = await fp.connect(Calling(ToyModel.script(*pieces))).generate(
        "x", strategy=Avoid("z"), tools=[WEATHER]
    )
    assert (result.text, result.samples[0].finish_reason) == (text, "stop")


async def test_a_search_that_forks_prose_stands_aside_for_a_required_call():
    llm = fp.connect(Calling(ToyModel.random()))
    result = await llm.generate("x", strategy="diverse", n=2, tools=[WEATHER], tool_choice="required")
    assert [sample.finish_reason for sample in result.samples] == ["tool_calls"] * 2
    assert result.fidelity.codes == ("fallback",)


async def test_diverse_never_opens_with_a_call_that_the_model_did_not_choose():
    model = table({"": {"a": 0.5, CALL: 0.3, "b": 0.2}})
    result = await fp.connect(Calling(model)).generate(
        "x", strategy="diverse", n=2, temperature=0, tools=[WEATHER]
    )
    assert [sample.text for sample in result.samples] == ["a", "b"]


async def test_a_backend_without_tools_says_so():
    with pytest.raises(fp.CapabilityError, match="takes no tools"):
        await toy(ToyModel.random()).generate("x", tools=[WEATHER])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [{"name": "f"}]}, "must be a function tool"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "needs a name"),
        ({"tools": [WEATHER, WEATHER]}, "same name"),
        ({"tools": [WEATHER], "tool_choice": "get_wether"}, "Did you mean 'get_weather'"),
        ({"tools": [WEATHER], "tool_choice": {"type": "allowed_tools"}}, "tool_choice must be"),
        ({"tool_choice": "required"}, "no tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format must be"),
        ({"response_format": CITY_FORMAT, "prefill": "{"}, "cannot follow a prefill"),
    ],
)
async def test_mistakes_are_named(options, message):
    with pytest.raises(fp.ConfigError, match=message):
        await toy(ToyModel.random()).generate("x", **options)
