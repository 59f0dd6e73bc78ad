"""A result that says `exact` is exact, whatever the model, the rules and the backend.

Each case walks every outcome of a call, and compares them with `Reference`. A call can say `exact` for some
outcomes and have a note for others. So no reply may come as exact more often than the reference has it,
and where all outcomes are exact the two distributions must be equal.
"""

import functools
import math
import random
from collections import Counter, defaultdict
from contextlib import aclosing
from dataclasses import replace

import pytest

import forkpoint as fp
from forkpoint.core.decoding import audit, draw, rule_set
from forkpoint.core.decoding.decision import Decision
from forkpoint.core.plan import declarations
from forkpoint.core.sampling.kept import KeptWithoutLogprob
from forkpoint.core.turn import handover, parts
from forkpoint.testing import ToyModel, distance, outcomes
from tests.support.agents import WEATHER
from tests.support.guard_rules import RULES, SEARCHES, WIDER_RULES, sampled
from tests.support.quirky import QuirkyBackend
from tests.support.reference import END, MARKER, THINK, UNTHINK, DeadEnd, Reference

CASES = 400
WIDER_CASES = range(CASES, 2 * CASES)
"""The seeds of the cases that add searches, more kinds of rule, and backends without prefill or a window."""
MOST_OUTCOMES = 200  # a case that has more is cut short, and still checked for what was seen


LACKING = [*[{}] * 8, {"window": 0}, {"prefill": False}, {"window": 0, "prefill": False}]


def random_model(seed, has_tools, thinks, reasons_apart):
    """Three pieces can follow each text. Calls and thinking tags come only where they can stand."""

    @functools.cache
    def model(text):
        rng = random.Random(f"{seed}:{text}")
        pieces = ["a", "b", "7"]
        if text.startswith(THINK) and UNTHINK not in text:
            pieces = [UNTHINK, *rng.sample(pieces, 2)]
        elif has_tools and text.endswith(MARKER[0]):
            pieces = [MARKER[1:], *rng.sample([*pieces, END], 2)]
        elif text or not reasons_apart:
            special = [
                *([MARKER, MARKER[0], " "] if has_tools else []),
                *([THINK] if thinks and not text else []),
            ]
            pieces = rng.sample([*pieces, END, *special], 3)
        weights = sorted((rng.lognormvariate(0, 0.7) for _ in pieces), reverse=True)
        rng.shuffle(pieces)
        return {piece: weight / sum(weights) for piece, weight in zip(pieces, weights, strict=True)}

    return model


def random_case(seed):
    """A backend, the rules, the call's options, and the reference."""
    rng = random.Random(seed)
    has_tools = rng.random() < 0.5
    reasoning = rng.choice(["none", "none", "none", "inline", "prefilled", "apart"])
    model = random_model(seed, has_tools, reasoning == "inline", reasoning == "apart")
    backend = QuirkyBackend(
        ToyModel(lambda text: model(text.decode())),
        marker=MARKER,
        window=rng.choice([fp.ALL, fp.ALL, 20, 2]),
        draft=rng.choice([None, fp.Sampling(temperature=0), fp.Sampling(temperature=0)]),
        draft_length=rng.choice([None, 1]),
        reveals_sampling=rng.random() < 0.8,
        reasoning_tokens=int(reasoning == "apart"),
        **rng.choice([{}, {}, {}, {"unlisted_pieces": ("7",)}, {"unlisted_positions": (rng.randrange(3),)}]),
    )
    stack = rng.sample(RULES, rng.choice([1, 1, 2, 2, 3]))
    if seed in WIDER_CASES:
        backend = replace(backend, **rng.choice(LACKING))
        stack = [rng.choice(WIDER_RULES), *stack[: rng.choice([0, 0, 1])]]
        rng.shuffle(stack)
    options = {
        "max_tokens": rng.choice([2, 3]),
        "prefill": THINK
        if reasoning == "prefilled"
        else rng.choice(["", "", "", "a"] if reasoning == "none" else [""]),
        "tools": [WEATHER] if has_tools else [],
    }
    settings = {}
    for rule, meaning in stack:
        settings |= rule.changed() if meaning.is_sampler else {}
    reference = Reference(
        model,
        [meaning for _, meaning in stack],
        options["max_tokens"],
        has_tools,
        options["prefill"],
        plain_settings=functools.partial(sampled, **settings),
    )
    return backend, [rule for rule, _ in stack], options, reference


