"""Rules that judge text, on backends that lack logprobs, prefill or both."""

import asyncio
import json
from dataclasses import dataclass

import pytest
import tiktoken

import forkpoint as fp
from forkpoint.strategies import Ban, BestOf, Replace, Vote
from forkpoint.testing import END, ToyBackend, ToyModel, distance, outcomes, text_distribution
from tests.support.agents import WEATHER, call_chunks
from tests.support.helpers import constant, read, table, toy
from tests.support.http_server import Reply, event, eventually, streamed
from tests.support.simulated import FAITHFUL, Simulated, chunk, error

KINDS = {
    "both": ({}, None),
    "prefill": ({"max_logprobs": 0}, "redrawn"),
    "logprobs": ({"prefill": "ignore"}, "whole_reply"),
    "neither": ({"max_logprobs": 0, "prefill": "refuse"}, "whole_reply"),
}
NEITHER = {"model": "m", "dialect": {"name": "groq", "prefill": False, "known_sampler": True}}
TWO_STEPS = table({"": {"a": 0.5, "b": 0.3, "c": 0.2}, "a": {"x": 0.4, "y": 0.6}})


@dataclass(frozen=True)
class NoPair(fp.Rule):
    """A user's rule, which says nothing of what it needs."""

    def review(self, kept, run):
        return fp.Rewind(run.position - 1) if run.text.endswith(b" a b") else None


@dataclass(frozen=True)
class NoPairInWholeReplies(NoPair):
    needs = fp.Needs(prefill=True, fallback="whole_reply")


def story(text):
    """Twelve words, and a full stop."""
    if text.endswith(b"."):
        return {END: 1}
    return {".": 1} if text.count(b" ") == 12 else {" a": 0.2, " b": 0.3, " c": 0.5}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rule", [Ban(phrases="a b"), NoPairInWholeReplies()])
async def test_replies_are_whole_and_clean_streamed_or_not(serve, kind, rule):
    switches, code = KINDS[kind]
    _, llm = await serve(Simulated(ToyModel(story), **switches), dialect=FAITHFUL, strategy=rule)
    rewinds = 0
    for seed in range(8):
        result = await llm.generate("x", seed=seed)
        chunks, streamed_result = await read(llm.stream("x", seed=seed))
        assert "".join(chunks) == streamed_result.text == result.text
        assert "a b" not in result.text
        assert (len(result.text.split()), result.samples[0].finish_reason) == (12, "stop")
        if isinstance(rule, Ban):
            assert {"redrawn", "whole_reply"} & {*result.fidelity.codes} == {code} - {None}
        rewinds += result.usage.rewinds
    assert rewinds > 0


async def test_without_prefill_a_rule_that_declares_nothing_asks_again_unless_text_has_streamed():
    llm = toy(table({"": {" a": 1}, " a": {" b": 0.9, " c": 0.1}}), window=0, prefill=False)
    whole = await llm.generate("x", strategy=NoPair(), seed=0)
    assert (whole.text, whole.fidelity.codes) == (" a c", ("whole_reply",))
    chunks, cut = await read(llm.stream("x", strategy=NoPair(), seed=0))
    assert (chunks, cut.samples[0].finish_reason, cut.fidelity.codes) == ([" a"], "rejected", ("cut_short",))

    llm = toy(table({"": {" a b": 0.9, " c": 0.1}}), window=0, prefill=False)
    chunks, result = await read(llm.stream("x", strategy=NoPair(), seed=0))
    assert (chunks, result.fidelity.codes) == ([" c"], ("whole_reply",))


async def test_with_prefill_alone_the_match_is_drawn_again():
    # Each draw is "ax" one time in five. Nothing is excluded, so "ay" keeps its share.
    passing = 1 + 0.2 + 0.2**2
    expected = {("ay",): 0.3 * passing, ("b",): 0.3 * passing, ("c",): 0.2 * passing, ("",): 0.2**3}
    found = await text_distribution(ToyBackend(TWO_STEPS, window=0), Ban(phrases="ax", tries=3))
    assert distance(found, expected) < 1e-12


async def test_with_prefill_alone_what_came_before_the_match_stays():
    model = table({"": {"a": 0.5, "b": 0.5}, "a": {" x": 0.5, " y": 0.5}})
    found = await text_distribution(ToyBackend(model, window=0), Ban(phrases="x", tries=2))
    assert distance(found, {("b",): 0.5, ("a y",): 0.375, ("a",): 0.125}) < 1e-12


