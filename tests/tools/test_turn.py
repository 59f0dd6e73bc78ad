"""Where rules have a say in a reply that may call tools, against exact values."""

import math
from collections import defaultdict
from dataclasses import dataclass

import pytest

import forkpoint as fp
from forkpoint.strategies import Ban, Think
from forkpoint.testing import END, ToyBackend, ToyModel, outcomes
from tests.support.agents import CITY_FORMAT, WEATHER
from tests.support.helpers import Avoid, read, table, toy
from tests.support.quirky import QuirkyBackend

CALL = "<tool_call>"


@dataclass(frozen=True)
class Rarest(fp.Rule):
    def reshape(self, distribution, step, run):
        allowed = [token for token, weight in zip(step.tokens, distribution.weights, strict=False) if weight]
        return distribution.without(*allowed[:-1])


async def replies(model, strategy, **options):
    totals = defaultdict(float)
    async for probability, result in outcomes(QuirkyBackend(model), strategy, tools=[WEATHER], **options):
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
    llm = fp.connect(QuirkyBackend(ToyModel.script(*prose, "<", "tool", "_call", ">")))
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
    result = await fp.connect(QuirkyBackend(ToyModel.script(*pieces))).generate(
        "x", strategy=Avoid("z"), tools=[WEATHER]
    )
    assert (result.text, result.samples[0].finish_reason) == (text, "stop")


@dataclass(frozen=True)
class Unchanged(fp.Rule):
    def reshape(self, distribution, step, run):
        return distribution


@pytest.mark.parametrize("strategy", [Unchanged(), Ban(phrases="z")])
@pytest.mark.parametrize(
    "rows",
    [
        {"": {END: 0.3, "a": 0.7}},
        {"": {END: 0.2, CALL: 0.5, "a": 0.3}},
        {"": {"<": 0.5, "a": 0.5}, "<": {"tool_call>": 0.1, "b>": 0.6, END: 0.3}},
        {"": {"\n": 0.5, "a": 0.5}, "\n": {CALL: 0.1, "b": 0.9}},
    ],
    ids=["an empty reply", "beside a call", "prose that opens like a marker", "whitespace first"],
)
async def test_a_rule_that_does_nothing_changes_nothing(rows, strategy):
    assert await replies(table(rows), strategy) == pytest.approx(
        await replies(table(rows), "sample"), abs=1e-6
    )


@pytest.mark.parametrize("options", [{}, {"max_tokens": 1}, {"stop": "<"}])
async def test_a_reply_that_ends_before_it_is_known_to_be_prose_is_steered(options):
    strategy = Ban(phrases="<", whole_words=False)
    got = await replies(table({"": {"<": 0.9, "a": 0.1}}), strategy, **options)
    assert {text for text, _ in got} <= {"a", *([""] if "stop" in options else [])}


async def test_a_first_try_that_a_budget_cuts_off_is_not_returned():
    llm = fp.connect(QuirkyBackend(ToyModel.script("<", "tool", "s")))
    result = await llm.generate("x", strategy=Ban(phrases="tool"), tools=[WEATHER], max_billed_tokens=3)
    assert (result.text, result.samples[0].finish_reason) == ("", "budget")


@pytest.mark.parametrize(("prefill", "behaviour"), [("Hm.", 0.3), ("", None)])
async def test_a_behaviour_logprob_has_the_chance_of_not_calling(prefill, behaviour):
    backend = QuirkyBackend(table({prefill: {CALL: 0.6, " a": 0.3, " b": 0.1}}))
    runs = outcomes(backend, Unchanged(), tools=[WEATHER], prefill=prefill)
    recorded = {
        result.samples[0].tokens[0].behavior_logprob async for _, result in runs if result.text == " a"
    }
    assert [logprob and math.exp(logprob) for logprob in recorded] == [pytest.approx(behaviour)]


