"""The local engine: each rule beside `sample`, and a GPU's attention work.

python -m benchmarks.engine
"""

import asyncio
import random
import statistics
import time
from unittest.mock import patch

import forkpoint as fp
from benchmarks.common import PROMPTS, hardware, report, verdict
from benchmarks.random_models import random_model, tokenizer_of
from forkpoint.backends.local import LocalBackend, engine, gathering
from forkpoint.strategies import Ban, Constrain
from tests.support.real_servers import MODEL
from tests.support.tiny_models import byte_tokenizer, tiny_model

_STORY = {"type": "string", "minLength": 400}
_SCHEMA = Constrain(schema={"type": "object", "properties": {"story": _STORY}, "required": ["story"]})
_BAN = Ban(phrases=["tapestry", "a testament to"])
_SAMPLERS = ["xtc", "typical", "p_less", "top_n_sigma", "dry", "dynamic_temperature", "adaptive_temperature"]
IN_ENGINE = {
    "sample": "sample",
    **{name: name for name in _SAMPLERS},
    "a schema and ban": [_SCHEMA, _BAN],
    "a regex and ban": [Constrain(regex="[A-Za-z ,.]{400,}"), _BAN],
}
IN_CLIENT = {
    **{name: name for name in ("entropy", "creative", "loop_guard")},
    "ban": _BAN,
    "replace": {"name": "replace", "find": "tapestry", "text": "rug"},
    "a schema": _SCHEMA,
    "a schema and entropy": [_SCHEMA, "entropy"],
}
STORIES = [PROMPTS[0], PROMPTS[3], PROMPTS[7]]
BATCHES = {"64 prompts of 200 tokens": [200] * 64, "64 prompts of 20 to 400": range(20, 400, 6), "one": [200]}


async def costs(llm, strategies, clock, prompts, **options):
    """For each strategy, the median time of a token and its median ratio to `sample`'s. They take turns."""
    times = {name: [] for name in strategies}
    for strategy in strategies.values():
        await llm.generate(prompts[0], strategy=strategy, max_tokens=2)  # compiles what a grammar needs
    for seed, prompt in enumerate(prompts):
        await llm.generate(prompt, max_tokens=1)  # caches the prompt
        for name, strategy in strategies.items():
            started = clock()
            result = await llm.generate(prompt, strategy=strategy, max_tokens=32, seed=seed, **options)
            times[name].append((clock() - started) / result.usage.kept_tokens)
    return {
        name: (statistics.median(own), statistics.median(map(float.__truediv__, own, times["sample"])))
        for name, own in times.items()
    }


async def host_time():
    """No GPU makes this shorter, so it caps the speed of any."""
    model = random_model("llama", layers=1, hidden=64, vocabulary=128_256)
    async with fp.connect(LocalBackend(model, tokenizer_of(128_256))) as llm:
        found = await costs(llm, IN_ENGINE | IN_CLIENT, time.thread_time, STORIES, n=16)
    rows = [
        [name, f"{seconds * 1e6:.0f} µs", f"{ratio:.2f}", verdict(ratio, most=4)]
        for name, (seconds, ratio) in found.items()
    ]
    report(f"The event loop's CPU time for a token, with a vocabulary of 128,256; {hardware()}", rows)


async def speed():
    async with fp.connect(f"local:{MODEL}") as llm:
        found = await costs(llm, IN_ENGINE, time.perf_counter, 2 * STORIES, n=8)
    rows = [
        [name, f"{1 / seconds:.0f}", f"{1 / ratio:.2f}", verdict(1 / ratio, least=0.85)]
        for name, (seconds, ratio) in found.items()
    ]
    report("Tokens/s of 8 samples from SmolLM2-135M, and against sample", rows)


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
    await host_time()
    await speed()
    ratios = {name: await attention_work(lengths) for name, lengths in BATCHES.items()}
    rows = [[name, f"{ratio:.2f}", verdict(ratio, most=2)] for name, ratio in ratios.items()]
    report("Attention work in decoding 200 tokens, against what is needed", rows)


if __name__ == "__main__":
    asyncio.run(main())
