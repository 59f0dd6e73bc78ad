"""Several samples from one request, by the API's `n`, so that the prompt is paid for once.

A search announces the first drafts of its branches before it awaits any of them. The first branch to ask then
sends one request for all, and each branch reads its own choice. A branch whose choice does not come, because
the server ignores or refuses `n`, asks again.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from forkpoint.backends.remote.booking import Account
from forkpoint.backends.remote.discovery.refusals import Corrections
from forkpoint.backends.remote.discovery.server import Server
from forkpoint.backends.remote.resuming import Resumer
from forkpoint.backends.remote.wire.chunks import Choice, read_chunk
from forkpoint.backends.remote.wire.events import Event, Finish, ModelName, Reader
from forkpoint.backends.remote.wire.openai import ChunkReader
from forkpoint.backends.remote.wire.reply import Reply
from forkpoint.backends.remote.wire.request import DraftRequest
from forkpoint.backends.remote.wire.route import Post
from forkpoint.core.errors import BackendError
from forkpoint.core.request.prompt import ATTACHMENTS

_ABOUT_N = re.compile(r"\b(n|choices?|candidates?|candidateCount)\b", re.IGNORECASE)
_COLDEST = 0.3  # below this temperature, some APIs refuse an `n` that they otherwise take
_SPARE_CHUNKS = 64  # for each choice, beside two for each token
_MIXED = "The server sent text for no open choice, so samples that shared its reply may be mixed or cut."


class NotShared(Exception):
    """The shared request gave no choice for this draft."""


@dataclass(eq=False, slots=True)
class Member:
    """A cursor whose first draft has been announced."""

    group: list[Member]
    """The members that will ask alike, and are in no request yet."""
    choice: SharedChoice | None = None


class Sharing:
    """Gathers the first drafts of one call into requests."""

    def __init__(self, server: Server, account: Account, corrections: Corrections) -> None:
        self.server = server
        self.account = account
        self.corrections = corrections
        self.is_off = not server.route.takes_n
        self._groups: dict[Hashable, list[Member]] = {}

    def announce(self, key: Hashable) -> Member:
        member = Member(self._groups.setdefault(key, []))
        member.group.append(member)
        return member

    def join(self, member: Member, request: DraftRequest) -> SharedChoice | None:
        """The member's choice in a shared request. None if the draft needs a request of its own."""
        room = 1 if self.is_off else request.dialect.max_n or 1
        if member.choice is None and min(room, len(member.group)) > 1:
            members = [member, *(other for other in member.group if other is not member)][:room]
            SharedRequest(self, request, members)
        return member.choice if member.choice and member.choice.serves(request) else None

    async def withdraw(self, member: Member) -> None:
        if member.choice:
            await member.choice.leave()
        else:
            member.group.remove(member)


class SharedChoice(Reply):
    """One choice of a shared request, read as if it were a reply of its own."""

    def __init__(self, shared: SharedRequest, request: DraftRequest, post: Post, account: Account) -> None:
        super().__init__(request, post, account.ledger)
        self.inbox: asyncio.Queue[Sequence[Event] | Exception | None] = asyncio.Queue()
        """The events of each chunk. None or an error follows the last."""
        self.has_begun = False
        self.has_finished = False
        self.has_left = False
        self._shared = shared

    def serves(self, request: DraftRequest) -> bool:
        asked = self._shared.request
        return replace(request, seed=asked.seed, prompt_tokens=asked.prompt_tokens) == asked

    async def leave(self) -> None:
        self.has_left = True
        await self._shared.close_if_deserted()

    async def _next_events(self) -> Sequence[Event] | None:
        events = await self.inbox.get()
        if isinstance(events, Exception):
            raise events
        return events


