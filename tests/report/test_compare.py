import asyncio
import json
import sys
from pathlib import Path

import pytest

import forkpoint as fp
from forkpoint.report.problems import Problem
from forkpoint.report.scores import Scores, diversity, paired_interval, wilson
from tests.support.helpers import table
from tests.support.http_server import HttpServer
from tests.support.simulated import Simulated

MODEL = table({"": {"It is": 1}, "It is": {" 7": 0.6, " 1,000": 0.4}})


async def forkpoint(server, *arguments, status=0):
    command = [sys.executable, "-m", "forkpoint", *arguments, "--backend", server.url]
    process = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.PIPE
    )
    out, err = await process.communicate()
    assert process.returncode == status, err.decode()
    return out.decode() or err.decode()


def test_the_measures():
    assert wilson(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
    assert [diversity(it) for it in (["a b", "A b."], ["a", "b"], ["a b", "a c"])] == [
        0,
        1,
        pytest.approx(0.8),
    ]
    assert paired_interval([0] * 98) == pytest.approx((-0.0277, 0.0277), abs=1e-4)


@pytest.mark.parametrize(("selected", "accuracy"), [(False, 0.5), (True, 0)])
def test_a_search_stands_by_its_first_sample(selected, accuracy):
    samples = [{"text": text, "selected": selected} for text in ("1", "2")]
    usage, fidelity = {"billed_tokens": 5, "requests": 2}, {"notes": []}
    lines = [
        {"input": {"Answer": 2.0}, "samples": samples, "usage": usage, "fidelity": fidelity},
        {"error": {}},
    ]
    scores = Scores.of("s", lines, 1)
    assert (scores.accuracy, scores.pass_at_n, scores.rows, scores.failed) == (accuracy, 1, 1, 1)


async def test_the_table_the_page_and_resuming(browse):
    rows = [
        {"question": f"q{it}", "answer": f"3 + 4 = 7\n#### {answer}"}
        for it, answer in enumerate(["7", "1,000", "1000", "1000", "5"])
    ]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    ban = '["greedy", {"name": "ban", "phrases": ["7", "<b>"]}]'
    command = [
        "compare",
        "data.jsonl",
        "--strategy",
        "greedy",
        "--strategy",
        ban,
        "--rows",
        "4",
        "-o",
        "kept",
    ]
    async with HttpServer(Simulated(MODEL)) as server:
        header, greedy, _ = (await forkpoint(server, *command, "--page", "page.html")).splitlines()
        server.requests.clear()
        scores = json.loads(await forkpoint(server, *command, "--json"))
        assert not any("q0" in str(body) for body in server.bodies)
    assert header.split()[:2] == ["strategy", "accuracy"]
    assert greedy.split()[:9] == ["greedy", "25%", "5%", "to", "70%", "25%", "@1", "13", "1.0"]
    assert [(it["accuracy"], it["requests"]) for it in scores] == [(0.25, 1), (0.75, 2)]
    assert [it["gain"] for it in scores] == [None, 0.5]

    page = await browse(Path("page.html").read_text())
    (x1, y1), (x2, y2) = [
        [float(await it.get_attribute(name)) for name in ("cx", "cy")]
        for it in await page.locator("circle").all()
    ]
    assert (x1 > x2, y1 < y2) == (True, True)  # the better one is higher, and dearer
    assert "<b>" in await page.locator("table").inner_text()


async def test_without_answers_it_reports_diversity_and_a_trace_can_be_written():
    Path("prompts.txt").write_text("Write.\nSing.\n")
    async with HttpServer(Simulated(MODEL)) as server:
        out = await forkpoint(
            server, "compare", "prompts.txt", "--strategy", "greedy", "--strategy", "diverse"
        )
        await forkpoint(server, "generate", "Hi", "--strategy", "entropy", "--trace", "t.html", "--json")
        assert "folder that exists" in await forkpoint(
            server, "generate", "Hi", "--trace", "no/t.html", status=2
        )
    assert [line.split()[1] for line in out.splitlines()[:2]] == ["diversity", "0.00"]
    assert "<h1>entropy on toy</h1>" in Path("t.html").read_text()


FRUITS = ["stone", "chair", "plum"]


@pytest.mark.parametrize(
    "row",
    [
        {"choices": FRUITS, "answer": 2},
        {"Options": json.dumps(FRUITS), "Answer": "c"},
        {"choices": FRUITS, "answer": "Plum"},
        {"choices": {"text": FRUITS, "label": ["1", "2", "3"]}, "answerKey": "3"},
        {"a": "stone", "b": "chair", "c": "plum", "answer": "C"},
    ],
)
def test_layouts_of_choices(row):
    assert Problem.of(row) == Problem(FRUITS, 2, [])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"choices": FRUITS, "answer": 3}, "none of its choices"),
        ({"choices": ["1", "2", "3"], "answer": "1"}, "both a choice and the index"),
        ({"choices": "stone, chair", "answer": "A"}, "JSON list"),
    ],
)
def test_an_unclear_answer_is_refused(row, cause):
    with pytest.raises(fp.ConfigError, match=cause):
        Problem.of(row)


async def test_choices_are_sent_and_replies_without_an_answer_are_counted():
    rows = [{"question": "Which?", "choices": choices, "answer": 1} for choices in (["6", "7"], FRUITS)]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    async with HttpServer(Simulated(MODEL)) as server:
        (scores,) = json.loads(
            await forkpoint(server, "compare", "data.jsonl", "--strategy", "greedy", "--json")
        )
        assert any("C. plum" in str(body) for body in server.bodies)
    assert (scores["accuracy"], scores["unanswered"]) == (0.5, 1)
