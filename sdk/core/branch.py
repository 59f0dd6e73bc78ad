"""The decode loop. Every strategy on every backend runs through `Branch._step`."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from forkpoint.core.backend import ALL, Ask, Capabilities, Cursor, Form
from forkpoint.core.chooser import Chooser
from forkpoint.core.distribution import NEUTRAL, Sampling
from forkpoint.core.ensemble import Ensemble
from forkpoint.core.errors import ConfigError
from forkpoint.core.ledger import FinishReason, Halt, Ledger
from forkpoint.core.plan import Plan, applicable
from forkpoint.core.prompt import THINK_CLOSE
from forkpoint.core.reader import Reader
from forkpoint.core.result import Chunk, Sample
from forkpoint.core.rng import Rng
from forkpoint.core.rule import AnyRule, Force, Rewind, Stop
from forkpoint.core.samples import read_sample
from forkpoint.core.step import Step
from forkpoint.core.tokens import Kept, Token, ends_inside_character
from forkpoint.core.trace import RANKS, Trace
from forkpoint.core.transcript import Transcript
from forkpoint.core.turn import Turn

_STEPS_PER_TOKEN = 50  # ends a generation whose rules undo each other for ever
_CHARACTER_ROOM = 8  # a server shows a character only once it is whole, so drafts run past a pause


@dataclass(slots=True)
class Call:
    """What the branches of one call share."""

    capabilities: Capabilities
    ledger: Ledger
    max_tokens: int
    top_logprobs: int = 0
    """As the caller asked."""
    watched_ranks: int = 0
    """Kept with each token, for the caller or the search."""
    trace: Trace | None = None
    emit: Callable[[Chunk], None] | None = None
    turn: Turn | None = None
    """How a reply begins that may be more than prose."""
    unsteered: Sampling = NEUTRAL
    """The settings for what is not prose."""
    details: dict[str, Any] = field(default_factory=dict)
    traced: list[tuple[Branch, Trace]] = field(default_factory=list)
    published: dict[int, Branch] = field(default_factory=dict)


class Branch:
    """One line of generation: a cursor, the rules that steer it, and the tokens so far."""

    def __init__(
        self,
        call: Call,
        cursor: Cursor,
        transcript: Transcript,
        rules: Sequence[AnyRule],
        rng: Rng,
        parent: Branch | None = None,
    ) -> None:
        self.call, self.cursor, self.transcript, self.rules, self.rng = call, cursor, transcript, rules, rng
        self.parent = parent
        self.fork_position = cursor.position
        self.finish_reason: FinishReason | None = parent.finish_reason if parent else None
        self.rewinds: int = parent.rewinds if parent else 0
        self.selected: bool = parent.selected if parent else False
        """Whether a search has picked it, or its start, by looking at what had been written."""
        self.answer: str | None = parent.answer if parent else None
        self.score: float | None = parent.score if parent else None
        self._ledger = call.ledger
        self._trace: Trace | None = (
            parent._trace and parent._trace.fork(cursor.position) if parent else call.trace
        )
        if self._trace:
            call.traced.append((self, self._trace))
        self._next_text: str = parent._next_text if parent else ""
        self._plan = Plan.fit(rules, call.capabilities, call.ledger)
        self._ensemble: Ensemble = Ensemble(
            rules, rng, transcript, call.ledger, parent._ensemble if parent else None
        )
        self._chooser = Chooser(self._ensemble, self._plan, call.ledger, rng, call.watched_ranks)
        self._steps_left = _STEPS_PER_TOKEN * (call.max_tokens + 20)
        self._turn: Turn | None = copy.copy(parent._turn if parent else call.turn)
        self._unsteered_asks: dict[Form, Ask] = {}
        self._reader: Reader | None = None

    # What a search does with a branch.

    @property
    def tokens(self) -> Sequence[Kept]:
        return self.transcript.kept

    @property
    def was_cut_off(self) -> bool:
        """Whether a budget or the deadline ended it."""
        return self.finish_reason in ("budget", "deadline")

    def sample(self) -> Sample:
        """What it has written so far."""
        return read_sample(self.transcript, self.finish_reason or "error")

    def fork(self, rules: Sequence[AnyRule] | None = None, at: int | None = None) -> Branch:
        """An independent branch from here on, or from the earlier position `at`, under `rules` if given."""
        rules = self.rules if rules is None else rules
        fork = Branch(self.call, self.cursor.fork(), self.transcript.fork(), rules, self.rng.split(), self)
        if at is not None:
            fork.cursor.rewind(at)
            fork.transcript.restart_at(at)
            fork._ensemble.rewound(at, by=None)
            fork.fork_position, fork.finish_reason, fork.selected = at, None, True
            if fork._trace:
                fork._trace.fork_position = at
            if fork._turn:
                fork._turn.return_to_prose()
        return fork

    def can_fork_at(self, position: int) -> bool:
        """Whether a backend can take up the output there: in prose, and between whole characters."""
        is_prose = self.tokens[position - 1].channel == self.tokens[position].channel == "answer"
        return is_prose and not self.transcript.is_inside_character(position)

    async def peek(self, ranks: int) -> Step | None:
        """The next window that the rules leave to a draw. None if the branch ends first."""
        async with self._working():
            while self.finish_reason is None:
                await self._count_step()
                if self._turn and not self._turn.is_steered:
                    await self._pass_through(self._turn)
                    continue
                if await self._insert_next_text():
                    continue
                step = await self.cursor.peek(Ask(ranks, self.cursor.position + 1, self.rng))
                if not await self._obey(step, self.excluded(step)):
                    return step
        return None

    def excluded(self, step: Step) -> Collection[Token]:
        markers = self._turn.towards_call(self.transcript, step) if self._turn else ()
        return self._ensemble.excluded(step).union(markers)

    def forbid(self, position: int, tokens: Callable[[], Collection[Token]]) -> None:
        """Exclude what `tokens` then returns at `position`, until a rewind goes past it."""
        self._ensemble.forbid(position, tokens)

    def choose(self, token: Token, step: Step) -> None:
        """Take one of the candidates of `step`."""
        self._keep(self._chooser.record(token, "chosen", step.logprob_of(token), None, step), step)

    async def extend(self, tokens: int | None = None) -> Branch:
        """Decode until the branch ends, or has grown by `tokens`."""
        limit = min(self.call.max_tokens, ALL if tokens is None else self.cursor.position + tokens)
        plan = self._plan
        ask = Ask(
            ranks=max(plan.needs.ranks, self._recorded_ranks),
            limit=min(limit + _CHARACTER_ROOM, self.call.max_tokens),
            rng=self.rng,
            sampling=plan.sampling,
            binding=plan.binding,
            attention=plan.needs.attention and self.call.capabilities.attention,
            watched=bool(self.transcript.stops) or any(rule.intervenes for rule in self.rules),
        )
        async with self._working():
            # A server cannot resume what it parses itself, so only prose can pause.
            while self.finish_reason is None and (self.cursor.position < limit or not self._is_steered):
                await self._count_step()
                turn = self._turn
                await (
                    self._pass_through(turn)
                    if turn and (turn.form != "prose" or turn.instead)
                    else self._step(ask)
                )
        return self

    def publish(self, index: int) -> None:
        """Declare this branch to be sample `index`, so that its final text streams from now on."""
        if self._reader is None:
            self.call.published[index] = self
            if self._trace:
                self._trace.sample = index
            self._reader = Reader(index, with_tokens=bool(self.call.top_logprobs))
            self._stream()

    # The loop.

    async def _step(self, ask: Ask) -> None:
        self._ensemble.begin_step()
        if self._next_text and await self._insert_next_text():
            return None
        step = await self.cursor.peek(ask)
        if step.channel == "tool" or not self._is_steered:
            return self._keep(self._chooser.as_drafted(step), step)

        excluded = self._ensemble.excluded(step)
        if self._turn and not ask.binding and (markers := self._turn.towards_call(self.transcript, step)):
            if marker := self._own_draw_among(set(markers) - excluded, step, self._turn):
                return self.choose(marker, step)
            excluded.update(markers)
        if await self._obey(step, excluded):
            return None

        if ask.binding and not excluded and step.draft is None:  # a remembered window
            step = await self.cursor.fetch(ask)
            excluded = self._ensemble.excluded(step)
        if ask.binding and not excluded:
            return self._keep(self._chooser.as_drafted(step), step)
        if ask.binding:
            step = await self._widen(step, ask)
            excluded |= self._ensemble.excluded(step)

        choice = self._chooser.steer(step, excluded)
        if choice == "dead end":
            if self.cursor.position > self.transcript.final:
                return self._back_out()
            choice = self._chooser.despite_rules(step)
        return self._keep(choice, step) if isinstance(choice, Kept) else self.cursor.forget()

    @property
    def _recorded_ranks(self) -> int:
        return max(self.call.watched_ranks, RANKS if self._trace and self.call.capabilities.ranks else 0)

    async def _insert_next_text(self) -> bool:
        """What a rewind brought along. It needs no window, and so no request."""
        text, self._next_text = self._next_text, ""
        step = (self.cursor.node.step or Step()).without_draft()
        inserted = bool(text) and await self._force(Force(text), step, self._ensemble.excluded(step))
        if text and not inserted:
            self._ledger.note("overruled")
        return inserted

    @property
    def _is_steered(self) -> bool:
        return self._turn is None or self._turn.is_steered

    async def _pass_through(self, turn: Turn) -> None:
        """Take the next token as the backend writes it."""
        call, form, lead, turn.lead = self.call, turn.form, turn.lead, ""
        for token in await self.cursor.tokenize(lead) if lead.strip() else ():
            self._keep(self._chooser.record(token, "inserted", None, 0.0, Step()), Step())
        if self.finish_reason:
            return
        if form not in self._unsteered_asks:  # a draft goes on only under the very ask that began it
            sampling = applicable(call.unsteered, call.capabilities, call.ledger)
            ask = Ask(self._recorded_ranks, call.max_tokens, self.rng, sampling, binding=True, form=form)
            self._unsteered_asks[form] = ask
        self._ensemble.begin_step()
        step = await self.cursor.fetch(self._unsteered_asks[form])
        self._keep(self._chooser.as_drafted(step, binding=True), step)

    def _own_draw_among(self, markers: Collection[Token], step: Step, turn: Turn) -> Token | None:
        """The marker that the model takes here when left to itself, if it takes one."""
        if not turn.may_call(self.transcript):
            return None
        own = self.call.unsteered.apply(step.distribution()).probabilities[: len(step.tokens)]
        own = own * [token in markers for token in step.tokens]
        return step.tokens[self.rng.pick(own)] if self.rng.chance(float(own.sum())) else None

    async def _widen(self, step: Step, ask: Ask) -> Step:
        """An exclusion takes the draw away from the backend, and so calls for the rules' own window."""
        ranks = max(self._plan.steering_ranks, 1)
        is_free = self.call.capabilities.ranks == ALL and len(step.tokens) < min(ranks, step.vocabulary)
        if is_free or not step.tokens:
            return await self.cursor.peek(replace(ask, ranks=ranks, sampling=None, binding=False))
        return step

    def _back_out(self) -> None:
        """Take back the token that led to a dead end, and forbid it there."""
        position = self.cursor.position - 1
        self.forbid(position, self.cursor.tokens[position:].copy)
        self._rewind(position, by=None)

    async def _obey(self, step: Step, excluded: Collection[Token]) -> bool:
        """True if a rule settled the step without a draw."""
        action = self._ensemble.force(step)
        if isinstance(action, Stop):
            self._end("stop")
            return True
        return action is not None and await self._force(action, step, excluded)

    async def _force(self, force: Force, step: Step, excluded: Collection[Token]) -> bool:
        """False if an exclusion, an unfinished character or the backend stands in the way."""
        what = force.what
        if isinstance(what, str) and ends_inside_character(bytes(self.transcript.text[-3:])):
            return False
        tokens = [what] if isinstance(what, Token) else await self.cursor.tokenize(what)
        if not tokens or tokens[0] in excluded:
            return False
        if isinstance(what, Token):
            if what.resumable:
                self.choose(what, step)
            else:
                self._ledger.note("split_character")
            return what.resumable

        # Inserted text carries on from the token before it, even where the server was about to stop thinking.
        channel = self.cursor.channels[-1] if self.cursor.channels else step.channel
        if what.startswith(THINK_CLOSE):
            channel = "answer"
        rewinds, window = self.rewinds, replace(step, channel=channel)
        for token in tokens:
            if self.call.capabilities.ranks == ALL and token not in window.tokens:
                window = await self.cursor.peek(Ask(ALL, self.cursor.position + 1, self.rng))
            self._keep(self._chooser.record(token, "inserted", window.logprob_of(token), 0.0, window), window)
            if self.finish_reason or self.rewinds > rewinds:
                break
            window = Step(channel=channel)
        return True

    def _keep(self, kept: Kept, step: Step) -> None:
        """Add a token, and let the rules review it."""
        if step.draft is None or kept.token != step.draft.token:
            self._ledger.produced_tokens += 1  # a draft was booked by its backend
        if self._trace:
            before, target = bytes(self.transcript.text[-3:]), self._chooser.shown_target(kept, step)
            self._trace.add(kept, before, self.cursor.position, step, target)
        self.cursor.advance(kept.token, kept.channel)
        self.transcript.append(kept)
        if self._turn and self._changes_form(self._turn):
            return

        rule, verdict = (self._is_steered and self._ensemble.review(kept)) or (None, None)
        if isinstance(verdict, Rewind):
            self._rewind(verdict.position, rule, verdict.then)
        elif verdict or kept.token.is_end or self.transcript.stopped_at is not None:
            self._end("stop")
        elif self.cursor.position >= self.call.max_tokens:
            self._end("length")
        else:
            self.transcript.settle(self._reach())
            if self._turn:
                self._turn.after_review(self.transcript)
            self._stream()

    def _changes_form(self, turn: Turn) -> bool:
        """True if the token was taken back, since it began a call or showed that none is coming."""
        was_steered = turn.is_steered
        start = turn.after_token(self.transcript, is_draft=was_steered and not self._plan.binding)
        if start is not None:
            self._rewind(start, by=None)
        if was_steered and turn.calling and self._objects_to_ending():
            turn.return_to_prose()
            return True
        return start is not None

    def _reach(self) -> int:
        position = self._ensemble.reach() if self._is_steered else self.cursor.position
        return self._turn.reach(self.transcript, position) if self._turn else position

    def _rewind(self, position: int, by: AnyRule | None, then: str = "") -> None:
        if by is not None and not self.transcript.final <= position < self.cursor.position:
            raise ConfigError(
                f"{by.title()} rewound to position {position}, but only {self.transcript.final} to "
                f"{self.cursor.position - 1} are open. Its `reach` must say how far back it may go."
            )
        self.cursor.rewind(position)
        self.transcript.truncate(position)
        self.rewinds += 1
        self._ledger.rewinds += 1
        self._ensemble.rewound(position, by)
        self._next_text = then
        if self._trace:
            self._trace.rewind(position)

    def _objects_to_ending(self) -> bool:
        """True if a rule has rewound, now that it knows that no more prose follows."""
        if objection := self._ensemble.ending():
            self._rewind(objection[1].position, objection[0], objection[1].then)
        return bool(objection)

    def _end(self, reason: FinishReason) -> None:
        if not (self._is_steered and self._objects_to_ending()):
            self._finish(reason)

    def _halt(self, reason: FinishReason) -> None:
        """Nothing more can be drawn, so what a rule objects to is only cut off."""
        if self.finish_reason is None:
            while self._is_steered and self._objects_to_ending():
                pass
            self._finish(reason)

    def _finish(self, reason: FinishReason) -> None:
        called = reason == "stop" and any(kept.tool_calls for kept in self.transcript.kept)
        self.finish_reason = "tool_calls" if called else reason
        self._stream()

    async def _count_step(self) -> None:
        self._steps_left -= 1
        if self._steps_left < 0:
            self._ledger.note("step_limit")
            raise Halt("budget")
        if self._steps_left % 64 == 0:
            await asyncio.sleep(0)  # remembered windows never wait, and must not starve the event loop

    @asynccontextmanager
    async def _working(self) -> AsyncIterator[None]:
        """Turn a spent budget into a finish reason, and hold no stream once the work is done."""
        deadline = asyncio.timeout_at(self._ledger.deadline)
        try:
            async with deadline:
                yield
        except Halt as halt:
            self._halt(halt.reason)
        except TimeoutError:
            if not deadline.expired():
                raise
            self._halt("deadline")
        finally:
            await self.cursor.release()

    def _stream(self) -> None:
        if self._reader and self.call.emit:
            for chunk in self._reader.read(self.transcript, self.finish_reason is not None):
                self.call.emit(chunk)
