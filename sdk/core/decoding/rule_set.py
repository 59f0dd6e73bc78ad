"""The rules of one sequence, acting as one."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.contracts.rule import HOOKS, AnyRule
from forkpoint.core.contracts.run import Force, Rewind, Run, Stop, Wait
from forkpoint.core.contracts.where import PROSE
from forkpoint.core.decoding.decision import Evidence
from forkpoint.core.errors import ConfigError
from forkpoint.core.plan.declarations import Declaration
from forkpoint.core.sampling.distribution import Distribution
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.masks import PendingMask
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.sampling.samplers import Correction
from forkpoint.core.sampling.step import ESTIMATED_RANKS, Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.sampling.window import unflagged
from forkpoint.core.text.transcript import Transcript

if TYPE_CHECKING:
    from forkpoint.core.grammars.vocabulary import Vocabulary

_EMPTY_WINDOW_ERRORS = (IndexError, ValueError)
"""How a hook fails at a step without logprobs. The hook is then left out at that step, with a note."""


class _NoWindow(Exception):
    """A correction has asked for the distribution at a step without logprobs."""


class Objection(NamedTuple):
    by: Declaration
    action: Rewind | Stop


class _Member(NamedTuple):
    rule: AnyRule
    run: Run[Any]
    declaration: Declaration


_Forbidden = Callable[[], Collection[Token]]


class RuleSet:
    """Runs each hook of all the rules, and records in `evidence` which hooks ran, and on what window.

    Exclusions apply first, reshaping goes in list order, and the first rule to force or rewind wins.
    """

    def __init__(
        self,
        declarations: Sequence[Declaration],
        rng: Rng,
        transcript: Transcript,
        ledger: Ledger,
        parent: RuleSet | None = None,
    ) -> None:
        self._declarations = declarations
        self._transcript = transcript
        self._ledger = ledger
        self._forbidden: dict[int, tuple[_Forbidden, ...]] = parent._forbidden.copy() if parent else {}
        self._taken_back: set[tuple[int, Token]] = parent._taken_back.copy() if parent else set()
        """The tokens that a rewind has forbidden, each with its position. A search's are not among them."""
        self.evidence: Evidence = parent._evidence_for(declarations) if parent else Evidence()
        self._last_shown: Step | None = parent._last_shown if parent else None
        """The latest step that a hook was given, which a rule may have kept to read later."""

        inherited = parent._members.copy() if parent else []
        self._members: list[_Member] = []
        for each in declarations:
            state = _state_for(each.rule, inherited)
            run = Run(state, rng, transcript, ledger, self.evidence, "thinking" not in each.prose)
            self._members.append(_Member(each.rule, run, each))
        self._using = {
            hook: [member for member in self._members if hook in member.declaration.hooks] for hook in HOOKS
        }

        self._masking = [member for member in self._members if member.declaration.is_masked]
        self._is_narrowed = any(each.prose != PROSE for each in declarations)
        self.waits: list[tuple[Declaration, Wait]] = []
        """The verdicts that the latest `review` or `ending` has left open."""
        self._leaving: list[_Member] = []
        """The rules whose `where` ends with the newest token, until their `ending` has run."""

    def _active(self, hook: str, step: Step | None = None) -> list[_Member]:
        """The rules with this hook whose `where` covers the next step, or without one the newest token."""
        if not self._is_narrowed:
            return self._using[hook]
        transcript = self._transcript
        if transcript.is_thinking or (step is not None and step.channel == "reasoning"):
            parts = {"thinking"}
        elif step is not None:
            parts = {"answer"}
        else:  # the token that closes the thinking also ends its last word
            parts = {"answer"} if transcript.answer_start < len(transcript.text) else set()
            parts |= {"thinking"} if self._has_just_closed_thinking() else set()
        return [
            each
            for each in self._using[hook]
            if each.declaration.prose & parts or each.declaration.prose == PROSE
        ]

    def _has_just_closed_thinking(self) -> bool:
        return self._transcript.offsets[-2:][0] < self._transcript.thinking_end

    def _evidence_for(self, declarations: Sequence[Declaration]) -> Evidence:
        """A fork in the midst of a step must not ask the same rule again, which would toss its coin twice."""
        evidence = self.evidence.copy()
        if declarations is not self._declarations:
            if "force" in evidence.hooks_run:
                evidence.declined_to_force = frozenset(id(member.rule) for member in self._members)
            evidence.hooks_run -= {"exclude", "force"}
            evidence.excluded = frozenset()
            evidence.allowed = evidence.masked_out = None
        return evidence

    def exclude(self, step: Step, candidate: Token | None = None) -> frozenset[Token]:
        """The tokens that must not come next.

        The rules are shown the candidate, which by default is the draft, even if the window lacks it. They
        are asked again within a step only if there is something new to show them.
        """
        evidence = self.evidence
        if self._using["exclude"]:
            unlisted = _unlisted(step, candidate)
            asked = evidence.excluded_in if "exclude" in evidence.hooks_run else None
            is_new_window = asked is None or asked.tokens is not step.tokens
            if is_new_window or unlisted not in (None, evidence.unlisted_candidate):
                self._ask_to_exclude(step, unlisted)
        excluded = evidence.excluded
        if self._masking:
            excluded = excluded.union(self._masked_out(step, _unlisted(step, candidate)))
        position = len(self._transcript.kept)
        if position in self._forbidden:
            return excluded.union(*(tokens() for tokens in self._forbidden[position]))
        return excluded

    def allowed(self, vocabulary: Vocabulary) -> PendingMask:
        """The ids that the masks of all the rules allow next."""
        if self.evidence.allowed is None:
            masks = [rule.allowed(vocabulary, run) for rule, run, _ in self._masking]
            self.evidence.allowed = functools.cache(
                lambda: functools.reduce(operator.and_, (mask() for mask in masks))
            )
        return self.evidence.allowed

    def _masked_out(self, step: Step, unlisted: Token | None) -> Collection[Token]:
        evidence = self.evidence
        if evidence.allowed is None:  # the window is a remembered one
            shown = step if unlisted is None else step.with_candidate(unlisted)
            return [token for rule, run, _ in self._masking for token in rule.exclude(shown, run)]
        if evidence.masked_out is None or evidence.masked_out[0] is not step:
            evidence.masked_out = step, frozenset(unflagged(step.tokens, evidence.allowed()))
        listed = evidence.masked_out[1]
        return listed if unlisted is None else listed.union(unflagged([unlisted], evidence.allowed()))

    def _ask_to_exclude(self, step: Step, unlisted: Token | None) -> None:
        evidence = self.evidence
        evidence.short_windows.pop("exclude", None)
        if evidence.excluded_in is not None and evidence.used_rng:
            # A hook has used run.rng. Calling it twice biases the result, so mark the step inexact.
            evidence.short_windows["exclude"] = evidence.excluded_in
        evidence.excluded_in = step

        shown = step if unlisted is None else step.with_candidate(unlisted)
        excluded = set()
        for rule, run, declaration in self._active("exclude", step):
            self._check_window("exclude", step, declaration.window)
            try:
                tokens = list(rule.exclude(shown, run))
            except _EMPTY_WINDOW_ERRORS:
                if step.tokens:
                    raise
                continue
            for token in tokens:
                if not isinstance(token, Token):
                    raise _wrong_return(rule, "exclude", "some of step.tokens", token)
                excluded.add(token)
        evidence.excluded = frozenset(excluded)
        evidence.unlisted_candidate = unlisted
        self._record("exclude", shown)

    def force(self, step: Step) -> Force | Stop | None:
        """The action of the first rule that forces or stops. The rules are asked once a step."""
        if "force" in self.evidence.hooks_run:
            return None
        action = None
        for member in self._active("force", step):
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
        self._check_window("force", step, member.declaration.needs.ranks)
        try:
            return member.rule.force(step, member.run)
        except _EMPTY_WINDOW_ERRORS:
            if step.tokens:
                raise
            self.evidence.short_windows["force"] = step
            return None

    def reshapes(self, step: Step) -> bool:
        """Whether the step lies within the `where` of a rule that reshapes."""
        return bool(self._active("reshape", step))

    def reshape(self, distribution: Distribution, step: Step, count: int | None = None) -> Distribution:
        """Apply the `reshape` hooks of all the rules, or of the first `count` of them."""
        for rule, run, _ in self._active("reshape", step)[:count]:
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
            except _NoWindow:
                return None
            if correction is not None:
                # It holds for the rule's own result, which a later rule would change.
                return correction if index == len(reshaping) - 1 else "redraw"
        return None

    def _incoming(self, step: Step, count: int) -> Distribution:
        """What the first `count` rules that reshape make of the step, for a correction to read."""
        ranks = [member.declaration.needs.ranks for member in self._using["reshape"][:count]]
        self._check_window("correction", step, max([1, *ranks]))
        if not step.tokens:
            raise _NoWindow
        distribution = step.distribution(ESTIMATED_RANKS) if count else step.with_lumped_tail()
        return self.reshape(distribution, step, count)

    def review(self, kept: Kept) -> Objection | None:
        """The first objection to the newest token. Every rule sees the token, whichever rule acts."""
        objection = None
        self.waits = []
        for rule, run, declaration in self._active("review"):
            action = rule.review(kept, run)
            if isinstance(action, Wait):
                self.waits.append((declaration, action))
                continue
            if action and not isinstance(action, Rewind | Stop):
                raise _wrong_return(rule, "review", "Rewind(...), Stop() or None", action)
            if action and (not objection or _splices_sooner(action, objection.action)):
                objection = Objection(declaration, action)
        self._check_kept_step()
        if self._is_narrowed and self._has_just_closed_thinking():
            self._leaving = [each for each in self._using["ending"] if each.declaration.prose == {"thinking"}]
        return objection or self._end_thinking()

    def ending(self) -> Objection | None:
        """The first objection to the prose ending here."""
        self.waits = []
        return self._ask_to_end(self._active("ending"))

    def _end_thinking(self) -> Objection | None:
        """For a rule that applies only to thinking, the prose ends here. Its `review` is settled first."""
        if self.waits or not self._leaving:
            return None
        leaving, self._leaving = self._leaving, []
        return self._ask_to_end(leaving)

    def _ask_to_end(self, members: Sequence[_Member]) -> Objection | None:
        for rule, run, declaration in members:
            action = rule.ending(run)
            self._check_kept_step()
            if isinstance(action, Wait):
                self.waits.append((declaration, action))
            elif isinstance(action, Rewind):
                return Objection(declaration, action)
            elif action:
                raise _wrong_return(rule, "ending", "Rewind(...) or None", action)
        return None

    async def settle(self) -> Objection | None:
        """Wait for the open verdicts, up to the first objection."""
        while self.waits:
            declaration, wait = self.waits.pop(0)
            if rewind := await wait.verdict():
                return Objection(declaration, rewind)
            if objection := self._end_thinking():
                return objection
        return None

    def unsettled(self) -> Objection | None:
        """What to cut off if the open verdicts cannot be waited for."""
        return Objection(self.waits[0][0], self.waits[0][1].otherwise) if self.waits else None

    def rewound(self, position: int, by: AnyRule | None) -> None:
        self.waits = []
        self._leaving = []
        self._forbidden = {start: each for start, each in self._forbidden.items() if start <= position}
        self._taken_back = {(start, token) for start, token in self._taken_back if start <= position}
        for rule, run, _ in self._using["rewound"]:
            rule.rewound(position, rule is by, run)

    def forbid(self, position: int, tokens: _Forbidden) -> None:
        """Exclude what `tokens` then returns at `position`, until a rewind goes past it."""
        self._forbidden[position] = (*self._forbidden.get(position, ()), tokens)

    def forbid_taken_back(self, position: int, token: Token) -> None:
        self.forbid(position, lambda: [token])
        self._taken_back.add((position, token))

    def was_taken_back(self, position: int, token: Token) -> bool:
        return (position, token) in self._taken_back

    def reach(self, position: int) -> int:
        """The earliest position that the rules might rewind to between them, from text that ends there.

        One rule's rewind can revive another's partial match, so this iterates to a fixed point.
        """
        transcript = self._transcript
        if self._using["ending"]:
            # A stop string cuts the output back too, and its end can complete a word.
            position = transcript.start_of_stop(position)
        reaching = self._active("reach")
        while reaching:
            earlier = min(rule.reach(position, run) for rule, run, _ in reaching)
            if earlier >= position:
                break
            if earlier <= transcript.final:
                return transcript.final
            position = earlier
        return position

    def _check_window(self, hook: str, step: Step, ranks: int) -> None:
        if step.lacks(ranks):
            self.evidence.short_windows[hook] = step

    def _check_kept_step(self) -> None:
        """A rule may have kept a step, and read its entropy only after the token."""
        if self._last_shown and self._last_shown.estimated:
            self._ledger.note("estimated_entropy")
            self._last_shown = None

    def _record(self, hook: str, step: Step) -> None:
        self.evidence.hooks_run.add(hook)
        self._last_shown = None if step.estimated else step
        if step.estimated and not self.evidence.read_estimate:
            self.evidence.read_estimate = True
            self._ledger.note("estimated_entropy")


def _splices_sooner(action: Rewind | Stop, first: Rewind | Stop) -> bool:
    """Whether `action` splices earlier in a token than `first`, which would insert the other's match."""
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
