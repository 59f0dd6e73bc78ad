"""Finding, comparing and grading answers."""

import asyncio

import pytest

from forkpoint.report.problems import Problem
from forkpoint.strategies import Vote
from forkpoint.strategies.answers import find_answer, symbolic
from forkpoint.strategies.answers.forms import canonical
from forkpoint.strategies.answers.grade import chosen, grade, grade_calls
from tests.support.helpers import table, toy

FOUND = {
    "Of 3 cities, the answer is **Paris**.": "paris",
    "It ends in 'o'. The answer is 'yajo'.": "yajo",
    "The answer is 3.5. That took 2 steps.": "3.5",
    "**Answer:** 18 dollars": "18",
    "The answer is 3 + 4 = 7": "7",
    "The answer is that she has 18 left, because 2 broke.": "18",
    "The answer is Apollo 11.": "apollo 11",
    "Final answer:\n\nSt. Louis": "st. louis",
    "The correct answer is (B) 42.": "b",
    "C. plum": "c",
    "The answer is a dog.": "a dog",
    "The answer is as follows: 2 and 3 make 5.": "5",
    "So it is $\\frac{1}{2}$.": "\\frac{1}{2}",
    "The answer is $x = \\dfrac12$.": "\\frac{1}{2}",
    "\\boxed{3} no wait \\boxed{4}": "4",
    "\\boxed{\\{1,2\\}}": "\\{1, 2\\}",
    'Here:\n```json\n{"b": 1.0, "a": 2}\n```': '{"a": 2, "b": 1}',
    "<answer>Oslo</answer>": "oslo",
    "Work: 1 + 1\n#### 2": "2",
    "The answer is $5x - 7y = 0$.": "5x-7y=0",
    "The answer is $\\$36$.": "36",
    "The answer is $5 and $6 in all.": "5",
    "It is 1.25E+03": "1250",
    "It is 2,5 kg": "2.5",
    "Es sind 1.234,50 Euro": "1234.5",
    "Il y en a 1\u202f200": "1200",
    "About 3 × 10^4": "30000",
    "The options are 1,2,3": "3",
    "所以答案是\uff0d\uff11\uff12。": "-12",
    "答案：北京。": "北京",
    "答案是二十三。": "23",
    "الناتج \u0664\u0662": "42",
    "Ответ: Москва.": "москва",
    "The answer is seven.": "7",
}

GRADED = [
    (r"\dfrac{1}{7}", r"So \boxed{\frac{1}{7}}.", True),
    (r"2\frac{1}{3}", r"So \boxed{2 \frac{1}{3}}.", True),
    (r"2\frac{1}{3}", r"The answer is 7/3.", True),
    (r"$\frac{\pi}{5}$", r"So \boxed{\frac{\pi}{5}}.", True),
    (r"\frac{1}{2}", r"So \boxed{0.5}.", True),
    (r"10{,}000", r"\boxed{10000}", True),
    (r"90^\circ", r"\boxed{90}", True),
    (r"\text{(C)}", r"\boxed{C}", True),
    (r"\frac{\sqrt{2}}{2}", r"\boxed{\frac{1}{\sqrt2}}", True),
    (r"x^2+2x+1", r"\boxed{(x+1)^2}", True),
    (r"\left( 3, \frac{\pi}{2} \right)", r"\boxed{(3,\frac\pi2)}", True),
    (r"(3, 4)", r"\boxed{(4,3)}", False),
    (r"\pi", r"The area is \pi r^2, so \boxed{4}.", False),
    (r"\sqrt{2}", r"So \boxed{3\sqrt{2} + 1} or -\sqrt{2}.", False),
    ("3", r"\boxed{3\sqrt{2}}", False),
    ("18", r"\boxed{18 eggs}", True),
    (0.00001, "It is 0.00001.", True),
    ("1.25E+03", "It is 1,250.", True),
    ("2,5", "It is 2.5.", True),
    ("1000", "7, so 1,000.", True),
    ("1000", "1000, or 7", False),
    ("7", "The answer is 7. I checked it 2 times.", True),
    ("7", "I do not know.", None),
    (["Paris", "Lutetia"], "Lutetia, of old", True),
    ("New York", "In New  York.", True),
    ("York", "Yorkshire", False),
    ("Paris", "Not Paris. The answer is Rome.", False),
    ("北京", "首都是北京市。", True),
    ("Zu\u0308rich", "In Zürich", True),
    ("C", "I say C, as a dog barks.", True),
    ("A", "A dog says C.", False),
    (True, "Yes, though no one knows.", True),
    ("no", "Yes, though no one knows.", False),
    ("July 4, 1776", "The answer is July 4, 1776.", True),
    ("George W. Bush", "The answer is George W. Bush.", True),
    ("3:45", "The answer is 3:45 PM", True),
    ("Paris", "The answer is Paris. I hope this answer is helpful.", True),
    ("Paris", "The answer is not Paris. It is Lyon.", False),
    ("18", "Answer:\n1. She has 16 eggs.\n2. That makes 18.", True),
    ("12", "The area is 12 cm^2.", True),
    ("2.5", "The answer is 2 1/2 cups", True),
    ("2, 3", r"\boxed{2,3}", True),
    ("18", '{"answer": 18, "confidence": 0.9}', True),
    ("3", "The answer is three apples.", True),
    ("1940-1946", "The answer is 1939-1945", False),
    ("5000000", "The answer is 5 million.", True),
    ("30000", "答案是3万", True),
    ("5", "The answer is 5 or 6.", False),
    ("-5", "The answer is negative 5", True),
    ("2", r"So it is \frac{1}{2}", False),
    ("2", "So we get √2.", False),
    ("true", "That is not true.", False),
    ({"a": [1, 2]}, '{"a": [1.0, 2]}', True),
]


