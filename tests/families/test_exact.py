"""Turns in a model's own tokens, against exact distributions on the toy model."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, replace

import pytest

import forkpoint as fp
from forkpoint.backends import Draft
from forkpoint.backends.formats.families import FAMILIES, HERMES
from forkpoint.core.formats.model_format import ModelFormat
from forkpoint.core.formats.thinking import THINK_TAGS
from forkpoint.strategies import Replace, Think
from forkpoint.testing import END, ToyBackend, ToyModel, outcomes
from forkpoint.testing.toy import _ToyCursor
from tests.support.agents import CITY_FORMAT, CLOCK

HARMONY = FAMILIES["gpt-oss"]
CALL = HERMES.write(("get_time", {}))
REST_OF_CALL = CALL.removeprefix("<tool_call>")
TYPED = '{"city": "Oslo"}'


@dataclass
class RawBackend(ToyBackend):
    """Its grammars leave no choice: one call to `get_time`, or `TYPED`."""

    family: str = "qwen3"

    async def capabilities(self, needs):
        return replace(await super().capabilities(needs), tools=True)

    async def open(self, prompt, ledger):
        return _RawCursor(self, prompt, ledger)


class _RawCursor(_ToyCursor):
    is_raw = True
    binds_calls = False

    def __init__(self, backend, prompt, ledger):
        super().__init__(backend, prompt, ledger)
        family = FAMILIES[backend.family]
        self.format = ModelFormat(family.thinking or THINK_TAGS, True, family.calls)
        self.call_openers = self.format.call_openers(["get_time"])

    async def fetch(self, ask):
        if ask.form not in ("call", "typed"):
            return await super().fetch(ask)
        text = TYPED if ask.form == "typed" else self.format.calls.write(("get_time", {}))
        is_written = self.tokens[-1:] == [self._backend.toy.token(text)]
        return fp.Step(
            draft=Draft(self._backend.toy.token(END if is_written else text), behavior_logprob=0.0)
        )


def by_last_piece(rows):
    """A model whose next piece follows from the longest key that ends its text."""

    def table(text):
        ends = [key for key in rows if text.decode().endswith(key) and (key or not text)]
        return rows[max(ends, key=len)] if ends else {END: 1}

    return ToyModel(table)


async def replies(backend, strategy, **options):
    """The probability of each (reasoning, text, number of calls). Every outcome must be exact."""
    found = defaultdict(float)
    async for probability, result in outcomes(backend, strategy, max_tokens=20, **options):
        assert result.fidelity.exact, result.fidelity.notes
        (sample,) = result.samples
        assert all((call.name, call.arguments) == ("get_time", "{}") for call in sample.tool_calls)
        found[sample.reasoning, sample.text, len(sample.tool_calls)] += probability
    return found


@dataclass(frozen=True)
class Unlikeliest(fp.Rule):
    def reshape(self, distribution, step, run):
        return distribution if len(step.tokens) == 1 else distribution.without(distribution.likeliest)


THINKER = by_last_piece(
    {
        "": {"<think>": 1},
        "<think>": {"x": 0.6, "y": 0.4},
        "x": {"</think>": 1},
        "y": {"</think>": 1},
        "</think>": {"<tool_call>": 0.1, "A": 0.6, "B": 0.3},
        "<tool_call>": {REST_OF_CALL: 1},
    }
)


async def test_a_call_goes_on_in_place_with_the_models_own_chance():
    plain = await replies(RawBackend(THINKER), "sample", tools=[CLOCK])
    assert (plain["x", "", 1], plain["y", "A", 0]) == pytest.approx((0.06, 0.24))
    steered = await replies(RawBackend(THINKER), Unlikeliest(), tools=[CLOCK])
    assert steered == pytest.approx({("y", "", 1): 0.1, ("y", "B", 0): 0.9})


async def test_such_a_call_takes_one_request_and_keeps_its_record():
    llm = fp.connect(RawBackend(THINKER))
    result = await llm.generate("x", tools=[CLOCK], n=60, seed=0)
    assert result.usage.requests == 60
    tokens = next(sample for sample in result.samples if sample.tool_calls).tokens
    assert [token.channel for token in tokens] == 3 * ["reasoning"] + 3 * ["tool"]
    assert tokens[3].behavior_logprob == pytest.approx(math.log(0.1))


async def test_no_rule_steers_a_header():
    model = by_last_piece(
        {
            "": {"<|channel|>": 1},
            "<|channel|>": {"analysis": 0.7, "final": 0.3},
            "analysis": {"<|message|>": 1},
            "analysis<|message|>": {"x": 0.6, "y": 0.4},
            "y": {"<|end|>": 1},
            "<|end|>": {"<|start|>assistant": 1},
            "<|start|>assistant": {"<|channel|>final": 0.8, " to=functions.": 0.2},
            "final": {"<|message|>": 1},
            "final<|message|>": {"A": 0.6, "B": 0.4},
            "to=functions.": {"get_time<|message|>{}": 1},
        }
    )
    backend = RawBackend(model, family="gpt-oss")
    found = await replies(backend, [Unlikeliest(), Replace(find="final", text="last")], tools=[CLOCK])
    assert found == pytest.approx({("", "B", 0): 0.3, ("y", "B", 0): 0.56, ("y", "", 1): 0.14})


@pytest.mark.parametrize("strategy", ["sample", Think(max_tokens=9)])
async def test_a_model_thinks_before_a_schema_as_often_as_it_would(strategy):
    model = by_last_piece(
        {"": {"<think>": 0.3, "A": 0.7}, "<think>": {"x": 1}, "x": {"</think>": 0.5, END: 0.5}}
    )
    typed = await replies(RawBackend(model), strategy, response_format=CITY_FORMAT)
    assert typed == pytest.approx({("x", TYPED, 0): 0.3, ("", TYPED, 0): 0.7})
    required = await replies(RawBackend(model), strategy, tools=[CLOCK], tool_choice="required")
    assert required == pytest.approx({("x", "", 1): 0.3, ("", "", 1): 0.7})


async def read(pieces, family="qwen3", **options):
    """The reasoning, the text and the calls' arguments, which the stream must have had too, and the notes."""
    stream = fp.connect(RawBackend(ToyModel.script(*pieces), family=family)).stream("x", **options)
    chunks = [chunk async for chunk in stream]
    (sample,) = stream.result.samples
    assert "".join(chunk.reasoning for chunk in chunks) == sample.reasoning
    assert "".join(chunk.text for chunk in chunks) == sample.text
    arguments = [json.loads(call.arguments) for call in sample.tool_calls]
    return sample.reasoning, sample.text, arguments, stream.result.fidelity.codes


