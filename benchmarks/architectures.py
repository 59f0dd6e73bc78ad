"""Architectures that use their own cache, beside transformers' `generate`. It needs no network.

    python -m benchmarks.architectures

Tiny random models, so that the cost of a step is nearly all overhead. The prompt has 1,000 tokens. A token's
time is that of 129 new tokens less that of one, over 128.
"""

import asyncio
import random
import time

import torch

import forkpoint as fp
from benchmarks.common import hardware, medians, report, row
from forkpoint.backends.local import LocalBackend
from tests.support.tiny_models import UNPACKED, byte_tokenizer, tiny_model

TOKENS = 128
PROMPT = random.Random(0).choices(range(256), k=1000)


async def seconds_per_token(architecture):
    model = tiny_model(architecture, max_position_embeddings=2048)
    # The end of text never wins, so that every reply has its full length.
    model.get_output_embeddings().register_forward_hook(
        lambda _, __, logits: logits.index_fill(-1, torch.tensor(256), -1e4)
    )
    async with fp.connect(LocalBackend(model, byte_tokenizer())) as llm:

        def ours(length):
            return lambda: llm.generate(token_ids=PROMPT, max_tokens=length)

        def theirs(length):
            async def generate():
                ids = torch.tensor([PROMPT])
                model.generate(
                    ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, do_sample=True
                )

            return generate

        jobs = [make(length) for make in (ours, theirs) for length in (TOKENS + 1, 1)]
        our_long, our_short, their_long, their_short = await medians(time.perf_counter, *jobs)
    return (our_long - our_short) / TOKENS, (their_long - their_short) / TOKENS


async def main():
    rows = [["time a token", "ours", "generate", "ratio", ""]]
    for architecture in UNPACKED:
        rows.append(row(architecture, *await seconds_per_token(architecture), most=1.5))
    report(hardware(), rows)


if __name__ == "__main__":
    asyncio.run(main())
