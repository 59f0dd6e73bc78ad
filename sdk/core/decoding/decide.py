"""What a step comes to. Nothing here waits, or moves the sequence.

These functions change only the random generator, the rules' own states and the step's evidence.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from forkpoint.core.contracts.run import Rewind, Stop
from forkpoint.core.decoding.call_odds import (
    draw_marker,
    protected_markers,
    ranks_for_call_odds,
    refused_markers,
)
from forkpoint.core.decoding.decision import (
    NOT_FETCHED,
    Backtrack,
    BeginCall,
    Commit,
    Decision,
    Edit,
    Emit,
    Finish,
    Insert,
    Refetch,
)
from forkpoint.core.decoding.ending import try_finish
from forkpoint.core.decoding.evidence import Event, WindowMissing
from forkpoint.core.decoding.openers import Markers, towards_thinking
from forkpoint.core.decoding.rewinds import carry_out
from forkpoint.core.decoding.sequence import Pending, SequenceState
from forkpoint.core.decoding.target import rules_target
from forkpoint.core.decoding.tool_gate import Phase, Switch, ToolGate
from forkpoint.core.errors import BackendError
from forkpoint.core.sampling import verify
from forkpoint.core.sampling.distribution import Target
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Token

_REDRAFTS = 2  # in the hope that the server begins a split character that the rules want


def decide(step: Step, sequence: SequenceState) -> Decision:
    """The next token, or what must happen first. The order is fixed: a pending token, force, one draw.

    Each of the three gives way to the exclusions.
    """
    decision = forced_decision(step, sequence)
    return _draw(step, sequence) if decision is None else decision


def forced_decision(step: Step, sequence: SequenceState) -> Decision | None:
    """What settles the step without a draw, if anything does."""
    if sequence.pending:
        decision = _take_pending(sequence.pending, step, sequence)
        if decision is not None:
            return decision
    if step is NOT_FETCHED:
        return _fresh_draft(sequence)
    if not step.tokens and step.draft is None:  # a backend of windows alone, which was asked for no ranks
        can_widen = sequence.is_steered and _can_ask_for_window(sequence)
        return _wider_window(sequence.plan.target_ranks, sequence) if can_widen else _fresh_draft(sequence)
    if step.channel == "tool" or not sequence.is_steered:
        return _accept_draft(step, sequence)

    sequence.rules.exclude(step)
    action = sequence.rules.force(step)
    if action is None:
        return None
    if isinstance(action, Stop):
        return try_finish("stop", sequence.gate, sequence)
    if isinstance(action.what, str):
        return Insert(action.what)
    return _take(action.what, step, sequence)


def decide_markup(step: Step, sequence: SequenceState) -> Decision | None:
    """What settles a step before a search may choose at it. The opening of thinking is not the search's."""
    decision = forced_decision(step, sequence)
    if decision is not None or not step.tokens:
        return decision
    transcript = sequence.transcript
    likeliest = step.tokens[0]
    # A newline that follows the marker is part of it.
    has_just_opened = transcript.is_thinking and transcript.follows_marker and not transcript.sections[0]
    is_newline = has_just_opened and likeliest.bytes.startswith(b"\n") and likeliest.bytes.isspace()
    return _draw(step, sequence) if is_newline or likeliest in towards_thinking(transcript, step) else None


# Without a draw.


def _take_pending(pending: Pending, step: Step, sequence: SequenceState) -> Emit | Refetch | None:
    """The pending token. None if an exclusion overrules it, so that the step goes on without it."""
    token = pending.tokens[0]
    evidence = sequence.rules.evidence
    if pending.source == "chosen":
        decision = _take(token, step, sequence)
        if decision is None:
            evidence.events.add(Event.OVERRULED)
        return decision

    can_fetch = _can_ask_for_window(sequence) and _can_resume(sequence)
    if can_fetch and _wants_window(token, step, sequence):
        return _wider_window(ALL if _has_all_logits(sequence) else max(sequence.ranks, 1), sequence)
    try:
        excluded = sequence.rules.exclude(step, token, can_fetch=can_fetch and step is NOT_FETCHED)
    except WindowMissing:
        return _wider_window(max(sequence.ranks, 1), sequence)
    if token in excluded:
        # That an exclusion beats a force is how rules compose. Text that is broken off, or that was to
        # stand in for what a rewind took back, is a loss.
        was_forced_here = "force" in evidence.hooks_run
        if not was_forced_here:
            evidence.events.add(Event.OVERRULED)
        return None

    # It carries on from the token before it, even where the server was about to stop thinking.
    channel = sequence.cursor.channels[-1] if sequence.cursor.channels else step.channel
    closer = sequence.cursor.format.thinking.closer.encode()
    if b"".join(token.bytes for token in pending.tokens).startswith(closer):
        channel = "answer"
    return Emit(token, "inserted", replace(step, channel=channel), step.logprob_of(token), 0.0)


