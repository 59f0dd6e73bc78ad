"""`choose`, against probabilities that are worked out by hand or by enumeration."""

import json
import math
import re
import subprocess
import sys

import pytest

import forkpoint as fp
from forkpoint.backends.local import LocalBackend
from forkpoint.testing import END, ToyModel
from tests.families.table import TABLE
from tests.support.helpers import table, toy
from tests.support.simulated import Simulated
from tests.support.tinker_server import KEY, TinkerService, tinker_server
from tests.support.tiny_models import byte_tokenizer, fresh_logprobs, tiny_model

OPTIONS = ["Yes", "No", "Not sure"]
DOUBTER = table(
    {"": {" Yes": 0.5, "yes": 0.1, " No": 0.2, " Not": 0.1, "Hmm": 0.1}, " Not": {" sure": 0.5, " so": 0.5}}
)


async def test_spellings_are_summed_and_paths_multiplied():
    result = await toy(DOUBTER).choose("x", OPTIONS)
    assert list(result.probabilities.values()) == pytest.approx([0.6 / 0.85, 0.2 / 0.85, 0.05 / 0.85])
    assert (result.choice, result.coverage, result.fidelity.exact) == ("Yes", pytest.approx(0.85), True)
    assert result.usage.requests == 3


@pytest.mark.parametrize("seed", range(5))
async def test_it_equals_the_enumerated_probabilities(seed):
    """The last piece of each option ends no longer word, so that no token can go on past one."""
    options = ["ab", "ab!", "abb?", "ba!"]
    model = ToyModel.random(["a", "b", "ab", " ", "!", "b?"], seed=seed)
    expected = dict.fromkeys(options, 0.0)
    replies = [(b"", 1.0)]
    for length in range(1, 6):
        steps = [(text, probability, model.step(text)) for text, probability in replies]
        replies = []
        for text, so_far, step in steps:
            for token, probability in zip(step.tokens, so_far * step.probabilities, strict=True):
                found = re.match(rb" ?(ab!|abb\?|ba!|ab\b)", text + token.bytes)
                if not (token.is_end or length == 5):
                    replies.append((text + token.bytes, probability))
                elif found:
                    expected[found[1].decode()] += probability
    result = await toy(model).choose("x", options)
    assert {
        option: share * result.coverage for option, share in result.probabilities.items()
    } == pytest.approx(expected)
    assert result.fidelity.exact


@pytest.mark.parametrize(
    ("rows", "options", "mass"),
    [
        (
            {"": {"1": 0.8, "2": 0.2}, "1": {"0": 0.25, "1": 0.25, ".": 0.5}},
            ["1", "10", "2"],
            [0.4, 0.2, 0.2],
        ),
        ({"": {"Yes.": 0.5, "Yesterday": 0.3, "n": 0.2}, "n": {"o": 1}}, ["yes", "no"], [0.5, 0.2]),
        ({"": {"a": 0.7, "A": 0.3}}, ["a", "A"], [0.7, 0.3]),
        ({"": {"是": 0.6, "否": 0.4}, "是": {"的": 0.5, "吧": 0.5}}, ["是", "是的", "否"], [0.3, 0.3, 0.4]),
        (
            {"": {"New York": 1}, "New York": {" C": 0.5, END: 0.5}, "New York C": {"ity": 0.6, "ar": 0.4}},
            ["New York", "New York City"],
            [0.7, 0.3],
        ),
    ],
)
async def test_an_option_ends_where_a_word_does(rows, options, mass):
    result = await toy(table(rows)).choose("x", options)
    assert [share * result.coverage for share in result.probabilities.values()] == pytest.approx(mass)


async def test_listed_first_tokens_take_one_request():
    model = table({"": {"yes": 0.6, "no": 0.399, "y": 0.001}, "y": {"es": 1}})
    result = await toy(model, window=5).choose("x", ["yes", "no"])
    assert (result.usage.requests, result.fidelity.codes) == (1, ("partial_window",))
    exact = await toy(model, window=5).choose("x", ["yes", "no"], strict=True)
    assert exact.probabilities["yes"] == pytest.approx(0.601)


async def test_an_unlisted_option_is_bounded_and_noted():
    llm = toy(table({"": {"a": 0.7, "b": 0.2, "c": 0.06, "d": 0.04}}), window=2)
    result = await llm.choose("x", ["a", "d"])
    assert (result.coverage, result.probabilities["d"]) == pytest.approx((0.7, 0.1 / 0.8))
    assert "'d' was not among" in result.fidelity.notes[0].message
    with pytest.raises(fp.CapabilityError, match="partial_window"):
        await llm.choose("x", ["a", "d"], strict=True)


