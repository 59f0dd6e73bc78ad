"""A rule that keeps taking back the same text gets other text, or the reply ends early with a reason."""

from dataclasses import dataclass

import pytest

import forkpoint as fp
from forkpoint.testing import END, ToyBackend, ToyModel, text_distribution
from tests.support.helpers import read, table, toy


@dataclass(frozen=True)
class Lint(fp.Rule):
    """Takes back each line that has the word."""

    word: str = "eval"

    def review(self, kept, run):
        start = run.text.rfind(b"\n", 0, -1) + 1
        is_bad = kept.token.text == "\n" and self.word.encode() in run.text[start:]
        return fp.Rewind(run.position_of(start)) if is_bad else None

    def reach(self, position, run):
        return run.position_of(run.text.rfind(b"\n", 0, run.offset_of(position)) + 1)


def program(eval_odds, tail=0):
    """Two lines, each with `tail` doubtful tokens after the call."""

    def model(text):
        line = text.rpartition(b"\n")[2]
        if not line:
            return {END: 1} if text.count(b"\n") == 2 else {"x = ": 1}
        if line.endswith(b"= "):
            return {"eval(s)": eval_odds, "int(s)": 1 - eval_odds}
        return {"+": 0.4, "-": 0.3, "*": 0.3} if len(line.rpartition(b")")[2]) < tail else {"\n": 1}

    return ToyModel(model)


@pytest.mark.parametrize("window", [fp.ALL, 5])
@pytest.mark.parametrize("logprobs", [True, False])
async def test_under_greedy_the_least_certain_token_gives_way(window, logprobs):
    stream = toy(program(0.6), window=window).stream("x", strategy=["greedy", Lint()], logprobs=logprobs)
    chunks, result = await read(stream)
    assert "".join(chunks) == result.text == "x = int(s)\n" * 2
    assert (result.fidelity.codes, result.usage.requests < 20) == (("repeated_text",), True)


async def test_doubtful_tokens_after_the_fault_do_not_use_up_the_tries():
    result = await toy(program(0.99, tail=12)).generate("x", strategy=["greedy", Lint()])
    assert (result.text.count("int(s)"), result.samples[0].finish_reason) == (2, "stop")
    assert result.usage.requests < 150


@pytest.mark.parametrize("strategy", ["sample", "entropy", {"name": "sample", "top_k": 1}])
async def test_a_model_that_is_nearly_sure_gets_other_text_too(strategy):
    result = await toy(program(0.9999)).generate("x", strategy=[strategy, Lint()], seed=0)
    assert (result.text, "repeated_text" in result.fidelity.codes) == ("x = int(s)\n" * 2, True)


@pytest.mark.parametrize("backend", [{"window": 0}, {"window": 0, "prefill": False}])
async def test_without_logprobs_greedy_text_is_sampled_instead(backend):
    result = await toy(program(0.5), **backend).generate("x", strategy=["greedy", Lint()], seed=0)
    assert (result.text, "ignored_setting" in result.fidelity.codes) == ("x = int(s)\n" * 2, True)


@pytest.mark.parametrize("backend", [{}, {"window": 5}, {"window": 0}, {"window": 0, "prefill": False}])
@pytest.mark.parametrize("strategy", ["greedy", "sample"])
async def test_where_no_text_passes_the_reply_ends_early_and_says_why(strategy, backend):
    result = await toy(program(0.6, tail=9), **backend).generate(
        "x", strategy=[strategy, Lint("x =")], seed=0
    )
    assert (result.text, result.samples[0].finish_reason) == ("", "rejected")
    assert "cut_short" in result.fidelity.codes
    assert result.usage.requests < 300


async def test_a_budget_that_runs_out_on_rejected_text_gives_no_empty_exact_reply():
    result = await toy(program(0.6)).generate("x", strategy=["greedy", Lint()], max_requests=2)
    assert (result.text, result.samples[0].finish_reason) == ("", "budget")
    assert result.fidelity.codes == ("cut_short",)


async def test_strict_raises_and_changes_no_token():
    with pytest.raises(fp.CapabilityError, match="cut_short") as caught:
        await toy(program(0.6)).generate("x", strategy=["greedy", Lint()], strict=True)
    assert (caught.value.partial.text, caught.value.partial.usage.requests) == ("", 64)


async def test_until_the_text_keeps_coming_a_rewind_is_rejection_sampling():
    model = table({"": {"eval": 0.2, "a": 0.6, "b": 0.2}, "eval": {"\n": 1}})
    found = await text_distribution(ToyBackend(model), Lint())
    assert found == pytest.approx({("a",): 0.75, ("b",): 0.25})


@dataclass(frozen=True)
class NeverSatisfied(fp.Rule):
    back: int
    exclude_token: bool

    def ending(self, run):
        return fp.Rewind(max(0, run.position - self.back), exclude=self.exclude_token)

    def reach(self, position, run):
        return 0


@pytest.mark.parametrize(
    "rule", [NeverSatisfied(99, False), NeverSatisfied(1, True), NeverSatisfied(2, True)]
)
async def test_a_rule_that_no_ending_satisfies_is_given_up(rule):
    model = ToyModel.random("abcde")
    result = await toy(model).generate("x", strategy=["greedy", rule], max_tokens=10, max_requests=5000)
    assert (result.samples[0].finish_reason, "cut_short" in result.fidelity.codes) == ("rejected", True)
    assert result.usage.requests < 300


@pytest.mark.parametrize(("rewinds", "tries"), [(20, 16), (70, 1000)])
async def test_a_rule_with_state_may_see_the_same_text_many_times(rewinds, tries):
    class Counts(fp.Rule):
        needs = fp.Needs(prefill=True, tries=tries)

        def review(self, kept, run):
            run.state = (run.state or 0) + 1
            return fp.Rewind(0) if run.state <= rewinds else None

    result = await toy(ToyModel.script("a", "b")).generate("x", strategy=["greedy", Counts()])
    assert (result.text, result.fidelity.exact) == ("ab", True)