@pytest.mark.parametrize("strategy", ["sample", {"name": "ban", "phrases": ["zzz"]}])
@pytest.mark.parametrize("by_character", [False, True])
@pytest.mark.parametrize(
    ("family", "pieces", "expected"),
    [
        (
            "qwen3",
            ["<think>", "\nHm", "</think>", "\n\n", "So:", CALL, "\n", CALL],
            ("Hm", "So:", [{}, {}], ()),
        ),
        ("qwen3", ["<think>", "Use ", CALL, "?", "</think>", "No"], (f"Use {CALL}?", "No", [], ())),
        ("qwen3", ["<think>", "Hm", CALL], ("Hm", "", [{}], ())),
        ("qwen3", ["<tool_call>", "get_time()"], ("", "", [{}], ())),
        ("qwen3", [CALL, "Done."], ("", "", [{}], ("unknown_format",))),
        ("llama3", ['{"name": "', 'Ada"}'], ("", '{"name": "Ada"}', [], ())),
        ("llama3", ['{\n  "name"', ':"get_time",', '"parameters":{}\n}'], ("", "", [{}], ())),
        (
            "gpt-oss",
            ["<|channel|>analysis to=python code<|message|>", "1"],
            ("", "1", [], ("unknown_format",)),
        ),
        ("ministral", ["[THINK]", "Hm", "[/THINK]", "[T", "wo]"], ("Hm", "[Two]", [], ())),
        ("gemma4", ["<|channel>", "thought\n", "<channel|>", "Hi"], ("", "Hi", [], ())),
        ("gpt-oss", ["No header"], ("", "No header", [], ())),
        (
            "gpt-oss",
            [
                *(
                    HARMONY.thinking.opener,
                    "Hm",
                    "<|end|>",
                    "<|start|>assistant<|channel|>commentary<|message|>",
                ),
                *(
                    "Looking.",
                    "<|end|>",
                    "<|start|>assistant<|channel|>commentary",
                    " to=functions.",
                    "get_time",
                ),
                *(" <|constrain|>json<|message|>", "{}"),
            ],
            ("Hm", "Looking.", [{}], ()),
        ),
    ],
    ids=[
        *(
            "prose and two calls",
            "a call that is a thought",
            "a call that ends thinking",
            "a call beyond reading",
        ),
        *(
            "prose after a call",
            "JSON that is no call",
            "other spacing",
            "another recipient",
            "no marker",
            "no thought",
            "no header",
            "a comment",
        ),
    ],
)
async def test_a_turn_comes_apart_alike_however_it_is_cut(family, pieces, expected, by_character, strategy):
    pieces = list("".join(pieces)) if by_character else pieces
    assert await read(pieces, family, tools=[CLOCK], strategy=strategy) == expected


