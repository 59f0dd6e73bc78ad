"""What servers get wrong, on a simulated one that can be told to."""

import logging
import math

import pytest

import forkpoint as fp
from forkpoint.testing import END, ToyBackend, ToyModel, check_backend, distance, text_distribution
from tests.support.helpers import Avoid, Insert, RewindOnce, constant, read, table
from tests.support.http_server import Reply, streamed
from tests.support.simulated import FAITHFUL, UNPROBED, Simulated, chunk, entry, error

SMILE = [bytes([byte]) for byte in "😊".encode()]
WORDS = ToyModel.script("One", " two", " three", " four")


@pytest.mark.parametrize("quirks", [{}, {"echoes": True}, {"tempered": True}, {"max_logprobs": 5}])
async def test_conformance(serve, quirks):
    _, llm = await serve(Simulated(ToyModel.random(pieces="abcdefgh"), **quirks))
    await check_backend(llm.backend)


@pytest.mark.parametrize("dialect", [FAITHFUL, None], ids=["q known", "q unknown"])
@pytest.mark.slow
async def test_verified_drafts_follow_the_target_over_http(serve, dialect):
    model, strategy = (
        ToyModel.random(pieces="ab", seed=5),
        {"name": "entropy", "draws": 1, "temperature": 1.5},
    )
    _, llm = await serve(Simulated(model), dialect=dialect)
    texts = [
        sample.text
        for sample in (await llm.generate("x", strategy=strategy, n=600, max_tokens=2, seed=0)).samples
    ]
    expected = await text_distribution(ToyBackend(model), strategy, max_tokens=2)
    assert distance({(text,): texts.count(text) / len(texts) for text in set(texts)}, expected) < 0.05


async def test_n_samples_from_a_server_that_refuses_n(serve):
    server, llm = await serve(Simulated(WORDS))
    assert [sample.text for sample in (await llm.generate("x", n=4)).samples] == ["One two three four"] * 4
    _, *singles = server.bodies  # the first is the probe's
    assert len({body["seed"] for body in singles}) == len(singles) == 4


@pytest.mark.parametrize("prefill", ["ignore", "refuse"])
async def test_a_prefill_that_is_not_continued_is_an_error(serve, prefill):
    _, llm = await serve(Simulated(WORDS, prefill=prefill))
    with pytest.raises(
        fp.CapabilityError,
        match=r"entropy needs prefill.*do run here: ban, best_of, check, deepconf, diverse, greedy, ",
    ):
        await llm.generate("x", strategy="entropy")
    with pytest.raises(fp.CapabilityError, match="does not continue a prefill"):
        await llm.generate("x", prefill="One")
    assert "fallback" in (await llm.generate("x", strategy="diverse", n=2)).fidelity.codes


async def test_an_echoed_prefill_is_not_doubled(serve):
    _, llm = await serve(Simulated(WORDS, echoes=True), draft_length=1)
    assert (await llm.generate("x", prefill="One", strategy="entropy")).text == " two three four"


async def test_no_empty_assistant_message_is_sent(serve):
    server, llm = await serve(Simulated(WORDS), **UNPROBED)
    await llm.generate([{"role": "user", "content": "x"}, {"role": "assistant", "content": ""}])
    assert [message["role"] for message in server.bodies[0]["messages"]] == ["user"]


@pytest.mark.parametrize("trims", [False, True])
async def test_whitespace_in_a_prefill_is_kept_or_noted(serve, trims):
    model = ToyModel.script("Step 1.", "\n", "\n", " The", " end")
    _, llm = await serve(Simulated(model, trims=trims), draft_length=1)
    steered = await llm.generate("x", strategy="entropy")
    prefilled = await llm.generate("x", prefill="Step 1.\n\n")
    assert (steered.text, prefilled.text) == ("Step 1.\n\n The end", " The end")
    assert ("trimmed_whitespace" in prefilled.fidelity.codes) == trims
    assert "text_prefill" in steered.fidelity.codes


async def test_null_logprobs_from_the_start_are_an_error(serve):
    def handler(request):
        return streamed(chunk("Hi"), chunk(finish="stop"))

    _, llm = await serve(handler, model="m", dialect="generic")
    with pytest.raises(fp.CapabilityError, match="answers without logprobs"):
        await llm.generate("x", strategy="entropy")


