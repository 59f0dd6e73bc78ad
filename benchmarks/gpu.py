"""The local backend beside transformers' generate, on a random model of 1.2B parameters. It needs no network.

    python -m benchmarks.gpu [--device cuda] [--layers 16] [--tokens 64] [--repeats 5]

A random model's logits are flat, so this measures the cost of a step, not how a strategy behaves.
"""

import argparse
import random
import statistics
import tempfile
import time

import torch
import transformers

import forkpoint as fp
from benchmarks.common import hardware, report
from forkpoint.backends.local import LocalBackend
from tests.support.tiny_models import byte_tokenizer


def build(device, layers):
    shape = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    config = transformers.LlamaConfig(
        vocab_size=128_256, num_hidden_layers=layers, tie_word_embeddings=True, eos_token_id=None, **shape
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def main(folder, device, layers, tokens, repeats):
    model, rows = build(device, layers), [["", "prompt", "n", "tokens/s", "generate's", "ratio"]]

    def theirs(ids, n):
        inputs = torch.tensor([ids], device=device)
        options = {"do_sample": True, "num_return_sequences": n, "max_new_tokens": tokens, "pad_token_id": 0}
        return (
            model.generate(inputs, attention_mask=torch.ones_like(inputs), **options)
            .cpu()[:, len(ids) :]
            .numel()
        )

    model.save_pretrained(folder)  # a borrowed model would get no CUDA graphs
    with fp.connect_blocking(LocalBackend(folder, byte_tokenizer(), device=device, dtype="bfloat16")) as llm:
        for strategy, length, n in [
            ("entropy", 40, 1),
            ("entropy", 40, 64),
            ("entropy", 1000, 1),
            ("entropy", 1000, 16),
            ("sample", 40, 16),
        ]:

            def ours(ids, n, strategy=strategy):
                return llm.generate(
                    token_ids=ids, strategy=strategy, n=n, max_tokens=tokens
                ).usage.kept_tokens

            speeds = {ours: [], theirs: []}
            for repeat in range(repeats + 1):  # the first is a warm-up
                ids = random.Random(repeat).choices(range(256), k=length)
                for run, measured in speeds.items():
                    started = time.perf_counter()
                    measured.append(run(ids, n) / (time.perf_counter() - started))
            mine, peer = (statistics.median(measured[1:]) for measured in speeds.values())
            rows.append([strategy, length, n, f"{mine:.1f}", f"{peer:.1f}", f"{mine / peer:.2f}"])
    report(torch.cuda.get_device_name(device) if device.startswith("cuda") else hardware(), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    for flag, default in (("--layers", 16), ("--tokens", 64), ("--repeats", 5)):
        parser.add_argument(flag, type=int, default=default)
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, **vars(parser.parse_args()))