async def test_text_that_keeps_coming_is_drawn_again_from_further_back():
    model = table({"": {"A": 1}, "A": {" big": 0.9, " dog": 0.1}, "A big": {" cat": 1}})
    # Of five tries, the first three end in " cat" if " big" has come, and the last two draw that anew.
    found = await text_distribution(ToyBackend(model, window=0), Ban(phrases="cat", tries=5))
    assert distance(found, {("A dog",): 1 - 0.9**3, ("A big",): 0.9**3}) < 1e-12


@pytest.mark.parametrize("rule", [Ban(phrases="b"), NoPair()])
async def test_frequent_matches_do_not_use_up_the_tries_of_one_place(rule):
    llm = toy(constant({" a": 0.5, " b": 0.5}), window=0)
    for seed in range(5):
        result = await llm.generate("x", strategy=rule, max_tokens=60, seed=seed, max_requests=5000)
        assert result.samples[0].finish_reason == "length"


@pytest.mark.parametrize("settings", [{}, {"window": 0}, {"window": 0, "prefill": False}])
@pytest.mark.parametrize(
    "script", [["A", " cat", *["s and a cat"] * 4, "."], ["A", " cat", "alog of a", " dog"]]
)
async def test_a_cut_does_not_leave_the_start_of_a_word_that_is_banned(settings, script):
    stream = toy(ToyModel.script(*script), **settings).stream(
        "x", strategy=Ban(phrases=["cat", "a dog"], depth=0)
    )
    chunks, result = await read(stream)
    assert "".join(chunks) == result.text == "A"


@pytest.mark.parametrize("strategy", [Ban(phrases="cat"), Replace(find="cat", text="dog"), "diverse"])
async def test_without_prefill_inline_thinking_goes_on_beside_tools(serve, strategy):
    pieces = ["<think>", "Hm", "</think>", "It is", " warm."]
    _, llm = await serve(lambda _: streamed(*map(chunk, pieces), chunk(finish="stop")), **NEITHER)
    (sample,) = (await llm.generate("x", tools=[WEATHER], strategy=strategy, n=1, temperature=0.5)).samples
    assert (sample.reasoning, sample.text) == ("Hm", "It is warm.")


async def test_two_edits_in_one_chunk(serve):
    _, llm = await serve(lambda _: streamed(chunk("A cat and a dog.", finish="stop")), **NEITHER)
    strategy = [Replace(find="dog", text="DOG"), Replace(find="cat", text="CAT")]
    assert (await llm.generate("x", strategy=strategy)).text == "A CAT and a DOG."


@pytest.mark.parametrize("search", [Vote(width=9), BestOf(width=9, score=lambda text: -len(text))])
async def test_a_search_prefers_a_whole_reply_to_one_that_was_cut(search):
    llm = toy(table({"": {"1": 0.7, "22": 0.3}, "1": {" cat": 1}}), window=0, prefill=False)
    assert (await llm.generate("x", strategy=[search, Ban(phrases="cat", tries=1)], seed=0)).text == "22"


async def test_without_prefill_it_is_the_model_given_that_the_phrase_is_absent():
    model = table({"": {"a": 0.5, "b": 0.5}, "a": {" x": 0.5, " y": 0.5}})
    found = await text_distribution(ToyBackend(model, window=0, prefill=False), Ban(phrases="x", tries=4))
    passes = 1 - 0.25**4
    assert distance(found, {("b",): passes * 2 / 3, ("a y",): passes / 3, ("a",): 1 - passes}) < 1e-12


async def test_of_attempts_at_once_a_short_one_has_no_advantage():
    model = table({"": {"x": 0.5, "a": 0.25, "b": 0.25}, "b": {"b": 1}, "bb": {"b": 1}})
    found = await text_distribution(ToyBackend(model, window=0, prefill=False), Ban(phrases="x", tries=4))
    assert found[("a",)] == pytest.approx(found[("bbb",)])


@pytest.mark.parametrize("settings", [{}, {"window": 0}, {"window": 0, "prefill": False}])
@pytest.mark.parametrize("options", [{}, {"max_requests": 3}, {"max_tokens": 3}, {"stop": "!"}])
async def test_a_phrase_that_cannot_be_avoided_is_cut_off(settings, options):
    llm = toy(ToyModel.script("A", " big", " cat", "!"), **settings)
    chunks, result = await read(llm.stream("x", strategy=Ban(phrases="cat"), **options))
    assert "".join(chunks) == result.text
    assert "A big".startswith(result.text)
    assert result.samples[0].finish_reason in ("rejected", "budget" if "max_requests" in options else "")
    assert result.usage.requests <= 16
    assert not result.fidelity.exact


async def test_an_openai_client_is_told_that_the_reply_was_filtered():
    llm = toy(ToyModel.script("A", " cat"), window=0, prefill=False)
    llm.strategy = Ban(phrases="cat")
    reply = await llm.openai().chat.completions.create(
        model="toy", messages=[{"role": "user", "content": "x"}]
    )
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("A", "content_filter")


