"""The ways in which a rule or a search could be passed over, each with its right result or its note."""

import asyncio
import copy
import math
from dataclasses import dataclass, replace

import pytest

import forkpoint as fp
from forkpoint.backends import Backend, Cursor
from forkpoint.strategies import Ban, BestOf, Replace
from forkpoint.testing import ToyBackend, ToyModel, distance, outcomes, text_distribution
from tests.support.helpers import Insert, constant, search, table, toy
from tests.support.http_server import streamed
from tests.support.quirky import QuirkyBackend
from tests.support.simulated import FAITHFUL, UNPROBED, Simulated, chunk, entry

FIVE = constant({"a": 0.4, "b": 0.3, "c": 0.15, "d": 0.14, "e": 0.01})
NO_PREFILL = {**UNPROBED, "dialect": {"name": "generic", **FAITHFUL, "prefill": False}}


@dataclass(frozen=True)
class NoDigits(fp.Rule):
    def exclude(self, step, run):
        return [token for token in step.tokens if token.text.isdigit()]


def quirky(model, **quirks):
    return fp.connect(QuirkyBackend(model, **quirks))


# Steps without logprobs, and narrow windows.


async def test_an_exclusion_sees_a_token_that_came_without_logprobs():
    backend = QuirkyBackend(table({"": {"a": 1}, "a": {"7": 0.9, "b": 0.1}}), unlisted_pieces=("7",))
    assert await text_distribution(backend, NoDigits()) == pytest.approx({("ab",): 1})


async def test_where_no_window_can_be_had_the_excluded_token_stands_with_a_note():
    result = await quirky(ToyModel.script("a", "7"), unlisted_positions=(1,)).generate(
        "x", strategy=NoDigits()
    )
    assert (result.text, set(result.fidelity.codes)) == ("a7", {"no_logprobs", "dead_end"})


async def test_a_force_that_names_its_ranks_still_runs_without_a_window_and_is_noted():
    @dataclass(frozen=True)
    class Stops(fp.Rule):
        at: int
        needs = fp.Needs(ranks=2, prefill=True)

        def force(self, step, run):
            return fp.Stop() if run.position == self.at or step.probabilities[0] < 0.5 else None

    llm = quirky(ToyModel.script(*"abc"), unlisted_positions=(1,))
    there, later = [await llm.generate("x", strategy=Stops(at)) for at in (1, 2)]
    assert (there.text, there.fidelity.codes) == ("a", ("no_logprobs",))
    assert (later.text, later.fidelity.codes) == ("ab", ("no_logprobs",))


@pytest.mark.parametrize(("window", "text", "codes"), [(fp.ALL, "", ()), (2, "", ("partial_window",))])
async def test_a_force_that_names_no_needs_gets_the_whole_window_or_a_note(window, text, codes):
    @dataclass(frozen=True)
    class StopsIfClose(fp.Rule):
        def force(self, step, run):
            return fp.Stop() if len(step.tokens) > 1 and step.probabilities[1] > 0.2 else None

    result = await toy(FIVE, window=window).generate("x", strategy=StopsIfClose(), max_tokens=1)
    assert (result.text, result.fidelity.codes) == (text, codes)


async def test_a_force_is_exact_on_a_narrow_window_only_if_it_declares_that_it_reads_none():
    class InsertsWithoutLooking(Insert):
        needs = fp.Needs(prefill=True)

    llm = toy(FIVE, window=1)
    rules = [InsertsWithoutLooking("x", at=1), Insert("x", at=1)]
    results = [await llm.generate("x", strategy=[rule, Ban(phrases="z")], max_tokens=3) for rule in rules]
    assert [result.fidelity.codes for result in results] == [(), ("partial_window",)]