def _wants_window(token: Token, step: Step, sequence: SequenceState) -> bool:
    """Whether to ask for the window of an inserted token: if that is cheap, or its record will be read."""
    if _has_all_logits(sequence):
        return step.unlisted_mass > 0 and token not in step.tokens
    return step is NOT_FETCHED and (sequence.context.search_ranks > 0 or sequence.plan.reads_logprobs)


def _take(token: Token, step: Step, sequence: SequenceState) -> Emit | None:
    """A token that a rule or a search has picked. None if it cannot come next."""
    if token in sequence.rules.exclude(step, token):
        return None
    is_drafted = step.draft is not None and step.draft.token == token
    if not (token.resumable or is_drafted):
        sequence.rules.evidence.events.add(Event.SPLIT_CHARACTER)
        return None
    return Emit(token, "chosen", step, step.logprob_of(token))


def _accept_draft(step: Step, sequence: SequenceState) -> Emit:
    draft = step.draft
    if draft is None:
        raise BackendError(
            "The backend takes tools or a response_format, but drafted no token for them. Its cursor's "
            "`fetch` must set `Step.draft` when `ask.form` is not 'prose'."
        )
    gate = sequence.gate
    if gate and gate.form in ("call", "typed") and not gate.is_steered:
        draw_logprob = draft.behavior_logprob  # a grammar is at work, of which the window shows nothing
    elif sequence.plan.binding or not sequence.is_steered:
        draw_logprob = verify.draft_logprob(step, draft)
    else:
        draw_logprob = None  # it was drafted under a hint, and stands only for want of a window
    return Emit(draft.token, "backend", step, draft.logprob, draw_logprob)


def _fresh_draft(sequence: SequenceState) -> Refetch:
    evidence = sequence.rules.evidence
    if evidence.redrafts > _REDRAFTS:
        raise BackendError(
            "The backend gave no token that can come next. Its cursor's `fetch` must return a `Step` with "
            "likely `tokens` and their `logprobs`, or with a `draft`."
        )
    evidence.redrafts += 1
    return Refetch()


def _has_all_logits(sequence: SequenceState) -> bool:
    return sequence.context.capabilities.ranks == ALL


def _can_ask_for_window(sequence: SequenceState) -> bool:
    return sequence.context.capabilities.ranks > 0 and Event.WIDENED not in sequence.rules.evidence.events


def _can_resume(sequence: SequenceState) -> bool:
    """Whether a request can begin here. Only a backend of token ids can begin inside a character."""
    transcript = sequence.transcript
    if sequence.is_edited:
        return False
    return not transcript.is_inside_character(sequence.position) or transcript.kept[-1].token.resumable


def _wider_window(ranks: int, sequence: SequenceState) -> Refetch:
    sequence.rules.evidence.events.add(Event.WIDENED)
    return Refetch(ranks)


# The draw.


def _draw(step: Step, sequence: SequenceState) -> Decision:
    plan = sequence.plan
    excluded = sequence.rules.exclude(step)
    refused = refused_markers(step, sequence)

    # A binding draft already follows the rules, unless they have excluded something. A backend that
    # gives only windows has its tokens drawn here.
    if plan.binding and not excluded:
        if step.draft and step.draft.token not in refused:
            decision = _corrected(step, sequence) if plan.samplers else _accept_draft(step, sequence)
            if decision is not None:
                return decision
        evidence = sequence.rules.evidence
        is_from_memory = step.draft is None and sequence.cursor.remembered(step)
        has_asked_again = evidence.redrafts > 0 or Event.WIDENED in evidence.events
        if is_from_memory and not has_asked_again:
            return _fresh_draft(sequence)

    if not step.tokens:
        return _without_window(step, excluded.union(refused), sequence)
    if sequence.gate or sequence.cursor.format.thinks:
        markers = protected_markers(step, sequence)
        if markers or sequence.keeps_call_odds:
            return _draw_beside_markers(markers, step, excluded.union(refused), sequence)
    ranks = min(plan.target_ranks + len(excluded), ALL)
    if _can_widen(step, ranks, sequence):
        return _wider_window(ranks, sequence)
    target = rules_target(step, excluded, ranks, sequence.rules, refused)
    return _sample(target, step, 0.0, sequence)