@pytest.mark.parametrize("until", [0, 4])
async def test_null_logprobs_that_no_probe_saw_are_noted(serve, caplog, until):
    _, llm = await serve(Simulated(WORDS, logprobs_until=until), **UNPROBED)
    with caplog.at_level(logging.WARNING, "forkpoint"):
        result = await llm.generate("x", strategy="entropy")
    assert result.text == "One two three four"
    assert "no_logprobs" in result.fidelity.codes
    assert len(caplog.records) == 1


async def test_plain_sampling_runs_where_logprobs_are_refused(serve):
    _, llm = await serve(Simulated(WORDS, max_logprobs=0))
    sample = (await llm.generate("x")).samples[0]
    assert (sample.text, sample.tokens[0].logprob) == ("One two three four", None)


@pytest.mark.parametrize("spelling", ["bytes", "replacement", "escape", "empty"])
@pytest.mark.parametrize("rules", [["entropy"], [RewindOnce(4, to=3)], [RewindOnce(6, to=2), "entropy"]])
@pytest.mark.parametrize("draft_length", [None, 2])
async def test_a_character_of_four_tokens(serve, spelling, rules, draft_length):
    simulated = Simulated(ToyModel.script("a", *SMILE, "b", *SMILE, *SMILE), spelling=spelling)
    server, llm = await serve(simulated, draft_length=draft_length, **UNPROBED)
    chunks, result = await read(llm.stream("x", strategy=rules))
    assert "".join(chunks) == result.text == "a😊b😊😊"
    assert len(result.samples[0].tokens) == 15
    assert all(result.text.startswith(body["messages"][-1]["content"].lstrip("x")) for body in server.bodies)


async def test_a_server_whose_text_is_broken_up_too(serve):
    parts = [{**entry("\ufffd"), "bytes": list(byte), "top_logprobs": []} for byte in SMILE]
    _, llm = await serve(
        lambda _: streamed(*(chunk("\ufffd", [it]) for it in parts), chunk(finish="stop")), **UNPROBED
    )
    assert (await llm.generate("x")).text == "😊"


async def test_part_of_a_character_is_never_drawn_here(serve):
    model = table({"": {"a": 0.6, SMILE[0]: 0.3, "b": 0.1}})
    _, llm = await serve(Simulated(model), **UNPROBED)
    result = await llm.generate("x", strategy=[Avoid("a"), "greedy"])
    assert (result.text, "split_character" in result.fidelity.codes) == ("b", True)


async def test_a_sampled_token_that_is_missing_from_an_unsorted_list(serve):
    odd = entry("z", -9999.0, {"b": -2.0, "a": -0.2, "never": -9999.0})
    _, llm = await serve(lambda _: streamed(chunk("z", [odd]), chunk(finish="length")), **UNPROBED)
    plain = await llm.generate("x", max_tokens=1, top_logprobs=5)
    (token,) = plain.samples[0].tokens
    assert (token.text, token.logprob) == ("z", None)
    assert [(it.text, logprob) for it, logprob in token.top_logprobs] == [("a", -0.2), ("b", -2.0)]
    assert "9999" not in plain.to_chat_completion().model_dump_json(exclude={"id", "created"})

    (steered,) = (await llm.generate("x", strategy="entropy", max_tokens=1, seed=0)).samples[0].tokens
    assert (steered.text, steered.logprob) == ("a", -0.2)
    assert math.isfinite(steered.behavior_logprob)


async def test_two_entries_in_one_chunk_and_stop_text_across_them(serve):
    events = [
        chunk("Hi E", [entry("Hi", -1), entry(" E", -2)]),
        chunk("ND!", [entry("ND", -3), entry("!", -4)]),
    ]
    _, llm = await serve(lambda _: streamed(*events, chunk(finish="stop")), **UNPROBED)
    chunks, result = await read(llm.stream("x", stop="END"))
    assert chunks == ["Hi", " "]
    assert [(it.text, it.logprob) for it in result.samples[0].tokens] == [("Hi", -1), (" ", -2), ("", -3)]


THOUGHTS, ANSWER = [f" t{i}" for i in range(10)], ["4", "2"]


