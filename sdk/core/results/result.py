"""What a call returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from forkpoint.core.fidelity import Fidelity
from forkpoint.core.results import completion, experience, preferences
from forkpoint.core.results.experience import Experience
from forkpoint.core.results.sample import Sample
from forkpoint.core.results.trace import Trace
from forkpoint.core.results.usage import Usage
from forkpoint.core.sampling.distribution import Sampling
from forkpoint.core.sampling.step import ALL

if TYPE_CHECKING:
    from openai.types.chat import ChatCompletion


@dataclass(frozen=True, slots=True)
class Result:
    samples: tuple[Sample, ...]
    usage: Usage
    fidelity: Fidelity
    model: str
    prompt_text: str | None = field(default=None, repr=False)
    """The prompt with the chat template and the prefill, if the backend knows that text."""
    prompt_ids: tuple[int, ...] | None = field(default=None, repr=False)
    prompt_length: int = field(default=0, repr=False)
    weights: str | None = None
    """The name of the weights, if they have been named, swapped or seen to change."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """What the search found on the way, such as the count of a vote."""
    trace: Trace | None = field(default=None, repr=False, compare=False)
    has_logprobs: bool = field(default=True, repr=False)
    """False if the call switched logprobs off."""
    has_sampling_masks: bool = field(default=False, repr=False)
    sampling: Sampling | None = field(default=None, repr=False)
    """The temperature, cuts and penalties of the call. None if its rules reshape in other ways."""
    weight_versions: tuple[str, ...] = field(default=(), repr=False)
    """The versions of the weights that wrote it, where the server names them."""

    @property
    def text(self) -> str:
        """The text of the first sample, which is the best one if a search ranks the samples."""
        return self.samples[0].text

    def to_chat_completion(self, *, token_ids: bool = False) -> ChatCompletion:
        """Return a completion with a choice for each sample. `token_ids` adds the prompt's and choices' ids.

        Example:
            >>> import forkpoint as fp
            >>> from forkpoint.testing import ToyBackend, ToyModel
            >>> with fp.connect_blocking(ToyBackend(ToyModel.script("Hi", "!"))) as llm:
            ...     llm.generate("x").to_chat_completion().choices[0].message.content
            'Hi!'
        """
        from openai.types.chat import ChatCompletion

        return ChatCompletion.model_validate(chat_completion(self, ALL, token_ids))

    def to_experiences(self) -> list[Experience]:
        """Return a training record for each sample. Raises `CapabilityError` without ids or logprobs.

        Example:
            >>> import forkpoint as fp
            >>> from forkpoint.testing import ToyBackend, ToyModel
            >>> with fp.connect_blocking(ToyBackend(ToyModel.script("Hi", "!"))) as llm:
            ...     (record,) = llm.generate("Greet me").to_experiences()
            >>> record.prompt_length, record.action_mask.tolist()  # the last is end-of-text
            (2, [True, True, True])
        """
        source = experience.Source(
            prompt_ids=self.prompt_ids,
            prompt_text=self.prompt_text,
            weights=self.weights or self.model,
            weight_versions=self.weight_versions,
            has_logprobs=self.has_logprobs,
            has_sampling_masks=self.has_sampling_masks,
            sampling=self.sampling,
            fidelity=self.fidelity,
        )
        return experience.to_experiences(self.samples, source)

    def to_preferences(self) -> list[dict[str, Any]]:
        """A row for each rejection that other text has replaced, as DPO and FTPO trainers read them.

        Example:
            >>> import forkpoint as fp
            >>> from forkpoint.testing import END, ToyBackend, ToyModel
            >>> model = ToyModel(lambda text: {END: 1} if text else {" delve": 0.9, " dig": 0.1})
            >>> with fp.connect_blocking(ToyBackend(model)) as llm:
            ...     result = llm.generate("Let us", strategy=[{"name": "ban", "phrases": "delve"}, "greedy"])
            >>> [(row["prompt"], row["chosen"], row["rejected"]) for row in result.to_preferences()]
            [('Let us', ' dig', ' delve')]
        """
        return [
            row
            for sample in self.samples
            for row in preferences.to_preferences(self.prompt_text, sample.sampled_text, sample.rejections)
        ]


def chat_completion(result: Result, top_logprobs: int | None, token_ids: bool = False) -> dict[str, Any]:
    """The result as OpenAI's Chat Completions would send it. With `top_logprobs` None it has no logprobs."""
    choices = [completion.choice(index, sample, top_logprobs) for index, sample in enumerate(result.samples)]
    body = {
        **completion.heading("chat.completion", result.model),
        "choices": choices,
        "usage": completion.usage(result.prompt_length, result.usage),
    }
    if token_ids:
        for choice, sample in zip(choices, result.samples, strict=True):
            body["prompt_token_ids"], choice["token_ids"] = experience.sampled_ids(result.prompt_ids, sample)
    return body | completion.extra_field(result.usage, result.fidelity, result.details)
