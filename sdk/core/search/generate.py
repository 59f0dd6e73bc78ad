"""One call from start to finish: check the backend, run the search, and close the books."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from forkpoint.core.contracts.backend import Backend, Capabilities, Cursor
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.contracts.rule import AnyRule
from forkpoint.core.decoding import audit
from forkpoint.core.decoding.context import GenerationContext
from forkpoint.core.decoding.plan import Plan
from forkpoint.core.decoding.sequence import SequenceState
from forkpoint.core.decoding.tool_gate import ToolGate, may_think_first
from forkpoint.core.errors import BackendError, ForkpointError
from forkpoint.core.request.options import Options
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Chunk, Sample
from forkpoint.core.results.trace import Trace
from forkpoint.core.results.usage import Usage
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.search.branch import Branch, BranchRegistry
from forkpoint.core.search.checks import check_backend_for, is_too_long
from forkpoint.core.search.handoff import handed_off
from forkpoint.core.search.seams import Turn, continued
from forkpoint.core.search.search import Independent, Search, Strategy
from forkpoint.core.text.channels import state_after
from forkpoint.core.text.transcript import Transcript

# The default budget, per sample. It is well above what any built-in strategy spends, and is there so that
# no rule can run up a bill without end. One in tokens would cut the reply to a long prompt.
_REQUESTS_PER_TOKEN = 3
_SPARE_REQUESTS = 16

_RANKING_SECONDS = 0.25  # after the deadline, for a search to rank the branches that it has cut off


async def generate(
    backend: Backend,
    prompt: Prompt,
    strategy: Strategy,
    options: Options,
    rng: Rng,
    emit: Callable[[Chunk], None] | None = None,
    earlier: Turn | None = None,
) -> Result:
    """`earlier` is the turn of an episode whose ids the prompt should go on from."""
    n = options.n or strategy.search.default_n
    ledger = open_ledger(options, strategy.search.breadth(n))

    try:
        async with asyncio.timeout_at(ledger.deadline):
            prompt, strategy = await handed_off(backend, prompt, strategy)
            unsteered = _plain_sampling(strategy.rules, options)
            given_rules = strategy.rules
            if prompt.format.is_constrained:
                strategy, unsteered = _without_steering(strategy, options, ledger)
            search = strategy.search
            capabilities, plan = await _plan_for(backend, prompt, strategy, options, ledger)
            if not prompt.format.is_prose:
                ledger.record(audit.audit_unsteered(unsteered, capabilities))
            if earlier:
                prompt = await continued(backend, prompt, earlier)
            cursor = await backend.open(prompt, ledger)
            cursor.weights = cursor.weights or backend.weights_name
            if prompt.format.is_constrained and not may_think_first(cursor):
                ledger.record(audit.audit_unsteered_thinking(given_rules))
            elif prompt.format.is_constrained and not Strategy(Independent(), given_rules).only_samples:
                strategy = Strategy(search, given_rules)  # thinking is prose, whatever follows it
                capabilities, plan = await _plan_for(backend, prompt, strategy, options, ledger)
    except TimeoutError:
        raise timed_out(backend, "was ready") from None
    if is_too_long(cursor, options):
        return _placeholders(backend, cursor, ledger, options, n)

    search_runs = search.runs_on(capabilities)
    context = GenerationContext(
        capabilities=capabilities,
        ledger=ledger,
        max_tokens=options.max_tokens,
        reply=prompt.format,
        top_logprobs=options.top_logprobs,
        search_ranks=search.watches if search_runs else 0,
        search_reads_logprobs=search_runs and search.reads_logprobs,
        has_one_branch=n == 1 and isinstance(search, Independent),
        unsteered=unsteered,
        trace=Trace() if options.trace else None,
        emit=emit,
    )
    transcript = _empty_transcript(prompt, cursor, options)
    is_steered = not strategy.only_samples
    if not prompt.format.is_constrained:
        is_steered = is_steered or plan.native != unsteered or options.top_logprobs > 0
    forks_midway = search_runs and search.needs.prefill
    is_only_read = not (capabilities.resumes or forks_midway) and plan.only_reads(unsteered)
    gate = ToolGate.begin(
        prompt, cursor, transcript.is_thinking, is_steered, capabilities.resumes, is_only_read
    )
    registry = BranchRegistry(n)
    root = Branch(SequenceState(context, cursor, transcript, plan, rng, gate), registry)
    try:
        branches = await _search(search, root, registry, ledger)
        _raise_if_down(backend, ledger, registry)
        dropped = [limit for branch, limit in registry.cut_off.items() if branch not in branches]
        if dropped and not all(branch.was_cut_off for branch in branches):
            ledger.record(audit.audit_narrowed(search.title(), dropped[0]))
        ledger.record(audit.audit_estimates(registry.peeked))
    except ForkpointError as error:
        context.emit = None  # the error ends the stream
        unfinished = registry.best_so_far() or [root]
        for branch in unfinished:
            branch._end_at_error()
        error.partial = _result(backend, cursor, context, registry, unfinished)
        raise
    for index, branch in enumerate(branches):
        branch.publish(index)
    return _result(backend, cursor, context, registry, branches)


async def _plan_for(
    backend: Backend, prompt: Prompt, strategy: Strategy, options: Options, ledger: Ledger
) -> tuple[Capabilities, Plan]:
    capabilities = await check_backend_for(backend, prompt, strategy, options)
    search = strategy.search
    rules = search.rules_for(strategy.rules) if search.runs_on(capabilities) else strategy.rules
    plan = Plan.fit(rules, capabilities)
    ledger.record(audit.audit_plan(plan, capabilities))
    return capabilities, plan


def _empty_transcript(prompt: Prompt, cursor: Cursor, options: Options) -> Transcript:
    state = state_after(cursor.format.thinking, cursor.prompt_text, prompt.prefill)
    # Raw text and a prefill are continued, so a space that follows them is part of the text.
    begins_text = prompt.messages is not None and not prompt.prefill
    drops_space = begins_text and cursor.format.has_dummy_space
    return Transcript(
        options.stops,
        cursor.prompt_ids,
        cursor.format,
        state,
        drops_space,
        cursor.prompt_text,
        prompt.prefill,
    )


async def _search(search: Search, root: Branch, registry: BranchRegistry, ledger: Ledger) -> Sequence[Branch]:
    """Branches stop at the deadline by themselves. Whatever else the search waits for is stopped here."""
    run = search.run if search.runs_on(root.capabilities) else search.fall_back
    timeout = asyncio.timeout_at(None if ledger.deadline is None else ledger.deadline + _RANKING_SECONDS)
    try:
        async with timeout:
            return await run(root, registry.n)
    except TimeoutError:
        if not timeout.expired():
            raise
    ledger.record(audit.audit_interrupted(search.title()))
    branches = registry.best_so_far()
    branches += [root.fork() for _ in range(registry.n - len(branches))]
    for branch in branches:
        branch._end_at_deadline()
    return branches


def _raise_if_down(backend: Backend, ledger: Ledger, registry: BranchRegistry) -> None:
    """A budget or a deadline that ran out while the backend was down must not pass for a sample's end."""
    limit = next(iter(registry.cut_off.values()), None)
    if limit is None:
        return
    has_tokens = any(branch.tokens for branch in registry.furthest)
    fault = next(iter(ledger.outages.values()), None if has_tokens else ledger.last_fault)
    if fault:
        raise BackendError(f"{fault} The call's {limit} ran out while it was retried.", fault.status)
    has_asked = ledger.requests > 0 or backend.fault is not None
    if limit == "deadline" and has_asked and not has_tokens:
        raise timed_out(backend, "sent a token")


