"""A position in a generation on an endpoint. It streams drafts from there, and resumes after a fault."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Hashable, Mapping
from contextlib import AsyncExitStack
from itertools import pairwise
from typing import Any, NamedTuple, Self

from forkpoint.backends.formats.families import OPENERS
from forkpoint.backends.remote.drafting import Drafter
from forkpoint.backends.remote.following import ConstrainedPart
from forkpoint.backends.remote.http.errors import RetryableError
from forkpoint.backends.remote.resuming import Resumer
from forkpoint.backends.remote.sharing import Member, NotShared, Sharing
from forkpoint.backends.remote.wire.events import Steps
from forkpoint.backends.remote.wire.reasoning_fields import join_attachments
from forkpoint.backends.remote.wire.reply import Reply
from forkpoint.backends.remote.wire.request import DraftRequest, RenderedPrompt
from forkpoint.core.contracts.backend import Ask, Needs, Node
from forkpoint.core.contracts.drafts import DraftCursor
from forkpoint.core.contracts.ledger import Halt
from forkpoint.core.errors import BackendError, CapabilityError, ContextLengthError
from forkpoint.core.request.tools import Json
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token

_REFUSALS = (400, 403, 422, 500)  # llama.cpp and Ollama answer 500 to a schema that they cannot compile


class _Opened(NamedTuple):
    """A reply that has begun."""

    reply: Reply
    first: Steps | None
    closer: AsyncExitStack


class RemoteCursor(DraftCursor):
    def __init__(self, drafter: Drafter) -> None:
        server = drafter.server
        rendered = drafter.rendered
        dialect = drafter.dialect
        ledger = drafter.account.ledger
        super().__init__(rendered.text, rendered.ids, ledger, server.endpoint.settings.draft_length)
        self.format = rendered.format
        self.is_raw = rendered.is_raw
        self.call_openers = _call_openers(rendered)
        self.binds_calls = not rendered.is_raw or rendered.prompt.tools_in_messages or dialect.binds_calls
        self.context = dialect.context
        self.drawn_notes = drafter.drawn_notes
        self.calls_beside_schema = dialect.calls_beside_schema

        # These are shared with the cursor's forks.
        self._server = server
        self._drafter = drafter
        self._sharing = Sharing(server, drafter.account, drafter.corrections)
        self._rest_of_character: dict[Node, Step] = {}
        """The steps inside the characters that have been drafted, where no new draft can begin."""

        self._resumer = Resumer(server, ledger)
        self._attached: list[tuple[int, Json]] = []
        """Parts of the turn's attachments, each with the position at which it came."""
        self._begin_afresh()

    def _begin_afresh(self) -> None:
        self._placement = self._server.route.placement()
        self._member: Member | None = None
        self._previous: Reply | None = None
        self._part: ConstrainedPart | None = None
        self._part_goes_on_at: Node | None = None

    def fork(self) -> Self:
        twin = super().fork()
        twin._resumer = self._resumer.fork()
        twin._attached = self._attached.copy()
        twin._begin_afresh()
        return twin

    def expect_draft(self, group: Hashable) -> None:
        if not (self._member or self._sharing.is_off):
            self._member = self._sharing.announce(group)

    async def release(self) -> None:
        self._placement.release(self.ids)
        await super().release()
        await self._withdraw()

    def rewind(self, position: int) -> None:
        super().rewind(position)
        self._attached = [(came_at, part) for came_at, part in self._attached if came_at <= position]

    @property
    def attachments(self) -> Mapping[str, Any]:
        return join_attachments(part for _, part in self._attached)

    async def tokenize(self, text: str) -> list[Token]:
        return await self._server.route.tokenize(text)

    def min_window(self, ask: Ask) -> int:
        return min(self._drafter.ranks(ask), 5)  # what has been paid for serves; a narrow window is noted

    async def fetch(self, ask: Ask) -> Step:
        part = None if ask.form == "prose" and ask.constraint is None else self._part_for(ask)
        if part is None:
            return await self._fetch_draft(ask)
        step = await part.next_step(self._fetch_draft)
        self._part_goes_on_at = self.node.child(step.draft.token) if step.draft else None
        return step

    def _part_for(self, ask: Ask) -> ConstrainedPart | None:
        if self._part and self._part.ask is ask and self._part_goes_on_at is self.node:
            return self._part
        sent = None if ask.form == "any" else self._drafter.constraint(ask, self.position)
        self._part = None
        if sent:
            self._part = ConstrainedPart(sent, ask, self._drafter.rendered, self._server.route, self.ledger)
        return self._part

    async def _fetch_draft(self, ask: Ask) -> Step:
        step = self._rest_of_character.get(self.node)
        can_fetch_window = ask.sampling is None and self._server.route.prefill == "ids"
        if step and self._drafter.form(ask) == "prose" and not (can_fetch_window or self.is_live(ask)):
            self.ledger.produced_tokens += 1
            return step
        return await super().fetch(ask)

    async def draft(self, ask: Ask, length: int) -> AsyncGenerator[Step, None]:
        start = self.position
        reply, steps, closer = await self._resumer.open(lambda: self._open(ask, length))
        request = reply.request
        self._previous = reply
        try:
            async with closer:
                self._drafter.confirm(request)
                if steps:
                    self._placement.on_first_token(request)
                while steps is not None:
                    self._resumer.require_same_model(reply.model)
                    if reply.attachments:
                        self._take_attachments(reply)
                    if len(steps) > 1:
                        self._remember(steps)
                    for step in steps:
                        yield self._drafter.trimmed(step, request, ask)
                    steps = await reply.next()
        except RetryableError as fault:
            if not await self._can_resume(ask):
                self._resumer.begin_outage(fault)
                message = f"{fault} This endpoint cannot resume a reply; the error's `partial` has it."
                raise BackendError(message, fault.status) from None
            self._resumer.resume_after(fault, progress=self.position - start)
            return  # the next draft starts from the last verified token
        finally:
            if reply.finish:
                self._placement.on_finish(reply.finish.slot)
        self._take_attachments(reply)
        await self._halt_if_over(reply, ask, length)

    async def _open(self, ask: Ask, length: int) -> _Opened:
        """Send a request and read its first steps. A refused request is corrected, and sent again."""
        if ask.may_share and self._member:
            await self._server.verify_n()
        while True:
            request = await self._placement.place(await self._drafter.request(ask, length, self), ask)
            # Bans rarely reject, so spare connections are opened only after the first rejection.
            if ask.sampling and (not ask.binding or (ask.watched and self._previous)):
                self._server.endpoint.expect_hang_up()
            if not self.position:
                self._attached = []  # they belonged to a reply that has been taken back whole

            may_share = ask.may_share and not self.position
            shared = self._sharing.join(self._member, request) if may_share and self._member else None
            try:
                async with AsyncExitStack() as closer:
                    reply = shared or await self._send_alone(request, closer)
                    first = await reply.next()
                    closer.push_async_callback(self._withdraw)
                    return _Opened(reply, first, closer.pop_all())
            except NotShared:
                pass
            except BackendError as error:
                await self._recover_from(error, ask, request, was_shared=shared is not None)

    async def _send_alone(self, request: DraftRequest, closer: AsyncExitStack) -> Reply:
        await self._withdraw()
        return await closer.enter_async_context(self._drafter.account.send(request, self._server.route.write))

    async def _withdraw(self) -> None:
        member = self._member
        self._member = None
        if member:
            await self._sharing.withdraw(member)

    async def _recover_from(
        self, error: BackendError, ask: Ask, request: DraftRequest, was_shared: bool
    ) -> None:
        """Return if a corrected request may succeed where `error` met this one. Otherwise raise."""
        if error.status in _REFUSALS and await self._drafter.correct(request, ask, error):
            return
        if isinstance(error, ContextLengthError):
            finish = self._previous and self._previous.finish
            if self.position and ((finish and finish.reason == "length") or not ask.binding):
                raise Halt("length") from None
        elif error.status == 404:
            await self._server.endpoint.retrying(self._server.watch.check)
            self._server.watch.require_same_model()
        elif was_shared and error.status in (400, 403, 422):  # it may have refused `n` without naming it
            self._sharing.is_off = True
            return
        if was_shared and self._member and self._member.choice:
            await self._withdraw()
        raise error

    async def _halt_if_over(self, reply: Reply, ask: Ask, length: int) -> None:
        """The loop wants more than the reply had. Raise `Halt` unless another request can go on from it."""
        request = reply.request
        finish = reply.finish.reason if reply.finish else None
        if finish == "content_filter" or finish == "repetition":
            raise Halt(finish)
        if finish == "paused":
            return
        if len(request.output) + request.length >= ask.limit and not request.window_only:
            raise Halt("length")
        if self.position == len(request.output) or await self._can_resume(ask):
            return
        if finish == "length" and self._drafter.form(ask) != "prose" and request.length >= length:
            raise Halt("length")
        unfinished = "The draft ended inside reasoning, which cannot be resumed."
        if self._fixed_length and not ask.binding:
            raise CapabilityError(f"{unfinished} Unset draft_length.")
        if self._drafter.comes_whole(ask) and self.channels[-1] == "reasoning":
            raise CapabilityError(f"{unfinished} Turn thinking off.")
        raise Halt("budget")

    async def _can_resume(self, ask: Ask) -> bool:
        if self._drafter.form(ask) != "prose" or (self.channels[-1:] == ["tool"] and not self.is_raw):
            return False
        await self._server.verify(Needs(prefill=True))  # plain sampling has had no need to ask
        in_reasoning = self.channels[-1:] == ["reasoning"]
        return self._drafter.dialect.continues and (not in_reasoning or self._drafter.resumes_reasoning)

    def _take_attachments(self, reply: Reply) -> None:
        self._attached += [(self.position, part) for part in reply.attachments]
        reply.attachments.clear()

    def _remember(self, steps: Steps) -> None:
        node = self.node
        for step, following in pairwise(steps):
            assert step.draft is not None
            node = node.child(step.draft.token)
            self._rest_of_character[node] = following


def _call_openers(rendered: RenderedPrompt) -> tuple[bytes, ...]:
    own = rendered.format.call_openers(rendered.prompt.format.parameters)
    if rendered.is_raw:
        return own
    unread = [token.encode() for token in rendered.format.unread_tokens if "call" in token.lower()]
    return tuple(dict.fromkeys([*own, *OPENERS, *unread]))
