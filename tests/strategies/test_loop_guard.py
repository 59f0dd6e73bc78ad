import random
import re

import pytest

from forkpoint.strategies import LoopGuard
from forkpoint.strategies.repeats import Repeats
from forkpoint.testing import END, ToyBackend, ToyModel, distance, text_distribution
from tests.support.helpers import read, toy
from tests.support.http_server import eventually
from tests.support.simulated import Simulated

PARAGRAPH = "The tide came in over the flats, and the boats lifted one by one from the mud. " + (
    "Nobody on the quay had expected it so early, least of all the harbour master. "
    "He put down his tea and went to look for his boots under the stairs.\n\n"
)

# The text before the loop, and what then repeats.
LOOPS = [
    ("Well. ", "I am very sorry. "),
    ("", "No. "),
    ("Listen:\n", "I am a helpful assistant\n"),
    ("Hi.\n\n", '"Is it far?" "It is near."\n'),
    ("Intro.\n\n", PARAGRAPH),
    ("好。", "我很抱歉。"),
    ("```\ncode\n```\n", "That is all.\n\n"),
    ("Use ```x = 1``` here.\n", "I like the cheese (a lot)\n"),
    ("Code: ```python\nx\n```\n", "and the rain comes down;\n"),
    ("A chant:\n\n", "Hail, hail, hail,\n\n"),
    ("Tips:\n", "- Use a good brush.\n"),
]

LEFT_ALONE = {
    "table": "| a | b |\n|---|---|\n" + "| Not known. | It is so. |\n" * 40,
    "list": "".join(f"{number}. Remember to check the oil in engine {number}.\n" for number in range(1, 40)),
    "answers": "".join(f"{number}. Yes.\n" for number in range(1, 40)),
    "fenced code": "```python\n" + "# Try it again.\nstep()\n" * 20 + "```\n",
    "indented code": "Run:\n\n" + "    echo and so it goes on.\n" * 20,
    "bare code": "x = x + 1\n" * 30,
    "zeros": "[" + "0, " * 500 + "0]",
    "ruler": "Title\n" + "\u2500" * 200 + "\n" + "=" * 200,
    "refrain": "".join(f"Verse {number} is sung.\nAnd the rain comes down.\n" for number in range(20)),
    "three times": "It is falling down. " * 3 + "My fair lady. " + "It is falling down. " * 3,
    "a longer last line": "we will rock you\n" * 3 + "we will rock you all night long",
    "short items": "- Yes\n" * 40,
    "nulls": "[" + "null, " * 200 + "null]",
    "rows": "Oslo,north,cold\n" * 14,
    "matrix": "a & bb & cc & dd \\\\\n" * 6 + "X O X O\n" * 6,
    "table without edges": "It is so. | Not known. | Fine.\n" * 8,
    "nested fence": "````md\n```\n" + "It is so.\n" * 8 + "```\n````\n",
    "chorus": PARAGRAPH * 2,
}


def pieces(text):
    return re.findall(r"\s?[A-Za-z]+|.", text, re.DOTALL)


def chunked(text, seed):
    """As an API without logprobs may cut it."""
    rng = random.Random(seed)
    while text:
        size = rng.randint(1, 12)
        yield text[:size]
        text = text[size:]


def writes(script, **settings):
    return toy(ToyModel.script(*script), window=0, prefill=False, **settings)


@pytest.mark.parametrize(("before", "repeated"), LOOPS)
async def test_without_prefill_the_reply_ends_where_the_repeat_began(before, repeated):
    chunks, result = await read(writes(pieces(before + repeated * 12)).stream("x", strategy="loop_guard"))
    assert "".join(chunks) == result.text
    assert result.text.strip() == (before + repeated).strip()
    assert (result.samples[0].finish_reason, result.fidelity.codes) == ("repetition", ("cut_short",))


@pytest.mark.parametrize(("before", "repeated"), LOOPS)
async def test_however_the_text_is_cut_into_chunks(before, repeated):
    for seed in range(10):
        stream = writes(chunked(before + repeated * 12, seed)).stream("x", strategy="loop_guard")
        chunks, result = await read(stream)
        assert "".join(chunks) == result.text
        assert result.text.count(repeated.strip()) <= 1
        assert result.samples[0].finish_reason == "repetition"


