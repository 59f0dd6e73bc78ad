"""Random models built from configs, with a byte-level tokenizer. They need no download."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import forkpoint as fp

VOCABULARY = 257
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.3,  # large enough that a wrong key changes the logits well past the tolerance
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": 256,
}
_WINDOW = {"sliding_window": 5}
_MIXED = {**_WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
# Its two kinds of layer have keys of other shapes, and the last two layers read those of the first two.
_GEMMA_4 = {
    "head_dim": 8,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": 2 * _MIXED["layer_types"],
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
    **_WINDOW,
}
ARCHITECTURES = {
    "gemma": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4, **_MIXED},
    "gemma3_text": {"head_dim": 16, "query_pre_attn_scalar": 4, **_MIXED},
    "gemma4": _GEMMA_4,
    "gemma4_text": _GEMMA_4,
    "gpt2": {"num_key_value_heads": 4, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"num_key_value_heads": 4},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 3, "num_experts_per_tok": 2, **_MIXED},
    "granite": {},
    "llama": {},
    "mistral": _WINDOW,
    "mixtral": {"num_local_experts": 3, **_WINDOW},
    "olmo2": {},
    "phi": {},
    "phi3": _WINDOW,
    "qwen2": {"use_sliding_window": True, **_MIXED},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "smollm3": {"no_rope_layer_interval": 2},
}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
UNPACKED = {
    "qwen3_5_text": _LINEAR,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "bloom": {},
}
"""Some of those that use their own cache."""


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


def tiny_model(architecture="llama", **fields):
    fields = {**SIZES, **(ARCHITECTURES | UNPACKED).get(architecture, {}), **fields}
    if architecture == "gemma4":  # the published checkpoints, which also take images and sound
        fields = {"text_config": fields}
    config = transformers.AutoConfig.for_model(architecture, **fields)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@torch.inference_mode()
def fresh_logprobs(model, ids):
    """[position, vocabulary], from transformers' own forward pass with no cache."""
    return (
        model(torch.tensor([list(ids)], device=model.device), use_cache=False)
        .logits[0]
        .float()
        .log_softmax(-1)
        .cpu()
    )


@torch.inference_mode()
def eager_signals(model, ids):
    weights = model(torch.tensor([list(ids)], device=model.device), output_attentions=True).attentions[-1][
        0, :, -1
    ]
    weights = weights[:, (weights > 0).any(0)].double()  # a sliding window's hidden positions are not real
    entropies = torch.special.entr(weights).sum(-1) / torch.log(torch.tensor(2.0))
    agreement, interaction = (
        (weights - weights.mean(0)).abs().mean(),
        weights.clamp_min(1e-10).log().abs().mean(),
    )
    return [float(it) for it in (entropies.mean(), entropies.var(correction=0), agreement, interaction)]


def assert_teacher_forced(model, result, tolerance=1e-3):
    for record in result.to_experiences():
        ids, start = record.tokens.tolist(), record.prompt_length
        expected = fresh_logprobs(model, ids)[range(start - 1, len(ids) - 1), ids[start:]]
        assert record.logprob_mask.all()
        assert (expected - torch.from_numpy(record.logprobs)).abs().max() < tolerance


def assert_masks_give_behavior_logprobs(model, result, tolerance=1e-3):
    """As a trainer would: the logits at the sampling temperature, normalised over each token's mask."""
    for record in result.to_experiences():
        ids, start = record.tokens.tolist(), record.prompt_length
        logits = fresh_logprobs(model, ids)[start - 1 : -1] / record.temperature
        assert record.behavior_mask.all()
        assert record.sampling_mask.known.all()
        for row, id, mask, recorded in zip(
            logits, ids[start:], record.sampling_mask, record.behavior_logprobs, strict=True
        ):
            is_allowed = torch.ones(len(row), dtype=torch.bool)
            if isinstance(mask, fp.AllExcept):
                is_allowed[mask.ids.tolist()] = False
            elif mask is not None:
                is_allowed = torch.isin(torch.arange(len(row)), torch.tensor(mask.tolist()))
            assert abs(row.where(is_allowed, -torch.inf).log_softmax(-1)[id] - recorded) < tolerance