async def test_a_marker_beyond_the_window_is_asked_for_or_noted():
    @dataclass(frozen=True)
    class Greediest(fp.Rule):
        needs = fp.Needs(ranks=1, prefill=True)

        def reshape(self, distribution, step, run):
            return distribution.top_k(1)

    model = table({"Hm.": {" a": 0.5, " b": 0.3, CALL: 0.2}})

    options = {"tools": [WEATHER], "prefill": "Hm.", "max_tokens": 1}
    result = await fp.connect(QuirkyBackend(model, window=2)).generate("x", strategy=Greediest(), **options)
    assert result.fidelity.codes == ("partial_window",)
    assert (await replies(model, Greediest(), prefill="Hm."))["", "tool_calls"] == pytest.approx(0.2)


async def test_a_model_that_insists_on_a_call_in_its_second_try_is_noted():
    model = table({"": {"\n": 0.9, "a": 0.1}, "\n": {CALL: 0.999, "b": 0.001}})
    runs = [run async for run in outcomes(QuirkyBackend(model), Avoid("z"), tools=[WEATHER])]
    assert {result.fidelity.codes for _, result in runs} == {(), ("skewed_call",)}


async def test_prose_that_shares_a_token_with_a_marker_is_reviewed():
    model = table({"": {"Hm.": 1}, "Hm.": {f" bad{CALL}": 0.9, " good": 0.1}})
    llm = fp.connect(QuirkyBackend(model))
    result = await llm.generate("x", strategy=[Ban(phrases="bad"), "greedy"], tools=[WEATHER])
    assert "bad" not in result.text


async def test_a_conclusion_that_think_forces_is_kept_beside_tools():
    llm = fp.connect(QuirkyBackend(ToyModel(lambda text: {END: 1} if b"So:" in text else {"a": 1})))
    strategy = Think(max_tokens=2, conclusion="\nSo:")
    assert (await llm.generate("x", strategy=strategy, prefill="<think>", tools=[WEATHER])).text == "So:"


@pytest.mark.parametrize(
    ("arguments", "codes"),
    [('{"delve": "look"}', ()), ('{"to": ["We\\ndelve in"]}', ("unsteered_output",))],
)
async def test_a_rule_without_a_where_has_its_objection_to_a_call_noted(arguments, codes):
    class NoDelving(Avoid):
        def objects_to(self, text):
            return self.phrase in text

    llm = fp.connect(QuirkyBackend(ToyModel.script(CALL), arguments=arguments))
    result = await llm.generate("x", strategy=NoDelving("delve"), tools=[WEATHER])
    assert (result.samples[0].tool_calls[0].arguments, result.fidelity.codes) == (arguments, codes)


async def test_a_search_that_forks_prose_stands_aside_for_a_required_call():
    llm = fp.connect(QuirkyBackend(ToyModel.random()))
    result = await llm.generate("x", strategy="diverse", n=2, tools=[WEATHER], tool_choice="required")
    assert [sample.finish_reason for sample in result.samples] == ["tool_calls"] * 2
    assert result.fidelity.codes == ("fallback",)


async def test_diverse_never_opens_with_a_call_that_the_model_did_not_choose():
    model = table({"": {"a": 0.5, CALL: 0.3, "b": 0.2}})
    result = await fp.connect(QuirkyBackend(model)).generate(
        "x", strategy="diverse", n=2, temperature=0, tools=[WEATHER]
    )
    assert [sample.text for sample in result.samples] == ["a", "b"]


async def test_a_backend_without_tools_says_so():
    class ProseOnly(ToyBackend):
        async def capabilities(self, needs):
            return fp.Capabilities()

    with pytest.raises(fp.CapabilityError, match="takes no tools"):
        await fp.connect(ProseOnly(ToyModel.random())).generate("x", tools=[WEATHER])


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


async def test_a_stop_string_in_typed_output_is_not_streamed():
    llm = fp.connect(QuirkyBackend(ToyModel.script("{}", "END more")))
    chunks, result = await read(llm.stream("x", response_format=CITY_FORMAT, stop="END"))
    assert "".join(chunks) == result.text == "{}"


async def test_the_end_of_a_parsed_call_needs_no_logprobs():
    llm = fp.connect(QuirkyBackend(ToyModel.random()))
    result = await llm.generate("x", tools=[WEATHER], tool_choice="required", top_logprobs=1, strict=True)
    assert result.samples[0].finish_reason == "tool_calls"