def _corrected(step: Step, sequence: SequenceState) -> Emit | None:
    """A draft of the backend's own samplers, or the token that corrects it. None has the step drawn here."""
    rules = sequence.rules
    if protected_markers(step, sequence):
        return None  # those samplers know of no marker
    owed = rules.correction(step)
    if isinstance(owed, str):
        return None
    if owed is not None and sequence.rng.chance(float(owed.sum())):
        owed_rank = sequence.rng.pick(owed)
        if step.tokens[owed_rank].resumable:
            return _drawn(owed_rank, None, step)
        rules.evidence.events.add(Event.SPLIT_CHARACTER)

    emit = _accept_draft(step, sequence)
    ranks = sequence.plan.target_ranks
    rank = step.draft.rank if step.draft else None
    if rank is None or step.lacks(ranks) or not sequence.context.ledger.logprobs:
        return emit
    target = rules_target(step, (), ranks, rules)  # the window is wide enough for a behaviour logprob
    draw_logprob = math.log(target[rank]) if target is not None and target[rank] > 0 else None
    return Emit(emit.token, emit.source, step, emit.logprob, draw_logprob)


def _without_window(step: Step, excluded: frozenset[Token], sequence: SequenceState) -> Decision:
    """The backend sent only a draft. It stands if it may, and otherwise a window is asked for."""
    evidence = sequence.rules.evidence
    is_allowed = step.draft is not None and step.draft.token not in excluded
    was_asked_for = is_allowed and not sequence.plan.binding  # and would be withheld again
    if not was_asked_for and step.channel == "answer" and _can_ask_for_window(sequence):
        return _wider_window(min(sequence.plan.target_ranks + len(excluded), ALL), sequence)
    evidence.short_windows["reshape"] = step
    return _accept_draft(step, sequence) if is_allowed else _dead_end(step, sequence)


def _draw_beside_markers(
    found: Markers, step: Step, excluded: frozenset[Token], sequence: SequenceState
) -> Decision:
    """First the model's own chance of heading for a call or for thinking, and then the rules' choice."""
    markers = {token: is_whole for token, is_whole in found.items() if token not in excluded}
    marker_ranks = ranks_for_call_odds(markers, sequence)
    ranks = min(sequence.plan.target_ranks + len(excluded) + len(markers), ALL)
    if _can_widen(step, max(ranks, marker_ranks), sequence):
        return _wider_window(max(ranks, marker_ranks), sequence)
    if step.lacks(marker_ranks):
        sequence.rules.evidence.short_windows["markers"] = step

    outcome = draw_marker(step, markers, sequence)
    if isinstance(outcome, Emit):
        return outcome
    target = rules_target(step, excluded.union(markers), ranks, sequence.rules)
    return _sample(target, step, outcome.logprob, sequence)


def _can_widen(step: Step, ranks: int, sequence: SequenceState) -> bool:
    """Whether a draw that reads `ranks` ranks lacks some that the backend would list, were it asked."""
    if not step.lacks(ranks) or Event.WIDENED in sequence.rules.evidence.events:
        return False
    wanted = min(ranks, step.vocabulary)
    was_asked_for = wanted <= sequence.ranks
    return not was_asked_for and wanted <= sequence.context.capabilities.ranks


def _sample(target: Target | None, step: Step, logprob_so_far: float, sequence: SequenceState) -> Decision:
    """Draw from the rules' target, and keep the draft as often as that allows."""
    if target is None:
        return _dead_end(step, sequence)
    sequence.rules.evidence.target = target
    rank = verify.draw(target, step, sequence.rng)
    if step.tokens[rank].resumable or (step.draft and step.draft.rank == rank):
        return _drawn(rank, logprob_so_far + math.log(target[rank]), step)
    return _around_split_character(target, step, sequence)


