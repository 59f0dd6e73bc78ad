"""The decode loop. On every backend, `Loop._step` gets each token of a strategy for `Output.keep`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import replace

from forkpoint.core.contracts.backend import Ask, Form
from forkpoint.core.contracts.ledger import Halt
from forkpoint.core.contracts.run import Stop
from forkpoint.core.decoding.output import Output
from forkpoint.core.decoding.plan import applicable
from forkpoint.core.decoding.turn import Turn
from forkpoint.core.request.prompt import THINK_CLOSE
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Kept, Token, ends_inside_character

_STEPS_PER_TOKEN = 50  # ends a generation whose rules undo each other for ever
_CHARACTER_ROOM = 8  # a server shows a character only once it is whole, so drafts run past a pause


class Loop:
    def __init__(self, output: Output) -> None:
        self._output, self._call, self._cursor = output, output.call, output.cursor
        self._ensemble, self._chooser = output.ensemble, output.chooser
        self._steps_left = _STEPS_PER_TOKEN * (output.call.max_tokens + 20)
        self._unsteered_asks: dict[Form, Ask] = {}

    async def run(self, until: int) -> None:
        """Decode until the output ends, or reaches that position."""
        output, call, plan = self._output, self._call, self._output.plan
        ask = Ask(
            ranks=max(plan.needs.ranks, call.recorded_ranks),
            limit=min(until + _CHARACTER_ROOM, call.max_tokens),
            rng=output.rng,
            sampling=plan.sampling,
            binding=plan.binding,
            attention=plan.needs.attention and call.capabilities.attention,
            watched=bool(output.transcript.stops) or any(rule.intervenes for rule in output.rules),
        )
        async with self._working():
            # A server cannot resume what it parses itself, so only prose can pause.
            while output.finish_reason is None and (self._cursor.position < until or not output.is_steered):
                if not await self._settles_without_rules():
                    await self._step(ask)

    async def next_window(self, ranks: int) -> Step | None:
        """Go on to the next step that the rules leave to a draw. None if the output ends first."""
        async with self._working():
            while self._output.finish_reason is None:
                if await self._settles_without_rules():
                    continue
                step = await self._cursor.peek(Ask(ranks, self._cursor.position + 1, self._output.rng))
                if not await self._obey(step, self.excluded(step)):
                    return step
        return None

    def excluded(self, step: Step) -> set[Token]:
        """For a search. It must not choose a tool call for the model either."""
        turn = self._output.turn
        return self._ensemble.excluded(step).union(
            turn.towards_call(self._output.transcript, step) if turn else ()
        )

    def choose(self, token: Token, step: Step) -> None:
        self._output.keep(self._chooser.record(token, "chosen", step.logprob_of(token), None, step), step)

    async def _step(self, ask: Ask) -> None:
        output = self._output
        step = await self._cursor.peek(ask)
        if step.channel == "tool" or not output.is_steered:
            return output.keep(self._chooser.as_drafted(step), step)

        # The rules exclude, and may force.
        excluded = self._ensemble.excluded(step)
        if output.turn and not ask.binding and self._heads_for_call(output.turn, step, excluded):
            return None
        if await self._obey(step, excluded):
            return None

        # A binding draft already follows the rules, unless they have excluded something.
        if ask.binding:
            if not excluded and step.draft is None:  # a remembered window; the rules must see its new draft
                step = await self._cursor.fetch(ask)
                excluded = self._ensemble.excluded(step)
            if not excluded:
                return output.keep(self._chooser.as_drafted(step), step)
            step = await self._widen(step, ask)
            excluded |= self._ensemble.excluded(step)  # among the tokens that are now listed too

        # The rules reshape, and the draft is verified against what they leave.
        choice = self._chooser.steer(step, excluded)
        if choice == "dead end":
            if self._cursor.position > output.transcript.final:
                return output.back_out()
            choice = self._chooser.despite_rules(step)
        if not isinstance(choice, Kept):  # "draft again"
            return self._cursor.forget()
        return output.keep(choice, step)

    async def _settles_without_rules(self) -> bool:
        """Begin a step. True if a tool call's token, or text that a rewind brought along, has settled it."""
        output, turn = self._output, self._output.turn
        self._steps_left -= 1
        if self._steps_left < 0:
            self._call.ledger.note("step_limit")
            raise Halt("budget")
        if self._steps_left % 64 == 0:
            await asyncio.sleep(0)  # remembered windows never wait, and must not starve the event loop
        self._ensemble.begin_step()

        if turn and (turn.form != "prose" or turn.instead):
            await self._pass_through(turn)
            return True
        if not output.next_text:
            return False
        # It needs no window, and so no request.
        text, output.next_text = output.next_text, ""
        step = (self._cursor.node.step or Step()).without_draft()
        if not (inserted := await self._insert(text, step, self._ensemble.excluded(step))):
            self._call.ledger.note("overruled")
        return inserted

    async def _widen(self, step: Step, ask: Ask) -> Step:
        """An exclusion takes the draw away from the backend, and so calls for the rules' own window."""
        ranks = max(self._output.plan.steering_ranks, 1)
        is_free = self._call.capabilities.ranks == ALL and len(step.tokens) < min(ranks, step.vocabulary)
        if is_free or not step.tokens:
            return await self._cursor.peek(replace(ask, ranks=ranks, sampling=None, binding=False))
        return step

    # What a rule forces.

    async def _obey(self, step: Step, excluded: Collection[Token]) -> bool:
        """True if a rule settled the step without a draw."""
        action = self._ensemble.force(step)
        if action is None:
            return False
        if isinstance(action, Stop):
            self._output.end("stop")
            return True
        if isinstance(action.what, str):
            return await self._insert(action.what, step, excluded)
        if action.what in excluded:
            return False
        if action.what.resumable:
            self.choose(action.what, step)
        else:
            self._call.ledger.note("split_character")
        return action.what.resumable

    async def _insert(self, text: str, step: Step, excluded: Collection[Token]) -> bool:
        """False if an exclusion or an unfinished character stands in the way."""
        output, cursor = self._output, self._cursor
        if ends_inside_character(bytes(output.transcript.text[-3:])):
            return False
        tokens = await cursor.tokenize(text)
        if not tokens or tokens[0] in excluded:
            return False

        # It carries on from the token before it, even where the server was about to stop thinking.
        channel = cursor.channels[-1] if cursor.channels else step.channel
        if text.startswith(THINK_CLOSE):
            channel = "answer"
        rewinds, window = output.rewinds, replace(step, channel=channel)
        for token in tokens:
            if self._call.capabilities.ranks == ALL and token not in window.tokens:
                window = await cursor.peek(Ask(ALL, cursor.position + 1, output.rng))
            kept = self._chooser.record(token, "inserted", window.logprob_of(token), 0.0, window)
            output.keep(kept, window)
            if output.finish_reason or output.rewinds > rewinds:
                break
            window = Step(channel=channel)
        return True

    # What is not prose.

    async def _pass_through(self, turn: Turn) -> None:
        """Take the next token as the backend writes it."""
        output, call = self._output, self._call
        lead, turn.lead = turn.lead, ""
        if lead.strip() and await self._insert(lead, Step(), ()):
            return
        if turn.form not in self._unsteered_asks:  # a draft goes on only under the very ask that began it
            sampling = applicable(call.unsteered, call.capabilities, call.ledger)
            self._unsteered_asks[turn.form] = Ask(
                call.recorded_ranks, call.max_tokens, output.rng, sampling, binding=True, form=turn.form
            )
        step = await self._cursor.fetch(self._unsteered_asks[turn.form])
        output.keep(self._chooser.as_drafted(step, binding=True), step)

    def _heads_for_call(self, turn: Turn, step: Step, excluded: set[Token]) -> bool:
        """Take a token of a call's marker with the model's own chance. Otherwise add them to `excluded`."""
        transcript, rng = self._output.transcript, self._output.rng
        markers = set(turn.towards_call(transcript, step)) - excluded
        excluded |= markers
        if not (markers and turn.may_call(transcript)):
            return False
        own = self._call.unsteered.apply(step.distribution()).probabilities[: len(step.tokens)]
        own = own * [token in markers for token in step.tokens]
        if is_taken := rng.chance(float(own.sum())):
            self.choose(step.tokens[rng.pick(own)], step)
        return is_taken

    @asynccontextmanager
    async def _working(self) -> AsyncIterator[None]:
        """Turn a spent budget into a finish reason, and hold no stream once the work is done."""
        deadline = asyncio.timeout_at(self._call.ledger.deadline)
        try:
            async with deadline:
                yield
        except Halt as halt:
            self._output.halt(halt.reason)
        except TimeoutError:
            if not deadline.expired():
                raise
            self._output.halt("deadline")
        finally:
            await self._cursor.release()
