"""Carrying out a rule's rewind, by the best method that the backend has. See `RewindMethod` in the plan."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NoReturn

from forkpoint.core.contracts.ledger import Halt
from forkpoint.core.contracts.run import Rewind
from forkpoint.core.decoding.editing import EditedCursor
from forkpoint.core.decoding.sequence import Rejections, SequenceState
from forkpoint.core.errors import ConfigError
from forkpoint.core.plan.declarations import Declaration
from forkpoint.core.plan.rules import rewind_method

REDRAW_MARGIN = 8
"""How many tokens before a rule's rewind may be drawn again too, and so are held back from the stream."""

# A rule that asks only for a new draw may mean to reject most draws, so it gets this many times its tries.
_PATIENCE = 4
_GREEDY_SHARE = 1 / 6  # of its tries, which makes 3: a rule with state may want to see the same text again
_LONGEST_STALL = 128  # rewinds, for a rule with the default tries or fewer
_NEGLIGIBLE = 1e-6  # as the probability of all the alternatives to a token


def carry_out(rewind: Rewind, by: Declaration, sequence: SequenceState) -> None:
    """Take back what the rule objects to, and see to it that other text can come.

    Raises:
        Halt: If no way round the text is left. The sequence then ends before that text.
    """
    _check_open(rewind, by, sequence)
    transcript = sequence.transcript
    until = min(rewind.until or sequence.position, sequence.position)
    rejected = transcript.text[transcript.offsets[rewind.position] : transcript.offsets[until]]
    sequence.record_rejection(by, rewind, rejected.decode(errors="ignore"))
    if until < sequence.position:
        sequence.drop_run_ahead(until)

    method = rewind_method(by, sequence.shared.capabilities)
    if sequence.is_halted:
        sequence.take_back(rewind.position, by.rule)
    elif rewind.gives_up or method in ("whole_reply", "cut", "auto") or _has_stalled(by, sequence):
        _give_up(rewind, by, sequence)
    elif method == "edit":
        sequence.shared.ledger.note("edited_text")
        sequence.cursor = EditedCursor.after_edit(sequence.cursor, rewind.position, rewind.rest)
        sequence.take_back(rewind.position, by.rule, rewind.then)
    elif method == "resume" and rewind.exclude:
        _exclude(rewind, by, sequence)
    else:
        _draw_again(rewind, by, sequence)


def _check_open(rewind: Rewind, by: Declaration, sequence: SequenceState) -> None:
    final = sequence.transcript.final
    if not final <= rewind.position < sequence.position:
        raise ConfigError(
            f"{by.rule.title()} rewound to position {rewind.position}, but only {final} to "
            f"{sequence.position - 1} are open. Its `reach` must say how far back it may go."
        )


def _has_stalled(by: Declaration, sequence: SequenceState) -> bool:
    """Count a rewind. True if the reply has got no further for too many of them, on a backend that bills."""
    progress = (sequence.transcript.final, sequence.position)
    if progress > sequence.best_progress:
        sequence.best_progress = progress
        sequence.stalled_rewinds = 0
    sequence.stalled_rewinds += 1
    limit = max(_LONGEST_STALL, 2 * _PATIENCE * by.needs.tries)
    return sequence.stalled_rewinds >= limit and sequence.shared.ledger.requests > 0


def _give_up(rewind: Rewind, by: Declaration, sequence: SequenceState) -> NoReturn:
    sequence.take_back(rewind.position, by.rule)
    sequence.given_up_by = by
    if not sequence.is_attempt:
        sequence.shared.ledger.note("cut_short")
    raise Halt(by.rule.stands_for.gives_up_as)


def _exclude(rewind: Rewind, by: Declaration, sequence: SequenceState) -> None:
    """Rule out the first rejected token. If it had no alternative last time, rule out the next one."""
    for position in range(rewind.position, sequence.position):
        if not sequence.rules.was_taken_back(position, sequence.transcript.kept[position].token):
            sequence.take_back_and_forbid(position, by.rule, rewind.then)
            return
    _give_up(rewind, by, sequence)


