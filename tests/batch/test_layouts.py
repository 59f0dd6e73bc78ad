"""OpenAI's batch files, ShareGPT's conversations, and prompts from a template."""

import json
from pathlib import Path

import pytest

import forkpoint as fp
from forkpoint.batch import job
from forkpoint.batch.layouts import Template
from forkpoint.batch.rows import Source
from forkpoint.report.problems import Problems
from forkpoint.testing import ToyModel
from tests.support.simulated import UNPROBED, Simulated

HI = [{"role": "user", "content": "Hi"}]
TURNS = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]


def rows(name, text, kind=Source, **settings):
    Path(name).write_text(text)
    return list(kind(Path(name), **settings))


def request(url, **body):
    return json.dumps(
        {"custom_id": "a", "method": "POST", "url": f"/v1/{url}", "body": {"model": "m", **body}}
    )


@pytest.mark.parametrize(
    ("name", "text", "prompt", "options"),
    [
        ("a.jsonl", request("chat/completions", messages=HI, max_completion_tokens=5), HI, {"max_tokens": 5}),
        (
            "a.jsonl",
            request("chat/completions", messages=HI, verbosity="low"),
            HI,
            {"extra_body": {"verbosity": "low"}},
        ),
        ("a.jsonl", request("completions", prompt="Once"), None, {"raw": "Once"}),
        (
            "a.jsonl",
            request("responses", input="Hi", instructions="Be brief."),
            "Hi",
            {"system": "Be brief."},
        ),
        ("a.jsonl", json.dumps({"conversations": TURNS}), HI, {}),
        ("a.json", json.dumps([{"id": 1, "conversations": TURNS}], indent=2), HI, {}),
        ("a.jsonl", json.dumps({"conversations": [*HI, {"role": "assistant", "content": "Yo"}]}), HI, {}),
        ("a.txt", "Write a dialogue, conversation, or story", "Write a dialogue, conversation, or story", {}),
        ("a.jsonl", json.dumps({"prompt": '[{"from": "A"}]'}), '[{"from": "A"}]', {}),
        ("a", json.dumps([{"conversations": TURNS[:1]}], indent=2), HI, {}),
        ("a.csv", 'id,Conversations\n1,"[{""from"": ""human"", ""value"": ""Hi""}]"', HI, {}),
        (
            "a.jsonl",
            json.dumps({"system": "Be brief.", "conversations": TURNS * 2}),
            [{"role": "system", "content": "Be brief."}, *HI, {"role": "assistant", "content": "Hello"}, *HI],
            {},
        ),
    ],
)
def test_layouts(name, text, prompt, options):
    (row,) = rows(name, text)
    assert (row.problem, row.prompt, row.options) == (None, prompt, options)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (request("embeddings", input="Hi"), "only completions and responses"),
        (request("responses", input="Hi", reasoning={"effort": "low"}), "as a chat completion"),
        (json.dumps({"conversations": [{"from": "observation", "value": "1"}]}), "from 'observation'"),
        (
            json.dumps({"instruction": "Add.", "input": "1 2", "output": "3"}),
            r"--template '{instruction}\n\n{input}'",
        ),
        (json.dumps({"conversation": "c1", "text": "Hi"}), "--column 'text'"),
        (json.dumps({"subject": "Hi", "body": "An email."}), "--column 'subject'"),
    ],
)
def test_what_cannot_be_run_says_why_or_which_flag_settles_it(text, problem):
    assert problem in rows("a.jsonl", text)[0].problem


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "My tasks\nInstruction;Input\nAdd.;1 2\nSmile.;"),
        ("a.jsonl", '{"instruction": "Add.", "input": "1 2"}\n{"Instruction": "Smile.", "input": null}'),
    ],
)
def test_a_template(name, text):
    found = rows(name, text, template=Template(r"{{x}} {instruction}\n{Input}"))
    assert [row.prompt for row in found] == ["{x} Add.\n1 2", "{x} Smile."]
    assert "no column 'context'" in rows(name, text, template=Template("{input}{context}"))[0].problem


@pytest.mark.parametrize("text", ["no column", "{", "{}", 'Answer as {"a": 1}: {question}'])
def test_a_template_that_is_wrong(text):
    with pytest.raises(fp.ConfigError, match="Double any other brace"):
        Template(text)


def test_choices_follow_a_template_that_does_not_place_them():
    line = json.dumps({"q": "Which?", "choices": ["x", "y"], "answer": "B"})
    assert "B. y" in rows("a.jsonl", line, Problems, template=Template("{q}"))[0].prompt
    assert (
        rows("a.jsonl", line, Problems, template=Template("{q} {choices}"))[0].prompt == 'Which? ["x", "y"]'
    )


async def test_a_requests_own_settings_reach_the_server(serve):
    server, llm = await serve(Simulated(ToyModel.random("ab")), **UNPROBED)
    Path("in.jsonl").write_text(request("chat/completions", messages=HI, max_tokens=2, temperature=0))
    await job.run(llm, Source(Path("in.jsonl")), Path("out.jsonl"), {"max_tokens": 9})
    assert [server.bodies[0][name] for name in ("messages", "max_tokens", "temperature")] == [HI, 2, 0]
    assert json.loads(Path("out.jsonl").read_text())["input"]["custom_id"] == "a"
