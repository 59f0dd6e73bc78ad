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
from dataclasses import dataclass

import pytest

import forkpoint as fp
from forkpoint.core.decoding import audit, call_odds, decide, rule_set, tool_gate
from forkpoint.testing import ToyModel, distance, outcomes
from tests.support.agents import WEATHER
from tests.support.quirky import QuirkyBackend
from tests.support.reference import END, MARKER, THINK, UNTHINK, DeadEnd, PlainRule, Reference

CASES = 400
MOST_OUTCOMES = 200  # a case that has more is cut short, and still checked for what was seen


# Each rule as a user writes it, and then what it means.


@dataclass(frozen=True)
class NoDigits(fp.Rule):
    def exclude(self, step, run):
        return [token for token in step.tokens if token.text.isdigit()]


@dataclass(frozen=True)
class NeverEmpty(fp.Rule):
    def exclude(self, step, run):
        return [token for token in step.tokens if token.is_end] if run.position == 0 else []


@dataclass(frozen=True)
class NoFavourite(fp.Rule):
    needs = fp.Needs(ranks=1, prefill=True)

    def exclude(self, step, run):
        return step.tokens[:1] if run.position == 1 else []


@dataclass(frozen=True)
class Inserts(fp.Rule):
    at: int

    def force(self, step, run):
        return fp.Force("a7") if run.position == self.at else None


@dataclass(frozen=True)
class StopsIfClose(fp.Rule):
    def force(self, step, run):
        return fp.Stop() if len(step.tokens) > 1 and step.probabilities[1] > 0.35 else None


@dataclass(frozen=True)
class StopsSoon(fp.Rule):
    needs = fp.Needs(ranks=2, prefill=True)

    def force(self, step, run):
        return fp.Stop() if run.position == 2 else None


@dataclass(frozen=True)
class Contrary(fp.Rule):
    def reshape(self, distribution, step, run):
        weights = distribution.weights.copy()
        weights[weights > 0] **= -1
        return fp.Distribution(step.tokens, weights)


@dataclass(frozen=True)
class GreedyIfSure(fp.Rule):
    needs = fp.Needs(ranks=2, prefill=True)

    def reshape(self, distribution, step, run):
        return distribution.top_k(1 if step.entropy < 1.3 else 2)


@dataclass(frozen=True)
class GreedyByChance(fp.Rule):
    def reshape(self, distribution, step, run):
        return distribution.top_k(1) if run.rng.chance(0.4) else distribution


def sampled(weights, temperature=1.0, top_k=0, top_p=1.0):
    ranked = sorted(weights, key=weights.get, reverse=True)[: 1 if temperature == 0 else top_k or None]
    heated = {piece: weights[piece] ** (1 / (temperature or 1)) for piece in ranked}
    kept = {}
    for piece in ranked:
        if sum(kept.values()) < top_p * sum(heated.values()):
            kept[piece] = heated[piece]
    return kept


def sampler(**settings):
    meaning = PlainRule(reshape=lambda weights, raw: [(1, sampled(weights, **settings))], is_sampler=True)
    return fp.strategies.Sample(**settings), meaning


def ban(phrase):
    return fp.strategies.Ban(phrases=phrase, whole_words=False), PlainRule(banned=phrase)


def entropy(raw):
    return -sum(p * math.log2(p) for p in raw.values())


