import logging

import pytest
import tiktoken

from forkpoint.strategies import Ban, Diverse
from forkpoint.testing import END, ToyBackend, ToyModel, distance, text_distribution
from tests.support.helpers import Avoid, Insert, constant, table, toy
from tests.support.simulated import Simulated

ABC = constant({"a": 0.5, "b": 0.3, "c": 0.2})


async def texts(llm, **options):
    return [sample.text for sample in (await llm.generate("x", **options)).samples]


@pytest.mark.parametrize(("temperature", "weights"), [(1, (5, 3, 2)), (0.5, (25, 9, 4))])
async def test_first_tokens_are_drawn_without_replacement(temperature, weights):
    w, total = dict(zip("abc", weights, strict=True)), sum(weights)
    expected = {(x, y): w[x] / total * w[y] / (total - w[x]) for x in w for y in w if x != y}
    got = await text_distribution(ToyBackend(ABC), Diverse(temperature=temperature), n=2, max_tokens=1)
    assert distance(got, expected) < 1e-12


async def test_temperature_zero_takes_the_top_n():
    assert await texts(toy(ABC), strategy="diverse", n=2, temperature=0, max_tokens=3) == ["aaa", "baa"]


async def test_it_gives_eight_by_default_for_one_request_each_and_one_more():
    llm = toy(ToyModel.random(pieces="abcdefghijkl"))
    result = await llm.generate("x", strategy=Diverse(repetition_penalty=1), max_tokens=5)
    assert len({sample.text[0] for sample in result.samples}) == 8
    assert (result.usage.requests, result.usage.kept_tokens, result.fidelity.exact) == (9, 40, True)


async def test_the_rest_is_narrow_unless_a_rule_reshapes():
    backend, search = ToyBackend(ABC), Diverse(candidates=1)
    assert await text_distribution(backend, search, n=1, max_tokens=2) == {("aa",): 1}
    assert await text_distribution(backend, [search, Avoid("z")], n=1, max_tokens=2) == {("aa",): 1}
    replaced = await text_distribution(backend, [search, "sample"], n=1, max_tokens=2)
    assert distance(replaced, {("aa",): 0.5, ("ab",): 0.3, ("ac",): 0.2}) < 1e-12


async def test_it_composes_with_entropy():
    result = await toy(ABC).generate("x", strategy=["diverse", "entropy"], n=3, max_tokens=2)
    assert {sample.text[0] for sample in result.samples} == set("abc")
    assert all(sample.tokens[1].labels == {"regime": "adaptive"} for sample in result.samples)


async def test_the_prefill_is_continued_and_left_out():
    model = table({"Once": {" upon": 0.6, " more": 0.4}})
    assert await texts(toy(model), strategy="diverse", n=2, prefill="Once", temperature=0) == [
        " upon",
        " more",
    ]


async def test_too_few_candidates_fork_again_and_end_of_text_is_skipped():
    llm = toy(constant({END: 0.5, "a": 0.3, "b": 0.2}))
    got = await texts(llm, strategy="diverse", n=5, temperature=0)
    assert sorted(got) == ["aaa", "aab", "ab", "ba", "bb"]


async def test_n_samples_come_back_even_if_they_cannot_differ():
    result = await toy(ToyModel.script("a")).generate("x", strategy="diverse", n=3)
    assert [sample.text for sample in result.samples] == ["a"] * 3
    assert "fallback" in result.fidelity.codes


async def test_a_first_token_that_a_rule_takes_back_is_not_an_opening():
    got = await texts(toy(ABC), strategy=["diverse", Avoid("a")], n=2, temperature=0, max_tokens=1)
    assert got == ["b", "c"]


async def test_an_opening_that_a_ban_takes_back_a_token_later_is_replaced():
    """Only the next token shows that "The" is a whole word."""
    openings = {"The": 0.6, "A": 0.3, "One": 0.1}
    llm = toy(table({"": openings} | {opening: {" cat": 0.6, " dog": 0.4} for opening in openings}))
    got = await texts(llm, strategy=["diverse", Ban(phrases="the")], n=2, temperature=0)
    assert got == ["One cat", "A cat"]