async def test_an_entropy_that_exclude_reads_beside_an_unlisted_draft_is_noted():
    @dataclass(frozen=True)
    class Reads(fp.Rule):
        needs = fp.Needs(ranks=2, prefill=True)

        def exclude(self, step, run):
            return step.tokens[:1] if step.entropy > 99 else []

    runs = outcomes(ToyBackend(FIVE, window=2), Reads(), max_tokens=1)
    assert {result.text: result.fidelity.codes async for _, result in runs} == dict.fromkeys(
        "abcde", ("estimated_entropy",)
    )


@pytest.mark.parametrize("reshaping", [[], ["greedy"], ["typical"]])
async def test_exclude_and_force_run_once_a_step(reshaping):
    seen = []

    @dataclass(frozen=True)
    class Counts(fp.Rule):
        def exclude(self, step, run):
            seen.append(("exclude", run.position))
            return step.tokens[:1]

        def force(self, step, run):
            seen.append(("force", run.position))

    await toy(FIVE).generate("x", strategy=[Counts(), *reshaping], max_tokens=2)
    assert seen == [("exclude", 0), ("force", 0), ("exclude", 1), ("force", 1)]


@pytest.mark.parametrize(("ranks", "logprobs", "listed"), [(0, False, 0), (0, True, 1), (2, False, 2)])
async def test_the_toy_backend_lists_what_an_endpoint_does(serve, ranks, logprobs, listed):
    widths = []

    @dataclass(frozen=True)
    class Looks(fp.Rule):
        needs = fp.Needs(ranks=ranks)

        def force(self, step, run):
            widths.append(len(step.tokens))

    _, endpoint = await serve(Simulated(FIVE), **UNPROBED)
    for llm in (endpoint, toy(FIVE)):
        await llm.generate("x", strategy=Looks(), logprobs=logprobs, max_tokens=1)
    assert widths == [listed, listed]


# Tokens that are not drawn.


async def test_an_exclusion_breaks_off_inserted_text():
    result = await quirky(constant({"b": 1})).generate(
        "x", strategy=[Insert("a7a"), NoDigits()], max_tokens=3
    )
    assert (result.text, result.fidelity.codes) == ("abb", ("overruled",))


async def test_an_exclusion_sees_a_forced_token_that_is_not_listed():
    @dataclass(frozen=True)
    class Forces(fp.Rule):
        def force(self, step, run):
            return fp.Force(fp.Token(b"7"))

    assert (
        await toy(constant({"b": 1})).generate("x", strategy=[Forces(), NoDigits()], max_tokens=1)
    ).text == "b"


async def test_text_that_is_forced_inside_a_character_follows_it():
    model = ToyModel.script(b"\xc3", b"\xa9")
    assert (await toy(model).generate("x", strategy=Insert("!", at=1))).text == "é!"


async def test_a_search_cannot_choose_what_a_rule_excludes():
    async def choose_the_likeliest(root):
        step = await root.peek(2)
        root.choose(step.tokens[0], step)
        return [await root.extend()]

    llm = toy(table({"": {"7": 0.9, "b": 0.1}}))
    result = await llm.generate("x", strategy=[search(choose_the_likeliest), NoDigits()])
    assert (result.text, result.fidelity.codes) == ("b", ("overruled",))


async def test_a_peek_does_not_toss_a_rules_coin_twice():
    @dataclass(frozen=True)
    class MayStop(fp.Rule):
        def force(self, step, run):
            return fp.Stop() if run.rng.chance(0.5) else None

    async def peek_then_fork(root):
        await root.peek(1)
        return [await root.fork().extend()]

    got = await text_distribution(
        ToyBackend(constant({"a": 1})), [search(peek_then_fork), MayStop()], max_tokens=1
    )
    assert distance(got, {("",): 0.5, ("a",): 0.5}) < 1e-9


# Reasoning that comes apart.


