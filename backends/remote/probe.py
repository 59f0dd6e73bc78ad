"""A few tiny requests that find out what a server really does. Many drop a feature with status 200.

Nothing here needs the model to obey an instruction, so the findings hold for the smallest ones.
"""

from __future__ import annotations

import re
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.dialects.servers import CONTINUE_FINAL_MESSAGE
from forkpoint.backends.remote.routes.route import Exchange, RenderedPrompt, Route
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import BackendError, ConfigError
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling
from forkpoint.core.sampling.step import Step

_QUESTION = [{"role": "user", "content": "Name some days of the week."}]
# Any language model goes on with ", Friday", and none opens a new turn that way.
_PREFILL = "Monday, Tuesday, Wednesday, Thursday"
_CONTINUED = re.compile(r"[,.]|\s+(and|or|Friday)\b")
_LENGTH = 3  # too few tokens to write the prefill again, so a reply that holds it is an echo
_COOLER = 0.5
_USUAL_CAPS = (20, 5)
_STATED_CAP = re.compile(r"(?:at most|<=|less than or equal to) (\d+)")
_SPACE_MARKS = ("\u0120", "\u2581")  # how vocabularies write a space: byte-level, and SentencePiece


@dataclass(frozen=True, slots=True)
class Findings:
    fields: dict[str, Any]
    """Of the dialect."""
    reason: str = ""
    """Why the feature is missing, if it is."""


class _Refused(Exception):
    """The server turned the request down, which says that it lacks the feature."""


async def probe_prefill(route: Route, dialect: Dialect) -> Findings:
    """Is a prefill continued, is it echoed, and does its trailing whitespace survive?"""
    plain = replace(dialect, echoes_prefill=False, trims_prefill=False)
    # A gateway in front of vLLM or SGLang looks generic, and needs their flags.
    bodies = [dialect.prefill_body, *[CONTINUE_FINAL_MESSAGE] * (dialect.name == "generic")]
    reason = ""
    for body in bodies:
        trial = replace(plain, prefill_body=body)
        try:
            steps, exchange = await _ask(route, trial, Sampling(temperature=0), 0, _PREFILL)
        except _Refused as refusal:
            reason = reason or f"It refused a prefill: {refusal}"
            continue
        text = b"".join(step.draft.token.bytes for step in steps if step.draft).decode(errors="ignore")
        if not _CONTINUED.match(text.removeprefix(_PREFILL)):
            reason = reason or "It takes a prefill for a finished turn, and starts a new one."
            continue
        trims = not await _keeps_whitespace(route, trial, exchange.prompt_tokens)
        return Findings(
            {"prefill_body": body, "echoes_prefill": text.startswith(_PREFILL), "trims_prefill": trims}
        )
    return Findings({"prefill": False}, reason)


async def probe_logprobs(route: Route, dialect: Dialect) -> Findings:
    """How many logprobs does it list, and do they come before or after its samplers?"""
    try:
        steps, ranks = await _ask_for_most(route, dialect)
        if dialect.streams_logprobs and not any(step.tokens for step in steps):
            dialect = replace(dialect, streams_logprobs=False)  # as KoboldCpp and MLX have it
            steps, _ = await _ask(route, dialect, NEUTRAL, ranks)
    except _Refused as refusal:
        return Findings({"max_logprobs": 0}, f"It refused logprobs: {refusal}")

    widest = max((len(step.tokens) for step in steps), default=0)
    if not widest:
        return Findings({"max_logprobs": 0}, "It answers without logprobs.")
    if not dialect.streams_logprobs and any(map(_misnames_tokens, steps)):
        return Findings({"max_logprobs": 0}, "The tokens in its logprobs do not spell its reply.")
    # A list that holds all the mass may be short for that reason alone.
    is_capped = any(len(step.tokens) == widest and step.unlisted_mass > 0.01 for step in steps)
    found = {
        "max_logprobs": widest if is_capped and widest < ranks - 1 else ranks,
        "streams_logprobs": dialect.streams_logprobs,
    }
    return Findings(found | await _kind_of_logprobs(route, dialect, ranks, steps[0]))