def reasoning_streamed(request):
    thinking = [chunk(entries=[entry(it)], reasoning_content=it) for it in THOUGHTS]
    return streamed(*thinking, *(chunk(it, [entry(it)]) for it in ANSWER), chunk(finish="length"))


def reasoning_in_one_body(request):
    message = {"content": "".join(ANSWER), "reasoning": "".join(THOUGHTS)}
    logprobs = {"content": [entry(it) for it in THOUGHTS + ANSWER]}
    return Reply({"choices": [{"message": message, "logprobs": logprobs, "finish_reason": "length"}]})


@pytest.mark.parametrize("handler", [reasoning_streamed, reasoning_in_one_body])
async def test_reasoning_and_answer_come_apart(serve, handler):
    _, llm = await serve(handler, **UNPROBED)
    result = await llm.generate("x", max_tokens=12)
    sample = result.samples[0]
    assert (sample.reasoning, sample.text) == ("".join(THOUGHTS), "42")
    expected = [(it, "reasoning", -0.1) for it in THOUGHTS] + [(it, "answer", -0.1) for it in ANSWER]
    assert [(it.text, it.channel, it.logprob) for it in sample.tokens] == expected
    assert len(result.to_chat_completion().choices[0].logprobs.content) == 2


async def test_tags_that_the_server_took_out_do_not_shift_the_tokens(serve):
    events = [
        chunk(entries=[entry("<think>")]),
        chunk(entries=[entry("hm", -1)], reasoning_content="hm"),
        chunk(entries=[entry("</think>")]),
        chunk("4", [entry("4", -2)]),
    ]
    _, llm = await serve(lambda _: streamed(*events, chunk(finish="stop")), **UNPROBED)
    tokens = (await llm.generate("x")).samples[0].tokens
    assert [(it.text, it.channel, it.logprob) for it in tokens if it.text] == [
        ("hm", "reasoning", -1),
        ("4", "answer", -2),
    ]


async def test_a_forced_word_stays_in_the_one_thinking_block(serve):
    def handler(request):
        sent = request.body["messages"][-1]["content"]
        rest = {"<think>\nFirst,": " a", "<think>\nFirst, aWait": " b"}[sent]
        thought = chunk(entries=[entry(rest)], reasoning_content=rest)
        return streamed(thought, chunk("4", [entry("4")]), chunk(finish="stop"))

    _, llm = await serve(handler, **UNPROBED)
    sample = (await llm.generate("x", prefill="<think>\nFirst,", strategy=Insert("Wait", at=1))).samples[0]
    assert (sample.reasoning, sample.text) == (" aWait b", "4")


async def test_logprobs_after_temperature_are_detected_and_kept_apart(serve):
    server, llm = await serve(Simulated(constant({"a": 0.75, "b": 0.25}), tempered=True), dialect=FAITHFUL)
    cooled = (await llm.generate("x", temperature=0.5, max_tokens=20)).samples[0].tokens
    assert {it.logprob for it in cooled} == {None}
    assert all(math.exp(it.behavior_logprob) == pytest.approx({"a": 0.9, "b": 0.1}[it.text]) for it in cooled)

    steered = (await llm.generate("x", strategy="entropy", max_tokens=20)).samples[0].tokens
    assert all(math.exp(it.logprob) == pytest.approx({"a": 0.75, "b": 0.25}[it.text]) for it in steered)
    assert server.bodies[-1]["temperature"] == 1


async def test_an_ending_without_logprobs_is_noted_when_steering(serve):
    _, llm = await serve(Simulated(WORDS, lists_end=False), **UNPROBED)
    assert (await llm.generate("x")).fidelity.exact
    assert "unverified_end" in (await llm.generate("x", strategy="entropy")).fidelity.codes


async def test_an_ending_can_be_drawn_from_the_window(serve):
    _, llm = await serve(Simulated(constant({"a": 0.9, END: 0.1})), **UNPROBED)
    sample = (await llm.generate("x", strategy="creative")).samples[0]
    assert (sample.text, sample.finish_reason) == ("", "stop")


async def test_a_server_with_its_own_sampler_defaults_is_not_called_exact(serve):
    _, llm = await serve(Simulated(WORDS))
    assert (await llm.generate("x")).fidelity.codes == ("unknown_sampler",)


