"""The local backend's face to the decode loop."""

from __future__ import annotations

import asyncio
import functools
import importlib.util
import itertools
import os
from array import array
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from forkpoint.backends.codec import EncodedPrompt
from forkpoint.backends.formats.derive import FormatChoice
from forkpoint.backends.local.job import Ids, Job, Seat
from forkpoint.backends.local.scheduler import Scheduler
from forkpoint.backends.local.settings import DEFAULT_MODEL, LocalSettings
from forkpoint.backends.windows import scored_tokens
from forkpoint.core.contracts.backend import Ask, Backend, Capabilities, Cursor, Needs
from forkpoint.core.contracts.ledger import Halt, Ledger
from forkpoint.core.errors import ConfigError, ContextLengthError, missing_extra
from forkpoint.core.once import Once
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.distribution import COUNT_PENALTIES, SETTINGS
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Channel, Token, ids_of

if TYPE_CHECKING:
    from forkpoint.backends.formats.masks import Constraint
    from forkpoint.backends.local.borrowed import Borrowed
    from forkpoint.backends.local.engine import Engine

_SPARE_RANKS = 16  # leave room for exclusions before a top-k, which would otherwise take another pass
_RANKS_WITH_ATTENTION = 128  # attention can widen the top-k of `entropy` to 100, past what it declares
_SHARED_ROOT = -1


class LocalBackend(Backend):
    """`model` is a hub name, a folder, or a loaded transformers model with its `tokenizer`.

    It loads on first use. The keywords are the fields of `LocalSettings`.
    """

    def __init__(self, model: Any = DEFAULT_MODEL, tokenizer: Any = None, **settings: Any) -> None:
        self.settings = LocalSettings.parse(settings)
        self._format = FormatChoice.of(self.settings.format)
        for package in ("torch", "transformers"):
            if importlib.util.find_spec(package) is None:
                raise missing_extra("local", "A local model", ImportError(f"{package} is not installed"))
        if not isinstance(model, str | os.PathLike) and not hasattr(model, "config"):
            raise ConfigError(
                f"model must be a name, a folder or a loaded model, not {type(model).__name__}."
            )
        self._is_borrowed = not isinstance(model, str | os.PathLike)
        if self._is_borrowed and (tokenizer is None or self.settings.device or self.settings.dtype):
            raise ConfigError("A loaded model needs its tokenizer, and keeps its own device and dtype.")
        self._source = model if self._is_borrowed else os.path.expanduser(model)
        self._tokenizer = tokenizer
        self.model = (model.name_or_path or type(model).__name__) if self._is_borrowed else self._source
        self._roots = itertools.count(_SHARED_ROOT - 1, -1)
        self._named_version: int | None = None
        self._reset()

    def __repr__(self) -> str:
        return f"LocalBackend({self.model!r})"

    async def capabilities(self, needs: Needs) -> Capabilities:
        """Every call begins with this, so it is where a borrowed model is checked in full."""
        scheduler = await self._refreshed(is_thorough=True)
        from forkpoint.backends.local import samplers  # which imports torch

        return Capabilities(
            attention=scheduler.engine.model.has_attention,
            settings=SETTINGS | COUNT_PENALTIES,
            tools=True,
            enforces="all",
            runs_samplers=samplers.runs,
            masks_tokens=scheduler.engine.model.codec.can_end,
        )

    async def open(self, prompt: Prompt, ledger: Ledger) -> Cursor:
        scheduler = await self._refreshed(is_thorough=False)
        encoded = await scheduler.engine.model.codec.encode(prompt, ledger)
        if prompt.extra_body:
            ledger.note("ignored_setting", "A local model has no request for extra_body to go into.")
        ledger.prompt_tokens += len(encoded.ids)
        # An owner may train the weights between calls, which would leave cached keys stale.
        seat = Seat(next(self._roots) if self._is_borrowed else _SHARED_ROOT)
        cursor = _LocalCursor(scheduler, encoded, seat, ledger, self._borrowed)
        cursor.weights = self._name_of_weights()
        return cursor

    def name_weights(self, name: str) -> None:
        super().name_weights(name)
        self._named_version = None  # the next call finds out which version that is

    async def score_tokens(self, token_ids: Sequence[int], ranks: int) -> Sequence[Kept]:
        scheduler = await self._refreshed(is_thorough=True)
        scheduler.engine.model.codec.require_known(token_ids)
        if len(token_ids) > scheduler.engine.context:
            raise ContextLengthError.over(len(token_ids), scheduler.engine.context)
        # Under a root of its own, since a token that is found in the cache gives no logits.
        job = Job(Seat(next(self._roots)), list(token_ids[:-1]), 1, targets=token_ids[1:], target_ranks=ranks)
        await scheduler.submit(job)
        logprobs = [job.scores[position] for position in range(len(job.ids))]
        windows = [job.windows.get(position) for position in range(len(job.ids))]
        return scored_tokens(token_ids, logprobs, windows, scheduler.engine.model.codec.token)

    async def describe(self) -> dict[str, str]:
        engine = (await self._scheduler()).engine
        if engine.cache:
            cache = f"{engine.cache.limit} tokens"
        elif stepper := engine.model.stepper:
            cache = "the model's own, " + ("batched" if stepper.takes_batches else "a sequence at a time")
        else:
            cache = "none; every step recomputes"
        facts = {"device": str(engine.model.device), "context": f"{engine.context} tokens", "cache": cache}
        if engine.model.device.type == "cuda":
            facts["CUDA graphs"] = "on" if engine.graphs and engine.graphs.is_on else "off"
        return facts | engine.model.codec.chat.describe()

    async def aclose(self) -> None:
        if scheduler := self._scheduler.value:
            await scheduler.aclose()
            scheduler.engine.model.codec.close()
        self._thread.shutdown(wait=False)
        self._reset()

    def _reset(self) -> None:
        self._thread = ThreadPoolExecutor(1, "forkpoint-model")
        self._scheduler: Once[Scheduler] = Once(self._load)
        self._borrowed: Borrowed | None = None
        self._refreshes: dict[bool, Future[None]] = {}
        """The latest of each kind, by whether it is thorough."""
        self._named_version = None

    async def _refreshed(self, is_thorough: bool) -> Scheduler:
        """The scheduler, once its engine runs a borrowed model as that now is."""
        was_loaded = self._scheduler.value is not None
        scheduler = await self._scheduler()
        if self._borrowed and was_loaded:
            # A forward pass for each call that joins a running batch would halve the batch's speed.
            is_thorough = is_thorough and scheduler.is_idle
            refresh = self._refreshes.get(is_thorough)
            if refresh is None or refresh.done():  # calls that begin together share one
                refresh = self._thread.submit(self._borrowed.refresh, is_thorough)
                self._refreshes[is_thorough] = refresh
            await asyncio.shield(asyncio.wrap_future(refresh))
        return scheduler

    def _name_of_weights(self) -> str | None:
        """Changes that nobody has named are counted, as in `name@2`."""
        version = self._borrowed.version if self._borrowed else 0
        if self._named_version is None:
            self._named_version = version
        changes = version - self._named_version
        return f"{self.weights_name or self.model}@{changes}" if changes else self.weights_name

    async def _load(self) -> Scheduler:
        def load() -> Engine:
            from forkpoint.backends.local import borrowed, engine, model

            given = (self._source, self._tokenizer, self.settings, self._format)
            if not self._is_borrowed:
                return engine.Engine(model.load(*given), self.settings)
            self._borrowed = borrowed.Borrowed(*given)
            return self._borrowed.engine

        return Scheduler(await asyncio.get_running_loop().run_in_executor(self._thread, load), self._thread)


