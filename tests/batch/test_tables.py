"""Datasets, DataFrames and Parquet, through the real libraries."""

import asyncio
import datetime
import json
import shutil
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forkpoint as fp
from forkpoint.batch import job, read_experiences
from forkpoint.batch.rows import Source
from forkpoint.testing import ToyBackend, ToyModel
from tests.support.helpers import toy
from tests.support.http_server import eventually

pytestmark = pytest.mark.slow

MODEL = ToyModel.random("abc")
TEXTS = ["a", "b", "c"]
MESSAGES = [[{"role": "user", "content": text, **({"name": "x"} if text == "a" else {})}] for text in TEXTS]
TABLES = {
    "columns": dict,
    "dataset": datasets.Dataset.from_dict,
    "streamed dataset": lambda columns: datasets.Dataset.from_dict(columns).to_iterable_dataset(),
    "DataFrame": lambda columns: pd.DataFrame(columns, index=[7, 7, 3]),
    "DataFrame of arrays": lambda columns: pa.table(columns).to_pandas(),
    "Arrow": pa.table,
    "rows": lambda columns: pa.table(columns).to_pylist(),
}
INPUT = Path("in.jsonl")
OUTPUT = Path("out.parquet")
JOURNAL = Path("out.parquet.jsonl")


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize(
    ("name", "cells", "column"), [("prompt", TEXTS, None), ("Messages", MESSAGES, None), ("q", TEXTS, "q")]
)
def test_a_table_is_taken_by_its_rows(kind, name, cells, column):
    table = TABLES[kind]({"answer": ["1", "2", "3"], name: cells})
    with fp.connect_blocking(ToyBackend(MODEL)) as llm:
        prompts = {
            done.row: done.result.prompt_text for done in llm.batch(table, column=column, max_tokens=1)
        }
    assert prompts == dict(enumerate(TEXTS))


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (pd.DataFrame({"question": TEXTS}), "only 'question'. Name the prompts' with column="),
        ({"prompt": TEXTS, "messages": MESSAGES}, "both"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"prompt": TEXTS})), r"dataset\['train'\]"),
        ({"prompt": "a", "answer": "1"}, "one row"),
    ],
)
def test_a_table_without_clear_prompts_is_refused(table, cause):
    with pytest.raises(fp.ConfigError, match=cause):
        toy(MODEL).batch(table)


async def test_a_row_without_a_prompt_fails_alone():
    for rows in ([{"prompt": "a"}, {"text": "b"}], pd.DataFrame({"prompt": ["a", None]})):
        failed = {done.row: done.error is not None async for done in toy(MODEL).batch(rows, max_tokens=1)}
        assert failed == {0: False, 1: True}


def write_input(rows):
    INPUT.write_text("".join(json.dumps(row) + "\n" for row in rows))


def run(output=OUTPUT, source=INPUT, llm=None, **keywords):
    keywords = {"max_tokens": 4, "seed": 1, "n": 2, **keywords}
    return job.run(llm or toy(MODEL), Source(source), output, keywords, experiences=True, concurrency=2)


def records(path):
    return [(row, [record.to_json() for record in group]) for row, group in read_experiences(path)]


def loaded():
    return datasets.Dataset.from_parquet(str(OUTPUT), cache_dir="cache")


async def test_parquet_in_and_out_give_what_json_lines_do():
    write_input({"prompt": messages, "day": "2026-01-02"} for messages in MESSAGES)
    pq.write_table(pa.table({"Prompt": MESSAGES, "day": [datetime.date(2026, 1, 2)] * 3}), "in.data")
    await run(Path("out.jsonl"))
    await run(source=Path("in.data"))
    lines = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert list(loaded()["text"]) == [line["text"] for line in lines]
    assert loaded()[2]["input"]["day"] == "2026-01-02"
    assert [group for _, group in records(OUTPUT)] == [group for _, group in records("out.jsonl")]
    assert not JOURNAL.exists()