async def test_an_unlisted_option_is_scored_where_the_backend_can():
    model = tiny_model()
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained("tokenizer")
    ids = tokenizer.encode("x")

    def probability(text):
        added = tokenizer.encode(text)
        return math.exp(fresh_logprobs(model, ids + added)[range(len(added)), added].sum())

    with tinker_server(TinkerService({"tiny": model})) as url:
        async with fp.connect(
            "tinker:tiny", api_key=KEY, base_url=url, tokenizer="tokenizer", max_logprobs=1
        ) as llm:
            result = await llm.choose(None, ["1", "23"], raw="x")
    mass = [probability(option) + probability(" " + option) for option in ("1", "23")]
    assert [share * result.coverage for share in result.probabilities.values()] == pytest.approx(
        mass, rel=1e-3
    )


async def test_without_prefill_a_token_counts_for_the_only_option_that_it_begins():
    result = await toy(DOUBTER, prefill=False).choose("x", OPTIONS)
    assert list(result.probabilities.values()) == pytest.approx([0.6 / 0.9, 0.2 / 0.9, 0.1 / 0.9])
    assert (result.usage.requests, result.fidelity.codes) == (1, ("partial_window",))


@pytest.mark.parametrize("settings", [{"window": 0}, {"prefill": False}])
async def test_where_logprobs_cannot_settle_it_samples_are_counted(settings):
    model = table({"": {"plan": 0.9, "Say **plan b**": 0.05, "No": 0.05}, "plan": {" a": 0.75, " b": 0.25}})
    result = await toy(model, **settings).choose("x", ["plan a", "plan b"], n=400, seed=0)
    assert result.probabilities["plan a"] == pytest.approx(0.675 / 0.95, abs=0.06)
    assert (result.coverage, result.fidelity.codes) == (pytest.approx(0.95, abs=0.03), ("fallback",))
    assert result.usage.requests >= 400


async def test_on_a_chat_api(serve):
    _, llm = await serve(Simulated(DOUBTER))
    assert (await llm.choose("x", OPTIONS)).coverage == pytest.approx(0.85)


@pytest.mark.parametrize("row", [row for row in TABLE if row.closing], ids=lambda row: row.family)
@pytest.mark.slow
async def test_a_model_that_thinks_is_taken_past_its_thinking(row):
    backend = LocalBackend(*row.build())
    opened = []
    open_cursor = backend.open

    async def spy(prompt, ledger):
        opened.append(await open_cursor(prompt, ledger))
        return opened[-1]

    backend.open = spy
    await fp.connect(backend).choose("Rain?", ["Yes", "No"], chat_template_kwargs=row.switches)
    await backend.aclose()
    assert opened[-1].format.thinking.is_closed_by(opened[-1].prompt_text)


@pytest.mark.parametrize(
    ("options", "keywords", "cause"),
    [
        ("ab", {}, "a list"),
        (["a"], {}, "two or more"),
        (["a", " a"], {}, "of its own"),
        (["a", 1], {}, "options"),
        (["a", "b"], {"strategy": "entropy"}, "option of choose"),
    ],
)
async def test_mistakes(options, keywords, cause):
    with pytest.raises(fp.ConfigError, match=cause):
        await toy(DOUBTER).choose("x", options, **keywords)


async def test_a_model_that_names_no_option_is_an_error():
    with pytest.raises(fp.CapabilityError, match="List them in the prompt"):
        await toy(DOUBTER).choose("x", ["left", "right"])


async def test_llamacpp_agrees_with_the_local_model(llama_url, local_backend):
    prompt = "Is 'I loved this film' positive, negative or not sure? Answer with one of those alone."
    options = ["positive", "negative", "not sure"]
    async with fp.connect(local_backend) as llm:
        local = await llm.choose(prompt, options)
    command = [
        sys.executable,
        "-m",
        "forkpoint",
        "choose",
        prompt,
        *options,
        "--backend",
        llama_url,
        "--json",
    ]
    remote = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert local.fidelity.exact
    assert remote["probabilities"] == pytest.approx(local.probabilities, abs=0.06)
    assert remote["coverage"] == pytest.approx(local.coverage, rel=0.3)
