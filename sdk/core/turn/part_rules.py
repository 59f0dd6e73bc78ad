"""The rules that the core adds to the sequence of a call or of typed output."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.rule import Judges, Rule
from forkpoint.core.contracts.run import Rewind, Run, Wait
from forkpoint.core.contracts.where import reaches_into
from forkpoint.core.errors import ConfigError
from forkpoint.core.formats.call_parser import ToolCallParser
from forkpoint.core.formats.calls import CallFormat
from forkpoint.core.grammars.matcher import Matcher
from forkpoint.core.json_schema import Schema
from forkpoint.core.plan.declarations import Declaration
from forkpoint.core.sampling.calls import ToolCall, join_calls
from forkpoint.core.sampling.distribution import Distribution, Sampling
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Token


class KeepToGrammars(Rule[None]):
    """Verifies free drafts against grammars, because a server's own grammar cannot begin midway."""

    name = "constrain"
    reads_logprobs = False

    def __init__(self) -> None:
        self.matchers: list[Matcher] = []
        self.ranks = 1
        self.masks_every_step = False
        """If False, a draft that fits is kept unmasked. Without a cut, that is exact rejection sampling."""
        self._misfit_at: int | None = None

    @property
    def judges(self) -> Judges:
        return "format"

    @property
    def needs(self) -> Needs:
        return Needs(ranks=self.ranks, prefill=True, window_is_optional=True)

    def follow(self, grammars: Iterable[str], text: bytes) -> bool:
        """Go on under the first of the grammars that allows the text. False if none does."""
        for grammar in grammars:
            with suppress(ConfigError):
                matcher = Matcher(grammar)
                if matcher.move_to(text):
                    self.matchers.append(matcher)
                    return True
        return False

    def exclude(self, step: Step, run: Run[None]) -> Collection[Token]:
        for matcher in self.matchers:
            matcher.move_to(run.text)
        is_redrawn = self.masks_every_step or self._misfit_at == run.position
        if step.draft and not is_redrawn and self._fits(step.draft.token):
            return ()
        self._misfit_at = run.position
        unfit = [token for token in step.tokens if not self._fits(token)]
        if len(unfit) == len(step.tokens) and self._goes_on_beyond(step):
            return ()  # this is no dead end to back out of, so `review` replaces whichever token comes
        return unfit

    def review(self, kept: Kept, run: Run[None]) -> Rewind | None:
        """A token gets here if the backend drew it under another grammar, or if nothing else was left."""
        for matcher in self.matchers:
            if not matcher.move_to(run.text) or (kept.token.is_end and not matcher.may_end):
                position = max(run.position_of(run.offset_of(run.position - 1)), run.final)
                position = min(position, run.position - 1)
                reason = "It does not keep to the required format."
                if self._misfit_at != position or matcher.may_end:
                    return Rewind(position, exclude=True, reason=reason)
                matcher.move_to(run.text[: run.offset_of(position)])
                run.note("completed_text")
                return Rewind(position, then=matcher.completion(), reason=reason)
        return None

    def rewound(self, position: int, own: bool, run: Run[None]) -> None:
        self._misfit_at = position  # the rule that rewound may exclude the draft there

    def _goes_on_beyond(self, step: Step) -> bool:
        """Whether the text needs a token that not even a full window lists, as at a string's `maxLength`."""
        is_full = step.unlisted_mass > 0 and not step.lacks(self.ranks)
        return is_full and not all(matcher.may_end for matcher in self.matchers)

    def _fits(self, token: Token) -> bool:
        return all(matcher.fits(token) for matcher in self.matchers)


class PlainSampling(Rule[None]):
    """The caller's sampler settings, where no rule of the strategy carries them."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling

    @property
    def needs(self) -> Needs:
        return Needs(ranks=self._sampling.top_k or ALL)

    @property
    def native(self) -> Sampling:
        return self._sampling

    def reshape(self, distribution: Distribution, step: Step, run: Run[None]) -> Distribution:
        return self._sampling.apply(distribution)


class CallRule(Rule[None]):
    """Stands for a rule that judges whole calls. It shows the rule each call once all have been written."""

    def __init__(
        self,
        declaration: Declaration,
        format: CallFormat,
        parameters: Mapping[str, Schema],
        prose: str,
        parsed_calls: Callable[[], Sequence[ToolCall]] | None,
    ) -> None:
        """`parsed_calls` gives the calls of a server that parses them itself."""
        self._parsed_calls = parsed_calls
        self._declaration = declaration
        self._format = format
        self._parameters = parameters
        self._prose = prose
        self._approved: set[tuple[str, str]] = set()
        self._tries = Counter[int]()

    @property
    def stands_for(self) -> Rule[Any]:
        return self._declaration.rule

    @property
    def needs(self) -> Needs:
        return self._declaration.needs

    def ending(self, run: Run[None]) -> Wait | None:
        unjudged = [
            (call, span)
            for call, span in self._calls(run)
            if reaches_into(self._declaration.fields, f"calls.{call.name}")
            and (call.name, call.arguments) not in self._approved
        ]
        if not unjudged:
            return None

        async def verdict() -> Rewind | None:
            for call, span in unjudged:
                reason = await self._declaration.rule.review_call(call, self._prose)
                if reason is not None:
                    self._tries[call.index] += 1
                    gives_up = self._tries[call.index] >= self.needs.tries
                    length = functools.partial(self._length_of_call, run.tokens[: span.start], call.index)
                    return Rewind(
                        span.start, gives_up=gives_up, reason=reason, until=span.stop, piece_length=length
                    )
                self._approved.add((call.name, call.arguments))
            return None

        return Wait(verdict, otherwise=Rewind(unjudged[0][1].start))

    def _calls(self, run: Run[None]) -> list[tuple[ToolCall, range]]:
        """Return each call, with the positions from the end of the previous call to its own end."""
        if self._parsed_calls:
            return [(call, range(run.final, run.position)) for call in self._parsed_calls()]
        parts, ends = self._parse(run.tokens)
        calls = []
        for call in join_calls(parts):
            end = ends[call.index]
            calls.append((call, range(min(max(ends.get(call.index - 1, 0), run.final), end - 1), end)))
        return calls

    def _length_of_call(self, before: Sequence[Kept], index: int, tokens: Sequence[Kept]) -> int:
        """Count the tokens up to the end of call `index`. The last call includes the closing markup."""
        _, ends = self._parse([*before, *tokens])
        return ends[index] - len(before) if index + 1 in ends else len(tokens)

    def _parse(self, tokens: Sequence[Kept]) -> tuple[list[ToolCall], dict[int, int]]:
        """Return the parts of the calls, and for each call's index the position after its last part."""
        parser = ToolCallParser(self._format, self._parameters)
        parts = []
        ends = {}
        for position, kept in enumerate(tokens):
            for part in parser.feed(kept.token.bytes):
                parts.append(part)
                ends[part.index] = position + 1
        return parts, ends