class SharedRequest(Reader):
    """A task of its own reads the stream, so that no choice depends on another's being read."""

    def __init__(self, sharing: Sharing, request: DraftRequest, members: Sequence[Member]) -> None:
        self.request = request
        self._sharing = sharing
        self._members = members
        self._choices: list[SharedChoice] = []
        self._chunks = 0
        self._has_ended_cleanly = False
        self._resumer = Resumer(sharing.server, sharing.account.ledger)
        for member in members:
            member.group.remove(member)
            member.choice = SharedChoice(self, request, sharing.server.route.write(request), sharing.account)
            self._choices.append(member.choice)
        self._task = asyncio.create_task(self._run())

    async def close_if_deserted(self) -> None:
        """The last member to leave closes the stream, or waits for the usage if only that is left."""
        if not all(choice.has_left for choice in self._choices):
            return
        leaver = asyncio.current_task()
        if (leaver and leaver.cancelling()) or not all(choice.has_finished for choice in self._choices):
            self._task.cancel()
        try:
            await asyncio.wait([self._task])
        finally:
            self._task.cancel()

    async def _run(self) -> None:
        """Retrying here keeps the drafts together. After backoffs of their own they would come apart."""
        try:
            outcome = await self._resumer.open(self._send)
        except Exception as error:  # each draft meets it as it would in a request of its own
            outcome = error
        if isinstance(outcome, BackendError):
            self._resumer.end_outage()

        begun = [choice for choice in self._choices if choice.has_begun]
        if 0 < len(begun) < len(self._choices) and all(choice.has_finished for choice in begun):
            if self._has_ended_cleanly:
                self._sharing.server.adopt({"max_n": len(begun)})
            outcome = NotShared()
        for member, choice in zip(self._members, self._choices, strict=True):
            choice.inbox.put_nowait(None if choice.has_begun and isinstance(outcome, NotShared) else outcome)
            if not (choice.has_begun or choice.has_left):  # those that got no choice ask again together
                choice.has_left = True
                member.choice = None
                member.group.append(member)

    async def _send(self) -> Exception | None:
        """Raises the errors that another attempt may mend, and returns the others."""
        try:
            whole = replace(self.request, n=len(self._choices))
            async with self._sharing.account.send(whole, self._write) as reply:
                await reply.next()  # `feed` gives all the steps to the choices
                self._has_ended_cleanly = not reply.was_cut
        except BackendError as error:
            if any(choice.has_begun for choice in self._choices):
                return error
            refuses_n = error.status in (400, 422, 500, 501) and _ABOUT_N.search(str(error))
            if refuses_n and self.request.sampling.temperature >= _COLDEST:
                self._sharing.corrections.fields["max_n"] = 1
            if refuses_n or (error.status in (413, 429) and "too large" in str(error)):
                return self._stop_sharing()
            raise
        return None

    def _write(self, whole: DraftRequest) -> Post:
        for choice in self._choices:
            choice.request = replace(choice.request, length=whole.length)  # the budget may have cut it
        return replace(self._sharing.server.route.write(whole), reader=self, strip=None)

    def feed(self, payload: bytes) -> Sequence[Event]:
        chunk = read_chunk(payload)
        choices = self._choices
        for place, part in enumerate(chunk.choices or ()):
            index = place if part.index is None else part.index
            if 0 <= index < len(choices) and not choices[index].has_finished:
                self._deliver(part, chunk.model, choices[index])
            elif self._is_stray(part):
                self._sharing.server.adopt({"max_n": 1})
                self._sharing.account.ledger.note("unverified_end", _MIXED)
            self._chunks += 1 if _has_output(part) else 0
        self.drafted = sum(choice.drafted for choice in choices)

        # A server that ignores `n` may go on with a choice that nobody reads, even past max_tokens.
        begun = [choice for choice in choices if choice.has_begun]
        is_unread = bool(begun) and all(choice.has_left and not choice.has_finished for choice in begun)
        if is_unread or self._chunks > len(choices) * (2 * self.request.length + _SPARE_CHUNKS):
            raise self._stop_sharing()
        events: list[Event] = [chunk.usage.event()] if chunk.usage else []
        if begun and all(choice.has_finished for choice in begun):
            events.append(Finish("stop"))
        return events

    def _deliver(self, part: Choice, model: str | None, choice: SharedChoice) -> None:
        reader = choice.post.reader
        assert isinstance(reader, ChunkReader)
        if part.finish_reason or _has_output(part):
            choice.has_begun = True
            self._resumer.end_outage()
        choice.inbox.put_nowait([*([ModelName(model)] if model else []), *reader.read_choice(part)])
        if part.finish_reason:
            choice.has_finished = True
            choice.inbox.put_nowait(reader.close())
            choice.inbox.put_nowait(None)

    def _is_stray(self, part: Choice) -> bool:
        """Whether a part for no open choice holds something of a reply, or ends one that never began."""
        is_attached = any(getattr(part.delta, name, None) for name in ATTACHMENTS)
        ends_another = bool(part.finish_reason) and not all(choice.has_begun for choice in self._choices)
        return _has_output(part) or is_attached or ends_another

    def _stop_sharing(self) -> NotShared:
        self._sharing.is_off = True
        return NotShared()


def _has_output(part: Choice) -> bool:
    delta = part.delta or part.message
    if part.text or part.tokens or part.logprobs:
        return True
    if delta is None:
        return False
    reasoning = delta.reasoning_content or delta.reasoning or delta.reasoning_text
    return bool(delta.content or delta.refusal or delta.tool_calls or reasoning)