def timed_out(backend: Backend, event: str) -> BackendError:
    message = f"The deadline passed before the backend {event}."
    if backend.fault:
        return BackendError(f"{message} {backend.fault}", backend.fault.status)
    return BackendError(f"{message} Check that it is up, or allow more time.")


def _plain_sampling(rules: Sequence[AnyRule], options: Options) -> Sampling:
    """Tool calls and typed output are drawn with the plain settings that the caller gave, if any."""
    values: dict[str, Any] = dict(options.base_values)
    for rule in rules:
        native = rule.native or NEUTRAL
        values |= {name: getattr(native, name) for name in native.changed()}
    return replace(NEUTRAL, **values)


def _without_steering(strategy: Strategy, options: Options, ledger: Ledger) -> tuple[Strategy, Sampling]:
    """For a reply that cannot be prose. A search that only compares whole replies stays."""
    search = strategy.search
    if search.needs.prefill:
        ledger.record(audit.audit_set_aside(strategy.rules, search.title()))
        return Strategy(Independent(), ()), _plain_sampling(strategy.rules, options)
    rules = search.rules_for(strategy.rules)
    ledger.record(audit.audit_set_aside(rules, None))
    samplers = [rule for rule in rules if rule.native and not rule.intervenes]
    return Strategy(search, samplers[-1:]), _plain_sampling(rules, options)


