"""Collect groups with `diverse`, score them, and take one GRPO step. Needs the `local` extra."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import forkpoint as fp
from forkpoint.backends.local import LocalBackend

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS = {"What is 3 + 4?": "7", "What is the capital of Italy?": "Rome"}
CLIP = 0.2

model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
records, advantages = [], []
with fp.connect_blocking(LocalBackend(model, AutoTokenizer.from_pretrained(NAME))) as llm:
    for question, answer in ANSWERS.items():
        group = llm.generate(question, strategy="diverse", n=6, max_tokens=10, seed=0).to_experiences()
        rewards = np.array([answer in record.response_text for record in group], dtype=float)
        print(question, rewards)
        records += group
        advantages += list((rewards - rewards.mean()) / (rewards.std() + 1e-6))

batch = fp.collate(records, advantages=advantages, tensors=True)


def objective() -> torch.Tensor:
    # The logits at t − 1 are about the token at t. Padding is on the right, where no real token sees it.
    logits = model(batch["tokens"][:, :-1]).logits
    logprobs = -torch.nn.functional.cross_entropy(
        logits.transpose(1, 2), batch["tokens"][:, 1:], reduction="none"
    )
    old, advantage, mask = (batch[name][:, 1:] for name in ("logprobs", "advantages", "action_mask"))
    ratio = (logprobs - old)[mask].exp()
    return torch.minimum(ratio * advantage[mask], ratio.clamp(1 - CLIP, 1 + CLIP) * advantage[mask]).mean()


before = objective()
(-before).backward()
torch.optim.SGD(model.parameters(), lr=1e-3).step()
with torch.no_grad():
    print(f"objective: {before:.4f} -> {objective():.4f}")
