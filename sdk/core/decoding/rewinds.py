"""How a rule's rewind is carried out, by the best means that the backend has. See `Means` in plan."""

from __future__ import annotations

from forkpoint.core.contracts.rule import AnyRule
from forkpoint.core.contracts.run import Rewind
from forkpoint.core.decoding.decision import Backtrack, Edit, Redraws
from forkpoint.core.decoding.evidence import Event
from forkpoint.core.decoding.plan import means_for
from forkpoint.core.decoding.sequence import REDRAW_MARGIN, SequenceState
from forkpoint.core.errors import ConfigError

_PATIENCE = 4  # times the tries, for a rule that asked only for a new draw and may mean to reject most


def carry_out(rewind: Rewind, rule: AnyRule, sequence: SequenceState) -> Backtrack | Edit:
    """The decision that stands for a rule's rewind."""
    _check_open(rewind, rule, sequence)
    means = means_for(rule, sequence.context.capabilities)
    if rewind.gives_up and not sequence.is_halted:
        return _giving_up(rewind, rule, sequence)
    if means == "edit" and not sequence.is_halted:
        return Edit(rewind.position, sequence.gate_at(rewind.position), rule, rewind.then, rewind.rest)
    if sequence.is_halted or (means == "token" and not rewind.exclude):
        return _as_asked(rewind, rule, sequence)
    if means == "token":
        return _excluding(rewind, rule, sequence)
    if means == "text":
        return _redrawing(rewind, rule, sequence)
    return _giving_up(rewind, rule, sequence)  # under whole_reply, only this attempt ends


def _check_open(rewind: Rewind, rule: AnyRule, sequence: SequenceState) -> None:
    final = sequence.transcript.final
    if not final <= rewind.position < sequence.position:
        raise ConfigError(
            f"{rule.title()} rewound to position {rewind.position}, but only {final} to "
            f"{sequence.position - 1} are open. Its `reach` must say how far back it may go."
        )


def _as_asked(rewind: Rewind, rule: AnyRule, sequence: SequenceState) -> Backtrack:
    return Backtrack(rewind.position, sequence.gate_at(rewind.position), by=rule, then=rewind.then)


def _excluding(rewind: Rewind, rule: AnyRule, sequence: SequenceState) -> Backtrack:
    """Where a token stands that is already excluded, there was no other. A later one breaks the text too."""
    for position in range(rewind.position, sequence.position):
        token = sequence.transcript.kept[position].token
        if token not in sequence.rules.forbidden_at(position):
            return Backtrack(position, sequence.gate_at(position), by=rule, then=rewind.then, forbid=token)
    return _giving_up(rewind, rule, sequence)


def _redrawing(rewind: Rewind, rule: AnyRule, sequence: SequenceState) -> Backtrack:
    # A rule that excludes nothing has all that it needs. It is only helped on, which strict would not have.
    if rewind.then or (sequence.context.ledger.strict and not rewind.exclude):
        return _as_asked(rewind, rule, sequence)

    redraws = _count_failure(rewind.position, sequence.redraws)
    patience = 1 if rewind.exclude else _PATIENCE
    if redraws.failures >= patience * rule.needs.tries:
        return _giving_up(rewind, rule, sequence)

    position = _further_back(rewind.position, _distance(redraws.failures // patience), sequence)
    if rewind.exclude or position < rewind.position:
        sequence.rules.evidence.events.add(Event.REDRAWN)
    return Backtrack(position, sequence.gate_at(position), by=rule, redraws=redraws)


def _count_failure(position: int, counted: Redraws | None) -> Redraws:
    """Each place has its own count, which ends when the text gets past it."""
    while counted and counted.position < position:
        counted = counted.later
    if counted and counted.position == position:
        return Redraws(position, counted.failures + 1, counted.later)
    return Redraws(position, 1, counted)


def _distance(failures: int) -> int:
    """How many more tokens to take back: 0, 0, 1, 1, 2, 2, 4, 4, and 8 from then on."""
    doublings = (failures - 3) // 2
    return 0 if doublings < 0 else min(1 << doublings, REDRAW_MARGIN)


def _further_back(position: int, distance: int, sequence: SequenceState) -> int:
    """Not into final text, nor into reasoning that the server keeps apart."""
    transcript = sequence.transcript
    earliest = max(transcript.final, position - distance)
    while position > earliest and transcript.kept[position - 1].channel == "answer":
        position -= 1
    return transcript.character_start(position)


def _giving_up(rewind: Rewind, rule: AnyRule, sequence: SequenceState) -> Backtrack:
    return Backtrack(rewind.position, sequence.gate_at(rewind.position), by=rule, gives_up=True)
