"""Small things that many tests need."""

import itertools
import re
from dataclasses import dataclass

import forkpoint as fp
from forkpoint.testing import END, ToyBackend, ToyModel

LOOPING_PROMPTS = [
    "Write a rap about cheese.",
    "Write a prayer.",
    "Write a chant for a football team.",
    "Write a diary entry of a goldfish.",
]
"""The test model's greedy replies to these repeat themselves."""


def most_in_a_row(text):
    """How many times running the same sentence, or the same two or three, come at the most."""
    found = (re.sub(r"^\W+", "", part).strip() for part in re.split(r"(?<=[.!?])\s+|\n", text))
    sentences = [sentence for sentence in found if re.search("[A-Za-z]", sentence)]
    most = 1
    for period in (1, 2, 3):
        same = (first == second for first, second in zip(sentences, sentences[period:], strict=False))
        runs = [len(list(run)) for is_same, run in itertools.groupby(same) if is_same]
        most = max(most, 1 + max(runs, default=0) // period)
    return most


def toy(model, /, **settings):
    return fp.connect(ToyBackend(model, **settings))


def table(rows):
    """A model from {text so far: {piece: probability}}. It ends after any other text."""
    return ToyModel(lambda text: rows.get(text.decode(errors="replace"), {END: 1.0}))


def constant(probabilities):
    return ToyModel(lambda text: probabilities)


def search(run, needs=fp.Needs()):  # noqa: B008
    """A search from an async function of the root."""
    return type("Mine", (fp.Search,), {"run": lambda _, root, n: run(root), "needs": needs})()


async def read(stream):
    """The text of each chunk, and the result."""
    return [chunk.text async for chunk in stream if chunk.text], stream.result


@dataclass(frozen=True)
class Avoid(fp.Rule):
    """Rewinds a phrase once it is written, and excludes its first token there."""

    phrase: str

    @property
    def needs(self):
        return fp.Needs(ranks=5, prefill=True)

    def start(self):
        return {}

    def exclude(self, step, run):
        return run.state.get(run.position, ())

    def review(self, kept, run):
        at = run.text.find(self.phrase.encode())
        if at < 0 or (position := _position_of(at, run)) < run.final:
            return None
        run.state.setdefault(position, set()).add(run.tokens[position].token)
        return fp.Rewind(position)

    def rewound(self, position, own, run):
        for later in [at for at in run.state if at > position]:
            del run.state[later]

    def reach(self, position, run):
        text, phrase = b"".join(kept.token.bytes for kept in run.tokens[:position]), self.phrase.encode()
        starts = (at for at in range(len(text)) if phrase.startswith(text[at:]))
        return min(position, _position_of(next(starts, len(text)), run))


def _position_of(offset, run):
    for position, kept in enumerate(run.tokens):
        offset -= len(kept.token.bytes)
        if offset < 0:
            return position
    return run.position


@dataclass(frozen=True)
class Insert(fp.Rule):
    text: str
    at: int = 0

    def force(self, step, run):
        return fp.Force(self.text) if run.position == self.at else None


@dataclass(frozen=True)
class RewindOnce(fp.Rule):
    at: int
    to: int

    def start(self):
        return []

    def review(self, kept, run):
        if run.position == self.at and not run.state:
            run.state.append(True)
            return fp.Rewind(self.to)
        return None

    def reach(self, position, run):
        return position if run.state else min(position, self.to)
