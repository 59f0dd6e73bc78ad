"""A real one-layer Llama whose weights are set so that it writes given scripts of tokens.

It looks at the last two tokens. Where scripts part, it takes each with the same probability. After any token
that is in no script, such as the last of a prompt, it starts a script from the top.
"""

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

_WIDTH = 128
_PREVIOUS = 60  # the residual stream has the current token from 0 on, and the one before it from here on
_CONSTANT = _WIDTH - 1
_AFTER_ONE, _AFTER_TWO, _FOR_THE_END = 24, 12, 6  # logits
_ROPE_THETA = 100.0


def scripted_tokenizer(pieces, template, *, special, plain=(), bos=None):
    """Byte-level. Each of `pieces` is one token, which only the model writes. `special[0]` ends a text."""
    level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    added = [*special, *plain]
    words = [level.pre_tokenize_str(piece)[0][0] for piece in pieces if piece not in added]
    vocabulary = dict.fromkeys([*sorted(level.alphabet()), "ĀĀ", *words, *added])
    merges = [("Ā", "Ā")]  # llama.cpp wants at least one
    core = Tokenizer(models.BPE({word: id for id, word in enumerate(vocabulary)}, merges))
    core.pre_tokenizer = level
    core.decoder = decoders.ByteLevel()
    core.add_tokens([AddedToken(name, special=name in special, normalized=False) for name in added])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=special[0], bos_token=bos, chat_template=template
    )


def scripted_model(tokenizer, scripts, continuations=(), second_choices=()):
    """`continuations` are like scripts, but begin only after their first token.

    `second_choices` has pairs of a token and an unlikely one that may follow it.
    """
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=_WIDTH,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=8192,
        rope_parameters={"rope_type": "default", "rope_theta": _ROPE_THETA},
        tie_word_embeddings=False,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_(1.0 if "norm" in name else 0.0)

    id_of = {tokenizer.decode([id]): id for id in range(len(tokenizer))}
    known = dict.fromkeys(piece for run in (*scripts, *continuations, *second_choices) for piece in run)
    state = {None: 0} | {piece: index for index, piece in enumerate(known, 1)}
    embedding = model.model.embed_tokens.weight
    embedding[:, [0, _CONSTANT]] = 1
    for piece in known:
        embedding[id_of[piece], [0, state[piece]]] = torch.tensor([0.0, 1.0])
    _copy_previous_token(model.model.layers[0].self_attn)

    logits = torch.zeros_like(model.lm_head.weight)
    logits[tokenizer.eos_token_id, _CONSTANT] = _FOR_THE_END
    for piece, second in second_choices:
        logits[id_of[second], state[piece]] = _AFTER_ONE
    for run in [*([None, None, *script] for script in scripts), *([None, *run] for run in continuations)]:
        for earlier, last, following in zip(run, run[1:], run[2:], strict=False):
            logits[id_of[following], state[last]] = _AFTER_ONE
            logits[id_of[following], _PREVIOUS + state[earlier]] = _AFTER_TWO
    model.lm_head.weight.copy_(logits / (_WIDTH / 3) ** 0.5)  # the final norm scales three ones up by this
    return model


def _copy_previous_token(attention):
    """Each key is turned on by one position, so that it matches the query of the token after it."""
    half = _WIDTH // 2
    norm = (_WIDTH / 2) ** 0.5
    angles = _ROPE_THETA ** (-torch.arange(half) / half)
    attention.q_proj.weight[:half, _CONSTANT] = 1
    attention.k_proj.weight[:, _CONSTANT] = torch.cat([angles.cos(), angles.sin()])
    attention.v_proj.weight[:_PREVIOUS, :_PREVIOUS] = torch.eye(_PREVIOUS)
    attention.o_proj.weight[_PREVIOUS : 2 * _PREVIOUS, :_PREVIOUS] = torch.eye(_PREVIOUS) / norm
