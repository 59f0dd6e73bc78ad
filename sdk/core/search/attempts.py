"""The last resort for a rule that judges text: ask for the whole reply until one passes.

An attempt is dropped as soon as a rule objects. The first attempt to pass in the order in which they began is
taken, because the first to end would favour short replies. So the result is the model's distribution, given
that the rules do not object.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from forkpoint.core.sampling.step import ALL
from forkpoint.core.turn.turn import Turn

_WIDEST_WAVE = 8


class Attempts:
    def __init__(self, first: Turn) -> None:
        self._start = first.sequence.transcript.final
        self._failed: list[Turn] = []
        self._current = first

    async def run(self, has_streamed: Callable[[], bool]) -> None:
        """Go on until an attempt passes, or the tries or the budget run out.

        `has_streamed` says whether the caller has seen some of the first attempt, which must then stand.
        """
        ledger = self._current.sequence.shared.ledger
        wave = [self._current]
        while wave and not await self._has_outcome(wave) and not has_streamed():
            ledger.note("whole_reply")
            wave = self._next_wave()
        if self.best.sequence.given_up_by:
            ledger.note("cut_short")

    @property
    def best(self) -> Turn:
        """The attempt that passed. Otherwise the one with the most text, under the reason why none did."""
        current = self._current
        reason = current.sequence.finish_reason
        if reason not in (None, "budget", "deadline") and not _is_rejected(current):
            return current
        longest = max([current, *self._failed], key=lambda attempt: len(attempt.sequence.transcript.text))
        if longest is not current:
            longest.sequence.finish_reason = reason or "error"
        longest.sequence.rewinds = max(longest.sequence.rewinds, len(self._failed))
        return longest

    async def _has_outcome(self, wave: list[Turn]) -> bool:
        """Run these attempts at once. False if the rules reject them all."""
        for attempt in wave:
            attempt.sequence.is_attempt = True
        tasks = [asyncio.create_task(attempt.write()) for attempt in wave]
        try:
            for attempt, task in zip(wave, tasks, strict=True):
                self._current = attempt
                await task
                if not _is_rejected(attempt):
                    return True
                self._failed.append(attempt)
            return False
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _next_wave(self) -> list[Turn]:
        """Start as many attempts as have failed so far. Doubling the waves saves time and wastes little."""
        last = self._failed[-1]
        plan = last.sequence.plan
        assert last.sequence.given_up_by is not None
        tries_left = last.sequence.given_up_by.needs.tries - len(self._failed)
        wave = []
        for index in range(min(len(self._failed), tries_left, _WIDEST_WAVE)):
            # Fork the last attempt, so that a rule which counts its objections can go on counting.
            attempt = last.fork(plan, at=self._start)
            attempt.sequence.rewinds = len(self._failed) + index
            attempt.sequence.sample_until = ALL if plan.is_greedy else 0
            wave.append(attempt)
        return wave


def _is_rejected(attempt: Turn) -> bool:
    rule = attempt.sequence.given_up_by
    return rule is not None and rule.fallback in ("whole_reply", "auto")
