"""From a request to the calls that answer it, within the limits and what the backend can do."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass, replace
from typing import Any

from forkpoint.client import specs
from forkpoint.core.contracts.backend import Capabilities, Needs
from forkpoint.core.errors import ConfigError, nearest_name
from forkpoint.core.fidelity import Note
from forkpoint.core.request.options import BASE_VALUES
from forkpoint.core.results.result import Result
from forkpoint.openai_api.delegated import DelegatedRoute
from forkpoint.openai_api.guard import Limits
from forkpoint.openai_api.request import ApiRequest, ChatRequest
from forkpoint.openai_api.routes import ApiRoute
from forkpoint.openai_api.sampler_fields import SamplerFields
from forkpoint.openai_api.served import ServedClient

_RETURNED_LOGPROB_WEIGHT = 3  # it takes 700 bytes as a part of the reply, and 200 where a search keeps it


@dataclass(frozen=True, slots=True)
class Calls:
    keywords: list[dict[str, Any]]
    """The keywords of `generate` for each prompt."""
    ignored: tuple[Note, ...]

    def noted(self, result: Result) -> Result:
        """The result, with the request's ignored fields in its fidelity."""
        return replace(result, fidelity=result.fidelity.with_notes(self.ignored)) if self.ignored else result


async def plan_calls(route: ApiRoute | DelegatedRoute, llm: ServedClient, limits: Limits) -> Calls:
    request = route.request
    fields = request.fields
    keywords: dict[str, Any] = dict(fields.keywords(limits, {**route.defaults, **llm._defaults}))
    keywords["strategy"] = await _strategy(request, llm)
    if "dynamic_temperature" in request.rules:
        keywords["temperature"] = None  # it has gone into that rule, as the middle of its range
    if fields.forwarded and not (await llm.backend.capabilities(Needs())).extra_body:
        request.ignored += fields.forwarded
        keywords["extra_body"] = {}

    prompts = await route.prompts(llm.backend)
    search = specs.parse(keywords["strategy"]).search
    samples = search.breadth(fields.n) * len(prompts)
    limits.require("n", samples, "The number of samples")
    tokens = samples * keywords["max_tokens"]
    limits.require("total_tokens", tokens, "The number of samples times their length")
    limits.require("ranks", max(search.watches, fields.top_logprobs), "The number of logprobs")
    ranks = max(search.watches, _RETURNED_LOGPROB_WEIGHT * fields.top_logprobs)
    limits.require(
        "total_logprobs", tokens * ranks, "The weight of the logprobs of all samples at full length"
    )
    for budget in ("max_requests", "max_billed_tokens"):  # they hold for the request, not for each prompt
        keywords[budget] = max(1, keywords[budget] // len(prompts))

    notes = tuple(Note("ignored_setting", _ignored_message(name)) for name in request.ignored)
    is_strict = llm._defaults.get("strict") if fields.strict is None else fields.strict
    if notes and is_strict:
        raise ConfigError(f"{' '.join(note.message for note in notes)} Leave that out, or strict off.")
    for note in notes:
        _warn_once(note.message)
    return Calls([{**keywords, **prompt} for prompt in prompts], notes)


async def _strategy(request: ApiRequest, llm: ServedClient) -> list[specs.Part]:
    """The request's strategy, with those rules of its sampler fields that the backend can run."""
    own = llm._parts if request.strategy is None else request.strategy
    if request.rules:
        offered = await llm.backend.capabilities(Needs(ranks=1, prefill=True))
        for field, rule in request.rules.copy().items():
            if rule.name == "constrain":
                continue  # a reply without it would be of no use, so the call is left to fail
            beside_others = request.samplers.joined(own, request.rules.values())
            # A sampler that needs full logits may run only where the server takes the whole chain.
            alone = specs.parse(rule)
            is_stranded = alone.needs.all_logits and not _runs(beside_others, request, offered)
            if is_stranded or not alone.runs_on(offered):
                request.ignored.append(field)
                del request.rules[field]
    return request.samplers.joined(own, request.rules.values())


def _runs(parts: list[specs.Part], request: ApiRequest, offered: Capabilities) -> bool:
    fields = request.fields
    if fields.tools or fields.response_format or fields.forwarded:
        offered = replace(offered, runs_samplers=None)
    given = {name: getattr(fields, name) for name in BASE_VALUES}
    values = {name: value for name, value in given.items() if value}
    return specs.parse(parts, values).runs_on(offered)


def _ignored_message(name: str) -> str:
    known = ChatRequest.__struct_fields__
    if name in known or name in SamplerFields.__struct_fields__:
        return f"This backend cannot apply {name}."
    nearest = nearest_name(name, known, cutoff=0.85)  # only a slip, and not another sampler
    return f"The field {name!r} is not applied." + (f" Did you mean {nearest!r}?" if nearest else "")


@functools.lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    """Front ends do not show the `forkpoint` field."""
    logging.getLogger("forkpoint.api").warning(message)
