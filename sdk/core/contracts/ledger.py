"""The accounts of one call: what it has cost, what it may still spend, and its fidelity notes."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from forkpoint.core.errors import BackendError, CapabilityError, unknown_name_error
from forkpoint.core.fidelity import NOTES, Code, Fidelity, Note
from forkpoint.core.request.options import Options
from forkpoint.core.results.usage import FinishReason, Usage

_LOGGED = ("fallback", "no_logprobs", "unsteered_output")

# The default budget for each sample. It is well above what any built-in strategy spends, and keeps a rule
# from running up a bill without end. A default in tokens would cut the reply to a long prompt.
_REQUESTS_PER_TOKEN = 3
_SPARE_REQUESTS = 16


class Halt(Exception):
    """Raised by a cursor that has no next step. The generation ends with what it has."""

    def __init__(self, reason: FinishReason) -> None:
        self.reason: FinishReason = reason


@dataclass(slots=True)
class Ledger:
    """Shared by every branch and cursor of a call."""

    strict: bool = False
    seeded: bool = False
    logprobs: bool = True
    """Whether to ask for each token's logprob, even where no rule needs a window."""
    sampling_masks: bool = False
    max_requests: int | None = None
    max_billed_tokens: int | None = None
    deadline: float | None = None
    """The time at which the call must end, on the event loop's clock."""

    model: str = ""
    """The one that answered, where a backend's model can change between calls."""
    weight_versions: list[str] = field(default_factory=list)
    """The versions of its weights that the server has named, in the order in which they came."""
    requests: int = 0
    prompt_length: int = 0
    """The length of the prompt alone, as the backend last counted it."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    estimated: bool = False
    billed_tokens: int = 0
    """Prompt and drafted tokens, counting an open request at its full length."""
    produced_tokens: int = 0
    unseen_tokens: int = 0
    """Billed but never shown one by one: hidden reasoning, or several tokens in a chunk without logprobs."""
    rewinds: int = 0
    steered_steps: int = 0
    lost_mass: float = 0.0
    outages: dict[object, BackendError] = field(default_factory=dict)
    """For each cursor that is waiting to try again, the fault that it met."""
    last_fault: BackendError | None = None
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)
    """Work that rules have started, and that must not outlive the call."""
    _open_requests: int = 0
    _request_closed: asyncio.Event = field(default_factory=asyncio.Event)
    _notes: dict[tuple[Code, str], Note] = field(default_factory=dict)

    @classmethod
    def open(cls, options: Options, branches: int) -> Ledger:
        """Start the clock and the budgets of a call that may run this many branches."""
        default_requests = branches * (_REQUESTS_PER_TOKEN * options.max_tokens + _SPARE_REQUESTS)
        now = asyncio.get_running_loop().time()
        return cls(
            strict=options.strict,
            logprobs=options.logprobs,
            sampling_masks=options.sampling_mask,
            seeded=options.seed is not None,
            max_requests=options.max_requests or default_requests,
            max_billed_tokens=options.max_billed_tokens,
            deadline=None if options.deadline is None else now + options.deadline,
        )

    def note(self, code: Code, message: str | None = None) -> None:
        """Say in `fidelity` that the result falls short.

        Raises:
            CapabilityError: If the call is strict.
        """
        if code not in NOTES:
            raise unknown_name_error("fidelity code", code, NOTES)
        self.record([Note(code, message) if message else NOTES[code]])

    def record(self, notes: Iterable[Note]) -> None:
        for note in notes:
            if (note.code, note.message) in self._notes and not self.strict:
                continue
            self._notes[note.code, note.message] = note
            if self.strict:
                raise CapabilityError(
                    f"The result would not be exact ({note.code}): {note.message} "
                    "docs/fidelity.md says what avoids each note. Or leave strict off to accept it."
                )
            if note.code in _LOGGED:
                _warn_once(note.message)

    def record_weights(self, version: str) -> None:
        if version not in self.weight_versions:
            self.weight_versions.append(version)
            if len(self.weight_versions) > 1:
                self.note("mixed_models", "The server's weights changed while this call was being written.")

    async def open_request(self, prompt_tokens: int, length: int) -> int:
        """Book a request for up to `length` tokens, and return how many the budget allows."""
        cap = self.max_billed_tokens
        if cap is not None:
            # Open requests are booked at their full length, and most give much of it back.
            while self._open_requests and self.billed_tokens + prompt_tokens + length > cap:
                self._request_closed.clear()
                await self._request_closed.wait()
            length = min(length, cap - self.billed_tokens - prompt_tokens)
        if length < 1 or self.requests == self.max_requests:
            raise Halt("budget")
        self.requests += 1
        self._open_requests += 1
        self.billed_tokens += prompt_tokens + length
        return length

    def close_request(
        self, booked: int, prompt_tokens: int, cached_tokens: int, drafted: int, unseen: int = 0
    ) -> None:
        """Replace the `booked` tokens with what the request turned out to cost."""
        self.billed_tokens += prompt_tokens + drafted + unseen - booked
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens
        self.produced_tokens += drafted
        self.unseen_tokens += unseen
        self._open_requests -= 1
        self._request_closed.set()

    def usage(self, kept_tokens: int, distinct_tokens: int) -> Usage:
        """`distinct_tokens` counts a prefix that several samples share once."""
        return Usage(
            requests=self.requests,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            kept_tokens=kept_tokens + self.unseen_tokens,
            discarded_tokens=max(0, self.produced_tokens - distinct_tokens),
            billed_tokens=self.prompt_tokens + self.produced_tokens + self.unseen_tokens,
            rewinds=self.rewinds,
            estimated=self.estimated,
        )

    def fidelity(self) -> Fidelity:
        notes = tuple(self._notes.values())
        return Fidelity(not notes, notes, self.lost_mass / max(1, self.steered_steps))


@functools.lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    """Frameworks hide `fidelity`, so falling back to unsteered sampling is also logged."""
    logging.getLogger("forkpoint").warning(message)
