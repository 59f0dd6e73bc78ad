"""The rules and searches of the exactness guard: each as a user writes it, and then what it means."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

import forkpoint as fp
from tests.support.helpers import search
from tests.support.reference import END, PlainRule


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
class InsertsWithoutLooking(Inserts):
    needs = fp.Needs(prefill=True)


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
    (InsertsWithoutLooking(0), PlainRule(force=lambda raw, reply: None if reply else ("a", "7"))),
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


# Rules whose work is done in the functions that they call.


def is_unlikely(kept):
    return kept.logprob is not None and kept.logprob < math.log(0.25)


def take_back_b(kept, run):
    return fp.Rewind(run.position - 1, exclude=True) if kept.token.text == "b" else None


@dataclass(frozen=True)
class StopsAfterSurprise(fp.Rule):
    def review(self, kept, run):
        return fp.Stop() if is_unlikely(kept) else None


@dataclass(frozen=True)
class TakesBackB(fp.Rule):
    def review(self, kept, run):
        return take_back_b(kept, run)


# Subclasses, which inherit what a built-in rule declares about its own hooks.


@dataclass(frozen=True, kw_only=True)
class SampleWithoutA(fp.strategies.Sample):
    def reshape(self, distribution, step, run):
        return super().reshape(distribution.scale(lambda token: token.text == "a", 0), step, run)


@dataclass(frozen=True, kw_only=True)
class ContraryGreedy(fp.strategies.Greedy):
    def reshape(self, distribution, step, run):
        return Contrary().reshape(distribution, step, run)


@dataclass(frozen=True, kw_only=True)
class BanWithoutDigits(fp.strategies.Ban):
    def exclude(self, step, run):
        return NoDigits().exclude(step, run)


@dataclass(frozen=True, kw_only=True)
class ThinkThatStops(fp.strategies.Think):
    def force(self, step, run):
        return StopsIfClose().force(step, run)


def top_two_without_a(weights, raw):
    return [(1, sampled({piece: weight for piece, weight in weights.items() if piece != "a"}, top_k=2))]


MEANING = dict(RULES)
WIDER_RULES = [
    (fp.strategies.Replace(find="b", text="a"), PlainRule(replaced=("b", "a"))),
    (TakesBackB(), PlainRule(banned="b")),
    (StopsAfterSurprise(), PlainRule(stops_after=lambda probability: 0 < probability < 0.25)),
    (SampleWithoutA(top_k=2), PlainRule(reshape=top_two_without_a)),
    (ContraryGreedy(), MEANING[Contrary()]),
    (
        BanWithoutDigits(phrases="b", whole_words=False),
        PlainRule(banned="b", exclude=MEANING[NoDigits()].exclude),
    ),
    (ThinkThatStops(max_tokens=99), MEANING[StopsIfClose()]),
]


# Searches. Each comes with the distribution of its reply, given that of one sample.


async def pause_then_fork(root):
    await root.extend(1)
    return [await root.fork().extend()]


async def peek_then_fork(root):
    await root.peek(1)
    return [await root.fork().extend()]


async def start_again(root):
    await root.extend(1)
    return [await root.fork(at=0).extend()]


async def longer_of_two(root):
    branches = await fp.together(root.fork().extend() for _ in range(2))
    return [max(branches, key=lambda branch: len(branch.tokens))]


def longer_of(replies):
    chances = defaultdict(float)
    for pair in itertools.product(replies, repeat=2):
        chances[max(pair, key=len)] += replies[pair[0]] * replies[pair[1]]
    return chances


FORKS_MIDWAY = fp.Needs(ranks=1, prefill=True)
SEARCHES = [
    (search(pause_then_fork, FORKS_MIDWAY), dict),
    (search(peek_then_fork, FORKS_MIDWAY), dict),
    (search(start_again, FORKS_MIDWAY), dict),
    (search(longer_of_two), longer_of),
]
