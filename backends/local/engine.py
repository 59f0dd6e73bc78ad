"""One forward pass for many jobs: plan, run, read. It is synchronous, and lives on one thread."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forkpoint.backends.local.attention import Group, Packing, Rows, Span, without_cudnn
from forkpoint.backends.local.cache import Arena, Cache
from forkpoint.backends.local.gathering import Gathered, calls_for, is_decoding
from forkpoint.backends.local.graphs import Graphs
from forkpoint.backends.local.job import Job
from forkpoint.backends.local.model import Model
from forkpoint.backends.local.own_cache import OwnCache
from forkpoint.backends.local.samplers import sent
from forkpoint.backends.local.settings import LocalSettings
from forkpoint.backends.local.signals import StepReader
from forkpoint.core.errors import BackendError, ForkpointError

_HOST_CACHE_BYTES = 4 << 30
_PASSES_TO_RECOVER = 256  # after running out of memory, before the batch is let grow again


@dataclass(slots=True)
class _Pass:
    spans: dict[Arena, list[tuple[Span, Sequence[int]]]] = field(default_factory=lambda: defaultdict(list))
    """For each arena, its spans, each with the ids along the span's path."""
    finishing: list[Job] = field(default_factory=list)
    """The jobs whose last token is in this pass."""
    scoring: list[tuple[Job, int]] = field(default_factory=list)
    """The jobs that score each of their tokens, and their first position in this pass."""


class _Call(NamedTuple):
    """The spans that share a call of attention, and the row of their first token."""

    arena: Arena
    spans: list[Span]
    offset: int