@pytest.mark.parametrize(
    "text",
    [
        "It is so. It is so.\n\nIt is so.\nIt is so.",
        "".join(f"{number}. It is a good idea.\n" for number in range(8, 14)),
        "\n".join(["we will rock you"] * 4),
        "It was " + "very, " * 100,
        "a" * 400,
        "```\n" + "pass\n" * 2000,
    ],
    ids=["spaces", "numbers", "last line", "word", "letter", "endless code"],
)
async def test_other_loops(text):
    result = await writes(pieces(text)).generate("x", strategy="loop_guard", max_tokens=5000)
    assert result.samples[0].finish_reason == "repetition"
    assert len(result.text) < (len(text) / 2 if "pass" in text else 60)


@pytest.mark.parametrize("name", LEFT_ALONE)
async def test_what_is_left_alone(name):
    text = LEFT_ALONE[name]
    result = await writes(pieces(text)).generate("x", strategy="loop_guard", max_tokens=5000)
    assert (result.text, result.fidelity.exact) == (text, True)


def apologist(text):
    """Says that it is sorry, and mostly says so again."""
    if text.endswith(b"Bye."):
        return {END: 1}
    if text.endswith(b"So"):
        return {" sorry.": 1}
    return {" So": 0.75, " Bye.": 0.25} if text else {"So": 1}


@pytest.mark.parametrize("window", [5, 0])
async def test_with_prefill_it_steps_out(window):
    stream = toy(ToyModel(apologist), window=window).stream("x", strategy=["greedy", "loop_guard"], seed=1)
    chunks, result = await read(stream)
    assert "".join(chunks) == result.text
    assert re.fullmatch(r"So sorry\.( So sorry\.){0,2} Bye\.", result.text)
    assert result.fidelity.exact == (window > 0)


async def test_the_exact_distribution():
    found = await text_distribution(ToyBackend(ToyModel(apologist)), LoopGuard(copies=3))
    # A third copy takes the second back too.
    expected = {("So sorry. Bye.",): 0.25 + 0.75**2, ("So sorry. So sorry. Bye.",): 0.75 * 0.25}
    assert distance(found, expected) < 1e-12


async def test_a_loop_that_keeps_coming_back_ends_the_reply():
    model = ToyModel(lambda text: {" So sorry.": 0.9, f" Item {len(text)}.": 0.1})
    result = await toy(model).generate("x", strategy=["greedy", LoopGuard(max_escapes=2)])
    assert re.fullmatch(r"( So sorry\. Item \d+\.){2} So sorry\.", result.text)
    assert result.samples[0].finish_reason == "repetition"


async def test_nothing_more_is_billed(serve):
    simulated = Simulated(ToyModel(lambda text: {" So sorry.": 1}), token_seconds=0.001)
    server, llm = await serve(simulated, model="m", dialect="openai", probe=False)
    result = await llm.generate("x", strategy="loop_guard", max_tokens=1000)
    await eventually(lambda: server.open_streams == 0)
    assert (result.text, result.usage.requests) == (" So sorry.", 1)
    assert simulated.drafted < 200


async def test_prose_streams_as_it_comes():
    script = pieces(PARAGRAPH)
    chunks, _ = await read(writes(script).stream("x", strategy="loop_guard"))
    assert len(chunks) > 0.9 * len(script)


def test_a_token_is_judged_by_a_bounded_stretch_of_text():
    class Counted(bytearray):
        read = 0

        def __getitem__(self, span):
            part = super().__getitem__(span)
            self.read += len(part)
            return part

    for line in ("Line {}. ", "word{} "):
        text, repeats, costs = Counted(), Repeats(4), []
        for number in range(3000):
            text += line.format(number).encode()
            before = text.read
            assert repeats.find(text) is None
            repeats.open_from(text, len(text))
            costs.append(text.read - before)
        assert max(costs) < 2000 < len(text) / 10