async def check(seed):
    """Raises if the case breaks the promise. Otherwise says how much of it there was to check."""
    backend, rules, options, reference = random_case(seed)
    try:
        expected = reference.replies()
    except DeadEnd:
        return "dead end"

    most = MOST_OUTCOMES // 2 if seed in WIDER_CASES else MOST_OUTCOMES
    searches = []
    if seed in WIDER_CASES and seed % 3 == 0:
        search, meaning = random.Random(seed).choice(SEARCHES)
        searches, expected = [search], meaning(expected)
    try:
        found = await first_outcomes(backend, [*searches, *rules], options, most)
    except fp.CapabilityError:
        assert not (backend.window and backend.prefill), f"Case {seed} was refused."
        return "refused"

    exact, behaviours = defaultdict(float), []
    for probability, result in found:
        if result.fidelity.exact:
            tokens = result.samples[0].tokens
            reply = tuple(token.bytes.decode() for token in tokens)
            exact[reply] += probability
            for position, token in enumerate(tokens):
                if token.behavior_logprob is not None:
                    behaviours.append((reply, position, math.exp(token.behavior_logprob)))

    case = f"Case {seed}: {rules} with {options} on {backend}"
    for reply, probability in exact.items():
        assert probability <= expected.get(reply, 0) + 1e-9, f"{reply} is too likely. {case}"
    is_all_exact = sum(exact.values()) > 1 - 1e-9
    assert not is_all_exact or distance(exact, expected) < 1e-9, case

    rewinds = any(rule.banned or rule.replaced for rule in reference.rules)
    for reply, position, recorded in behaviours:
        # Where tokens can be taken back, a behaviour logprob is that of the draw that stood.
        may_be_taken_back = rewinds or searches or {" ", MARKER[0]}.intersection(reply[: position + 1])
        if is_all_exact and not may_be_taken_back:
            possible = [mass(exact, reply[: position + 1]) / mass(exact, reply[:position])]
        else:
            possible = reference.chances[reply, position]
        assert any(abs(recorded - it) < 1e-9 for it in possible), f"{reply} at {position}: {recorded}. {case}"
    return "all exact" if is_all_exact else "partly exact" if exact else "noted"


async def first_outcomes(backend, rules, options, most):
    found = []
    async with aclosing(outcomes(backend, rules, **options)) as walk:
        async for outcome in walk:
            found.append(outcome)
            if len(found) == most:
                break
    return found


def mass(replies, prefix):
    return sum(probability for reply, probability in replies.items() if reply[: len(prefix)] == prefix)


@pytest.fixture(autouse=True)
def _one_redraw(monkeypatch):
    monkeypatch.setattr(parts, "REDRAWS", 1)  # each more multiplies the outcomes


PARTS = [0, *(pytest.param(part, marks=pytest.mark.slow) for part in (1, 2, 3))]


@pytest.mark.parametrize("part", PARTS)
async def test_exact_means_exact(part):
    seen = Counter([await check(seed) for seed in range(part, CASES, 4)])
    assert seen["all exact"] > 0.4 * seen.total(), "Notes must not stand in for doing the work."
    assert min(seen["partly exact"], seen["noted"]) > 0.03 * seen.total()


@pytest.mark.parametrize("part", PARTS)
async def test_exact_means_exact_in_wider_cases(part):
    seen = Counter([await check(seed) for seed in WIDER_CASES[part::4]])
    assert seen["all exact"] > 0.2 * seen.total(), "Notes must not stand in for doing the work."
    assert min(seen["partly exact"], seen["noted"], seen["refused"]) > 0.03 * seen.total()