@pytest.mark.parametrize("prefill", [True, False])
async def test_greedy_text_is_drawn_again_at_temperature_one(prefill):
    model = table({"": {"A": 1}, "A": {" cat": 0.6, " dog": 0.4}})
    backend = ToyBackend(model, window=0, prefill=prefill)
    found = await text_distribution(backend, ["greedy", Ban(phrases="cat", tries=3)])
    assert distance(found, {("A dog",): 1 - 0.6**2, ("A",): 0.6**2}) < 1e-12
    async for _, result in outcomes(backend, ["greedy", Ban(phrases="cat", tries=3)]):
        assert "ignored_setting" in result.fidelity.codes


async def test_after_a_redraw_it_is_greedy_again():
    model = ToyModel(lambda text: {" a": 0.6, " b": 0.4} if text else {"Cat": 0.6, "Dog": 0.4})
    result = await toy(model, window=0).generate(
        "x", strategy=["greedy", Ban(phrases="cat")], max_tokens=40, seed=0
    )
    assert result.text.startswith("Dog")
    assert result.text.endswith(" a" * 32)


async def test_a_rule_that_has_what_it_needs_stays_exact_under_strict():
    llm = toy(constant({" a": 0.05, " b": 0.95}), window=0)
    result = await llm.generate("x", strategy=NoPair(), strict=True, prefill="", max_tokens=60, seed=1)
    assert result.usage.rewinds > 16
    assert result.fidelity.exact


async def test_attempts_run_at_once_and_are_closed_at_the_phrase(serve):
    simulated = Simulated(constant({" cat": 1}), token_seconds=0.001, first_token_seconds=0.05)
    server, llm = await serve(simulated, **NEITHER)
    result = await llm.generate("x", strategy=Ban(phrases="cat"), max_tokens=500)
    assert (result.usage.requests, server.most_streams >= 4) == (16, True)
    await eventually(lambda: server.open_streams == 0)
    assert simulated.drafted < 16 * 100


async def test_the_prompt_of_a_closed_attempt_is_booked_at_the_servers_count(serve):
    usage = {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 1}}
    replies = iter([streamed(chunk("cat"), chunk(" and")), streamed(chunk("dog", finish="stop"), usage)])
    _, llm = await serve(lambda request: next(replies), **NEITHER)
    assert (await llm.generate("x", strategy=Ban(phrases="cat"))).usage.prompt_tokens == 200


async def test_an_error_has_the_longest_clean_text_as_its_partial(serve):
    replies = iter([streamed(chunk("A big"), chunk(" cat"), chunk("."), chunk(finish="stop"))])
    _, llm = await serve(lambda request: next(replies, error(401, "revoked")), **NEITHER)
    with pytest.raises(fp.BackendError, match="revoked") as caught:
        await llm.generate("x", strategy=Ban(phrases="cat"))
    (sample,) = caught.value.partial.samples
    assert (sample.text, sample.finish_reason) == ("A big", "error")


async def test_a_deadline_ends_the_attempts(serve):
    _, llm = await serve(Simulated(constant({" a": 1}), token_seconds=0.01), **NEITHER)
    chunks, result = await read(llm.stream("x", strategy=Ban(phrases="cat"), deadline=0.3))
    assert "".join(chunks) == result.text != ""
    assert result.samples[0].finish_reason == "deadline"


async def test_the_trace_shows_every_attempt():
    llm = toy(ToyModel.script("A", " cat"), window=0, prefill=False)
    result = await llm.generate("x", strategy=Ban(phrases="cat", tries=3), trace=True)
    traces = [result.trace]
    for trace in traces:
        traces += trace.forks
    assert sum(token.text == " cat" for trace in traces for token in trace.tokens) == 3
    assert [bool(trace.tokens) for trace in traces if trace.sample == 0] == [True]


@pytest.mark.parametrize("prefill", [True, False])
async def test_a_call_that_follows_prose_goes_on_in_the_same_request(serve, prefill):
    reply = [chunk("Let"), chunk(" me look."), *call_chunks("get_weather"), chunk(finish="tool_calls")]
    settings = {"model": "m", "probe": False, "dialect": {"name": "groq", "prefill": prefill}}
    _, llm = await serve(lambda request: streamed(*reply), **settings)
    result = await llm.generate("x", tools=[WEATHER], strategy=Ban(phrases="cat"))
    (call,) = result.samples[0].tool_calls
    assert (result.text, json.loads(call.arguments)) == ("Let me look.", {"city": "Paris"})
    assert result.usage.requests == (2 if prefill else 1)  # with prefill, a first try looks for a call


