"""The last means for a rule that judges text: ask for the whole reply until one passes.

Each attempt is a fork that nobody reads, and it is dropped as soon as a rule objects. The first to pass in
the order in which they began is taken, since the first to end would favour short replies. So the result is
the model's distribution, given that the rules do not object.
"""

from __future__ import annotations

import asyncio

from forkpoint.core.decoding.loop import DecodeLoop
from forkpoint.core.decoding.plan import means_for
from forkpoint.core.decoding.sequence import SequenceState
from forkpoint.core.sampling.step import ALL

_WIDEST_WAVE = 8


class Attempts:
    def __init__(self, start: SequenceState) -> None:
        self._start = start
        self._failed: list[SequenceState] = []
        self._current = start.fork(start.plan, at=None)

    async def run(self) -> None:
        """Go on until an attempt passes, or the tries or the budget run out."""
        wave = [self._current]
        while wave and not await self._has_outcome(wave):
            wave = self._next_wave()

    @property
    def best(self) -> SequenceState:
        """The attempt that passed. Otherwise the one with the most text, under the reason why none did."""
        current = self._current
        if current.finish_reason not in (None, "budget", "deadline") and not _is_rejected(current):
            return current
        longest = max([current, *self._failed], key=lambda attempt: len(attempt.transcript.text))
        longest.finish_reason = current.finish_reason or ("error" if longest is not current else None)
        longest.rewinds = max(longest.rewinds, len(self._failed))
        return longest

    async def _has_outcome(self, wave: list[SequenceState]) -> bool:
        """Run these attempts at once. False if the rules reject them all."""
        tasks = [asyncio.create_task(DecodeLoop(attempt).run(until=ALL)) for attempt in wave]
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

    def _next_wave(self) -> list[SequenceState]:
        """As many as have failed, so that the waves double. That saves time, and wastes few attempts."""
        last = self._failed[-1]
        assert last.given_up_by is not None
        tries_left = last.given_up_by.needs.tries - len(self._failed)
        wave = []
        for index in range(min(len(self._failed), tries_left, _WIDEST_WAVE)):
            # From the last one, so that a rule which counts its objections can go on counting.
            attempt = last.fork(last.plan, at=self._start.transcript.final)
            attempt.rewinds = len(self._failed) + index
            attempt.warm_until = ALL if last.plan.is_greedy else 0
            wave.append(attempt)
        return wave


def _is_rejected(attempt: SequenceState) -> bool:
    rule = attempt.given_up_by
    return rule is not None and means_for(rule, attempt.context.capabilities) == "whole_reply"
