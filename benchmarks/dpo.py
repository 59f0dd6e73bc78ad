"""Whether DPO on a ban's rejections takes the banned phrases out of the model.

    python -m benchmarks.dpo FILE

The file is a ban list. The pairs come from some topics, and the phrases are counted on others, without a ban.
"""

import statistics
import sys
import tempfile

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

import forkpoint as fp
from benchmarks.common import hardware, report
from benchmarks.gsm8k import gain
from forkpoint.backends.local import LocalBackend
from forkpoint.strategies import Ban
from tests.support.real_servers import MODEL

TRAINING = "lighthouse library village harbour garden desert castle market river cave island train".split()  # noqa: SIM905
HELD_OUT = "forest bridge storm tavern glacier orchard temple valley workshop beach city farm".split()  # noqa: SIM905
SAMPLING = {"max_tokens": 48, "temperature": 0.8, "top_k": 20, "seed": 0}
PAIRS = 160


def draw(llm, topics, **options):
    prompts = [f"Write a vivid story about a {topic}." for topic in topics]
    outcomes = sorted(llm.batch(prompts, **SAMPLING, **options), key=lambda outcome: outcome.row)
    return [outcome.result for outcome in outcomes]


def held_out_samples(llm):
    return [sample for result in draw(llm, HELD_OUT, n=12) for sample in result.samples]


def main(file):
    ban = Ban(file=file)
    with fp.connect_blocking(f"local:{MODEL}") as llm:
        before = held_out_samples(llm)
        rows = [row for result in draw(llm, TRAINING, n=16, strategy=ban) for row in result.to_preferences()]

    with tempfile.TemporaryDirectory() as folder:
        settings = {"use_cpu": True, "bf16": False, "save_strategy": "no", "gradient_checkpointing": False}
        config = DPOConfig(folder, num_train_epochs=1, learning_rate=1e-5, **settings)
        dataset = Dataset.from_list(rows).shuffle(seed=0).take(min(PAIRS, len(rows)))
        trainer = DPOTrainer(MODEL, args=config, train_dataset=dataset)
        trainer.train()
    with fp.connect_blocking(LocalBackend(trainer.model.eval(), trainer.processing_class)) as llm:
        after = held_out_samples(llm)

    marks = {}
    table = [["", "replies", "with a banned phrase", "mean tokens"]]
    for name, samples in (("before", before), ("after", after)):
        marks[name] = [ban.objects_to(sample.text) for sample in samples]
        length = statistics.fmean(len(sample.tokens) for sample in samples)
        table.append([name, len(samples), f"{statistics.fmean(marks[name]):.0%}", f"{length:.1f}"])
    report(f"{len(dataset)} pairs; {hardware()}", table)
    print(f"Change in points: {gain(marks['after'], marks['before'])}")
    print("Some replies after training:", *(repr(sample.text) for sample in after[::48]), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