@pytest.mark.parametrize(
    "pieces",
    [
        ["I saw the", " cat and the", " the", " end"],
        ["I saw the cat and the the end"],
        ["I saw th", "e cat and t", "he th", "e end"],
        list("I saw the cat and the the end"),
    ],
)
@pytest.mark.parametrize(
    ("count", "expected"), [(None, "I saw a cat and a a end"), (1, "I saw a cat and the the end")]
)
async def test_without_prefill_replace_edits_the_one_reply(serve, pieces, count, expected):
    _, llm = await serve(lambda request: streamed(*map(chunk, pieces), chunk(finish="stop")), **NEITHER)
    chunks, result = await read(llm.stream("x", strategy=Replace(find=" the", text=" a", count=count)))
    assert "".join(chunks) == result.text == expected
    assert (result.usage.requests, result.fidelity.codes) == (1, ("edited_text",))


async def test_an_edit_keeps_a_character_that_spans_tokens():
    llm = toy(ToyModel.script("a", b"b\xc3", b"\xa9", "c"), window=0, prefill=False)
    assert (await llm.generate("x", strategy=Replace(find="ab", text="X"))).text == "Xéc"


async def test_edited_text_streams_before_the_reply_ends(serve):
    may_end = asyncio.Event()

    async def body():
        for piece in ("One the", " two", " three"):
            yield event(chunk(piece))
        await may_end.wait()
        yield event(chunk(finish="stop"))

    _, llm = await serve(lambda request: Reply(body()), **NEITHER)
    text = ""
    async with asyncio.timeout(5):
        async for piece in llm.stream("x", strategy=Replace(find=" the", text=" a")):
            text += piece.text
            if "two" in text:
                may_end.set()
    assert text == "One a two three"


async def test_a_ban_judges_the_edited_text():
    model = table({"": {"big": 0.5, "red": 0.5}, "big": {" dog": 1}, "red": {" dog": 1}})
    strategy = [Replace(find="dog", text="cat"), Ban(phrases="big cat", tries=2)]
    found = await text_distribution(ToyBackend(model, window=0, prefill=False), strategy)
    assert distance(found, {("red cat",): 0.75, ("",): 0.25}) < 1e-12


@pytest.fixture
def token_ids(monkeypatch):
    """tiktoken knows one model, of a few words."""
    ids = {piece: 256 + index for index, piece in enumerate(["A", " cat", " Cat", "cat", " dog", " big"])}
    ranks = {bytes([byte]): byte for byte in range(256)} | {piece.encode(): id for piece, id in ids.items()}
    encoding = tiktoken.Encoding("words", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "encoding_for_model", {"known": encoding}.__getitem__)
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: encoding)
    return ids


MOSTLY_CAT = table({"": {"A": 1}, "A": {" cat": 0.7, " dog": 0.3}})


async def test_a_logit_bias_spares_the_tries_for_phrases_of_one_token(serve, token_ids):
    server, llm = await serve(
        Simulated(MOSTLY_CAT, token_ids=token_ids), model="known", dialect="openai", probe=False
    )
    ban = Ban(phrases=["cat", "big dog"])
    result = await llm.generate("x", strategy=ban, n=8, extra_body={"logit_bias": {"7": 1}})
    assert ({sample.text for sample in result.samples}, result.usage.requests) == ({"A dog"}, 8)
    assert result.fidelity.codes == ("whole_reply", "token_bias")
    # "cat" without a space may be the end of "bobcat", and " big" is harmless alone.
    assert server.bodies[0]["logit_bias"] == {
        "7": 1,
        str(token_ids[" cat"]): -100,
        str(token_ids[" Cat"]): -100,
    }


@pytest.mark.parametrize(
    ("model", "takes_bias", "options"),
    [("newer", True, {}), ("known", False, {}), ("known", True, {"tools": [WEATHER]})],
)
async def test_it_goes_without_a_bias_that_is_unsafe_or_refused(serve, token_ids, model, takes_bias, options):
    simulated = Simulated(MOSTLY_CAT, token_ids=token_ids, refuses_bias=not takes_bias)
    server, llm = await serve(simulated, model=model, dialect="openai", probe=False)
    result = await llm.generate("x", strategy=Ban(phrases="cat"), seed=0, **options)
    assert (result.text, result.fidelity.codes) == ("A dog", ("whole_reply",))
    assert sum("logit_bias" in body for body in server.bodies) == (0 if takes_bias else 1)


async def test_outside_a_stream_a_rule_that_declares_nothing_is_redrawn_from_further_back():
    model = table({"": {" a": 0.9, " c": 0.1}, " a": {" b": 1}})
    assert (await toy(model, window=0).generate("x", strategy=NoPair(), seed=0)).text == " c"