@pytest.mark.parametrize("prefill", ["", "<think>"], ids=["cannot be resumed", "can be resumed"])
async def test_a_rule_on_text_cannot_read_reasoning_that_comes_apart(serve, prefill):
    thought = chunk(entries=[entry("delve")], reasoning_content="delve")
    _, llm = await serve(
        lambda _: streamed(thought, chunk("4", [entry("4")]), chunk(finish="stop")), **UNPROBED
    )
    assert (await llm.generate("x", prefill=prefill)).fidelity.exact
    result = await llm.generate("x", strategy=Ban(phrases="delve"), prefill=prefill)
    assert result.fidelity.codes == ("unsteered_reasoning",)

    streamed_reasoning = []

    async def read():
        stream = llm.stream("x", strategy=Ban(phrases="delve"), prefill=prefill, strict=True)
        async for part in stream:
            streamed_reasoning.append(part.reasoning)

    with pytest.raises(fp.CapabilityError, match="unsteered_reasoning"):
        await read()
    assert streamed_reasoning == []


# What a search reads.


async def test_tree_asks_for_the_logprobs_that_it_forks_by(serve):
    _, llm = await serve(Simulated(FIVE), **UNPROBED)
    result = await llm.generate("x", strategy="tree", n=5, max_tokens=4, logprobs=False)
    assert [sample.parent for sample in result.samples] == [None, 0, 0, 0, 0]


@pytest.mark.parametrize(("strategy", "is_noted"), [("tree", True), ("best_of", True), ("vote", False)])
async def test_logprobs_that_a_search_reads_and_the_server_has_tempered(serve, strategy, is_noted):
    dialect = {"name": "generic", **FAITHFUL, "logprobs": "tempered"}
    _, llm = await serve(Simulated(FIVE, tempered=True), **{**UNPROBED, "dialect": dialect})
    result = await llm.generate("x", strategy=strategy, n=2, max_tokens=3, temperature=0.7)
    assert ("no_logprobs" in result.fidelity.codes) == is_noted


@pytest.mark.parametrize(
    ("window", "ranks", "reads", "codes"),
    [
        (2, 2, False, ()),
        (2, 2, True, ("estimated_entropy",)),
        (2, 3, False, ("partial_window",)),
        (5, 5, True, ()),
    ],
)
async def test_what_a_search_reads_in_a_window(window, ranks, reads, codes):
    async def peek(root):
        step = await root.peek(ranks)
        root.details["entropy"] = step.entropy if reads else None
        root.choose(step.tokens[0], step)
        return [root]

    llm = toy(FIVE, window=window)
    assert (await llm.generate("x", strategy=search(peek), max_tokens=1, trace=True)).fidelity.codes == codes


@pytest.mark.parametrize("place", [0, 1])
async def test_a_fork_keeps_a_rules_state_wherever_the_rule_then_stands(place):
    async def add_a_rule(root):
        await root.extend(2)
        rules = list(root.rules)
        rules.insert(place, Ban(phrases="z"))
        return [await root.fork(rules).extend()]

    strategy = [search(add_a_rule), Replace(find="a", text="B", count=1)]
    assert (await toy(constant({"a": 1})).generate("x", strategy=strategy, max_tokens=5)).text == "Baaaa"


# A search that does not finish.


@pytest.mark.parametrize("strategy", ["best_of", "vote", "cot", "power", "deepconf", "tree", "diverse"])
async def test_an_error_has_what_the_search_had_written(strategy):
    def fails_late(text):
        if len(text) == 3:
            raise fp.BackendError("It fell over.")
        return {"a": 1.0}

    with pytest.raises(fp.BackendError) as caught:
        await toy(ToyModel(fails_late)).generate("x", strategy=strategy, n=2, max_tokens=8)
    assert caught.value.partial.text == "aaa"


@pytest.mark.parametrize("search", [BestOf, fp.strategies.Smc])
async def test_the_deadline_covers_a_scorer(search):
    async def never_answers(text):
        await asyncio.Event().wait()

    stream = toy(ToyModel.script("a")).stream(
        "x", strategy=search(width=3, score=never_answers), n=2, deadline=0.05
    )
    async with asyncio.timeout(30):
        texts = [part.text async for part in stream]
    assert [(sample.text, sample.finish_reason) for sample in stream.result.samples] == [
        ("a", "deadline")
    ] * 2
    assert (texts, stream.result.fidelity.codes) == (["a", "a"], ("fallback",))


