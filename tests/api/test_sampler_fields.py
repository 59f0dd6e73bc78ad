"""The fields that front ends add to a request."""

import logging

import openai
import pytest

import forkpoint as fp
from forkpoint.client import specs
from forkpoint.openai_api import calls
from forkpoint.testing import ToyBackend
from tests.support.agents import CLOCK, QUESTION, WEATHER, ToolServer
from tests.support.helpers import constant, table, toy
from tests.support.simulated import UNPROBED, Simulated
from tests.support.writing import FORMS, following, writing

MODEL = constant({"a": 0.5, "b": 0.3, "c": 0.2})


async def ask(llm, **fields):
    reply = await llm.openai().chat.completions.create(
        model="any", messages=QUESTION, max_tokens=4, extra_body=fields
    )
    return reply.choices[0].message.content, reply.forkpoint


class Watched(fp.Client):
    """Keeps the strategy that its last call came to."""

    async def generate(self, prompt=None, **keywords):
        values = {
            name: keywords[name]
            for name in ("temperature", "top_p", "top_k", "min_p")
            if keywords[name] is not None
        }
        self.ran = specs.describe(specs.parse(keywords["strategy"], values))
        return await super().generate(prompt, **keywords)


@pytest.mark.parametrize(
    ("own", "fields", "expected"),
    [
        (None, {"rep_pen": 1.1, "top_k": 2}, [{"name": "sample", "top_k": 2, "repetition_penalty": 1.1}]),
        ("diverse", {"repeat_penalty": 1.2}, [{"name": "diverse", "repetition_penalty": 1.2}]),
        (
            None,
            {
                "xtc_probability": 1,
                "typical_p": 0.5,
                "min_p": 0.1,
                "dry_multiplier": 2,
                "dry_sequence_breakers": '"\\n", ":"',
            },
            [
                {"name": "dry", "multiplier": 2, "breakers": ("\n", ":")},
                {"name": "sample", "min_p": 0.1},
                {"name": "typical", "mass": 0.5},
                {"name": "xtc", "probability": 1},
            ],
        ),
        (
            None,
            {"temperature": 0.5, "dynatemp_range": 0.25},
            ["sample", {"name": "dynamic_temperature", "min_temperature": 0.25, "max_temperature": 0.75}],
        ),
        (
            ["loop_guard", {"name": "xtc", "threshold": 0.3}],
            {"xtc_probability": 0.25},
            ["loop_guard", "sample", {"name": "xtc", "probability": 0.25}],
        ),
    ],
)
async def test_they_become_rules(own, fields, expected):
    llm = Watched(ToyBackend(MODEL), strategy=own)
    _, extra = await ask(llm, **fields)
    assert (llm.ran, "ignored_fields" in extra) == (expected, False)


async def test_xtc_changes_the_reply():
    assert (await ask(toy(MODEL), xtc_probability=1, xtc_threshold=0.15))[0] == "cccc"


async def test_neutral_values_change_nothing():
    neutral = {
        "repetition_penalty": 1,
        "repeat_last_n": 64,
        "typical_p": 1,
        "top_a": 0,
        "tfs": 1,
        "grammar_string": "",
        "dry_multiplier": 0,
        "dry_base": 1.75,
        "dry_penalty_last_n": 64,
        "xtc_probability": 0,
        "xtc_threshold": 0,
        "dynatemp": False,
        "min_temp": 0,
        "max_temp": 2,
        "mirostat": 0,
        "mirostat_tau": 5,
        "do_sample": True,
    }
    llm = Watched(ToyBackend(MODEL), strategy="greedy")
    text, extra = await ask(llm, strict=True, **neutral)
    assert (llm.ran, text, extra["fidelity"]["exact"]) == (["greedy"], "aaaa", True)


async def test_a_field_that_is_not_applied_is_reported_and_logged_once(caplog):
    calls._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, "forkpoint"):
        for _ in range(2):
            _, extra = await ask(toy(MODEL), top_a=0.2, verbosity="low")
    assert (extra["ignored_fields"], extra["fidelity"]["exact"]) == (["top_a", "verbosity"], False)
    assert [record.message for record in caplog.records] == [
        "The field 'top_a' is not applied.",
        "This backend cannot apply verbosity.",
    ]


async def test_under_a_strict_profile_it_is_refused():
    with pytest.raises(openai.BadRequestError, match=r"'top_a' is not applied.*'mirostat' is not applied"):
        await ask(fp.connect(ToyBackend(MODEL), strict=True), top_a=0.2, mirostat=2)


async def test_a_rule_that_the_backend_cannot_run_is_reported_and_its_own_samplers_are_sent(serve):
    server, llm = await serve(
        Simulated(MODEL), model="m", dialect={"name": "openrouter", "max_logprobs": 0}, probe=False
    )
    _, extra = await ask(llm, dry_multiplier=0.8, repetition_penalty=1.1)
    assert (extra["ignored_fields"], server.bodies[0]["repetition_penalty"]) == (["dry_multiplier"], 1.1)


async def test_a_front_ends_samplers_run_on_llama_cpp(llama_url):
    async with fp.connect(llama_url) as llm:
        text, extra = await ask(
            llm, top_k=40, min_p=0.05, repetition_penalty=1.1, dry_multiplier=0.8, xtc_probability=0.5, seed=0
        )
    assert (bool(text), "ignored_fields" in extra) == (True, False)


