"""TRL's GRPO on groups whose samples all open differently. Needs the `local` extra, and: pip install trl."""

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from forkpoint.trl import Rollouts

ANSWERS = {"What is 3 + 4?": "7", "What is the capital of Italy?": "Rome"}


def is_right(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    return [float(right in turn["content"]) for (turn,), right in zip(completions, answer, strict=True)]


rows = [{"prompt": [{"role": "user", "content": text}], "answer": answer} for text, answer in ANSWERS.items()]
config = GRPOConfig(
    "grpo-output",
    max_steps=1,
    num_generations=4,
    max_completion_length=10,
    use_cpu=True,
    bf16=False,
    save_strategy="no",
    logging_steps=1,
)
trainer = GRPOTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    is_right,
    config,
    Dataset.from_list(rows),
    rollout_func=Rollouts(["diverse", "sample"]),
)
trainer.train()
