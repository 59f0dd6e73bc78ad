"""The local engine: rules that read the whole vocabulary beside `sample`, and a GPU's attention work.

python -m benchmarks.engine
"""

import asyncio
import random
import statistics
import time
from unittest.mock import patch

import forkpoint as fp
from benchmarks.common import PROMPTS, hardware, report, verdict
from forkpoint.backends.local import LocalBackend, engine, gathering
from tests.support.real_servers import MODEL
from tests.support.tiny_models import byte_tokenizer, tiny_model

RULES = ["sample", "xtc", "typical", "dry"]
STORIES = [PROMPTS[0], PROMPTS[3], PROMPTS[7]]
BATCHES = {"64 prompts of 200 tokens": [200] * 64, "64 prompts of 20 to 400": range(20, 400, 6), "one": [200]}


async def whole_vocabulary():
    """SmolLM2-135M in float32, 8 samples of 32 tokens, with the prompt cached."""
    speeds = {name: [] for name in RULES}
    async with fp.connect(f"local:{MODEL}") as llm:
        for seed, prompt in enumerate(2 * STORIES):
            await llm.generate(prompt, max_tokens=1)
            for name in RULES:
                started = time.perf_counter()
                result = await llm.generate(prompt, strategy=name, n=8, max_tokens=32, seed=seed, strict=True)
                speeds[name].append(result.usage.kept_tokens / (time.perf_counter() - started))
    rows = [["n=8", "tokens/s", "against sample", ""]]
    for name, own in speeds.items():
        ratio = statistics.median(ours / plain for ours, plain in zip(own, speeds["sample"], strict=True))
        rows.append([name, f"{statistics.median(own):.0f}", f"{ratio:.2f}", verdict(ratio, least=0.8)])
    report(hardware(), rows)


async def attention_work(lengths):
    """The keys that decoding reads with a GPU's sizing and a graph's padding, against those on the paths."""
    done = needed = 0

    def count(spans):
        nonlocal done, needed
        calls = gathering.calls_for(spans)
        for call in ([spans[index] for index in call] for call in calls):
            if gathering.is_decoding(call[0]):
                done += gathering.path_table(call, gathering.bucket(len(call)))[:, 1:].size
                needed += sum(len(span.slots) for span in call)
        return calls

    rng = random.Random(0)
    model = tiny_model()
    model.config.max_position_embeddings = 1024
    with patch.object(engine, "is_gpu", lambda device: True), patch.object(engine, "calls_for", count):
        async with fp.connect(LocalBackend(model, byte_tokenizer(), cache_tokens=200_000)) as llm:
            prompts = [rng.choices(range(256), k=length) for length in lengths]
            await asyncio.gather(*(llm.generate(token_ids=ids, max_tokens=200, seed=0) for ids in prompts))
    return done / needed


async def main():
    await whole_vocabulary()
    ratios = {name: await attention_work(lengths) for name, lengths in BATCHES.items()}
    rows = [[name, f"{ratio:.2f}", verdict(ratio, most=2)] for name, ratio in ratios.items()]
    report("Attention work in decoding 200 tokens, against what is needed", rows)


if __name__ == "__main__":
    asyncio.run(main())