async def test_without_logprobs_it_keeps_new_openings():
    backend = ToyBackend(table({"": {"a": 0.75, "b": 0.25}}), window=0)
    found = await text_distribution(backend, {"name": "diverse", "tries": 2}, n=2)
    # The second sample has its own draw, and the two that are to spare.
    expected = {
        ("a", "a"): 0.75**4,
        ("a", "b"): 0.75 - 0.75**4,
        ("b", "b"): 0.25**4,
        ("b", "a"): 0.25 - 0.25**4,
    }
    assert distance(found, expected) < 1e-12


async def test_openings_that_run_out_are_noted_and_logged_once(caplog):
    llm = toy(ABC, window=0)
    with caplog.at_level(logging.WARNING, "forkpoint"):
        result = await llm.generate("x", strategy="diverse", max_tokens=6, seed=0)
        await llm.generate("x", strategy="diverse", max_tokens=1)
    assert [len(sample.text) for sample in result.samples] == [6] * 8
    assert (result.fidelity.codes, result.usage.requests) == (("redrawn", "fallback"), 64)
    assert len(caplog.records) == 1


def peaked(text):
    """Nearly always opens with "The"."""
    openings = {"The": 0.9, "A": 0.09, "One": 0.009, "My": 0.001}
    return {END: 1} if text.endswith(b".") else {" end.": 1} if text else openings


async def test_on_openai_a_bias_gives_each_later_sample_a_new_opening(serve, monkeypatch):
    ids = {"The": 300, "A": 65, "One": 301, "My": 302}
    ranks = {text.encode(): id for text, id in ids.items()}
    encoding = tiktoken.Encoding("words", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "encoding_for_model", lambda model: encoding)
    server, llm = await serve(
        Simulated(ToyModel(peaked), n="honour", token_ids=ids), model="m", dialect="openai", probe=False
    )
    stream = llm.stream("x", strategy="diverse", n=4, seed=0)
    streamed = [""] * 4
    async for chunk in stream:
        streamed[chunk.index] += chunk.text
    assert streamed == [sample.text for sample in stream.result.samples]
    assert sorted(streamed) == ["A end.", "My end.", "One end.", "The end."]
    assert (server.bodies[0]["n"], len(server.bodies) <= 4) == (4, True)
    assert stream.result.fidelity.codes == ("redrawn", "token_bias")
    assert all(body["messages"] == [{"role": "user", "content": "x"}] for body in server.bodies)


@pytest.mark.parametrize("prefill", [True, False])
async def test_new_openings_beside_a_ban(prefill):
    rows = {"": {"a": 1, "b": 1, "c": 1}} | {opening: {" cat": 1, " dog": 1} for opening in "abc"}
    llm = toy(table(rows), window=0, prefill=prefill)
    for seed in range(10):
        result = await llm.generate("x", strategy=["diverse", Ban(phrases="cat")], n=2, seed=seed)
        first, second = (sample.text for sample in result.samples)
        assert first[1:] == second[1:] == " dog"
        assert first != second or "fallback" in result.fidelity.codes


async def test_the_opening_is_that_of_the_answer():
    def thinker(text):
        script = {
            b"": "<",
            b"<": "think>",
            b"<think>": "Hm",
            b"<think>Hm": "</think>",
            b"<think>Hm</think>": "\n",
        }
        return {script[text]: 1} if text in script else {"a": 1, "b": 1} if text.endswith(b"\n") else {END: 1}

    result = await toy(ToyModel(thinker), window=0).generate("x", strategy="diverse", n=2, seed=0)
    assert sorted((sample.reasoning, sample.text) for sample in result.samples) == [("Hm", "a"), ("Hm", "b")]
    assert result.fidelity.codes == ("redrawn",)


async def test_an_opening_that_is_rewound_later_does_not_become_a_siblings():
    got = await texts(toy(ABC), strategy=["diverse", Avoid("aa"), "greedy"], n=2, temperature=0, max_tokens=2)
    assert got == ["ca", "ba"]


async def test_forced_text_comes_before_the_fork():
    assert await texts(toy(ABC), strategy=["diverse", Insert("X")], n=2, temperature=0, max_tokens=2) == [
        "Xa",
        "Xb",
    ]


async def test_the_fallback_keeps_the_settings_that_were_given():
    assert await texts(toy(ABC, window=0), strategy="diverse", n=3, top_k=1, max_tokens=6) == ["aaaaaa"] * 3
