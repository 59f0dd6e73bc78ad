"""From the loop's asks to draft requests."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from itertools import pairwise
from typing import Any, Self

from forkpoint.backends.formats.families import OPENERS
from forkpoint.backends.remote import samplers
from forkpoint.backends.remote.booking import booked
from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.faults import RetryableError
from forkpoint.backends.remote.recovery import Recovery
from forkpoint.backends.remote.routes import parsed
from forkpoint.backends.remote.routes.entries import without_logprobs
from forkpoint.backends.remote.routes.route import Exchange, RenderedPrompt, Route
from forkpoint.backends.remote.server import Server
from forkpoint.backends.remote.sharing import NotShared, Sharing
from forkpoint.backends.remote.slots import Lease
from forkpoint.backends.remote.token_counts import Tiktoken
from forkpoint.backends.remote.turns import join_attachments
from forkpoint.core.contracts.backend import Ask, Form, Needs, Node
from forkpoint.core.contracts.drafts import DraftCursor
from forkpoint.core.contracts.ledger import Halt, Ledger
from forkpoint.core.errors import BackendError, CapabilityError, ContextLengthError
from forkpoint.core.once import Once
from forkpoint.core.request.tools import Json
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Token

Groups = AsyncGenerator[list[Step], None]

_WIDEST_GUESS = 64  # ranks for a rule that names no number
_FIRST_CHUNK = 64  # of a draft that is not streamed; each later one doubles the output


class RemoteCursor(DraftCursor):
    def __init__(
        self, server: Server, context: RenderedPrompt, ledger: Ledger, tiktoken: Once[Tiktoken]
    ) -> None:
        super().__init__(context.text, context.ids, ledger, server.endpoint.settings.draft_length)
        self._server = server
        self._context = context
        self.format = context.format
        self.is_raw = context.is_raw
        self.call_openers = _call_openers(context)
        self.binds_calls = (
            not context.is_raw or context.prompt.tools_in_messages or server.dialect.binds_calls
        )
        self.context = server.dialect.context
        self.drawn_notes = samplers.draft_only_shaping(context.prompt.extra_body)
        self.calls_beside_schema = server.dialect.calls_beside_schema
        # No server can be started inside a character, so the rest of each one is remembered.
        self._rest_of_character: dict[Node, Step] = {}
        self._previous: Exchange | None = None
        self._lease: Lease | None = None
        self._recovery = Recovery(server, ledger)
        self._sharing = Sharing(server, self._recovery)  # with its forks
        self._tiktoken = tiktoken
        self._resumes_reasoning = server.route.resumes_reasoning(context)
        self._attached: list[tuple[int, Json]] = []
        """Parts of the turn's attachments, each with the position at which it came."""

    @property
    def _route(self) -> Route:
        return self._server.route  # a probe may yet replace it

    def fork(self) -> Self:
        twin = super().fork()
        twin._previous = None
        twin._lease = None
        twin._attached = self._attached.copy()
        twin._recovery = self._recovery.fork()
        return twin

    async def release(self) -> None:
        if self._lease and self._route.slots:
            self._route.slots.release(self._lease, self.ids)
        self._lease = None
        await super().release()

    def rewind(self, position: int) -> None:
        super().rewind(position)
        self._attached = [(came_at, part) for came_at, part in self._attached if came_at <= position]

    @property
    def attachments(self) -> Mapping[str, Any]:
        return join_attachments(part for _, part in self._attached)

    async def tokenize(self, text: str) -> list[Token]:
        return await self._route.tokenize(text)

    def min_window(self, ask: Ask) -> int:
        return min(self._ranks(ask), 5)  # what has been paid for serves; a narrow window is noted

    async def fetch(self, ask: Ask) -> Step:
        step = self._rest_of_character.get(self.node)
        if step and self._form(ask) == "prose" and not self.is_live(ask):
            self.ledger.produced_tokens += 1
            return step
        return await super().fetch(ask)

    async def draft(self, ask: Ask, length: int) -> AsyncGenerator[Step, None]:
        recovery = self._recovery
        recovery.begin_draft()
        start = self.position
        may_share = ask.may_share and not start
        if may_share:
            await self._server.verify_n()
        while True:
            barred_ids = await self._barred_ids(ask)
            exchange = self._exchange(ask, length)
            await self._keep_to_slot(exchange, ask)
            # Of a draft that mostly stands, such as one under a ban, only a second one is a sign of more.
            if ask.sampling and (not ask.binding or (ask.watched and self._previous)):
                self._server.endpoint.expect_hang_up()
            exchange.barred_ids = barred_ids
            has_begun = False
            if not start:
                self._attached = []  # they were of a reply that has been taken back whole
            try:
                async with aclosing(self._request(exchange, may_share)) as groups:
                    async for group in groups:
                        recovery.require_same_model(exchange.model)
                        if not has_begun:
                            has_begun = True
                            self._previous = exchange
                            recovery.end_outage()
                            if self._lease and self._route.slots:
                                self._route.slots.look_up(self._lease, exchange.seed)
                            if barred_ids:
                                self.ledger.note("token_bias")
                        if exchange.attachments:
                            self._take_attachments(exchange)
                        if len(group) > 1:
                            self._remember(group)
                        for step in group:
                            yield self._finished(step, exchange, ask)
                break
            except NotShared:
                continue
            except RetryableError as fault:
                recovery.begin_outage(fault)
                if has_begun and not await self._can_resume(ask):
                    message = f"{fault} This endpoint cannot resume a reply; the error's `partial` has it."
                    raise BackendError(message, fault.status) from None
                await recovery.back_off(fault, has_begun, progress=self.position - start)
                if has_begun:
                    return  # the next draft starts from the last verified token
            except BackendError as error:
                if has_begun:
                    raise
                await self._recover_from(error, ask, exchange)
        self._take_attachments(exchange)
        self._previous = exchange  # even if it ended inside its first character, and so gave no step
        recovery.end_outage()
        await self._halt_if_over(exchange, ask, length)

    async def _keep_to_slot(self, exchange: Exchange, ask: Ask) -> None:
        """A draft that may be rejected goes to the slot that has the one before it in its cache."""
        dialect = exchange.dialect
        if not (dialect.keeps_slot and dialect.route == "llamacpp"):
            return
        slots = self._route.slots
        is_hint = ask.sampling is not None and not ask.binding
        if slots and (is_hint or ask.watched or self._lease):
            self._lease = self._lease or await slots.lease()
            exchange.slot = await slots.slot_for(self._lease, exchange.output_ids())
        elif is_hint and self._previous:
            exchange.slot = self._previous.slot
        elif is_hint:
            exchange.length = 1  # without a list of slots, only a finished reply names its own

    def _take_attachments(self, exchange: Exchange) -> None:
        self._attached += [(self.position, part) for part in exchange.attachments]
        exchange.attachments = []

    def _form(self, ask: Ask) -> Form:
        """On a raw route, a reply that may hold calls is asked for as any other."""
        return "prose" if self.is_raw and ask.form == "any" else ask.form

    async def _recover_from(self, error: BackendError, ask: Ask, exchange: Exchange) -> None:
        """Return if a corrected request may succeed where `error` met this one. Otherwise raise."""
        if isinstance(error, ContextLengthError):
            has_filled_it = self._previous is not None and self._previous.finish == "length"
            if self.position and (has_filled_it or not ask.binding):
                raise Halt("length") from None
        elif error.status == 404:
            await self._server.endpoint.retrying(
                lambda: self._recovery.require_same_server(was_not_found=True)
            )
        elif error.status in (400, 403, 422):
            await self._learn_from(error, ask, exchange.dialect)
            if self._server.dialect != exchange.dialect:
                return
            if exchange.shared:  # it may have refused `n` without naming it
                self._sharing.is_off = True
                return
        raise error

    async def _halt_if_over(self, exchange: Exchange, ask: Ask, length: int) -> None:
        """The loop wants more than the reply had. Raise `Halt` unless another request can go on from it."""
        if exchange.finish in ("content_filter", "repetition"):
            raise Halt(exchange.finish)
        if exchange.finish == "paused":
            return
        if len(exchange.output) + exchange.length >= ask.limit and not exchange.window_only:
            raise Halt("length")
        if self.position == len(exchange.output) or await self._can_resume(ask):
            return
        if exchange.finish == "length" and self._form(ask) != "prose" and exchange.length >= length:
            raise Halt("length")
        if self._fixed_length and not ask.binding:
            raise CapabilityError(
                "The draft ended inside reasoning, which cannot be resumed. Unset draft_length."
            )
        if self._comes_whole(ask) and self.channels[-1] == "reasoning":
            raise CapabilityError(
                "The draft ended inside reasoning, which cannot be resumed. Turn thinking off."
            )
        raise Halt("budget")

    async def _learn_from(self, refusal: BackendError, ask: Ask, dialect: Dialect) -> None:
        """Correct the dialect, if the server refused something that the call can do without."""
        self._server.drop_refused_fields(refusal, self._sampling(ask), self._context.prompt.messages or ())
        # Plain sampling asks for logprobs unprobed, and only to record them. They may be what it refused.
        logprobs_are_optional = ask.binding and not ask.ranks and self._form(ask) == "prose"
        if logprobs_are_optional and self._server.dialect == dialect:
            await self._server.verify(Needs(ranks=1))

    async def _request(self, exchange: Exchange, may_share: bool) -> Groups:
        """One reply, from a request of its own or from one that other drafts share."""
        shared = await self._sharing.join(exchange) if may_share else None
        async with (
            shared.seat_of(exchange) if shared else booked(self._server.endpoint, self._recovery, exchange)
        ):
            is_prose = exchange.form == "prose"
            reply = self._route.stream(exchange) if is_prose else parsed.stream(self._route, exchange)
            async with aclosing(reply) as groups:
                async for group in groups:
                    draft = group[-1].draft
                    has_ended = draft is not None and draft.token.is_end
                    if has_ended or exchange.drafted >= exchange.length:
                        for last in [group, *await _drain(groups, exchange, has_ended)]:
                            yield last
                        break
                    yield group
            exchange.require_finish(self._route.base)

    async def _barred_ids(self, ask: Ask) -> tuple[int, ...]:
        """A bias holds for the whole reply, so beside tools it could break a call's arguments."""
        prompt = self._context.prompt
        own_bias = prompt.extra_body.get("logit_bias") or {}
        room = self._server.dialect.max_logit_bias - len(own_bias)
        if not ask.avoid or room < 1 or prompt.shown_tools:
            return ()
        taken = set(map(str, own_bias))
        ids = (await self._tiktoken()).ids_of(ask.avoid)
        return tuple(id for id in ids if str(id) not in taken)[:room]

    def _exchange(self, ask: Ask, length: int) -> Exchange:
        dialect = self._server.dialect
        context = self._context
        if self._comes_whole(ask):
            if ask.watched and self._server.continues:
                length = min(length, max(_FIRST_CHUNK, self.position))
        elif ask.sampling and not (self._resumes_reasoning or self.tokens or self._fixed_length):
            length = ask.limit  # the reply may open with reasoning, which a second request could not finish
        if dialect.context and context.counted:
            length = min(length, dialect.context - context.tokens - self.position)
            if length < 1:
                raise Halt("length")
        if self._form(ask) == "prose" and not self._server.continues:
            length += len(self._opening())  # room for the model to repeat it
        return Exchange(
            dialect=dialect,
            context=context,
            ledger=self.ledger,
            sampling=self._sampling(ask),
            ranks=self._ranks(ask),
            length=length,
            seed=ask.rng.seed(),
            output=self.tokens.copy(),
            channels=self.channels.copy(),
            window_only=ask.sampling is None,
            form=self._form(ask),
            samplers=ask.samplers,
        )

    def _comes_whole(self, ask: Ask) -> bool:
        """Whether the draft cannot be streamed, and so is paid for in full even if it is cut short."""
        return (
            self._form(ask) == "prose"
            and bool(self._ranks(ask))
            and not self._server.dialect.streams_logprobs
        )

    def _opening(self) -> bytes:
        opening = self._context.prompt.prefill.encode() + b"".join(token.bytes for token in self.tokens)
        if opening and not self._server.endpoint.settings.emulate_prefill:
            raise CapabilityError(f"The strategy needs prefill. {self._server.capabilities.advice}")
        return opening

    async def _can_resume(self, ask: Ask) -> bool:
        if self._form(ask) != "prose" or (self.channels[-1:] == ["tool"] and not self.is_raw):
            return False
        await self._server.verify(Needs(prefill=True))  # plain sampling has had no need to ask
        in_reasoning = self.channels[-1:] == ["reasoning"]
        return self._server.continues and (not in_reasoning or self._resumes_reasoning)

    def _ranks(self, ask: Ask) -> int:
        has_tools = bool(self._context.prompt.shown_tools)
        if not self.is_raw and ask.form != "prose" and (has_tools or not ask.ranks):
            return 0  # llama.cpp refuses to stream logprobs beside tools
        if has_tools and not ask.ranks and self._server.dialect.route == "chat":
            return 0
        is_recorded = self.ledger.logprobs and self._server.dialect.streams_logprobs
        if not (ask.ranks or is_recorded):
            return 0
        wanted = _WIDEST_GUESS if ask.ranks == ALL else max(ask.ranks, 1)
        return min(wanted, self._server.dialect.max_logprobs)

    def _sampling(self, ask: Ask) -> Sampling:
        if ask.sampling and ask.binding:
            if self.tokens and (ask.sampling.presence_penalty or ask.sampling.frequency_penalty):
                self.ledger.note(
                    "ignored_setting", "The server's penalties leave out what was written before a request."
                )
            return samplers.binding(ask.sampling, self._server.dialect, self.ledger)
        samplers.note_processed_windows(self._server.dialect, self.ledger)
        self.ledger.record(self.drawn_notes)
        if self._route.drafts_greedily:
            return Sampling(temperature=0)
        return samplers.for_draft(ask.sampling or NEUTRAL, self._server.dialect, self._ranks(ask))

    def _finished(self, step: Step, exchange: Exchange, ask: Ask) -> Step:
        """Keep a window from posing as the model's own, or a window's throwaway draft as a real one."""
        if step.channel == "tool" and not self.is_raw:
            return step
        if step.channel == "reasoning" and not self._resumes_reasoning:
            step = without_logprobs(step, "unsteered_reasoning")
        if exchange.window_only:
            return step.without_draft() if step.tokens else step
        if not exchange.dialect.reports_raw(exchange.sampling):
            return samplers.as_behavior(step, exchange.sampling, exchange.dialect)
        if exchange.form != "prose" and self._route.grammar_shapes_logprobs:
            return samplers.after_mask(step, keeps_window=ask.ranks > 0, ledger=self.ledger)
        return step

    def _remember(self, group: list[Step]) -> None:
        node = self.node
        for step, following in pairwise(group):
            assert step.draft is not None
            node = node.child(step.draft.token)
            self._rest_of_character[node] = following


def _call_openers(context: RenderedPrompt) -> tuple[bytes, ...]:
    own = context.format.call_openers(context.prompt.format.parameters)
    if context.is_raw:
        return own
    unread = [token.encode() for token in context.format.unread_tokens if "call" in token.lower()]
    return tuple(dict.fromkeys([*own, *OPENERS, *unread]))


async def _drain(groups: Groups, exchange: Exchange, has_ended: bool) -> list[list[Step]]:
    """Read a reply that is all but over: usage comes last, and the connection can then be used again."""
    rest: list[list[Step]] = []
    with suppress(RetryableError):
        async for group in groups:
            if has_ended:  # at a token that the server does not stop at
                exchange.finish = "stop"
                break
            rest.append(group)
            if len(rest) > exchange.length + exchange.dialect.least_max_tokens:  # it ignores max_tokens
                break
    return rest
