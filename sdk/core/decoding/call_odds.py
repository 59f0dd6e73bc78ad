"""Within prose, the rules must not change the chance of a tool call, nor that of opening thinking.

So the draw has two stages. First, each token that leads towards such a marker comes with the probability
that the model gives it. If none of them comes, the rules choose among the other tokens.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from forkpoint.core.decoding.decision import Emit
from forkpoint.core.decoding.evidence import Event
from forkpoint.core.decoding.openers import MARKER_RANKS, Markers, towards_thinking
from forkpoint.core.decoding.sequence import SequenceState
from forkpoint.core.decoding.target import plain_target
from forkpoint.core.sampling.distribution import NEUTRAL
from forkpoint.core.sampling.step import ALL, Step


class NoCall(NamedTuple):
    logprob: float


def protected_markers(step: Step, sequence: SequenceState) -> Markers:
    """The tokens that keep the model's own probability. Under a plain sampler, all are treated alike."""
    if sequence.plan.native is not None:
        return {}
    markers = towards_thinking(sequence.transcript, step)
    if sequence.gate:
        markers |= sequence.gate.openers.towards_call(sequence.transcript, step)
    return markers


def ranks_for_call_odds(markers: Markers, sequence: SequenceState) -> int:
    """The window that it takes to find the markers, and to know their probabilities."""
    sampling = sequence.context.unsteered
    if sampling.temperature == 0:
        return 1
    if sampling.top_k:
        return sampling.top_k
    # Any other setting renormalises over the whole vocabulary.
    if markers and sampling != NEUTRAL:
        return ALL
    return MARKER_RANKS if sequence.keeps_call_odds else 1


def draw_marker(step: Step, markers: Markers, sequence: SequenceState) -> Emit | NoCall:
    if not markers:
        return NoCall(logprob=0.0)
    probabilities = plain_target(step, sequence.context.unsteered)
    opens_as_prose = sequence.gate is not None and sequence.gate.opens_as_prose(sequence.position)
    weights = np.zeros(len(probabilities))
    ruled_out = 0.0
    for token, is_whole_marker in markers.items():
        rank = step.tokens.index(token)
        if is_whole_marker and opens_as_prose:
            ruled_out += probabilities[rank]  # leaving it out now saves drawing it, and drawing again
        else:
            weights[rank] = probabilities[rank]
    if ruled_out < 1:
        weights /= 1 - ruled_out

    call_probability = float(weights.sum())
    if not sequence.rng.chance(call_probability):
        return NoCall(math.log1p(-call_probability))
    rank = sequence.rng.pick(weights)
    return Emit(step.tokens[rank], "marker", step, float(step.logprobs[rank]), math.log(weights[rank]))


def refused_markers(step: Step, sequence: SequenceState) -> Markers:
    """What must not be drawn in a second try that has kept opening with a call."""
    gate = sequence.gate
    if gate is None or not gate.is_out_of_redraws(sequence.transcript):
        return {}
    markers = gate.openers.towards_call(sequence.transcript, step, with_draft=True)
    rules_out_only_calls = all(markers.values()) and gate.opens_as_prose(sequence.position)
    if markers and not rules_out_only_calls:
        sequence.rules.evidence.events.add(Event.SKEWED_CALL)
    return markers