async def test_a_setting_that_the_server_lacks_is_applied_here(serve):
    server, llm = await serve(Simulated(constant({"a": 0.4, "b": 0.35, "c": 0.25})))
    assert set((await llm.generate("x", top_k=2, max_tokens=40, seed=0)).text) == {"a", "b"}
    assert not any("top_k" in body for body in server.bodies)


async def test_a_content_filter_is_the_finish_reason(serve):
    _, llm = await serve(lambda _: streamed(chunk("Hi"), chunk(finish="content_filter")), **UNPROBED)
    sample = (await llm.generate("x")).samples[0]
    assert (sample.text, sample.finish_reason) == ("Hi", "content_filter")


async def test_text_backends_give_no_training_records(serve):
    _, llm = await serve(Simulated(WORDS))
    with pytest.raises(fp.CapabilityError, match="no token ids"):
        (await llm.generate("x")).to_experiences()


async def test_emulated_prefill_gives_diverse(serve):
    server, llm = await serve(
        Simulated(ToyModel.random(pieces="abcdef")), dialect="openai", emulate_prefill=True
    )
    result = await llm.generate("x", strategy="diverse", n=4, max_tokens=5)
    assert len({sample.text[0] for sample in result.samples}) == 4
    assert [len(sample.text) for sample in result.samples] == [5] * 4
    assert "emulated_prefill" in result.fidelity.codes
    assert {body["messages"][-1]["role"] for body in server.bodies} == {"user"}
    with pytest.raises(fp.CapabilityError, match="entropy needs prefill"):
        await llm.generate("x", strategy="entropy")


async def test_an_emulated_opening_is_checked(serve):
    simulated = Simulated(WORDS, obeys_opening=False)
    _, llm = await serve(simulated, dialect="openai", emulate_prefill=True, max_retries=1)
    with pytest.raises(fp.BackendError, match="did not open its reply with 'Two'"):
        await llm.generate("x", prefill="Two")


async def test_extra_body_passes_through_but_cannot_change_the_sampler(serve):
    server, llm = await serve(Simulated(WORDS), **UNPROBED)
    await llm.generate("x", extra_body={"user": "u"}, chat_template_kwargs={"enable_thinking": False})
    assert (server.bodies[0]["user"], server.bodies[0]["chat_template_kwargs"]) == (
        "u",
        {"enable_thinking": False},
    )
    with pytest.raises(fp.ConfigError, match="extra_body cannot set 'temperature'"):
        await llm.generate("x", extra_body={"temperature": 2})


async def test_a_full_context_midway_ends_the_sample(serve):
    simulated = Simulated(constant({"a": 1}))

    def handler(request):
        full = len(request.body["messages"][-1]["content"]) > 5
        return error(400, "This model's maximum context length is 16 tokens") if full else simulated(request)

    _, llm = await serve(handler, draft_length=3, **UNPROBED)
    sample = (await llm.generate("x", strategy="entropy")).samples[0]
    assert (sample.text, sample.finish_reason) == ("aaaaaa", "length")


async def test_a_split_character_that_the_rules_want_is_asked_for_again(serve):
    simulated, requests = Simulated(ToyModel.script(*SMILE)), []

    def handler(request):  # the first draft takes the unlikely whole token
        requests.append(request)
        top = [{"token": "\ufffd", "logprob": -0.1}, {"token": "a", "logprob": -2.4}]
        unlucky = streamed(chunk("a", [{**entry("a", -2.4), "top_logprobs": top}]), chunk(finish="length"))
        return simulated(request) if len(requests) > 1 else unlucky

    _, llm = await serve(handler, **UNPROBED)
    assert (await llm.generate("x", strategy=["entropy", "greedy"])).text == "😊"


async def test_the_space_before_a_character_that_was_cut_off_is_not_a_token(serve):
    replies = [
        streamed(chunk("a", [entry("a")]), chunk(" ", [entry(" \ufffd")]), chunk(finish="length")),
        streamed(chunk(" 😊", [entry(" \ufffd"), entry("\ufffd")]), chunk(finish="stop")),
    ]
    server, llm = await serve(lambda _: replies.pop(0), draft_length=2, **UNPROBED)
    assert (await llm.generate("x", strategy=["entropy", "greedy"])).text == "a 😊"
    assert server.bodies[1]["messages"][-1]["content"] == "a"