def test_a_prompt_that_is_saved_as_bytes_is_text():
    table = {"prompt": ["Café?".encode(), "Café?".encode("latin-1")], "id": [b"a", b"b"]}
    pq.write_table(pa.table(table), "in.parquet")
    good, bad = Source(Path("in.parquet"))
    assert (good.prompt, good.fields["id"]) == ("Café?", "YQ==")
    assert "not valid Unicode" in bad.problem

    pq.write_table(pa.table({"messages": [[{"role": b"user", "content": b"Hi"}]]}), "in.parquet")
    assert [row.prompt for row in Source(Path("in.parquet"))] == [[{"role": "user", "content": "Hi"}]]


def test_two_spellings_of_the_prompt_column_are_refused():
    pq.write_table(pa.table({"prompt": ["a"], "Prompt": ["b"]}), "in.parquet")
    (row,) = Source(Path("in.parquet"))
    assert "twice" in row.problem


def test_what_only_has_a_parquet_name_is_refused_with_its_cause():
    Path("pointer.parquet").write_text("version 1\noid sha256:abc\nsize 123\n")
    with pytest.raises(fp.ConfigError, match="Git LFS"):
        list(Source(Path("pointer.parquet")))
    assert len(list(Source(Path("pointer.parquet"), format="lines"))) == 3

    pq.write_to_dataset(pa.table({"prompt": ["a"]}), "parts.parquet")
    with pytest.raises(fp.ConfigError, match="is a folder"):
        list(Source(Path("parts.parquet")))


@pytest.mark.parametrize(
    ("usual", "odd"), [({}, {}), (1, "text"), (1, 2**70), (2**53 + 1, 0.5), (1, [0.5, True])]
)
async def test_a_column_that_fits_no_type_is_json_and_loses_nothing(usual, odd):
    rows = [{"prompt": "x", "extra": usual}] * 256 + [{"prompt": "x", "extra": odd}]
    write_input(rows)
    await run(max_tokens=1)
    assert json.loads(loaded()[256]["input"]) == rows[256]
    assert [row for row, _ in records(OUTPUT)] == rows


async def test_a_stopped_run_resumes_and_a_finished_one_is_left_as_it_is():
    write_input({"prompt": f"p{index}"} for index in range(8))
    await run(Path("whole.parquet"))
    stopped = asyncio.ensure_future(run(llm=toy(MODEL, token_seconds=0.02)))
    await eventually(lambda: JOURNAL.exists() and JOURNAL.stat().st_size)
    stopped.cancel()
    await asyncio.wait([stopped])
    assert 0 < (await run(seed=None)).earlier < 8
    assert pq.read_table(OUTPUT) == pq.read_table("whole.parquet")

    assert (await run()).earlier == 8
    with pytest.raises(fp.ConfigError, match=r"out\.parquet was made with other settings"):
        await run(max_tokens=5)
    assert pq.read_table(OUTPUT) == pq.read_table("whole.parquet")
    assert not JOURNAL.exists()


async def test_failed_rows_are_in_the_table_and_are_tried_again():
    write_input([{"prompt": "a"}, {"prompt": ""}])
    await run()
    assert [row["error"] is None for row in loaded()] == [True, False]
    JOURNAL.unlink()
    summary = await run()
    assert (summary.earlier, summary.failed) == (1, 1)


async def test_json_lines_under_a_parquet_name_resume():
    write_input({"prompt": text} for text in TEXTS)
    await run(Path("out.jsonl"))
    OUTPUT.write_bytes(Path("out.jsonl").read_bytes()[:-20])
    assert (await run()).earlier == 2
    assert len(loaded()) == 3


async def test_other_files_are_not_overwritten_or_misread():
    write_input({"prompt": text} for text in TEXTS)
    pq.write_table(pa.table({"question": TEXTS}), OUTPUT)
    shutil.copy(OUTPUT, "theirs.parquet")
    with pytest.raises(fp.ConfigError, match="not the output of a batch run"):
        await run()
    assert OUTPUT.read_bytes() == Path("theirs.parquet").read_bytes()
    with pytest.raises(fp.ConfigError, match=r"name one with --column 'question'"):
        await run(Path("new.jsonl"), source=OUTPUT)
    OUTPUT.write_bytes(OUTPUT.read_bytes()[:-9])
    with pytest.raises(fp.ConfigError, match="whole Parquet"):
        await run(Path("new.jsonl"), source=OUTPUT)
