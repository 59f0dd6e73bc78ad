"""From the decode loop's ask to a draft request. One `Drafter` serves a cursor and all its forks."""

from __future__ import annotations

from forkpoint.backends.remote import sampling
from forkpoint.backends.remote.booking import Account
from forkpoint.backends.remote.constraints import Constraint, SentSchema
from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.discovery.refusals import Corrections
from forkpoint.backends.remote.discovery.server import Server
from forkpoint.backends.remote.token_counts import Tiktoken
from forkpoint.backends.remote.wire.entries import without_window
from forkpoint.backends.remote.wire.request import DraftRequest, RenderedPrompt
from forkpoint.core.contracts.backend import Ask, Cursor, Form, Needs
from forkpoint.core.contracts.ledger import Halt
from forkpoint.core.errors import BackendError, CapabilityError
from forkpoint.core.once import Once
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import ends_inside_character

_WIDEST_GUESS = 64  # ranks for a rule that names no number
_FIRST_CHUNK = 64  # of a draft that is not streamed; each later one doubles the output
_LATE_PENALTIES = "The server's penalties leave out what was written before a request."


class Drafter:
    def __init__(
        self, server: Server, rendered: RenderedPrompt, account: Account, tiktoken: Once[Tiktoken]
    ) -> None:
        self.server = server
        self.rendered = rendered
        self.account = account
        self.corrections = Corrections()
        self.resumes_reasoning = server.route.resumes_reasoning(rendered)
        self.drawn_notes = sampling.draft_only_shaping(rendered.prompt.extra_body)
        self._ledger = account.ledger
        self._tiktoken = tiktoken
        self._schemas: dict[Form, SentSchema] = {}

    @property
    def dialect(self) -> Dialect:
        return self.corrections.over(self.server.profile.dialect)

    def form(self, ask: Ask) -> Form:
        """The form to ask for. On a raw route, a reply that may hold calls is asked for as prose."""
        return "prose" if self.rendered.is_raw and ask.form == "any" else ask.form

    def constraint(self, ask: Ask, position: int) -> SentSchema | None:
        """What a draft from this position is held to."""
        rendered = self.rendered
        form = self.form(ask)
        reply = rendered.prompt.format
        if form == "prose":
            # A server's grammar begins with the request, and would leave no room to think.
            if ask.constraint is None or position or not rendered.is_raw or rendered.format.thinks:
                return None
            form, reply = "typed", ask.constraint
        if form not in self._schemas or self._schemas[form].constraint.reply != reply:
            self._schemas[form] = SentSchema(
                Constraint.of(reply, form, rendered, self.server.route, self.dialect)
            )
        return self._schemas[form]

    async def request(self, ask: Ask, length: int, cursor: Cursor) -> DraftRequest:
        """The request for a draft of about `length` tokens, from the cursor's position."""
        window_only = ask.sampling is None
        if not self.server.route.drafts_inside_character and _is_inside_character(cursor):
            ask = Ask(max(ask.ranks, _WIDEST_GUESS), ask.limit, ask.rng)
            window_only = True
            length = 1
        barred_ids = await self._barred_ids(ask)
        settings = self._sampling(ask, cursor)
        reads_windows = ask.reads_windows or self._ranks_for_record(ask) > 0
        request = DraftRequest(
            dialect=self.dialect,
            rendered=self.rendered,
            length=self._length(ask, length, cursor),
            sampling=settings,
            ranks=self.ranks(ask),
            seed=ask.rng.seed(),
            is_seeded=self._ledger.seeded,
            prompt_tokens=self.account.prompt_tokens,
            output=cursor.tokens.copy(),
            channels=cursor.channels.copy(),
            window_only=window_only,
            defers_windows=not reads_windows,
            barred_ids=barred_ids,
            samplers=ask.samplers,
        )
        constraint = self.constraint(ask, cursor.position)
        return constraint.put_in(request, self._ledger) if constraint else request

    async def correct(self, request: DraftRequest, ask: Ask, refusal: BackendError) -> bool:
        """Learn from a refusal, and say whether a corrected request may succeed."""
        constraint = self.constraint(ask, len(request.output))
        if self.dialect != request.dialect:
            return True  # another branch has met the same refusal
        if constraint and constraint.loosen(request, refusal):
            return True
        if refusal.status != 500 and self.corrections.learn(request, str(refusal)):
            return True
        dialect = self.dialect
        # Plain sampling asks for logprobs unprobed, and only to record them. They may be what was refused.
        if refusal.status != 500 and ask.binding and not ask.ranks and self.form(ask) == "prose":
            await self.server.verify(Needs(ranks=1))
        return self.dialect != dialect

    def confirm(self, request: DraftRequest) -> None:
        """The server has taken the request, so later calls may have the corrections that it was sent with."""
        if proven := self.corrections.take_proven(request.dialect):
            self.server.adopt(proven)
        if request.barred_ids:
            self._ledger.note("token_bias")

    def trimmed(self, step: Step, request: DraftRequest, ask: Ask) -> Step:
        """Keep a window from posing as the model's own, or a window's throwaway draft as a real one."""
        if step.channel == "tool" and not self.rendered.is_raw:
            return step
        if step.channel == "reasoning" and not self.resumes_reasoning:
            step = without_window(step, "unsteered_reasoning")
        if request.window_only:
            return step.without_draft() if step.tokens else step
        if not request.dialect.reports_raw(request.sampling):
            return sampling.as_behavior(step, request.sampling, request.dialect, request.is_constrained)
        if (request.is_constrained or request.chat_turn) and self.server.route.grammar_shapes_logprobs:
            keeps_window = ask.ranks > 0 and ask.form != "prose"
            return sampling.after_mask(step.decoded(), keeps_window, self._ledger)
        return step

    def comes_whole(self, ask: Ask) -> bool:
        """Whether the draft cannot be streamed, and so is paid for in full even if it is cut short."""
        return not self.dialect.streams_logprobs and self.form(ask) == "prose" and self.ranks(ask) > 0

    def ranks(self, ask: Ask) -> int:
        dialect = self.dialect
        has_tools = bool(self.rendered.prompt.shown_tools)
        if not self.rendered.is_raw and ask.form != "prose" and (has_tools or not ask.ranks):
            return 0  # llama.cpp refuses to stream logprobs beside tools
        if has_tools and not ask.ranks and dialect.route == "chat":
            return 0
        if not (ask.ranks or (self._ledger.logprobs and dialect.streams_logprobs)):
            return 0
        wanted = _WIDEST_GUESS if ask.ranks == ALL else max(ask.ranks, 1)
        return min(max(wanted, self._ranks_for_record(ask)), dialect.max_logprobs)

    def _ranks_for_record(self, ask: Ask) -> int:
        """The window from which the behaviour logprob of a draft follows, where records can be made."""
        is_recorded = self._ledger.logprobs and self.rendered.ids is not None
        if not (is_recorded and ask.binding and ask.sampling):
            return 0
        sampling = ask.sampling
        is_too_wide = sampling.top_k > self.dialect.max_logprobs and not sampling.min_p
        return 0 if is_too_wide else sampling.ranks_for_logprob

    def _length(self, ask: Ask, length: int, cursor: Cursor) -> int:
        dialect = self.dialect
        settings = self.server.endpoint.settings
        if self.comes_whole(ask):
            if ask.watched and dialect.continues:
                length = min(length, max(_FIRST_CHUNK, cursor.position))
        elif ask.sampling and not (self.resumes_reasoning or cursor.tokens or settings.draft_length):
            length = ask.limit  # the reply may open with reasoning, which a second request could not finish
        if dialect.context and self.account.is_counted:
            length = min(length, dialect.context - self.account.prompt_tokens - cursor.position)
            if length < 1:
                raise Halt("length")
        if self.form(ask) != "prose" or dialect.continues:
            return length

        opening = self.rendered.prompt.prefill.encode() + b"".join(token.bytes for token in cursor.tokens)
        if opening and not settings.emulate_prefill:
            raise CapabilityError(f"The strategy needs prefill. {self.server.profile.capabilities.advice}")
        return length + len(opening)  # room for the model to repeat the opening

    def _sampling(self, ask: Ask, cursor: Cursor) -> Sampling:
        if ask.sampling and ask.binding:
            if cursor.tokens and (ask.sampling.presence_penalty or ask.sampling.frequency_penalty):
                self._ledger.note("ignored_setting", _LATE_PENALTIES)
            return sampling.binding(ask.sampling, self.dialect, self._ledger)
        sampling.note_processed_windows(self.dialect, self._ledger)
        self._ledger.record(self.drawn_notes)
        if self.server.route.drafts_greedily:
            return Sampling(temperature=0)
        return sampling.for_draft(ask.sampling or NEUTRAL, self.dialect, self.ranks(ask))

    async def _barred_ids(self, ask: Ask) -> tuple[int, ...]:
        """A bias holds for the whole reply, so beside tools it could break a call's arguments."""
        prompt = self.rendered.prompt
        own_bias = prompt.extra_body.get("logit_bias") or {}
        room = self.dialect.max_logit_bias - len(own_bias)
        if not ask.avoid or room < 1 or prompt.shown_tools:
            return ()
        taken = set(map(str, own_bias))
        ids = (await self._tiktoken()).ids_of(ask.avoid)
        return tuple(id for id in ids if str(id) not in taken)[:room]


def _is_inside_character(cursor: Cursor) -> bool:
    return ends_inside_character(b"".join(token.bytes for token in cursor.tokens[-3:]))
