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
        ("-€5", "-5"),
        ("-R$ 1.234,56", "-1234.56"),
        ("-CHF 1'200", "-1200"),
        ("\u20115", "-5"),
        ("\u200f-5", "-5"),
        ("minus 5", "-5"),
        ("Rs. 1,23,456/-", "123456"),
        ("\uffe51,200", "1200"),
        ("٢٥٪", "25"),
        ("٧٠ ٠٠٠", "70000"),  # noqa: RUF001
        ("6,02·10²³", "602" + "0" * 21),
        ("1.5 x 10^(-3)", "0.0015"),
        ("1.5 \u00d7 10⁻³", "0.0015"),
        ("2.5 Crore", "25000000"),
        ("70 mil", "70000"),
        ("2 mil millones", "2000000000"),
        ("5万7,500", "57500"),
        ("5만 7500", "57500"),
        ("1亿2000万", "120000000"),
        ("3千5百万", "35000000"),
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
        ("Es sind 2.125 Teile.\nAnswer: 2.125", "2125", True),
        ("It is the sum.\nAnswer: 2.125", "2125", False),
        ("Total: 1000 * 2\nThe answer is 2,000.", "2", False),
        ("The answer is 0.125.", "125", False),
        ("She has 5 100-dollar bills, so the answer is 5 100-dollar bills.", "5", True),
    ],
)
def test_the_expected_answer_settles_only_what_is_ambiguous(reply, expected, is_right):
    assert grade(reply, expected) is is_right


@pytest.mark.parametrize("reply", [r"\boxed{30, 60, 120}", "The answer is 3060120."])
def test_an_expected_answer_may_be_a_list_or_one_number(reply):
    assert any(grade(reply, form) for form in expected_forms("30,60,120"))


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("Die Antwort ist 2,5 kg.", "2.5"),
        ("Die Antwort ist 12,50 € pro Tag.", "12.5"),
        ("Ответ: 2,5 ч", "2.5"),
        ("The answer is -5°C.", "-5"),
        ("The answer is -3 m/s.", "-3"),
        ("The answer is 12 cm^2.", "12"),
        ("It emits 44 g of CO2.", "44"),
        ("It falls at 9.8 m s^-2.", "9.8"),
        ("Sie braucht zweieinhalb Stunden (2,5 h).", "2.5"),
        ("答案是5千克", "5"),
        ("Der Gewinn beträgt 70.000 €.", "70000"),
        ("The answer is 2½.", "2\\frac{1}{2}"),
        ("The answer is -3 x^2.", "-3x^2"),
        ("The answer is -2 sin x.", "-2sinx"),
    ],
)
def test_a_unit_is_no_part_of_the_number_and_a_variable_is(reply, value):
    assert find_answer(reply).value == value
    assert grade(reply, value)


@pytest.mark.parametrize(("cell", "reply"), [("12,5 kg", "12.5"), ("18 dollars", "$18"), ("-5 °C", "-5")])
def test_an_expected_answer_may_have_a_unit(cell, reply):
    assert any(grade(f"The answer is {reply}.", form) for form in expected_forms(cell))
    assert not any(grade("The answer is 5.", form) for form in expected_forms(cell))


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