def open_ledger(options: Options, n: int) -> Ledger:
    now = asyncio.get_running_loop().time()
    return Ledger(
        strict=options.strict,
        logprobs=options.logprobs,
        seeded=options.seed is not None,
        max_requests=options.max_requests or n * (_REQUESTS_PER_TOKEN * options.max_tokens + _SPARE_REQUESTS),
        max_billed_tokens=options.max_billed_tokens,
        deadline=None if options.deadline is None else now + options.deadline,
    )


def _placeholders(backend: Backend, cursor: Cursor, ledger: Ledger, options: Options, n: int) -> Result:
    """Nothing is sampled, and a trainer's group still keeps its size."""
    length = options.max_prompt_tokens or 0
    return Result(
        samples=(Sample("", "prompt_truncated", ()),) * n,
        usage=Usage(),
        fidelity=ledger.fidelity(),
        model=ledger.model or backend.model,
        prompt_ids=(cursor.prompt_ids or ())[: length + 1],
        prompt_length=length,
        weights=cursor.weights,
    )


def _result(
    backend: Backend,
    cursor: Cursor,
    context: GenerationContext,
    registry: BranchRegistry,
    branches: Sequence[Branch],
) -> Result:
    ledger = context.ledger
    for branch, trace in registry.traced:
        trace.answer = branch.answer
        trace.score = branch.score
    kept = [token for branch in branches for token in branch.tokens]
    return Result(
        samples=tuple(_sample(branch, branches, context) for branch in branches),
        usage=ledger.usage(len(kept), len(set(map(id, kept)))),
        fidelity=ledger.fidelity(),
        model=ledger.model or backend.model,
        prompt_text=cursor.prompt_text,
        prompt_ids=cursor.prompt_ids,
        prompt_length=len(cursor.prompt_ids or ()) or ledger.prompt_length,
        weights=cursor.weights,
        details=context.details,
        trace=context.trace,
        has_logprobs=ledger.logprobs,
    )


def _sample(branch: Branch, siblings: Sequence[Branch], context: GenerationContext) -> Sample:
    sample = branch.sample()
    tokens = sample.tokens
    # A search reads what it needs, and the caller gets what was asked for.
    if context.search_ranks > context.top_logprobs:
        asked = context.top_logprobs
        tokens = tuple(replace(token, top_logprobs=token.top_logprobs[:asked]) for token in tokens)
    if not context.ledger.logprobs:
        tokens = tuple(replace(token, logprob=None, behavior_logprob=None) for token in tokens)
    return replace(
        sample,
        tokens=tokens,
        parent=siblings.index(branch.parent) if branch.parent in siblings else None,
        fork_position=branch.fork_position,
        answer=branch.answer,
        score=branch.score,
        selected=branch.selected,
    )
