"""One contender of benchmarks/local.py, in its own process. It reads jobs and writes timings as JSON lines.

Every contender writes exactly the tokens asked for: end-of-text is disarmed in each.
"""

import asyncio
import importlib.util
import json
import logging
import re
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NEVER = -1  # as an end-of-text id


def chat(prompt):
    return [{"role": "user", "content": prompt}]


def forkpoint(name):
    import forkpoint as fp

    loop, llm = asyncio.new_event_loop(), fp.connect(f"local:{name}", device="cpu", dtype="float32")
    engine = loop.run_until_complete(llm.backend._scheduler()).engine
    engine.model.codec.tokens[:] = [
        fp.Token(b"", it.id, "special") if it.is_end else it for it in engine.model.codec.tokens
    ]

    async def run(job):
        options = {
            "strategy": job["strategy"],
            "n": job["n"],
            "max_tokens": job["tokens"],
            "seed": job["seed"],
        }
        if job["strategy"] == "sample":
            options["top_k"] = 50  # as transformers' default
        results = await asyncio.gather(*(llm.generate(prompt, **options) for prompt in job["prompts"]))
        return sum(result.usage.kept_tokens for result in results)

    def cold(job):
        engine.cache.clear()
        return loop.run_until_complete(run(job))

    return cold


def load(name, **options):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
    return model, AutoTokenizer.from_pretrained(name)


def optillm(name):
    # By path: the package's __init__ imports a server, and dozens of packages that decoding does not use.
    folder = Path(importlib.util.find_spec("optillm").submodule_search_locations[0])
    spec = importlib.util.spec_from_file_location("entropy_decoding", folder / "entropy_decoding.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    logging.disable(logging.INFO)
    model, tokenizer = load(name, attn_implementation="eager")
    tokenizer.eos_token = "<jupyter_script>"  # it needs some id, and the model never writes this one
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))

    def run(job):
        passes.clear()
        for prompt in job["prompts"] * job["n"]:
            module.entropy_decode(model, tokenizer, chat(prompt), max_new_tokens=job["tokens"])
        return len(passes)

    return run


def backtrack_sampler(name):
    from backtrack_sampler import BacktrackSampler, CreativeWritingStrategy
    from backtrack_sampler.provider.transformers_provider import TransformersProvider

    model, tokenizer = load(name)
    tokenizer.eos_token = "<jupyter_script>"

    def run(job):
        torch.manual_seed(job["seed"])
        provider = TransformersProvider(model, tokenizer, torch.device("cpu"))
        sampler = BacktrackSampler(provider, CreativeWritingStrategy(provider))
        text = tokenizer.apply_chat_template(
            chat(job["prompts"][0]), add_generation_prompt=True, tokenize=False
        )
        return len(list(sampler.generate(text, max_new_tokens=job["tokens"])))

    return run


def generate(name):
    model, tokenizer = load(name)

    def run(job):
        inputs = tokenizer.apply_chat_template(
            chat(job["prompts"][0]), add_generation_prompt=True, return_tensors="pt"
        )
        options = {
            "do_sample": True,
            "num_return_sequences": job["n"],
            "eos_token_id": NEVER,
            "pad_token_id": 0,
        }
        return model.generate(**inputs, max_new_tokens=job["tokens"], **options)[
            :, inputs["input_ids"].shape[1] :
        ].numel()

    return run


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def main(contender, name):
    importlib.import_module("transformers.models.llama.modeling_llama")  # code is not counted as memory
    imported = megabytes("VmRSS")
    run = {it.__name__: it for it in (forkpoint, optillm, backtrack_sampler, generate)}[contender](name)
    for line in sys.stdin:
        Path("/proc/self/clear_refs").write_text("5")  # start the peak afresh
        started = time.perf_counter()
        tokens = run(json.loads(line))
        speed = tokens / (time.perf_counter() - started)
        print(json.dumps({"speed": speed, "megabytes": megabytes("VmHWM") - imported}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
