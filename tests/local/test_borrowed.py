"""A model in the states that trainers leave it in. The right values are those of its own forward pass."""

import asyncio
import copy
import functools

import peft
import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from transformers.models.llama import modeling_llama

import forkpoint as fp
from forkpoint.backends.local import LocalBackend
from tests.support.tiny_models import assert_teacher_forced, byte_tokenizer, tiny_model


def wrap(module, change):
    original = module.forward
    module.forward = lambda *args, **kwargs: change(original(*args, **kwargs))


def sharpened(output):
    output.logits = output.logits * 1.01
    return output


def autocast(model):
    """As accelerate prepares a model for bf16."""
    model.forward = convert_outputs_to_fp32(torch.autocast(model.device.type, torch.bfloat16)(model.forward))


def lora(**fields):
    return peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5, **fields)


def switch_adapter(model):
    adapted = peft.get_peft_model(model, lora())
    adapted.add_adapter("other", lora(r=2))
    adapted.set_adapter("other")


def checkpoint(model):
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()


def replace_a_layer(model):
    mlp = model.model.layers[0].mlp
    mlp.down_proj = torch.nn.Sequential(mlp.down_proj, torch.nn.Linear(32, 32, device=model.device))


def drop_a_layer(model):
    del model.model.layers[-1]
    model.config.num_hidden_layers -= 1


STAYS_BATCHED = {
    "a wrapper that only calls": lambda model: wrap(model, lambda output: output),
    "a partial": lambda model: setattr(model, "forward", functools.partial(type(model).forward, model)),
    "a hook": lambda model: model.model.layers[0].mlp.register_forward_hook(lambda *io: io[-1] * 2),
    "gradient checkpointing": checkpoint,
    "an adapter": lambda model: peft.get_peft_model(model, lora()),
    "another adapter": switch_adapter,
    "a merged adapter": lambda model: peft.get_peft_model(model, lora()).merge_adapter(),
    "an unloaded adapter": lambda model: peft.get_peft_model(model, lora()).merge_and_unload(),
    "assigned weights": lambda model: model.load_state_dict(
        tiny_model(initializer_range=0.2).to(model.device).state_dict(), assign=True
    ),
    "a write that torch does not count": lambda model: model.lm_head.weight.data.mul_(2),
    "a replaced layer": replace_a_layer,
    "a dropped layer": drop_a_layer,
    "more embeddings": lambda model: model.resize_token_embeddings(300, mean_resizing=False),
    "another dtype": lambda model: model.double(),
    "a move to the CPU": lambda model: model.cpu(),
}
GOES_PLAIN = {
    "a wrapper that changes the logits": lambda model: wrap(model, sharpened),
    "a wrapped layer": lambda model: wrap(model.model.layers[1].mlp, lambda output: output * 1.1),
    "a hook that mixes positions": lambda model: model.model.layers[0].mlp.register_forward_hook(
        lambda *io: io[-1].cumsum(1)
    ),
}


@pytest.fixture
async def borrowed(device):
    """A model in training mode, with dropout, and a client that has already used it."""
    model = tiny_model(attention_dropout=0.5).to(device).train()
    backend = LocalBackend(model, byte_tokenizer())
    llm = fp.connect(backend, max_tokens=8)
    await llm.generate("x")
    yield model, llm
    await backend.aclose()


async def is_packed(llm):
    await llm.backend.capabilities(fp.Needs())
    return (await llm.backend.describe())["cache"].endswith("tokens")


@pytest.mark.parametrize("state", STAYS_BATCHED | GOES_PLAIN)
async def test_logprobs_are_the_models_own_after(borrowed, state, caplog):
    model, llm = borrowed
    (STAYS_BATCHED | GOES_PLAIN)[state](model)
    model.train()
    result = await llm.generate("Hello", n=3, seed=0, strict=True)
    assert all(module.training for module in model.modules())
    assert await is_packed(llm) == (state in STAYS_BATCHED)
    assert caplog.text.count("differs from the packed path") == (state in GOES_PLAIN)
    assert_teacher_forced(model.eval(), result)


