"""One choice from start to finish: by logprobs where the backend has them, and else by counting samples."""

from __future__ import annotations

import asyncio
import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from forkpoint.core.choice.spellings import Spellings
from forkpoint.core.choice.walk import NEGLIGIBLE, Walk
from forkpoint.core.contracts.backend import Backend, Capabilities, Cursor, Needs
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import BackendError, CapabilityError
from forkpoint.core.fidelity import Fidelity
from forkpoint.core.plan.call import Call
from forkpoint.core.request.options import Options
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.results.usage import Usage
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.search.generate import generate
from forkpoint.core.search.prepare import is_too_long, verified_plan
from forkpoint.core.search.search import Independent, Strategy

_SAMPLES = 16
_SHORT_REPLY = 16  # tokens, beside those of the longest option
_MOST_DOUBT = 0.5  # as a share of the options' mass; past it, counting samples tells more
_PLAIN = Strategy(Independent(), ())


@dataclass(frozen=True, slots=True)
class Choice:
    choice: str
    """The likeliest option. Of equals, the first."""
    probabilities: Mapping[str, float]
    """Each option's share of the probability that the model gave to all options. The shares sum to 1."""
    coverage: float
    """The probability of all the options together. If it is small, the model meant to say something else."""
    usage: Usage
    fidelity: Fidelity


async def choose(backend: Backend, prompt: Prompt, spellings: Spellings, options: Options) -> Choice:
    ledger = Ledger.open(options, options.n or _SAMPLES)
    deadline = asyncio.timeout_at(ledger.deadline)
    try:
        async with deadline:
            walk = await _walk(backend, prompt, spellings, options, ledger)
    except TimeoutError:
        if not deadline.expired():
            raise
        raise _out_of_time() from None
    if walk is None:
        return await _by_counting(backend, prompt, spellings, options, ledger)

    mass = dict(walk.mass)
    for option in walk.unseen:
        mass[option] = min(walk.doubt[option], max(walk.mass.values()) / 2)  # a bound must not win
        message = f"{option!r:.60} was not among the listed tokens, so its probability is an upper bound."
        ledger.note("partial_window", message)
    doubt = max(walk.doubt.values()) / walk.coverage
    if doubt > NEGLIGIBLE:
        message = (
            f"Some tokens were not listed or not followed, so a probability may be off by about {doubt:.1g}."
        )
        ledger.note("partial_window", message)
    return _choice(mass, min(walk.coverage, 1.0), ledger)


async def _walk(
    backend: Backend, prompt: Prompt, spellings: Spellings, options: Options, ledger: Ledger
) -> Walk | None:
    """Follow the options' tokens through the model's logprobs. None if logprobs cannot settle the choice."""
    await backend.capabilities_for(prompt, Needs(ranks=1, prefill=True))
    capabilities = (await verified_plan(backend, Call(_PLAIN.search, (), prompt, options))).capabilities
    if not capabilities.ranks:
        return None
    root = await _open_at_answer(backend, prompt, capabilities, ledger)
    is_too_long(root, options)  # it raises if so
    walk = Walk(spellings, root, capabilities, ledger)
    await walk.run()
    if not walk.has_logprobs:
        return None
    await walk.score_unseen(backend)
    if walk.is_out_of_budget and walk.coverage:
        ledger.note("partial_window", "The budget ran out before every option had been followed.")
        return walk
    # Options that part only after their first token cannot be told apart without prefill.
    unclaimed = max((walk.doubt[option] for option in walk.unseen), default=0.0)
    return walk if walk.coverage and unclaimed <= _MOST_DOUBT * walk.coverage else None


async def _open_at_answer(
    backend: Backend, prompt: Prompt, capabilities: Capabilities, ledger: Ledger
) -> Cursor:
    """A model that would think first is taken past an empty thinking block."""
    cursor = await backend.open(prompt, ledger)
    thinking = cursor.format.thinking
    would_think = cursor.format.thinks and not thinking.is_closed_by(cursor.prompt_text or "")
    if not (would_think and capabilities.resumes and prompt.messages) or prompt.prefill:
        return cursor
    await cursor.release()
    ledger.prompt_tokens = 0  # none of them has been read
    prefill = thinking.answer_header or f"{thinking.opener}\n\n{thinking.closer}\n\n"
    return await backend.open(dataclasses.replace(prompt, prefill=prefill), ledger)


async def _by_counting(
    backend: Backend, prompt: Prompt, spellings: Spellings, options: Options, ledger: Ledger
) -> Choice:
    n = options.n or _SAMPLES
    ledger.note("fallback", f"Logprobs could not settle the choice, so up to {n} samples were counted.")
    short = _SHORT_REPLY + max(len(option.encode()) for option in spellings.options)
    ledger.logprobs = False
    found: list[str | None] = []
    for max_tokens in dict.fromkeys([min(short, options.max_tokens), options.max_tokens]):
        sampling = dataclasses.replace(options, n=n, max_tokens=max_tokens, logprobs=False)
        samples = (await generate(backend, prompt, _PLAIN, sampling, ledger, Rng(options.seed))).samples
        if any(sample.finish_reason == "deadline" for sample in samples):
            raise _out_of_time()
        drawn = [sample for sample in samples if sample.text or sample.finish_reason != "budget"]
        if not drawn:
            break
        found = [spellings.mentioned(sample.text) for sample in drawn]
        # A model that thinks first needs more room.
        pairs = zip(found, drawn, strict=True)
        if sum(option is None and sample.finish_reason == "length" for option, sample in pairs) <= n / 2:
            break
    if not found:
        raise CapabilityError("The budget ran out before a choice was made. Allow more requests or tokens.")
    counts = Counter(found)
    if counts[None] == len(found):
        raise CapabilityError(
            f"None of {len(found)} replies named one of the options. List them in the prompt, and ask for "
            "one alone."
        )
    mass = {option: counts[option] for option in spellings.options}
    return _choice(mass, 1 - counts[None] / len(found), ledger)


def _out_of_time() -> BackendError:
    return BackendError("The deadline passed before a choice was made. Allow more time.")


def _choice(mass: Mapping[str, float], coverage: float, ledger: Ledger) -> Choice:
    total = sum(mass.values())
    probabilities = {option: float(weight / total) for option, weight in mass.items()}
    return Choice(
        max(mass, key=mass.__getitem__), probabilities, coverage, ledger.usage(0, 0), ledger.fidelity()
    )