RULES = [
    (NoDigits(), PlainRule(exclude=lambda raw, reply: [piece for piece in raw if piece.isdigit()])),
    (NeverEmpty(), PlainRule(exclude=lambda raw, reply: [] if reply else [END])),
    (NoFavourite(), PlainRule(exclude=lambda raw, reply: list(raw)[:1] if len(reply) == 1 else [])),
    (Inserts(0), PlainRule(force=lambda raw, reply: None if reply else ("a", "7"))),
    (Inserts(1), PlainRule(force=lambda raw, reply: ("a", "7") if len(reply) == 1 else None)),
    (StopsIfClose(), PlainRule(force=lambda raw, reply: "stop" if list(raw.values())[1] > 0.35 else None)),
    (StopsSoon(), PlainRule(force=lambda raw, reply: "stop" if len(reply) == 2 else None)),
    (Contrary(), PlainRule(reshape=lambda weights, raw: [(1, {k: 1 / w for k, w in weights.items()})])),
    (
        GreedyIfSure(),
        PlainRule(reshape=lambda weights, raw: [(1, sampled(weights, top_k=1 if entropy(raw) < 1.3 else 2))]),
    ),
    (
        GreedyByChance(),
        PlainRule(reshape=lambda weights, raw: [(0.4, sampled(weights, top_k=1)), (0.6, weights)]),
    ),
    sampler(top_k=2),
    sampler(temperature=0.5),
    sampler(top_p=0.7),
    ban("b"),
    ban("ab"),
]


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

    exact, behaviours = defaultdict(float), []
    for probability, result in await first_outcomes(backend, rules, options):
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

    has_ban = any(isinstance(rule, fp.strategies.Ban) for rule in rules)
    for reply, position, recorded in behaviours:
        # Where tokens can be taken back, a behaviour logprob is that of the draw that stood.
        may_be_taken_back = has_ban or {" ", MARKER[0]}.intersection(reply[: position + 1])
        if is_all_exact and not may_be_taken_back:
            possible = [mass(exact, reply[: position + 1]) / mass(exact, reply[:position])]
        else:
            possible = reference.chances[reply, position]
        assert any(abs(recorded - it) < 1e-9 for it in possible), f"{reply} at {position}: {recorded}. {case}"
    return "all exact" if is_all_exact else "partly exact" if exact else "noted"


async def first_outcomes(backend, rules, options):
    found = []
    async with aclosing(outcomes(backend, rules, **options)) as walk:
        async for outcome in walk:
            found.append(outcome)
            if len(found) == MOST_OUTCOMES:
                break
    return found


def mass(replies, prefix):
    return sum(probability for reply, probability in replies.items() if reply[: len(prefix)] == prefix)


@pytest.fixture(autouse=True)
def _one_redraw(monkeypatch):
    monkeypatch.setattr(tool_gate, "REDRAWS", 1)  # each more multiplies the outcomes


@pytest.mark.parametrize("part", range(4))
async def test_exact_means_exact(part):
    seen = Counter([await check(seed) for seed in range(part, CASES, 4)])
    assert seen["all exact"] > 0.4 * seen.total(), "Notes must not stand in for doing the work."
    assert min(seen["partly exact"], seen["noted"]) > 0.03 * seen.total()


def an_end_settles_no_first_try(patch):
    patch(tool_gate.ToolGate, "must_try_again", lambda *_: False)


def exclude_is_skipped_without_logprobs(patch):
    exclude = rule_set.RuleSet.exclude

    def skipping(rules, step, candidate=None):
        rules.evidence.hooks_run.add("exclude")
        return exclude(rules, step, candidate) if step.tokens else frozenset()

    patch(rule_set.RuleSet, "exclude", skipping)


def reasoning_that_comes_apart_goes_unread(patch):
    patch(audit, "_reads_text", lambda rules: False)


def the_chance_of_not_calling_is_forgotten(patch):
    patch(call_odds.NoCall, "logprob", 0.0)


def a_force_is_given_too_narrow_a_window(patch):
    patch(fp.Rule, "ranks_read", property(lambda rule: rule.needs.ranks))
    patch(rule_set.RuleSet, "_check_window", lambda *_: None)


def only_the_first_inserted_token_can_be_excluded(patch):
    take = decide._take_pending

    def unchecked(pending, step, sequence):
        if "force" in sequence.rules.evidence.hooks_run:
            return take(pending, step, sequence)
        sequence.rules.evidence.hooks_run.add("exclude")
        return decide.Emit(pending.tokens[0], "inserted", step, None, 0.0)

    patch(decide, "_take_pending", unchecked)


@pytest.mark.parametrize(
    ("plant", "rule"),
    [
        (an_end_settles_no_first_try, fp.Rule),
        (exclude_is_skipped_without_logprobs, NoDigits),
        (reasoning_that_comes_apart_goes_unread, fp.strategies.Ban),
        (the_chance_of_not_calling_is_forgotten, Contrary),
        (a_force_is_given_too_narrow_a_window, StopsIfClose),
        (only_the_first_inserted_token_can_be_excluded, NoDigits),
    ],
)
async def test_a_planted_bug_is_caught(plant, rule, monkeypatch):
    """To save time, only the cases that have such a rule are run."""

    async def check_all():
        for seed in range(CASES):
            if any(isinstance(used, rule) for used in random_case(seed)[1]):
                await check(seed)

    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match="Case"):
        await check_all()
