"""The built-in rules that reshape, as batched functions of the logits.

Each stage takes scores of the shape [job, vocabulary] and returns new ones. A score is a log weight, and a
token that is cut has -inf. The tests hold each stage to the `reshape` of its rule.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from forkpoint.backends.local.job import Job
from forkpoint.core.sampling.samplers import LONGEST_REPEAT, Sampler, adaptive_sharpness
from forkpoint.core.sampling.tokens import Token

_LEAST_SCORE = -745.0  # below the highest; in float64, which the rules use, a lower one has no weight
_ROUNDING = 1 - 1e-6  # keeps a float32 probability that lies on a threshold from falling short of it


@dataclass(slots=True)
class Batch:
    """The jobs that share a chain of samplers, and what a stage may read besides their scores."""

    jobs: Sequence[Job]
    rngs: Sequence[np.random.Generator]
    logits: Tensor
    entropy: Tensor
    """[job, 1]: that of the model's own distribution, in nats."""
    tokens: Sequence[Token]
    ends_line: Tensor
    """For each id, whether the token holds a newline or ends the text."""
    width: int
    """The most tokens that any row still has."""
    tossed: list[Tensor] = field(default_factory=list)
    """For each stage that tosses a coin, the rows whose scores depend on it."""

    def send(self, values: ArrayLike) -> Tensor:
        return sent(values, self.logits.device)


def sent(values: ArrayLike, device: torch.device) -> Tensor:
    """A plain copy to a GPU would first wait for the work that is queued there."""
    return torch.from_numpy(np.asarray(values)).to(device, non_blocking=True)


def runs(chain: Sequence[Sampler]) -> bool:
    return all(sampler.name in _STAGES for sampler in chain)


def apply(chain: Sequence[Sampler], scores: Tensor, batch: Batch) -> Tensor:
    """The scores after each stage of the chain, with 0 as the highest of a row."""
    for sampler in chain:
        scores = _STAGES[sampler.name](scores, batch, **sampler.settings)
    return _from_highest(scores)


def has_weight(scores: Tensor) -> Tensor:
    """Which tokens can still be drawn, given scores whose highest is 0."""
    return scores > _LEAST_SCORE


def _repetition_penalty(scores: Tensor, batch: Batch, repetition_penalty: float) -> Tensor:
    longest = max(len(job.ids) for job in batch.jobs)
    seen = batch.send([np.pad(job.ids, (0, longest - len(job.ids)), "edge") for job in batch.jobs])
    logits = batch.logits.gather(1, seen)
    shifts = logits * torch.where(logits > 0, 1 / repetition_penalty - 1, repetition_penalty - 1)
    return scores.scatter(1, seen, scores.gather(1, seen) + shifts.nan_to_num())


def _presence_penalty(scores: Tensor, batch: Batch, presence_penalty: float) -> Tensor:
    outputs = [set(job.ids[job.prompt_length :]) for job in batch.jobs]
    return _lowered(scores, batch, [dict.fromkeys(ids, presence_penalty) for ids in outputs])


def _frequency_penalty(scores: Tensor, batch: Batch, frequency_penalty: float) -> Tensor:
    counted = [np.unique(job.ids[job.prompt_length :], return_counts=True) for job in batch.jobs]
    penalties = [dict(zip(ids, frequency_penalty * counts, strict=True)) for ids, counts in counted]
    return _lowered(scores, batch, penalties)


def _dry(
    scores: Tensor,
    batch: Batch,
    multiplier: float,
    base: float,
    allowed_length: int,
    breakers: Sequence[str],
    include_prompt: bool = True,
) -> Tensor:
    def breaks(id: int) -> bool:
        text = batch.tokens[id].text
        return any(breaker in text for breaker in breakers)

    def penalties(job: Job) -> dict[int, float]:
        context = np.asarray(job.ids)[0 if include_prompt else job.prompt_length :]
        # Each round keeps the indices that follow a repeat which is one token longer.
        followers = np.arange(len(context))
        found: dict[int, float] = {}
        for length in range(1, min(len(job.ids) - job.prompt_length, LONGEST_REPEAT) + 1):
            if not len(followers) or breaks(job.ids[-length]):
                break
            followers = followers[followers >= length]
            followers = followers[context[followers - length] == context[-length]]
            if length >= allowed_length:
                penalty = min(multiplier * base ** (length - allowed_length), 1e30)
                found |= dict.fromkeys(context[followers].tolist(), penalty)
        return {id: penalty for id, penalty in found.items() if not breaks(id)}

    return _lowered(scores, batch, [penalties(job) for job in batch.jobs])


def _temperature(scores: Tensor, batch: Batch, temperature: float) -> Tensor:
    if temperature == 0:
        return _only(scores, scores.argmax(-1, keepdim=True))
    return _from_highest(scores).div_(max(temperature, 1e-30))


def _dynamic_temperature(scores: Tensor, batch: Batch, low: float, high: float, exponent: float) -> Tensor:
    if high == 0:
        return _temperature(scores, batch, 0)
    scores = _from_highest(scores)
    entropy = torch.special.entr(scores.softmax(-1)).sum(-1, keepdim=True)
    count = has_weight(scores).sum(-1, keepdim=True).clamp_min(2)
    temperature = low + (high - low) * (entropy / count.log()) ** exponent
    return scores.div_(temperature.clamp_min(1e-30))