@pytest.mark.parametrize(
    ("fields", "texts"),
    [
        ({"banned_strings": ["A"]}, {"bbbb"}),
        ({"banned_tokens": ["a", "b"]}, {"cccc"}),
        ({"bad_words": ["A", "aa"]}, {"aaaa"}),
        ({"max_tokens": None, "n_predict": 2}, {"aa"}),
        ({"max_tokens": None, "max_length": 1}, {"a"}),
        ({"stop_sequence": ["aa"], "stop": "x"}, {""}),
        ({"stop": "aa", "include_stop_str_in_output": True}, {"aa"}),
        ({"stop": "aa", "trim_stop": False}, {"aa"}),
        ({"regex": "bc"}, {"bc"}),
        ({"structured_outputs": {"choice": ["c", "b."], "disable_any_whitespace": False}}, {"b."}),
        ({"repeat_penalty": 100, "repeat_last_n": 0}, {"aaaa"}),
        ({"cache_prompt": True, "priority": 3, "min_keep": 0, "separate_reasoning": True}, {"aaaa"}),
    ],
)
async def test_another_servers_field_is_applied_as_what_it_means(fields, texts):
    text, extra = await ask(toy(MODEL), temperature=0, **fields)
    assert (text in texts, extra.get("ignored_fields")) == (True, None)


@pytest.mark.parametrize(
    ("fields", "written", "is_banned"),
    [
        ({"banned_strings": ["\n\n", "zebra"]}, "a\n\nb", True),
        ({"bad_words": ["\n\n"]}, "a\n\nb", True),
        ({"banned_strings": ["\n\n"]}, "a\nb c", False),
        ({"banned_strings": [" ass"]}, "an Assay", True),
        ({"banned_strings": [" ass"]}, "a class", False),
        ({"banned_strings": ["\n-"]}, "well-known", False),
        ({"banned_strings": ["smiles*"]}, "he smiles", False),
        ({"banned_strings": ["smiles*"]}, "*smiles* Hi", True),
        ({"bad_words": ["art*"]}, "start* arts", False),
    ],
)
async def test_a_banned_string_is_matched_as_it_is_written(fields, written, is_banned):
    llm = toy(table({"": {written: 0.9, "!": 0.1}}))
    assert (await ask(llm, temperature=0, **fields))[0] == ("!" if is_banned else written)


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty"])
async def test_a_penalty_of_zero_lifts_the_strategys_own(penalty):
    llm = fp.connect(ToyBackend(MODEL), strategy={"name": "sample", "temperature": 0, penalty: 2})
    assert (await ask(llm))[0] == "abca"
    assert (await ask(llm, **{penalty: 0}))[0] == "aaaa"


@pytest.mark.parametrize(("other", "ignored"), [(7, None), (8, ["json_schema"])])
async def test_a_second_schema_is_reported_as_not_applied_if_it_differs(other, ignored):
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": 7}}}
    llm = toy(constant({"8": 0.9, "7": 0.05, "": 0.05}))
    text, extra = await ask(llm, response_format=format, guided_json={"const": other})
    assert (text, extra.get("ignored_fields")) == ("7", ignored)


async def test_a_call_in_the_old_form_is_reported_as_not_applied():
    called = {"role": "assistant", "content": "", "function_call": {"name": "f", "arguments": "{}"}}
    _, extra = await ask(toy(MODEL), messages=[*QUESTION, called, *QUESTION])
    assert extra["ignored_fields"] == ["messages.function_call"]


async def test_the_reasoning_of_a_prefill_is_noted_as_left_out():
    begun = {"role": "assistant", "content": "So", "reasoning_content": "Hm."}
    _, extra = await ask(toy(MODEL), messages=[*QUESTION, begun])
    assert [note["code"] for note in extra["fidelity"]["notes"]] == ["ignored_setting"]


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": {"const": 7}},
        {"json_schema": '{"const": 7}'},
        {"guided_json": {"const": 7}},
        {"guided_json": {"const": 7}, "response_format": {"type": "text"}},
        {"guided_json": {"const": 7}, "response_format": {"type": "json_object"}},
    ],
)
async def test_another_servers_schema_is_the_response_format(fields):
    assert (await ask(toy(constant({"a": 0.9, "7": 0.05, "": 0.05})), **fields))[0] == "7"


@pytest.mark.parametrize(
    ("fields", "distinct"), [({"seed": -1}, 4), ({"sampler_seed": -1}, 4), ({"sampler_seed": 3}, 1)]
)
async def test_a_seed_of_minus_one_is_no_seed(fields, distinct):
    assert len({(await ask(toy(MODEL), max_tokens=40, **fields))[0] for _ in range(4)}) == distinct


async def test_a_requests_list_adds_to_the_servers_ban_and_never_reaches_a_call():
    llm = fp.connect(ToyBackend(MODEL), strategy={"name": "ban", "phrases": "a", "whole_words": False})
    assert (await ask(llm, banned_strings=["b"]))[0] == "cccc"

    client = toy(writing("required", following("tapestry"))).openai()
    reply = await client.chat.completions.create(
        model="any",
        messages=QUESTION,
        temperature=0,
        extra_body={"bad_words": ["tapestry"]},
        **FORMS["required"],
    )
    assert "tapestry" in reply.choices[0].message.tool_calls[0].function.arguments


async def test_a_grammar_is_reported_as_not_applied():
    _, extra = await ask(toy(MODEL), structured_outputs={"grammar": "root ::= x"})
    assert extra["ignored_fields"] == ["structured_outputs"]


async def test_allowed_tools_narrow_a_chat(serve):
    server, llm = await serve(ToolServer(), **UNPROBED)
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [WEATHER]}}
    await ask(llm, tools=[CLOCK, WEATHER], tool_choice=allowed)
    assert server.bodies[0]["tools"] == [WEATHER]
    with pytest.raises(openai.BadRequestError, match="allowed_tools: 'get_weather'"):
        await ask(llm, tools=[CLOCK], tool_choice=allowed)
