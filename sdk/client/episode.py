"""A conversation of several turns that keeps the ids as they were sampled, for training."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import numbers
import operator
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, Unpack, cast

from forkpoint.client.fanout import row_seed
from forkpoint.client.keywords import Keywords, merge_options
from forkpoint.client.loop_thread import LoopThread
from forkpoint.client.scoring import with_all_logprobs
from forkpoint.core.contracts.backend import Backend
from forkpoint.core.errors import ConfigError
from forkpoint.core.request.options import Options
from forkpoint.core.request.prompt import Message, Prompt, checked_message, parse_messages
from forkpoint.core.results.experience import Experience
from forkpoint.core.results.result import Result
from forkpoint.core.results.turns import join_turns
from forkpoint.core.search.next_turn_ids import EarlierTurn, with_earlier_tools

Call = Callable[[list[Message], Keywords, EarlierTurn | None], Awaitable[Result]]


class _PastTurn(NamedTuple):
    """A turn with only what its prompt adds to the one before. Whole prompts would grow with the square."""

    result: Result
    index_of_sample: int
    shared_ids: int
    shared_characters: int

    @classmethod
    def of(cls, turn: EarlierTurn, before: Result | None) -> _PastTurn:
        ids = turn.result.prompt_ids
        text = turn.result.prompt_text
        shared_ids = _shared_length(ids, before.prompt_ids if before else None)
        shared_characters = _shared_length(text, before.prompt_text if before else None)
        added = dataclasses.replace(
            turn.result, prompt_ids=ids and ids[shared_ids:], prompt_text=text and text[shared_characters:]
        )
        return cls(added, turn.index, shared_ids, shared_characters)

    def restored(self, before: Result | None) -> Result:
        result = self.result
        if before and before.prompt_ids and result.prompt_ids is not None:
            result = dataclasses.replace(
                result, prompt_ids=before.prompt_ids[: self.shared_ids] + result.prompt_ids
            )
        if before and before.prompt_text and result.prompt_text is not None:
            text = before.prompt_text[: self.shared_characters] + result.prompt_text
            result = dataclasses.replace(result, prompt_text=text)
        return result


class Episode:
    """What `llm.episode` returns. It takes one turn at a time; `fork` it to take several at once."""

    def __init__(
        self, call: Call, backend: Backend, messages: str | Iterable[Message], defaults: Keywords
    ) -> None:
        self._call = call
        self._backend = backend
        self._defaults: dict[str, Any] = dict(defaults)
        self._seed = self._defaults.pop("seed", None)
        self._forks = 0
        self._earlier: list[_PastTurn] = []
        self._before_latest: Result | None = None
        self._latest: EarlierTurn | None = None
        self._is_generating = False
        checked, begun = parse_messages(messages)
        self._messages = copy.deepcopy([*checked, begun] if begun and begun["content"] else checked)
        self._answered = 0
        """How many messages there were once the latest turn had been added."""

    @property
    def messages(self) -> list[Message]:
        """A copy of the conversation so far, with the model's turns."""
        return copy.deepcopy(self._messages)

    @property
    def results(self) -> list[Result]:
        """The result of each turn, with its usage and fidelity."""
        return [result for result, _ in self._turns()]

    async def generate(self, **keywords: Unpack[Keywords]) -> Result:
        """Write the model's next turn, with the options of `llm.generate`, and keep its first sample.

        A call that fails leaves the episode as it was.

        Raises:
            ConfigError: If nothing has been added since the last turn, or another is being written.
        """
        self._require_idle()
        if len(self._messages) == self._answered:
            raise ConfigError(
                "The episode ends with the model's turn. Add a tool's or a user's message first."
            )
        earlier = self._latest
        turn = len(self._earlier) + 1 if earlier else 0
        seed = None if self._seed is None else row_seed(self._seed, turn)
        values = merge_options({**self._defaults, "seed": seed}, keywords)
        if earlier:
            values.setdefault("n", 1)  # a search's own default would be paid for, and thrown away
        self._is_generating = True
        try:
            result = await self._call(self._messages, cast(Keywords, values), earlier)
            result = await with_all_logprobs(result, self._backend)
        finally:
            self._is_generating = False

        prompt = _prompt_of(self._messages, values)
        so_far = earlier.ids if earlier else None
        if earlier and so_far and (result.prompt_ids or ())[: len(so_far)] == so_far:
            prompt = with_earlier_tools(prompt, earlier)
        if _ends_with_prefill(self._messages):
            self._messages.pop()
        if earlier:
            self._earlier.append(_PastTurn.of(earlier, self._before_latest))
            self._before_latest = earlier.result
        self._keep(EarlierTurn(prompt, result))
        return result

    def add(self, message: str | Message) -> None:
        """Add a tool's or a user's message. Text is a user's, and a final assistant message is a prefill."""
        self._require_idle()
        given = {"role": "user", "content": message} if isinstance(message, str) else message
        self._messages.append(copy.deepcopy(checked_message(given, "The message")))

    def fork(self, sample: int | None = None) -> Self:
        """An independent episode with the same turns.

        With `sample`, it goes on from that sample of the latest result, and has no message added after it.
        """
        fork = copy.copy(self)
        fork._messages = self._messages.copy()
        fork._earlier = self._earlier.copy()
        fork._is_generating = False
        fork._forks = 0
        if sample is not None:
            count = len(self._latest.result.samples) if self._latest else 0
            if not isinstance(sample, numbers.Integral):
                raise ConfigError(
                    f"fork takes the index of a sample, such as 1, and not a {type(sample).__name__}."
                )
            if self._latest is None or sample not in range(count):
                raise ConfigError(
                    f"There is no sample {sample}: the latest turn has {count}. Set n for more."
                )
            del fork._messages[self._answered - 1 :]
            fork._keep(dataclasses.replace(self._latest, index=sample))
        self._forks += 1
        if self._seed is not None:  # or forks would be copies
            fork._seed = row_seed(self._seed, -self._forks)
        return fork

    def to_experiences(self) -> list[Experience]:
        """Return the episode's training records, in which only the model's own tokens are trained on.

        A turn begins a new record where its prompt does not go on from the ids before it, as when the
        template drops earlier thinking, or where the weights have changed.

        Raises:
            CapabilityError: If the backend gives no token ids or no logprobs.
        """
        return join_turns(itertools.starmap(_record_of, self._turns()))

    def _turns(self) -> Iterator[tuple[Result, int]]:
        """Yield each turn's result, and the index of the sample that the episode continued from."""
        before = None
        for turn in self._earlier:
            before = turn.restored(before)
            yield before, turn.index_of_sample
        if self._latest:
            yield self._latest.result, self._latest.index

    def _keep(self, turn: EarlierTurn) -> None:
        message = turn.sample.to_message()
        if not turn.sample.reasoning:  # which follows only a prefill that opens thinking
            message["content"] = turn.prompt.prefill + turn.sample.text or message["content"]
        self._latest = turn
        self._messages.append(message)
        self._answered = len(self._messages)

    def _require_idle(self) -> None:
        if self._is_generating:
            raise ConfigError("This episode is writing a turn. Wait for it, or fork the episode.")


