"""What a rule needs follows from what it declares and which hooks it overrides, and from nothing else."""

from dataclasses import dataclass

import pytest

import forkpoint as fp
from forkpoint.strategies import Ban, Constrain, Greedy, Sample, Think
from forkpoint.testing import ToyBackend, text_distribution
from tests.support.agents import CITY_FORMAT
from tests.support.helpers import constant, read, search, toy
from tests.support.quirky import QuirkyBackend

COIN = constant({"a": 0.6, "b": 0.4})


def is_unsure(kept):
    return kept.logprob is not None and kept.logprob < -0.1


@dataclass(frozen=True)
class StopsIfUnsure(fp.Rule):
    def review(self, kept, run):
        return fp.Stop() if is_unsure(kept) else None


@pytest.mark.parametrize("logprobs", [True, False])
@pytest.mark.parametrize(("window", "length", "codes"), [(fp.ALL, 1, ()), (0, 4, ("no_logprobs",))])
async def test_a_logprob_that_a_helper_reads_is_asked_for_or_noted(window, length, codes, logprobs):
    result = await toy(COIN, window=window).generate(
        "x", strategy=StopsIfUnsure(), max_tokens=4, logprobs=logprobs
    )
    assert (len(result.text), result.fidelity.codes) == (length, codes)
    assert (result.samples[0].tokens[0].logprob is not None) == (logprobs and window > 0)


async def test_an_unknown_logprob_that_a_search_reads_is_noted():
    async def reads(root):
        await root.extend()
        root.details["unsure"] = is_unsure(root.tokens[0])
        return [root]

    result = await toy(COIN, window=0).generate("x", strategy=search(reads), max_tokens=1)
    assert result.fidelity.codes == ("no_logprobs",)


@pytest.mark.parametrize("backend", [{}, {"window": 0}, {"prefill": False}, {"window": 0, "prefill": False}])
async def test_a_rule_that_only_stops_streams_on_any_api_whatever_its_fields_are_called(backend):
    @dataclass(frozen=True)
    class StopsAtCut(fp.Rule):
        cut: int = 3

        def review(self, kept, run):
            return fp.Stop() if run.position >= self.cut else None

    chunks, result = await read(toy(COIN, **backend).stream("x", strategy=StopsAtCut(), strict=True))
    assert (len(chunks), result.usage.requests) == (3, 1)


class NeverA:
    def reshape(self, distribution, step, run):
        return super().reshape(distribution.scale(lambda token: token.text == "a", 0), step, run)


@pytest.mark.parametrize("parent", [Sample, Greedy, fp.strategies.Typical])
async def test_a_subclass_that_reshapes_is_not_left_to_the_backend(parent):
    rule = type("Mine", (NeverA, parent), {})()
    assert await text_distribution(ToyBackend(COIN), rule, max_tokens=2) == pytest.approx({("bb",): 1})


async def test_a_subclass_that_overrides_no_hook_keeps_what_its_parent_declared():
    class Renamed(Sample):
        name = "renamed"

    result = await toy(COIN, window=0, prefill=False).generate("x", strategy=Renamed(top_k=1), max_tokens=2)
    assert (result.text, result.fidelity.exact) == ("aa", True)


async def test_a_base_class_without_hooks_declares_for_its_subclasses():
    class ReadsOneRank(fp.Rule):
        needs = fp.Needs(ranks=1, prefill=True)

    class Likeliest(ReadsOneRank):
        def reshape(self, distribution, step, run):
            return distribution.top_k(1)

    assert (await toy(COIN, window=1).generate("x", strategy=Likeliest(), max_tokens=2)).fidelity.exact


async def test_a_ban_that_also_excludes_is_refused_where_nothing_can_be_excluded():
    class Stricter(Ban):
        def exclude(self, step, run):
            return step.tokens[:1]

    with pytest.raises(fp.CapabilityError, match="needs logprobs and prefill"):
        await toy(COIN, window=0, prefill=False).generate("x", strategy=Stricter(phrases="z"))


async def test_a_constraint_with_a_hook_of_its_own_is_not_handed_to_the_backend():
    class Enforcing(QuirkyBackend):
        async def capabilities(self, needs):
            return fp.Capabilities(tools=True, enforces="all")

    class WithoutA(Constrain):
        def exclude(self, step, run):
            return [*super().exclude(step, run), *(token for token in step.tokens if token.text == "a")]

    result = await fp.connect(Enforcing(COIN)).generate("x", strategy=WithoutA(regex="[ab]+"), max_tokens=3)
    assert result.text == "bbb"


async def test_a_subclass_of_think_may_steer_the_answer():
    class AlsoReviews(Think):
        def review(self, kept, run):
            return fp.Stop()

    result = await fp.connect(QuirkyBackend(COIN)).generate(
        "x", strategy=AlsoReviews(max_tokens=1), response_format=CITY_FORMAT, max_tokens=2
    )
    assert "Rules steer prose" in result.fidelity.notes[0].message


async def test_a_rule_cannot_change_the_text_or_see_it_change():
    seen = []

    class Keeps(fp.Rule):
        def review(self, kept, run):
            seen.append(run.text)

    await toy(COIN).generate("x", strategy=[Keeps(), "greedy"], max_tokens=2)
    assert (seen, type(seen[0])) == ([b"a", b"aa"], bytes)
