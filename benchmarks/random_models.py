"""Random models of any size, for benchmarks that measure the cost of a step and need no network."""

import itertools
import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def tokenizer_of(size):
    """Every byte, then short runs of letters, and last the end of text."""
    letters = "Ġ" + string.ascii_lowercase
    runs = ("".join(run) for length in range(2, 5) for run in itertools.product(letters, repeat=length))
    pieces = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), runs)
    tokenizer = Tokenizer(models.BPE(dict(zip(pieces, range(size - 1), strict=False)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


@torch.no_grad()
def random_model(architecture, layers, hidden, vocabulary, dtype=torch.float32, **fields):
    """Its logits are about as spread as a trained model's, and it all but never ends a text."""
    heads = max(hidden // 64, 4)
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        head_dim=hidden // heads,
        tie_word_embeddings=False,
        **{"intermediate_size": 4 * hidden, "bos_token_id": None, "eos_token_id": None, **fields},
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    head = model.get_output_embeddings().weight
    head.normal_(std=5 / hidden**0.5)
    head[-1] = 0
    return model
