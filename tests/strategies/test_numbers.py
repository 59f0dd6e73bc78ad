"""Numbers as people write them around the world."""

import pytest

from forkpoint.strategies.answers import find_answer
from forkpoint.strategies.answers.forms import canonical
from forkpoint.strategies.answers.grade import expected_forms, grade


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("70 000", "70000"),
        ("70\u00a0000", "70000"),
        ("70\u2009000", "70000"),
        ("1 234,56", "1234.56"),
        ("1\u202f234,567", "1234.567"),
        ("-1 234.5", "-1234.5"),
        ("1.234,56", "1234.56"),
        ("1.234,567", "1234.567"),
        ("1.234.567", "1234567"),
        ("1234,567", "1234.567"),
        ("1\u2019234.50", "1234.5"),
        ("1'234,5", "1234.5"),
        ("12,34,567.8", "1234567.8"),
        ("1,00,000", "100000"),
        ("3{,}5", "3.5"),
        (r"1\,234{,}5", "1234.5"),
        ("١٬٢٣٤٫٥", "1234.5"),  # noqa: RUF001
        ("2,5 Millionen", "2500000"),
        ("1,5 млн", "1500000"),
        ("2.5 lakh", "250000"),
        ("7萬", "70000"),
        ("1.234,56 EUR", "1234.56"),
        ("R$ 1.234,56", "1234.56"),
        ("1,200", "1200"),
        ("3.142", "3.142"),
        ("0,125", "0.125"),
    ],
)
def test_a_number_has_one_value_alone_and_in_a_reply(written, value):
    assert canonical(written) == value
    assert grade(f"Das ergibt insgesamt {written}, wie erwartet.", value)
    assert grade(f"So we get \\boxed{{{written}}}.", value)


@pytest.mark.parametrize(
    ("reply", "expected", "is_right"),
    [
        ("Er verdient 70.000 $.", "70000", True),
        ("Die Antwort ist 70.000.", "70000", True),
        ("Die Antwort ist 1,250.", "1.25", True),
        ("La respuesta es 3.142.", "3.142", True),
        ("La respuesta es 1,200.", "1200", True),
        ("Ответ: 70 000", "70", False),
        ("Ответ: 70 000", "0", False),
        ("Er verdient 70.000 $.", "7000", False),
        ("Half of 2.5 makes the answer 1.250.", "1250", False),
        ("The answer is 70.000.", "70000", True),
        ("The answer is 2,000.", "2", False),
        ("\\boxed{12,500}", "12.5", False),
        ("It weighs 1.125 kg.", "1125", False),
        ("Sie hat 1.125 Äpfel.", "1125", True),
        ("The answer is 0.125.", "125", False),
        ("She has 5 100-dollar bills, so the answer is 5 100-dollar bills.", "5", True),
    ],
)
def test_the_expected_answer_settles_only_what_is_ambiguous(reply, expected, is_right):
    assert grade(reply, expected) is is_right


@pytest.mark.parametrize("reply", [r"\boxed{30, 60, 120}", "The answer is 3060120."])
def test_an_expected_answer_may_be_a_list_or_one_number(reply):
    assert any(grade(reply, form) for form in expected_forms("30,60,120"))


def test_a_vote_reads_a_number_by_the_language_of_its_reply():
    replies = ["Die Antwort ist 70.000.", "La réponse est 70 000.", "The answer is 70,000."]
    assert {find_answer(reply).value for reply in replies} == {"70000"}
    assert find_answer("The answer is 70.000.").value == "70"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (r"\frac{1}{3^{70}}", r"\frac{1}{3^{71}}"),
        (r"\frac{1}{500!}", r"\frac{1}{502!}"),
        (r"\frac{x}{3^{70}}", r"\frac{x}{3^{71}}"),
        (r"(1, 2^{-90})", r"(1, 2^{-91})"),
        (r"2^{-90}", "0"),
        (r"5^{-10}", "0.0000002"),
    ],
)
def test_tiny_values_are_told_apart(first, second):
    assert grade(f"\\boxed{{{second}}}", canonical(first)) is False
    assert grade(f"\\boxed{{{first} \\cdot 1}}" if "," not in first else first, canonical(first))
