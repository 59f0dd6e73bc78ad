"""One call from start to finish: plan it, run its search, and gather the result."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

from forkpoint.core.contracts.backend import Backend, Capabilities, Cursor, Needs
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.decoding.context import SharedState
from forkpoint.core.decoding.sequence import SequenceState
from forkpoint.core.errors import BackendError, ConfigError, ForkpointError
from forkpoint.core.plan.call import Call, CallPlan
from forkpoint.core.request.options import Options
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Chunk, Sample
from forkpoint.core.results.trace import Trace
from forkpoint.core.results.usage import Usage
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.search.branch import Branch, BranchRegistry
from forkpoint.core.search.next_turn_ids import EarlierTurn
from forkpoint.core.search.prepare import is_too_long, prepare
from forkpoint.core.search.search import Independent, Search, Strategy
from forkpoint.core.text.channels import state_after
from forkpoint.core.text.transcript import Transcript
from forkpoint.core.turn.parts import ReplyShape
from forkpoint.core.turn.reminders import with_reminder
from forkpoint.core.turn.turn import Turn

_RANKING_SECONDS = 0.25  # after the deadline, for a search to rank the branches that it has cut off


def open_ledger(strategy: Strategy, options: Options) -> Ledger:
    """Start the clock and the budgets of a call. Everything that the call does must share this ledger."""
    return Ledger.open(options, strategy.search.breadth(options.n or strategy.search.default_n))


async def generate(
    backend: Backend,
    prompt: Prompt,
    strategy: Strategy,
    options: Options,
    ledger: Ledger,
    rng: Rng,
    emit: Callable[[Chunk], None] | None = None,
    earlier: EarlierTurn | None = None,
) -> Result:
    """Run a call in this process. `earlier` is the turn of an episode that the prompt goes on from."""
    n = options.n or strategy.search.default_n
    try:
        async with asyncio.timeout_at(ledger.deadline):
            call = Call(strategy.search, strategy.rules, prompt, options)
            plan, cursor = await prepare(backend, call, ledger, earlier)
    except TimeoutError:
        raise timed_out(backend, "was ready") from None
    if is_too_long(cursor, options):
        return _placeholders(backend, cursor, ledger, options, n)

    search = Independent() if plan.search == "skip" else strategy.search
    shared = _shared_state(backend, plan, search, ledger, n)
    transcript = _empty_transcript(prompt, cursor, options)
    shape = ReplyShape.of(plan, cursor, transcript)
    registry = BranchRegistry(n, emit)
    root = Branch(
        Turn(SequenceState(shared, cursor, transcript, plan.rules, rng), shape, shape.start), registry
    )
    try:
        branches = await _search(search, root, registry, ledger)
        _raise_if_down(backend, ledger, registry)
        _check_outcome(search, branches, registry, ledger)
        for index, branch in enumerate(branches):
            branch.publish(index)
    except ForkpointError as error:
        registry.emit = None  # the error ends the stream
        unfinished = registry.best_so_far() or [root]
        for branch in unfinished:
            branch._end_at_error()
        error.partial = _result(backend, cursor, shared, plan, registry, unfinished)
        raise
    finally:
        for task in ledger.tasks:
            task.cancel()
        await asyncio.gather(*ledger.tasks, return_exceptions=True)
    return _result(backend, cursor, shared, plan, registry, branches)


def _shared_state(backend: Backend, plan: CallPlan, search: Search, ledger: Ledger, n: int) -> SharedState:
    options = plan.call.options
    prompt = plan.call.prompt
    search_runs = plan.search != "fall_back"

    async def verify(needs: Needs) -> Capabilities:
        return replace(await backend.capabilities_for(prompt, needs), runs_samplers=None, masks_tokens=False)

    return SharedState(
        capabilities=plan.capabilities,
        ledger=ledger,
        max_tokens=options.max_tokens,
        unsteered=plan.unsteered,
        top_logprobs=options.top_logprobs,
        search_ranks=search.watches if search_runs else 0,
        search_reads_logprobs=search_runs and search.reads_logprobs,
        has_one_branch=n == 1 and isinstance(search, Independent),
        trace=Trace() if options.trace else None,
        verify=verify,
        reopen=lambda reasons: backend.open(with_reminder(prompt, reasons), ledger),
    )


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
    waiting = f"The deadline passed while {search.title()} was waiting"
    ledger.note("fallback", f"{waiting}, so the samples are not its choice.")
    branches = registry.best_so_far()
    branches += [root.fork() for _ in range(registry.n - len(branches))]
    for branch in branches:
        branch._end_at_deadline()
    return branches


def _check_outcome(
    search: Search, branches: Sequence[Branch], registry: BranchRegistry, ledger: Ledger
) -> None:
    """Note what the search lacked, and refuse an outcome that cannot match the stream."""
    if not branches:
        raise ConfigError(f"{search.title()}.run returned no branch. It must return {registry.n}.")
    if any(index >= len(branches) for index in registry.streamed_samples()):
        raise ConfigError(f"{search.title()} streamed a sample that it did not return. Return each one.")
    if len(branches) < registry.n:
        ledger.note("fallback", f"{search.title()} returned {len(branches)} of {registry.n} samples.")
    dropped = [limit for branch, limit in registry.cut_off.items() if branch not in branches]
    if dropped and not all(branch.was_cut_off for branch in branches):
        narrowed = f"The {dropped[0]} cut off some branches"
        ledger.note("fallback", f"{narrowed}, so {search.title()} had fewer to choose from.")
    is_empty = any(branch.was_cut_off and not branch.tokens for branch in branches)
    if is_empty and ledger.produced_tokens > sum(len(branch.tokens) for branch in branches):
        ledger.note("cut_short", "A limit of the call ran out while all of a reply was being rejected.")
    if any(step.estimated for step in registry.peeked):
        ledger.note("estimated_entropy")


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
    if limit == "deadline" and has_asked and not (has_tokens or ledger.produced_tokens):
        raise timed_out(backend, "sent a token")


def timed_out(backend: Backend, event: str) -> BackendError:
    message = f"The deadline passed before the backend {event}."
    if backend.fault:
        return BackendError(f"{message} {backend.fault}", backend.fault.status)
    return BackendError(f"{message} Check that it is up, or allow more time.")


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
    shared: SharedState,
    plan: CallPlan,
    registry: BranchRegistry,
    branches: Sequence[Branch],
) -> Result:
    ledger = shared.ledger
    options = plan.call.options
    for branch, trace in registry.traced:
        trace.answer = branch.answer
        trace.score = branch.score
    kept = [token for branch in branches for token in branch.tokens]
    return Result(
        samples=tuple(_sample(branch, branches, shared, options) for branch in branches),
        usage=ledger.usage(len(kept), len(set(map(id, kept)))),
        fidelity=ledger.fidelity(),
        model=ledger.model or backend.model,
        prompt_text=cursor.prompt_text,
        prompt_ids=cursor.prompt_ids,
        prompt_length=len(cursor.prompt_ids or ()) or ledger.prompt_length,
        weights=cursor.weights,
        details=shared.details,
        trace=shared.trace,
        has_logprobs=options.logprobs,
        has_sampling_masks=options.sampling_mask,
        sampling=plan.sampling,
        weight_versions=tuple(ledger.weight_versions),
    )


def _sample(branch: Branch, siblings: Sequence[Branch], shared: SharedState, options: Options) -> Sample:
    sample = branch.sample()
    tokens = sample.tokens
    # A search reads what it needs, and the caller gets what was asked for.
    if shared.search_ranks > shared.top_logprobs:
        asked = shared.top_logprobs
        tokens = tuple(replace(token, top_logprobs=token.top_logprobs[:asked]) for token in tokens)
    if not options.logprobs:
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
