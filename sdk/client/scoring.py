"""Fetching the logprobs that a server withheld while it wrote, for a training record."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from forkpoint.core.contracts.backend import Backend
from forkpoint.core.errors import CapabilityError
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import SampleToken
from forkpoint.core.results.usage import Usage
from forkpoint.core.sampling import verify
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.masks import mask_of_draft
from forkpoint.core.sampling.step import Draft, Step
from forkpoint.core.sampling.tokens import is_whole


async def with_all_logprobs(result: Result, backend: Backend) -> Result:
    """vLLM and SGLang withhold logprobs under a grammar, and llama.cpp inside a character."""
    if result.prompt_ids is None or not result.has_logprobs:
        return result
    prompt_length = len(result.prompt_ids)
    samples = list(result.samples)
    usage = result.usage
    for index, sample in enumerate(samples):
        tokens = list(sample.tokens)
        ids = [*result.prompt_ids, *(token.id for token in tokens if token.id is not None)]
        missing = [position for position, token in enumerate(tokens) if _was_withheld(token)]
        if not missing or len(ids) < prompt_length + len(tokens):
            continue
        try:
            scored, cost = await backend.score_positions(ids, [prompt_length + it for it in missing])
        except CapabilityError:
            break  # the record says what is missing
        for position, kept in zip(missing, scored, strict=True):
            tokens[position] = _completed(tokens[position], kept, result.has_sampling_masks)
        samples[index] = replace(sample, tokens=tuple(tokens))
        usage = _with_cost(usage, cost)
    return replace(result, samples=tuple(samples), usage=usage)


def _was_withheld(token: SampleToken) -> bool:
    """The last token of a character comes with its logprob, but without the window that a cut needs."""
    lacks_window = token.behavior_logprob is None and token.sampling is not None and not is_whole(token.bytes)
    return token.origin == "sampled" and (token.logprob is None or lacks_window)


def _completed(token: SampleToken, scored: Kept, has_masks: bool) -> SampleToken:
    listed = [candidate for candidate, _ in scored.top_logprobs]
    rank = listed.index(scored.token) if scored.token in listed else None
    draft = Draft(scored.token, scored.logprob, rank, token.sampling)
    step = Step(listed, np.array([logprob for _, logprob in scored.top_logprobs]), draft)
    token = replace(token, logprob=scored.logprob)
    if token.behavior_logprob is None:
        token = replace(token, behavior_logprob=verify.draft_logprob(step, draft))
    if has_masks and token.sampling_mask is None:
        token = replace(token, sampling_mask=mask_of_draft(step, draft))
    return token


def _with_cost(usage: Usage, cost: Usage) -> Usage:
    return replace(
        usage,
        requests=usage.requests + cost.requests,
        prompt_tokens=usage.prompt_tokens + cost.prompt_tokens,
        billed_tokens=usage.billed_tokens + cost.prompt_tokens,
    )
