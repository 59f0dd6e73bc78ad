"""The real GRPOTrainer, on a tiny model."""

import warnings

import datasets
import peft
import pytest
import torch
import trl

import forkpoint as fp
from forkpoint.backends.local import LocalBackend
from forkpoint.trl import Rollouts
from tests.support.helpers import Insert
from tests.support.tiny_models import byte_tokenizer, fresh_logprobs, tiny_model

TEMPLATE = "{% for message in messages %}{{ message.content }}|{% endfor %}>"
CHATS = [[{"role": "user", "content": text}] for text in ("One", "Two", "Three", "Four")]


@pytest.fixture(autouse=True)
def _quiet(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


def trainer_for(rollouts, prompts=CHATS, peft_config=None, **settings):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    defaults = {
        "per_device_train_batch_size": 8,
        "num_generations": 4,
        "max_completion_length": 6,
        "bf16": False,
    }
    config = trl.GRPOConfig(
        "out",
        max_steps=2,
        learning_rate=0.02,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        **defaults | settings,
    )
    return trl.GRPOTrainer(
        tiny_model(),
        lambda completion_ids, **_: [sum(ids) / 256 for ids in completion_ids],
        config,
        datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=tokenizer,
        peft_config=peft_config,
        rollout_func=rollouts,
    )


def error_of(rows, model):
    """The largest among behaviour logprobs that should be the model's own."""
    errors = []
    for prompt, completion, logprobs in zip(
        rows["prompt_ids"], rows["completion_ids"], rows["logprobs"], strict=True
    ):
        ids = prompt + completion
        expected = fresh_logprobs(model, ids)[range(len(prompt) - 1, len(ids) - 1), completion]
        errors.append(float((expected - torch.tensor(logprobs)).abs().max()))
    return max(errors)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, 1e-3),
        ({"bf16": True}, 0.3),
        ({"peft_config": peft.LoraConfig(target_modules="all-linear")}, 1e-3),
    ],
    ids=["float32", "bf16", "lora"],
)
def test_two_steps_sample_from_the_model_as_it_is_trained(settings, tolerance, caplog):
    rollouts = Rollouts()
    errors = []
    probes = []

    def checked(prompts, trainer):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "These rollouts")
            rows = rollouts(prompts, trainer)
        assert rows["prompt_ids"] == trainer._tokenize_prompts(prompts)[0]
        errors.append(error_of(rows, trainer.model))
        probes.append(fresh_logprobs(trainer.model, [1, 2, 3]))
        return rows

    trainer_for(checked, **settings).train()
    rollouts.close()
    assert len(errors) == 2
    assert max(errors) < tolerance
    assert (probes[0] - probes[1]).abs().max() > 0.3
    assert "batched path" not in caplog.text


def test_steered_rollouts_train_with_one_warning_and_no_made_up_logprob():
    rollouts = Rollouts(["diverse", Insert("!", at=2)])
    seen = []

    def kept(prompts, trainer):
        seen.append(rollouts(prompts, trainer))
        return seen[-1]

    with pytest.warns(UserWarning, match="as if the policy had drawn them") as caught:
        trainer_for(kept, ["Once", "Twice"] * 2).train()
    assert sum("These rollouts" in str(warning.message) for warning in caught) == 1
    rows = seen[0]
    assert len({ids[0] for ids in rows["completion_ids"][:4]}) == 4
    assert {logprobs[0] for logprobs in rows["logprobs"]} == {None}
    masked = [
        id
        for pair in zip(rows["completion_ids"], rows["env_mask"], strict=True)
        for id, is_trained in zip(*pair, strict=True)
        if not is_trained
    ]
    assert set(masked) == set(byte_tokenizer().encode("!"))


@pytest.mark.filterwarnings("ignore:These rollouts")
@pytest.mark.parametrize(
    "name", ["entropy", "best_of", "cot", "deepconf", "diverse", "power", "tree", "vote"]
)
def test_a_search_fills_its_groups(name):
    rollouts = Rollouts(name)
    rows = rollouts([CHATS[0]] * 8 + [CHATS[1]] * 2, trainer_for(rollouts))
    rollouts.close()
    assert {len(column) for column in rows.values()} == {10}
    assert [len(ids) for ids in rows["prompt_ids"]] == [5] * 10


def test_the_trainers_temperature_is_used_and_each_call_draws_anew():
    rollouts = Rollouts()
    trainer = trainer_for(rollouts, temperature=0.5)
    first, second = (rollouts([CHATS[0]] * 4, trainer) for _ in range(2))
    assert first["completion_ids"] != second["completion_ids"]
    tempered = (fresh_logprobs(trainer.model, first["prompt_ids"][0])[-1] / 0.5).log_softmax(-1)
    assert first["logprobs"][0][0] == pytest.approx(float(tempered[first["completion_ids"][0][0]]), abs=1e-3)


def test_another_backend_is_warned_of_and_must_have_the_trainers_tokens(llama_url):
    with fp.connect_blocking(LocalBackend(tiny_model(), byte_tokenizer())) as llm:
        rollouts = Rollouts(backend=llm)
        trainer = trainer_for(rollouts)
        with pytest.warns(UserWarning, match="weights that TRL does not update"):
            assert error_of(rollouts(CHATS[:1] * 4, trainer), trainer.model) < 1e-3
    rollouts = Rollouts(backend=llama_url)
    with pytest.warns(UserWarning, match="These"), pytest.raises(fp.ConfigError, match="trainer's tokenizer"):
        rollouts(CHATS[:1] * 4, trainer)
    rollouts.close()


def test_settings_that_it_would_not_apply_are_refused():
    with pytest.raises(fp.ConfigError, match="repetition_penalty"):
        Rollouts()(CHATS, trainer_for(None, repetition_penalty=1.2))