async def test_a_scorers_own_time_out_is_not_taken_for_the_deadline():
    async def times_out(text):
        raise TimeoutError

    with pytest.raises(TimeoutError):
        await toy(ToyModel.script("a")).generate("x", strategy=BestOf(score=times_out), deadline=60)


# The default needs, and the least that a backend can be.


async def test_without_prefill_a_review_that_rewinds_asks_again_and_one_that_stops_does_not(serve):
    @dataclass(frozen=True)
    class Rewinds(fp.Rule):
        needs = fp.Needs(prefill=True)

        def review(self, kept, run):
            return fp.Rewind(run.position - 1) if kept.token.text == "b" else None

    @dataclass(frozen=True)
    class Stops(fp.Rule):
        def review(self, kept, run):
            return fp.Stop() if kept.token.text == "b" else None

    server, llm = await serve(Simulated(ToyModel.script(*"abc")), **NO_PREFILL)
    with pytest.raises(fp.CapabilityError, match="whole_reply"):
        await llm.generate("x", strategy=Rewinds(), strict=True)
    assert server.requests == []
    stopped = await llm.generate("x", strategy=Stops(), strict=True)
    assert (stopped.text, stopped.usage.requests) == ("ab", 1)


@dataclass
class WindowsOnly(Backend):
    """Its cursor has only `fetch` and `tokenize`, and never drafts."""

    step_after: object
    fetches: int = 0

    async def capabilities(self, needs):
        return fp.Capabilities()

    async def open(self, prompt, ledger):
        backend = self

        class Least(Cursor):
            async def fetch(self, ask):
                backend.fetches += 1
                backend.ask = ask
                return backend.step_after(b"".join(token.bytes for token in self.tokens))

            async def tokenize(self, text):
                return [fp.Token(text.encode())]

        return Least(None, None)


async def test_a_cursor_that_never_drafts_has_its_tokens_drawn_here():
    backend = WindowsOnly(table({"": {"a": 0.75, "b": 0.25}}).step)
    got = await text_distribution(backend, "sample", temperature=0.5)
    assert distance(got, {("a",): 0.9, ("b",): 0.1}) < 1e-9

    backend.fetches = 0
    result = await fp.connect(backend).generate("x", strategy="greedy")
    assert (result.text, result.fidelity.exact, backend.fetches) == ("a", True, 2)
    assert result.samples[0].tokens[0].logprob == pytest.approx(math.log(0.75))


async def test_one_that_is_asked_for_no_ranks_and_gives_none_is_asked_again():
    backend = WindowsOnly(lambda text: constant({"a": 1}).step() if backend.ask.ranks else fp.Step())
    result = await fp.connect(backend).generate("x", max_tokens=2)
    assert (result.text, result.fidelity.exact) == ("aa", True)


async def test_a_cursor_that_gives_nothing_is_told_what_to_add():
    with pytest.raises(fp.BackendError, match="`fetch` must return a `Step` with"):
        await fp.connect(WindowsOnly(lambda text: fp.Step())).generate("x")


# What a hook reads, whenever it reads it.


@dataclass(frozen=True)
class NoRunnerUp(fp.Rule):
    needs = fp.Needs(ranks=2, prefill=True)

    def exclude(self, step, run):
        return [step.tokens[1]]


@pytest.mark.parametrize("rule", [NoRunnerUp(), NoDigits()])
async def test_an_exclusion_is_shown_the_real_window_of_each_inserted_token(rule):
    @dataclass(frozen=True)
    class Opens(fp.Rule):
        def force(self, step, run):
            return None if run.tokens else fp.Force("cc")

    llm = quirky(constant({"a": 0.5, "b": 0.3, "c": 0.2}), window=20)
    result = await llm.generate("x", strategy=[rule, Opens()], max_tokens=2)
    assert (result.text, result.fidelity.exact) == ("cc", True)


