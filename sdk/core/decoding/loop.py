"""The steps that every token goes through. This is the only file of the folder that waits for the backend."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import Literal

from forkpoint.core.contracts.backend import Ask
from forkpoint.core.contracts.ledger import Halt
from forkpoint.core.contracts.rule import TEXT_HOOKS
from forkpoint.core.contracts.run import Rewind, Stop
from forkpoint.core.decoding.decision import STEERED_CHANNELS, Decision
from forkpoint.core.decoding.draw import Drawer
from forkpoint.core.decoding.rewinds import REDRAW_MARGIN, carry_out
from forkpoint.core.decoding.rule_set import Objection
from forkpoint.core.decoding.sequence import SequenceState
from forkpoint.core.errors import BackendError
from forkpoint.core.sampling.distribution import NEUTRAL
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Token

_STEPS_PER_TOKEN = 50  # ends a generation whose rules undo each other for ever
_STEPS_BETWEEN_YIELDS = 64  # a remembered window never waits, and must not starve the event loop
_MOST_DRAFTS = 16  # at one position, where the rules leave only characters that the server must draft itself
_CHARACTER_ROOM = 8  # a server shows a character only once it is whole, so drafts run past a pause
_WINDOW_HOOKS = ("exclude", "force")

Verdict = Literal["kept", "rewound", "stopped", "waiting"]

_NOT_FETCHED = Step(withheld="partial_window")
"""The step of an inserted token, unless something reads its window."""


class TokenLoop:
    """Decides one token at a time. The caller adds the token to the sequence, and then calls `review`."""

    def __init__(self, sequence: SequenceState, drawer: Drawer) -> None:
        self._sequence = sequence
        self._shared = sequence.shared
        self._hooks = sequence.plan.hooks
        self._drawer = drawer
        self._allowed = sequence.rules.allowed if sequence.plan.has_mask else None
        self._steps_left = _STEPS_PER_TOKEN * (sequence.shared.max_tokens + 20)

    def ask_for_drafts(self, until: int) -> Ask:
        """What to ask of the backend to steer the tokens up to position `until`."""
        sequence = self._sequence
        plan = sequence.plan
        is_corrected = bool(plan.samplers) and any(rule.uses("correction") for rule in plan.rules)
        intervenes = is_corrected or plan.intervenes
        only_reviews = plan.trusts_drafts and not plan.samplers and self._hooks.isdisjoint(_WINDOW_HOOKS)
        return Ask(
            ranks=self._drawer.ranks,
            limit=min(until + _CHARACTER_ROOM, self._shared.max_tokens),
            rng=sequence.rng,
            sampling=plan.sampling,
            binding=plan.trusts_drafts,
            attention=plan.needs.attention and self._shared.capabilities.attention,
            watched=len(sequence.transcript.stops) > 0 or intervenes,
            avoid=plan.avoid,
            samplers=plan.samplers,
            # A reply that a rule drops would go on being billed until the others of its request end.
            may_share=plan.trusts_drafts and not (intervenes or self._shared.has_one_branch),
            reads_windows=self._shared.records_windows or not only_reviews,
            constraint=None if sequence.rewinds else plan.draft_constraint,
            allowed=self._allowed,
        )

    def ask_for_window(self, ranks: int) -> Ask:
        """What to ask of the backend to see the next window, without a draft."""
        sequence = self._sequence
        attention = sequence.plan.needs.attention and self._shared.capabilities.attention
        ranks = max(ranks, sequence.plan.ranks)
        return Ask(ranks, sequence.position + 1, sequence.rng, attention=attention, allowed=self._allowed)

    async def before_draw(self, ask: Ask) -> Decision | Stop | Step:
        """Take an inserted or a forced token if there is one. Otherwise return the step to draw from."""
        sequence = self._sequence
        if self._count_step():
            await asyncio.sleep(0)

        step = _NOT_FETCHED
        if sequence.pending_text:
            await self._tokenize_pending()
        if sequence.pending:
            remembered = sequence.cursor.node.step
            step = await self._window_to_insert(remembered.without_draft() if remembered else step, ask)
            if inserted := self._drawer.take_pending(step):
                return inserted

        if step is _NOT_FETCHED:
            step = await sequence.cursor.peek(ask)
            if not step.tokens and step.draft is None:
                step = await self._instead_of_empty(step, ask)
        if "force" not in self._hooks or step.channel not in STEERED_CHANNELS:
            return step
        if step.draft and step.draft.is_constrained:
            return step

        sequence.excluded(step)  # the docs promise that `exclude` runs before `force`
        action = sequence.rules.force(step)
        if action is None or isinstance(action, Stop):
            return action or step
        if isinstance(action.what, Token):
            return self._drawer.take_chosen(action.what, step) or step
        sequence.pending_text = action.what
        await self._tokenize_pending()
        if not sequence.pending:
            return step
        step = await self._window_to_insert(step, ask)
        return self._drawer.take_pending(step) or step

    async def draw(self, step: Step, ask: Ask) -> Decision | None:
        """Draw the token under the rules. None if they left nothing, and the token before was taken back."""
        drawer = self._drawer
        if step.decode:
            if decision := drawer.accept_draft(step):
                return decision
            step = step.decoded()
        if step.draft is None and self._lacks_only_a_draft(step, ask):
            step = await self._new_draft(ask)
        for redrafts in range(_MOST_DRAFTS):
            decision = drawer.accept_draft(step)
            if decision is None and (ranks := drawer.missing_ranks(step)):
                step = await self._widen(step, ranks, ask)
                decision = drawer.accept_draft(step)

            outcome = decision or drawer.draw(step, redrafts)
            if isinstance(outcome, Decision):
                return outcome
            if outcome == "dead_end":
                if self._back_out():
                    return None
                if decision := drawer.draw_without_rules(step):
                    return decision
            # A greedy server would only draft the same character again.
            is_stuck = self._sequence.plan.is_greedy and step.draft is not None
            fresh = await self._new_draft(replace(ask, sampling=NEUTRAL) if is_stuck else ask)
            step = step.with_draft(fresh.draft) if step.tokens and not fresh.tokens else fresh
        if outcome == "dead_end":
            raise _no_token_error()
        self._shared.ledger.note("cut_short", "The server kept drafting characters that a rule excludes.")
        raise Halt("rejected")

    def choose(self, token: Token, step: Step) -> Decision | None:
        """Take a search's token, or draw one if it is excluded. None if that draw needs a request."""
        self._sequence.pending = ()
        if chosen := self._drawer.take_chosen(token, step):
            return chosen
        self._shared.ledger.note("overruled")
        outcome = None if self._drawer.missing_ranks(step) else self._drawer.draw(step, redrafts=0)
        return outcome if isinstance(outcome, Decision) else None

    async def fetch_unsteered(self, ask: Ask) -> Step:
        """The backend's next step, for output that the rules have no say in."""
        if self._count_step():
            await asyncio.sleep(0)
        return await self._sequence.cursor.fetch(ask)

    def review(self) -> Verdict:
        """Show the newest token to the rules, and carry out the first objection."""
        if self._hooks.isdisjoint(TEXT_HOOKS):
            return "kept"
        sequence = self._sequence
        objection = sequence.rules.review(sequence.transcript.kept[-1])
        sequence.mark_reviewed()
        return self._act_on(objection)

    def review_ending(self, can_wait: bool = True) -> Verdict:
        """Ask the rules whether the text may end here, and carry out the first objection."""
        sequence = self._sequence
        objection = sequence.rules.ending()
        if objection is None and not can_wait and (unsettled := sequence.rules.unsettled()):
            sequence.shared.ledger.note("cut_short", "Text that had not been judged in time was cut off.")
            assert isinstance(unsettled.action, Rewind)
            is_open = sequence.transcript.final <= unsettled.action.position < sequence.position
            sequence.take_back(unsettled.action.position if is_open else sequence.position)
            return "rewound" if is_open else "kept"
        return self._act_on(objection)

    async def settled(self, verdict: Verdict = "waiting") -> Verdict:
        """The verdict once the rules' waits are over."""
        return self._act_on(await self._sequence.rules.settle()) if verdict == "waiting" else verdict

    def _act_on(self, objection: Objection | None) -> Verdict:
        sequence = self._sequence
        if objection is None:
            return "waiting" if sequence.rules.waits else "kept"
        if isinstance(objection.action, Stop):
            return "stopped"
        if sequence.is_halted and objection.action.position >= sequence.position:
            self._shared.ledger.note("cut_short")  # the rule still objects, and nothing is left to cut
            return "kept"
        carry_out(objection.action, objection.by, sequence)
        return "rewound"

    def reach(self) -> int:
        """The earliest position that a rule may still rewind to."""
        sequence = self._sequence
        position = sequence.rules.reach(sequence.position)
        # A rule that may only stop must not delay a stream, but holding tokens back is free without one.
        is_unread = sequence.on_final_text is None and "redraw" in sequence.plan.rewind_methods
        if sequence.plan.redraws_earlier_tokens or is_unread:
            return sequence.rules.reach(max(sequence.transcript.final, position - REDRAW_MARGIN))
        return position

    def _count_step(self) -> bool:
        """Halt if the steps or the time have run out. True if it is time to yield to other tasks."""
        shared = self._shared
        self._steps_left -= 1
        if self._steps_left < 0:
            shared.ledger.note("step_limit")
            raise Halt("budget")
        deadline = shared.ledger.deadline
        if deadline is not None and asyncio.get_running_loop().time() >= deadline:
            raise Halt("deadline")
        return self._steps_left % _STEPS_BETWEEN_YIELDS == 0

    async def _tokenize_pending(self) -> None:
        """Text waits while a character is unfinished."""
        sequence = self._sequence
        if not sequence.transcript.is_inside_character(sequence.position):
            sequence.pending = tuple(await sequence.cursor.tokenize(sequence.pending_text))
            sequence.pending_text = ""

    async def _window_to_insert(self, step: Step, ask: Ask) -> Step:
        """An inserted token needs no request. Its window is fetched only if it is cheap or will be read."""
        sequence = self._sequence
        capabilities = self._shared.capabilities
        transcript = sequence.transcript
        # Only a backend of token ids can begin a request inside a character.
        is_stranded = (
            transcript.is_inside_character(sequence.position) and not transcript.kept[-1].token.resumable
        )
        if is_stranded or not (capabilities.ranks and capabilities.resumes):
            return step
        if capabilities.ranks == ALL:
            is_unlisted = step.unlisted_mass > 0 and sequence.pending[0] not in step.tokens
            return await self._widen(step, ALL, ask) if is_unlisted else step
        if step is _NOT_FETCHED and ("exclude" in self._hooks or self._shared.search_ranks):
            return await self._widen(step, max(self._drawer.ranks, 1), ask)
        return step

    async def _instead_of_empty(self, step: Step, ask: Ask) -> Step:
        """A backend that never drafts gives an empty step when it is asked for no ranks."""
        if self._shared.capabilities.ranks:
            step = await self._widen(step, self._sequence.plan.target_ranks, ask)
        return step if step.tokens else await self._new_draft(ask)

    def _lacks_only_a_draft(self, step: Step, ask: Ask) -> bool:
        """Whether this is a remembered window, which has no draft, where a draft would be trusted."""
        sequence = self._sequence
        return ask.binding and sequence.cursor.remembered(step) and not sequence.excluded(step)

    async def _new_draft(self, ask: Ask) -> Step:
        self._sequence.cursor.forget()
        step = (await self._sequence.cursor.peek(ask)).decoded()
        if not step.tokens and step.draft is None:
            raise _no_token_error()
        return step

    async def _widen(self, step: Step, ranks: int, ask: Ask) -> Step:
        cursor = self._sequence.cursor
        cursor.forget()
        wider = await cursor.peek(
            Ask(ranks, ask.limit, ask.rng, attention=ask.attention, allowed=ask.allowed)
        )
        if not wider.tokens:
            return step
        # The draft is kept, because drawing anew only after some drafts would favour the others.
        return wider if wider.draft is step.draft else wider.with_draft(step.draft)

    def _back_out(self) -> bool:
        """Take back the token that led to a dead end. False if that token is final, or had no alternative."""
        sequence = self._sequence
        position = sequence.position - 1
        if position < sequence.transcript.final or position == sequence.dead_end_position:
            return False
        sequence.take_back_and_forbid(position)
        return True


def _no_token_error() -> BackendError:
    return BackendError(
        "The backend gave no token that can come next. Its cursor's `fetch` must return a `Step` with "
        "likely `tokens` and their `logprobs`, or with a `draft`."
    )
