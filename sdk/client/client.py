"""The client: a backend, a default strategy, and the two ways to call them."""

from __future__ import annotations

import asyncio
import functools
import logging
import os
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from forkpoint.backends import telemetry
from forkpoint.client import specs, targets
from forkpoint.client.config import Profile, load
from forkpoint.client.delegation import DelegatedCall
from forkpoint.client.episode import Episode
from forkpoint.client.fanout import DEFAULT_CONCURRENCY, Outcome, attempt, run_concurrently
from forkpoint.client.keywords import (
    ChoiceKeywords,
    DefaultSeed,
    Keywords,
    PromptArgument,
    merge_options,
    split_defaults,
)
from forkpoint.client.stream import Emit, Stream
from forkpoint.client.tables import prompts_of
from forkpoint.core.choice.choose import Choice, choose
from forkpoint.core.choice.spellings import Spellings
from forkpoint.core.contracts.backend import Backend, Capabilities, Needs
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import BackendError, Closed, ConfigError, unknown_name_error
from forkpoint.core.plan.rules import UnsupportedStrategyError, plan_rules
from forkpoint.core.request.options import Options
from forkpoint.core.request.prompt import Message
from forkpoint.core.results.result import Result
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.search.generate import generate, open_ledger
from forkpoint.core.search.next_turn_ids import EarlierTurn
from forkpoint.core.search.search import Strategy
from forkpoint.core.settings import Count, Natural, Text, checked

if TYPE_CHECKING:
    import httpx2
    from openai import AsyncOpenAI

T = TypeVar("T")


