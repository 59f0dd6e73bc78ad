"""Current architectures beside transformers' `generate`, on random models. It needs no network.

python -m benchmarks.architectures
"""

import asyncio
import random
import statistics
import tempfile
import time

import torch

import forkpoint as fp
from benchmarks.common import hardware, report, verdict
from benchmarks.random_models import random_model, tokenizer_of
from forkpoint.backends.local import LocalBackend

SAMPLES = 16
PROMPT_TOKENS = 128
NEW_TOKENS = 32
REPEATS = 3
VOCABULARY = 8192
_SLIDING = {"sliding_window": 64}
ARCHITECTURES = {
    "llama": {},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 256, **_SLIDING},
    "gemma4_text": {"vocab_size_per_layer_input": VOCABULARY, "global_head_dim": 128, **_SLIDING},
    "qwen3_5_text": {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "lfm2": {"layer_types": 2 * ["conv", "conv", "conv", "full_attention"]},
}


async def speeds(architecture, folder):
    """The median tokens/s of each, with the prompt's pass included. The first round is a warm-up."""
    model = random_model(architecture, 8, 256, VOCABULARY, **ARCHITECTURES[architecture])
    model.save_pretrained(folder)
    async with fp.connect(LocalBackend(folder, tokenizer_of(VOCABULARY), device="cpu")) as llm:

        async def ours(ids):
            result = await llm.generate(token_ids=ids, top_k=50, n=SAMPLES, max_tokens=NEW_TOKENS)
            return result.usage.kept_tokens

        async def theirs(ids):
            inputs = torch.tensor([ids])
            options = {"top_k": 50, "num_return_sequences": SAMPLES, "max_new_tokens": NEW_TOKENS}
            outputs = model.generate(
                inputs, attention_mask=torch.ones_like(inputs), do_sample=True, **options
            )
            return outputs[:, len(ids) :].numel()

        measured = {ours: [], theirs: []}
        for repeat in range(REPEATS + 1):
            ids = random.Random(repeat).choices(range(256), k=PROMPT_TOKENS)
            for run, own in measured.items():
                started = time.perf_counter()
                own.append(await run(ids) / (time.perf_counter() - started))
    return [statistics.median(own[1:]) for own in measured.values()]


async def main():
    rows = [["", "tokens/s", "generate's", "ratio", ""]]
    for architecture in ARCHITECTURES:
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = await speeds(architecture, folder)
        ratio = ours / theirs
        rows.append([architecture, f"{ours:.0f}", f"{theirs:.0f}", f"{ratio:.2f}", verdict(ratio, least=0.8)])
    report(hardware(), rows)


if __name__ == "__main__":
    asyncio.run(main())