async def _ask_for_most(route: Route, dialect: Dialect) -> tuple[list[Step], int]:
    """A reply with the most logprobs that the server accepts a request for, and that number."""
    ranks = dialect.max_logprobs
    while True:
        try:
            steps, _ = await _ask(route, dialect, NEUTRAL, ranks)
        except _Refused as refusal:
            stated = [int(cap) for cap in _STATED_CAP.findall(str(refusal))]
            lower = [cap for cap in (*stated, *_USUAL_CAPS) if 0 < cap < ranks]
            if not lower:
                raise
            ranks = lower[0]
        else:
            return steps, ranks


def _misnames_tokens(step: Step) -> bool:
    """MLX lists tokens as its vocabulary writes them, and names another one than it drew."""
    if any(token.text.startswith(_SPACE_MARKS) for token in step.tokens):
        return True
    if step.draft is None or step.draft.rank is None:
        return False
    listed = step.tokens[step.draft.rank]
    return listed.resumable and listed.bytes.strip() != step.draft.token.bytes.strip()


async def _kind_of_logprobs(route: Route, dialect: Dialect, ranks: int, neutral: Step) -> dict[str, Any]:
    """Halving the temperature doubles the gaps between logprobs, unless they are raw."""
    try:
        steps, _ = await _ask(route, dialect, Sampling(temperature=_COOLER), ranks)
    except _Refused:
        return {}
    listed = min(len(neutral.tokens), len(steps[0].tokens)) if steps else 0
    if listed < 2:
        return {"logprobs": "processed"} if len(neutral.tokens) > 1 else {}
    gap, cooler_gap = (step.logprobs[0] - step.logprobs[listed - 1] for step in (neutral, steps[0]))
    if cooler_gap < 1.5 * gap:
        return {"logprobs": "raw"}
    return {"logprobs": "tempered" if dialect.logprobs == "tempered" else "processed"}


async def _keeps_whitespace(route: Route, dialect: Dialect, tokens_without: int | None) -> bool:
    try:
        _, exchange = await _ask(route, dialect, Sampling(temperature=0), 0, _PREFILL + "\n\n")
    except _Refused:
        return False
    return bool(tokens_without and exchange.prompt_tokens and exchange.prompt_tokens > tokens_without)


async def _ask(
    route: Route, dialect: Dialect, sampling: Sampling, ranks: int, prefill: str = ""
) -> tuple[list[Step], Exchange]:
    async def attempt() -> tuple[list[Step], Exchange]:
        exchange = Exchange(dialect, context, Ledger(), sampling, ranks, _LENGTH, seed=1)
        steps = []
        await route.endpoint.rates.requests.acquire(1)
        async with route.endpoint.slots, aclosing(route.stream(exchange)) as groups:
            async for group in groups:
                steps += group
                if len(steps) > 64:  # it ignores max_tokens
                    return steps, exchange
        exchange.require_finish(route.base)
        return steps, exchange

    context = await _context(route, dialect, prefill)
    try:
        return await route.endpoint.retrying(attempt)
    except BackendError as error:
        if not (error.status in (400, 422) or (error.status == 403 and "logprob" in str(error))):
            raise
        corrected = dialect.without_refused(str(error), sampling)
        if corrected == dialect:
            raise _Refused(str(error)) from None
    return await _ask(route, corrected, sampling, ranks, prefill)


async def _context(route: Route, dialect: Dialect, prefill: str) -> RenderedPrompt:
    try:
        context = await route.prepare(Prompt(_QUESTION, prefill=prefill), dialect, Ledger())
    except (ConfigError, BackendError):  # a model without a chat template
        context = await route.prepare(
            Prompt(raw="Some days of the week:", prefill=prefill), dialect, Ledger()
        )
    context.cache_key = "forkpoint-probe"
    return context
