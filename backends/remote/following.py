"""Following a tool call or typed output as it is written, and enforcing what the server does not.

A server may refuse a valid schema, compile only part of it, or drop it without a word. Such a reply is
followed through llguidance here. From the first token that breaks the schema, the server drafts freely. A
draft is kept if it fits, and is otherwise drawn again from the tokens that do. That equals a mask.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from forkpoint.backends.formats.forced import ForcedText
from forkpoint.backends.remote.constraints import SentSchema
from forkpoint.backends.remote.sampling import draft_only_shaping
from forkpoint.backends.remote.wire.request import RenderedPrompt
from forkpoint.backends.remote.wire.route import Route
from forkpoint.core.contracts.backend import Ask
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import CapabilityError, ConfigError
from forkpoint.core.formats.call_parser import ToolCallParser
from forkpoint.core.grammars.calls import JSON_CALL
from forkpoint.core.grammars.matcher import (
    Matcher,
    may_be_other_spelling,
    regex_lark,
    schema_lark,
    server_schema_lark,
)
from forkpoint.core.json_schema import without_assertions
from forkpoint.core.request.tools import ReplyFormat
from forkpoint.core.sampling.distribution import NEUTRAL, Distribution
from forkpoint.core.sampling.step import ALL, Draft, Step
from forkpoint.core.sampling.tokens import Token

Fetch = Callable[[Ask], Awaitable[Step]]


class ConstrainedPart:
    """The steps of one call or typed output, from its first token to the end of the reply."""

    def __init__(
        self, sent: SentSchema, ask: Ask, rendered: RenderedPrompt, route: Route, ledger: Ledger
    ) -> None:
        self.ask = ask
        self._constraint = sent.constraint
        self._is_raw = rendered.is_raw
        self._url = route.base
        self._verifier = _Verifier(sent, ask, rendered, route, ledger) if rendered.is_raw else None
        self._parser = ToolCallParser(JSON_CALL, self._constraint.reply.parameters)
        self._called: list[str] = []
        self._forced: ForcedText | None = None
        if rendered.ids is not None and rendered.is_raw:  # only a training record needs to know
            self._forced = _forced_text(sent, rendered)

    async def next_step(self, fetch: Fetch) -> Step:
        step = await (self._verifier.next_step(fetch) if self._verifier else fetch(self.ask))
        if step.draft is None:
            return step
        token = step.draft.token
        is_forced = bool(self._forced and self._forced.take(token)) or step.draft.is_forced
        is_for_rule = self.ask.form == "prose"
        step = replace(
            step.decoded(), draft=step.draft._replace(is_forced=is_forced, is_constrained=is_for_rule)
        )

        if self._constraint.is_call_by_schema and (self._is_raw or step.channel == "answer" or token.is_end):
            step = replace(step, channel="tool", tool_calls=tuple(self._parser.feed(token.bytes)))
        self._called += [part.name for part in step.tool_calls if part.name]
        if token.is_end and self._constraint.form == "call" and self._constraint.grammar is None:
            self._require_call()
        return step

    def _require_call(self) -> None:
        """Some servers take `tool_choice`, and then ignore it."""
        named = self._constraint.reply.named
        if not self._called or (named and named not in self._called):
            raise CapabilityError(
                f"{self._url} made no tool call of the kind that was required. If it can enforce a JSON "
                "schema, set dialect={'tool_choice': 'ignored'}."
            )


class _Verifier:
    """Holds a reply on a raw route to its grammar, where the server may not."""

    def __init__(
        self, sent: SentSchema, ask: Ask, rendered: RenderedPrompt, route: Route, ledger: Ledger
    ) -> None:
        self._drawn_notes = draft_only_shaping(rendered.prompt.extra_body)
        self._sent = sent
        self._ask = ask
        self._route = route
        self._ledger = ledger
        self._written = b""
        self._matcher: Matcher | None = None
        self._has_begun = False
        self._free_ask: Ask | None = None
        """Set once the server's own grammar has failed. That grammar cannot begin midway."""
        self._inserted: deque[Token] = deque()

    async def next_step(self, fetch: Fetch) -> Step:
        if self._inserted:
            step = Step(draft=Draft(self._inserted.popleft(), is_forced=True))
        elif self._free_ask:
            step = await self._verified_step(fetch, self._free_ask)
        else:
            step = await fetch(self._ask)
            if not self._has_begun:
                self._has_begun = True
                self._matcher = self._first_matcher()
            if self._matcher and step.draft and not self._fits(step.draft.token):
                schema = self._sent.constraint.schema
                if schema and may_be_other_spelling(self._written, step.draft.token.bytes, schema):
                    self._matcher = None  # the whole reply is checked at its end
                else:
                    step = await self._verified_step(fetch, self._take_over())
        if self._matcher and step.draft:
            self._written += step.draft.token.bytes
            self._matcher.move_to(self._written)
        return step

    def _first_matcher(self) -> Matcher | None:
        """The matcher that checks the server's drafts. None if it can be trusted, as with a simple schema."""
        constraint = self._sent.constraint
        is_for_rule = self._ask.form == "prose"  # the rule takes each of these drafts unseen
        if constraint.reply.regex and is_for_rule:
            return Matcher(regex_lark(constraint.reply.regex))
        schema = constraint.schema
        if schema and (is_for_rule or self._sent.is_loosened or without_assertions(schema) != schema):
            with suppress(ConfigError):  # the whole reply is checked in any case
                return Matcher(server_schema_lark(schema))
        return None

    def _take_over(self) -> Ask:
        if schema := self._sent.constraint.schema:
            compact = Matcher(schema_lark(schema))  # given free whitespace, a small model writes it for ever
            self._matcher = compact if compact.move_to(self._written) else self._matcher
        self._free_ask = replace(
            self._ask, form="prose", ranks=ALL, may_share=False, reads_windows=False, constraint=None
        )
        return self._free_ask

    async def _verified_step(self, fetch: Fetch, free_ask: Ask) -> Step:
        sampling = free_ask.sampling or NEUTRAL
        if sampling.temperature and sampling.changed() - {"temperature"}:
            message = "The schema was enforced here, so some of its masks came after the server's samplers."
            self._ledger.note("sampler_order", message)
        step = (await fetch(free_ask)).decoded()
        if step.draft and self._fits(step.draft.token):
            return replace(step, draft=Draft(step.draft.token, step.draft.logprob, step.draft.rank))
        if not step.tokens:
            step = await fetch(Ask(ALL, free_ask.limit, free_ask.rng))

        unfit = [
            rank for rank, token in enumerate(step.tokens) if not (token.resumable and self._fits(token))
        ]
        if len(unfit) == len(step.tokens):
            return await self._completion()
        self._ledger.record(self._drawn_notes)
        if sampling.has_penalty:
            self._ledger.note("ignored_setting", "Tokens that were redrawn here went without the penalties.")
        if step.unlisted_mass and sampling.temperature:
            self._ledger.note("partial_window")
        fitting = Distribution(step.tokens, step.probabilities).without_ranks(unfit)
        rank = free_ask.rng.pick(np.asarray(sampling.apply(fitting).probabilities))
        return replace(step, draft=Draft(step.tokens[rank], float(step.logprobs[rank]), rank))

    async def _completion(self) -> Step:
        """Take the grammar's own shortest way on, because no listed token fits."""
        assert self._matcher is not None
        if self._matcher.may_end:
            return Step(draft=Draft(Token(b"", kind="end"), is_forced=True))
        if not self._matcher.forced_bytes():
            self._ledger.note("completed_text")
        self._inserted.extend(await self._route.tokenize(self._matcher.completion()))
        return Step(draft=Draft(self._inserted.popleft(), is_forced=True))

    def _fits(self, token: Token) -> bool:
        assert self._matcher is not None
        return self._matcher.fits(token)


def _forced_text(sent: SentSchema, rendered: RenderedPrompt) -> ForcedText:
    constraint = sent.constraint
    if constraint.schema is None:
        return ForcedText(constraint.reply, rendered.format.calls if constraint.form == "call" else None)
    return ForcedText(ReplyFormat.of_schema(constraint.schema), None)
