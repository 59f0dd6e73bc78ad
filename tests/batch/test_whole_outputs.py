"""An output can be read back whatever its input held, and a run leaves nothing else behind."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forkpoint as fp
from forkpoint.batch import job, parquet
from forkpoint.batch.rows import Source
from forkpoint.client.targets import Recipe
from forkpoint.testing import ToyBackend, ToyModel


@pytest.fixture
async def llm():
    async with fp.connect(ToyBackend(ToyModel.script("Hi"))) as client:
        yield client


def source_of(tmp_path, rows):
    path = tmp_path / "in.jsonl"
    path.write_text("".join(json.dumps({"prompt": "x", **row}) + "\n" for row in rows))
    return Source(path)


def nested(levels):
    return {"children": [nested(levels - 1)]} if levels else 1


@pytest.mark.parametrize(
    "rows",
    [
        [{"tree": nested(10)}],
        [{}, {"tree": nested(35)}],
        [{"tree": nested(120)}],
        [{"scores": {f"{row}-{key}": 1 for key in range(200)}} for row in range(8)],
    ],
    ids=["shallow", "deep", "deeper", "keys of their own"],
)
async def test_any_input_is_read_back_from_parquet(llm, tmp_path, rows):
    output = tmp_path / "out.parquet"
    await job.run(llm, source_of(tmp_path, rows), output, {})
    assert pq.read_table(output).num_rows == len(rows)
    assert [row["input"] for row in parquet.read_rows(output)] == [{"prompt": "x", **row} for row in rows]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.parquet"]


async def test_the_journal_stays_if_the_table_cannot_be_read(llm, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_DEEPEST_TYPE", 1000)
    with pytest.raises(fp.ForkpointError, match=r"safe in .*out\.parquet\.jsonl"):
        await job.run(llm, source_of(tmp_path, [{"tree": nested(60)}]), tmp_path / "out.parquet", {})
    assert json.loads((tmp_path / "out.parquet.jsonl").read_text())["text"] == "Hi"
    assert not (tmp_path / "out.parquet").exists()


def test_a_time_that_python_cannot_hold_becomes_text(tmp_path):
    times = pa.array([0, 253_402_300_800_000], pa.timestamp("ms"))  # the second is in the year 10000
    nested_times = pa.StructArray.from_arrays([pa.ListArray.from_arrays([0, 1, 2], times)], ["at"])
    pq.write_table(pa.table({"prompt": ["a", "b"], "log": nested_times}), tmp_path / "in.parquet")
    logs = [row.fields["log"]["at"][0] for row in Source(tmp_path / "in.parquet")]
    assert logs[0] == "1970-01-01T00:00:00"
    assert logs[1].startswith("10000-01-01")


async def test_another_format_is_refused_unless_the_lines_could_not_name_theirs(llm, tmp_path):
    output = tmp_path / "out.jsonl"
    await job.run(llm, source_of(tmp_path, [{}]), output, {})
    llm._recipe = Recipe("toy", {"format": "ministral", "timeout": 5})
    with pytest.raises(fp.ConfigError, match=r"format was unset, and is now ministral\. Restore"):
        await job.run(llm, source_of(tmp_path, [{}, {}]), output, {})

    output.write_text(output.read_text().replace('"run_version":2,', ""))
    for count in (2, 3):
        assert (await job.run(llm, source_of(tmp_path, [{}] * count), output, {})).earlier == count - 1


@pytest.mark.parametrize("seed", [None, 0])
async def test_a_run_counts_as_seeded_only_if_a_seed_was_given(llm, tmp_path, seed):
    seen = set()

    class Watch(fp.Rule):
        def review(self, kept, run):
            seen.add(run.is_seeded)

    await job.run(llm, source_of(tmp_path, [{}]), tmp_path / "out.jsonl", {"strategy": Watch(), "seed": seed})
    assert seen == {seed is not None}
