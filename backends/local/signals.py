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

from forkpoint.backends.local import samplers
from forkpoint.backends.local.job import Job
from forkpoint.backends.local.samplers import Batch, sent
from forkpoint.core.errors import BackendError
from forkpoint.core.sampling.distribution import in_rank_order
from forkpoint.core.sampling.kept import SamplingMask
from forkpoint.core.sampling.masks import mask_of_flags
from forkpoint.core.sampling.samplers import samplers_of
from forkpoint.core.sampling.step import Attention, Draft, Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.sampling.window import WideWindow

Key = TypeVar("Key")

_LN2 = math.log(2)
_LONGEST_LIST = 1024  # a wider window keeps its tokens as ids


class _Window(NamedTuple):
    logprobs: NDArray[np.float32]
    ids: NDArray[np.int64]


class StepReader:
    def __init__(self, tokens: Sequence[Token], device: torch.device) -> None:
        self._tokens = tokens
        self._ends_line = sent([token.is_end or b"\n" in token.bytes for token in tokens], device)

    def read(self, logits: Tensor, attention: Tensor, jobs: Sequence[Job]) -> list[Step | Exception]:
        """`logits` is [job, vocabulary] and `attention` is [job, 4]."""
        logits = logits.float()
        logprobs = logits.log_softmax(-1).clamp_min_(-1e4)  # so that an impossible token adds 0 · finite
        weighted = logprobs.exp()
        entropy = -(weighted * logprobs).sum(-1, keepdim=True)
        varentropy = weighted.mul_((logprobs + entropy).square_()).sum(-1, keepdim=True)
        offset = logits.amax(-1, keepdim=True) - logprobs.amax(-1, keepdim=True)

        allowed = _allowed(jobs, logits)
        drafts, has_weight = self._drafts(logits, logprobs, entropy, allowed, jobs)
        facts = torch.cat([entropy / _LN2, varentropy / _LN2**2, offset, attention, drafts], 1)
        host_facts, windows = _to_host(facts, logprobs, allowed, jobs)
        masks = {row: mask_of_flags(flags.cpu().numpy()) for row, flags in has_weight.items()}
        return [
            self._step(job, host_facts[row], windows[row], masks.get(row)) for row, job in enumerate(jobs)
        ]

    def _drafts(
        self, logits: Tensor, logprobs: Tensor, entropy: Tensor, allowed: Tensor | None, jobs: Sequence[Job]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """[job, (id, raw logprob, behaviour logprob)], and the flags of each mask that is wanted, by row."""
        has_weight = {}
        drafts = logits.new_zeros(len(jobs), 3)
        for rows in _rows_by([(job.sampling, repr(job.samplers)) for job in jobs]).values():
            group = [jobs[row] for row in rows]
            if group[0].sampling is None:
                continue
            rngs = [np.random.default_rng(job.seed) for job in group]
            own = _rows(logits, rows)
            batch = Batch(group, rngs, own, _rows(entropy, rows), self._tokens, self._ends_line, own.shape[1])
            scores = own if allowed is None else own.where(_rows(allowed, rows), -math.inf)
            scores = samplers.apply(group[0].samplers or samplers_of(group[0].sampling), scores, batch)

            weights = scores.exp()
            ids = _draw(weights, rngs)
            behavior = scores.gather(1, ids) - weights.sum(-1, keepdim=True).log()
            for is_tossed in batch.tossed:  # these weights hold for only one side of the coin
                behavior = behavior.masked_fill(is_tossed, math.nan)
            drafted = torch.cat([ids.float(), _rows(logprobs, rows).gather(1, ids), behavior], 1)
            drafts.index_copy_(0, sent(rows, logits.device), drafted)
            for index, row in enumerate(rows):
                if jobs[row].wants_mask:
                    has_weight[row] = samplers.has_weight(scores[index])
        return drafts, has_weight

    def _step(
        self, job: Job, facts: list[float], window: _Window, mask: SamplingMask | None
    ) -> Step | Exception:
        entropy, varentropy, offset, *attention, drafted, logprob, behavior = facts
        if not math.isfinite(entropy):
            return BackendError("The model's logits are NaN. Try dtype='float32' or 'bfloat16'.")
        listed: Sequence[Token] = WideWindow(self._tokens, window.ids)
        if len(listed) <= _LONGEST_LIST:
            listed = list(listed)

        draft = None
        allowed = job.allowed() if job.allowed else None
        if job.sampling and (allowed is None or allowed[int(drafted)]):  # a mask may allow nothing
            ranks = np.flatnonzero(window.ids == drafted)
            draft = Draft(
                self._tokens[int(drafted)],
                logprob,
                rank=int(ranks[0]) if len(ranks) else None,
                sampling=None if job.samplers or job.lists_allowed else job.sampling,
                behavior_logprob=None if math.isnan(behavior) else behavior,
                is_forced=allowed is not None and not job.lists_allowed and np.count_nonzero(allowed) == 1,
                sampling_mask=mask,
                is_exact=True,
            )
        return Step(
            tokens=listed,
            logprobs=window.logprobs.astype(np.float64),
            draft=draft,
            vocabulary=len(self._tokens),
            moments=(entropy, varentropy),
            attention=Attention(*attention) if job.attention else None,
            logit_offset=offset,
        )


def _allowed(jobs: Sequence[Job], logits: Tensor) -> Tensor | None:
    """[job, vocabulary], or None if no job has a mask."""
    if not any(job.allowed for job in jobs):
        return None
    anything = np.ones(logits.shape[1], dtype=np.bool_)
    return sent([job.allowed() if job.allowed else anything for job in jobs], logits.device)


def _to_host(
    facts: Tensor, logprobs: Tensor, allowed: Tensor | None, jobs: Sequence[Job]
) -> tuple[list[list[float]], dict[int, _Window]]:
    """The facts and the window of each row, in one transfer."""
    size = logprobs.shape[1]
    by_shape = _rows_by([(min(job.ranks, size), job.lists_allowed and job.ranks < size) for job in jobs])
    # On a CPU numpy sorts a whole vocabulary several times as fast as torch does.
    whole = by_shape.pop((size, False), []) if logprobs.device.type == "cpu" else []
    windows = {row: _whole_window(logprobs[row].numpy()) for row in whole}

    parts = [facts]
    for (width, lists_allowed), rows in by_shape.items():
        own = _rows(logprobs, rows)
        ids = own.topk(width).indices
        if lists_allowed:
            assert allowed is not None
            ids = torch.cat([ids, own.where(_rows(allowed, rows), -math.inf).topk(width).indices], 1)
        # Ids travel as floats, which are exact below 2^24.
        parts.append(torch.stack([own.gather(1, ids), ids.float()], 1))

    host = torch.cat([part.flatten() for part in parts]).cpu().split([part.numel() for part in parts])
    host_facts, *tops = (flat.view(part.shape).numpy() for flat, part in zip(host, parts, strict=True))
    for ((width, lists_allowed), rows), top in zip(by_shape.items(), tops, strict=True):
        for row, (values, listed) in zip(rows, top, strict=True):
            window = _Window(values, listed.astype(np.int64))
            windows[row] = _with_allowed(window, width, jobs[row]) if lists_allowed else window
    return host_facts.tolist(), windows


def _with_allowed(both: _Window, width: int, job: Job) -> _Window:
    """Merge the likeliest tokens and the likeliest allowed tokens into one window, in falling order."""
    assert job.allowed is not None
    is_listed = job.allowed()[both.ids]
    is_listed[width:] &= ~np.isin(both.ids[width:], both.ids[:width])
    is_listed[:width] = True
    return _Window(both.logprobs[is_listed], both.ids[is_listed])


def _whole_window(logprobs: NDArray[np.float32]) -> _Window:
    """Rank the whole vocabulary. Sorting integers that hold a surprisal above an id beats an argsort."""
    # The bits of floats that are not negative are in the same order as the floats.
    keys = np.abs(logprobs).view(np.int32).astype(np.int64)
    keys <<= 32
    keys |= in_rank_order(len(keys))
    keys.sort()
    keys &= 0xFFFFFFFF
    return _Window(logprobs[keys], keys)


def _draw(weights: Tensor, rngs: Sequence[np.random.Generator]) -> Tensor:
    """Race exponential clocks, first among blocks of the vocabulary and then within the winner.

    Inverting a running sum would let rounding shift every later token's interval, and a seeded
    sample would then depend on its batch. A race is upset only by a near tie. Two levels need
    2·√V random numbers, few enough to make on the host, which makes them the same on every device.
    """
    side = math.isqrt(weights.shape[1] - 1) + 1
    blocks = pad(weights, (0, side * side - weights.shape[1])).view(len(rngs), side, side)
    noise = np.stack([rng.standard_exponential((2, side)) for rng in rngs])
    clocks = sent(noise.astype(np.float32), weights.device).clamp_min_(1e-30)
    block = (blocks.sum(-1) / clocks[:, 0]).argmax(-1)
    within = (blocks[torch.arange(len(rngs), device=weights.device), block] / clocks[:, 1]).argmax(-1)
    return (block * side + within).clamp_max_(weights.shape[1] - 1)[:, None]


def _rows_by(keys: Sequence[Key]) -> dict[Key, list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return rows


def _rows(tensor: Tensor, rows: list[int]) -> Tensor:
    return tensor if len(rows) == len(tensor) else tensor[sent(rows, tensor.device)]