def _adaptive_temperature(scores: Tensor, batch: Batch) -> Tensor:
    sharpness: Tensor = adaptive_sharpness(batch.entropy)
    return scores * sharpness.where((batch.entropy > 0.5) & (sharpness > 1), 1)


def _min_p(scores: Tensor, batch: Batch, min_p: float) -> Tensor:
    return _cut(scores, scores < scores.amax(-1, keepdim=True) + math.log(min_p * _ROUNDING))


def _top_k(scores: Tensor, batch: Batch, top_k: int) -> Tensor:
    batch.width = min(batch.width, top_k)
    return _only(scores, scores.topk(batch.width).indices)


def _top_p(scores: Tensor, batch: Batch, top_p: float) -> Tensor:
    probabilities = scores.softmax(-1)
    # The tokens under this bound hold less than the share that is cut.
    top, ids = probabilities.topk(_enough_for(probabilities >= (1 - top_p) / scores.shape[1], batch))
    kept = _cut(scores.gather(1, ids), top.cumsum(-1) - top >= top_p * _ROUNDING)
    return torch.full_like(scores, -math.inf).scatter_(1, ids, kept)


def _typical(scores: Tensor, batch: Batch, mass: float) -> Tensor:
    if mass == 1:
        return scores
    logprobs = scores.log_softmax(-1).clamp_min_(-1e4)  # so that a token that is cut adds 0 · finite
    probabilities = logprobs.exp()
    distance = logprobs.sub_((probabilities * logprobs).sum(-1, keepdim=True)).abs_()
    # By Chebyshev's inequality, the tokens within this distance hold `mass`.
    bound = ((probabilities * distance).mul_(distance).sum(-1, keepdim=True) / (1 - mass)).sqrt()
    nearest, ids = distance.topk(_enough_for(distance <= bound, batch), largest=False)
    falling_short = (probabilities.gather(1, ids).cumsum(-1) < mass * _ROUNDING).sum(-1, keepdim=True)
    return _cut(scores, distance > nearest.gather(1, falling_short.clamp_max(nearest.shape[1] - 1)))


def _p_less(scores: Tensor, batch: Batch) -> Tensor:
    probabilities = scores.softmax(-1)
    collision = probabilities.square().sum(-1, keepdim=True).minimum(probabilities.amax(-1, keepdim=True))
    return _cut(scores, probabilities < collision * _ROUNDING)


def _top_n_sigma(scores: Tensor, batch: Batch, n: float) -> Tensor:
    scores = _from_highest(scores)
    is_out = ~has_weight(scores)
    count = scores.shape[1] - is_out.sum(-1, keepdim=True)
    mean = scores.masked_fill(is_out, 0).sum(-1, keepdim=True) / count
    variance = (scores - mean).masked_fill_(is_out, 0).square_().sum(-1, keepdim=True) / count
    return _cut(scores, scores < -n * variance.sqrt() / _ROUNDING)


def _xtc(scores: Tensor, batch: Batch, threshold: float, probability: float) -> Tensor:
    top, ids = scores.softmax(-1).topk(min(int(1 / threshold) + 1, scores.shape[1]))
    # A token is a top choice if the one after it is over the threshold too.
    ids, is_top_choice = ids[:, :-1], top[:, 1:] >= threshold * _ROUNDING
    is_spared = (batch.ends_line[ids] & is_top_choice).any(-1, keepdim=True)
    can_cut = is_top_choice & ~is_spared
    if probability < 1:
        batch.tossed.append(can_cut.any(-1, keepdim=True))
    is_cut = can_cut & batch.send([[rng.random() < probability] for rng in batch.rngs])
    return scores.scatter(1, ids, _cut(scores.gather(1, ids), is_cut))


def _from_highest(scores: Tensor) -> Tensor:
    return scores - scores.amax(-1, keepdim=True)


def _cut(scores: Tensor, is_cut: Tensor) -> Tensor:
    return scores.masked_fill(is_cut, -math.inf)


def _only(scores: Tensor, ids: Tensor) -> Tensor:
    return torch.full_like(scores, -math.inf).scatter_(1, ids, scores.gather(1, ids))


def _lowered(scores: Tensor, batch: Batch, penalties: Sequence[dict[int, float]]) -> Tensor:
    """`penalties` holds what each row takes from the scores of some ids."""
    rows = [row for row, by_id in enumerate(penalties) for _ in by_id]
    if not rows:
        return scores
    ids = [id for by_id in penalties for id in by_id]
    shifts = np.array([-penalty for by_id in penalties for penalty in by_id.values()], dtype=np.float32)
    return scores.index_put((batch.send(rows), batch.send(ids)), batch.send(shifts), accumulate=True)


def _enough_for(is_needed: Tensor, batch: Batch) -> int:
    """How many tokens of each row to sort. A CPU sorts slowly, while to count on a GPU would wait for it."""
    if is_needed.device.type != "cpu":
        return batch.width
    return max(1, min(int(is_needed.sum(-1).max()), batch.width))


_STAGES: dict[str, Callable[..., Tensor]] = {
    "repetition_penalty": _repetition_penalty,
    "presence_penalty": _presence_penalty,
    "frequency_penalty": _frequency_penalty,
    "dry": _dry,
    "temperature": _temperature,
    "dynamic_temperature": _dynamic_temperature,
    "adaptive_temperature": _adaptive_temperature,
    "min_p": _min_p,
    "top_k": _top_k,
    "top_p": _top_p,
    "typical": _typical,
    "p_less": _p_less,
    "top_n_sigma": _top_n_sigma,
    "xtc": _xtc,
}
