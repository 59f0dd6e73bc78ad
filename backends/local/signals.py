"""From a batch of logits to steps. The work is done on the device, and crosses to the host once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from forkpoint.backends.local.job import Job
from forkpoint.core.errors import BackendError
from forkpoint.core.sampling.distribution import Sampling, in_rank_order
from forkpoint.core.sampling.kept import SamplingMask
from forkpoint.core.sampling.masks import WHOLE_VOCABULARY, mask_of_flags, mask_of_ids
from forkpoint.core.sampling.step import Attention, Draft, Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.sampling.window import WideWindow

Key = TypeVar("Key")

_LN2 = math.log(2)
_LONGEST_LIST = 1024  # a wider window keeps its tokens as ids


class _Window(NamedTuple):
    logprobs: NDArray[np.float32]
    ids: NDArray[np.int64]


def read_steps(
    logits: Tensor, attention: Tensor, jobs: Sequence[Job], tokens: Sequence[Token]
) -> list[Step | Exception]:
    """`logits` is [job, vocabulary] and `attention` is [job, 4]."""
    logits = logits.float()
    logprobs = logits.log_softmax(-1).clamp_min_(-1e4)  # so that an impossible token adds 0 · finite
    probabilities = logprobs.exp()
    entropy = -(probabilities * logprobs).sum(-1, keepdim=True)
    varentropy = (probabilities * (logprobs + entropy).square_()).sum(-1, keepdim=True)
    offset = logits.amax(-1, keepdim=True) - logprobs.amax(-1, keepdim=True)
    drafts, masks = _drafts(logits, logprobs, jobs)
    scalars = torch.cat([entropy / _LN2, varentropy / _LN2**2, offset, attention, drafts], 1)

    by_width = _rows_by([min(job.ranks, len(tokens)) for job in jobs])
    # On a CPU numpy sorts a whole vocabulary several times as fast as torch does.
    whole = by_width.pop(len(tokens), []) if logits.device.type == "cpu" else []
    windows = {row: _whole_window(logprobs[row].numpy()) for row in whole}

    # Ids travel as floats, which are exact below 2^24, so that one transfer carries everything.
    tops = [torch.cat(_rows(logprobs, rows).topk(width), 1) for width, rows in by_width.items()]
    host = torch.cat([part.flatten() for part in (scalars, *tops)]).cpu().numpy()
    offset_in_host = scalars.numel()
    for width, rows in by_width.items():
        for row in rows:
            values, ids = host[offset_in_host : offset_in_host + 2 * width].reshape(2, width)
            windows[row] = _Window(values, ids.astype(np.int64))
            offset_in_host += 2 * width
    facts = host[: scalars.numel()].reshape(len(jobs), -1).tolist()
    return [_step(job, facts[row], windows[row], masks.get(row), tokens) for row, job in enumerate(jobs)]


def _whole_window(logprobs: NDArray[np.float32]) -> _Window:
    """One plain sort of integers that hold a surprisal above an id, which beats an argsort."""
    # The bits of floats that are not negative are in the same order as the floats.
    keys = np.abs(logprobs).view(np.int32).astype(np.int64)
    keys <<= 32
    keys |= in_rank_order(len(keys))
    keys.sort()
    keys &= 0xFFFFFFFF
    return _Window(logprobs[keys], keys)


def _step(
    job: Job, facts: list[float], window: _Window, mask: SamplingMask | None, tokens: Sequence[Token]
) -> Step | Exception:
    entropy, varentropy, offset, *attention, drafted, logprob, behavior = facts
    if not math.isfinite(entropy):
        return BackendError("The model's logits are NaN. Try dtype='float32' or 'bfloat16'.")
    listed: Sequence[Token] = WideWindow(tokens, window.ids)
    if len(listed) <= _LONGEST_LIST:
        listed = list(listed)
    draft = None
    if job.sampling:
        token = tokens[int(drafted)]
        rank = listed.index(token) if token in listed else None
        is_forced = job.allowed is not None and int(np.count_nonzero(job.allowed)) == 1
        draft = Draft(token, logprob, rank, job.sampling, behavior, is_forced, sampling_mask=mask)
    return Step(
        tokens=listed,
        logprobs=window.logprobs.astype(np.float64),
        draft=draft,
        vocabulary=len(tokens),
        moments=(entropy, varentropy),
        attention=Attention(*attention) if job.attention else None,
        logit_offset=offset,
    )


def _drafts(logits: Tensor, logprobs: Tensor, jobs: Sequence[Job]) -> tuple[Tensor, dict[int, SamplingMask]]:
    """[job, (id, raw logprob, behaviour logprob)], with zeros where no draft is wanted, and masks by row."""
    masks = {}
    drafts = logits.new_zeros(len(jobs), 3)
    for sampling, rows in _rows_by([job.sampling for job in jobs]).items():
        if sampling is None:
            continue
        group = [jobs[row] for row in rows]
        scores = _penalised(_rows(logits, rows), group, sampling.repetition_penalty)
        scores = _constrained(_penalised_by_count(scores, group, sampling), group)
        if sampling.temperature == 0:
            ids = scores.argmax(-1, keepdim=True)
            behavior = scores.new_zeros(ids.shape)
        else:
            weights = _weights(scores, sampling)
            ids = _draw(weights, group)
            behavior = (weights.gather(1, ids) / weights.sum(-1, keepdim=True)).log()
        for index, (row, job) in enumerate(zip(rows, group, strict=True)):
            if job.wants_mask and sampling.temperature == 0:
                masks[row] = mask_of_ids(ids[index].tolist())
            elif job.wants_mask and sampling.has_cut:
                masks[row] = mask_of_flags((weights[index] > 0).cpu().numpy())
            elif job.wants_mask:
                masks[row] = WHOLE_VOCABULARY if job.allowed is None else mask_of_flags(job.allowed)
        drafts[rows] = torch.cat([ids.float(), _rows(logprobs, rows).gather(1, ids), behavior], 1)
    return drafts, masks


def _penalised(logits: Tensor, jobs: Sequence[Job], penalty: float) -> Tensor:
    if penalty == 1:
        return logits
    longest = max(len(job.ids) for job in jobs)
    seen = torch.tensor(
        [job.ids + job.ids[:1] * (longest - len(job.ids)) for job in jobs], device=logits.device
    )
    values = logits.gather(1, seen)
    return logits.scatter(1, seen, torch.where(values > 0, values / penalty, values * penalty))


def _penalised_by_count(scores: Tensor, jobs: Sequence[Job], sampling: Sampling) -> Tensor:
    if not (sampling.presence_penalty or sampling.frequency_penalty):
        return scores
    outputs = [np.array(job.ids[job.prompt_length :], dtype=np.int64) for job in jobs]
    counted = np.stack([np.bincount(ids, minlength=scores.shape[1]) for ids in outputs])
    counts = torch.from_numpy(counted.astype(np.float32)).to(scores.device)
    return scores - sampling.frequency_penalty * counts - sampling.presence_penalty * counts.sign()


def _constrained(scores: Tensor, jobs: Sequence[Job]) -> Tensor:
    if all(job.allowed is None for job in jobs):
        return scores
    anything = np.ones(scores.shape[1], dtype=np.bool_)
    allowed = np.stack([anything if job.allowed is None else job.allowed for job in jobs])
    return scores.where(torch.from_numpy(allowed).to(scores.device), -math.inf)


def _weights(scores: Tensor, sampling: Sampling) -> Tensor:
    """`Sampling.apply`, on the whole vocabulary. The likeliest token has weight 1."""
    weights = ((scores - scores.amax(-1, keepdim=True)) / max(sampling.temperature, 1e-30)).exp_()
    if sampling.min_p:
        weights *= weights >= sampling.min_p
    if not sampling.top_k and sampling.top_p == 1:
        return weights

    size = weights.shape[1]
    top, ids = weights.topk(min(sampling.top_k or size, size))
    if sampling.top_p < 1:
        running = top.cumsum(-1)
        top = top * (running - top < sampling.top_p * running[:, -1:])
    return torch.zeros_like(weights).scatter_(1, ids, top)


def _draw(weights: Tensor, jobs: Sequence[Job]) -> Tensor:
    """Race exponential clocks, first among blocks of the vocabulary and then within the winner.

    Inverting a running sum would let rounding shift every later token's interval, and a seeded
    sample would then depend on its batch. A race is upset only by a near tie. Two levels need
    2·√V random numbers, few enough to make on the host, which makes them the same on every device.
    """
    side = math.isqrt(weights.shape[1] - 1) + 1
    blocks = pad(weights, (0, side * side - weights.shape[1])).view(len(jobs), side, side)
    noise = np.stack([np.random.default_rng(job.seed).standard_exponential((2, side)) for job in jobs])
    clocks = torch.from_numpy(noise.astype(np.float32)).to(weights.device).clamp_min_(1e-30)
    block = (blocks.sum(-1) / clocks[:, 0]).argmax(-1)
    within = (blocks[torch.arange(len(jobs), device=weights.device), block] / clocks[:, 1]).argmax(-1)
    return (block * side + within).clamp_max_(weights.shape[1] - 1)[:, None]


def _rows_by(keys: Sequence[Key]) -> dict[Key, list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return rows


def _rows(tensor: Tensor, rows: list[int]) -> Tensor:
    return tensor if len(rows) == len(tensor) else tensor[rows]