def _around_split_character(target: Target, step: Step, sequence: SequenceState) -> Decision:
    """The draw fell on part of a character, which only the server can go on from.

    Any draft that the rules allow is the next best thing. Whole tokens come last, since in a script of
    split characters they are the ones that do not belong.
    """
    evidence = sequence.rules.evidence
    evidence.events.add(Event.SPLIT_CHARACTER)
    if step.draft and step.draft.rank is not None and target[step.draft.rank] > 0:
        return _drawn(step.draft.rank, None, step)
    if evidence.redrafts < _REDRAFTS:
        return _fresh_draft(sequence)
    excluded = sequence.rules.exclude(step).union(token for token in step.tokens if not token.resumable)
    whole = rules_target(step, excluded, sequence.plan.target_ranks, sequence.rules)
    if whole is None:
        return _dead_end(step, sequence)
    return _drawn(sequence.rng.pick(np.asarray(whole)), None, step)


def _drawn(rank: int, draw_logprob: float | None, step: Step) -> Emit:
    # The draft has its bytes settled, where a listed part of a character may not.
    token = step.draft.token if step.draft and step.draft.rank == rank else step.tokens[rank]
    return Emit(token, "drawn", step, step.logprobs.item(rank), draw_logprob)


def _dead_end(step: Step, sequence: SequenceState) -> Decision:
    """The rules leave nothing. Take back the token that led here or, if that is final, let the model draw."""
    position = sequence.position - 1
    # A token that stands for want of any other would only come again.
    if position >= sequence.transcript.final and position != sequence.fallback_position:
        culprit = sequence.transcript.kept[position].token
        return Backtrack(position, sequence.gate_at(position), forbid=culprit)
    if step.draft:
        return Emit(step.draft.token, "fallback", step, step.draft.logprob)
    weights = step.probabilities * [token.resumable for token in step.tokens]
    if not weights.any():
        return _fresh_draft(sequence)
    rank = sequence.rng.pick(weights)
    return Emit(step.tokens[rank], "fallback", step, step.logprobs.item(rank))


# After a token.


def review(sequence: SequenceState) -> Backtrack | Edit | BeginCall | Commit | Finish:
    """What follows from the newest token: a switch to or from a call, a rule's objection, or the end."""
    transcript = sequence.transcript
    kept = transcript.kept[-1]
    gate = sequence.gate
    if gate:
        switch = _switch_after_token(gate, sequence)
        if switch.position is not None and switch.is_in_place:
            return BeginCall(switch.position, switch.gate)
        if switch.position is not None:
            return Backtrack(switch.position, switch.gate, then=switch.then)
        gate = switch.gate

    # `sequence` still has the gate under which the token came, and `gate` is the one that follows it.
    is_prose = sequence.is_steered and kept.channel != "tool"
    verdict = sequence.rules.review(kept) if is_prose else None
    if verdict and isinstance(verdict.action, Rewind):
        return carry_out(verdict.action, verdict.rule, sequence)
    if verdict or kept.token.is_end or transcript.stopped_at is not None:
        return try_finish("stop", gate, sequence)
    if sequence.position >= sequence.context.max_tokens:
        return try_finish("length", gate, sequence)

    if gate is None:
        return Commit(sequence.reach(), None)
    if gate.phase is Phase.PROSE_ENDING and not is_prose:
        return Commit(transcript.final, gate)  # a rule may yet object to the prose ending here
    if sequence.call_parser and not sequence.call_parser.names:
        return Commit(transcript.final, gate)  # it may yet turn out to be no call that can be read
    final = gate.reach(transcript, sequence.reach() if is_prose or gate.is_steered else sequence.position)
    return Commit(final, gate if sequence.pending else gate.after_review(transcript))


def _switch_after_token(gate: ToolGate, sequence: SequenceState) -> Switch:
    was_hint = gate.is_steered and not sequence.plan.binding
    switch = gate.after_token(sequence.transcript, was_hint)
    if switch.is_second_chance:
        sequence.rules.evidence.events.add(Event.SKEWED_CALL)
    return switch