@dataclass(slots=True)
class _PromptUsage:
    """Shared by a cursor and its forks, so that a prompt's cached tokens are counted once."""

    length: int
    is_counted: bool = False


class _LocalCursor(Cursor):
    is_raw = True

    def __init__(
        self,
        scheduler: Scheduler,
        prompt: EncodedPrompt,
        seat: Seat,
        ledger: Ledger,
        borrowed: Borrowed | None,
    ) -> None:
        super().__init__(prompt.text, prompt.ids)
        self.context = scheduler.engine.context
        self.format = prompt.format
        self.call_openers = prompt.format.call_openers(prompt.reply.parameters)
        self._codec = scheduler.engine.model.codec
        self._scheduler = scheduler
        self._ledger = ledger
        self._prompt = prompt
        self._seat = seat
        self._ids: Ids = array("q", prompt.ids)
        self._constraint: Constraint | None = None
        self._prompt_usage = _PromptUsage(len(prompt.ids))
        self._borrowed = borrowed
        self._version = borrowed.version if borrowed else 0

    async def fetch(self, ask: Ask) -> Step:
        if len(self._ids) >= self._scheduler.engine.context:
            raise Halt("length")
        # A draft that is only a hint would save nothing here.
        job = Job(self._seat, self._ids, ask.ranks + _SPARE_RANKS, ask.attention)
        if ask.attention:
            job.ranks = max(job.ranks, _RANKS_WITH_ATTENTION)
        if ask.binding:
            job.ranks = max(ask.ranks, 1)
            job.sampling = ask.sampling
            job.samplers = ask.samplers
            job.wants_mask = self._ledger.sampling_masks
            job.seed = ask.rng.seed()
            job.prompt_length = len(self._prompt.ids)
        is_first_step = not self._prompt_usage.is_counted
        self._prompt_usage.is_counted = True

        if ask.form in ("call", "typed"):
            self._constraint = self._constraint or await self._codec.constrain(
                self._prompt, ask.form, self._ledger
            )
            mask = functools.partial(self._constraint.allowed_after, self._ids)
            job.allowed = self._codec.start(mask).result
        elif ask.allowed:
            job.allowed = self._codec.start(ask.allowed(await self._codec.vocabulary())).result
            job.lists_allowed = True
        try:
            step = await self._scheduler.submit(job)
        except BaseException:
            self._ids = self._ids[:]  # the engine may still be reading them
            raise
        if step.draft:
            self._ledger.produced_tokens += 1
        if is_first_step:
            self._ledger.cached_tokens += max(0, self._prompt_usage.length - job.computed)
        return step

    async def tokenize(self, text: str) -> list[Token]:
        return await self._codec.tokenize(text)

    async def release(self) -> None:
        borrowed = self._borrowed
        if borrowed and self.tokens and (borrowed.version != self._version or borrowed.has_been_trained()):
            self._ledger.note("mixed_models", "The model was changed while this reply was being written.")

    def advance(self, token: Token, channel: Channel = "answer") -> None:
        super().advance(token, channel)
        self._ids.extend(ids_of([token]))

    def rewind(self, position: int) -> None:
        super().rewind(position)
        self._ids = array("q", self.ids)
        self._constraint = None

    def fork(self) -> Self:
        twin = super().fork()
        twin._seat = Seat(self._seat.root)
        twin._ids = self._ids[:]
        twin._constraint = None
        return twin
