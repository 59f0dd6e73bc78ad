"""The local backend beside transformers' fastest ways to generate, on a random Llama. It needs no network.

    python -m benchmarks.gpu [--device cuda] [--layers 16] [--hidden 2048] [--prompt 40] [--batches 1 64 256]

The peers are `generate` with a static cache, which compiles itself on a GPU, and `generate_batch`. Each
sequence has a prompt of its own. The last column is the most that memory bandwidth allows: a step has to
read the weights once, and the keys and values of every sequence.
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
from benchmarks.random_models import random_model, tokenizer_of
from forkpoint.backends.local import LocalBackend


def bandwidth(device):
    """Bytes a second, in summing a tensor that no cache of the device can hold."""
    block = torch.ones(1 << 28, device=device)
    block.sum().item()
    started = time.perf_counter()
    sum(block.sum() for _ in range(10)).item()
    return 10 * block.nbytes / (time.perf_counter() - started)


def bytes_of_step(model, batch, length):
    config = model.config
    weights = sum(weight.nbytes for weight in model.parameters()) - model.get_input_embeddings().weight.nbytes
    each_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return weights + batch * length * each_token * model.dtype.itemsize


def contenders(model, llm, tokens):
    """Each takes prompts, and returns how many tokens it wrote."""
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": tokens, "pad_token_id": 0}

    def ours(strategy):
        def run(prompts):
            outcomes = llm.batch(prompts, strategy=strategy, max_tokens=tokens, concurrency=len(prompts))
            return sum(outcome.result.usage.kept_tokens for outcome in outcomes)

        return run

    def static_cache(prompts):
        inputs = torch.tensor(prompts, device=model.device)
        mask = torch.ones_like(inputs)
        outputs = model.generate(inputs, attention_mask=mask, cache_implementation="static", **settings)
        return outputs.cpu()[:, len(prompts[0]) :].numel()

    def generate_batch(prompts):
        config = transformers.GenerationConfig(eos_token_id=-1, **settings)
        # Left to itself it would allocate most of the free memory at each call.
        blocks = len(prompts) * (2 + (len(prompts[0]) + tokens) // 256) + 8
        cache = transformers.ContinuousBatchingConfig(num_blocks=blocks, max_batch_tokens=2048)
        outputs = model.generate_batch(prompts, config, cache)
        return sum(len(output.generated_tokens) for output in outputs.values())

    peers = {"static cache": static_cache, "generate_batch": generate_batch}
    return {"sample": ours("sample"), "entropy": ours("entropy"), **peers}


def main(folder, device, layers, hidden, vocabulary, prompt, tokens, batches, repeats):
    dtype = "bfloat16" if device.startswith("cuda") else "float32"
    with torch.device(device):
        model = random_model(
            "llama", layers, hidden, vocabulary, getattr(torch, dtype), max_position_embeddings=65_536
        )
    model.save_pretrained(folder)  # a borrowed model would get no CUDA graphs
    backend = LocalBackend(folder, tokenizer_of(vocabulary), device=device, dtype=dtype, max_batch=256)
    bytes_a_second = bandwidth(device)

    with fp.connect_blocking(backend) as llm:
        runs = contenders(model, llm, tokens)
        rows = [["batch", *runs, "sample against the faster peer", "bandwidth allows"]]
        for batch in batches:
            speeds = {name: [] for name in runs}
            for repeat in range(repeats + 1):  # the first is a warm-up
                for name, run in runs.items():
                    rng = random.Random(f"{batch} {repeat} {name}")  # so that nothing finds a prompt cached
                    prompts = [rng.choices(range(256), k=prompt) for _ in range(batch)]
                    started = time.perf_counter()
                    speeds[name].append(run(prompts) / (time.perf_counter() - started))
            medians = [statistics.median(measured[1:]) for measured in speeds.values()]
            most = batch * bytes_a_second / bytes_of_step(model, batch, prompt + tokens / 2)
            ratio = medians[0] / max(medians[2:])
            rows.append([batch, *(f"{speed:.0f}" for speed in medians), f"{ratio:.2f}", f"{most:.0f}"])
    name = torch.cuda.get_device_name(device) if device.startswith("cuda") else hardware()
    report(f"Tokens/s; {name}, {bytes_a_second / 1e9:.0f} GB/s", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64, 256])
    sizes = {"layers": 16, "hidden": 2048, "vocabulary": 128_256, "prompt": 40, "tokens": 64, "repeats": 5}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, **vars(parser.parse_args()))
