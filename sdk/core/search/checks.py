"""What a call is refused for, before a token is paid for."""

from dataclasses import replace

from forkpoint.core.contracts.backend import Backend, Capabilities, Cursor, Needs
from forkpoint.core.decoding.plan import unsupported_settings
from forkpoint.core.errors import CapabilityError, ContextLengthError
from forkpoint.core.request.options import Options
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.search.search import Strategy


async def check_backend_for(
    backend: Backend, prompt: Prompt, strategy: Strategy, options: Options
) -> Capabilities:
    """Have the backend verify what this call will lean on, and no more."""
    plan = strategy.plan
    needs = plan.needs | strategy.search.needs | Needs(options.top_logprobs, prefill=bool(prompt.prefill))
    # To record logprobs under sampler settings, it must be known whether those alter them.
    records_logprobs = options.logprobs and bool(plan.sampling.changed())
    chooses_means = any(rule.fallback in ("whole_reply", "cut") for rule in plan.rules)
    if records_logprobs or chooses_means or options.trace or plan.ranks or strategy.search.watches:
        needs |= Needs(ranks=1)
    capabilities = await backend.capabilities_for(prompt, needs)
    if capabilities.ranks and unsupported_settings(plan.sampling, capabilities):
        needs |= Needs(prefill=True)  # to apply them here instead
        capabilities = await backend.capabilities_for(prompt, needs)

    if not (prompt.format.is_prose or capabilities.tools):
        raise CapabilityError("This backend takes no tools and no response_format. Leave them out.")
    if prompt.media and not capabilities.media:
        raise CapabilityError(
            f"This backend takes only text, and the prompt has {' and '.join(prompt.media)} parts. "
            "Leave them out, or use an endpoint's chat route: dialect={'route': 'chat'}."
        )
    if prompt.prefill and capabilities.prefill == "none":
        raise CapabilityError(f"This backend does not continue a prefill. {capabilities.advice}")
    if options.top_logprobs > capabilities.ranks:
        raise CapabilityError(
            f"top_logprobs is {options.top_logprobs}, but this backend lists {capabilities.ranks}. "
            "Ask for fewer."
        )
    # A server's samplers would change the chance of a tool call, and would not show a trace their result.
    # And a field of extra_body might change or replace them unseen.
    if options.trace or prompt.extra_body or not prompt.format.is_prose:
        return replace(capabilities, runs_samplers=None)
    return capabilities


def is_too_long(cursor: Cursor, options: Options) -> bool:
    """True if the prompt calls for placeholders. Raises if it cannot be answered at all."""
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