async def without_prefill(seed, rule):
    """The model's own replies, and the probability of each text that the rule lets end by itself."""
    model = random_model(seed, has_tools=False, thinks=False, reasons_apart=False)
    backend = QuirkyBackend(ToyModel(lambda text: model(text.decode())), window=seed % 3, prefill=False)
    found = defaultdict(float)
    async for probability, result in outcomes(backend, rule, max_tokens=3):
        if result.samples[0].finish_reason != "rejected":
            found[result.text] += probability
    return {"".join(reply): p for reply, p in Reference(model, [], 3).replies().items()}, found


@pytest.mark.parametrize("seed", range(6))
async def test_a_whole_reply_follows_the_model_given_that_no_rule_objects(seed):
    own, found = await without_prefill(seed, fp.strategies.Ban(phrases="ab", whole_words=False, tries=3))
    passing = {text: p for text, p in own.items() if "ab" not in text}
    failure = 1 - sum(passing.values())
    assert distance(found, {text: p * (1 + failure + failure**2) for text, p in passing.items()}) < 1e-9


@pytest.mark.parametrize("seed", range(6))
async def test_an_edited_reply_is_the_models_own_with_the_text_replaced(seed):
    own, found = await without_prefill(seed, fp.strategies.Replace(find="b", text="X"))
    assert distance(found, {text.replace("b", "X"): p for text, p in own.items()}) < 1e-9


def an_end_settles_no_first_try(patch):
    patch(handover, "opening_may_end_reply", lambda *_: True)


def exclude_is_skipped_without_logprobs(patch):
    exclude = rule_set.RuleSet.exclude

    def skipping(rules, step, candidate=None):
        rules.evidence.hooks_run.add("exclude")
        return exclude(rules, step, candidate) if step.tokens else frozenset()

    patch(rule_set.RuleSet, "exclude", skipping)


def reasoning_that_comes_apart_goes_unread(patch):
    patch(audit, "_UNSEEN_REASONING", None)
    audit_token = audit.audit_token
    patch(audit, "audit_token", lambda *given: list(filter(None, audit_token(*given))))


def the_chance_of_not_calling_is_forgotten(patch):
    sample = draw.Drawer._sample
    patch(draw.Drawer, "_sample", lambda drawer, *given: sample(drawer, *given[:3]))


def a_force_is_given_too_narrow_a_window(patch):
    patch(declarations.Declaration, "window", 0)
    patch(rule_set.RuleSet, "_check_window", lambda *_: None)


def only_the_first_inserted_token_can_be_excluded(patch):
    take = draw.Drawer.take_pending

    def unchecked(drawer, step):
        sequence = drawer._sequence
        if "force" in sequence.rules.evidence.hooks_run:
            return take(drawer, step)
        sequence.rules.evidence.hooks_run.add("exclude")
        return Decision(sequence.pending[0], "inserted", step, None, 0.0, "inserted")

    patch(draw.Drawer, "take_pending", unchecked)


def a_subclass_inherits_what_its_parent_declared(patch):
    patch(declarations, "_hooks_overridden_after", lambda *_: frozenset())


def an_unknown_logprob_is_read_without_a_note(patch):
    patch(KeptWithoutLogprob, "logprob", None)


PLANTED = [
    (an_end_settles_no_first_try, 4),
    (exclude_is_skipped_without_logprobs, 3),
    (reasoning_that_comes_apart_goes_unread, 207),
    (the_chance_of_not_calling_is_forgotten, 36),
    (a_force_is_given_too_narrow_a_window, 32),
    (only_the_first_inserted_token_can_be_excluded, 216),
    (a_subclass_inherits_what_its_parent_declared, 400),
    (an_unknown_logprob_is_read_without_a_note, 416),
]
"""Each bug, with the seed of a case that catches it."""


@pytest.mark.parametrize(("plant", "seed"), PLANTED)
async def test_a_planted_bug_is_caught(plant, seed, monkeypatch):
    await check(seed)
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match="Case"):
        await check(seed)