@dataclass(frozen=True)
class StopsIfUnsure(fp.Rule):
    def force(self, step, run):
        return fp.Stop() if step.entropy > 5 else None


@dataclass(frozen=True)
class StopsIfUnlikely(fp.Rule):
    def review(self, kept, run):
        return fp.Stop() if (kept.logprob or 0) < -5 else None


@pytest.mark.parametrize("rule", [NoRunnerUp(), StopsIfUnsure(), StopsIfUnlikely()])
async def test_a_hook_that_reads_what_a_step_without_logprobs_lacks_is_noted(rule):
    result = await quirky(FIVE, unlisted_positions=(1,)).generate("x", strategy=rule, max_tokens=2)
    assert (len(result.text), result.fidelity.codes) == (2, ("no_logprobs",))


async def test_a_rule_that_reads_logprobs_gets_them_though_none_are_recorded():
    model = ToyModel(lambda text: {"a": 0.999, "b": 0.001} if not text else {"c": 1})
    found = await text_distribution(QuirkyBackend(model), StopsIfUnlikely(), max_tokens=2, logprobs=False)
    assert found == pytest.approx({("ac",): 0.999, ("b",): 0.001})


@pytest.mark.parametrize(
    ("reading", "ranks", "code"), [("entropy", 2, "estimated_entropy"), ("tokens", 3, "partial_window")]
)
async def test_a_step_that_a_rule_keeps_and_reads_later(reading, ranks, code):
    @dataclass(frozen=True)
    class Keeps(fp.Rule):
        needs = fp.Needs(ranks=ranks, prefill=True)

        def force(self, step, run):
            assert isinstance(step, fp.Step)
            run.state = step

        def review(self, kept, run):
            getattr(run.state, reading)

    result = await toy(FIVE, window=2).generate("x", strategy=[Keeps(), "greedy"], max_tokens=2)
    assert result.fidelity.codes == (code,)


async def test_a_partial_window_can_be_copied_like_any_step():
    @dataclass(frozen=True)
    class Copies(fp.Rule):
        def exclude(self, step, run):
            copies = copy.deepcopy(step), replace(step, draft=None)
            return [copied.tokens[0] for copied in copies]

    assert (await toy(FIVE, window=3).generate("x", strategy=[Copies(), "greedy"], max_tokens=1)).text == "b"


# Text that stands.


@pytest.mark.parametrize("order", [1, -1])
async def test_replace_acts_after_another_rules_rewind_has_won_over_its_own(order):
    model = table({"": {"the": 1}, "the": {" cats": 0.6, " cat": 0.4}, "the cat": {".": 1}})
    rules = [Ban(phrases="cats", whole_words=False), Replace(find="the cat", text="a dog")]
    assert await text_distribution(ToyBackend(model), rules[::order]) == pytest.approx({("a dog",): 1})


async def test_replace_looks_past_a_match_that_was_inserted():
    rules = [Replace(find="x", text="cat"), Replace(find="cat", text="dog"), Ban(phrases="zzz")]
    assert (
        await toy(table({"": {"x": 1}, "cat": {" cat": 1}})).generate("x", strategy=rules)
    ).text == "cat dog"


async def test_strict_stops_every_sample_before_its_inexact_token():
    with pytest.raises(fp.CapabilityError) as caught:
        await quirky(FIVE, unlisted_positions=(0,)).generate("x", strategy="xtc", n=3, strict=True)
    assert [sample.text for sample in caught.value.partial.samples] == [""] * 3


async def test_an_errors_partial_result_has_no_banned_phrase():
    def fails_after_the_phrase(text):
        if text == b"I delve":
            raise fp.BackendError("It is down.")
        return {" delve": 1} if text else {"I": 1}

    with pytest.raises(fp.BackendError) as caught:
        await toy(ToyModel(fails_after_the_phrase)).generate("x", strategy=Ban(phrases="delve"))
    assert (caught.value.partial.text, caught.value.partial.samples[0].finish_reason) == ("I", "error")
