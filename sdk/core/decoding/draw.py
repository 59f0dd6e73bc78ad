"""Deciding a token from a step that is at hand. Nothing here waits, or moves the sequence."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Literal

import numpy as np

from forkpoint.core.decoding.decision import STEERED_CHANNELS, Decision
from forkpoint.core.decoding.sequence import SequenceState
from forkpoint.core.sampling import verify
from forkpoint.core.sampling.distribution import Target
from forkpoint.core.sampling.kept import Origin
from forkpoint.core.sampling.step import ALL, ESTIMATED_RANKS, Draft, Step
from forkpoint.core.sampling.tokens import Token, ids_of

Outcome = Decision | Literal["dead_end", "split_character"]
"""A token, or why there is none: the rules left nothing, or they want a character that needs a new draft."""

_TRIED_CHARACTERS = 2  # drafts in the hope of a split character that the rules want, before a whole token


class Drawer:
    """Draws each token of one sequence from its rules' distribution."""

    def __init__(self, sequence: SequenceState) -> None:
        self._sequence = sequence
        self._plan = sequence.plan
        shared = sequence.shared
        self.ranks = max(sequence.plan.ranks if shared.capabilities.ranks else 0, shared.recorded_ranks)
        """The window to ask for at every step."""

    # Tokens that are not drawn.

    def take_chosen(self, token: Token, step: Step) -> Decision | None:
        """The token that a rule or a search has picked. None if it cannot come next."""
        if token in self._sequence.excluded(step, token):
            return None
        is_drafted = step.draft is not None and step.draft.token == token
        if not (token.resumable or is_drafted):
            self._sequence.shared.ledger.note("split_character")
            return None
        return Decision(token, "chosen", step, step.logprob_of(token), origin="chosen")

    def take_pending(self, step: Step) -> Decision | None:
        """The next token of inserted text. None if it is excluded, which drops the rest of the text too."""
        sequence = self._sequence
        token = sequence.pending[0]
        if token in sequence.excluded(step, token):
            # An exclusion is meant to beat a force. It is a loss only if the text is broken off midway, or
            # was to replace what a rewind took back.
            if "force" not in sequence.rules.evidence.hooks_run:
                sequence.shared.ledger.note("overruled")
            sequence.pending = ()
            return None

        # The text continues the token before it, even where the server was about to stop thinking.
        channel = sequence.cursor.channels[-1] if sequence.position else step.channel
        closer = sequence.transcript.format.thinking.closer.encode()
        if b"".join(token.bytes for token in sequence.pending).startswith(closer):
            channel = "answer"
        step = replace(step, channel=channel)
        return Decision(token, "inserted", step, step.logprob_of(token), 0.0, origin="inserted")

    # The draw.

    def accept_draft(self, step: Step) -> Decision | None:
        """The backend's draft, if the plan trusts drafts and no rule has excluded a token at this step."""
        draft = step.draft
        if draft is None:
            return None
        if step.channel not in STEERED_CHANNELS:
            return Decision(draft.token, "exempt", step, draft.logprob, draft.behavior_logprob)
        if draft.is_constrained:
            origin: Origin = "forced" if draft.is_forced else "sampled"
            return Decision(draft.token, "constrained", step, draft.logprob, draft.behavior_logprob, origin)
        if not self._plan.trusts_drafts or self._excludes_beyond_mask(step):
            return None
        if self._plan.samplers:
            return self._corrected(draft, step)
        return _drafted(draft, step)

    def missing_ranks(self, step: Step) -> int:
        """The wider window that `draw` needs, if the backend would give it. Otherwise 0."""
        offered = self._sequence.shared.capabilities.ranks
        ranks = self._ranks_read(step)
        if step.tokens:
            if step.lacks(offered) and self._sequence.excluded(step).issuperset(step.tokens):
                return offered
            can_widen = self.ranks < min(ranks, step.vocabulary) <= offered
            return ranks if can_widen and step.lacks(ranks) else 0
        # A window that was asked for and withheld would be withheld again.
        was_withheld = self._allows_draft(step) and not self._plan.trusts_drafts
        return ranks if offered and step.channel == "answer" and not was_withheld else 0

    def draw(self, step: Step, redrafts: int) -> Outcome:
        """Draw from the rules' distribution, and keep the draft as often as that allows.

        `redrafts` counts the drafts at this position that were asked for in vain.
        """
        if step.tokens:
            return self._draw_from_window(step, redrafts)
        self._sequence.rules.evidence.short_windows["reshape"] = step
        if step.draft and self._allows_draft(step):
            if self._plan.trusts_drafts and not self._sequence.excluded(step):
                return _drafted(step.draft, step)
            return Decision(step.draft.token, "draft", step, step.draft.logprob)
        sequence = self._sequence
        begins_character = not sequence.transcript.is_inside_character(sequence.position)
        return "split_character" if step.withheld == "split_character" and begins_character else "dead_end"

    def draw_without_rules(self, step: Step) -> Decision | None:
        """The model's own token, for a dead end. None if the window has no token to go on from."""
        if step.draft:
            return Decision(step.draft.token, "dead_end", step, step.draft.logprob)
        weights = step.probabilities * [token.resumable for token in step.tokens]
        if not weights.any():
            return None
        rank = self._sequence.rng.pick(weights)
        return Decision(step.tokens[rank], "dead_end", step, step.logprobs.item(rank))

    def _allows_draft(self, step: Step) -> bool:
        return step.draft is not None and step.draft.token not in self._sequence.excluded(step)

    def _excludes_beyond_mask(self, step: Step) -> bool:
        """Whether a token is excluded that the backend did not know to leave out of its draw."""
        excluded = self._sequence.excluded(step)
        allowed = self._sequence.rules.evidence.allowed
        if allowed is None:
            return bool(excluded)
        return any(token.id is None or allowed()[token.id] for token in excluded)

    def _masks_all_unlisted(self, step: Step) -> bool:
        """Whether a mask refuses every unlisted token, so that a rule which reads a few ranks lacks none."""
        evidence = self._sequence.rules.evidence
        if not step.unlisted_mass or evidence.allowed is None or self._target_ranks(step) == ALL:
            return False
        allowed = evidence.allowed()
        return bool(np.count_nonzero(allowed[ids_of(step.tokens)]) == np.count_nonzero(allowed))

    def _target_ranks(self, step: Step) -> int:
        """Where no rule reshapes, the target is the model's whole distribution."""
        return self._plan.target_ranks if self._sequence.rules.reshapes(step) else ALL

    def _ranks_read(self, step: Step) -> int:
        if self._masks_all_unlisted(step):
            return 0
        return min(self._target_ranks(step) + len(self._sequence.excluded(step)), ALL)

    def _draw_from_window(self, step: Step, redrafts: int) -> Outcome:
        return self._sample(self._target(step, self._sequence.excluded(step)), step, redrafts)

    def _target(
        self, step: Step, excluded: Collection[Token], refused: Collection[Token] = ()
    ) -> Target | None:
        """The rules' distribution over the window. None if they leave nothing to draw.

        Args:
            excluded: Taken out before the rules reshape, so that a top-k fills their places.
            refused: Taken out afterwards, which is the same as drawing again whenever one of them comes.
        """
        rules = self._sequence.rules
        ranks = min(self._target_ranks(step) + len(excluded), ALL)
        distribution = step.distribution(ESTIMATED_RANKS if ranks == ALL else ranks)
        if self._masks_all_unlisted(step):
            ranks = 0
            distribution = distribution.without_ranks(range(len(step.tokens), len(distribution.weights)))
        if excluded:
            distribution = distribution.without(*excluded)
        distribution = rules.reshape(distribution, step)
        if refused:
            distribution = distribution.without(*refused)

        listed = distribution._listed()
        rules.evidence.lost_mass = listed.lost_mass
        if step.lacks(ranks):
            rules.evidence.short_windows["reshape"] = step
        return listed.probabilities

    def _sample(self, target: Target | None, step: Step, redrafts: int, logprob: float = 0.0) -> Outcome:
        """`logprob` is that of the draws that were made before this one, at the same step."""
        if target is None:
            return "dead_end"
        sequence = self._sequence
        sequence.rules.evidence.target = target
        rank = verify.draw(target, step, sequence.rng)
        drafted_rank = step.draft.rank if step.draft else None
        if rank == drafted_rank or step.tokens[rank].resumable:
            return _drawn(rank, logprob + math.log(target[rank]), step)
        return self._instead_of_part(target, step, redrafts)

    def _instead_of_part(self, target: Target, step: Step, redrafts: int) -> Outcome:
        """The draw fell on part of a character, and the server can go on only from a part that it drafted.

        Any draft that the rules allow is the next best thing. Whole tokens come last, because in a script of
        split characters they are the ones that do not belong.
        """
        sequence = self._sequence
        sequence.shared.ledger.note("split_character")
        excluded = sequence.excluded(step)
        draft = step.draft
        if draft and draft.token not in excluded:
            is_split = not draft.token.resumable or draft.logprob is None
            if is_split or (draft.rank is not None and target[draft.rank] > 0):
                return Decision(draft.token, "drawn", step, draft.logprob)

        refused_characters = sum(not token.resumable or token not in step.tokens for token in excluded)
        if max(redrafts, refused_characters - 1) < _TRIED_CHARACTERS:
            return "split_character"
        whole = self._target(step, excluded.union(token for token in step.tokens if not token.resumable))
        if whole is None:
            return "split_character"
        return _drawn(sequence.rng.pick(np.asarray(whole)), None, step)

    def _corrected(self, draft: Draft, step: Step) -> Decision | None:
        """A draft of the server's own samplers, or the token that corrects it. None if neither will do."""
        sequence = self._sequence
        correction = sequence.rules.correction(step)
        if isinstance(correction, str):
            return None
        if correction is not None and sequence.rng.chance(float(correction.sum())):
            rank = sequence.rng.pick(correction)
            if step.tokens[rank].resumable:
                return _drawn(rank, None, step)
            sequence.shared.ledger.note("split_character")

        if draft.is_exact and correction is None:
            return _drafted(draft, step)
        draw_logprob = None if draft.is_exact else verify.draft_logprob(step, draft)
        is_wide_enough = not step.lacks(self._target_ranks(step))
        if draft.rank is not None and is_wide_enough and sequence.shared.ledger.logprobs:
            target = sequence.rules.evidence.target = self._target(step, sequence.excluded(step))
            probability = 0.0 if target is None else target[draft.rank]
            draw_logprob = math.log(probability) if probability > 0 else None
        return Decision(draft.token, "draft", step, draft.logprob, draw_logprob)


def _drafted(draft: Draft, step: Step) -> Decision:
    draw_logprob = verify.draft_logprob(step, draft)
    return Decision(draft.token, "draft", step, draft.logprob, draw_logprob, "sampled", draft.sampling)


def _drawn(rank: int, draw_logprob: float | None, step: Step) -> Decision:
    # The draft's bytes are known, while those of a listed part of a character may not be.
    token = step.draft.token if step.draft and step.draft.rank == rank else step.tokens[rank]
    return Decision(token, "drawn", step, step.logprobs.item(rank), draw_logprob)