def connect(
    target: targets.Target = None,
    *,
    model: str | None = None,
    api_key: str | None = None,
    dialect: str | Mapping[str, Any] | None = None,
    strategy: specs.StrategySpec | None = None,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Client:
    """A client for a base URL, `local:MODEL`, `tinker:MODEL`, a profile, or a client or backend object.

    With no target it takes FORKPOINT_BACKEND, then the config's default, then a small local model.
    Nothing is sent or loaded until the first call. `settings` are the backend's, or defaults for the
    options of a call, such as `max_tokens`.

    Raises:
        ConfigError: If the target, the strategy or a setting is not understood.

    Example:
        >>> import forkpoint as fp
        >>> llm = fp.connect("http://localhost:8080/v1", strategy="entropy", max_tokens=200)
        >>> llm.strategy
        'entropy'
    """
    given = merge_options({}, {"model": model, "dialect": dialect, **settings})
    defaults, settings = split_defaults(given)
    found = targets.resolve(target, api_key, config, settings, has_strategy=strategy is not None)
    client = Client(found.backend, strategy=found.profile.strategy if strategy is None else strategy)
    client._defaults = merge_options(found.profile.defaults, defaults)
    client._config = config
    client._recipe = found.recipe
    client._owns_backend = found.backend is not target
    client._origin = found.profile
    return client


class Client:
    """What `connect` returns. Any number of calls can run on it at once, each with its own options."""

    def __init__(self, backend: Backend, *, strategy: specs.StrategySpec | None = None) -> None:
        self.backend = backend
        self.strategy = strategy
        self._defaults: Mapping[str, Any] = {}
        self._config: str | os.PathLike[str] | None = None
        self._recipe: targets.Recipe | None = None
        self._origin: Profile | None = None
        self._owns_backend = False
        self._workers = 1
        self._siblings: dict[str, Client] = {}
        self._running: set[asyncio.Task[Any]] = set()
        self._api: Any = None
        """What answers `openai()`, once that is called."""
        self._closed = False

    @property
    def strategy(self) -> specs.StrategySpec | None:
        """The strategy of a call that names none."""
        return self._spec

    @strategy.setter
    def strategy(self, spec: specs.StrategySpec | None) -> None:
        self._parts = specs.build(spec)  # once, since it may read and index a file
        self._spec = spec

    def __repr__(self) -> str:
        return f"Client({self.backend!r})"

    async def generate(self, prompt: PromptArgument = None, **keywords: Unpack[Keywords]) -> Result:
        """Draw `n` samples for a user's text or a list of OpenAI-style messages.

        The result's `fidelity` says where the samples do not follow the strategy exactly.

        Raises:
            ConfigError: If the prompt, the strategy or an option is wrong. Nothing has been sent.
            CapabilityError: If the backend cannot run the strategy or, with `strict`, not exactly.
            BackendError: If the backend fails. The error's `partial` has what was written until then.

        Example:
            >>> import asyncio
            >>> import forkpoint as fp
            >>> from forkpoint.testing import ToyBackend, ToyModel
            >>> llm = fp.connect(ToyBackend(ToyModel(lambda text: {"a": 0.9, "b": 0.1})))
            >>> ban = {"name": "ban", "phrases": ["a"], "whole_words": False}
            >>> result = asyncio.run(llm.generate("x", strategy=ban, max_tokens=3))
            >>> result.text, result.fidelity.exact
            ('bbb', True)
        """
        return await _finished(self._prepare(prompt, keywords)(None))

    def stream(self, prompt: PromptArgument = None, **keywords: Unpack[Keywords]) -> Stream:
        """Run a call as `generate` does, and yield its text as soon as no rewind can take that back.

        Example:
            >>> import asyncio
            >>> import forkpoint as fp
            >>> from forkpoint.testing import ToyBackend, ToyModel
            >>> async def main():
            ...     llm = fp.connect(ToyBackend(ToyModel.script("One", " two")))
            ...     async with llm.stream("Count.") as stream:
            ...         texts = [chunk.text async for chunk in stream]
            ...     return texts, stream.result.samples[0].finish_reason
            >>> asyncio.run(main())
            (['One', ' two'], 'stop')
        """
        return Stream(self._prepare(prompt, keywords))

    def batch(
        self,
        prompts: Iterable[PromptArgument | Sequence[int] | Mapping[str, Any]],
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        column: str | None = None,
        **keywords: Unpack[Keywords],
    ) -> AsyncGenerator[Outcome, None]:
        """An outcome for each prompt, as they finish. A row that fails does not stop the others.

        A dataset or a DataFrame is taken by its rows. Their prompts are in `column`, or else in the one
        that is named prompt or messages.

        Example:
            >>> import asyncio
            >>> import forkpoint as fp
            >>> from forkpoint.testing import ToyBackend, ToyModel
            >>> async def main():
            ...     llm = fp.connect(ToyBackend(ToyModel.script("Hi")))
            ...     return {done.row: done.result.text async for done in llm.batch(["a", "b"])}
            >>> asyncio.run(main()) == {0: "Hi", 1: "Hi"}
            True
        """
        attempts = self._attempts(prompts_of(prompts, column), keywords)
        return run_concurrently(attempts, checked("concurrency", concurrency, Count))

    async def choose(
        self, prompt: PromptArgument, options: Iterable[str], **keywords: Unpack[ChoiceKeywords]
    ) -> Choice:
        """Return the option that the model's reply would open with, and how likely each option is.

        The prompt should name the options, and ask for one alone. No strategy applies.

        Raises:
            ConfigError: If there are fewer than two options, or two are the same.
            CapabilityError: If the model names none of them or, with `strict`, the result is not exact.

        Example:
            >>> import forkpoint as fp
            >>> from forkpoint.testing import ToyBackend, ToyModel
            >>> model = ToyModel(lambda text: {"Yes": 0.6, " no": 0.2, "Hmm": 0.2})
            >>> with fp.connect_blocking(ToyBackend(model)) as llm:
            ...     result = llm.choose("Is this spam? Say yes or no.", ["yes", "no"])
            >>> result.choice, round(result.probabilities["yes"], 2), round(result.coverage, 2)
            ('yes', 0.75, 0.8)
        """
        for name in keywords.keys() - ChoiceKeywords.__optional_keys__:
            raise unknown_name_error("option of choose", name, ChoiceKeywords.__annotations__)
        if isinstance(options, str) or not isinstance(options, Iterable):
            raise ConfigError('options must be a list of texts, such as ["yes", "no"].')
        spellings = Spellings(checked("options", list(options), list[str]))
        settings = Options.parse(merge_options(self._defaults, keywords))
        work = functools.partial(choose, self.backend, settings.prompt(prompt), spellings, settings)
        return await _finished(self._start(work))

    def episode(self, messages: str | Iterable[Message], **keywords: Unpack[Keywords]) -> Episode:
        """Begin a conversation to train on. `keywords`, such as `tools`, are defaults for each of its turns.

        Example:
            >>> import forkpoint as fp
            >>> from forkpoint.testing import ToyBackend, ToyModel
            >>> with fp.connect_blocking(ToyBackend(ToyModel.script("Yes"))) as llm:
            ...     episode = llm.episode("Ready?")
            ...     first = episode.generate()
            ...     episode.add({"role": "user", "content": "Quite sure?"})
            ...     second = episode.generate()
            >>> (record,) = episode.to_experiences()
            >>> record.action_mask.tolist()  # Yes and its end, the user's two words, Yes and its end
            [True, True, False, False, True, True]
        """
        episode = Episode(self._turn, self.backend, messages, self._completed(keywords))
        self._prepare(episode.messages, keywords)  # a mistake in the options shows now
        return episode

    async def score(self, token_ids: Sequence[int] | NDArray[np.integer[Any]]) -> NDArray[np.float32]:
        """The raw logprob of each token but the first, given those before it."""
        given = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids  # an array or a tensor
        ids = checked("token_ids", given, list[Natural])
        return np.array(await self.backend.score(ids) if len(ids) > 1 else [], dtype=np.float32)

    def name_weights(self, name: str) -> None:
        """Name the model's present weights. The results and records of later calls carry that name.

        Example:
            >>> import forkpoint as fp
            >>> from forkpoint.testing import ToyBackend, ToyModel
            >>> with fp.connect_blocking(ToyBackend(ToyModel.script("Hi"))) as llm:
            ...     llm.name_weights("step-100")
            ...     llm.generate("x").to_experiences()[0].weights
            'step-100'
        """
        self.backend.name_weights(checked("name", name, Text))

    def openai(self) -> AsyncOpenAI:
        """A real `AsyncOpenAI` that this client answers, in this process.

        Example:
            >>> import asyncio
            >>> import forkpoint as fp
            >>> from forkpoint.testing import ToyBackend, ToyModel
            >>> client = fp.connect(ToyBackend(ToyModel.script("Hi"))).openai()
            >>> asyncio.run(client.responses.create(model="any", input="Greet me.")).output_text
            'Hi'
        """
        from forkpoint.openai_api import transport  # it is built on this module, and loads openai

        return transport.async_openai_client(self.http_client())

    def http_client(self) -> httpx2.AsyncClient:
        """The HTTP client beneath `openai()`, for frameworks that build their own."""
        from forkpoint.openai_api import transport

        return transport.async_http_client(self)

    def profile(self, name: str) -> Client:
        """A client for that profile, which closes with this one. Alike backends are shared."""
        if name not in self._profiles:
            raise unknown_name_error("profile", name, self._profiles)
        if name not in self._siblings:
            self._siblings[name] = self._sibling(self._profiles[name])
        return self._siblings[name]

    async def aclose(self) -> None:
        """Stop running calls and free the backend, unless it was passed in as an object."""
        self._closed = True
        for sibling in reversed(list(self._siblings.values())):  # those that share a backend before its owner
            await sibling.aclose()
        if running := [task for task in self._running if task.cancel()]:
            await asyncio.wait(running)
        if self._owns_backend:
            await self.backend.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @functools.cached_property
    def _profiles(self) -> Mapping[str, Profile]:
        """The profiles of the config file, as the file was when they were first asked for."""
        try:
            return load(self._config).profiles
        except ConfigError as error:
            if self._config:
                raise
            # This client was made without the file, which must not get in its way now.
            logging.getLogger("forkpoint").warning("No profiles are offered. %s", error)
            return {}

    def _share_backends(self, workers: int) -> None:
        """Make this client one of several, each in its own process, that share the backends' limits."""
        assert self._recipe is not None
        self._workers = workers
        self._recipe = self._recipe.for_one_of(workers)
        self.backend = self._recipe.build()

    def _sibling(self, profile: Profile) -> Client:
        is_own = profile == self._origin  # and so keeps what arguments and variables have changed in it
        if is_own and self._recipe:
            recipe = self._recipe
        else:
            recipe = targets.Recipe.of(profile).for_one_of(self._workers)
        clients = (self, *self._siblings.values())
        twin = next((client for client in clients if client._recipe == recipe), None)
        sibling = Client(twin.backend if twin else recipe.build(), strategy=profile.strategy)
        sibling._defaults = self._defaults if is_own else profile.defaults
        sibling._closed = self._closed
        sibling._recipe = recipe
        sibling._owns_backend = twin is None
        return sibling

    def _completed(self, keywords: Keywords) -> Keywords:
        """Add this client's defaults to the keywords, and build the strategy so that calls can share it."""
        values = merge_options({**self._defaults, "strategy": self._parts}, keywords)
        return cast(Keywords, {**values, "strategy": specs.build(values["strategy"])})

    def _attempts(self, prompts: Iterable[Any], keywords: Keywords) -> Iterator[Coroutine[Any, Any, Outcome]]:
        keywords = self._completed(keywords)
        self._prepare("A mistake in the options would otherwise fail every row.", keywords)
        return (attempt(self.generate, row, prompt, keywords) for row, prompt in enumerate(prompts))

    async def _turn(
        self, prompt: PromptArgument, keywords: Keywords, earlier: EarlierTurn | None = None
    ) -> Result:
        return await _finished(self._prepare(prompt, keywords, earlier, is_turn=True)(None))

    async def _count_tokens(self, prompt: PromptArgument = None, **keywords: Unpack[Keywords]) -> int:
        """The length of the rendered prompt. It is an estimate where only the server renders prompts."""
        values = merge_options(self._defaults, keywords)
        values.pop("strategy", None)
        options = Options.parse(values)
        ledger = Ledger.open(options, 1)
        cursor = await self.backend.open(options.prompt(prompt), ledger)
        return len(cursor.prompt_ids or ()) or ledger.prompt_length

    def _start(self, work: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Task[T]:
        """Start the work as a task, which is cancelled if the client closes."""
        if self._closed:
            raise Closed
        task = asyncio.create_task(work())
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def _prepare(
        self,
        given: PromptArgument,
        keywords: Keywords,
        earlier: EarlierTurn | None = None,
        is_turn: bool = False,
    ) -> Callable[[Emit | None], asyncio.Task[Result]]:
        """Check everything now, and return a function that starts the call.

        A turn of an episode is never delegated, since the next must go on from it on the same backend.
        """
        values = merge_options(self._defaults, keywords)
        spec = values.pop("strategy", self._parts)
        options = Options.parse(values)
        prompt = options.prompt(given)
        parts = specs.build(spec)
        strategy = specs.parse(parts, options.base_values)
        if not parts:
            prompt = replace(prompt, own_values=tuple(options.base_values))

        async def run(emit: Emit | None) -> Result:
            ledger = open_ledger(strategy, options)
            if isinstance(values.get("seed"), DefaultSeed):
                ledger.seeded = False
            if not is_turn:
                call = DelegatedCall(prompt, parts, options, has_length="max_tokens" in values)
                if result := await call.run(self.backend, ledger, emit):
                    return result
            try:
                rng = Rng(options.seed)
                return await generate(self.backend, prompt, strategy, options, ledger, rng, emit, earlier)
            except UnsupportedStrategyError as error:
                known = error.capabilities  # it may hold claims that the refused strategy did not check
                with suppress(BackendError, TimeoutError):
                    async with asyncio.timeout_at(ledger.deadline):
                        known = await self.backend.capabilities_for(prompt, Needs(ranks=1, prefill=True))
                runnable = _runnable_instead(strategy, known)
                error.args = (f"{error} These strategies do run here: {', '.join(runnable)}.",)
                raise

        async def run_traced(emit: Emit | None) -> Result:
            with telemetry.span("chat", is_parent=True) as span:
                if span is None:
                    return await run(emit)
                try:
                    result = await run(emit)
                finally:  # by now the backend knows its model's name
                    telemetry.describe_call(span, self.backend, prompt, options, specs.title(strategy))
                telemetry.describe_result(span, result)
                return result

        return lambda emit: self._start(functools.partial(run_traced, emit))


async def _finished(task: asyncio.Task[T]) -> T:
    try:
        return await task
    except asyncio.CancelledError:
        caller = asyncio.current_task()
        if caller and not caller.cancelling():
            raise Closed from None
        raise


def _runnable_instead(refused: Strategy, capabilities: Capabilities) -> list[str]:
    """The strategies to recommend. `greedy` is not one of them on a model that takes no temperature."""
    return [
        name
        for name, strategy in specs.with_defaults()
        if name != refused.search.name
        and strategy.runs_on(capabilities)
        and "temperature" not in plan_rules(strategy.rules, capabilities).ignored_settings
    ]
