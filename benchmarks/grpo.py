"""TRL's GRPOTrainer on SmolLM2-135M, with its own generation and with Forkpoint's rollouts.

    python -m benchmarks.grpo [STEPS]

The reward is 1 for a reply that ends within 16 tokens, where the model would rather go on. With 0 steps, it
only times the rollouts.
"""

import os
import statistics
import sys
import tempfile
import time
import warnings

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"

from datasets import Dataset
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.common import hardware, report, verdict
from forkpoint.trl import Rollouts
from tests.support.real_servers import MODEL

GROUP = 8
END_ID = 2
CONTENDERS = {"TRL's own": None, "sample": "sample", "diverse": ["diverse", "sample"]}


def questions():
    things = ("fruit", "colour", "river", "tree", "planet", "bird", "city", "metal", "sport", "flower")
    return Dataset.from_list(
        [{"prompt": [{"role": "user", "content": f"Name a {thing}."}]} for thing in things]
    )


def is_brief(completion_ids, **_):
    return [float(ids[-1] == END_ID) for ids in completion_ids]


def trainer_with(strategy, folder, steps, tokens):
    config = GRPOConfig(
        folder,
        max_steps=steps,
        per_device_train_batch_size=2 * GROUP,
        num_generations=GROUP,
        max_completion_length=tokens,
        learning_rate=2e-5,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
    )
    rollouts = Rollouts(strategy) if strategy else None
    trainer = GRPOTrainer(MODEL, is_brief, config, questions(), rollout_func=rollouts)
    trainer.remove_callback(PrinterCallback)
    return trainer


def rollout_rates(folder):
    """Tokens a second for 2 groups of up to 32 tokens. The contenders take turns."""
    trainers = {name: trainer_with(strategy, folder, 1, 32) for name, strategy in CONTENDERS.items()}
    prompts = [row["prompt"] for row in questions().select(range(2)) for _ in range(GROUP)]
    rates = {name: [] for name in trainers}
    for _ in range(4):
        for name, trainer in trainers.items():
            trainer.model.train()
            trainer.model.model.norm.weight.data *= 1.0001  # as after a step, so that the check runs in full
            started = time.perf_counter()
            completions = trainer._generate(prompts)[1]
            rates[name].append(sum(map(len, completions)) / (time.perf_counter() - started))
    return {name: statistics.median(taken[1:]) for name, taken in rates.items()}


def learning(strategy, folder, steps):
    trainer = trainer_with(strategy, folder, steps, tokens=16)
    trainer.train()
    log = [entry for entry in trainer.state.log_history if "reward" in entry]
    third = max(1, steps // 3)
    return [
        f"{statistics.fmean(entry['reward'] for entry in log[:third]):.2f}",
        f"{statistics.fmean(entry['reward'] for entry in log[-third:]):.2f}",
        f"{statistics.fmean(entry['frac_reward_zero_std'] for entry in log):.0%}",
    ]


def main(steps):
    warnings.filterwarnings("ignore", "These rollouts")
    rows = [["", "reward, first third", "last third", "groups of equal rewards", "tokens/s", ""]]
    with tempfile.TemporaryDirectory() as folder:
        rates = rollout_rates(folder)
        for name, strategy in CONTENDERS.items():
            ratio = rates[name] / rates["TRL's own"]
            speed = f"{ratio:.2f}, {verdict(ratio, least=1.5)}" if strategy else ""
            rows.append(
                [name, *(learning(strategy, folder, steps) if steps else "---"), f"{rates[name]:.0f}", speed]
            )
    report(hardware(), rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 8)
