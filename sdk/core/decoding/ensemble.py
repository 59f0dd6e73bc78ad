"""The rules of one generation, acting as one."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.contracts.rule import HOOKS, AnyRule, Rule
from forkpoint.core.contracts.run import Force, Marks, Rewind, Run, Stop
from forkpoint.core.errors import ConfigError
from forkpoint.core.sampling.distribution import Distribution
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Kept, Token
from forkpoint.core.text.transcript import Transcript

Forbidden = tuple[int, Callable[[], Collection[Token]]]
"""A position, and the tokens that cannot stand there."""


class Ensemble:
    """Exclusions apply first, reshaping goes in list order, and the first to force or rewind wins."""

    def __init__(
        self,
        rules: Sequence[AnyRule],
        rng: Rng,
        transcript: Transcript,
        ledger: Ledger,
        parent: Ensemble | None = None,
    ) -> None:
        self.marks = Marks()
        self._transcript, self._ledger = transcript, ledger
        self._forbidden: list[Forbidden] = parent._forbidden.copy() if parent else []

        inherited = parent._runs if parent else []
        self._runs: list[tuple[AnyRule, Run[Any]]] = []
        for index, rule in enumerate(rules):
            continues = index < len(inherited) and inherited[index][0] is rule
            state = copy.deepcopy(inherited[index][1].state) if continues else rule.start()
            self._runs.append((rule, Run(state, rng, transcript, ledger, self.marks)))
        self._using = {hook: [pair for pair in self._runs if pair[0].uses(hook)] for hook in HOOKS}

    def excluded(self, step: Step) -> set[Token]:
        position = len(self._transcript.kept)
        tokens = {token for at, forbidden in self._forbidden if at == position for token in forbidden()}
        if self._using["exclude"]:
            step = _with_draft_listed(step)
        for rule, run in self._using["exclude"]:
            for token in rule.exclude(step, run):
                if not isinstance(token, Token):
                    raise _wrong_return(rule, "exclude", "some of step.tokens", token)
                tokens.add(token)
        return tokens

    def force(self, step: Step) -> Force | Stop | None:
        action = None
        for rule, run in self._using["force"]:
            if (step.tokens or not rule.needs.ranks) and (action := rule.force(step, run)):
                if not isinstance(action, Force | Stop):
                    raise _wrong_return(rule, "force", "Force(...), Stop() or None", action)
                break
        self._note_estimates(step)
        return action

    def reshape(self, distribution: Distribution, step: Step) -> Distribution:
        for rule, run in self._using["reshape"]:
            if distribution.is_empty:
                break
            try:
                distribution = rule.reshape(distribution, step, run)
            except ValueError as error:
                if "read-only" in str(error):
                    error.add_note(
                        "Change a copy of the weights, and return Distribution(step.tokens, copy)."
                    )
                raise
            if not isinstance(distribution, Distribution):
                raise _wrong_return(rule, "reshape", "a Distribution", distribution)
        self._note_estimates(step)
        return distribution

    def review(self, kept: Kept) -> tuple[AnyRule, Rewind | Stop] | None:
        """Every rule sees the token, whichever of them acts on it."""
        verdict = None
        for rule, run in self._using["review"]:
            action = rule.review(kept, run)
            if action and not isinstance(action, Rewind | Stop):
                raise _wrong_return(rule, "review", "Rewind(...), Stop() or None", action)
            if action and not verdict:
                verdict = rule, action
        return verdict

    def ending(self) -> tuple[AnyRule, Rewind] | None:
        return next(((rule, it) for rule, run in self._using["ending"] if (it := rule.ending(run))), None)

    def begin_step(self) -> None:
        self.marks.labels.clear()
        self.marks.used_rng = False

    def rewound(self, position: int, by: Rule[Any] | None) -> None:
        self._forbidden = [it for it in self._forbidden if it[0] <= position]
        for rule, run in self._using["rewound"]:
            rule.rewound(position, rule is by, run)

    def forbid(self, position: int, tokens: Callable[[], Collection[Token]]) -> None:
        self._forbidden.append((position, tokens))

    def reach(self) -> int:
        """The earliest position that the rules might rewind to between them.

        One rule's rewind can revive another's partial match, so this iterates to a fixed point.
        """
        # A stop string cuts the output back too, and its end can complete a word.
        position = self._transcript.stop_reach if self._using["ending"] else len(self._transcript.kept)
        while self._using["reach"]:
            earlier = min(rule.reach(position, run) for rule, run in self._using["reach"])
            if earlier >= position:
                break
            if earlier <= self._transcript.final:
                return self._transcript.final
            position = earlier
        return position

    def _note_estimates(self, step: Step) -> None:
        if step.estimated:
            self._ledger.note("estimated_entropy")


def _wrong_return(rule: AnyRule, hook: str, expected: str, given: object) -> ConfigError:
    return ConfigError(f"{rule.title()}.{hook} must return {expected}, but gave {given!r:.40}.")


def _with_draft_listed(step: Step) -> Step:
    """A draft from beyond the window goes at its end, so that an exclusion can see it."""
    draft = step.draft
    if draft is None or draft.rank is not None or not step.tokens:
        return step
    logprob = step.logprobs[-1] if draft.logprob is None else draft.logprob
    return replace(step, tokens=[*step.tokens, draft.token], logprobs=np.append(step.logprobs, logprob))
