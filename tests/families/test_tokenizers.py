"""Byte-level and SentencePiece vocabularies, and what a tokenizer puts before a text."""

import json

import pytest
import transformers

import forkpoint as fp
from forkpoint.backends.local import LocalBackend
from forkpoint.backends.vocabulary import read_vocabulary
from tests.support import real_servers
from tests.support.agents import CITY_FORMAT, WEATHER
from tests.support.gguf_model import write_gguf
from tests.support.scripted import scripted_model, scripted_tokenizer
from tests.support.tiny_models import byte_tokenizer, tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sentencepiece():
    """Llama 2's class of tokenizer, on a random model in which most tokens begin with a space."""
    letters = [chr(code) for code in range(33, 127)]
    words = [f"▁{letter}" for letter in letters]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *letters, *words]
    tokenizer = transformers.LlamaTokenizer(
        vocab={piece: id for id, piece in enumerate(pieces)},
        merges=[("▁", letter) for letter in letters],
        add_bos_token=True,
    )
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"
    )
    model = tiny_model(vocab_size=len(pieces), bos_token_id=1, eos_token_id=2, max_position_embeddings=2048)
    model.lm_head.weight.data[3:259] = 0  # so that bytes, which need not make characters, are unlikely
    return tokenizer, fp.connect(LocalBackend(model, tokenizer))


async def test_a_reply_is_what_the_tokenizer_decodes(sentencepiece):
    tokenizer, llm = sentencepiece
    stream = llm.stream("Hi", n=12, max_tokens=4, top_k=20, seed=0)
    chunks = [chunk async for chunk in stream]
    samples = stream.result.samples
    assert any(sample.tokens[0].bytes.startswith(b" ") for sample in samples)
    for index, sample in enumerate(samples):
        assert sample.text == tokenizer.decode(
            [token.id for token in sample.tokens], skip_special_tokens=True
        )
        assert sample.text == "".join(chunk.text for chunk in chunks if chunk.index == index)
        assert sample.text == "".join(token.text for token in sample.tokens)


@pytest.mark.parametrize("prompt", [{"raw": "Hi"}, {"prompt": "Hi", "prefill": "So"}])
async def test_a_continuation_keeps_its_first_space(sentencepiece, prompt):
    _, llm = sentencepiece
    samples = (await llm.generate(**prompt, n=12, max_tokens=1, top_k=20, seed=0)).samples
    assert any(sample.text.startswith(" ") for sample in samples)


async def test_grammars_work_with_a_dummy_space(sentencepiece):
    _, llm = sentencepiece
    assert json.loads((await llm.generate("Hi", response_format=CITY_FORMAT)).text).keys() == {"city"}
    (call,) = (await llm.generate("Hi", tools=[WEATHER], tool_choice="get_weather")).samples[0].tool_calls
    assert json.loads(call.arguments).keys() == {"city"}


@pytest.mark.parametrize("prompt", [{"raw": "Hi"}, {"raw": "<s>Hi"}, {"prompt": "Hi"}])
async def test_a_local_prompt_has_one_bos(sentencepiece, prompt):
    _, llm = sentencepiece
    assert (await llm.generate(**prompt, max_tokens=1)).prompt_ids.count(1) == 1


async def test_a_prompt_on_llamacpp_has_one_bos(llama_program, tmp_path):
    template = "<s>{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer = scripted_tokenizer(["Yes"], template, special=["</s>", "<s>"], bos="<s>")
    write_gguf(
        scripted_model(tokenizer, [["Yes", "</s>"]]), tokenizer, tmp_path / "model.gguf", quantize=False
    )
    adds_bos = ["--override-kv", "tokenizer.ggml.add_bos_token=bool:true"]
    with real_servers.llama_server(*adds_bos, model=tmp_path / "model.gguf") as url:
        async with fp.connect(url) as llm:
            for prompt in ({"raw": "Hi"}, {"raw": "<s>Hi"}, {"prompt": "Hi"}):
                result = await llm.generate(**prompt)
                assert (result.prompt_ids.count(tokenizer.bos_token_id), result.text) == (1, "Yes")


def test_a_tokenizer_class_of_the_models_own_is_read_by_its_alphabet():
    fast = byte_tokenizer()

    class OverTiktoken:
        """As Kimi's is: neither a fast tokenizer nor SentencePiece."""

        get_vocab = fast.get_vocab
        added_tokens_decoder = fast.added_tokens_decoder

    tokens = read_vocabulary(OverTiktoken(), len(fast), ["<end>"], "")
    assert b"".join(tokens[id].bytes for id in fast.encode("né 🐉")) == "né 🐉".encode()
