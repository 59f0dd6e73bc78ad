"""Getting a call ready, and refusing it before a token is paid for if it cannot run."""

from dataclasses import replace

from forkpoint.core.contracts.backend import Backend, Cursor, Needs
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import CapabilityError, ContextLengthError
from forkpoint.core.plan.call import Call, CallPlan, needs_to_verify, plan_call
from forkpoint.core.plan.rules import IDEAL_BACKEND
from forkpoint.core.request.options import Options
from forkpoint.core.search.next_turn_ids import EarlierTurn, continued
from forkpoint.core.turn.parts import may_think_first


async def prepare(
    backend: Backend, call: Call, ledger: Ledger, earlier: EarlierTurn | None
) -> tuple[CallPlan, Cursor]:
    """Plan the call, and open its prompt. In an episode, the prompt goes on from the `earlier` turn."""
    plan = await verified_plan(backend, call)
    prompt = plan.call.prompt
    ledger.record(plan.notes)
    cursor = await backend.open(await continued(backend, prompt, earlier) if earlier else prompt, ledger)
    cursor.weights = cursor.weights or backend.weights_name
    if prompt.format.is_constrained:
        call = replace(plan.call, thinks_first=may_think_first(cursor))
        plan = await verified_plan(backend, call) if call.thinks_first else plan_call(call, plan.capabilities)
        ledger.record(plan.notes)
    return plan, cursor


async def verified_plan(backend: Backend, call: Call) -> CallPlan:
    """Have the backend verify what the plan relies on, and no more. Its answer may change the plan."""
    verified: Needs | None = None
    needs = needs_to_verify(call, IDEAL_BACKEND)
    while needs != verified:
        capabilities = await backend.capabilities_for(call.prompt, needs)
        verified = needs
        needs |= needs_to_verify(call, capabilities)
    return plan_call(call, capabilities)


def is_too_long(cursor: Cursor, options: Options) -> bool:
    """Whether the prompt is so long that it gets placeholders. Raises if it cannot be answered at all."""
    length = len(cursor.prompt_ids or ())
    limit = options.max_prompt_tokens
    if limit and cursor.prompt_ids is None:
        raise CapabilityError(
            "max_prompt_tokens needs token ids, which this backend does not give. Leave it out."
        )
    if limit and length > limit:
        if options.truncate_prompt:
            return True
        raise ContextLengthError(
            f"The prompt has {length} tokens, and max_prompt_tokens is {limit}. Shorten it, or set "
            "truncate_prompt to get placeholders."
        )
    if cursor.context and length >= cursor.context:
        raise ContextLengthError.over(length, cursor.context)
    return False
