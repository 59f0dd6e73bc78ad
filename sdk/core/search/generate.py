"""One call from start to finish: check the backend, run the search, and close the books."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from forkpoint.core.contracts.backend import Backend, Capabilities, Cursor, Needs
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.decoding.context import Call
from forkpoint.core.decoding.output import Output
from forkpoint.core.decoding.plan import Plan
from forkpoint.core.decoding.turn import Turn
from forkpoint.core.errors import BackendError, CapabilityError, ContextLengthError, ForkpointError
from forkpoint.core.request.options import Options
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Chunk, Sample
from forkpoint.core.results.trace import Trace
from forkpoint.core.results.usage import Usage
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.search.branch import Branch, Branches
from forkpoint.core.search.search import Independent, Strategy
from forkpoint.core.text.transcript import Transcript

# Default budgets, per sample. They are well above what any built-in strategy spends on an ordinary
# prompt, and are there so that no rule can run up a bill without end.
_REQUESTS_PER_TOKEN = 3
_SPARE_REQUESTS = 16
_BILLED_TOKENS = 5_000_000


async def generate(
    backend: Backend,
    prompt: Prompt,
    strategy: Strategy,
    options: Options,
    rng: Rng,
    emit: Callable[[Chunk], None] | None = None,
) -> Result:
    n = options.n or strategy.search.default_n
    ledger = _open_ledger(options, strategy.search.breadth(n))
    unsteered = _unsteered(strategy, options)
    if prompt.format.is_constrained:
        strategy = _without_steering(strategy, ledger)
    search, stops = strategy.search, options.stops
    try:
        async with asyncio.timeout_at(ledger.deadline):
            offered = await _check(backend, prompt, strategy, options)
            rules = search.rules_for(strategy.rules) if search.runs_on(offered) else strategy.rules
            Plan.fit(rules, offered, ledger)
            cursor = await backend.open(prompt, ledger)
    except TimeoutError:
        raise _timed_out(backend, "was ready") from None

    if _is_too_long(cursor, options):
        return _placeholders(backend, cursor, ledger, options, n)

    call = Call(
        capabilities=offered,
        ledger=ledger,
        max_tokens=options.max_tokens,
        top_logprobs=options.top_logprobs,
        watched_ranks=max(options.top_logprobs, search.watches),
        trace=Trace() if options.trace else None,
        emit=emit,
        unsteered=unsteered,
    )
    steered = not strategy.only_samples or bool(options.top_logprobs)
    turn = None if prompt.format.is_prose else Turn.begin(prompt, cursor, steered)
    transcript = Transcript(stops, prompt.leaves_thinking_open(cursor.prompt_text), cursor.prompt_ids)
    known = Branches()
    root = Branch(Output(call, cursor, transcript, rules, rng, turn), known)
    try:
        branches = await (search.run if search.runs_on(offered) else search.fall_back)(root, n)
        _raise_if_down(backend, ledger, branches)
    except ForkpointError as error:
        published = [known.published[index] for index in sorted(known.published)]
        error.partial = _result(backend, cursor, call, known, published or [root])
        raise
    for index, branch in enumerate(branches):
        branch.publish(index)
    return _result(backend, cursor, call, known, branches)


def _raise_if_down(backend: Backend, ledger: Ledger, branches: Sequence[Branch]) -> None:
    """A budget or a deadline that ran out while the backend was down must not pass for the sample's end."""
    cut_off = [branch.finish_reason for branch in branches if branch.was_cut_off]
    if not cut_off:
        return
    for fault in ledger.outages.values():
        raise BackendError(f"{fault} The call's {cut_off[0]} ran out while it was retried.", fault.status)
    has_asked = ledger.requests > 0 or backend.fault is not None
    if "deadline" in cut_off and has_asked and not ledger.produced_tokens:
        raise _timed_out(backend, "sent a token")


def _timed_out(backend: Backend, event: str) -> BackendError:
    message = f"The deadline passed before the backend {event}."
    if backend.fault:
        return BackendError(f"{message} {backend.fault}", backend.fault.status)
    return BackendError(f"{message} Check that it is up, or allow more time.")


def _unsteered(strategy: Strategy, options: Options) -> Sampling:
    """Tool calls and typed output are drawn with the plain settings that the caller gave, if any."""
    values: dict[str, Any] = dict(options.base_values)
    for rule in strategy.rules:
        values |= {name: getattr(rule.native, name) for name in (rule.native or NEUTRAL).changed()}
    return replace(NEUTRAL, **values)


def _without_steering(strategy: Strategy, ledger: Ledger) -> Strategy:
    """For a reply that cannot be prose. A search that only compares whole replies stays."""
    if not strategy.search.needs.prefill:
        return Strategy(strategy.search, ())
    ledger.note("fallback", f"{strategy.search.title()} works on prose, so plain samples were drawn instead.")
    return Strategy(Independent(), ())