class Engine:
    def __init__(self, model: Model, settings: LocalSettings, is_borrowed: bool = False) -> None:
        self._settings = settings
        # A tensor that is made in inference mode cannot be trained through, and a model may keep one.
        self._without_gradients = torch.no_grad if is_borrowed else torch.inference_mode
        self._is_borrowed = is_borrowed
        self._max_batch = settings.max_batch
        self._halvings = 0
        self._calm_passes = 0
        self.cache: Cache | None = None
        self.use(model)

    def use(self, model: Model) -> None:
        """Run this model from now on, with nothing cached."""
        settings = self._settings
        on_cuda = is_gpu(model.device)
        if self.cache:
            self.cache.clear()  # running sequences still point into it
        self._batch_tokens = settings.batch_tokens or (2048 if on_cuda else 512)
        cache = None
        own_cache = None
        if model.stepper:
            budget = _cache_bytes(model.device)
            own_cache = OwnCache(model.stepper, self._batch_tokens, budget, settings.cache_tokens)
        if model.layout:
            limit = settings.cache_tokens or _cache_bytes(model.device) // model.layout.bytes_per_token
            # A CUDA graph is tied to its arena, so there a whole batch should fit in one, and stay.
            cache = Cache(model.layout, limit, spare=32_768 if on_cuda else 512, is_gathered=on_cuda)
        # An owner can switch adapters and hooks, which a recorded graph would not follow.
        has_graphs = on_cuda and settings.cuda_graphs and cache is not None and not self._is_borrowed
        self.graphs = Graphs(model) if has_graphs else None
        self.model = model
        self._reader = StepReader(model.codec.tokens, model.device)
        self.cache = cache
        self.own_cache: OwnCache | None = own_cache
        self.context = min(model.context, cache.limit) if cache else model.context

    def step(self, jobs: Sequence[Job]) -> None:
        """Give an `outcome` to the jobs that one pass can finish. The others come again."""
        try:
            with self._without_gradients(), without_cudnn():
                self._run(jobs)
        except Exception as error:
            if self.cache:
                self.cache.abandon_pass()
            # Its traceback holds the failed pass's tensors.
            failure = error.with_traceback(None) if _is_out_of_memory(error) else error
        else:
            self._calm_passes += 1
            if self._halvings and self._calm_passes % _PASSES_TO_RECOVER == 0:
                self._halvings -= 1
            return
        self._recover(jobs, failure)

    def _recover(self, jobs: Sequence[Job], failure: Exception) -> None:
        if _is_out_of_memory(failure) and max(self._max_batch, self._batch_tokens) >> self._halvings > 1:
            self._halvings, self._calm_passes = self._halvings + 1, 0
            if self.cache:
                self.cache.shed()
            if self.own_cache:
                self.own_cache.clear()
        elif len(jobs) > 1:  # find whose fault it is
            for job in jobs:
                self.step([job])
        elif isinstance(failure, ForkpointError):  # from a grammar
            jobs[0].outcome = failure
        else:
            fix = " Use a smaller model, dtype or cache_tokens." * _is_out_of_memory(failure)
            jobs[0].outcome = BackendError(f"The model failed: {failure}.{fix}")
            jobs[0].outcome.__cause__ = failure

    def _run(self, jobs: Sequence[Job]) -> None:
        if self.cache:
            self.cache.begin_pass()
            planned = self._plan(self.cache, jobs)
            if not planned.spans:
                return
            finishing: Sequence[Job] = planned.finishing
            logits, attention = self._forward(planned, self.cache.is_gathered)
            self.cache.end_pass()
        elif self.own_cache and not jobs[0].targets:
            decoding = [job for job in jobs if not job.targets]
            finishing = self.own_cache.admit(decoding, max(1, self._max_batch >> self._halvings))
            logits, attention = self.own_cache.step(finishing)
        else:
            finishing = jobs[:1]
            logits = self._uncached(jobs[0])
            attention = torch.zeros(1, 4, device=logits.device)
        if finishing:
            for job, outcome in zip(finishing, self._reader.read(logits, attention, finishing), strict=True):
                job.outcome = outcome

    def _plan(self, cache: Cache, jobs: Sequence[Job]) -> _Pass:
        planned, blocked = _Pass(), False
        seats_left = max(1, self._max_batch >> self._halvings)
        prompt_budget = max(1, self._batch_tokens >> self._halvings)
        promised: set[tuple[Arena, int]] = set()
        for job in sorted(jobs, key=lambda job: job.seat.ticket):
            seat, ids = job.seat, job.ids
            if not seats_left:
                break
            if not prompt_budget and seat.arena is None:
                continue
            # Once one job waits for memory, younger ones may not take any.
            if not cache.seat(seat, ids, may_move=not blocked):
                blocked = True
                continue
            assert seat.arena is not None
            seats_left -= 1

            start, missing = len(seat.slots), len(ids) - len(seat.slots)
            if missing > 1:  # a prompt goes in chunks, while decoding jobs never wait
                missing = min(missing, prompt_budget)
                prompt_budget -= missing
            seat.arena.grow(seat.root, ids, seat.slots, start + missing)
            job.computed += missing
            if len(seat.slots) == len(ids):
                planned.finishing.append(job)
                # Logits are not cached, so a last token that is goes through the model again.
                if not missing and (seat.arena, seat.slots[-1]) not in promised:
                    start -= 1
            if start < len(seat.slots):
                planned.spans[seat.arena].append((Span(seat.slots, start), ids))
                if job.targets:
                    planned.scoring.append((job, start))
                promised.update((seat.arena, slot) for slot in seat.slots[start:])
        return planned

    def _forward(self, planned: _Pass, is_gathered: bool) -> tuple[Tensor, Tensor]:
        """The logits and attention statistics of the finishing jobs."""
        calls: list[_Call] = []
        ids: list[int] = []
        positions: list[int] = []
        row_of: dict[tuple[Arena | None, int], int] = {}
        for arena, entries in planned.spans.items():
            spans = [span for span, _ in entries]
            for indices in calls_for(spans) if is_gathered else [list(range(len(spans)))]:
                calls.append(_Call(arena, [spans[index] for index in indices], offset=len(ids)))
                for (slots, start), path_ids in (entries[index] for index in indices):
                    row_of |= {(arena, slot): row for row, slot in enumerate(slots[start:], len(ids))}
                    ids += path_ids[start : len(slots)]
                    positions += range(start, len(slots))
        rows = [row_of[job.seat.arena, job.seat.slots[-1]] for job in planned.finishing]
        watched = sorted({row for row, job in zip(rows, planned.finishing, strict=True) if job.attention})

        arena, spans, _ = calls[0]
        if self.graphs and len(calls) == 1 and is_decoding(spans[0]) and not planned.scoring:
            replayed = self.graphs.decode(arena, spans, ids, bool(watched))
            if replayed:
                logits, attention = replayed
                order = sent(np.array(rows, dtype=np.int64), logits.device)
                return logits[order], attention[order]

        groups: list[Rows] = [Gathered.of(*call) if is_gathered else Group(*call) for call in calls]
        for group in groups:
            group.watch(
                [row - group.rows.start for row in watched if group.rows.start <= row < group.rows.stop]
            )
        scored = [(job, at) for job, start in planned.scoring for at in range(start, len(job.seat.slots))]
        kept = rows + [row_of[job.seat.arena, job.seat.slots[at]] for job, at in scored]

        assert self.model.layout is not None
        packing = Packing(groups, self.model.layout)
        inputs = sent([*ids, *positions, *(kept or [0])], self.model.device)
        logits = self.model.network(
            input_ids=inputs[None, : len(ids)],
            position_ids=inputs[None, len(ids) : 2 * len(ids)],
            use_cache=False,
            logits_to_keep=inputs[2 * len(ids) :],
            packing=packing,
        ).logits[0]
        _score(logits[len(rows) :], scored)
        return logits[: len(rows)], _statistics(packing, rows, logits.device)

    def _uncached(self, job: Job) -> Tensor:
        """The logits of one job, from a pass over all of its tokens."""
        job.computed = len(job.ids)
        ids = sent([job.ids], self.model.device)
        # Prompt tuning puts virtual tokens first.
        logits: Tensor = self.model.network(input_ids=ids, use_cache=False).logits[0, -len(job.ids) :]
        _score(logits, [(job, at) for at in range(len(job.targets))])
        return logits[-1:]


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _statistics(packing: Packing, rows: list[int], device: torch.device) -> Tensor:
    """The attention statistics of those rows. Only a job that asked for statistics reads its row."""
    if not packing.statistics:
        return torch.zeros(len(rows), 4, device=device)
    watched = (group.rows.start + row for group in packing.groups for row in group.watched)
    index_of = {row: index for index, row in enumerate(watched)}
    return torch.cat(packing.statistics)[sent([index_of.get(row, 0) for row in rows], device)]


def _score(logits: Tensor, positions: Sequence[tuple[Job, int]]) -> None:
    if positions:
        targets = torch.tensor([job.targets[at] for job, at in positions], device=logits.device)
        logprobs = logits.float().log_softmax(-1)
        scores = logprobs.gather(-1, targets[:, None])[:, 0].tolist()
        top = logprobs.topk(min(max(job.target_ranks for job, _ in positions), logprobs.shape[-1]))
        listed = zip(top.indices.tolist(), top.values.tolist(), strict=True)
        for (job, at), score, (ids, values) in zip(positions, scores, listed, strict=True):
            job.scores[at] = score
            job.windows[at] = list(zip(ids, values, strict=True))[: job.target_ranks]


def _cache_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else _HOST_CACHE_BYTES


def _is_out_of_memory(error: Exception) -> bool:
    said = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in said or "can't allocate memory" in said
