"""A Llama model with a byte-level tokenizer as a GGUF file, for llama.cpp and Ollama."""

import json
from pathlib import Path

import gguf
import numpy as np


def write_gguf(model, tokenizer, target: Path, quantize=True) -> None:
    partial = target.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    _describe_shape(writer, model.config)
    _describe_tokenizer(writer, tokenizer)

    head_size = model.config.head_dim
    renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        values, options = parameter.detach().float().numpy(), {}
        if ".q_proj." in key or ".k_proj." in key:
            # Row i and row i + half rotate together in transformers; llama.cpp rotates neighbours.
            within_head = np.arange(head_size).reshape(2, -1).T.ravel()
            values = values[(np.arange(0, len(values), head_size)[:, None] + within_head).ravel()]
        if values.ndim == 2 and quantize:
            options = {"raw_dtype": gguf.GGMLQuantizationType.Q8_0}
            values = gguf.quantize(values, options["raw_dtype"])
        writer.add_tensor(renamed.get_name(key, [".weight"]), values, **options)

    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    partial.rename(target)


def _describe_shape(writer, config):
    sizes = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "rope.dimension_count": config.head_dim,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_float32("llama.rope.freq_base", config.rope_parameters["rope_theta"])
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config.rms_norm_eps)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)


def _describe_tokenizer(writer, tokenizer):
    ids = range(len(tokenizer))
    kinds = gguf.TokenType
    added = tokenizer.added_tokens_decoder
    types = {id: kinds.CONTROL if token.special else kinds.USER_DEFINED for id, token in added.items()}
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    fields = {
        "ggml.model": "gpt2",
        "ggml.pre": "smollm",
        "chat_template": tokenizer.chat_template,
    }
    for key, text in fields.items():
        if text:
            writer.add_string(f"tokenizer.{key}", text)
    writer.add_array("tokenizer.ggml.tokens", tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_array("tokenizer.ggml.token_type", [int(types.get(id, kinds.NORMAL)) for id in ids])
    writer.add_array("tokenizer.ggml.merges", [" ".join(pair) for pair in merges])
    writer.add_uint32("tokenizer.ggml.bos_token_id", tokenizer.bos_token_id)
    writer.add_uint32("tokenizer.ggml.eos_token_id", tokenizer.eos_token_id)
    writer.add_bool("tokenizer.ggml.add_bos_token", False)