@pytest.mark.parametrize("text", FOUND)
def test_the_answer_is_found(text):
    assert find_answer(text).value == FOUND[text]


def test_a_form_is_its_own_form():
    assert [value for value in FOUND.values() if canonical(value) != value] == []


@pytest.mark.parametrize(("expected", "reply", "mark"), GRADED)
def test_grades(expected, reply, mark):
    assert Problem.of({"answer": expected}).grade({"text": reply}) is mark


@pytest.mark.parametrize(
    ("reply", "index"),
    [
        ("C", 2),
        ("**b**", 1),
        ("A plum is one.", 2),
        ("It is New York.", 3),
        ("A and B are not, so the answer is C.", 2),
        ("A. stone\nB. York\nI pick A", 0),
        ("It is no stone.\n\nC", 2),
        ("Not a stone, so I say C.", 2),
        ("The correct option is B. A stone is too hard.", 1),
        ("I cannot say.", None),
    ],
)
def test_a_choice_is_read_by_its_letter_or_its_text(reply, index):
    assert chosen(reply, ["stone", "York", "plum", "New York"]) == index


def test_calls_are_graded_by_name_and_arguments():
    calls = [{"name": "f", "arguments": '{"b": 2, "a": 1}'}, {"name": "g", "arguments": "{}"}]
    assert grade_calls(calls, '[{"name": "g"}, {"name": "f", "arguments": {"a": 1, "b": 2}}]')
    assert not grade_calls(calls[:1], '{"name": "f", "arguments": {"a": 1, "b": 3}}')


@pytest.mark.parametrize(
    "text", ["1" * 100_000, "$" * 20_000, "answer is " * 5_000, "1,1" * 20_000, "\\(" * 5_000]
)
def test_a_reply_that_loops_still_has_a_result(text):
    assert grade(text, "2") in (False, None)


async def test_equal_expressions_are_one_candidate():
    replies = [
        r"\boxed{\frac{\sqrt2}{2}}",
        r"\boxed{\frac{1}{\sqrt{2}}}",
        r"\boxed{\frac12}",
        "It is 0.5",
        "Two",
    ]
    model = table({"": dict.fromkeys(replies, 0.2)})
    result = await toy(model).generate("x", strategy=Vote(), n=40, seed=0)
    assert len({sample.text for sample in result.samples}) == 5
    assert len(result.details["votes"]) == 3


async def test_an_endless_comparison_is_stopped_and_stalls_nothing(monkeypatch, caplog):
    monkeypatch.setattr(symbolic, "_SECONDS", 1.0)
    endless = asyncio.ensure_future(asyncio.to_thread(symbolic.are_equal, "9^{9^{9^9}}+1", "x+1"))
    ticks = 0
    while not endless.done():
        ticks += 1
        await asyncio.sleep(0.01)
    assert (endless.result(), ticks > 10) == (False, True)
    assert "in time" in caplog.text
    monkeypatch.undo()
    assert symbolic.are_equal("y+y", "2y^1")