async def test_long_reasoning_is_read_to_its_end_before_steering_begins(serve):
    def handler(request):
        thoughts = [chunk(entries=[entry("t")], reasoning_content="t")] * 200
        events = [*thoughts, chunk("4", [entry("4", 0.0)])][: request.body["max_tokens"]]
        return streamed(*events, chunk(finish="stop" if len(events) > 200 else "length"))

    _, llm = await serve(handler, **UNPROBED)
    result = await llm.generate("x", strategy="entropy")
    assert (result.samples[0].reasoning, result.text) == ("t" * 200, "4")
    assert "unsteered_reasoning" in result.fidelity.codes

    _, llm = await serve(handler, draft_length=8, **UNPROBED)
    with pytest.raises(fp.CapabilityError, match="Unset draft_length"):
        await llm.generate("x", strategy="entropy")


async def test_usage_counts_tokens_not_chunks(serve):
    usage = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 9}}
    _, llm = await serve(
        lambda _: streamed(chunk("Several tokens at once"), chunk(finish="stop"), usage), **UNPROBED
    )
    counted = (await llm.generate("x")).usage
    assert (counted.kept_tokens, counted.discarded_tokens) == (9, 0)


async def test_a_server_side_constraint_that_steering_would_undo_is_noted(serve):
    _, llm = await serve(Simulated(WORDS), **UNPROBED)
    assert (await llm.generate("x", extra_body={"logit_bias": {}})).fidelity.exact
    assert (
        "ignored_setting"
        in (await llm.generate("x", strategy="entropy", extra_body={"logit_bias": {}})).fidelity.codes
    )


async def test_a_server_side_bias_is_noted_once_a_greedy_ban_draws_from_the_window(serve):
    _, llm = await serve(Simulated(constant({"a": 0.6, "b": 0.4})), **UNPROBED)
    options = {"max_tokens": 1, "temperature": 0, "extra_body": {"logit_bias": {}}}
    idle = await llm.generate("x", strategy={"name": "ban", "phrases": ["z"]}, **options)
    assert (idle.text, idle.fidelity.exact) == ("a", True)
    banned = await llm.generate("x", strategy={"name": "ban", "phrases": ["a"]}, **options)
    assert (banned.text, banned.fidelity.codes) == ("b", ("ignored_setting",))


@pytest.mark.parametrize("spelling", ["bytes", "replacement", "escape", "empty"])
async def test_a_rule_can_undo_a_split_character(serve, spelling):
    rows = {b"": {b"\xc3": 0.9, "x": 0.1}, b"\xc3": {b"\xa9": 1}}
    _, llm = await serve(
        Simulated(ToyModel(lambda text: rows.get(text, {END: 1})), spelling=spelling), **UNPROBED
    )
    assert (await llm.generate("x", strategy=[Avoid("é"), "greedy"], max_tokens=8)).text == "x"


async def test_extra_body_that_cannot_be_sent(serve):
    _, llm = await serve(Simulated(WORDS), **UNPROBED)
    for value in ("\ud800", object()):
        with pytest.raises(fp.ConfigError, match="plain JSON"):
            await llm.generate("x", extra_body={"x": value})


@pytest.mark.parametrize("pieces", [["a", r"\xff", "b"], ["a", r"\xff"], [r"'\xe4\xbd", *SMILE, r"\xf0"]])
@pytest.mark.parametrize("streams", [True, False])
async def test_a_token_that_only_looks_like_an_escape_is_kept(serve, pieces, streams):
    dialect = {**UNPROBED["dialect"], "streams_logprobs": streams}
    _, llm = await serve(Simulated(ToyModel.script(*pieces)), **{**UNPROBED, "dialect": dialect})
    result = await llm.generate("x", max_tokens=len(pieces), top_logprobs=1)
    expected = [piece.encode() if isinstance(piece, str) else piece for piece in pieces]
    assert [token.bytes for token in result.samples[0].tokens] == expected
    assert result.text == b"".join(expected).decode()