def _open_ledger(options: Options, n: int) -> Ledger:
    return Ledger(
        strict=options.strict,
        logprobs=options.logprobs,
        seeded=options.seed is not None,
        max_requests=options.max_requests or n * (_REQUESTS_PER_TOKEN * options.max_tokens + _SPARE_REQUESTS),
        max_billed_tokens=options.max_billed_tokens or n * _BILLED_TOKENS,
        deadline=options.deadline and asyncio.get_running_loop().time() + options.deadline,
    )


async def _check(backend: Backend, prompt: Prompt, strategy: Strategy, options: Options) -> Capabilities:
    """Have the backend verify what this call will lean on, and no more."""
    plan = strategy.plan
    needs = plan.needs | strategy.search.needs | Needs(options.top_logprobs, prefill=bool(prompt.prefill))
    if options.trace or (plan.sampling.changed() and options.logprobs):
        needs |= Needs(ranks=1)  # to record logprobs, it must be known whether these settings alter them
    offered = await backend.capabilities(needs)
    if offered.ranks and plan.sampling.changed() - offered.settings:
        offered = await backend.capabilities(needs | Needs(prefill=True))  # to apply them here instead

    if not (prompt.format.is_prose or offered.tools):
        raise CapabilityError("This backend takes no tools and no response_format. Leave them out.")
    if prompt.prefill and offered.prefill == "none":
        raise CapabilityError(f"This backend does not continue a prefill. {offered.advice}")
    if options.top_logprobs > offered.ranks:
        raise CapabilityError(
            f"top_logprobs is {options.top_logprobs}, but this backend lists {offered.ranks}. Ask for fewer."
        )
    return offered


def _is_too_long(cursor: Cursor, options: Options) -> bool:
    """True if the prompt calls for placeholders. Raises if it cannot be answered at all."""
    length, most = len(cursor.prompt_ids or ()), options.max_prompt_tokens
    if most and cursor.prompt_ids is None:
        raise CapabilityError(
            "max_prompt_tokens needs token ids, which this backend does not give. Leave it out."
        )
    if most and length > most and options.truncate_prompt:
        return True
    if most and length > most:
        raise ContextLengthError(
            f"The prompt has {length} tokens, and max_prompt_tokens is {most}. Shorten it, or set "
            "truncate_prompt to get placeholders."
        )
    if cursor.context and length >= cursor.context:
        raise ContextLengthError.over(length, cursor.context)
    return False


def _placeholders(backend: Backend, cursor: Cursor, ledger: Ledger, options: Options, n: int) -> Result:
    """Nothing is sampled, and a trainer's group still keeps its size."""
    length = options.max_prompt_tokens or 0
    return Result(
        samples=(Sample("", "prompt_truncated", ()),) * n,
        usage=Usage(),
        fidelity=ledger.fidelity(),
        model=backend.model,
        prompt_ids=(cursor.prompt_ids or ())[: length + 1],
        prompt_length=length,
        weights=cursor.weights,
    )


def _result(
    backend: Backend, cursor: Cursor, call: Call, known: Branches, branches: Sequence[Branch]
) -> Result:
    for branch, trace in known.traced:
        trace.answer, trace.score = branch.answer, branch.score
    kept = [token for branch in branches for token in branch.tokens]
    return Result(
        samples=tuple(_sample(branch, branches, call) for branch in branches),
        usage=call.ledger.usage(len(kept), len(set(map(id, kept)))),
        fidelity=call.ledger.fidelity(),
        model=call.ledger.model or backend.model,
        prompt_text=cursor.prompt_text,
        prompt_ids=cursor.prompt_ids,
        prompt_length=len(cursor.prompt_ids or ()) or call.ledger.prompt_length,
        weights=cursor.weights,
        details=call.details,
        trace=call.trace,
        has_logprobs=call.ledger.logprobs,
    )


def _sample(branch: Branch, siblings: Sequence[Branch], call: Call) -> Sample:
    sample = branch.sample()
    tokens = sample.tokens
    # A search reads what it needs, and the caller gets what was asked for.
    if call.watched_ranks > call.top_logprobs:
        tokens = tuple(replace(it, top_logprobs=it.top_logprobs[: call.top_logprobs]) for it in tokens)
    if not call.ledger.logprobs:
        tokens = tuple(replace(it, logprob=None, behavior_logprob=None) for it in tokens)
    return replace(
        sample,
        tokens=tokens,
        parent=siblings.index(branch.parent) if branch.parent in siblings else None,
        fork_position=branch.fork_position,
        answer=branch.answer,
        score=branch.score,
        selected=branch.selected,
    )
