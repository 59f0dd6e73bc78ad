"""The rules of one sequence, acting as one."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, cast

from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.contracts.rule import HOOKS, AnyRule
from forkpoint.core.contracts.run import Force, Rewind, Run, Stop
from forkpoint.core.decoding.evidence import Event, Evidence, WatchedStep, WindowMissing
from forkpoint.core.errors import ConfigError
from forkpoint.core.sampling.distribution import Distribution
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.sampling.samplers import Correction
from forkpoint.core.sampling.step import ALL, ESTIMATED_RANKS, Step
from forkpoint.core.sampling.tokens import Kept, Token
from forkpoint.core.text.transcript import Transcript

_READS_NO_WINDOW = (WindowMissing, IndexError)
"""How a hook fails at a step without logprobs. It is then left out there, which is noted."""


class Verdict(NamedTuple):
    rule: AnyRule
    action: Rewind | Stop


class _Member(NamedTuple):
    rule: AnyRule
    run: Run[Any]
    ranks: int
    """The window that it needs."""


_Forbidden = Callable[[], Collection[Token]]


class RuleSet:
    """Runs each hook of all the rules, and records in `evidence` which ran, and on what.

    Exclusions apply first, reshaping goes in list order, and the first rule to force or rewind wins.
    """

    def __init__(
        self,
        rules: Sequence[AnyRule],
        rng: Rng,
        transcript: Transcript,
        ledger: Ledger,
        parent: RuleSet | None = None,
    ) -> None:
        self._rules = rules
        self._transcript = transcript
        self._forbidden: dict[int, tuple[_Forbidden, ...]] = parent._forbidden.copy() if parent else {}
        self.evidence: Evidence = parent._evidence_for(rules) if parent else Evidence()
        self._last_shown: Step | None = parent._last_shown if parent else None
        """The latest step that a hook was given, and that a rule may have kept."""

        inherited = parent._members.copy() if parent else []
        self._members: list[_Member] = []
        for rule in rules:
            run = Run(_state_for(rule, inherited), rng, transcript, ledger, self.evidence)
            self._members.append(_Member(rule, run, rule.needs.ranks))
        self._using = {hook: [member for member in self._members if member.rule.uses(hook)] for hook in HOOKS}

    def _evidence_for(self, rules: Sequence[AnyRule]) -> Evidence:
        """A fork in the midst of a step must not ask the same rule again, which would toss its coin twice."""
        evidence = self.evidence.copy()
        if rules is not self._rules:
            if "force" in evidence.hooks_run:
                evidence.declined_to_force = frozenset(map(id, self._rules))
            evidence.hooks_run -= {"exclude", "force"}
            evidence.excluded = frozenset()
        return evidence

    def exclude(
        self, step: Step, candidate: Token | None = None, can_fetch: bool = False
    ) -> frozenset[Token]:
        """The tokens that must not come next.

        The rules are shown the candidate, which by default is the draft, whether it is listed or not. They
        are asked again within a step only if there is something new to show them.

        Raises:
            WindowMissing: If a rule reads a window that is empty, and the caller `can_fetch` one.
        """
        if self._using["exclude"]:
            unlisted = _unlisted(step, candidate)
            asked = self.evidence.excluded_in if "exclude" in self.evidence.hooks_run else None
            is_new_window = asked is None or asked.tokens is not step.tokens
            if is_new_window or unlisted not in (None, self.evidence.unlisted_candidate):
                self._ask_to_exclude(step, unlisted, can_fetch)
        position = len(self._transcript.kept)
        if position in self._forbidden:
            return self.evidence.excluded | self.forbidden_at(position)
        return self.evidence.excluded

    def _ask_to_exclude(self, step: Step, unlisted: Token | None, can_fetch: bool) -> None:
        evidence = self.evidence
        evidence.short_windows.pop("exclude", None)
        evidence.events.discard(Event.READ_PARTIAL_WINDOW)
        if evidence.excluded_in is not None and evidence.used_rng:
            evidence.short_windows["exclude"] = evidence.excluded_in  # its coin is about to be tossed again
        evidence.excluded_in = step
        evidence.hooks_run.discard("exclude")

        excluded = set()
        for rule, run, ranks in self._using["exclude"]:
            shown = step
            if step.unlisted_mass or unlisted:
                on_read = functools.partial(self._read_to_exclude, step, ranks or ALL)
                shown = cast(Step, WatchedStep(step, on_read, unlisted, is_required=can_fetch))
            try:
                tokens = list(rule.exclude(shown, run))
            except _READS_NO_WINDOW:
                if can_fetch or step.tokens or "exclude" not in evidence.short_windows:
                    raise
                continue
            for token in tokens:
                if not isinstance(token, Token):
                    raise _wrong_return(rule, "exclude", "some of step.tokens", token)
                excluded.add(token)
        evidence.excluded = frozenset(excluded)
        evidence.unlisted_candidate = unlisted
        self._record("exclude", step)

    def _read_to_exclude(self, step: Step, ranks: int) -> None:
        if step.unlisted_mass:
            self.evidence.events.add(Event.READ_PARTIAL_WINDOW)
            self._check_window("exclude", step, ranks)

    def force(self, step: Step) -> Force | Stop | None:
        """What the first rule that wants to settles the step with. The rules are asked once a step."""
        if not self._using["force"] or "force" in self.evidence.hooks_run:
            return None
        action = None
        for member in self._using["force"]:
            if id(member.rule) in self.evidence.declined_to_force:
                continue
            action = self._ask_to_force(member, step)
            if action:
                if not isinstance(action, Force | Stop):
                    raise _wrong_return(member.rule, "force", "Force(...), Stop() or None", action)
                break
        self._record("force", step)
        return action or None

    def _ask_to_force(self, member: _Member, step: Step) -> Force | Stop | None:
        rule, run, ranks = member
        if not step.unlisted_mass or (ranks and step.tokens):
            self._check_window("force", step, ranks)
            return rule.force(step, run)
        # Either the rule did not ask for a window or there is none. That matters only if it looks.
        on_read = functools.partial(self._check_window, "force", step, ALL)
        try:
            return rule.force(cast(Step, WatchedStep(step, on_read, is_required=ranks > 0)), run)
        except _READS_NO_WINDOW:
            if step.tokens or "force" not in self.evidence.short_windows:
                raise
            return None

    def reshape(self, distribution: Distribution, step: Step, count: int | None = None) -> Distribution:
        """By all the rules that reshape, or by the first `count` of them."""
        for rule, run, _ in self._using["reshape"][:count]:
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
        self._record("reshape", step)
        return distribution

    def correction(self, step: Step) -> Correction:
        """What a draft of the server's own samplers needs at this step, to follow the rules."""
        reshaping = self._using["reshape"]
        for index, (rule, run, _) in enumerate(reshaping):
            try:
                correction = rule.correction(functools.partial(self._incoming, step, index), step, run)
            except WindowMissing:
                return None
            if correction is not None:
                # It holds for the rule's own result, which a later rule would change.
                return correction if index == len(reshaping) - 1 else "redraw"
        return None

    def _incoming(self, step: Step, count: int) -> Distribution:
        """What the first `count` rules that reshape make of the step, for a correction to read."""
        self._check_window(
            "correction", step, max([1, *(each.ranks for each in self._using["reshape"][:count])])
        )
        if not step.tokens:
            raise WindowMissing
        return self.reshape(
            step.distribution(ESTIMATED_RANKS) if count else step.with_lumped_tail(), step, count
        )

    def review(self, kept: Kept) -> Verdict | None:
        """The first objection to the newest token. Every rule sees it, whichever of them acts."""
        verdict = None
        for rule, run, _ in self._using["review"]:
            action = rule.review(kept, run)
            if action and not isinstance(action, Rewind | Stop):
                raise _wrong_return(rule, "review", "Rewind(...), Stop() or None", action)
            if action and (not verdict or _splices_sooner(action, verdict.action)):
                verdict = Verdict(rule, action)
        self._record("review", self._last_shown)
        return verdict

    def ending(self) -> Verdict | None:
        """The first objection to the prose ending here."""
        for rule, run, _ in self._using["ending"]:
            rewind = rule.ending(run)
            self._record("ending", self._last_shown)
            if rewind and not isinstance(rewind, Rewind):
                raise _wrong_return(rule, "ending", "Rewind(...) or None", rewind)
            if rewind:
                return Verdict(rule, rewind)
        return None

    def rewound(self, position: int, by: AnyRule | None) -> None:
        self._forbidden = {start: each for start, each in self._forbidden.items() if start <= position}
        for rule, run, _ in self._using["rewound"]:
            rule.rewound(position, rule is by, run)

    def forbid(self, position: int, tokens: _Forbidden) -> None:
        """Exclude what `tokens` then returns at `position`, until a rewind goes past it."""
        self._forbidden[position] = (*self._forbidden.get(position, ()), tokens)

    def forbidden_at(self, position: int) -> frozenset[Token]:
        return frozenset(token for tokens in self._forbidden.get(position, ()) for token in tokens())

    def reach(self, position: int) -> int:
        """The earliest position that the rules might rewind to between them, from text that ends there.

        One rule's rewind can revive another's partial match, so this iterates to a fixed point.
        """
        transcript = self._transcript
        if self._using["ending"]:
            # A stop string cuts the output back too, and its end can complete a word.
            position = transcript.start_of_stop(position)
        while self._using["reach"]:
            earlier = min(rule.reach(position, run) for rule, run, _ in self._using["reach"])
            if earlier >= position:
                break
            if earlier <= transcript.final:
                return transcript.final
            position = earlier
        return position

    def _check_window(self, hook: str, step: Step, ranks: int) -> None:
        if step.lacks(ranks):
            self.evidence.short_windows[hook] = step

    def _record(self, hook: str, step: Step | None) -> None:
        self.evidence.hooks_run.add(hook)
        self._last_shown = step
        if step and step.estimated:
            self.evidence.events.add(Event.READ_ESTIMATE)


def _splices_sooner(action: Rewind | Stop, first: Rewind | Stop) -> bool:
    """Of two splices in one token the earlier goes first. The later would put its match back as inserted."""
    if not (isinstance(action, Rewind) and isinstance(first, Rewind) and first.then):
        return False
    return len(action.rest) > len(first.rest)


def _state_for(rule: AnyRule, inherited: list[_Member]) -> Any:
    """A copy of the rule's state in the parent, wherever it stood there. Each state is handed on once."""
    for index, member in enumerate(inherited):
        if member.rule is rule:
            return copy.deepcopy(inherited.pop(index).run.state)
    return rule.start()


def _unlisted(step: Step, candidate: Token | None) -> Token | None:
    """The candidate or else the draft, if the window does not have it."""
    if candidate is not None:
        return None if candidate in step.tokens else candidate
    return step.draft.token if step.draft and step.draft.rank is None else None


def _wrong_return(rule: AnyRule, hook: str, expected: str, given: object) -> ConfigError:
    return ConfigError(f"{rule.title()}.{hook} must return {expected}, but gave {given!r:.40}.")