async def test_a_peft_model_with_its_adapter_on_and_off(device):
    model = peft.get_peft_model(tiny_model().to(device), lora()).eval()
    async with fp.connect(LocalBackend(model, byte_tokenizer()), max_tokens=8) as llm:
        assert_teacher_forced(model, await llm.generate("x", n=2))
        with model.disable_adapter():
            assert_teacher_forced(model, await llm.generate("x", n=2))
        assert_teacher_forced(model, await llm.generate("x", n=2))
        assert await is_packed(llm)


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
async def test_under_autocast_it_samples_in_the_precision_of_the_weights(architecture, device):
    model = tiny_model(architecture).to(device)
    unwrapped = copy.deepcopy(model)
    autocast(model)
    async with fp.connect(LocalBackend(model, byte_tokenizer()), max_tokens=8) as llm:
        assert_teacher_forced(unwrapped, await llm.generate("x", n=2))
        assert "recomputes" not in (await llm.backend.describe())["cache"]
    model(torch.tensor([[1, 2]], device=model.device)).logits.sum().backward()
    assert not model.get_input_embeddings()._forward_pre_hooks


@pytest.mark.parametrize("lower_precision", [autocast, lambda model: model.bfloat16()])
async def test_rounding_does_not_hide_a_wrapper(borrowed, lower_precision):
    model, llm = borrowed
    lower_precision(model)
    assert await is_packed(llm)
    wrap(model, sharpened)
    assert not await is_packed(llm)


async def test_a_model_that_runs_only_under_autocast(borrowed):
    model, llm = borrowed
    model.lm_head.bfloat16()
    autocast(model)
    assert_teacher_forced(model.eval(), await llm.generate("x", seed=0), tolerance=0.2)


async def test_a_wrapper_whose_effect_comes_and_goes(borrowed):
    model, llm = borrowed
    is_on = [False]
    wrap(model, lambda output: sharpened(output) if is_on[0] else output)
    for is_on[0] in (False, True, False):
        assert_teacher_forced(model.eval(), await llm.generate("x", n=2))
        assert await is_packed(llm) != is_on[0]


async def test_a_patched_class_that_ignores_the_cache(borrowed, monkeypatch):
    model, llm = borrowed
    attend = modeling_llama.LlamaAttention.forward

    def eager_only(self, *args, packing=None, **kwargs):
        config = self.config
        self.config = model.config
        try:
            return attend(self, *args, **kwargs)
        finally:
            self.config = config

    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", eager_only)
    assert_teacher_forced(model.eval(), await llm.generate("x", n=2))


async def test_scores_follow_a_change_too(borrowed):
    model, llm = borrowed
    before = await llm.score([1, 2, 3])
    replace_a_layer(model)
    assert abs(await llm.score([1, 2, 3]) - before).max() > 0.01


@pytest.mark.parametrize("fused", [False, True])
async def test_records_name_the_version_of_the_weights(borrowed, fused):
    model, llm = borrowed
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)

    def train():
        model(torch.tensor([[1, 2]], device=model.device)).logits.sum().backward()
        optimizer.step()

    async def name():
        return (await llm.generate("x")).to_experiences()[0].weights

    assert await name() == await name() == "LlamaForCausalLM"
    train()
    assert await name() == await name() == "LlamaForCausalLM@1"
    train()
    llm.name_weights("step-2")
    assert await name() == "step-2"
    train()
    assert await name() == "step-2@1"


async def test_a_change_during_a_reply_is_noted_and_a_new_call_has_it(borrowed):
    model, llm = borrowed
    async with llm.stream("x", strategy="greedy", max_tokens=300) as stream:
        await anext(stream)
        with torch.no_grad():
            model.lm_head.weight.mul_(2)
        later = await llm.generate("y")
        await asyncio.wait_for(_drain(stream), 60)
    assert stream.result.fidelity.codes == ("mixed_models",)
    assert later.fidelity.exact
    assert_teacher_forced(model.eval(), later)


async def _drain(stream):
    return [chunk async for chunk in stream]


async def test_a_forward_that_fails_is_an_error(borrowed):
    model, llm = borrowed
    wrap(model, lambda output: 1 / 0)
    with pytest.raises(fp.BackendError, match="own forward failed"):
        await llm.generate("x")
