"""Rollouts for TRL's `GRPOTrainer`, from any strategy. This module does not import TRL."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from typing import Any, cast

from forkpoint.backends.local import LocalBackend
from forkpoint.client import specs
from forkpoint.client.blocking import BlockingClient, connect_blocking
from forkpoint.client.fanout import row_seed
from forkpoint.client.keywords import Keywords
from forkpoint.client.targets import Target
from forkpoint.core.errors import ConfigError
from forkpoint.core.plan.rules import plan_rules
from forkpoint.core.request.options import BASE_VALUES
from forkpoint.core.request.prompt import is_media
from forkpoint.core.results.experience import Experience
from forkpoint.core.results.result import Result
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling
from forkpoint.core.search.search import Independent

__all__ = ["Rollouts", "to_rollouts"]


class Rollouts:
    """The `rollout_func` of a `GRPOTrainer`. Each of its groups is one call, so a search sees it whole.

    Args:
        strategy: As for `generate`.
        backend: A client, or anything that `connect` takes. By default, the model in training.
        keywords: Options of `generate`. The length and the sampler settings default to the trainer's.

    Example:
        >>> from forkpoint.trl import Rollouts
        >>> arguments = {"rollout_func": Rollouts(["diverse", "sample"])}  # for GRPOTrainer
    """

    def __init__(
        self,
        strategy: specs.StrategySpec | None = None,
        *,
        backend: BlockingClient | Target = None,
        **keywords: Any,
    ) -> None:
        if "n" in keywords:
            raise ConfigError("The trainer sets n. Use GRPOConfig's num_generations.")
        self._parts = None if strategy is None else specs.build(strategy)
        self._keywords = keywords
        self._is_given_client = isinstance(backend, BlockingClient)
        self._llm: BlockingClient | None = None
        if backend is not None:
            self._llm = backend if isinstance(backend, BlockingClient) else connect_blocking(backend)
        self._samples_trained_model = backend is None
        self._calls = itertools.count()
        self._has_warned = False

    def __call__(self, prompts: Sequence[Any], trainer: Any) -> dict[str, list[Any]]:
        """A row for each of `prompts`, in which the trainer has repeated each prompt for its group."""
        _refuse_unsupported(trainer)
        llm = self._client(trainer)
        keywords = self._keywords_for(trainer, llm)
        self._warn_if_off_policy(trainer, keywords)

        group_size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        groups = _groups([_token_ids(prompt, trainer) for prompt in prompts], group_size)
        results: dict[int, Result] = {}
        for size in {size for _, size in groups}:  # one, unless a group is shared between processes
            rows = [row for row, group in enumerate(groups) if group[1] == size]
            seed = row_seed(keywords["seed"], size)
            options = cast(Keywords, {**keywords, "n": size, "seed": seed})
            for outcome in llm.batch([groups[row][0] for row in rows], concurrency=len(rows), **options):
                if outcome.result is None:
                    raise outcome.error or AssertionError
                _check(outcome.result, size, _tokenizer(trainer))
                results[rows[outcome.row]] = outcome.result
        records = [record for row in sorted(results) for record in results[row].to_experiences()]
        return to_rollouts(records, _tokenizer(trainer).eos_token_id)

    def close(self) -> None:
        """Free the cache and the connections, unless the client was passed in."""
        if self._llm and not self._is_given_client:
            self._llm.close()

    def _client(self, trainer: Any) -> BlockingClient:
        if self._llm is None:
            if trainer.is_fsdp_enabled or _is_zero_3(trainer):
                raise ConfigError(
                    "This trainer shards the model, so no process can sample from it alone. Give Rollouts an "
                    "endpoint as its backend, or train without FSDP and ZeRO-3."
                )
            model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
            self._llm = connect_blocking(LocalBackend(model, _tokenizer(trainer)))
            self._llm._client._owns_backend = True
        if self._samples_trained_model:
            self._llm.name_weights(f"step-{trainer.state.global_step}")
        return self._llm

    def _keywords_for(self, trainer: Any, llm: BlockingClient) -> dict[str, Any]:
        config = trainer.args
        keywords = {"strategy": self._parts or llm._client._parts, "max_tokens": config.max_completion_length}
        # At its neutral value, a setting leaves the strategy its own.
        for name in BASE_VALUES:
            if getattr(config, name, None) not in (None, getattr(NEUTRAL, name)):
                keywords[name] = getattr(config, name)
        keywords |= self._keywords

        seed = keywords.get("seed", config.seed)
        for part in (trainer.accelerator.process_index, trainer.state.global_step, next(self._calls)):
            seed = row_seed(seed, part)
        return {**keywords, "seed": seed}

    def _warn_if_off_policy(self, trainer: Any, keywords: dict[str, Any]) -> None:
        if self._has_warned or (trainer.use_vllm and trainer.vllm_importance_sampling_correction):
            return
        base_values = {name: keywords[name] for name in BASE_VALUES if keywords.get(name) is not None}
        strategy = specs.parse(keywords["strategy"], base_values)
        policy = Sampling(temperature=trainer.args.temperature)
        plan = plan_rules(strategy.rules)
        is_plain = (
            isinstance(strategy.search, Independent) and plan.native == policy and plan.only_samples(policy)
        )
        if is_plain and self._samples_trained_model:
            return
        self._has_warned = True
        source = (
            f"are drawn by {specs.title(strategy)}"
            if not is_plain
            else "come from weights that TRL does not update"
        )
        warnings.warn(
            f"These rollouts {source}, and will be trained on as if the policy had drawn them: TRL corrects "
            "for importance only with use_vllm=True. GRPOConfig's off_policy_mask_threshold does use their "
            "behaviour logprobs.",
            stacklevel=3,
        )


def to_rollouts(records: Sequence[Experience], end_id: int = 0) -> dict[str, list[Any]]:
    """What a `rollout_func` returns, with a row for each record, such as an episode's.

    TRL cannot take an empty completion, so one gets a masked `end_id`.
    """
    rows: dict[str, list[Any]] = {"prompt_ids": [], "completion_ids": [], "logprobs": [], "env_mask": []}
    for record in records:
        known = zip(record.behavior_logprobs.tolist(), record.behavior_mask, strict=True)
        rows["prompt_ids"].append(record.tokens[: record.prompt_length].tolist())
        rows["completion_ids"].append(record.tokens[record.prompt_length :].tolist() or [end_id])
        rows["logprobs"].append([logprob if is_known else None for logprob, is_known in known] or [None])
        rows["env_mask"].append(record.action_mask.astype(int).tolist() or [0])
    return rows


def _refuse_unsupported(trainer: Any) -> None:
    if trainer.tools or trainer.environment_factories:
        raise ConfigError(
            "With tools, TRL would write the later turns by itself. Play them with llm.episode in a "
            "rollout_func of your own, and return to_rollouts of the records."
        )
    if trainer.args.generation_kwargs or trainer.args.repetition_penalty != 1:
        raise ConfigError(
            "GRPOConfig's generation_kwargs and repetition_penalty are for TRL's own generation. Leave them "
            "out, and give Rollouts a strategy such as {'name': 'sample', 'repetition_penalty': 1.1}."
        )


def _tokenizer(trainer: Any) -> Any:
    return getattr(trainer.processing_class, "tokenizer", trainer.processing_class)


def _is_zero_3(trainer: Any) -> bool:
    plugin = trainer.accelerator.state.deepspeed_plugin
    return plugin is not None and plugin.zero_stage == 3


def _token_ids(prompt: Any, trainer: Any) -> list[int]:
    """Tokenize a prompt as the trainer would, whatever template an endpoint has."""
    tokenizer = _tokenizer(trainer)
    if isinstance(prompt, str):
        return list(tokenizer(prompt)["input_ids"])
    if any(
        is_media(part)
        for message in prompt
        if isinstance(message["content"], list)
        for part in message["content"]
    ):
        raise ConfigError(
            "These prompts have images, and a record holds only text. Use TRL's own generation."
        )
    switches = {"chat_template": trainer.chat_template, **trainer.chat_template_kwargs}
    return list(
        tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False, **switches)
    )


def _groups(prompts: Sequence[list[int]], size: int) -> list[tuple[list[int], int]]:
    """Group equal prompts in a row, and return each with its count, which is at most `size`."""
    groups = []
    for prompt, run in itertools.groupby(prompts):
        count = len(list(run))
        groups += [(prompt, min(size, count - start)) for start in range(0, count, size)]
    return groups


def _check(result: Result, size: int, tokenizer: Any) -> None:
    if len(result.samples) != size:
        raise ConfigError(
            f"The strategy gave {len(result.samples)} samples for a group of {size}. Change its settings, or "
            "num_generations, so that they agree."
        )
    words = (token for token in result.samples[0].tokens if token.bytes.strip().isalnum())
    for token in itertools.islice(words, 8):
        if token.id is not None and tokenizer.decode([token.id]).strip() != token.bytes.decode().strip():
            raise ConfigError(
                f"The backend's token {token.id} is {token.bytes.decode()!r}, and the trainer's is another. "
                "Serve a model with the trainer's tokenizer."
            )
