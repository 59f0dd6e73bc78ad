"""What users wrote and stored with a release keeps working.

The samples beside this file are never edited; a new format gets a new one.
"""

import json
import shutil
import tomllib
from pathlib import Path

import pytest

import forkpoint as fp
from forkpoint.batch import contenders, job, read_experiences
from forkpoint.batch.rows import Source
from forkpoint.client import keywords, specs
from forkpoint.openai_api.request import ChatRequest
from forkpoint.testing import ToyModel
from tests.support import surface
from tests.support.helpers import toy

HERE = Path(__file__).parent
OUTPUT = HERE / "batch-output-1.jsonl"


SURFACE = (HERE / "surface.txt").read_text().splitlines()
PYTHON_NAMES = [line for line in SURFACE if line.startswith("forkpoint.")]


def test_each_public_name_can_be_used_as_it_was():
    assert [line for line in PYTHON_NAMES if not surface.holds(line)] == []


@pytest.mark.parametrize(
    "line",
    [
        "forkpoint.Branch.spawn",
        "forkpoint.Branch.fork(at=..., rules=...)",
        "forkpoint.Branch.peek(ranks)",
        "forkpoint.Branch.choose(token)",
        "forkpoint.connect(target=..., *, url=...)",
    ],
)
def test_a_broken_name_is_found_out(line):
    assert not surface.holds(line)


def test_only_what_the_manual_shows_is_public():
    members = {line.partition("(")[0].rpartition(".")[2] for line in PYTHON_NAMES}
    assert members - surface.shown_words() == set()


def test_settings_flags_and_fields():
    pinned, now = set(SURFACE) - set(PYTHON_NAMES), set(surface.listed_lines())
    assert pinned - now == set(), "These are released, and must stay."
    assert now - pinned == set(), "Document these, and add them to surface.txt."


def test_an_option_has_one_name_everywhere():
    options = set(keywords.Keywords.__annotations__)
    flags = {flag.lstrip("-").replace("-", "_") for flag in surface.flags("generate")}
    assert options - flags == {"raw", "token_ids", "sampling_mask"}
    assert set(keywords.DEFAULTS) < options
    # In a request, messages carry the prompt, and `extra_body` is the body itself.
    assert options - set(ChatRequest.__struct_fields__) == {
        *("system", "prefill", "raw", "token_ids", "max_prompt_tokens", "truncate_prompt"),
        *("extra_body", "trace", "sampling_mask"),
    }


@pytest.mark.parametrize(
    ("name", "model", "strategy"),
    [
        ("dev", "HuggingFaceTB/SmolLM2-135M-Instruct", ["entropy"]),
        ("train", "org/model", [{"name": "tree", "forks": 3}]),
        (
            "prod",
            "my-model",
            [
                "diverse",
                {"name": "entropy", "top_k": 20},
                {"name": "ban", "phrases": ("a testament to", "tapestry")},
            ],
        ),
    ],
)
def test_the_config_opens_whole(monkeypatch, name, model, strategy):
    monkeypatch.setenv("LLM_API_KEY", "key")
    llm = fp.connect(name, config=HERE / "forkpoint.toml")
    assert (llm.backend.model, specs.describe(specs.parse(llm.strategy))) == (model, strategy)
    written = tomllib.loads((HERE / "forkpoint.toml").read_text())["profiles"][name]
    read = {**vars(llm.backend.settings), **llm._defaults}
    rest = written.keys() - {"backend", "strategy", "api_key_env"}
    assert {key: read[key] for key in rest} == {key: written[key] for key in rest}


def run_batch(output):
    """The run that wrote the sample."""
    strategy = [{"name": "vote", "width": 3}, {"name": "ban", "phrases": ["cc"], "whole_words": False}]
    options = {
        "strategy": strategy,
        "n": 2,
        "max_tokens": 4,
        "temperature": 0.8,
        "extra_body": {"b": 1, "a": 2},
    }
    return job.run(
        toy(ToyModel.random()), Source(HERE / "batch-input.csv"), output, options, experiences=True
    )


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def fields(data, path=""):
    if isinstance(data, list):
        return {field for item in data for field in fields(item, path)}
    if isinstance(data, dict) and not path.endswith("votes"):
        return {field for name, item in data.items() for field in fields(item, f"{path}.{name}")}
    return {path}


async def test_batch_output_resumes():
    shutil.copy(OUTPUT, output := Path("out.jsonl"))
    summary = await run_batch(output)
    assert (summary.earlier, summary.failed, [line["row"] for line in lines(output)]) == (2, 1, [0, 1, 2, 3])
    assert lines(output)[0:3:2] == lines(OUTPUT)[0:3:2]


@pytest.mark.slow
async def test_a_parquet_output_opens_and_resumes():
    shutil.copy(HERE / "batch-output-1.parquet", output := Path("out.parquet"))
    before = [[record.to_json() for record in records] for _, records in read_experiences(output)]
    assert before == [[record.to_json() for record in records] for _, records in read_experiences(OUTPUT)]
    assert (await run_batch(output)).earlier == 2
    after = [[record.to_json() for record in records] for _, records in read_experiences(output)]
    assert (after[:2], after[2][0]["fidelity"] is None) == (before, False)


async def test_new_output_has_every_field_of_the_old():
    await run_batch(output := Path("out.jsonl"))
    assert fields(lines(OUTPUT)) <= fields(lines(output))


def test_stored_records_load_whole():
    stored = [line for line in lines(OUTPUT) if "error" not in line]
    for line, (row, records) in zip(stored, read_experiences(OUTPUT), strict=True):
        assert row == line["input"]
        for written, record in zip(line["experiences"], records, strict=True):
            assert written.items() <= record.to_json().items()


def test_a_comparison_finds_its_earlier_output():
    label = contenders.label([{"name": "vote", "width": 3}, "greedy"])
    assert contenders.output_of(label, Path("samples")) == Path("samples/vote-width-3-greedy-d20b3b.jsonl")
