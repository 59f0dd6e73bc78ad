import json

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers

import forkpoint as fp
from forkpoint.backends.local import LocalBackend
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.request.prompt import Prompt
from tests.support.tiny_models import assert_teacher_forced, byte_tokenizer, fresh_logprobs, tiny_model


def sentencepiece_tokenizer():
    pieces = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "h", "i", "hi", "▁hi", "é"]
    model = models.BPE(
        {it: id for id, it in enumerate(pieces)}, [("h", "i"), ("▁", "hi")], byte_fallback=True
    )
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("hi hi", [b"hi", b" hi"]),  # no space is put in front of text that continues other text
        (" hié", [b" hi", "é".encode()]),
        ("😊", [b"\xf0", b"\x9f", b"\x98", b"\x8a"]),
    ],
)
async def test_sentencepiece_tokens_have_the_right_bytes(text, pieces):
    backend = LocalBackend(tiny_model(vocab_size=270, eos_token_id=1), sentencepiece_tokenizer())
    assert [token.bytes for token in await tokenize(backend, text)] == pieces


async def test_byte_level_tokens_have_the_right_bytes():
    text = "".join(map(chr, range(1, 300))) + "你😊"
    tokens = await tokenize(LocalBackend(tiny_model(), byte_tokenizer()), text)
    assert [token.bytes for token in tokens] == [bytes([byte]) for byte in text.encode()]


async def test_a_model_without_a_template_gets_role_lines():
    llm = fp.connect(LocalBackend(tiny_model(), byte_tokenizer()))
    result = await llm.generate("Hi", system="Be brief.", prefill=" Well", max_tokens=1)
    assert result.prompt_text == "system: Be brief.\nuser: Hi\nassistant: Well"


async def test_every_end_of_text_id_stops_it():
    model = tiny_model()
    model.generation_config.eos_token_id = [256, int(fresh_logprobs(model, [3])[-1].argmax())]
    result = await fp.connect(LocalBackend(model, byte_tokenizer())).generate(
        token_ids=[3], strategy="greedy"
    )
    assert (result.text, result.samples[0].finish_reason, result.usage.kept_tokens) == ("", "stop", 1)


async def test_longrope_is_held_to_the_length_where_its_keys_stay_valid():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=32)
    with pytest.raises(fp.ContextLengthError, match="context of 32"):
        await fp.connect(LocalBackend(model, byte_tokenizer())).generate(raw="p" * 40)


async def test_a_models_own_code_is_not_run_unasked(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(fp.ConfigError, match="trust_remote_code=True"):
        await fp.connect(f"local:{tmp_path}").generate("x")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"device": "gpu"}, {"raw": "x"}, "device 'gpu' cannot be used"),
        ({}, {"token_ids": [999]}, "ids end at 256"),
    ],
)
async def test_mistakes(tmp_path, settings, options, message):
    tiny_model().save_pretrained(tmp_path)
    with pytest.raises(fp.ConfigError, match=message):
        await fp.connect(LocalBackend(tmp_path, byte_tokenizer(), **settings)).generate(**options)


async def test_a_folder_without_a_model(tmp_path):
    with pytest.raises(fp.ConfigError, match="Cannot load"):
        await fp.connect(f"local:{tmp_path}").generate("x")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
async def test_half_precision_stays_close(tmp_path, dtype):
    tiny_model().save_pretrained(tmp_path)
    llm = fp.connect(LocalBackend(tmp_path, byte_tokenizer(), dtype=dtype))
    assert_teacher_forced(
        tiny_model(), await llm.generate(raw="hi", strategy="entropy", max_tokens=8, seed=0), 0.3
    )


async def tokenize(backend, text):
    return await (await backend.open(Prompt(raw="hi"), Ledger())).tokenize(text)
