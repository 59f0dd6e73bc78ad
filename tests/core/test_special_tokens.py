"""A special token has no text, yet a stop string or a rule may name it."""

import pytest

import forkpoint as fp
from forkpoint.backends import Backend, Cursor
from forkpoint.strategies import Ban, Replace
from forkpoint.testing import END, ToyModel
from tests.support.helpers import read, toy
from tests.support.http_server import streamed
from tests.support.simulated import UNPROBED, chunk, entry

START = "<|im_start|>"
SPECIAL = fp.Token(b"", 999, "special", name=START)


class Tokens(Backend):
    """Its model lists the given choices at each position, the likeliest first, and then ends."""

    def __init__(self, *choices):
        self.choices = choices

    async def capabilities(self, needs):
        return fp.Capabilities()

    async def open(self, prompt, ledger):
        choices = self.choices

        class Scripted(Cursor):
            async def fetch(self, ask):
                pieces = choices[self.position] if self.position < len(choices) else END
                pieces = [pieces] if isinstance(pieces, str) else pieces
                step = ToyModel(lambda _: {piece: 0.5**rank for rank, piece in enumerate(pieces)}).step()
                step.tokens = [SPECIAL if token.text == START else token for token in step.tokens]
                return step

            async def tokenize(self, text):
                return [fp.Token(text.encode(), 0)]

        return Scripted(None, None)


@pytest.mark.parametrize(
    ("pieces", "stop", "text", "length"),
    [
        (["fox", START, "owl"], START, "fox", 2),
        ([START, "owl"], START, "", 1),
        (["fox\n", START, "us", "er:", "owl"], f"\n{START}user", "fox", 4),
        (["fox\n", START, "us", "ed"], f"\n{START}user", "fox\nused", 5),
        (["f", START, "ox", "!"], ["fox", "<|other|>"], "", 3),
        (["fox", START, "owl"], ["start", "<|im_end|>"], "foxowl", 4),
        (["<think>", START, "</think>", "owl"], START, "owl", 5),
    ],
)
async def test_a_stop_string_that_names_one(pieces, stop, text, length):
    chunks, result = await read(fp.connect(Tokens(*pieces)).stream("x", stop=stop))
    assert ("".join(chunks), result.text, len(result.samples[0].tokens)) == (text, text, length)
    assert result.fidelity.exact


@pytest.mark.parametrize(
    ("rule", "text"),
    [(Ban(phrases=START), "abc"), (Replace(find=START, text="-"), "a-c"), (Ban(phrases="start"), "ac")],
)
async def test_a_rule_that_names_one(rule, text):
    assert (
        await fp.connect(Tokens("a", [START, "b"], "c")).generate("x", strategy=[rule, "greedy"])
    ).text == text


async def test_loop_guard_steps_out_of_a_run_of_them():
    result = await fp.connect(Tokens(*[[START, END]] * 100)).generate("x", strategy=["loop_guard", "greedy"])
    assert [token.is_end for token in result.samples[0].tokens] == [False] * 11 + [True]


async def test_a_chat_route_shows_one_only_in_its_logprobs(serve):
    reply = [chunk("fox", [entry("fox")]), chunk("", [entry(START)]), chunk("owl", [entry("owl")])]
    _, llm = await serve(lambda _: streamed(*reply, chunk(finish="stop")), **UNPROBED)
    assert (await llm.generate("x", stop=START)).text == "fox"

    result = await toy(ToyModel.script("fox"), window=0).generate("x", stop=START)
    assert result.fidelity.exact  # the toy backend gives ids, so it hides no token

    _, llm = await serve(lambda _: streamed(chunk("fox"), chunk("owl"), chunk(finish="stop")), **UNPROBED)
    assert (await llm.generate("x", stop=START)).fidelity.codes == ("unknown_format",)
