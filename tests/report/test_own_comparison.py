"""Comparing strategies on files from other countries, and with a strategy and a scorer of one's own."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow
import pytest

import forkpoint as fp
from forkpoint.client import config, specs
from forkpoint.report import compare
from forkpoint.report.problems import Problem, Problems
from forkpoint.testing import ToyBackend, ToyModel

NO_B = """
import dataclasses
import forkpoint as fp

@dataclasses.dataclass(frozen=True)
class Without(fp.Rule[None]):
    letter: str = "b"

    def exclude(self, step, run):
        return [token for token in step.tokens if token.text == self.letter]
"""


@pytest.fixture
async def llm():
    async with fp.connect(ToyBackend(ToyModel(lambda text: {"a": 0.4, "b": 0.6}))) as client:
        yield client


def read(tmp_path, delimiter, *answers):
    path = tmp_path / "problems.csv"
    lines = [f"question{delimiter}answer", *(f'How much?{delimiter}"{answer}"' for answer in answers)]
    path.write_text("\n".join(lines), "utf-8")
    return [row.problem or Problem.of(row.fields).expected[0] for row in Problems(path, ("question",))]


@pytest.mark.parametrize(
    ("delimiter", "answers", "values"),
    [
        (";", ["1,5", "1.200", "1,200", "1 234,56"], ["1.5", "1200", "1.2", "1234.56"]),
        (",", ["1.234.567", "70.000"], ["1234567", "70000"]),
        (";", ["1.5", "1.200", "1,200"], ["1.5", "1.2", "1200"]),
        (",", ["3,5", "2.5", "1,200"], ["3.5", "2.5", "1200"]),
        (",", ["3.142", "1,200", "(1, 2)"], ["3.142", "1200", "(1, 2)"]),
        (",", ["2.5", "(12,50)"], ["2.5", "(12, 50)"]),
        (";", ["0,5", "70.000 Euro"], ["0.5", "70000"]),
    ],
)
def test_a_files_other_answers_show_its_decimal_mark(tmp_path, delimiter, answers, values):
    assert read(tmp_path, delimiter, *answers) == values


@pytest.mark.parametrize(
    ("delimiter", "answers", "readings"),
    [
        (";", ["7", "1.234"], ["1.2340", "1234"]),
        (",", ["7", "70.000"], ["70", "70000"]),
        (",", ["0,5", "2.5", "1,200"], ["1.2", "1200"]),
        (",", ["3,5", "1,200"], ["1.2", "1200"]),
        (",", ["7", "(2)"], ["2", "-2"]),
        (",", ["7", "($1,234)"], ["1234", "-1234"]),
        (",", ["7", "(1,234.00)"], ["1234", "-1234"]),
        (";", ["0,5", "(12,50)"], ["12.5", "-12.5"]),
        (",", ["7", "70.000 kg"], ["70", "70000"]),
    ],
)
def test_an_ambiguous_answer_is_refused_with_fixes_that_work(tmp_path, delimiter, answers, readings):
    assert f"may mean {' or '.join(readings)}." in read(tmp_path, delimiter, *answers)[-1]
    for reading in readings:
        assert float(read(tmp_path, delimiter, *answers[:-1], reading)[-1]) == float(reading)


def test_a_spreadsheets_error_or_trailing_minus_is_refused(tmp_path):
    *errors, minus, as_text = read(tmp_path, ",", "#DIV/0!", "#WERT!", "#NV", "#¡VALOR!", "2-", "(2-)")
    assert all("spreadsheet error" in error for error in errors)
    assert "Write -2, or else (2-)." in minus
    assert as_text == "2-"


@pytest.mark.parametrize("label", ["Total", "TOTAL:", "Grand total", "Sum", "Summe"])
def test_a_row_of_totals_is_not_asked_as_a_question(tmp_path, label):
    path = tmp_path / "problems.csv"
    path.write_text(f"question,answer\nTotal of 2 and 3?,5\n{label},5\n")
    question, total = Problems(path, ("question",))
    assert not question.problem
    assert f"{label!r} row" in total.problem


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_scorer_of_ones_own(llm, is_async):
    def share(sample, row):
        return sample["text"].count(row["letter"]) / len(sample["text"])

    async def later(sample, row):
        return share(sample, row)

    rows = [{"prompt": "x", "letter": "a"}] * 5
    strategies = ["greedy", fp.strategies.Ban(phrases="b", whole_words=False)]
    plain, banned = await compare(llm, rows, strategies, score=later if is_async else share, max_tokens=4)
    assert (plain.accuracy, banned.accuracy, banned.gain) == (0, 1, 1)


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pyarrow.table])
async def test_a_tables_arrays_stay_lists(llm, table):
    messages = np.array([{"role": "user", "content": "x"}])
    seen = []
    data = table({"messages": [messages], "right": [np.array([1, 2])]})
    await compare(llm, data, ["greedy"], score=lambda sample, row: seen.append(row), max_tokens=1)
    assert seen == [{"messages": [{"role": "user", "content": "x"}], "right": [1, 2]}]


async def test_strategies_that_are_written_alike_each_get_a_row(llm):
    checks = [fp.strategies.Check(judge=judge, tries=99) for judge in (lambda _: None, lambda _: "No.")]
    lenient, strict = await compare(llm, ["x"], checks, score=lambda it, row: len(it["text"]), max_tokens=1)
    assert (lenient.accuracy, strict.accuracy, strict.strategy) == (1, 0, f"{lenient.strategy} #2")


async def test_a_score_out_of_range_is_an_error(llm):
    with pytest.raises(fp.ConfigError, match="from 0 to 1"):
        await compare(llm, ["x"], ["greedy"], score=lambda sample, row: 7, max_tokens=1)


async def test_a_profile_names_a_class_beside_it(llm, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "own_letters.py").write_text(NO_B)
    (tmp_path / "forkpoint.toml").write_text(
        '[profiles.plain]\nbackend = "local:x"\nstrategy = "own_letters:Without,greedy"\n'
        '[profiles.set]\nbackend = "local:x"\nstrategy = {name = "own_letters:Without", letter = "a"}\n'
    )
    profiles = config.load(tmp_path / "forkpoint.toml").profiles.values()
    texts = [(await llm.generate("x", strategy=each.strategy, max_tokens=3)).text for each in profiles]
    assert texts == ["aaa", "bbb"]


def test_nothing_else_can_name_code():
    for spec in ("os:system", {"name": "forkpoint.strategies:Greedy"}):
        with pytest.raises(fp.ConfigError, match="only the command line and a profile"):
            specs.build(spec)


@pytest.mark.parametrize(
    "edited", [NO_B.replace("==", "!="), NO_B + "Without.note = 1\n"], ids=["in", "beside"]
)
def test_samples_of_a_class_that_has_been_edited_are_not_resumed(tmp_path, edited):
    program = """
import asyncio, forkpoint as fp, mine
from forkpoint.report import compare
from forkpoint.testing import ToyBackend, ToyModel
llm = fp.connect(ToyBackend(ToyModel.random("ab")))
asyncio.run(compare(llm, ["x"], [mine.Without()], output="kept", max_tokens=2))
"""
    errors = []
    for source in (NO_B, NO_B, edited):
        (tmp_path / "mine.py").write_text(source)
        done = subprocess.run([sys.executable, "-B", "-c", program], cwd=tmp_path, capture_output=True)
        errors.append(b"other settings: code was" in done.stderr)
    assert errors == [False, False, True]
