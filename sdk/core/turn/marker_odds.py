"""Within prose, the rules must not change the chance of a tool call, nor that of opening thinking.

So the draw has two stages. First, each token that leads towards such a marker comes with the probability
that the model gives it. If none of them comes, the rules choose among the other tokens.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from forkpoint.core.decoding.audit import plain_target
from forkpoint.core.decoding.decision import Decision
from forkpoint.core.decoding.draw import Drawer, Outcome
from forkpoint.core.decoding.sequence import SequenceState
from forkpoint.core.sampling.distribution import NEUTRAL
from forkpoint.core.sampling.rng import Floats
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.turn.openers import MARKER_RANKS, Markers, towards_thinking
from forkpoint.core.turn.parts import Place, ReplyShape


class MarkerDrawer(Drawer):
    """Wraps the rules' draw in a first stage for the markers."""

    def __init__(self, sequence: SequenceState, shape: ReplyShape, place: Callable[[], Place]) -> None:
        super().__init__(sequence)
        self._shape = shape
        self._place = place
        # Plain sampling treats every token alike, and so leaves the markers their odds.
        self._reshapes = sequence.plan.native is None
        self._looks_for_calls = self._reshapes and shape.openers.in_prose
        # A server's samplers come with a narrow window, which a local model can widen for nothing.
        has_all_ranks = sequence.shared.capabilities.ranks == ALL
        if self._looks_for_calls or (self._reshapes and has_all_ranks and sequence.transcript.format.thinks):
            self.ranks = max(self.ranks, MARKER_RANKS)

    def accept_draft(self, step: Step) -> Decision | None:
        if step.draft and step.channel != "tool":
            if step.draft.token in self._refused(step):
                return None
            if self._plan.samplers and self._markers(step):
                return None  # the server's samplers know of no marker
        return super().accept_draft(step)

    def _allows_draft(self, step: Step) -> bool:
        is_refused = step.draft is not None and step.draft.token in self._refused(step)
        return not is_refused and super()._allows_draft(step)

    def _ranks_read(self, step: Step) -> int:
        markers, set_aside = self._split(step)
        if not (step.tokens and (markers or self._looks_for_calls)):
            return super()._ranks_read(step)
        return max(min(self._target_ranks(step) + len(set_aside), ALL), self._ranks_for_odds(markers))

    def _draw_from_window(self, step: Step, redrafts: int) -> Outcome:
        sequence = self._sequence
        markers, set_aside = self._split(step)
        if not (markers or self._looks_for_calls):
            target = self._target(step, sequence.excluded(step), self._refused(step))
            return self._sample(target, step, redrafts)
        if step.lacks(self._ranks_for_odds(markers)):
            sequence.rules.evidence.short_windows["markers"] = step

        marker_probability = 0.0
        if markers:
            odds = sequence.rules.evidence.markers = self._odds(markers, step)
            marker_probability = float(odds.sum())
            if sequence.rng.chance(marker_probability):
                rank = sequence.rng.pick(odds)
                return Decision(
                    step.tokens[rank], "reserved", step, step.logprobs.item(rank), math.log(odds[rank])
                )
        return self._sample(self._target(step, set_aside), step, redrafts, math.log1p(-marker_probability))

    def _split(self, step: Step) -> tuple[Markers, frozenset[Token]]:
        """The markers that may come next, and all the tokens that the rules do not choose among."""
        excluded = self._sequence.excluded(step).union(self._refused(step))
        markers = {
            token: is_whole for token, is_whole in self._markers(step).items() if token not in excluded
        }
        return markers, excluded.union(markers)

    def _markers(self, step: Step) -> Markers:
        if not self._reshapes:
            return {}
        transcript = self._sequence.transcript
        return towards_thinking(transcript, step) | self._shape.openers.towards_call(transcript, step)

    def _odds(self, markers: Markers, step: Step) -> Floats:
        """The model's own probability of each marker, over the window."""
        probabilities = plain_target(step, self._sequence.shared.unsteered)
        odds = np.zeros(len(probabilities))
        ruled_out = 0.0
        for token, is_whole_marker in markers.items():
            rank = step.tokens.index(token)
            if is_whole_marker and self._begins_second_try():
                ruled_out += probabilities[rank]  # leaving it out now saves drawing it, and drawing again
            else:
                odds[rank] = probabilities[rank]
        return odds / (1 - ruled_out) if ruled_out < 1 else odds

    def _ranks_for_odds(self, markers: Markers) -> int:
        """The window that it takes to find the markers, and to know their probabilities."""
        sampling = self._sequence.shared.unsteered
        if sampling.temperature == 0:
            return 1
        if sampling.top_k:
            return sampling.top_k
        if markers and sampling != NEUTRAL:
            return ALL  # any other setting renormalises over the whole vocabulary
        return MARKER_RANKS if self._looks_for_calls else 1

    def _refused(self, step: Step) -> Markers:
        """The tokens that must not be drawn in a second try that has kept opening with a call."""
        place = self._place()
        transcript = self._sequence.transcript
        if place.redraws_left or not self._shape.second_try_may_call(place, transcript):
            return {}
        markers = self._shape.openers.towards_call(transcript, step.decoded(), with_draft=True)
        rules_out_only_calls = all(markers.values()) and self._begins_second_try()
        if markers and not rules_out_only_calls:
            self._sequence.shared.ledger.note("skewed_call")
        return markers

    def _begins_second_try(self) -> bool:
        return self._shape.second_try_start(self._place()) == self._sequence.position