def _draw_again(rewind: Rewind, by: Declaration, sequence: SequenceState) -> None:
    """Rejection sampling, which is exact. It gets help, and a note, only if the text keeps coming."""
    rejections = _count_rejection(rewind.position, sequence)
    patience = 1 if rewind.exclude else _PATIENCE
    if len(rejections.texts) >= patience * by.needs.tries:
        _give_up(rewind, by, sequence)

    position = rewind.position
    must_stay_exact = sequence.shared.ledger.strict and not rewind.exclude
    if rewind.then or must_stay_exact:
        sequence.take_back(position, by.rule, rewind.then)
        return

    repeats = rejections.texts.count(sequence.cursor.node)
    most_repeats = math.ceil(by.needs.tries * _GREEDY_SHARE) if sequence.plan.is_greedy else by.needs.tries
    was_certain = all(kept.behavior_logprob == 0 for kept in sequence.transcript.kept[position:])
    if rewind.until and (was_certain or sequence.plan.is_greedy):
        most_repeats = 1  # the same piece would come again, and get the same verdict
    is_stuck = repeats >= most_repeats
    if sequence.shared.capabilities.ranks:
        if is_stuck or rejections.diverted_at:
            _divert(position, sequence)
    elif is_stuck or by.fallback:  # a rule that only judges text is helped from its first rewind
        position = _further_back(position, len(rejections.texts) // patience, sequence)
        if rewind.exclude or position < rewind.position:
            sequence.shared.ledger.note("redrawn")
        if sequence.plan.is_greedy:
            sequence.sample_until = max(rewind.position + REDRAW_MARGIN, sequence.position)
    sequence.take_back(position, by.rule)


def _count_rejection(position: int, sequence: SequenceState) -> Rejections:
    """Count a rejection at this position. The counts of later positions end, as their text is taken back."""
    final = sequence.transcript.final
    counts = {start: each for start, each in sequence.rejections.items() if final <= start <= position}
    earlier = counts.get(position, Rejections())
    counts[position] = replace(earlier, texts=(*earlier.texts, sequence.cursor.node))
    sequence.rejections = counts
    return counts[position]


def _divert(start: int, sequence: SequenceState) -> None:
    """Exclude one token of the rejected text from that text's path, if any token had an alternative.

    The token that the model was least sure of goes first. Positions then take turns, so that one doubtful
    token cannot use up the tries while the fault lies elsewhere.
    """
    transcript = sequence.transcript
    rejections = sequence.rejections[start]
    options = []
    for position in range(start, sequence.position):
        kept = transcript.kept[position]
        excluded = sequence.diversions.get(sequence.cursor.node_at(position), {})
        logprob = kept.recorded_logprob
        left = 1 - sum(excluded.values())
        probability = left / 2 if logprob is None else math.exp(logprob)
        is_free = kept.origin == "sampled" and not transcript.is_inside_character(position)
        if is_free and kept.token not in excluded and left - probability > _NEGLIGIBLE:
            options.append(
                (rejections.diverted_at.count(position), probability / left, position, probability)
            )
    if not options:
        return

    *_, position, probability = min(options)
    sequence.shared.ledger.note("repeated_text")
    node = sequence.cursor.node_at(position)
    token = transcript.kept[position].token
    sequence.diversions[node] = {**sequence.diversions.get(node, {}), token: probability}
    sequence.rejections[start] = replace(rejections, diverted_at=(*rejections.diverted_at, position))


def _further_back(position: int, failures: int, sequence: SequenceState) -> int:
    """The position to redraw from. With each failure it is 0, 0, 1, 1, 2, 2, 4, 4, then 8 tokens earlier.

    It is never in final text, nor in reasoning that the server sends apart.
    """
    transcript = sequence.transcript
    doublings = (failures - 3) // 2
    distance = 0 if doublings < 0 else min(1 << doublings, REDRAW_MARGIN)
    earliest = max(transcript.final, position - distance)
    while position > earliest and transcript.kept[position - 1].channel == "answer":
        position -= 1
    return transcript.character_start(position)