async def test_a_stop_string_counts_only_in_the_answer():
    pieces = [
        HARMONY.thinking.opener,
        "a b",
        "<|end|>",
        "<|start|>assistant<|channel|>final<|message|>",
        "So a",
        "!",
    ]
    assert await read(pieces, "gpt-oss", stop="a") == ("a b", "So ", [], ())


async def test_a_model_that_thinks_again_after_its_budget_is_sent_to_its_answer():
    opener = HARMONY.thinking.opener
    model = by_last_piece(
        {
            "": {opener: 1},
            opener: {"x": 1},
            "x": {"x": 1},
            "assistant": {opener: 1},
            "final<|message|>": {"A": 1},
        }
    )
    assert await replies(RawBackend(model, family="gpt-oss"), Think(max_tokens=3)) == {("xx", "A", 0): 1}


async def test_no_reshaping_changes_the_chance_of_thinking():
    rows = {"": {"<think>": 0.5, "A": 0.3, "B": 0.2}, "<think>": {"x": 1}, "x": {"</think>": 1}}
    found = await replies(RawBackend(by_last_piece(rows)), Unlikeliest())
    assert found == pytest.approx({("x", "", 0): 0.5, ("", "B", 0): 0.5})


@pytest.mark.parametrize("pieces", [["<think>", "</think>"], ["<", "think", ">", "</", "think", ">"]])
async def test_replace_leaves_a_marker_alone(pieces):
    model = by_last_piece(
        {"".join(pieces[:index]): {piece: 1} for index, piece in enumerate([*pieces, "I think"])}
    )
    assert await replies(RawBackend(model), Replace(find="think", text="know")) == {("", "I know", 0): 1}


async def test_a_call_within_thinking_survives_a_rewind_of_the_closing_marker():
    model = by_last_piece({"": {"<think>": 1}, "<think>": {CALL: 1}, CALL: {"</think>": 1}})
    stream = fp.connect(RawBackend(model)).stream("x", strategy=Think(min_tokens=3), tools=[CLOCK])
    assert [chunk.reasoning async for chunk in stream if chunk.reasoning] == []
    assert stream.result.samples[0].finish_reason == "tool_calls"