class BlockingEpisode:
    """The calls of `Episode`, without `await`."""

    def __init__(self, thread: LoopThread, episode: Episode) -> None:
        self._thread = thread
        self._episode = episode

    @property
    def messages(self) -> list[Message]:
        return self._episode.messages

    @property
    def results(self) -> list[Result]:
        return self._episode.results

    def generate(self, **keywords: Unpack[Keywords]) -> Result:
        return self._thread.wait(self._episode.generate(**keywords))

    def add(self, message: str | Message) -> None:
        self._episode.add(message)

    def fork(self, sample: int | None = None) -> BlockingEpisode:
        return BlockingEpisode(self._thread, self._episode.fork(sample))

    def to_experiences(self) -> list[Experience]:
        return self._episode.to_experiences()


def _shared_length(first: Sequence[object] | None, second: Sequence[object] | None) -> int:
    pairs = zip(first or (), second or (), strict=False)
    return sum(itertools.takewhile(bool, itertools.starmap(operator.eq, pairs)))


def _record_of(result: Result, index: int) -> Experience:
    (record,) = dataclasses.replace(result, samples=(result.samples[index],)).to_experiences()
    return dataclasses.replace(record, parent=None, fork_position=0)


def _ends_with_prefill(messages: list[Message]) -> bool:
    return messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


def _prompt_of(messages: list[Message], values: dict[str, Any]) -> Prompt:
    return Options.parse({name: value for name, value in values.items() if name != "strategy"}).prompt(
        messages
    )
