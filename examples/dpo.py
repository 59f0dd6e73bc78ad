"""Train banned words out of a model with TRL's DPO. Needs the `local` extra, and: pip install trl."""

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

import forkpoint as fp
from forkpoint.backends.local import LocalBackend
from forkpoint.strategies import Ban

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BAN = Ban(phrases=["beautiful", "gentle", "vast", "serene", "vibrant", "peaceful"])
TRAINING = ["Describe a meadow.", "Describe the ocean.", "Describe a sunset."]
HELD_OUT = ["Describe a forest.", "Describe a lake."]


def draw(llm: fp.BlockingClient, prompts: list[str], strategy: fp.StrategySpec) -> list[fp.Result]:
    outcomes = llm.batch(prompts, strategy=strategy, n=4, max_tokens=16, top_k=10, seed=0)
    return [outcome.result for outcome in outcomes if outcome.result]


def count_banned(llm: fp.BlockingClient) -> int:
    """How many replies have a banned word when no rule is at work."""
    results = draw(llm, HELD_OUT, "sample")
    return sum(BAN.objects_to(sample.text) for result in results for sample in result.samples)


with fp.connect_blocking(f"local:{MODEL}") as llm:
    before = count_banned(llm)
    rows = [row for result in draw(llm, TRAINING, BAN) for row in result.to_preferences()]

config = DPOConfig(
    "dpo-output", num_train_epochs=1, learning_rate=1e-5, use_cpu=True, bf16=False, save_strategy="no"
)
trainer = DPOTrainer(MODEL, args=config, train_dataset=Dataset.from_list(rows))
trainer.train()

with fp.connect_blocking(LocalBackend(trainer.model.eval(), trainer.processing_class)) as llm:
    print(f"{len(rows)} pairs. Replies with a banned word: {before} before, and {count_banned(llm)} after.")
